"""Whatever the failing thread was holding, the worker's copy is kept, and can still import, allocate and load."""

import json
import platform

import pytest

from driver import eventually
from safe_torch.examine import requests

pytestmark = pytest.mark.skipif(platform.machine() not in requests.CODE, reason="no failed process is copied here")

VICTIMS = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
int recurse(void) { volatile char pad[200]; return recurse() + pad[0]; }
void free_twice(void) { void *block = malloc(50000), *guard = malloc(50000); free(block); free(block); }
void in_stdio(void) { flockfile(stdout); flockfile(stderr); *(volatile int *)0 = 1; }
static void *fall(void *_) { *(volatile int *)0 = 1; }
void in_thread(void) { pthread_t thread; pthread_create(&thread, 0, fall, 0); pthread_join(thread, 0); }
__attribute__((constructor)) static void on_load(void) { if (getenv("FALL_ON_LOAD")) fall(0); }
"""
WORK = """
import ctypes, os, shutil, threading
shutil.copy('libvictim.so', 'libagain.so')
open('falls.py', 'w').write("import ctypes, os; os.environ['FALL_ON_LOAD'] = '1'; ctypes.CDLL('./libagain.so')")
def work(fail):
    done = [bytes(9000) for _ in range(9)]
    for item in ['a', 'b']:
        item == 'b' and fail()
"""
# In the debugger's copy: free the failing thread's blocks, import an extension module, and use C's streams.
PROBE = "!done.clear(); import _lsprof, colorsys; ctypes.CDLL(None).fflush(None); print('still', 'works')"


@pytest.fixture(scope="module")
def victim(veteran):
    veteran.load_native(VICTIMS)
    veteran.ok(WORK)
    return veteran


def debug(nb, *commands):
    cell = nb.send("%debug")
    for command in (*commands, "q"):
        assert nb.wait_until(lambda: cell.prompt is not None or cell.done, 30) and not cell.done, cell.shown
        cell.prompt = None
        nb.client.input(command)
    return nb.wait(cell).shown


@pytest.mark.parametrize(
    "fail",
    ["lib.recurse", "lib.free_twice", "lib.in_stdio", "lib.in_thread", "lambda: __import__('falls')"],
    ids=["stack overflow", "malloc's lock", "stdio's locks", "native thread", "import and loader locks"],
)
def test_the_copy_waits_for_no_lock(victim, fail):
    report = victim.run(f"work({fail})").report
    assert "In work: item = 'b'" in report
    saved = victim.saved_reports()[-1]
    assert saved["is_kept"] and saved["locals_worth_keeping"] == ["done"] and "item = 'b'" not in json.dumps(saved)
    probe = PROBE.replace("done.clear()", "import ctypes, falls") if "falls" in fail else PROBE
    assert "still works" in debug(victim, probe)


def test_other_threads_do_not_run_after_a_crash(victim):
    """The thread writes only once it can see the copy, or the unwinder."""
    victim.ok(
        "import psutil, time\n"
        "def witness(supervisor, before):\n"
        "    while not set(supervisor.children()) - before: time.sleep(0.001)\n"
        "    open('ran', 'w').close()\n"
        "def watched(fail):\n"
        "    supervisor = psutil.Process(os.getppid())\n"
        "    threading.Thread(target=witness, args=(supervisor, set(supervisor.children()))).start()\n"
        "    fail(0)"
    )
    for fail in ("ctypes.CDLL(None).strlen", "ctypes.CDLL(None).exit"):
        assert victim.run(f"watched({fail})").ename in ("NativeCrash", "NativeExit")
        assert victim.saved_reports()[-1]["is_kept"] and not (victim.folder / "ran").exists()


def test_with_no_time_to_unwind_the_copy_gives_the_line_and_the_item(open_notebook):
    """Of a forced stop in native code that holds the GIL, which leaves no dump either."""
    nb = open_notebook(unwind_seconds=0.001)
    assert "Cell In[1], line 2" in nb.crash("x = 1").report
    worker = nb.worker()
    cell = nb.wait_for_text(nb.send("for power in [13]:\n    print('go', flush=True); sum(range(10**power))"), "go")
    used = worker.cpu_times().user
    assert eventually(lambda: worker.cpu_times().user > used + 0.02)
    nb.manager.interrupt_kernel()
    nb.wait_for_text(cell, "Press Stop again")
    nb.manager.interrupt_kernel()
    assert nb.wait(cell).ename == "ForcedStop" and nb.saved_reports()[-1]["is_kept"]
    assert "Cell In[3], line 2" in cell.report and "power = 13" in cell.report
