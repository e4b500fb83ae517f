"""Finds objects by their class."""

import gc
from typing import Any


def instances_of(base: type) -> list[Any]:
    """Through their references to their class, which is far quicker than looking at every object."""
    classes = [base]
    for known in classes:
        classes.extend(type.__subclasses__(known))
    return [item for item in gc.get_referrers(*classes) if base in type(item).__mro__]
