"""Finds the shortest script that fails as the notebook did, and puts it in the user's folder."""

import platform
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from safe_torch.base import secrets
from safe_torch.base.words import counted, listed, plain, signal_in_words, size_in_words
from safe_torch.evidence import packages
from safe_torch.rerun.experiments import programs, shrinking
from safe_torch.rerun.experiments.failure import Cannot, FailedCode
from safe_torch.rerun.experiments.inquiry import Inquiry, InquiryTimeUp
from safe_torch.rerun.experiments.outcomes import RerunOutcome, is_alike
from safe_torch.rerun.experiments.programs import UNCHANGED, Code, Program
from safe_torch.rerun.experiments.reruns import Reruns, first_environment
from safe_torch.rerun.repro.script import SCRIPT, VERSIONS, Recipe, Script, script_for

_RUNS_IF_UNSURE = 3


@dataclass
class Candidate:
    recipe: Recipe
    script: Script
    text: str
    outcomes: list[RerunOutcome]
    alike: int

    @property
    def fails_alike(self) -> bool:
        return self.alike == len(self.outcomes)


class ScriptSearch:
    def __init__(self, failure: FailedCode, reruns: Reruns, seconds: float, progress: Callable[[str], None]) -> None:
        self._failure, self._reruns, self._progress = failure, reruns, progress
        self._inquiry = Inquiry(failure, reruns, seconds, progress)
        self._tried: list[Candidate] = []
        self._reasons: list[str] = []

    def best(self) -> Candidate:
        """One that fails alike; else one that does so at times; else one that at least runs."""
        try:
            for recipe in self._recipes():
                if (candidate := self._try(replace(recipe, is_for_others=True))) and candidate.fails_alike:
                    return candidate
        except InquiryTimeUp:
            self._reasons.insert(0, "the time was up, and `--minutes 10` allows more")
        passing = [each for each in self._tried if each.outcomes[0].ending == "passed"]
        if found := [each for each in self._tried if each.alike] or passing:
            return found[0]
        raise Cannot("; ".join(dict.fromkeys(self._reasons[:1] + self._reasons[-1:])))

    def _recipes(self) -> Iterator[Recipe]:
        inquiry, failure = self._inquiry, self._failure
        if failure.is_state_sound and inquiry.control(setup := inquiry.at_failure(0)):
            inquiry.observe()
            if shrunk := inquiry.shrink(setup, inquiry.longest_run):
                inputs = shrinking.taking(shrunk.group, shrunk.rows)
                yield from (Recipe("values", inputs=inputs, with_settings=each) for each in (False, True))
        yield from (Recipe("values", with_settings=False), Recipe("values"))
        yield from (Recipe("values", level) for level in range(1, min(len(failure.statements), 3)))
        yield from (Recipe("slice"), Recipe("slice", with_imports=True))

    def _try(self, recipe: Recipe) -> Candidate | None:
        inquiry, failure = self._inquiry, self._failure
        self._progress("writing a script")
        script = script_for(recipe, self._reruns, inquiry.left(inquiry.longest_run))
        if isinstance(script, str):
            self._reasons.append(script)
            return None
        text = "\n\n".join(filter(None, (_heading(failure), script.setup, script.entry))) + "\n"
        if any((each.text, each.script.files) == (text, script.files) for each in self._tried):
            return None
        self._progress("running the script in a fresh process")
        candidate, program = Candidate(recipe, script, text, [], 0), self._program(script, text)
        # Damaged memory and races strike only at times, and one run would then be luck.
        for _ in range(1 if failure.is_state_sound or failure.is_hang else _RUNS_IF_UNSURE):
            seconds = inquiry.left(2 * inquiry.longest_run)
            candidate.outcomes.append(self._reruns.fresh(program, seconds, first_environment(), script.folder))
            candidate.alike += is_alike(candidate.outcomes[-1], failure)
            if not candidate.alike:
                other = ", which is not the same failure" * candidate.outcomes[0].is_failure
                self._reasons.append(f"the script {candidate.outcomes[0].in_words()}{other}")
                break
        self._tried.append(candidate)
        return candidate

    def _program(self, script: Script, text: str) -> Program:
        """A crash is checked on the very text. A hang needs a timer, and an exit a sign of the script's own end."""
        code, entry = Code(script.entry, script.setup), Code(script.entry).statements
        known = [secrets.mask_source(each.text) for each in self._failure.statements]
        failing = next((each for each in known if each in code.statements), min(entry))
        if self._failure.incident.signal and not self._failure.is_hang:
            return programs.verbatim(text, failing)
        return programs.build(code, failing, UNCHANGED, self._inquiry.hang_seconds if self._failure.is_hang else None)

    def publish(self, candidate: Candidate, folder: Path) -> list[str]:
        """Writes the folder, and returns what to tell the user. Raises FileExistsError rather than overwrite."""
        script = candidate.script
        folder.mkdir(parents=True, exist_ok=True)
        for name in script.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(script.folder / name, "rb") as source, open(folder / name, "xb") as copy:
                shutil.copyfileobj(source, copy)
        for name, text in (SCRIPT, candidate.text), (VERSIONS, _versions(script, self._failure)):
            with open(folder / name, "x", encoding="utf-8") as file:
                file.write(text)
        return [plain(line) for line in (*self._verdict(candidate, folder), *_contents(candidate, folder))]

    def _verdict(self, candidate: Candidate, folder: Path) -> Iterator[str]:
        opening, outcome = f"Wrote {folder / SCRIPT}. In a fresh process it", candidate.outcomes[0]
        if candidate.fails_alike:
            hung = f" for {self._inquiry.hang_seconds:.0f} s" * (outcome.ending == "hang")
            yield f"{opening} fails alike: it {outcome.in_words()}{hung}."
        elif candidate.alike:
            runs = f"{candidate.alike} of {counted(len(candidate.outcomes), 'run')}"
            yield f"{opening} failed in {runs} and did not fail again in the rest, so it may take several tries."
        else:
            yield f"{opening} did not fail again, so it is no reproducer yet. `%safe why` tests what else it takes."
        if candidate.recipe.inputs and (shrunk := self._inquiry.findings.shrunk):
            yield f"It keeps only {shrunk.rows} of {listed([f'`{each.text}`' for each in shrunk.group])}."


def _heading(failure: FailedCode) -> str:
    incident = failure.incident
    ending = {"exit": f"exited with status {incident.exit_status}", "out_of_memory": "ran out of memory"}
    fate = "hung" if failure.is_hang else ending.get(incident.kind, f"ended with {signal_in_words(incident.signal)}")
    return f"# In a notebook, the last statement {fate}.\n# Run it from this folder. The versions are in {VERSIONS}."


def _versions(script: Script, failure: FailedCode) -> str:
    """pip can install from it."""
    on_stack = (frame.package for frame in failure.incident.stack if " " in frame.package and not frame.plumbing)
    used = {*packages.owners(script.module_files).values(), *on_stack}
    lines = [f"# Python {platform.python_version()}", f"# {platform.platform()}"]
    return "\n".join([*lines, *sorted(each.replace(" ", "==") for each in used)]) + "\n"


def _contents(candidate: Candidate, folder: Path) -> Iterator[str]:
    script = candidate.script
    values = f", and the values of {listed(script.literals, 20)}" * bool(script.literals)
    yield "Look through the folder before you share it. It holds:"
    yield f"  - {SCRIPT}: code from the notebook{values}"
    for name, what in script.files.items():
        warning = ". It may hold a secret" * (name in script.suspect)
        yield f"  - {name}: {what}, {size_in_words((folder / name).stat().st_size)}{warning}"
    yield f"  - {VERSIONS}: the versions of Python, the system and the packages"
    if script.is_masked:
        yield f"Secrets in the script were replaced by {secrets.MASK}."
    if script.outside:
        yield f"It also uses these, which are not in the folder: {listed(script.outside)}."
