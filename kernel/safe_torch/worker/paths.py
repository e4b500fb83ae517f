"""The paths that variables hold, which say where a cell may have written."""

import pathlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

from safe_torch.base.objects import attributes_of

_MOST_VARIABLES, _MOST_PARTS, _MOST_PATHS = 2000, 200, 200
_LONGEST = 300


def paths_in(variables: Mapping[str, Any]) -> list[str]:
    """Each variable's own value, and the values of those that hold settings. The newest variables come first."""
    values = list(variables.values())[: -_MOST_VARIABLES - 1 : -1]
    for value in values[:]:
        settings = value if type(value) is dict else attributes_of(value)
        if type(settings) is dict and len(settings) <= _MOST_PARTS:
            values += settings.values()
    texts = (str(value) for value in values if type(value) in (str, pathlib.PosixPath))
    return list(islice(dict.fromkeys(text for text in texts if len(text) <= _LONGEST and "/" in text), _MOST_PATHS))
