"""Work that does not end"""

from safe_torch.base import frames
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families.waits import innermost_python, is_waiting
from safe_torch.diagnosis.rules import UNPROVEN_HANGS, Rank, Verdict, rule

_SOLVER = (
    r"(?i)(?<!re)solver|libsvm|liblinear|optimi[sz]e|minimi[sz]e|converge|newton|lbfgs|simplex"
    r"|branch_?and_?bound|odeint"
)


@rule("regex-backtracking", UNPROVEN_HANGS)
def regex_backtracking(clues: Clues) -> Verdict | None:
    """The thread is inside a regular expression's matcher."""
    frame = clues.find(r"^_?sre_|^pattern_(sub|match|search|findall)", among=clues.native) or clues.find(
        "^(sub|subn|search|match|fullmatch|findall|split)$",
        r"(^|/)(re|re/__init__|_?regex)\.py",
        innermost_python(clues, 1),
    )
    if not frame or is_waiting(clues):
        return None
    return Verdict(
        "possible" if clues.from_log else "likely",
        "A regular expression is backtracking, which can take exponential time on a long line. "
        "It holds the GIL meanwhile, so no other thread runs.",
        "Remove nested or overlapping repeats such as `(a+)+` and `.*.*`, make them possessive (`a++`), "
        "or cap the length of the text.",
        [f"it was running {frames.describe(frame)}"],
    )


@rule("solver-not-converging", UNPROVEN_HANGS)
def solver_not_converging(clues: Clues) -> Verdict | None:
    """The thread is computing in a solver, or in a method of an object that has no iteration limit."""
    unlimited, unscaled = clues.with_trait("no_iteration_limit"), clues.with_trait("unscaled")
    frame = clues.find(_SOLVER, among=clues.native) or clues.find(library=_SOLVER, among=clues.native)
    if is_waiting(clues) or not (frame or unlimited):
        return None
    cause = "A solver was still iterating. It may never converge, or may only be slow."
    if unlimited:
        cause += f" This {unlimited.type} has no iteration limit."
    if unscaled:
        cause += f" The columns of `{unscaled.name}` are far from unit scale, which slows most solvers badly."
    return Verdict(
        "likely" if unlimited and unscaled else "possible",
        cause,
        "Scale the inputs (as `StandardScaler` does), set a limit such as `max_iter`, and try a small sample first.",
        [f"it was running {frames.describe(frame)}" if frame else "it has no iteration limit"],
    )


@rule("unexplained-work", (*UNPROVEN_HANGS, "exit_hang"), Rank.FALLBACK)
def unexplained_work(clues: Clues) -> Verdict | None:
    """A thread that is not waiting, and that no other rule fits."""
    if is_waiting(clues) or not clues.stack:
        return None
    evidence = [f"it was running {frames.describe(clues.stack[0])}"]
    if clues.from_log or clues.incident.kind != "forced_stop":
        cause = f"It was at work in {frames.describe(clues.stack[0])}. One stack cannot tell slow work from a hang."
        advice = "Take a few more with `py-spy dump --native`. If they stay the same, try a small sample of the input."
    elif not clues.owner:
        cause = "Python itself was still running, and Stop did not end it."
        advice = (
            "If that line makes one long built-in call, split it or try a small sample. "
            "If the code round it catches KeyboardInterrupt, let that through."
        )
    else:
        cause = f"It was computing in {clues.subject}, which does not check for Stop. It may be slow, or loop for ever."
        advice = "Time it on a small sample of the input, and then on larger ones, to see whether it would finish."
    return Verdict("possible", cause, advice, evidence)
