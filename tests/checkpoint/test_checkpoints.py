"""A failure late in a long cell costs only the time since its last checkpoint."""

import sys

import pytest

from driver import BAD_FREE, SEGFAULT, eventually

# `saved()` is the handshake: it is true once the supervisor has a checkpoint that it did not have when the cell began.
SETUP = """
import asyncio, os, safe_torch, sys, time
from safe_torch.base.procfs import children, read
def checkpoints(): return {n for n in children(os.getppid()) if read(f'/proc/{n}/comm') == 'checkpoint\\n'}
def begin(): global older; older = checkpoints()
def saved(): return bool(checkpoints() - older)
get_ipython().events.register('pre_run_cell', lambda _: begin())
first = second = 0
"""
LOOP = "for epoch in range(10**6):\n    if saved(): break\n    first += 1\n    time.sleep(0.02)\n    second += 1\n"
LIBRARY = """
import time
def spin(state, until):
    while not until(): state['n'] += 1; time.sleep(0.01)
def fit(model, optimizer, steps, until=bool, workers=0):
    import torch
    rows = torch.arange(steps * 4.0).sin().reshape(-1, 1).expand(-1, 64)
    for batch in torch.utils.data.DataLoader(rows, 4, num_workers=workers):
        if until(): return
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step(); time.sleep(0.002)
"""


@pytest.fixture
def nb(open_notebook, tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    notebook = open_notebook(checkpoint_seconds=0.4, recovery_seconds=4, memory_limit="2G")
    notebook.ok(SETUP)
    return notebook


@pytest.mark.parametrize(
    ("ending", "word"), [(SEGFAULT, "crash"), ("os._exit(1)", "exit"), ("os.kill(os.getpid(), 9)", "crash")]
)
def test_progress_is_offered_and_comes_back_between_two_passes(nb, ending, word):
    state = nb.run(LOOP + ending).state
    assert "`%safe rescue` gives them as they were" in state and f"before the {word} (line 1, after epoch = " in state
    assert "epoch =" not in str(nb.saved_reports())
    assert nb.value("first, second") == "(0, 0)" and "Checkpoint: %safe rescue" in nb.ok("%safe status").shown
    rescue = nb.ok("%safe rescue")
    assert "between two passes" in rescue.state and "effects of In[3], which ran since, were" in rescue.state
    assert f"go on from epoch = {nb.value('first')}." in rescue.shown
    assert nb.value("first == second == epoch + 1 > 0, sys.gettrace()") == "(True, None)"
    assert "has been used" in nb.ok("%safe rescue").shown
    assert eventually(lambda: len(nb.family()) == 3)


def test_a_rescued_kernel_is_protected_at_once_and_its_queue_goes_on(nb):
    nb.crash(LOOP)
    cells = [nb.send("%safe rescue"), nb.send(f"first = -1; {SEGFAULT}")]
    assert "after In[3]" in nb.wait(cells[1]).state and "lost" not in cells[1].state
    assert nb.value("first == second > 0") == "True"


def test_the_outer_loop_is_preferred_to_one_that_is_part_of_its_step(nb):
    nb.crash(
        "weights = [0] * 20\ntry:\n  while not saved():\n    for i in range(20): weights[i] += 1; time.sleep(0.001)\n"
        "    squares = [w * w for w in weights]\nfinally: weights.clear()"
    )
    assert "go on by running the loop again" in nb.ok("%safe rescue").shown
    assert nb.value("set(squares) == {weights[0] ** 2} and len(set(weights))") == "1"


def test_an_inner_loop_will_do_when_the_outer_one_does_not_come_round(nb):
    state = nb.crash("for fold in [7]:\n" + "".join(f"    {line}\n" for line in LOOP.splitlines())).state
    assert "(line 2, fold = 7, after epoch = " in state


def test_a_rescue_runs_no_more_of_the_cell_and_leaves_its_frames(nb):
    nb.ok("import contextlib; log = []\ndef note(word): log.append(word); return True")
    nb.crash(
        "def work():\n    losses = [1, 2]\n    try:\n        try: safe_torch.checkpoint()\n        except: pass\n"
        "        note('body')\n    finally: note('finally')\n"
        "for _ in range(3):\n    with contextlib.suppress(BaseException): work(); note('same line')\n"
        "    note('loop')\n    break\n"
        "note('next statement')"
    )
    assert "where it called checkpoint()" in nb.ok("%safe rescue").state
    assert nb.value("log") == "[]"
    assert "[1, 2]" in nb.converse("%debug", "p losses", "q").text("stream").rpartition("work")[2]


def test_between_statements_it_says_which_comes_next(nb):
    nb.crash("first = 1; second = 1\n" + "any(saved() or time.sleep(0.3) for _ in range(2)); first += 1\n" * 9)
    rescue = nb.ok("%safe rescue")
    assert "between two of its statements" in rescue.state
    assert f"go on from line {int(nb.value('first')) + 1}." in rescue.shown


def test_with_no_whole_moment_one_is_taken_anywhere_and_says_so(nb):
    nb.ok("import library; state = {'n': 0}")
    assert "mid-step" in nb.crash("try: library.spin(state, saved)\nfinally: state['n'] = 0").state
    assert "may be in mid-step" in nb.ok("%safe rescue").state and nb.value("state['n'] > 0") == "True"


@pytest.mark.parametrize(
    "cell",
    [
        LOOP.replace("time.sleep", "await asyncio.sleep"),
        "async def work():\n    global first, second\n"
        "    while not saved(): first += 1; await asyncio.sleep(0.02); second += 1\nawait asyncio.gather(work())\n",
        "first = second = 1; done = asyncio.Event(); loop = asyncio.get_running_loop()\n"
        "def poll(): done.set() if saved() else loop.call_later(0.05, poll)\npoll(); await done.wait(); first = 5\n",
    ],
    ids=["loop", "task", "one await"],
)
def test_a_cell_that_awaits_gets_checkpoints(nb, cell):
    nb.crash(cell)
    assert not nb.ok("%safe rescue").text("stream", "error")
    assert nb.value("before = first; await asyncio.sleep(0.1); first == second == before > 0") == "True"


def test_a_librarys_training_loop_comes_back_at_a_whole_step(nb):
    pytest.importorskip("torch")
    nb.ok(
        "import library, torch\ndef fresh():\n    torch.manual_seed(0); model = torch.nn.Linear(64, 64)\n"
        "    return model, torch.optim.Adam(model.parameters())\nmodel, optimizer = fresh()"
    )
    nb.crash(
        "with torch.autocast('cpu', enabled=False), torch.no_grad(), "
        "torch.enable_grad(): library.fit(model, optimizer, 50_000, saved, 1)"
    )
    assert "just after an optimizer step" in nb.ok("%safe rescue").state
    nb.ok("(steps,) = {int(each['step']) for each in optimizer.state.values()}; clean, other = fresh()")
    assert (
        nb.value("library.fit(clean, other, steps); torch.equal(model.weight, clean.weight), torch.is_grad_enabled()")
        == "(True, True)"
    )


def test_a_healthy_cell_notices_nothing_and_leaves_nothing(nb):
    nb.ok("import ctypes, signal; calls = []; tracer = lambda *_: calls.append(1)")
    cell = nb.ok("while not saved(): assert ctypes.CDLL(None).usleep(150_000) == 0\nassert sys.gettrace() is None")
    assert not cell.shown and eventually(lambda: len(nb.family()) == 3)
    nb.ok("sys.settrace(tracer); sys.setprofile(tracer)\nwhile not saved(): time.sleep(0.02)")
    assert nb.value("sys.gettrace() is sys.getprofile() is tracer") == "True"
    if sys.version_info >= (3, 12):
        assert nb.value("set(map(sys.monitoring.get_tool, (3, 4)))") == "{None}"
    assert "no checkpoint" in nb.ok("%safe rescue").shown


def test_a_checkpoint_needs_none_of_the_cells_recursion_and_is_hidden_from_its_tracers(nb):
    nb.ok(
        "def room(n=0):\n    try: return room(n + 1)\n    except RecursionError: return n\n"
        "def down(n, work): return down(n - 1, work) if n else work()\n"
        "def wait():\n    while not saved(): time.sleep(0.02)\n"
        "def spin():\n    end = time.monotonic() + 1\n    while time.monotonic() < end: time.sleep(0.02)\n"
        "files = set(); note = lambda frame, *_: files.add(frame.f_code.co_filename)"
    )
    nb.ok("down(room() - 20, wait)")
    nb.ok("down(room() - 4, spin)")
    nb.ok(
        "def run(): sys.settrace(note); sys.setprofile(note); wait(); sys.settrace(None); sys.setprofile(None)\nrun()"
    )
    assert nb.value("[os.path.basename(file) for file in files if 'safe_torch/' in file]") == "['procfs.py']"


def test_stop_and_alarms_that_fall_in_a_checkpoint_are_not_lost(nb):
    nb.ok("import signal; from safe_torch.worker import fixups; keep = fixups.descriptors_to_keep")
    during = (
        "fixups.descriptors_to_keep = lambda: (setattr(fixups, 'descriptors_to_keep', keep), "
        "os.kill(os.getpid(), {}), keep())[2]"
    )
    assert nb.run(during.format("signal.SIGINT") + "\nsafe_torch.checkpoint(); first = 1").ename == "KeyboardInterrupt"
    nb.ok("signal.signal(signal.SIGALRM, lambda *_: 1 / 0)")
    assert nb.run(during.format("signal.SIGALRM") + "\nsafe_torch.checkpoint(); first = 1").ename == "ZeroDivisionError"
    assert nb.value("first") == "0"


def test_the_user_is_told_when_the_offer_goes(open_notebook):
    nb = open_notebook(checkpoint_seconds=0, memory_limit="700M")
    nb.ok("import os, safe_torch")
    assert "rescue" not in nb.run("os.kill(os.getpid(), 9)").state
    assert "checkpoints are turned off" in nb.ok("%safe rescue").shown
    nb.crash("held = b'x' * (400 << 20); safe_torch.checkpoint()")
    growing = nb.send("mine = b'x' * (350 << 20); input()")
    nb.wait_for_text(growing, "can no longer be rescued")
    assert nb.wait_until(lambda: growing.prompt is not None)
    nb.client.input("")
    assert nb.wait(growing).reply["status"] == "ok"


def test_if_a_rescue_fails_the_present_kernel_stays(nb):
    nb.crash(
        "from safe_torch.worker import fixups; fixups.apply, real = lambda *_, **__: os.abort(), fixups.apply\n"
        "safe_torch.checkpoint()"
    )
    nb.ok("first = 5")
    assert "The rescue failed: it crashed" in nb.ok("%safe rescue").shown and nb.value("first") == "5"


def test_after_heap_corruption_the_offer_warns(nb):
    cell = nb.run(f"safe_torch.checkpoint()\n{BAD_FREE}")
    assert "may be damaged" in cell.state and "may be damaged" in nb.ok("%safe rescue").state


def test_the_function_does_nothing_in_a_script_or_a_child(nb):
    script = "import safe_torch, sys; safe_torch.checkpoint(); print([m for m in sys.modules if 'safe_torch.' in m])"
    assert nb.value(f"import subprocess; subprocess.check_output([sys.executable, '-c', {script!r}])") == "b'[]\\n'"
    forking = "import multiprocessing as mp; child = mp.get_context('fork').Process(target=safe_torch.checkpoint)"
    assert "into the cell" not in nb.crash(f"{forking}; child.start(); child.join(); assert child.exitcode == 0").state


def test_a_rescue_does_not_end_a_cell_in_a_subshell(nb):
    subshell = nb.ask("create_subshell_request", channel="control")["subshell_id"]
    nb.crash("first = 1; safe_torch.checkpoint()")
    waiting = "print('go', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    busy = nb.wait_for_text(nb.send(waiting, subshell=subshell), "go")
    assert "a cell is running in a subshell" in nb.ok("%safe rescue").shown
    (nb.folder / "go").touch()
    assert nb.wait(busy).reply["status"] == "ok" and busy.shown.count("go") == 1
    nb.ok("%safe rescue")
    assert nb.value("first") == "1"


def test_a_lost_checkpoint_is_the_reason_for_having_none(open_notebook):
    nb = open_notebook(checkpoint_seconds=600)
    nb.ok(SETUP)
    nb.snapshot()
    nb.run(
        "safe_torch.checkpoint(); time.sleep(0.5); os.kill(max(checkpoints()), 9)\n"
        "while saved(): time.sleep(0.01)\nos.kill(os.getpid(), 9)"
    )
    assert "there is no checkpoint (the snapshot process was killed)" in nb.ok("%safe rescue").shown


def test_a_rescue_does_not_run_an_executors_queue(nb):
    nb.ok("from concurrent.futures import ThreadPoolExecutor\ndef job(n): time.sleep(0.5); return n")
    nb.run(
        "with ThreadPoolExecutor(1) as pool:\n    futures = [pool.submit(job, n) for n in (1, 0, 2)]\n"
        f"    while not futures[0].running(): time.sleep(0.001)\n    safe_torch.checkpoint()\n    {SEGFAULT}"
    )
    assert "2 unfinished executor tasks" in nb.ok("%safe rescue").state
    assert nb.value("futures[0].result(), type(futures[2].exception()).__name__") == "(1, 'BrokenExecutor')"


def test_a_rescue_names_the_files_that_are_newer(nb):
    nb.run(
        f"try:\n    safe_torch.checkpoint(); open('best.pt', 'w').close()\n    {SEGFAULT}\n"
        "finally:\n    open('last.pt', 'w').close()"
    )
    state = nb.ok("%safe rescue").state
    assert "are not set back: best.pt" in state and not (nb.folder / "last.pt").exists()


def test_a_rescue_names_the_cells_that_it_discards(nb):
    nb.crash("safe_torch.checkpoint()")
    assert "discarded" not in nb.ok("# go back\n%safe rescue").state
    nb.crash("safe_torch.checkpoint()")
    nb.ok("first = 7")
    assert "effects of In[5], which ran since" in nb.ok("%safe rescue").state


def test_a_leaking_cell_keeps_a_checkpoint_that_leaves_room_for_its_rescue(open_notebook):
    nb = open_notebook(checkpoint_seconds=0.5, memory_limit="512M")
    nb.ok("import safe_torch, time; held = []")
    leak = "safe_torch.checkpoint()\nheld.append(b'x' * (350 << 20))\n"
    cell = nb.run(leak + "while True: held.append(b'x' * (1 << 20)); time.sleep(0.05)")
    assert cell.ename == "OutOfMemory" and "%safe rescue" in cell.state
    assert "your variables are as they were" in nb.ok("%safe rescue").state
    assert int(nb.value("len(held)")) <= 5
