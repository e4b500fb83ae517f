"""What Safe Torch itself can do next. Unlike a finding's advice, it depends on the kernel, so it is never saved."""

from safe_torch.base.incident import Incident
from safe_torch.base.words import plain
from safe_torch.diagnosis.engine import has_certain_cause

_ENDS_A_LOOP = ("crash", "exit", "deadlock")


def next_steps(incident: Incident) -> list[str]:
    if incident.child or incident.activity in ("", "call"):
        return []
    steps = []
    # With no copy of the failed process, it runs the cell again from a snapshot.
    has_snapshot = incident.activity == "cell" and incident.state is not None and incident.state.outcome != "lost"
    if (incident.is_kept or has_snapshot) and not has_certain_cause(incident):
        steps.append("`%safe why` looks for the cause by experiment.")
    if incident.in_loop and incident.kind in _ENDS_A_LOOP:
        name = plain(incident.looped_function, 80)
        how = "call" if name else "put its body in a function `f`, call"
        steps.append(
            f"For the loop to go on past a bad item, {how} `safe_torch.isolated({name or 'f'})(...)` "
            "and catch `safe_torch.Failure`. Only the call's result comes back."
        )
    return steps
