"""A snapshot keeps the other threads, and they never notice it."""

import ast
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from driver import eventually, require
from safe_torch.forking import stubs

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="threads are kept on x86-64")

SERVER = """
import queue, threading
jobs, done = queue.Queue(), queue.Queue()
def serve():
    total = 0
    while True: done.put(total := total + jobs.get())
server = threading.Thread(target=serve, name='adder', daemon=True); server.start(); jobs.put(1); done.get()
"""
NATIVE_POOL = """
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>
static sem_t job, done;
static __thread int own;
static volatile int result, spins;
static pthread_t worker;
static void *serve(void *_) {
    sigset_t all; sigfillset(&all); pthread_sigmask(SIG_BLOCK, &all, 0);
    pthread_setname_np(pthread_self(), "adder");
    for (register double total = 0; own < 99; sem_post(&done)) { sem_wait(&job); result = (total += 1) + 100 * ++own; }
    return 0;
}
static void *spin(void *_) { for (;;) spins++; }
static void *fail_soon(void *_) { while (access("now", F_OK)) usleep(10000); return *(void **volatile)0; }
void start(void) { pthread_create(&worker, 0, serve, 0); }
void start_spinning(void) { pthread_t t; pthread_create(&t, 0, spin, 0); }
void start_failing(void) { pthread_t t; pthread_create(&t, 0, fail_soon, 0); }
int add(void) { sem_post(&job); sem_wait(&done); return result; }
int moves(void) { for (int before = spins; spins == before;) sched_yield(); return 1; }
int finish(void) { while (add() < 9900); return pthread_join(worker, 0); }
"""
NO_PAUSING = (
    "--IPKernelApp.exec_lines=from safe_torch.forking import machine as _m; "
    "_m.platform = __import__('types').SimpleNamespace(machine=lambda: 'riscv64'); del _m"
)


def test_the_machine_code_is_its_source_assembled(tmp_path):
    require(shutil.which("as"), "an assembler")
    subprocess.run(["as", Path(stubs.__file__).with_suffix(".s"), "-o", tmp_path / "o"], check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", tmp_path / "o", tmp_path / "code"], check=True)
    assert (tmp_path / "code").read_bytes().hex() == stubs.CODE.hex()


def test_a_thread_goes_on_from_the_snapshot_and_the_report_says_if_it_had_worked(nb):
    nb.ok(SERVER)
    for total in (3, 5, 7):
        assert 'Thread "adder" ran after that' in nb.crash("jobs.put(100); done.get()").state
        assert nb.value("jobs.put(2); done.get()") == str(total)
    for _ in range(3):  # until it is seen asleep, on a loaded machine
        nb.snapshot()
    assert "adder" not in nb.crash().state
    assert nb.value("import os; os.path.exists(f'/proc/self/task/{server.native_id}')") == "True"


def test_a_native_pool_keeps_its_registers_and_storage_and_can_be_joined(nb):
    nb.load_native(NATIVE_POOL)
    nb.ok("lib.start(); lib.start_spinning(); lib.add()")
    for count in (2, 3, 4):
        state = nb.crash("lib.add()").state
        assert "fresh" not in state and "Not restored" not in state and "lost" not in state
        assert nb.value("lib.add(), lib.moves()") == f"({101 * count}, 1)"
    assert "adder\\n" in nb.value("import glob; [open(name).read() for name in glob.glob('/proc/self/task/*/comm')]")
    assert nb.value("import os; os.setuid(os.getuid()); lib.finish()") == "0"  # setuid() signals every thread


def test_a_pool_comes_back_at_full_width_though_one_of_its_workers_crashed(nb):
    nb.ok("import ctypes, threading; from concurrent.futures import ThreadPoolExecutor as P; pool = P(40)")
    nb.ok("meeting = threading.Barrier(40); meet = lambda: len(set(pool.map(meeting.wait, [30] * 40))); meet()")
    for _ in range(2):
        assert "Not restored" not in nb.run("pool.submit(ctypes.string_at, 0).result()").state
        assert nb.value("meet()") == "40"


def test_threads_that_are_busy_in_python_go_on(nb):
    nb.ok("import threading; counts = [0, 0]\ndef count(i):\n    while True: counts[i] += 1")
    nb.ok("for i in (0, 1): threading.Thread(target=count, args=[i], daemon=True).start()")
    assert eventually(lambda: "If it crashed" not in nb.ok("%safe status").shown)
    nb.crash()
    nb.ok("before = counts[:]\nwhile any(map(int.__eq__, before, counts)): pass")


def test_a_lock_is_not_handed_to_a_thread_that_did_not_come_back(nb):
    nb.ok("import ctypes, threading; lock = threading.Lock(); lock.acquire()")
    nb.ok("waiter = threading.Thread(target=lambda: lock.acquire() and ctypes.string_at(0)); waiter.start()")
    nb.snapshot()
    assert "it caused the failure" in nb.run("lock.release(); waiter.join()").state
    assert nb.value("lock.release(); lock.acquire(timeout=5)") == "True"


def test_a_running_loop_in_a_thread_is_still_its_threads(nb):
    nb.ok("import asyncio, threading; loop = asyncio.new_event_loop(); seen = threading.Event()")
    nb.ok("async def tick():\n    while True: await asyncio.sleep(0.01); seen.set()")
    nb.ok("threading.Thread(target=loop.run_until_complete, args=[tick()], daemon=True).start(); seen.wait()")
    nb.crash()
    assert nb.value("all(seen.clear() or seen.wait(30) for _ in range(3))") == "True"


@pytest.mark.parametrize(
    ("start", "named"),
    [
        ("threading.Thread(target=fail, name='uploader').start()", 'thread "uploader" (it caused the failure)'),
        ("future = pool.submit(fail)", "1 unfinished executor task"),
        ("lib.start_failing()", "a native library's thread (it caused the failure)"),
    ],
    ids=["python", "executor", "native"],
)
def test_the_thread_that_crashed_is_left_out_and_named(nb, start, named):
    nb.load_native(NATIVE_POOL)
    nb.ok(SERVER + "import concurrent.futures, os, time; pool = concurrent.futures.ThreadPoolExecutor(1)")
    nb.ok("def fail():\n    while not os.path.exists('now'): time.sleep(0.01)\n    ctypes.string_at(0)")
    nb.ok(start)
    assert named in nb.run("open('now', 'w').close(); threading.Event().wait()").state
    assert nb.value("time.sleep(0.1); pool.submit(jobs.put, 2); done.get()") == "3"
    assert len(nb.saved_reports()) == 1
    nb.ok("[thread.join() for thread in threading.enumerate() if thread.name == 'uploader']")


def test_a_thread_that_cannot_be_paused_is_undisturbed_and_named(nb):
    nb.ok("import os, select, threading; r, w = os.pipe(); wrote = []")
    nb.ok(
        "write = lambda: wrote.append(os.write(w, bytes(1 << 20)))\n"
        "writer = threading.Thread(target=write, name='writer', daemon=True)\n"
        "writer.start(); select.select([r], [], [])"
    )
    assert "would not come back: writer" in nb.ok("%safe status").shown
    state = nb.crash("open(r, 'rb').read(1 << 20); writer.join(); assert wrote == [1 << 20]").state
    assert 'thread "writer" (it could not be paused)' in state and "were lost" not in state


WAITS = """
import ctypes, select, selectors, signal, socket, struct, threading, time
libc, ended, second = ctypes.CDLL(None, use_errno=True), {}, (ctypes.c_long * 2)(1, 0)
quiet, other_end = socket.socketpair(); quiet.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('ll', 1, 0))
timed_out = lambda result: (result, ctypes.get_errno()) != (-1, 11)
waits = {
    'usleep': lambda: libc.usleep(1_000_000), 'poll': lambda: libc.poll(None, 0, 1000),
    'epoll': lambda: libc.epoll_wait(libc.epoll_create1(0), ctypes.create_string_buffer(16), 1, 1000),
    'select': lambda: libc.select(0, None, None, None, (ctypes.c_long * 2)(1, 0)),
    'selector': lambda: len(selectors.EpollSelector().select(1)), 'sleep': lambda: time.sleep(1) or 0,
    'sigtimedwait': lambda: signal.sigtimedwait([signal.SIGUSR2], 1) is not None,
    'native sigtimedwait': lambda: timed_out(libc.sigtimedwait(bytes(128), None, second)),
    'recv': lambda: timed_out(libc.recv(quiet.fileno(), ctypes.create_string_buffer(1), 1, 0)),
}
def wait(name):
    started = time.monotonic()
    ended[name] = waits[name](), time.monotonic() - started >= 1
for name in waits: threading.Thread(target=wait, args=[name], daemon=True).start()
"""


def test_timed_waits_end_neither_early_nor_never_under_a_stream_of_snapshots(nb):
    nb.ok(WAITS)
    assert eventually(lambda: nb.value("len(ended) == len(waits)") == "True")
    assert ast.literal_eval(nb.value("set(ended.values()), list(second)")) == ({(0, True)}, [1, 0])


CHECKS_ITS_ID = """
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
static struct { pid_t owner; int starts; sem_t job, done; } *pool;
static void *serve(void *_) { for (;;) if (!sem_wait(&pool->job)) sem_post(&pool->done); }
int use(void) {
    if (!pool) pool = calloc(1, sizeof *pool);
    if (pool->owner != getpid()) {
        pthread_t thread; pool->owner = getpid(); pool->starts++; pthread_create(&thread, 0, serve, 0);
    }
    sem_post(&pool->job); sem_wait(&pool->done);
    return pool->starts;
}
int signal_self(void) { return kill(getpid(), 0); }
"""


def test_a_pool_that_checks_its_process_id_restarts_only_where_its_threads_are_gone(nb):
    pytest.importorskip("numexpr")
    nb.load_native(CHECKS_ITS_ID)
    nb.ok("import os, numexpr as ne, numpy as np; ne.set_num_threads(4); a = np.arange(3e5); ne.evaluate('a + 1')")
    nb.ok("lib.use(); wrong = lambda: [k for k in range(20) if (ne.evaluate('a + k') != a + k).any()]")
    for _ in range(2):
        nb.crash()
        assert nb.value("lib.use(), lib.signal_self(), wrong()") == "(1, 0, [])"
    in_a_fork = "os.waitstatus_to_exitcode(os.waitpid(os.fork() or os._exit(lib.use() + len(wrong())), 0)[1])"
    assert nb.value(in_a_fork) == "2"


@pytest.fixture(params=[[], [NO_PAUSING]], ids=["paused", "plain fork"])
def either(request, open_notebook):
    return open_notebook(arguments=request.param)


def test_a_snapshot_finalises_nothing_and_runs_no_fork_hook(either):
    either.ok(
        "import os, tempfile, threading; from concurrent.futures import ThreadPoolExecutor as P\n"
        "local, pool = threading.local(), P(1); on_thread = lambda job: pool.submit(job).result()\n"
        "hook = lambda: open('hooked', 'w'); os.register_at_fork(before=hook, after_in_child=hook)\n"
        "on_thread(lambda: vars(local).update(out=open('rows', 'w'), folder=tempfile.TemporaryDirectory(dir='.')))"
    )
    for row in "123":
        either.ok(f"on_thread(lambda: local.out.write('{row}'))")
        either.snapshot()
    assert either.value("on_thread(lambda: local.out.close() or os.path.isdir(local.folder.name))") == "True"
    either.crash()
    assert (either.folder / "rows").read_text() == "123" and not (either.folder / "hooked").exists()


def test_a_snapshot_holds_nothing_that_a_thread_has_just_opened(either):
    either.ok(
        "import fcntl, subprocess, threading; from concurrent.futures import ThreadPoolExecutor as P; pool = P(3)\n"
        "def job(i):\n    with open('lock', 'w') as file: fcntl.flock(file, fcntl.LOCK_EX)\n"
        "    return int(subprocess.check_output(['echo', str(i)]))"
    )
    for _ in range(12):
        either.ok("results = pool.map(job, range(12), timeout=30)")
        assert either.value("sum(results)") == "66"


def test_where_threads_cannot_be_kept_the_status_and_the_report_say_so(open_notebook):
    nb = open_notebook(arguments=[NO_PAUSING])
    nb.ok(SERVER + "from concurrent.futures import ThreadPoolExecutor as P; pool = P(2); pool.submit(int).result()")
    assert "Threads would not come back after a crash" in nb.ok("%safe status").shown
    state = nb.crash().state
    assert 'thread "adder" (keeping threads needs glibc on x86-64)' in state and "ThreadPool" not in state
    nb.ok("threading.Thread(target=serve, daemon=True).start()")
    assert nb.value("pool.submit(jobs.put, 5); done.get()") == "5"
    nb.load_native(NATIVE_POOL)
    nb.ok("lib.start(); lib.add()")
    assert "libvictim.so could not be kept" in nb.crash().state


def test_torch_goes_on_after_a_plain_fork(open_notebook):
    pytest.importorskip("torch")
    nb = open_notebook(arguments=[NO_PAUSING])
    nb.ok("import torch; torch.set_num_threads(2); total = lambda: int(torch.ones(1 << 20).exp2().sum()); total()")
    assert "fresh" not in nb.crash().state and nb.value("total()") == str(2 << 20)


def test_polars_rolls_back_in_place(nb):
    pytest.importorskip("polars")
    nb.ok("import polars as pl; frame = pl.DataFrame({'a': range(300_000)}); rows = (i for i in range(9))")
    nb.ok("groups = lambda: frame.lazy().group_by(pl.col('a') % 7).len().collect().height; groups()")
    for number in range(3):
        assert "fresh" not in nb.crash("groups()").state
        assert nb.value("groups(), next(rows)") == f"(7, {number})"


def test_torchs_inter_op_pool_rolls_back_in_place(nb):
    pytest.importorskip("torch")
    (nb.folder / "forked.py").write_text(
        "import torch\n@torch.jit.script\ndef f(x): return torch.jit.wait(torch.jit.fork(torch.neg, x))"
    )
    nb.ok("import forked, torch; x = torch.ones(1); forked.f(x)")
    assert "fresh process" not in nb.crash().state
    assert nb.value("forked.f(x).item()") == "-1.0"


def test_a_thread_that_misses_one_pause_is_tried_again(nb):
    nb.ok(
        "import threading; from safe_torch.forking.pausing import Pauser\n"
        "slow = threading.Thread(target=threading.Event().wait, daemon=True); slow.start(); missed = []\n"
        "def can(self, number, *rest, really=Pauser._can_be_paused):\n"
        "    return really(self, number, *rest) and (number != slow.native_id or len(missed) > 1)\n"
        "def give_up(self, *which, really=Pauser._give_up_on): missed.append(which); really(self, *which)\n"
        "Pauser._can_be_paused, Pauser._give_up_on = can, give_up"
    )
    assert "Not restored" not in nb.crash().state
    assert nb.value("slow.is_alive(), len(missed) > 1") == "(True, True)"


def test_a_thread_that_keeps_the_gil_while_a_native_one_works_for_it(open_notebook):
    nb = open_notebook(recovery_seconds=5)
    nb.load_native(
        "#include <pthread.h>\n#include <semaphore.h>\nsem_t asked, done; pthread_t helper;\n"
        "void *serve(void *_) { for (;;) if (!sem_wait(&asked)) sem_post(&done); }\n"
        "void start(void) { sem_init(&asked, 0, 0); sem_init(&done, 0, 0); pthread_create(&helper, 0, serve, 0); }\n"
        "void ask(void) { sem_post(&asked); while (sem_wait(&done)); }",
        loader="PyDLL",
    )
    nb.ok("import threading; lib.start()\ndef work():\n    while True: lib.ask()")
    nb.ok("busy = threading.Thread(target=work, daemon=True); busy.start()")
    for _ in range(3):
        assert "fresh process" not in nb.crash().state and nb.value("busy.is_alive()") == "True"


def test_threads_that_all_wait_for_the_gil_come_back_each_time(open_notebook):
    nb = open_notebook(recovery_seconds=10)
    nb.ok("import threading\ndef spin():\n    while True: pass")
    nb.ok("busy = [threading.Thread(target=spin, daemon=True) for _ in range(3)]; [each.start() for each in busy]")
    for _ in range(3):
        assert "fresh process" not in nb.crash().state
        assert nb.value("all(each.is_alive() for each in busy)") == "True"


def test_what_a_revived_thread_opens_is_not_taken_for_the_kernels(nb):
    nb.ok(
        "import os, threading, time; opened, first = [], os.getpid()\ndef open_some():\n    while len(opened) < 50:\n"
        "        time.sleep(0.0005)\n        if os.getpid() != first: opened.append(os.open('.', os.O_RDONLY))\n"
        "opener = threading.Thread(target=open_some, daemon=True); opener.start()"
    )
    nb.crash()
    assert nb.value("opener.join(); get_ipython().parent.parent.socket_descriptors & set(opened)") == "set()"
