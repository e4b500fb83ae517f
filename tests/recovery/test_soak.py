"""Random steps against a plain model of the namespace."""

import os
import random

from driver import SEGFAULT, eventually
from safe_torch.supervisor.snapshots.retention import UNDO_CELLS

DEATHS = [
    SEGFAULT,
    "import os; os.abort()",
    "import os; os.kill(os.getpid(), 9)",
    "import os; os._exit(1)",
    "import ctypes; ctypes.CDLL(None).exit(0)",
    "import signal; signal.raise_signal(signal.SIGBUS)",
    "import ctypes, threading; t = threading.Thread(target=ctypes.string_at, args=[0]); t.start(); t.join()",
]


def descriptors_held(nb):
    for _ in range(UNDO_CELLS):  # the supervisor has a link to each snapshot that is kept for undo
        nb.ok("pass")
    nb.snapshot()
    assert eventually(lambda: len(nb.family()) == 3)
    return sum(process.num_fds() for process in nb.family())


def test_random_steps_match_the_model_and_leak_nothing(nb):
    chance = random.Random(int(os.environ.get("SOAK_SEED", "1")))
    model = {name: [] for name in "abcde"}
    nb.ok("; ".join(f"{name} = []" for name in model))

    nb.crash()
    descriptors = descriptors_held(nb)
    for step in range(int(os.environ.get("SOAK_STEPS", "150"))):
        name, other = chance.sample(list(model), 2)
        change = chance.choice([f"{name} = [{step}]", f"{name}.append({step})", f"{name} = {other}"])
        action = chance.choices(["run", "print", "raise", "die", "interrupt", "run all"], [8, 2, 1, 3, 1, 1])[0]
        if action == "die":
            cell = nb.run(f"{change}; print({step})\n{chance.choice(DEATHS)}")
            assert cell.ename in ("NativeCrash", "NativeExit") and cell.text("stream") == f"{step}\n"
            assert "lost" not in cell.state
        elif action == "run all":
            cells = [nb.send(code) for code in (change, f"input(); {change}; {chance.choice(DEATHS)}", change)]
            assert nb.wait_until(lambda cells=cells: cells[1].prompt is not None)
            nb.client.input("")
            assert nb.wait(cells[2]).reply["status"] == "aborted"
        elif action == "interrupt":
            cell = nb.send_and_await_sleep(f"{change}; print('go', flush=True); __import__('time').sleep(60)")
            nb.manager.interrupt_kernel()
            assert nb.wait(cell).ename == "KeyboardInterrupt"
        else:
            cell = nb.run(change + {"run": "", "print": f"; print({step})", "raise": "; 1 / 0"}[action])
            assert cell.text("stream") == (f"{step}\n" if action == "print" else "")
        if action != "die":
            exec(change, {}, model)
        assert nb.ok("print([a, b, c, d, e], end='')").text("stream") == str(list(model.values())), (step, action)
    assert eventually(lambda: descriptors_held(nb) <= descriptors)


def test_an_interrupt_inside_print_leaks_nothing_at_a_rollback(nb):
    nb.ok("import sys\ndef stop(frame, *_):\n    if 'journal' in frame.f_code.co_filename: raise KeyboardInterrupt")
    nb.crash()
    descriptors = min(descriptors_held(nb) for _ in range(3))  # the history's files come and go
    assert nb.run("sys.setprofile(stop); print(1)").ename == "KeyboardInterrupt"
    nb.crash()
    assert eventually(lambda: descriptors_held(nb) <= descriptors)
