"""What the functions of `rebuild` share while variables are loaded."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safe_torch.protocol.steps import Step, StepReporter
from safe_torch.variables.gpu.placement import Placement
from safe_torch.variables.origins import library_of
from safe_torch.variables.reasons import CannotMove


class OnDevice(NamedTuple):
    tensor: Any
    device: str


class CleanUp(NamedTuple):
    """The duty of a `weakref.finalize`, which is not taken up while the old process still owns what it removes."""

    old_id: int
    take_up: Callable[[], None]


@dataclass
class Unpacking:
    namespace: dict[Any, Any]
    progress: StepReporter
    placement: Placement
    reuses_classes: bool = False
    is_from_a_fork: bool = False  # of this process, which has kept its classes at the same addresses since
    counterparts: Sequence[Any] = ()
    # By number. One that could not be made is the exception that said so.
    buffers: dict[int, Any] = field(default_factory=dict)
    # For when all has been loaded. Those of a pickle that fails are dropped.
    for_later: list[OnDevice | CleanUp] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)  # that the pickles have asked for
    reused_classes: set[int] = field(default_factory=set)

    def import_module(self, name: str, do_import: Callable[[str], object] = __import__) -> None:
        """As a step of its own, so that an import that crashes is tried once and not for each variable."""
        self.libraries.add(library_of(name))
        if name in sys.modules:
            return
        step, before = Step("import", library_of(name)), self.progress.step
        if step in self.progress.skip:
            raise CannotMove(f"it needs {step.name}, and {self.progress.skip[step]}")
        self.progress.work_on(step)
        try:
            do_import(name)
        finally:
            self.progress.go_back_to(before)
