"""Runs the controls and the experiments, and decides what they show.

Invariant: a cure is claimed only where the unchanged code failed as the notebook did, and only after more passes
than luck would give at the rate at which it failed there.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from safe_torch.base.words import listed
from safe_torch.rerun.experiments import operands, programs, shrinking, table
from safe_torch.rerun.experiments.failure import Cannot, FailedCode, FailedFrames
from safe_torch.rerun.experiments.operands import Operand
from safe_torch.rerun.experiments.outcomes import RerunOutcome, is_alike
from safe_torch.rerun.experiments.programs import UNCHANGED, Code, Program, Variation
from safe_torch.rerun.experiments.reruns import ANSWER, Reruns
from safe_torch.rerun.experiments.shrinking import Rows
from safe_torch.rerun.experiments.statements import Edit

_LUCK = 0.002  # the chance that is left for a change that does nothing to pass every time
_REPEAT_SECONDS = 4  # for the repeats of one run that are not strictly needed
_SLOW_SECONDS = 20  # such a run is not repeated
_MOST_CALLS = 2  # round the statement
_FEW_ROWS = 8
_MOST_SHRINKING_RUNS = 250

Scope = Literal["statement", "call", "cell", "alone", "imports", "slice", "all"]
FRESH: tuple[Scope, ...] = ("alone", "imports", "slice", "all")  # each with more of the notebook


class InquiryTimeUp(Exception):
    pass


@dataclass
class Setup:
    """Some code that holds the failing statement, a place to run it, and how it fared there unchanged."""

    scope: Scope
    code: Code
    run: Callable[[Program, float, int], RerunOutcome]  # also takes the time allowed, and the number of the repeat
    controls: list[RerunOutcome] = field(default_factory=list)
    alike: int = 0

    @property
    def passes(self) -> bool:
        return bool(self.controls) and all(each.ending == "passed" for each in self.controls)

    @property
    def is_steady(self) -> bool:
        """The unchanged code has failed alike here, and has never passed."""
        return self.alike > 0 and not any(each.ending == "passed" for each in self.controls)

    @property
    def seconds(self) -> float:
        return max(each.seconds for each in self.controls)


@dataclass
class Result:
    change: Variation
    setup: Setup
    outcome: RerunOutcome  # of its last run
    passes: int

    @property
    def is_cure(self) -> bool:
        return self.outcome.ending == "passed" and not self.change.is_check


@dataclass
class Shrunk:
    group: list[Operand]
    rows: Rows
    is_smallest: bool  # the search ran to its end
    others: Literal["", "pass", "fail", "any"] = ""  # without these rows; "any" if one of them alone fails too


@dataclass
class Findings:
    failure: FailedCode
    hang_seconds: float
    operands: list[Operand] = field(default_factory=list)
    setups: list[Setup] = field(default_factory=list)
    changes: list[Variation] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)  # by the change's name
    shrunk: Shrunk | None = None
    cut_short: str = ""  # why
    is_out_of_time: bool = False

    @property
    def cures(self) -> list[Result]:
        return [each for each in self.results.values() if each.is_cure]


def _observe(scene: FailedFrames, _: Path, answer: Callable[[Operand], None]) -> None:
    operands.observe(scene.failure.statements[0].text, scene.scope(0), answer)


class Inquiry:
    def __init__(self, failure: FailedCode, reruns: Reruns, seconds: float, progress: Callable[[str], None]) -> None:
        self._failure, self._reruns, self._progress = failure, reruns, progress
        self._deadline, self._has_tried_rows = time.monotonic() + seconds, False
        self.longest_run, self.hang_seconds = seconds / 4, max(seconds / 12, 2)
        self.findings = Findings(failure, self.hang_seconds)

    def left(self, wanted: float = math.inf) -> float:
        """How much of that time there is."""
        if (left := self._deadline - time.monotonic()) < 0.5:
            raise InquiryTimeUp
        return min(left, wanted)

    def run(self, fresh: Callable[[Scope], Setup | None]) -> Findings:
        """Whatever ends it, the findings so far are returned."""
        findings = self.findings
        try:
            self.observe()
            findings.changes = table.changes_for(table.Case(self._failure, findings.operands))
            for setup in self._forked():
                self._work_in(setup)
            untried = [each for each in findings.changes if each.needs_fresh_process and not each.is_last_resort]
            for scope in FRESH if untried or not findings.cures else ():
                self._progress("writing a script for a fresh process")
                if (found := fresh(scope)) and self._work_in(found):
                    break
            # That a restart cures it can be said only if it keeps failing in the kernel.
            if any(each.scope == "slice" and each.passes for each in findings.setups):
                for setup in findings.setups:
                    if setup.scope == "cell" and setup.alike == len(setup.controls) == 1:
                        self._control_once(setup)
        except KeyboardInterrupt:
            findings.cut_short = "it was stopped"
        except InquiryTimeUp:
            findings.cut_short, findings.is_out_of_time = "the time was up", True
        except Cannot as reason:
            findings.cut_short = str(reason)
        return findings

    def observe(self) -> None:
        self._progress("looking at the inputs")
        if self._failure.has_frames:
            seen, _ = self._reruns.ask(_observe, self.left(self.hang_seconds / 2 if self._failure.is_hang else 15))
        else:  # each time that the cell comes to the statement. The last time is the one that fails.
            text, observe = (
                self._failure.statements[0].text,
                f"__import__('sys').modules[{operands.__name__!r}].observe",
            )
            watching = Variation("", Edit(text, f"{ANSWER}(None); {observe}({text!r}, globals() | locals(), {ANSWER})"))
            program = programs.build(self._cell().code, text, watching, self.hang_seconds / 2 * self._failure.is_hang)
            seen = self._reruns.ask_kernel(program, self.left(self.longest_run))
            seen = list(itertools.takewhile(bool, reversed(seen)))[::-1]
        self.findings.operands = list({each.text: each for each in seen}.values())

    def at_failure(self, level: int) -> Setup:
        innermost, chosen = self._failure.statements[0], self._failure.statements[level]
        code = Code(chosen.text, calls=innermost if level else None)
        return Setup("call" if level else "statement", code, functools.partial(self._reruns.at_failure, level))

    def _forked(self) -> Iterator[Setup]:
        failure = self._failure
        if failure.is_state_sound:
            yield from map(self.at_failure, range(min(len(failure.statements), _MOST_CALLS + 1)))
        if failure.cell:
            yield self._cell()

    def _cell(self) -> Setup:
        cell, innermost = self._failure.cell, self._failure.statements[0]
        code = Code(cell, calls=None if innermost.source.startswith(cell) else innermost)
        return Setup("cell", code, self._reruns.in_kernel)

    def _work_in(self, setup: Setup) -> bool:
        """True if the failure is repeated there."""
        findings = self.findings
        is_needed = setup.scope in ("cell", *FRESH) or any(self._is_open(each, setup) for each in findings.changes)
        if not is_needed or not self.control(setup):
            return False
        for change in list(findings.changes):
            if self._is_open(change, setup):
                self._try(change, setup)
        if setup.scope in ("statement", "alone") or (setup.scope == "cell" and self._failure.is_whole_statement):
            self._find_rows(setup)
        return True

    def _is_open(self, change: Variation, setup: Setup) -> bool:
        """A setting may have to cover more than the statement, so it is tried again on wider code."""
        if change.needs_fresh_process and setup.scope not in FRESH:
            return False
        if change.is_last_resort and self.findings.cures:
            return False
        if change.edit and change.edit.statement not in setup.code.statements:
            return False
        if (earlier := self.findings.results.get(change.name)) is None:
            return True
        if earlier.outcome.ending in ("timeout", "memory"):
            return not self.findings.cures and earlier.outcome.seconds < self.longest_run
        is_wider = setup.scope not in FRESH and not change.edit
        return is_wider and earlier.outcome.is_failure and (earlier.setup.seconds < 1 or not self.findings.cures)

    def control(self, setup: Setup) -> bool:
        self.findings.setups.append(setup)
        self._progress(f"the control: {SCOPES[setup.scope]}, unchanged")
        until = time.monotonic() + _REPEAT_SECONDS
        while True:
            self._control_once(setup)
            runs, last = len(setup.controls), setup.controls[-1]
            wanted = 5 if setup.alike == runs else 20 if setup.scope not in FRESH or setup.alike else 2
            is_repeatable = last.ending == "passed" or last.is_failure
            if runs >= wanted or not is_repeatable or time.monotonic() + last.seconds > until:
                return setup.alike > 0

    def _control_once(self, setup: Setup) -> None:
        outcome = self._run(setup, UNCHANGED, len(setup.controls))
        setup.controls.append(outcome)
        setup.alike += is_alike(outcome, self._failure)

    def _run(self, setup: Setup, change: Variation, repeat: int = 0) -> RerunOutcome:
        """A changed run must end in half the time for which the control was still running."""
        is_control = change is UNCHANGED
        hang = self.hang_seconds / (1 if is_control else 2) if self._failure.is_hang else None
        earlier = self.findings.results.get(change.name)
        was_slow = earlier and earlier.outcome.ending == "timeout"  # to finish may take far longer than to crash
        wanted = self.longest_run if is_control or hang or was_slow else 5 * setup.seconds + 10
        failing = next((each.text for each in self._failure.statements if each.text in setup.code.statements), "")
        allowed = self.left(wanted)
        outcome = setup.run(programs.build(setup.code, failing, change, hang), allowed, repeat)
        if outcome.ending == "timeout" and outcome.seconds >= allowed < wanted:
            raise InquiryTimeUp
        return outcome

    def _try(self, change: Variation, setup: Setup) -> Result:
        self._progress(change.name)
        passes = 0
        while (outcome := self._run(setup, change, passes)).ending == "passed":
            passes += 1
            if change.is_check:
                break
            # The failure may have gone away by itself since the control.
            if passes == 1 and (len(setup.controls) < 2 or setup.seconds < 1) and setup.seconds < _SLOW_SECONDS:
                self._control_once(setup)
            if passes >= self._passes_needed(setup, outcome.seconds):
                break
        result = self.findings.results[change.name] = Result(change, setup, outcome, passes)
        return result

    def _passes_needed(self, setup: Setup, seconds: float) -> int:
        rate = setup.alike / (len(setup.controls) + 2)  # a cautious estimate
        needed = math.ceil(math.log(_LUCK) / math.log(1 - rate))
        if not setup.is_steady or not (self._failure.is_state_sound or self._failure.is_hang):
            return needed
        return 1 if seconds > _SLOW_SECONDS else min(needed, max(2, int(_REPEAT_SECONDS / seconds)))

    def shrink(self, setup: Setup, seconds: float) -> Shrunk | None:
        """Only where the failure is sure to repeat, for else a pass says nothing."""
        if not setup.is_steady:
            return None
        until, runs = time.monotonic() + self.left(seconds), 0

        def may_go_on() -> bool:
            return time.monotonic() < until and runs < _MOST_SHRINKING_RUNS

        def fails(group: list[Operand], rows: Rows) -> bool:
            nonlocal runs
            runs += 1
            self._progress(f"shrinking {_names(group)}: {len(rows):,} rows")
            return is_alike(self._run(setup, self._taking("", group, rows)), self._failure)

        for group in shrinking.groups(self._failure.statements[0].text, self.findings.operands)[:2]:
            total = group[0].rows or 0
            rows = shrinking.shrink(total, functools.partial(fails, group), may_go_on)
            if len(rows) < total:
                self.findings.shrunk = Shrunk(group, rows, may_go_on())
                break
        return self.findings.shrunk

    def _taking(self, name: str, group: list[Operand], rows: Rows) -> Variation:
        return Variation(name, table.Case(self._failure, group).edit(shrinking.taking(group, rows)))

    def _find_rows(self, setup: Setup) -> None:
        if self._has_tried_rows or not setup.is_steady:
            return
        self._has_tried_rows = True
        if (shrunk := self.shrink(setup, self.left() / 3)) and len(shrunk.rows) <= _FEW_ROWS:
            self._leave_out(shrunk, setup)
            return
        if shrunk and len(shrunk.rows.runs) > 1:  # the search may have stopped short of a few
            self._leave_out(shrunk, setup)
            if shrunk.others == "pass":
                return
            shrunk.others = ""
        # No few rows are to blame, so it may be their number.
        groups = shrinking.groups(self._failure.statements[0].text, self.findings.operands)
        for group in [shrunk.group] if shrunk else groups[:1]:
            part = Rows((range((len(shrunk.rows) if shrunk else group[0].rows or 0) // 2),))
            change = self._taking(f"a smaller input: {part} of {_names(group)}", group, part)
            if change.name not in self.findings.results:
                self._try(change, setup)

    def _leave_out(self, shrunk: Shrunk, setup: Setup) -> None:
        others = shrunk.rows.others(shrunk.group[0].rows or 0)
        name = f"{shrunk.rows} of {_names(shrunk.group)} left out"
        result = self._try(self._taking(name, shrunk.group, others), setup)
        if result.is_cure:
            shrunk.others = "pass"
        elif result.outcome.is_failure:
            shrunk.others = "fail"
            last = self._taking("", shrunk.group, others.part(len(others) - len(shrunk.rows), len(others)))
            if is_alike(self._run(setup, last), self._failure):
                shrunk.others = "any"
        if not result.is_cure:
            del self.findings.results[name]


def _names(group: list[Operand]) -> str:
    return listed([table.short(each) for each in group])


SCOPES: dict[Scope, str] = {
    "statement": "the statement, on the inputs of the failure",
    "call": "the call round it",
    "cell": "the cell from its start, in a copy of the kernel",
    "alone": "the statement alone, in a fresh process with its inputs saved and loaded",
    "imports": "the same after all the notebook's imports",
    "slice": "the cell and only the earlier statements that it needs, in a fresh process",
    "all": "all the notebook's cells, in a fresh process",
}
