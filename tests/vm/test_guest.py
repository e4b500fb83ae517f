"""What only a real system shows. `make test-vm` runs these in its guests, which `init` sets up."""

import os
import platform
import tempfile
from pathlib import Path

import pytest

from driver import Notebook, eventually, name_of

pytestmark = pytest.mark.skipif("SAFE_TORCH_TEST_GUEST" not in os.environ, reason="needs a guest: `make test-vm`")

VICTIM = """
#include <pthread.h>
#include <stdlib.h>
void store(int *where) {
    *where = 1;
}
void fall(void) { store(0); }
void stray(void) { ((void (*)(void))64)(); }
void give_up(void) { abort(); }
int descend(int depth) { return descend(depth + 1) + 1; }

static pthread_mutex_t a = PTHREAD_MUTEX_INITIALIZER, b = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both;
void take_ab(void) { pthread_mutex_lock(&a); pthread_barrier_wait(&both); pthread_mutex_lock(&b); }
void take_ba(void) { pthread_mutex_lock(&b); pthread_barrier_wait(&both); pthread_mutex_lock(&a); }
void cycle(void) { pthread_t t; pthread_barrier_init(&both, 0, 2); pthread_create(&t, 0, take_ba, 0); take_ab(); }
"""
WORK = """
import ctypes, multiprocessing, os, time, numpy as np, safe_torch
kept, rows = np.arange(5), (n for n in range(99))
def work(fail):
    done = []
    for number in range(9):
        if number == 4: fail()
        done.append(number)
def leak():
    held, steps, began = [], [], time.monotonic()
    while True:  # at 3 GB/s at most: by the guest's clock, which counts instructions, it could outrun any real machine
        if len(held) < 300 * (time.monotonic() - began): held.append(b'x' * 10_000_000); steps.append(1)
"""


class Prepared(Notebook):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        # As the newer distributions build theirs. Only some processors then sign return addresses: see `boot`.
        self.load_native(VICTIM, flags=["-g", *["-mbranch-protection=standard"] * (platform.machine() == "aarch64")])
        self.ok(WORK)

    def culprit(self):
        """The functions on the failing thread's stack, in the newest report."""
        thread = next(thread for thread in self.saved_reports()[-1]["threads"] if thread["culprit"])
        return [frame["function"] for frame in thread["frames"]]


@pytest.fixture(scope="module")
def nb(tmp_path_factory):
    assert os.getuid() != 0 and Path("/proc/sys/kernel/yama/ptrace_scope").read_text() == "1\n"
    notebook = Prepared(tmp_path_factory.mktemp("guest"))
    yield notebook
    notebook.close()


def test_a_crash_has_native_frames_and_rolls_back_in_place(nb):
    before = int(nb.value("next(rows)"))
    cell = nb.run("kept += 1; next(rows); work(lib.fall)")
    report = nb.saved_reports()[-1]
    assert cell.ename == "NativeCrash" and nb.culprit()[:2] == ["store", "fall"] and "work" in nb.culprit(), cell.shown
    assert (report["unwound_by"], report["gaps"]) == ("attach", [])
    assert (report["fault"]["address"], report["fault"]["access"]) == (0, "write")
    assert "victim.c:5" in nb.ok("%safe report --markdown").shown
    assert nb.value("int(kept.sum()), next(rows)") == f"(10, {before + 1})"


@pytest.mark.parametrize(("function", "said"), [("stray", "0x40"), ("give_up", "abort"), ("descend", "Stack overflow")])
def test_other_crashes_have_their_stacks(nb, function, said):
    cell = nb.run(f"work(lib.{function})")
    assert said in cell.shown and function in nb.culprit(), cell.shown


def test_a_deadlock_is_proved(nb):
    cell = nb.run("work(lib.cycle)")
    assert cell.ename == "Deadlock" and all(name in cell.report for name in ("take_ab", "take_ba")), cell.shown
    assert nb.value("int(kept.sum())") == "10"


@pytest.mark.parametrize("failure", ["lib.fall", "lambda: ctypes.string_at(0)"], ids=["GIL free", "GIL held"])
def test_a_crash_can_be_debugged_and_rescued(nb, failure):
    assert "number = 4" in (shown := nb.run(f"done = None; work({failure})").shown), shown
    assert "4000" in nb.converse("%debug", *["up"] * 2 * ("lambda" in failure), "p number * 1000", "q").shown
    nb.ok("%safe rescue done")
    assert nb.value("done") == "[0, 1, 2, 3]"


def test_an_isolated_call_returns_or_fails_with_its_stack(nb):
    assert nb.value("safe_torch.isolated(lambda: int((kept @ np.ones((5, 5))).sum()))()") == "50"
    cell = nb.ok(
        "try: safe_torch.isolated(work)(lib.fall)\nexcept safe_torch.Failure as failure: print(failure.report)"
    )
    assert all(text in cell.shown for text in ("store", "fall", "number = 4")), cell.shown


def test_a_childs_crash_has_native_frames(nb):
    cell = nb.ok("child = multiprocessing.Process(target=work, args=[lib.fall]); child.start(); child.join()")
    assert nb.culprit()[:2] == ["store", "fall"] and nb.value("child.exitcode") == "-11", cell.shown


@pytest.fixture
def contained(tmp_path, request):
    """A kernel in a cgroup of 600 MiB. The parameter is its `memory.oom.group`."""
    group = Path(tempfile.mkdtemp(dir="/sys/fs/cgroup/user"))
    (group / "memory.max").write_text("600M")
    (group / "memory.oom.group").write_text(request.param)
    notebook = Prepared(tmp_path, launch={"preexec_fn": lambda: (group / "cgroup.procs").write_text("0")})
    notebook.kills = lambda: int((group / "memory.events").read_text().split("oom_kill ")[1].split()[0])
    yield notebook
    notebook.close()


@pytest.mark.parametrize("contained", ["0", "1"], indirect=True)
def test_memory_a_leak_is_stopped_before_the_system_kills(contained):
    nb = contained
    for _ in range(2):
        cell = nb.run("kept += 1; leak()")
        assert cell.ename == "OutOfMemory" and "container's limit" in cell.report, cell.shown
        assert "leak" in nb.culprit() and "PyEval_EvalCode" in nb.culprit(), cell.shown
        assert "_asyncio" not in cell.report
        rescue = nb.run("%safe rescue steps")
        assert nb.value("int(kept.sum())") == "10"
        # In so small a container, the copy may have had to give way already.
        assert "memory was short" in cell.shown + rescue.shown or nb.value("len(steps) > 20") == "True", rescue.shown
    cell = nb.ok("try: safe_torch.isolated(leak)()\nexcept safe_torch.Failure: pass")
    assert "isolated call was killed" in cell.shown
    assert nb.run("child = multiprocessing.Process(target=leak); child.start(); child.join()").ename == "OutOfMemory"
    assert nb.run("work(lib.fall)").ename == "NativeCrash" and nb.culprit()[:2] == ["store", "fall"]
    assert nb.kills() == 0


@pytest.mark.parametrize("contained", ["0"], indirect=True)
def test_memory_the_system_kills_the_worker_and_spares_the_snapshot(contained):
    nb = contained
    nb.ok("large = b'x' * 300_000_000")  # so that the snapshot is nearly as large as the worker
    worker, snapshot = nb.worker(), nb.snapshot()
    cell = nb.send("input(); leak()")
    assert nb.wait_until(lambda: cell.prompt is not None)
    nb.client.input("")
    nb.wait_until(lambda: worker.memory_info().rss > snapshot.memory_info().rss + 30_000_000)
    nb.process.suspend()  # as if the leak were too quick for the supervisor
    assert eventually(lambda: worker.status() == "zombie", 200)
    nb.process.resume()
    assert name_of(snapshot) == "snapshot" and nb.kills() >= 1
    assert "ran out of memory" in nb.wait(cell).shown and nb.value("len(large)") == "300000000", cell.shown
