"""A failure can be looked into, and its work kept, as after an exception."""

import fcntl
import zipfile

import pytest

from driver import SEGFAULT, eventually

BATCH = """
import ctypes, os
paths = [f'img_{n}.png' for n in range(1000)]
class Score(int): pass
def score(path):
    if path.endswith('_431.png'):
        FAIL
    return Score(len(path))
def process(paths):
    out = []; same = out; rows = (n for n in paths)
    for i, path in enumerate(paths):
        out.append(score(path))
"""
FAILURES = {
    "gil_held": "ctypes.string_at(0)",
    "gil_free": "ctypes.CDLL(None).strlen(0)",
    "exit": "ctypes.CDLL(None).exit(3)",
    "deadlock": "c = ctypes.PyDLL(None); t = ctypes.c_ulong(); f = ctypes.CFUNCTYPE(None)(int); "
    "c.pthread_create(ctypes.byref(t), None, f, None); c.pthread_join(t, None)",
}


def fail_in_batch(nb, failure="gil_held"):
    nb.ok(BATCH.replace("FAIL", FAILURES[failure]))
    cell = nb.run("process(paths)", 120)
    assert cell.reply["status"] == "error"
    return cell


@pytest.mark.parametrize("failure", FAILURES)
def test_each_kind_of_failure_can_be_debugged_and_rescued_by_name(veteran, failure):
    nb = veteran
    assert "%safe rescue out" in fail_in_batch(nb, failure).state
    said = nb.converse("%debug", "where", "up", "print(len(out))", "up", "print(len(out))", "q").shown
    assert "431" in said and "safe_torch" not in said and "IPython" not in said
    traceback = nb.ok("%tb").shown
    assert "process" in traceback and "score" in traceback
    nb.ok("later = (n for n in range(3))")
    assert "as they were when In[" in nb.ok("%safe rescue out, same i").shown
    assert nb.value("len(out), i, same is out, type(out[0]) is Score, next(later)") == "(431, 431, True, True, 0)"


def test_mistakes_and_crashes_cost_nothing_and_debug_follows_the_newest_error(nb):
    fail_in_batch(nb)
    wrong = nb.run("%safe rescue out outt")
    assert wrong.ename == "UsageError" and "no outt" in wrong.shown and "It had: out" in wrong.shown
    assert nb.value("'out' in globals()") == "False"
    assert nb.ask("complete_request", {"code": "%safe rescue sa", "cursor_pos": 15})["matches"] == ["same"]
    assert "has crashed" in nb.converse("%debug", f"!{SEGFAULT}").shown
    assert "has crashed" in nb.converse("%debug", "!import os; os.abort()").shown
    assert "process" in nb.converse("%debug", "where", "q").shown
    partly = nb.run("%safe rescue rows out")
    assert "Rescued out" in partly.shown and "Not rescued: rows" in partly.shown
    nb.ok("%safe undo")
    nb.run("def plain():\n    mark = 12345\n    1 / 0\nplain()")
    nb.run("%safe nonsense")
    assert "12346" in nb.converse("%debug", "p mark + 1", "q").shown and "ZeroDivision" in nb.ok("%tb").shown
    nb.ok("%safe rescue i")
    assert nb.value("i, 'out' in globals()") == "(431, False)"
    nb.run("os.kill(os.getpid(), 9)")
    for command in ("%debug", "%tb", "%safe rescue i", "%safe rescue", "%safe rescue --at-crash"):
        assert "SIGKILL" in nb.run(command).shown, command


def test_pdb_opens_in_the_failed_cell_which_still_fails(nb):
    nb.ok("%pdb on")
    nb.ok(BATCH.replace("FAIL", FAILURES["gil_free"]))
    cell, queued = nb.send("process(paths)"), nb.send("ran = 1")
    nb.answer(cell, "p path.upper()", "q")
    assert nb.wait(cell).ename == "NativeCrash" and "IMG_431" in cell.shown
    assert nb.wait(queued).reply["status"] == "aborted" and nb.ok("1").reply["execution_count"] == 4
    assert nb.run(SEGFAULT, allow_stdin=False).ename == "NativeCrash"


def test_everything_is_rescued_at_the_crash_and_locals_stay_in_reach(nb):
    nb.ok("import contextlib, io, safe_torch; done = []; same = done")
    loop = "def work():\n    mine = [7]\n    for n in range(9):\n        n == 3 and CHECKPOINT; done.append(n)\n    "
    quietly = "with contextlib.redirect_stdout(io.StringIO()): work()"
    state = nb.run(f"{loop.replace('CHECKPOINT', 'None')}{SEGFAULT}\n{quietly}").state
    assert "`%safe rescue` gives all the variables" in state and nb.value("done") == "[]"
    assert "mid-step" in (state := nb.ok("%safe rescue").state) and "Not restored" not in state
    nb.ok("%safe rescue mine")
    assert nb.ok("print(len(done), same is done, mine); done.clear()").shown.strip() == "9 True [7]"
    nb.run(f"{loop.replace('CHECKPOINT', 'safe_torch.checkpoint()')}mine.clear(); {SEGFAULT}\nwork()")
    assert "mine" in nb.ok("%safe rescue").state
    nb.run("typo")
    nb.ok("%safe rescue mine")
    assert nb.value("len(done), mine") == "(3, [7])"
    nb.ok("%safe rescue --at-crash")
    assert nb.value("len(done)") == "9" and "work" in nb.ok("%tb").shown


def test_the_offer_outlasts_healthy_cells_until_a_newer_failure(nb):
    nb.ok("import safe_torch")
    nb.crash("hours = 3; safe_torch.checkpoint()")
    nb.ok("safe_torch.checkpoint()")
    assert nb.run("safe_torch.checkpoint(); raise KeyboardInterrupt").ename == "KeyboardInterrupt"
    status = nb.ok("%safe status").shown
    assert "into In[2]" in status and "a copy from In[2] is kept" in status
    cell = nb.run("loss = 1; safe_torch.checkpoint(); loss = float('nan'); raise ValueError")
    assert "%safe rescue gives" in cell.shown and "replaces what was kept of In[2]" in cell.shown
    assert "into In[6]" in nb.ok("%safe rescue loss").shown and nb.value("loss") == "1"
    nb.ok("%safe rescue")
    assert nb.value("loss") == "1" and eventually(lambda: len(nb.family()) == 3)


def test_a_value_that_crashes_its_reader_costs_only_itself(nb):
    nb.ok(f"class Bomb:\n    def __reduce__(self): {SEGFAULT}")
    nb.crash("first, bomb, last = [1], Bomb(), [2]")
    assert "bomb (reading it crashed)" in nb.run("%safe rescue first bomb last").shown
    assert nb.value("first, last") == "([1], [2])"


def test_the_copy_holds_no_lock_and_writes_nothing(nb, tmp_path):
    nb.crash("import fcntl; log = open('log', 'w'); fcntl.flock(log, fcntl.LOCK_EX); log.write('buffered'); n = 1")
    with open(tmp_path / "log") as log:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    (tmp_path / "log").write_text("newer")
    nb.converse("%debug", "!log.close()", "q")
    nb.ok("%safe rescue n")
    nb.ok("%safe rescue")
    nb.crash()
    assert (tmp_path / "log").read_text() == "newer" and eventually(lambda: len(nb.family()) == 3)


def test_the_copy_outlasts_running_out_of_memory_and_then_gives_way(open_notebook):
    nb = open_notebook(memory_limit="500M")
    nb.ok(
        "import time\ndef leak():\n    held, losses = [], []\n"
        "    while True: held.append(b'x' * 20_000_000); losses.append(1); time.sleep(0.03)"
    )
    assert nb.run("leak()").ename == "OutOfMemory"
    nb.ok("time.sleep(0.3)")
    nb.ok("%safe rescue losses")
    assert nb.value("len(losses) > 10") == "True"
    cell = nb.ok("other = b'y' * 200_000_000; time.sleep(1)")
    assert "is gone" in cell.shown and "memory" in nb.run("%safe rescue held").shown


def test_an_older_rescues_locals_never_stand_in_for_a_newer_failures(nb):
    nb.ok(f"import safe_torch\ndef run(tag):\n    got = [tag]; safe_torch.checkpoint(); got.append(1); {SEGFAULT}")
    nb.run("run('first')")
    nb.ok("%safe rescue")
    assert "repeats it" in nb.ok("%safe undo").state and "into In[2]" in nb.ok("%safe rescue").state
    nb.ok("%safe rescue got")
    assert nb.value("got") == "['first']"
    nb.run("run('second')")
    nb.ok("%safe rescue got")
    assert nb.value("got") == "['second', 1]"
    assert nb.run("safe_torch.isolated(run)('third')").reply["status"] == "error"
    assert "isolation.py" not in nb.converse("%debug", "where", "q").shown


@pytest.mark.parametrize("route", ["", "safe_torch.checkpoint()"])
def test_a_rescue_loses_no_write_of_a_healthy_cell_and_deletes_nothing(nb, tmp_path, route):
    nb.ok(
        "import gc, os, safe_torch, tempfile, zipfile; log = open('log', 'w'); log.write('one')\n"
        "class Run: pass\nrun = Run(); run.folder = tempfile.TemporaryDirectory(dir='.'); path = run.folder.name"
    )
    nb.crash(route)
    nb.ok("%safe rescue run")
    nb.ok("gc.collect(); later = zipfile.ZipFile('a.zip', 'w'); later.writestr('b', 'healthy')")
    nb.converse("%debug", "q")
    assert "effects of In[3], In[4], which" in nb.ok("%safe rescue").state
    nb.run("log.close()")
    assert (tmp_path / "log").read_text() == "one" and zipfile.ZipFile(tmp_path / "a.zip").read("b") == b"healthy"
    assert nb.value("os.path.isdir(path)") == "True"


def test_a_password_passed_by_position_reaches_no_report(nb):
    nb.ok(f"def log_in(user, password): {SEGFAULT}")
    nb.run("log_in('ann', 'madeUp0123')")
    assert "madeUp0123" not in nb.ok("%safe report --markdown").shown + str(nb.saved_reports())
