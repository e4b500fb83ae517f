import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safe_torch.supervisor.lifecycle import TRANSITIONS, IllegalTransition, Lifecycle, Phase, Trigger


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(Trigger), max_size=30))
def test_any_history_keeps_the_rules(triggers):
    lifecycle, closed = Lifecycle(), False
    for trigger in triggers:
        phase = lifecycle.phase
        if (phase, trigger) not in TRANSITIONS:
            with pytest.raises(IllegalTransition, match=f"{trigger.name}.*{phase.name}"):
                lifecycle.advance(trigger)
            continue
        lifecycle.advance(trigger)
        previous, phase = phase, lifecycle.phase
        closed = closed or trigger is Trigger.CLOSE
        assert (phase is Phase.CLOSING) == closed
        assert phase is not Phase.SERVING or trigger is Trigger.WORKER_READY
        assert phase is not Phase.RECOVERING or previous is Phase.SERVING


def test_every_open_phase_can_reach_serving():
    reaches = {Phase.SERVING}
    for _ in Phase:
        reaches |= {start for (start, _), end in TRANSITIONS.items() if end in reaches}
    assert reaches == set(Phase) - {Phase.CLOSING}
