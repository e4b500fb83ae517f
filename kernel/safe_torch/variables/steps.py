"""The steps of a move. Each runs code that may crash or hang, so both ends say which one they are at."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from safe_torch.base.words import plain

Kind = Literal["", "setting", "import", "survey", "state", "variable"]


class Step(NamedTuple):
    kind: Kind
    name: str = ""  # of a setting, a module, a library or a variable


BETWEEN_STEPS = Step("")
SURVEY = Step("survey")


def variable_name(key: Hashable) -> str:
    """`globals()` takes any key."""
    if type(key) is str and key.isprintable():
        return key
    try:
        return f"globals()[{plain(repr(key), 80)}]"
    except Exception:
        return f"globals()[<{type(key).__name__}>]"
