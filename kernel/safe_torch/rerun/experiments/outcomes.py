"""How a rerun ended, and whether that is how the failure did."""

import os
import re
import signal
from dataclasses import dataclass
from typing import Literal

from safe_torch.base.complaints import last_complaint
from safe_torch.base.words import plain, signal_in_words
from safe_torch.rerun.experiments.failure import FailedCode, speaks_of_damage
from safe_torch.rerun.experiments.programs import FINISHED, Program

Ending = Literal["passed", "raised", "signal", "exit", "hang", "timeout", "memory"]

_DUMP = re.compile(r"^(Fatal Python error: |(Current thread|Thread) 0x)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:Traceback \(most recent call last\):\n)?(?:  .*\n)+([\w.]+(?:: .*)?)$", re.MULTILINE)
_DENIAL = re.compile(r"Permission denied|PermissionError|gaierror|Connect|No space left", re.IGNORECASE)
_VARYING = re.compile(r"\S*[\d/]\S*")  # addresses, sizes, times and paths


@dataclass(frozen=True)
class RerunOutcome:
    ending: Ending
    seconds: float
    signal: str = ""
    status: int | None = None
    error: str = ""  # the exception, with its text
    last_words: tuple[str, ...] = ()
    in_statement: bool | None = None  # the failing statement was running; None if no stack was printed
    innermost: tuple[str, str] | None = None

    @property
    def is_failure(self) -> bool:
        return self.ending in ("signal", "exit", "hang")

    @property
    def is_denied(self) -> bool:
        """It looks as if the confinement stopped it."""
        return bool(_DENIAL.search(self.error))

    def in_words(self, with_values: bool = True) -> str:
        return {
            "passed": "passed",
            "raised": f"raised {plain(self.error if with_values else self.error.partition(':')[0], 200)}",
            "signal": f"ended with {signal_in_words(self.signal)}",
            "exit": f"exited with status {self.status}",
            "hang": "hung",
            "timeout": f"had not ended after {self.seconds:.0f} s",
            "memory": "was stopped near the memory limit",
        }[self.ending]


def read_outcome(status: int, output: str, seconds: float, program: Program | None) -> RerunOutcome:
    """`status` is as `subprocess` gives it. `output` is all that the rerun printed, with faulthandler's dump."""
    dump = _DUMP.search(output)
    words = tuple(filter(None, output[: dump.start() if dump else None].splitlines()))[-30:]
    if status == 0 and (FINISHED in words or not (program and program.announces_end)):
        return RerunOutcome("passed", seconds)
    if status == 1 and "Traceback (most recent call last)" in output and (errors := _EXCEPTION.findall(output)):
        return RerunOutcome("raised", seconds, error=errors[-1])
    if status >= 0:
        return RerunOutcome("exit", seconds, status=status, last_words=words)
    watched = program.watched_lines if program else frozenset()
    lines = {(os.path.basename(file), int(line)) for file, line, _ in _FRAME.findall(output)}
    in_statement = bool(lines & watched) if lines else None
    if status == -signal.SIGALRM:
        return RerunOutcome("hang" if in_statement else "timeout", seconds, in_statement=in_statement)
    top = _FRAME.search(output.partition("Current thread 0x")[2].partition("\n\n")[0])
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    innermost = (os.path.basename(top[1]), top[3]) if top else None
    return RerunOutcome("signal", seconds, name, last_words=words, in_statement=in_statement, innermost=innermost)


def is_alike(outcome: RerunOutcome, failure: FailedCode) -> bool:
    """The same ending in the same place, after the same complaint."""
    incident = failure.incident
    if failure.is_hang or incident.kind == "out_of_memory":
        return outcome.ending == ("hang" if failure.is_hang else "memory")
    if incident.kind == "exit":
        return outcome.ending == "exit" and outcome.status == incident.exit_status and _same_complaint(outcome, failure)
    if outcome.ending != "signal" or outcome.signal != incident.signal or outcome.in_statement is False:
        return False
    if failure.is_damage:  # whoever next uses the heap finds it
        return speaks_of_damage(outcome.last_words)
    in_same_function = None in (failure.innermost, outcome.innermost) or failure.innermost == outcome.innermost
    is_same_kind = in_same_function or failure.in_other_thread  # a race has many places to end in
    return is_same_kind and (incident.signal != "SIGABRT" or _same_complaint(outcome, failure))


def _same_complaint(outcome: RerunOutcome, failure: FailedCode) -> bool:
    """A library that is denied a file or a socket may abort too, but in other words."""
    original, now = last_complaint(failure.incident.last_words), last_complaint(outcome.last_words)
    if original is None or now is None:
        return original is now
    return _gist(original.text) == _gist(now.text)


def _gist(complaint: str) -> list[str]:
    return _VARYING.sub("", complaint).split()[:8]
