"""The interval between checkpoints that are dear."""

import asyncio
import os
from types import SimpleNamespace as Fields

import pytest

from safe_torch.supervisor.watch import checkpoint_clock


def first_request(monkeypatch, cost, is_chosen):
    """When the clock first asks for one, by a clock of our own, and what its status says."""
    now, asked = [0.0], []
    monkeypatch.setattr(checkpoint_clock, "time", Fields(monotonic=lambda: now[0]))
    monkeypatch.setattr(checkpoint_clock, "memory", Fields(private=lambda _: 0))

    async def ask(*_):
        asked.append(now[0])

    worker = Fields(pid=os.getpid(), process=Fields(ask=ask))
    snapshot = Fields(process=worker, taken=Fields(seconds=cost, point=None))
    clock = checkpoint_clock.CheckpointClock(
        60,
        lifecycle=Fields(worker=worker, serving_worker=worker),
        ledger=Fields(foreground=lambda: Fields(awaits_input=False)),
        timeline=Fields(running=Fields(count=4)),
        store=Fields(is_on=True, checkpoint=None, current=snapshot),
        has_room_for=lambda _: True,
        is_debugging=lambda: False,
        is_interval_chosen=is_chosen,
    )

    async def run():
        clock.cell_began()
        while not asked:
            now[0] += await clock.look()

    asyncio.run(run())
    return asked[0], " ".join(clock.status())


@pytest.mark.parametrize(
    ("cost", "is_chosen", "seconds", "said"),
    [(0.1, False, 60, ""), (1.8, False, 100, "1 min 40 s"), (99, False, 170, "2 min 50 s"), (99, True, 60, "")],
)
def test_only_the_default_stretches_and_not_past_three_minutes(monkeypatch, cost, is_chosen, seconds, said):
    when, status = first_request(monkeypatch, cost, is_chosen)
    assert when == pytest.approx(seconds, abs=1)
    assert f"In[4] the interval was stretched to {said}" in status if said else not status
