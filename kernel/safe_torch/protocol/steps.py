"""The steps of saving and loading. Each runs code that may crash or hang, so both ends say which one they are at.

Whoever watches can then start again and skip that step.
"""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, NamedTuple

from safe_torch.base.words import plain

Kind = Literal["", "setting", "import", "survey", "state", "variable", "many", "walk"]

_MOST_VARIABLES_REPORTED = 1000
_REPORT_BYTES = 32 << 20
_REPORT_SECONDS = 0.1


class Step(NamedTuple):
    kind: Kind
    name: str = ""  # of a setting, a module, a library or a variable


BETWEEN_STEPS = Step("")
SURVEY = Step("survey")
# Going through all that the variables hold runs none of their code, but a damaged one can crash it all the same.
WALK = Step("walk")
# Stands for every variable after the first thousand, since a report costs more than a small variable does. To skip it
# is to have each of them reported after all.
MANY = Step("many")

Skip = Mapping[Step, str]  # what crashed or hung an earlier attempt, and how
Report = Callable[[Step, int], None]  # given the step and the bytes so far


class StepReporter:
    """Reports each new step before it begins, and now and then that it goes on."""

    def __init__(self, report: Report | None = None, skip: Skip | None = None) -> None:
        self.skip = skip or {}
        self.step = BETWEEN_STEPS
        self._report = report
        self._variables = self._bytes = self._reported_bytes = 0
        self._reported_at = 0.0

    def work_on(self, step: Step) -> bool:
        """Whether that was news."""
        if step.kind == "variable":
            self._variables += 1
            if self._variables > _MOST_VARIABLES_REPORTED and MANY not in self.skip:
                step = MANY
        if step == self.step and self._reported_at:
            return False
        self.step = step
        self._say()
        return True

    def go_back_to(self, step: Step) -> None:
        """To one that another interrupted."""
        self.step = step
        self._say()

    def tick(self, size: int = 0) -> None:
        self._bytes += size
        is_due = time.monotonic() - self._reported_at > _REPORT_SECONDS
        if is_due or self._bytes - self._reported_bytes >= _REPORT_BYTES:
            self._say()

    def _say(self) -> None:
        self._reported_bytes, self._reported_at = self._bytes, time.monotonic()
        if self._report:
            self._report(self.step, self._bytes)


def variable_name(key: Hashable) -> str:
    """`globals()` takes any key."""
    if type(key) is str and key.isprintable():
        return key
    try:
        return f"globals()[{plain(repr(key), 80)}]"
    except Exception:  # the key's own `__repr__`
        return f"globals()[<{type(key).__name__}>]"
