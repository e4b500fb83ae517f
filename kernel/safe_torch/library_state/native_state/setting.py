import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class When(enum.Enum):
    BEFORE_IMPORTS = enum.auto()
    BEFORE_VARIABLES = enum.auto()
    # For what loading would disturb, and for values that may refer to the notebook's own objects.
    AFTER_VARIABLES = enum.auto()
    # For what would start a GPU while the old process still holds its memory.
    AFTER_THE_OLD_PROCESS = enum.auto()


@dataclass(frozen=True)
class Setting:
    """`read` returns None if there is nothing to move, and raises CannotMove if there is and it cannot."""

    name: str
    module: str
    read: Callable[[Any], Any]  # given the module
    write: Callable[[Any, Any], object] = lambda module, value: None  # given the module and the value
    when: When = When.BEFORE_VARIABLES

    def current(self) -> Any:
        return self.read(sys.modules[self.module]) if self.module in sys.modules else None

    def restore(self, value: Any) -> None:
        __import__(self.module)
        self.write(sys.modules[self.module], value)


def unless_equal(read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Callable[[Any, Any], object]:
    """For a setter that does more than store its value."""
    return lambda module, value: read(module) == value or write(module, value)
