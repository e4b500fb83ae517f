"""Moving the variables to a fresh process, through the real kernel."""

import gzip
import os
import time
import zipfile

import pytest

from driver import BAD_FREE, ROOT, SEGFAULT, eventually, is_alive


def test_refresh_moves_names_losses_and_stays_protected(nb):
    nb.ok("import os; pid = os.getpid(); scale = 2\ndef scaled(x): return x * scale")
    nb.ok("rows = (i for i in range(3))")
    refresh, queued = nb.send("before = 1\n%safe refresh"), nb.send("before += 1; scale = 5; before, scaled(2)")
    assert "rows (from In[2]" in nb.wait(refresh).state and refresh.reply["status"] == "ok"
    assert nb.wait(queued).text("execute_result") == "(2, 10)" and queued.reply["execution_count"] == 4
    assert "Cell In[1], line 2" in nb.run("scaled(None)").report
    assert "fresh process" not in nb.crash().state
    assert nb.value("os.getpid() != pid, before") == "(True, 2)"
    assert eventually(lambda: len(nb.family()) == 3)


def test_variables_that_crash_or_hang_either_end_cost_only_themselves(open_notebook):
    nb = open_notebook(recovery_seconds=3)
    nb.ok(
        "import ctypes, os, signal\nclass Reduces:\n    def __init__(self, how): self.how = how\n"
        "    def __reduce__(self): return self.how()\nfirst = [1]\n"
        "dump_crash, dump_hang = Reduces(os.abort), Reduces(signal.pause)\n"
        "load_exit, load_hang = Reduces(lambda: (os._exit, (1,))), Reduces(lambda: (signal.pause, ()))\n"
        "load_crash = Reduces(lambda: (os.abort, ())); last = [first]"
    )
    state = nb.ok("%safe refresh", 120).state
    for loss in (
        "dump_crash (from In[1]; pickling",
        "dump_hang (from In[1]; pickling",
        "load_hang (from In[1]; loading",
    ):
        assert loss in state
    assert "load_exit" in state and "load_crash" in state
    assert nb.value("last[0] is first") == "True" and not nb.saved_reports()


def test_stop_cancels_a_move_and_keeps_the_old_process(nb):
    nb.ok("import os, time; pid = os.getpid()\nclass Slow:\n    def __reduce__(self): time.sleep(600)\nslow = Slow()")
    cell = nb.wait_for_text(nb.send("%safe refresh"), "Press Stop to cancel")
    nb.manager.interrupt_kernel()
    assert "Nothing was moved: you pressed Stop" in nb.wait(cell).shown and "Moving" not in cell.displays_left
    assert nb.value("os.getpid() == pid, type(slow).__name__") == "(True, 'Slow')"
    assert eventually(lambda: len(nb.family()) == 3)


@pytest.mark.parametrize("after_a_crash", [False, True])
def test_a_move_writes_out_buffers_once(nb, after_a_crash):
    nb.ok("logs = open('w', 'w'), open('a', 'ab'); logs[0].write('kept'); logs[1].write(b'kept')")
    if after_a_crash:
        nb.ok("get_ipython().parent.parent.init_sockets = None")
    assert "fresh process" in (nb.crash("logs[1].flush()") if after_a_crash else nb.ok("%safe refresh")).state
    assert [(nb.folder / name).read_text() for name in "wa"] == ["kept", "kept"]


def test_a_move_keeps_odd_names(nb):
    nb.ok("__version__, _7, _i9 = 'abc'; globals()[1, 2] = 'd'; globals()[3,] = (i for i in ()); 'an output'")
    nb.ok("__import__('asyncio').ensure_future(__import__('asyncio').sleep(600));")
    state = nb.ok("%safe refresh").state
    assert "asyncio tasks (sleep had not finished)" in state
    assert "4 variables" in state and "Not restored: globals()[(3,)]" in state
    assert nb.value("__version__ + _7 + _i9 + globals()[1, 2]") == "'abcd'"


def test_the_shells_state_and_the_hash_seed_come_across(nb):
    (nb.folder / "mine.py").write_text("import contextvars; mode = contextvars.ContextVar('mode')\ndef f(): return 1")
    nb.ok("%load_ext autoreload\n%autoreload 2\n%precision 2\nimport mine, os; mine.mode.set('on'); seen = hash('a')")
    nb.ok(
        "shell, cells = get_ipython(), []; shell.register_magic_function(lambda line: line * 2, 'line', 'twice')\n"
        "shell.events.register('post_run_cell', lambda result: cells.append(1))\n"
        "shell.display_formatter.formatters['text/plain'].for_type(range, lambda value, out, _: out.text('a range'))"
    )
    assert "Not " not in nb.ok("%safe refresh").state
    assert nb.value("hash('a') == seen, 'PYTHONHASHSEED' in os.environ, mine.mode.get()") == "(True, False, 'on')"
    assert nb.value("cells.clear(); 1 / 3, range(1)") == "(0.33, a range)" and nb.value("cells") == "[1]"
    assert nb.value("%twice a") == "'aa'"
    (nb.folder / "mine.py").write_text("def f(): return 22")
    os.utime(nb.folder / "mine.py", (time.time() + 9,) * 2)
    assert nb.value("mine.f()") == "22"


def test_a_refresh_closes_what_stays_and_leaves_what_moved(nb):
    (nb.folder / "holder.py").write_text("archive = None")
    nb.ok(
        "import gzip, holder, tempfile, zipfile; packed = gzip.open('a.gz', 'wt'); packed.write('hi')\n"
        "holder.archive = zipfile.ZipFile('a.zip', 'w'); holder.archive.writestr('a', 'b')\n"
        "folder = tempfile.TemporaryDirectory(dir='.', prefix='d-')\n"
        "file = tempfile.NamedTemporaryFile(dir='.', prefix='f-')\n"
        "packed"
    )
    assert "state inside holder (holder.archive" in nb.ok("%safe refresh").state
    assert gzip.decompress((nb.folder / "a.gz").read_bytes()) == b"hi" and zipfile.is_zipfile(nb.folder / "a.zip")
    assert [path.name[0] for path in nb.folder.glob("[df]-*")] == ["d"]
    nb.ok("del folder")
    assert not list(nb.folder.glob("d-*"))


def test_a_slow_import_is_no_hang_and_one_that_hangs_or_crashes_costs_only_itself(open_notebook):
    nb = open_notebook(recovery_seconds=1)
    (nb.folder / "site-packages").mkdir()
    again = "import os, threading, time\nif os.path.exists('again'):\n    "
    for name, code in {"slow": "time.sleep(1.5)", "stuck": "threading.Event().wait()", "fatal": "os.abort()"}.items():
        (nb.folder / f"site-packages/{name}.py").write_text(again + code)
    nb.ok("import sys; sys.path.append('site-packages'); import slow, stuck, fatal; open('again', 'w').close()")
    state = nb.ok("%safe refresh").state
    assert "inside stuck (importing it failed: it hung" in state and "inside fatal (importing it failed" in state
    assert "slow" not in state and nb.value("slow.__name__") == "'slow'"


def test_refresh_works_with_snapshots_off(open_notebook):
    nb = open_notebook(snapshots=False)
    assert "in a fresh process" in nb.ok("x = 1\n%safe refresh").state
    assert nb.value("x") == "1" and eventually(lambda: len(nb.family()) == 2)


def test_heap_corruption_that_comes_back_moves_to_a_clean_heap(nb):
    nb.ok("import ctypes; x = [1]")
    assert "fresh process" not in nb.run(BAD_FREE).state
    assert "Heap corruption came back" in nb.run(BAD_FREE).state
    assert nb.value("x") == "[1]"
    assert "fresh process" not in nb.run(SEGFAULT).state


def test_a_sticky_cuda_error_is_explained_and_out_of_memory_is_not(nb):
    cell = nb.run("raise RuntimeError('CUDA error: an illegal memory access was encountered')")
    assert cell.ename == "RuntimeError" and "%safe refresh" in cell.shown
    assert "%safe refresh" not in nb.run("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')").shown


def test_a_shutdown_that_follows_the_reply_at_once_still_runs_the_clean_up(open_notebook, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'safe_torch' in sys.orig_argv:\n"
        "    from safe_torch.supervisor.front.answers import Answers\n"
        "    def answer(*arguments, really=Answers.after_withheld_cell, **options):\n"
        "        really(*arguments, **options)\n"
        "        while not os.path.exists('asked'): time.sleep(0.01)\n"
        "    Answers.after_withheld_cell = answer\n"
    )
    nb = open_notebook(env={"PYTHONPATH": f"{tmp_path / 'slow'}:{ROOT / 'kernel'}"})
    nb.ok("import tempfile; folder = tempfile.TemporaryDirectory(dir='.', prefix='d-')")
    nb.ok("%safe refresh")
    nb.client.shutdown()
    (nb.folder / "asked").touch()
    assert eventually(lambda: not is_alive(nb.process))
    assert not list(nb.folder.glob("d-*"))


@pytest.mark.parametrize("is_under_way", [False, True])
def test_a_shutdown_during_a_refresh_lets_the_old_process_exit_in_order(nb, is_under_way):
    nb.ok("import atexit, os, time; atexit.register(os.mkdir, 'exited')")
    if is_under_way:
        nb.ok("class Slow:\n    def __reduce__(self): time.sleep(600)\nslow = Slow()")
        nb.wait_for_text(nb.send("%safe refresh"), "Press Stop to cancel")
    else:
        waiting = "while not os.path.exists('asked'): time.sleep(0.01)"
        nb.wait_for_text(nb.send(f"%safe refresh\nprint('go', flush=True)\n{waiting}"), "go")
    nb.client.shutdown(reply=True, timeout=30)
    (nb.folder / "asked").touch()
    assert eventually(lambda: not is_alive(nb.process)) and (nb.folder / "exited").exists()


def test_stop_does_not_cancel_the_last_route_to_the_variables(nb):
    nb.ok(
        "import os, time; get_ipython().parent.parent.init_sockets = None\nclass Slow:\n    def __reduce__(self):\n"
        "        while not os.path.exists('pressed'): time.sleep(0.01)\n        return int, (7,)\nslow = Slow()"
    )
    cell = nb.wait_for_text(nb.send(SEGFAULT), "Stop is ignored")
    nb.manager.interrupt_kernel()
    (nb.folder / "pressed").touch()
    assert "fresh process" in nb.wait(cell).state and nb.value("slow") == "7"
