"""A child's crash is shown, costs the parent nothing, and reaches its library as the true signal."""

import pytest

from driver import SEGFAULT

JOBS = """
import ctypes, os
def crash(*_): ctypes.string_at(0)
def crash_at_five(number): return number == 5 and crash()
def fine(): return 1
def be_killed(): os.kill(os.getpid(), 9)
def leave(): os._exit(0)
class Rows:
    def __len__(self): return 2
    def __getitem__(self, index): crash()
"""
POOL_USE = """
def outcome(result):
    try: return str(result.get())
    except mp.ProcessError as error: return str(error).partition("when it ")[2]
def outcomes(method, *functions):
    with mp.get_context(method).Pool(1) as pool:
        return [outcome(result) for result in [pool.apply_async(function) for function in functions]]
"""
NATIVE_FORKS = """
#include <stdlib.h>
#include <unistd.h>
int segfault(void) { int pid = fork(); return pid ? pid : *(int *volatile)0; }
int give_up(void) { int pid = fork(); if (!pid) abort(); return pid; }
int leave(void) { int pid = fork(); if (!pid) exit(5); return pid; }
"""


@pytest.fixture
def nb(nb):
    (nb.folder / "jobs.py").write_text(JOBS)
    nb.ok("import ctypes, multiprocessing as mp, os, jobs")
    return nb


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_process(nb, method):
    cell = nb.ok(
        f"born = 1; p = mp.get_context({method!r}).Process(target=jobs.crash); p.start(); p.join(); p.exitcode"
    )
    assert cell.text("execute_result") == "-11"
    assert all(text in cell.shown for text in ("SIGSEGV", "jobs.py:3", "strlen", "variables are untouched")), cell.shown
    assert nb.saved_reports()[0]["child"]["forked"] == (method == "fork")
    assert nb.value("born") == "1"


@pytest.mark.parametrize(("death", "signum"), [("os.abort()", 6), ("os.kill(os.getpid(), 11)", 11)])
def test_a_bare_fork_dies_of_its_true_signal(nb, death, signum):
    code = f"if (pid := os.fork()) == 0:\n    {death}; os._exit(0)\nos.WTERMSIG(os.waitpid(pid, 0)[1])"
    assert nb.value(code) == str(signum)


def test_a_native_fork_ends_as_it_would_have(nb):
    nb.load_native(NATIVE_FORKS)
    for function, signum in (("segfault", 11), ("give_up", 6)):
        assert nb.value(f"os.WTERMSIG(os.waitpid(lib.{function}(), 0)[1])") == str(signum)
    cell = nb.ok("os.WEXITSTATUS(os.waitpid(lib.leave(), 0)[1])")
    assert cell.shown == "5"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dataloader_worker(nb, method):
    pytest.importorskip("torch")
    cell = nb.run(
        "from torch.utils.data import DataLoader\n"
        f"list(DataLoader(jobs.Rows(), num_workers=1, multiprocessing_context={method!r}))"
    )
    assert cell.ename == "RuntimeError" and "Segmentation fault" in cell.report
    assert "DataLoader worker" in cell.text("display_data") and "In __getitem__: index = 0" in cell.shown


def test_a_joblib_worker(nb):
    pytest.importorskip("joblib")
    cell = nb.run("from joblib import Parallel, delayed; Parallel(2)(delayed(jobs.crash)() for _ in range(2))")
    assert "SIGSEGV(-11)" in cell.report and "joblib worker" in cell.text("display_data")


def test_many_children_dying_alike_give_one_report(nb):
    cell = nb.ok(
        "ps = [mp.get_context('fork').Process(target=jobs.crash) for _ in range(6)]\n"
        "[p.start() for p in ps]; [p.join() for p in ps]; {p.exitcode for p in ps}"
    )
    assert cell.text("execute_result") == "{-11}"
    assert cell.displays_left.count("NativeCrash") == 1 and "in 6 of" in cell.displays_left
    assert len(nb.saved_reports()) == 1


def test_a_pool_fails_the_tasks_that_it_loses_and_no_others(nb):
    nb.ok(POOL_USE)
    assert nb.value("outcomes('fork', jobs.crash, jobs.fine, jobs.be_killed, jobs.leave, jobs.fine)") == str(
        ["died of SIGSEGV", "1", "died of SIGKILL", "exited with status 0", "1"]
    )
    assert nb.value("outcomes('spawn', jobs.be_killed, jobs.fine)") == str(["died of SIGKILL", "1"])
    cell = nb.run("with mp.get_context('fork').Pool(2) as p: p.map(jobs.crash_at_five, range(9))")
    assert cell.ename == "ProcessError" and "died of SIGSEGV" in cell.report
    assert all(text in cell.shown for text in ("pool worker", "In crash_at_five: number = 5")), cell.shown
    assert "for ever" not in cell.shown and "spawn" not in cell.shown


def test_a_pool_fails_a_task_that_its_worker_cannot_even_load(nb):
    nb.ok(POOL_USE)
    nb.ok(
        "class Fatal:\n    def __reduce__(self): return jobs.be_killed, ()\n"
        "pool = mp.get_context('fork').Pool(1)\ndef newer_than_the_pool(): pass"
    )
    tasks = "[(newer_than_the_pool, []), (abs, [Fatal()]), (abs, [-7])]"
    assert nb.value(f"[outcome(pool.apply_async(*task)) for task in {tasks}]") == str(
        ["exited with status 1", "died of SIGKILL", "7"]
    )


def test_workers_that_end_or_are_terminated_are_not_reported(nb):
    cell = nb.ok(
        "import time\nwith mp.get_context('fork').Pool(2) as p: p.map(abs, [1]); p.apply_async(time.sleep, [60])\n"
        "c = mp.get_context('spawn').Process(target=os._exit, args=[3]); c.start(); c.join()"
    )
    assert cell.shown == "" and not nb.saved_reports()


def test_a_command_that_dies_gets_a_note_and_scary_text_gets_none(nb):
    assert "segmentation fault (SIGSEGV)" in nb.ok(f"import sys\n!{{sys.executable}} -c '{SEGFAULT}'").shown
    assert not nb.ok("!echo 'free(): invalid pointer'; echo Segmentation fault").of_kind("display_data")
    assert not nb.ok("!echo Segmentation fault; exit 1").of_kind("display_data")
