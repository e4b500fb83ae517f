"""Puts the findings into words. It says only what was run."""

from collections.abc import Iterator

from safe_torch.base import secrets
from safe_torch.base.words import counted, listed, plain
from safe_torch.rerun.experiments import programs, table
from safe_torch.rerun.experiments.inquiry import FRESH, SCOPES, Findings, Result, Setup
from safe_torch.rerun.experiments.operands import Trait

_TRAITS: dict[Trait, str] = {
    "empty": "is empty",
    "not finite": "holds NaN or infinity",
    "read-only": "is read-only",
    "misaligned": "is misaligned",
    "not contiguous": "is not contiguous",
    "mapped": "is mapped from a file",
}


def lines_of(findings: Findings, with_values: bool = True) -> list[str]:
    """The text of an exception may hold the user's data, so it is left out without values."""
    parts = (_controls(findings, with_values), _inputs(findings), _cures(findings), _rest(findings, with_values))
    text = "\n\n".join(filter(None, map("\n".join, parts)))
    return [plain(line) for line in secrets.mask_source(text).split("\n")]


def _controls(findings: Findings, with_values: bool) -> Iterator[str]:
    statement, setups = findings.failure.statements[0], [each for each in findings.setups if each.controls]
    code = f"`{plain(statement.shown.splitlines()[0], 100)}`" + f" in {statement.function}" * bool(statement.function)
    if any(each.alike for each in setups):
        yield f"Run again unchanged, {code} fails alike."
    elif any(each.passes for each in setups):
        yield f"Run again unchanged, {code} did not fail again, so no change can be shown to cure it."
    else:
        yield f"The failure of {code} cannot be repeated here, so no change can be shown to cure it."
    for setup in setups:
        yield f"  - {SCOPES[setup.scope]}: {_fate(setup, findings.hang_seconds, with_values)}"
    yield from _pointers(findings, setups)


def _fate(setup: Setup, hang_seconds: float, with_values: bool) -> str:
    runs = len(setup.controls)
    if setup.alike:
        hung = f", still running after {hang_seconds:.0f} s" * (setup.controls[0].ending == "hang")
        return f"failed in {setup.alike} of {counted(runs, 'run')}{hung}"
    if setup.passes:
        return f"passed {counted(runs, 'run')}"
    outcome = next(each for each in setup.controls if each.ending != "passed")
    return outcome.in_words(with_values) + ", which is not the same failure" * outcome.is_failure


def _pointers(findings: Findings, setups: list[Setup]) -> Iterator[str]:
    failing, passing = {each.scope for each in setups if each.alike}, {each.scope for each in setups if each.passes}
    if any(each.alike and not each.is_steady for each in setups):
        yield "It fails only now and then, which points to a race between threads or to damaged memory."
    elif not failing and passing:
        tested = "all" in passing
        yield "That points to a race between threads, or to a file or something else outside that has since changed."
        yield f"Earlier cells and the order of imports {'did not bring it back' if tested else 'may matter too'}."
    if "imports" in failing and "alone" in passing:
        yield "So it takes the notebook's other imports: two libraries clash, or their order matters."
    elif "all" in failing and "slice" in passing:
        yield "So it takes something that an earlier cell did, and that this cell does not name."
    elif failing and "alone" in passing:
        yield "So it takes more than the values: what ran before, or a layout, mapping or handle that saving loses."
    endings = [each.controls[-1] for each in setups if not each.alike]
    if not failing and any(each.ending == "raised" and each.is_denied for each in endings):
        yield "Reruns may not change files or use the network. `%safe why --unconfined` lets them."
    if not failing and any(each.ending == "timeout" for each in endings):
        yield "`%safe why --minutes 10` gives each run more time."


def _inputs(findings: Findings) -> Iterator[str]:
    for operand in findings.operands:
        if words := [_TRAITS[trait] for trait in _TRAITS if trait in operand.traits and operand.kind != "list"]:
            yield f"{table.short(operand)} {' and '.join(words)}."
    if not (shrunk := findings.shrunk):
        return
    names = f"{listed([table.short(each) for each in shrunk.group])} ({shrunk.group[0].rows:,} rows)"
    if shrunk.others == "any":
        yield f"No row of {names} is to blame: it fails on {shrunk.rows} alone, and on as few others."
        return
    ending = {"pass": ", and passes without", "fail": ", and also without, so there are more"}.get(shrunk.others, "")
    yield f"Of {names}, it fails on {shrunk.rows} alone{ending}." + " Fewer may do." * (not shrunk.is_smallest)


def _cures(findings: Findings) -> Iterator[str]:
    cures, statement = findings.cures, findings.failure.statements[0]
    by_scope = {each.scope: each for each in findings.setups}
    # The cell is the same code in both places, but only if it is sure to fail in the kernel does a pass say anything.
    cell, fresh = by_scope.get("cell"), by_scope.get("slice")
    restart_cures = cell and fresh and cell.is_steady and cell.alike > 1 and fresh.passes
    if not cures and not restart_cures:
        return
    yield "Cured by:"
    for cure in cures:
        yield f"  - {cure.change.name} (passed {counted(cure.passes, 'run')})"
        yield from (f"      {line}" for line in programs.to_paste(cure.change, statement))
    if fresh and restart_cures:
        yield f"  - a fresh process that runs only what the cell needs (passed {counted(len(fresh.controls), 'run')})"
        yield "      # Restart the kernel, and run only the statements whose variables this cell uses."
    yield "A cure may change your results, or only hide the fault: check what it computes."


def _rest(findings: Findings, with_values: bool) -> Iterator[str]:
    others = [each for each in findings.results.values() if not each.is_cure]
    fresh = ["a fresh process"] * any(each.alike and each.scope in FRESH for each in findings.setups)
    if failing := fresh + [_still(each) for each in others if each.outcome.is_failure]:
        yield "Still fails with:"
        yield from (f"  - {name}" for name in failing)
    if undecided := [each for each in others if not each.outcome.is_failure]:
        yield "Ends otherwise with:"
        yield from (f"  - {each.change.name}: {each.outcome.in_words(with_values)}" for each in undecided)
    untried = [each.name for each in findings.changes if each.name not in findings.results]
    if untried and any(each.alike for each in findings.setups):
        otherwise = "there is a cure" if findings.cures else "the failure was not repeated where they apply"
        why = findings.cut_short or otherwise
        yield f"Not tried, as {why}: {listed(untried, 5)}."
    elif findings.cut_short:
        yield f"It ended early, as {findings.cut_short}."
    if findings.is_out_of_time:
        yield "`%safe why --minutes 10` allows more."


def _still(result: Result) -> str:
    return result.change.name + f" (after {counted(result.passes, 'run')} that passed)" * bool(result.passes)
