"""Every rule that can apply in a kernel, really brought about in the real kernel."""

import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from driver import Notebook, eventually, require
from safe_torch.diagnosis.rules import RULES


@dataclass
class Failure:
    rule: str
    cell: str
    needs: str = ""  # a module
    says: str = ""  # a pattern for what is shown
    first: bool = True  # no other finding comes before it


def aborts(rule, words):
    return Failure(rule, f"lib.say_and_abort({words.encode()!r})")


def exits(rule, words):
    return Failure(rule, f"lib.say_and_exit({words.encode()!r})")


# `grid` is an installed package whose native code is the victim's. `copy_as` loads the victim under another name.
SETUP = """
import ctypes, multiprocessing, os, shutil, signal, sys, threading
sys.path.insert(0, 'vendor')
def load(path, kind=ctypes.CDLL):
    # ctypes would bind every symbol at once, and refuse a library with one missing.
    dlopen = ctypes.CDLL(None).dlopen; dlopen.restype = ctypes.c_void_p
    return kind('', handle=dlopen(os.path.abspath(path).encode(), os.RTLD_LAZY))
def copy_as(name):
    os.makedirs(os.path.dirname(name) or '.', exist_ok=True)
    return load(shutil.copy('libvictim.so', name))
def in_fork(work):
    child = multiprocessing.get_context('fork').Process(target=work); child.start(); child.join()
lib, pylib = load('libvictim.so'), load('libvictim.so', ctypes.PyDLL)
import grid; grid.core, grid.core_with_gil = load('vendor/grid/_core.so'), load('vendor/grid/_core.so', ctypes.PyDLL)
"""
GRID = """
def fill(*data): core.read_far()
def fill_with_gil(*data): core_with_gil.read_far()
def first(rows): core.read_at(0)
def share(callers): core.crowd(callers)
class Model:
    def __init__(self): self.max_iter = -1
    def fit(self, X): core_with_gil.compute()
"""
NUMPY = "import numpy as np\n"
MAPPED = NUMPY + "np.save('rows.npy', np.ones(100_000)); rows = np.load('rows.npy', mmap_mode='r')\n"

DEATHS = [
    Failure("null-pointer", "ctypes.string_at(0)"),
    Failure("wild-pointer", "lib.read_far()"),
    Failure("misaligned-data", "lib.read_misaligned()"),
    aborts("small-allocation", "memory allocation of 8 bytes failed\n"),
    Failure(
        "null-pointer", "def run(n): ctypes.string_at(0)\nfor n in range(3): run(n)", says=r"safe why.*isolated\(run\)"
    ),
    Failure("write-to-constant", "lib.write_constant()"),
    Failure("unknown", "ctypes.CDLL(None).abort()"),
    Failure("os-abort", "os.abort()"),
    Failure("sent-signal", "os.kill(os.getpid(), signal.SIGSEGV)"),
    Failure("killed", "os.kill(os.getpid(), signal.SIGKILL)"),
    Failure("resource-limit", "os.kill(os.getpid(), signal.SIGXCPU)"),
    Failure("heap-corruption", "lib.free_twice()"),
    Failure(
        "damaged-interpreter",
        "rows = [None]; grid.core\nctypes.c_long.from_address(id(rows) + 24).value = 8\nfirst = rows[0]",
        says="Upgrade grid from 1.2",
    ),
    Failure("stack-overflow", "lib.recurse(0)", says="recursion through recurse.*bigger stack cannot help"),
    Failure("integer-division", "lib.divide(1, 0)"),
    Failure("floating-point-trap", "lib.trap_floats()"),
    Failure("trap-instruction", "lib.trap()"),
    Failure("unsupported-instruction", "lib.use_unknown_instruction()"),
    Failure("failed-assertion", "lib.check(0)", says="saying: .*rows > 0"),
    aborts("own-words", "FATAL: the table is full"),
    Failure("uncaught-cxx-exception", "lib.throw_in_thread()", says='"short page"'),
    Failure("cxx-terminate", "lib.drop_running_thread()"),
    Failure("failed-allocation", "lib.allocate(60)"),
    Failure("handled-fault", "lib.handle_own_fault()"),
    Failure("undefined-symbol", "lib.use_missing_symbol()"),
    Failure("python-fatal-error", "ctypes.CDLL(None).PyThreadState_Get()"),
    Failure("gil-deadlock", "pylib.join_callback(ctypes.CFUNCTYPE(None)(lambda: None))"),
    Failure("mutex-deadlock", "lib.lock_in_both_orders()"),
    exits("library-exit", "step 9"),
    exits("sanitizer-report", "==7==ERROR: AddressSanitizer: heap-use-after-free on address 0x60"),
    exits("mkl-threading-layer", "MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1 library."),
    exits("damaged-library", "ld: symbol lookup error: libstdc++.so.6: undefined symbol: f, version GLIBCXX_3.4"),
    exits("missing-symbol-version", "libstdc++.so.6: version `GLIBCXX_3.4.99' not found"),
    exits("failed-thread-creation", "libgomp: Thread creation failed: Resource temporarily unavailable"),
    exits("java-memory", "# There is insufficient memory for the Java Runtime Environment to continue."),
    aborts("buffer-overrun", "*** stack smashing detected ***: terminated"),
    aborts("duplicate-openmp", "OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized."),
    aborts("missing-library", "Could not load library libcudnn_ops.so.9. Error: none"),
    aborts("no-display", "qt.qpa.xcb: could not connect to display"),
    aborts("qt-plugin", "This application failed to start because no Qt platform plugin could be initialized."),
    aborts("rust-abort", "thread 'main' panicked at src/lib.rs:1:1:\nno such row\nthread caused non-unwinding panic."),
    aborts("registered-twice", "Option 'verbose' registered more than once!"),
    aborts("numpy-abi", "module compiled against API version 0x10"),
    aborts("window-from-another-thread", "Tcl_AsyncDelete: async handler deleted by the wrong thread"),
    aborts("too-many-blas-threads", "OpenBLAS : you tried to allocate too many memory regions."),
    aborts("thread-at-shutdown", "FATAL: exception not rethrown"),
    aborts("fork-after-cuda", "CUDA initialized before forking"),
    aborts("sticky-cuda-error", "CUDA error: misaligned address"),
    aborts("cuda-assertion", "a.cu:9: f: block: [0,0,0], thread: [3,0,0] Assertion `t < n_classes` failed."),
    aborts("rocm-fault", "Memory access fault by GPU node-1"),
    aborts("gpu-hardware", "CUDA error: uncorrectable ECC error encountered"),
    aborts("gpu-memory", "CUDA out of memory."),
    aborts("gpu-not-supported", "no kernel image is available for execution on the device"),
    aborts("collective-timeout", "Watchdog caught collective operation timeout"),
    aborts("ranks-never-met", "Timed out after 9 seconds waiting for clients. 1/2 clients joined."),
    aborts("peer-lost", "ncclRemoteError: A call failed"),
    Failure("cython-index", "lib['__pyx_pf_walk']()"),
    Failure("mixed-openmp", "copy_as('libgomp-x.so').call(copy_as('libiomp5.so').read_far)"),
    Failure("foreign-libstdcxx", "copy_as('env/libstdc++.so.6').read_far()"),
    Failure("several-copies", "copy_as('a/libtiles.so'); copy_as('b/libtiles.so').read_far()"),
    Failure("call-between-copies", "lib.grid_blas_call(grid.core.grid_blas_read)"),
    Failure("cuda-library", "copy_as('libcudnn_ops.so.9').read_far()"),
    Failure("graphics-driver", "copy_as('libnvidia-glcore.so').read_far()"),
    Failure("fork-after-threads", "in_fork(lib.blas_thread_server)"),
    Failure("in-forked-child", "in_fork(grid.fill)"),
    Failure("package-bug", "grid.fill([1])", says="in grid 1.2.*Upgrade grid from 1.2"),
    Failure(
        "not-thread-safe", "for _ in range(2): threading.Thread(target=grid.share, args=[3]).start()\ngrid.share(3)"
    ),
    Failure(
        "crash-in-a-pool",
        "from concurrent.futures import ThreadPoolExecutor\nboth = threading.Barrier(2)\n"
        "with ThreadPoolExecutor(2) as pool: list(pool.map(both.wait, [60, 60])); pool.submit(grid.fill).result()",
    ),
    Failure(
        "damage-by-other-threads",
        "for _ in range(2): threading.Thread(target=grid.core.churn).start()\ngrid.core.await_churners(2)\n"
        "rows = [None]; ctypes.c_long.from_address(id(rows) + 24).value = 8\nfirst = rows[0]",
        says="2 others were using grid 1.2",
    ),
    Failure("during-import", "import grid.fragile", says="importing grid"),
    Failure("during-destruction", "lib.destroy()"),
    Failure("generated-code", "copy_as('torchinductor_me/c12.so').read_far()", says=r"\A(?!.*maintainers of c12)"),
    Failure("non-finite-data", NUMPY + "a = np.array([1, np.nan])\ngrid.fill_with_gil(a)", says="`a` holds NaN"),
    Failure("empty-data", NUMPY + "grid.first(np.ones((9, 3))[:0])", says=r"likely.*`rows` is empty"),
    Failure("invalid-arithmetic", NUMPY + "grid.fill(float(np.zeros(1)[0] / 0))", says="invalid value encountered"),
    Failure("constant-data", NUMPY + "a = np.ones((9, 3))\ngrid.fill(a, a[0, 0] / a.std())", says="`a` is constant"),
    Failure("truncated-mapping", MAPPED + "open('rows.npy', 'w').close()\nrows.sum()"),
    Failure("closed-mapping", MAPPED + "rows._mmap.close()\nrows.sum()"),
    Failure("mapped-objects", MAPPED + "rows = np.memmap('rows.npy', object, 'r', 128)\nprint(rows[0])"),
    Failure("unchecked-strides", NUMPY + "np.lib.stride_tricks.as_strided(np.ones(2), (9,), (2**40,)).sum()"),
    Failure(
        "scipy-sparse-index",
        "import scipy.sparse; scipy.sparse.csr_array(([1.0], [2**45], [0, 1]), shape=(1, 4)).toarray()",
        "scipy",
    ),
    Failure("numba-index", "import numba, numpy; numba.njit(lambda a, i: a[i])(numpy.ones(4), 2**45)", "numba"),
]
WITH_TORCH = [
    Failure("read-only-mapping", MAPPED + "torch.from_numpy(rows).zero_()"),
    Failure("freed-storage", "x = torch.ones(99, 99); x.untyped_storage().resize_(0)\nx.sum()"),
    Failure("no-storage", "x = torch.ones(9, device='meta')\ngrid.first(x)"),
    Failure(
        "device-mismatch", "x, y = torch.rand(9), torch.rand(9).to('meta')\nlib.read_far(len((x, y)))", first=False
    ),
    Failure("dtype-mismatch", "x, y = torch.rand(9), torch.rand(9).double()\ngrid.fill(x, y)"),
    Failure("torch-sparse-index", "torch.sparse_coo_tensor([[2**45]], [1.0], (4,)).coalesce().to_dense()"),
    Failure(
        "torch-unchecked-index",
        "x, at = torch.ones(1, 1, 2, 2), torch.full((1, 1, 1, 1), 2**45)\n"
        "torch.ops.aten.max_pool2d_with_indices_backward(x[..., :1, :1], x, 2, 2, 0, 1, False, at)",
    ),
    Failure("fork-openmp-hang", "torch.set_num_threads(2)\ndef work(): torch.ones(2**20).sin()\nwork(); in_fork(work)"),
]
WITHOUT_PROC = [
    Failure("unreadable-mapping", MAPPED + "open('rows.npy', 'w').close()\nrows.sum()"),
    Failure(
        "shared-memory-full",
        MAPPED + "os.write(2, b'insufficient shared memory (shm)'); open('rows.npy', 'w').close()\nrows.sum()",
    ),
    Failure("read-only-array", "os.write(2, b'The given NumPy array is not writable'); lib.write_constant()"),
]
FORCED_STOPS = [
    Failure("own-mutex", "lib.lock_twice()"),
    Failure("gil-starved-thread", "pylib.spin_until_called(ctypes.CFUNCTYPE(None)(lambda: None))"),
    Failure("lock-taken-again", "lock = threading.Lock()\ndef emit():\n    with lock: emit()\nemit()", first=False),
    Failure("abandoned-mutex", "lib.lock_after_holder_ends()"),
    Failure("condition-variable-destroyed", "lib.destroy_awaited_condition()"),
    Failure("lapack-non-finite", "lib.dbdsqr_()"),
    Failure("unexplained-work", "lib.compute()", says="computing in libvictim.so"),
    Failure("unexplained-wait", "signal.pause()", says="waits for a signal"),
    Failure("regex-backtracking", "import re; re.match('(a+)+b', 'a' * 99)"),
    Failure("nobody-to-wake-it", "import queue; queue.Queue().get()"),
    Failure("waits-for-network", "import socket; near, far = socket.socketpair(); near.recv(1)"),
    Failure("full-pipe", "os.write(os.pipe()[1], bytes(1 << 20))"),
    Failure("missing-rank", "def init_process_group(): signal.pause()\ninit_process_group()"),
    Failure("waits-for-workers", "near, far = multiprocessing.Pipe(); near.recv()"),
    Failure(
        "lock-file",
        "import fcntl; handles = open('a.lock', 'w'), open('a.lock')\nfor h in handles: fcntl.flock(h, fcntl.LOCK_EX)",
        says=r"lock file /\S+/a\.lock, which process \d+ holds",
    ),
    Failure(
        "solver-not-converging",
        "X = np.arange(6e4).reshape(-1, 2)\ngrid.Model().fit(X)",
        says=r"\(likely\).*This Model has no iteration limit.*`X` are far from unit scale",
    ),
]
STALLS = [
    Failure(
        "fork-inherited-lock", "lib.hold_in_thread(); in_fork(lib.take_held_lock)", says="parent had threads.*spawn"
    ),
    Failure("openmp-barrier", "lib.gomp_team_barrier_wait_end()", says="OpenMP's other threads"),
    Failure(
        "lock-file",
        "import grid.file_baton; open('build.lock', 'w').close(); grid.file_baton.Baton('build.lock').wait()",
        says=r"lock file /\S+/build\.lock.*delete",
    ),
]
BATON = """
import os, time
class Baton:
    def __init__(self, path): self.path = path
    def wait(self):
        while os.path.exists(self.path): time.sleep(0.05)
"""
AT_EXIT = [
    Failure("exit-handler-hang", "lib.wait_at_exit()"),
    Failure("during-shutdown", "lib.crash_at_exit()"),
    Failure("slow-exit", "import atexit, time; atexit.register(time.sleep, 60)"),
]
X86_ONLY = ("misaligned-data", "integer-division", "floating-point-trap", "trap-instruction", "unsupported-instruction")

ONLY_IN_LOGS = {
    *("code-signature", "commit-limit", "dll-load-failed", "fail-fast", "old-visual-cxx"),  # of macOS and Windows
    *("job-cancelled", "large-allocation", "terminal-closed", "time-limit"),  # the supervisor is ended too
    *("compiler-crash", "static-tls", "wrong-architecture"),  # ordinary exceptions in a kernel
    *("emulated-processor", "threads-stuck-together"),  # these read what other tools print
}
TESTED_ELSEWHERE = {"memory-limit", "repeated-failure", "faulty-ram"}
WOULD_HARM_THE_MACHINE = {"disk-full", "out-of-memory-kill"}


def each(failures):
    return pytest.mark.parametrize("failure", failures, ids=lambda failure: failure.rule)


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    library = tmp_path_factory.mktemp("victim") / "libvictim.so"
    flags = ["-w", "-shared", "-fPIC", "-pthread", "-Wl,-z,lazy", "-Wl,-Bsymbolic"]
    subprocess.run(
        [require(shutil.which("g++"), "g++"), Path(__file__).with_name("victim.cpp"), *flags, "-o", library], check=True
    )
    return library


def furnished(folder, victim, **options):
    files = {"__init__.py": GRID, "fragile.py": "import grid; grid.core.read_far()", "file_baton.py": BATON}
    package, record = folder / "vendor/grid", folder / "vendor/grid-1.2.dist-info/RECORD"
    for made in (package, record.parent):
        made.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (package / name).write_text(text)
    record.write_text("".join(f"grid/{name},,\n" for name in [*files, "_core.so"]))
    for copy in (package / "_core.so", folder / "libvictim.so"):
        shutil.copy(victim, copy)
    notebook = Notebook(folder, **options)
    notebook.ok(SETUP)
    return notebook


@pytest.fixture(scope="module")
def kernels(tmp_path_factory, victim):
    """One kernel for each set of settings. Every failure must leave it fit for the next."""
    started = {}

    def kernel(prelude="", **settings):
        key = (prelude, *settings.items())
        if key not in started:
            started[key] = furnished(tmp_path_factory.mktemp("kernel"), victim, **settings)
            started[key].ok(prelude)
        return started[key]

    yield kernel
    for notebook in started.values():
        notebook.close()


def latest_rules(nb):
    return [finding["rule"] for finding in nb.saved_reports()[-1]["findings"]]


def check(nb, failure, cell):
    assert failure.rule in latest_rules(nb)[: 1 if failure.first else None], cell.shown
    assert re.search(failure.says, " ".join(cell.shown.split())), cell.shown


def test_no_rule_is_left_out():
    tables = [*DEATHS, *WITH_TORCH, *WITHOUT_PROC, *FORCED_STOPS, *STALLS, *AT_EXIT]
    accounted_for = {failure.rule for failure in tables} | ONLY_IN_LOGS | TESTED_ELSEWHERE | WOULD_HARM_THE_MACHINE
    assert accounted_for == {rule.name for rule in RULES}


@each(DEATHS)
def test_the_true_cause_comes_first(kernels, failure):
    if failure.needs and not find_spec(failure.needs):
        pytest.skip(f"needs {failure.needs}")
    if failure.rule in X86_ONLY and platform.machine() != "x86_64":
        pytest.skip("only x86 traps this way")
    nb = kernels()
    check(nb, failure, nb.run(failure.cell))


@each(WITH_TORCH)
def test_failures_with_tensors(kernels, failure):
    if not find_spec("torch"):
        pytest.skip("needs torch")
    nb = kernels("import torch")
    check(nb, failure, nb.run(failure.cell))


@each(WITHOUT_PROC)
def test_failures_whose_address_is_unknown(kernels, failure):
    nb = kernels(use_proc=False)
    cell = nb.run(failure.cell)
    nb.ok(SETUP)
    check(nb, failure, cell)


@each(FORCED_STOPS)
def test_a_forced_stop_has_a_cause(kernels, failure):
    nb = kernels(NUMPY, force_stop_seconds=0.3)
    cell = nb.send(f"signal.signal(signal.SIGINT, signal.SIG_IGN); print('deaf', flush=True)\n{failure.cell}")
    nb.wait_for_text(cell, "deaf")
    nb.manager.interrupt_kernel()
    check(nb, failure, nb.wait(cell))


@each(STALLS)
def test_a_stall_has_a_cause(kernels, failure):
    nb = kernels(stall_seconds=0.5, force_stop_seconds=0.1)
    cell = nb.wait_for_text(nb.send(f"signal.signal(signal.SIGINT, signal.SIG_IGN)\n{failure.cell}"), "no progress")
    shown = " ".join(cell.shown.split())
    nb.manager.interrupt_kernel()
    nb.wait(cell)
    assert re.search(failure.says, shown), shown


@each(AT_EXIT)
def test_failures_at_exit(tmp_path, victim, failure):
    nb = furnished(tmp_path, victim)
    try:
        nb.ok(failure.cell)
        # A loaded machine needs time to read the stack. Only a slow exit waits until that is up.
        nb.manager.shutdown_wait_time = 12 if failure.rule == "slow-exit" else 60
        nb.manager.shutdown_kernel()
        assert eventually(nb.saved_reports) and failure.rule in latest_rules(nb)
    finally:
        nb.close()


def test_a_repeat_is_one_line_that_names_another_notebook_and_three_notebooks_suggest_the_ram(tmp_path, victim):
    def crash_in(name, *cells):
        nb = furnished(tmp_path, victim, env={"JPY_SESSION_NAME": name})
        try:
            return [nb.run(cell).shown for cell in cells], latest_rules(nb)
        finally:
            nb.close()

    (_, again, _), _ = crash_in("a.ipynb", "lib.trap()", "lib.trap()", "copy_as('liba.so').free_twice()")
    assert again.count("Cause") == 1 and "\nThe same failure happened once before.\n" in again
    (elsewhere, _), rules = crash_in("b.ipynb", "lib.trap()", "copy_as('libb.so').free_twice()")
    assert "2 times before, in another notebook (a.ipynb)." in elsewhere and "faulty-ram" not in rules
    assert "faulty-ram" in crash_in("c.ipynb", "copy_as('libz2.so').free_twice()")[1]
