"""An error in the supervisor's own code, at any step, leaves no request unanswered and no watch dead."""

import json
import sys
from pathlib import Path

import pytest

from driver import SEGFAULT, eventually

WATCHES = ("watch.crash_watch", "watch.hang_watch", "watch.memory_guard", "watch.snapshot_watch", "watch.stalls")


class Saboteur:
    def __init__(self, folder):
        self.order, self.steps = folder / "sabotage", folder / "steps"
        (spec := folder / "kernels/saboteur").mkdir(parents=True)
        argv = [sys.executable, str(Path(__file__).with_name("saboteur.py")), "-f", "{connection_file}"]
        (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "", "language": "python"}))

    def steps_of(self, action, *prefixes):
        self.steps.write_text("")
        action()
        return [step for step in dict.fromkeys(self.steps.read_text().split()) if step.startswith(prefixes)]

    def strike(self, step):
        (draft := self.order.with_suffix(".new")).write_text(step)
        draft.replace(self.order)


@pytest.fixture
def saboteur(tmp_path):
    return Saboteur(tmp_path)


@pytest.fixture
def nb(saboteur, open_notebook):
    return open_notebook(kernel="saboteur", stall_seconds=0.5, memory_limit="4G")


def test_a_crash_is_answered_truly_whichever_step_fails(nb, saboteur):
    nb.ok("x = 0")
    steps = saboteur.steps_of(nb.crash, "recovery", "reporting", "front.answers", "front.debug", "watch.crash")
    assert len(steps) > 30
    for number, step in enumerate(steps):
        nb.ok(f"x = {number}")
        saboteur.strike(step)
        cell = nb.run(f"x = -1\n{SEGFAULT}")
        assert cell.ename == "NativeCrash" and "State: your" in cell.shown, (step, cell.shown)
        assert nb.value("x") == str(number), step
        assert eventually(lambda: len(nb.family()) == 3), (step, nb.family())


def test_a_refresh_is_answered_and_keeps_the_variables_whichever_step_fails(nb, saboteur):
    nb.ok("x = 0")
    steps = saboteur.steps_of(lambda: nb.ok("%safe refresh"), "recovery", "front.answers", "snapshots")
    assert len(steps) > 15
    for number, step in enumerate(steps):
        nb.ok(f"x = {number}")
        nb.snapshot()
        saboteur.strike(step)
        assert nb.ok("%safe refresh").shown, step
        saboteur.strike("")
        assert nb.value("x") == str(number), step
    assert eventually(lambda: len(nb.family()) == 3)


@pytest.mark.parametrize("step", ["switch:Switch._start_fresh", "workers:Workers.order_start"])
def test_a_start_that_fails_is_tried_again_by_a_cell(saboteur, open_notebook, step):
    saboteur.strike(f"recovery.{step}")
    nb = open_notebook(kernel="saboteur")
    assert not saboteur.order.exists() and nb.value("6 * 7") == "42"
    assert eventually(lambda: len(nb.family()) == 3)


def test_each_watch_goes_on_and_the_user_is_told(nb, saboteur):
    blocked = nb.send("import threading; threading.Event().wait()")
    steps = saboteur.steps_of(lambda: nb.wait_for_text(blocked, "no progress"), *WATCHES)
    looks = [step for step in steps if step.endswith(".look")]
    assert len(looks) == 4
    for step in [*looks, "watch.stalls:StallWatch.sample", "watch.deadlocks:find"]:
        saboteur.strike(step)
        assert eventually(lambda: not saboteur.order.exists()), step
    saboteur.steps.write_text("")
    assert eventually(lambda: set(looks) <= set(saboteur.steps.read_text().split()))
    assert nb.wait_until(lambda: blocked.shown.count("may miss something") == 4), blocked.shown


def test_stop_can_be_forced_after_its_offer_has_failed(nb, saboteur):
    stuck = nb.wait_for_text(
        nb.send("import itertools as it; sum(it.chain(map(__import__('os').write, [1], [b'go']), range(10**14)))"), "go"
    )
    saboteur.strike("watch.stop_button:StopButton._offer_force")
    assert eventually(lambda: nb.manager.interrupt_kernel() or nb.wait_until(lambda: stuck.done, 1), 40)
    assert stuck.ename == "ForcedStop" and not saboteur.order.exists()
