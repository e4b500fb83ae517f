"""Only proof ends a cell unasked. Each proof has healthy look-alikes that must finish."""

import re

import pytest

from driver import eventually, is_alive, name_of

LOCKS = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>
static pthread_mutex_t a = PTHREAD_MUTEX_INITIALIZER, b = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both;
__attribute__((constructor)) static void prepare(void) { pthread_barrier_init(&both, 0, 2); }
static pthread_t start(void *function, void *argument) {
    pthread_t t; pthread_create(&t, 0, function, argument); return t;
}
void take_ab(void) { pthread_mutex_lock(&a); pthread_barrier_wait(&both); pthread_mutex_lock(&b); }
void take_ba(void) { pthread_mutex_lock(&b); pthread_barrier_wait(&both); pthread_mutex_lock(&a); }
void cycle(void) { start(take_ba, 0); take_ab(); }
static void call(void (*callback)(void)) { callback(); }
void join_callback(void *callback) { pthread_join(start(call, callback), 0); }
static void call_locked(void (*callback)(void)) { pthread_mutex_lock(&a); pthread_barrier_wait(&both); callback(); }
void lock_against_callback(void *callback) {
    start(call_locked, callback); pthread_barrier_wait(&both); pthread_mutex_lock(&a);
}

static struct timespec in_a_while(void) {
    struct timespec t; clock_gettime(CLOCK_REALTIME, &t); t.tv_sec += 5; return t;
}
static void back_off(void) {
    struct timespec until = in_a_while();
    pthread_mutex_lock(&b); pthread_barrier_wait(&both); pthread_mutex_timedlock(&a, &until); pthread_mutex_unlock(&b);
}
void cycle_with_timeout(void) { start(back_off, 0); take_ab(); }
void join_with_timeout(void *callback) {
    struct timespec until = in_a_while(); pthread_timedjoin_np(start(call, callback), 0, &until);
}
static void nap(void) { sleep(5); }
void join_sleeper(void) { pthread_join(start(nap, 0), 0); }
static void release_later(void) { sleep(5); pthread_mutex_unlock(&a); }
void mutex_as_semaphore(void) { pthread_mutex_lock(&a); start(release_later, 0); pthread_mutex_lock(&a); }
int raw_epoll(void) { struct epoll_event event; return epoll_wait(epoll_create1(0), &event, 1, 5000) ? errno : 0; }
void spin(void) { for (;;); }
void block(void) { pthread_mutex_lock(&a); pthread_mutex_lock(&a); }
"""
CALLBACK = "callback = ctypes.CFUNCTYPE(None)(lambda: None)\n"
TWO_THREADS = (
    "import threading, time\nthreads = [threading.Thread(target=f, daemon=True) for f in (lib.take_ab, lib.take_ba)]\n"
    "for thread in threads: thread.start()\n"
)
OPENMP = (
    "import multiprocessing, time, torch; torch.set_num_threads(2); fork = multiprocessing.get_context('fork')\n"
    "def score(*_): return torch.ones(1_000_000).exp().sum()\nscore()"
)


@pytest.mark.parametrize(
    ("loader", "code", "expected"),
    [
        ("CDLL", "lib.cycle()", ["a mutex held by", "take_ab", "take_ba"]),
        ("PyDLL", CALLBACK + "lib.join_callback(callback)", ["the GIL, held by", "to end", "join_callback"]),
        ("PyDLL", CALLBACK + "lib.lock_against_callback(callback)", ["the GIL, held by", "a mutex held by"]),
        ("CDLL", TWO_THREADS + "threads[0].join()", ["to end", "take_ab", "take_ba"]),
        ("CDLL", "lib.block()", ["a mutex that it holds itself", "block"]),
    ],
    ids=["mutexes", "GIL and join", "GIL and mutex", "joining a cycle", "its own mutex"],
)
def test_a_proven_deadlock_ends_the_cell(nb, loader, code, expected):
    nb.load_native(LOCKS, loader=loader)
    cell = nb.run(f"born = 1\n{code}")
    assert cell.ename == "Deadlock"
    assert all(text in cell.report for text in expected), cell.report
    assert nb.value("'lib' in dir(), 'born' in dir()") == "(True, False)"


@pytest.mark.parametrize(
    "code", ["c = fork.Process(target=score); c.start(); c.join()", "fork.Pool(2).map(score, [1])"]
)
def test_a_forked_child_in_an_openmp_barrier(nb, code):
    pytest.importorskip("torch")
    nb.ok(OPENMP)
    cell = nb.run(code)
    assert cell.ename == "Deadlock" and "an OpenMP barrier" in cell.report and "libgomp" in cell.report
    assert eventually(lambda: len(nb.family()) == 3)


def test_healthy_look_alikes_finish_untouched(open_notebook):
    look_alikes = [
        ("CDLL", "lib.cycle_with_timeout()"),
        ("PyDLL", CALLBACK + "lib.join_with_timeout(callback)"),
        ("PyDLL", "lib.join_sleeper()"),
        ("CDLL", "lib.mutex_as_semaphore()"),
        ("CDLL", TWO_THREADS + "time.sleep(5)"),
        ("CDLL", TWO_THREADS + "threads[0].join(5)"),
        ("CDLL", TWO_THREADS + "done = threading.Event(); threading.Timer(5, done.set).start(); done.wait()"),
        ("CDLL", "assert lib.raw_epoll() == 0"),
    ]
    notebooks = [open_notebook(stall_seconds=1) for _ in look_alikes]
    for number, (nb, (loader, _)) in enumerate(zip(notebooks, look_alikes, strict=True)):
        nb.load_native(LOCKS, name=f"locks{number}", loader=loader)
    cells = [nb.send(code) for nb, (_, code) in zip(notebooks, look_alikes, strict=True)]
    for nb, cell in zip(notebooks, cells, strict=True):
        assert nb.wait(cell).reply["status"] == "ok" and not cell.displays_left, cell.shown


def test_a_cell_that_does_not_need_its_stuck_child_finishes(nb):
    pytest.importorskip("torch")
    nb.ok(OPENMP)
    nb.ok(
        "import subprocess, threading\nchild = fork.Process(target=score); child.start()\n"
        "done = threading.Event(); threading.Timer(4.5, done.set).start(); done.wait()\n"
        "subprocess.run(['sleep', '4.5']); child.kill()"
    )


@pytest.mark.parametrize(
    ("wait", "expected"),
    [
        ("open('gate', 'r+b', buffering=0).read(1)", ["data from", "gate"]),
        ("subprocess.run(['head', '-c1', 'gate'], stdout=subprocess.DEVNULL)", ["to end", '"head"']),
        (
            "t = threading.Thread(target=lambda: open('gate').read()); t.start(); t.join()",
            ["a lock", "Thread-", "<lambda>"],
        ),
        (
            "from concurrent.futures import *; idle = ThreadPoolExecutor(thread_name_prefix='idle'); idle.submit(int); "
            "ThreadPoolExecutor(thread_name_prefix='busy').submit(lambda: open('gate').read()).result()",
            ['"busy_0" waits'],
        ),
    ],
    ids=["pipe", "child", "thread", "future"],
)
def test_a_stall_is_explained_and_the_notice_vanishes(open_notebook, wait, expected):
    nb = open_notebook(stall_seconds=1)
    cell = nb.send(f"import os, subprocess, threading; os.mkfifo('gate')\n{wait}")
    nb.wait_for_text(cell, "no progress")
    assert all(text in cell.shown for text in ["Cell In[1], line 2", *expected]), cell.shown
    assert "idle_0" not in cell.shown
    (nb.folder / "gate").write_text("x")
    assert nb.wait(cell).reply["status"] == "ok"
    assert len(cell.of_kind("display_data")) == 1 and not cell.displays_left


def test_a_stall_has_its_line_though_the_cell_was_slow_to_start(open_notebook):
    nb = open_notebook(stall_seconds=1)
    nb.ok("import threading, time; get_ipython().events.register('pre_run_cell', lambda _: time.sleep(0.3))")
    assert "Cell In[2], line 1" in nb.wait_for_text(nb.send("threading.Event().wait()"), "no progress").shown


def test_deliberate_waits_and_work_get_no_notice(open_notebook):
    codes = [
        "time.sleep(4)",
        "for _ in range(40): time.sleep(0.1)",
        "await asyncio.sleep(4)",
        "end = time.time() + 4\nwhile time.time() < end: pass",
        "for _ in range(8): threading.Event().wait(0.5); print('.')",
        "input()",
    ]
    notebooks = [open_notebook(stall_seconds=1) for _ in codes]
    cells = [nb.send(f"import asyncio, threading, time\n{code}") for nb, code in zip(notebooks, codes, strict=True)]
    for nb, cell in zip(notebooks, cells, strict=True):
        if nb is notebooks[-1]:
            nb.client.input("")
        assert not nb.wait(cell).of_kind("display_data"), cell.shown


def stuck_cell(nb, code="lib.spin()", loader="PyDLL"):
    nb.load_native(LOCKS, loader=loader)
    return nb.wait_for_text(nb.send(f"print('go', flush=True); born = 1\n{code}"), "go")


def press_stop_once_stuck(nb, cell):
    """The first press must not land before the cell has reached its native call."""
    assert not nb.wait_until(lambda: cell.done, 0.5)
    nb.manager.interrupt_kernel()


def test_the_second_stop_forces_and_removes_the_cells_children(nb):
    child = "import subprocess; subprocess.Popen('trap \"\" INT TERM; sleep 600', shell=True); "
    cell = stuck_cell(nb, child + "lib.spin()")
    press_stop_once_stuck(nb, cell)
    nb.wait_for_text(cell, "Cell In[2], line 2")
    assert "Press Stop again" in cell.shown and "after In[1]" in cell.shown
    children = [process for process in nb.family() if name_of(process) in ("sh", "sleep")]
    nb.manager.interrupt_kernel()
    assert nb.wait(cell).ename == "ForcedStop" and "spin" in cell.report
    assert "Press Stop again" not in cell.displays_left
    assert children and not any(map(is_alive, children))
    assert nb.value("'lib' in dir(), 'born' in dir()") == "(True, False)"


def test_the_offer_has_its_line_and_forces_though_the_unwinder_is_too_slow(open_notebook):
    nb = open_notebook(unwind_seconds=0.001)
    cell = stuck_cell(nb, loader="CDLL")
    press_stop_once_stuck(nb, cell)
    nb.wait_for_text(cell, "Cell In[2], line 2")
    nb.manager.interrupt_kernel()
    assert nb.wait(cell).ename == "ForcedStop"


def test_a_hasty_double_click_forces_nothing(nb):
    cell = stuck_cell(nb)
    press_stop_once_stuck(nb, cell)
    nb.manager.interrupt_kernel()
    nb.wait_for_text(cell, "Press Stop again")
    assert not nb.wait_until(lambda: cell.done, 1.5)


def test_the_interrupt_before_a_shutdown_forces_nothing(nb):
    cell = stuck_cell(nb)
    press_stop_once_stuck(nb, cell)
    nb.wait_for_text(cell, "Press Stop again")
    nb.family()
    nb.manager.shutdown_kernel()
    assert eventually(lambda: not nb.family()) and not nb.saved_reports()


@pytest.mark.parametrize("use_proc", [True, False])
def test_unattended_runs_force_after_a_delay(open_notebook, use_proc):
    nb = open_notebook(force_stop_seconds=1, use_proc=use_proc)
    cell = stuck_cell(nb)
    press_stop_once_stuck(nb, cell)
    assert nb.wait(cell).ename == "ForcedStop"
    assert nb.value("6 * 7") == "42"


def test_stop_works_when_a_background_thread_keeps_the_gil(open_notebook):
    nb = open_notebook(force_stop_seconds=1)
    nb.load_native(LOCKS, loader="PyDLL")
    nb.ok(
        "import os, threading; os.mkfifo('gate'); held = ctypes.PyDLL(None)\n"
        "threading.Thread(target=lambda: (open('gate').read(), held.creat(b'stuck', 0o600), lib.spin())).start()"
    )
    nb.snapshot()
    (nb.folder / "gate").write_text("")
    assert eventually((nb.folder / "stuck").exists)
    cell = nb.send("1")
    press_stop_once_stuck(nb, cell)
    assert nb.wait(cell).ename == "ForcedStop" and "spin" in cell.report
    assert nb.value("'lib' in dir()") == "True"


@pytest.mark.parametrize(
    ("hang", "expected"),
    [
        ("ctypes.CDLL(None)['__cxa_atexit'](lib.block, None, None)", "block"),
        ("import threading; threading.Thread(target=threading.Event().wait).start()", "_shutdown"),
    ],
    ids=["exit handler", "thread"],
)
def test_a_hang_at_exit_is_recorded_and_mentioned_once(nb, hang, expected):
    nb.load_native(LOCKS)
    nb.ok(hang)
    nb.manager.shutdown_wait_time = 20  # leaves a loaded machine time to read the stack
    old = nb.process
    nb.manager.restart_kernel()
    nb.await_kernel()
    (report,) = nb.saved_reports()
    assert report["kind"] == "exit_hang" and not is_alive(old)
    assert "hung at exit" in nb.ok("1").shown
    assert expected in nb.ok("%safe report --markdown").shown
    nb.manager.restart_kernel()
    nb.await_kernel()
    assert "hung at exit" not in nb.ok("1").shown


def test_a_proven_hang_at_exit_ends_with_no_signal(nb):
    nb.load_native(LOCKS)
    nb.ok("ctypes.CDLL(None)['__cxa_atexit'](lib.block, None, None)")
    nb.request("shutdown_request", {"restart": False}, "control")
    assert eventually(lambda: not is_alive(nb.process), 60)


@pytest.mark.parametrize(
    "work",
    [
        "ctypes.CDLL(None)['__cxa_atexit'](lib.spin, None, None)",
        "import atexit, time; atexit.register(time.sleep, 600)",
        "import threading, time; threading.Thread(target=time.sleep, args=[600]).start()",
    ],
    ids=["computing", "sleeping", "waiting for a thread that may end"],
)
def test_an_exit_that_might_have_finished_is_not_called_a_hang(nb, work):
    nb.load_native(LOCKS)
    nb.ok(work)
    nb.manager.shutdown_wait_time = 12
    nb.manager.restart_kernel()
    nb.await_kernel()
    shown = nb.ok("%safe report").shown
    assert "was slow to exit" in shown and "SlowExit" in shown and "shutdown_wait_time" in shown
    assert not re.search(r"\b(hung|hang)", shown.replace(str(nb.folder), ""), re.IGNORECASE)


def test_a_crash_at_exit_is_mentioned_by_the_next_kernel(nb):
    nb.ok("import ctypes; libc = ctypes.CDLL(None); libc['__cxa_atexit'](libc.strlen, None, None)")
    nb.manager.shutdown_wait_time = 30
    nb.manager.restart_kernel()
    nb.await_kernel()
    shown = nb.ok("%safe report").shown
    assert "crashed at exit" in shown and "SIGSEGV" in shown


def test_a_slow_exit_handler_is_left_to_finish(open_notebook):
    nb = open_notebook(manager={"shutdown_wait_time": 30})
    nb.ok("import atexit, threading; atexit.register(lambda: (threading.Event().wait(3), open('saved', 'w').close()))")
    nb.manager.shutdown_kernel()
    assert (nb.folder / "saved").exists() and not nb.saved_reports()
