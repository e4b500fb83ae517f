"""For every rule, incidents that it must explain and near misses about which it must say nothing."""

from dataclasses import dataclass, replace

from diagnosis.builders import (
    LIBC,
    SITE,
    TORCH,
    abort,
    bus_error,
    cell,
    exited,
    incident,
    native,
    python,
    segfault,
    signalled,
    waiting,
)
from safe_torch.base.incident import Child, Fault, Incident, Memory, Thread, Value


@dataclass
class Examples:
    says: str  # a pattern for the cause and advice of every hit
    hits: list  # each an incident, or an incident and its history
    misses: list


def tensor(name, dtype="float32", device="cpu", shape=(4, 4), **fields):
    return Value(name, "Tensor", dtype=dtype, device=device, shape=list(shape), **fields)


def module(name, device="cpu"):
    return Value(name, "Conv2d", is_module=True, dtype="float32", device=device)


def mapped(permissions, access, path="/data/features.npy"):
    return segfault(fault=Fault(code=2, region="file", path=path, permissions=permissions, access=access))


def illegal(instruction):
    return signalled("SIGILL", native("init"), fault=Fault(code=2, instruction=instruction))


def refused(instruction):
    return segfault(fault=Fault(code=128, region="wild", instruction=instruction))


def corrupt(program, library, **fields):
    return abort(
        native("free", LIBC), native("drop", library), said="corrupted size vs. prev_size", program=program, **fields
    )


def with_child(kind, frame, **child):
    threads = [Thread(id=1, frames=[cell()], runs_cell=True), Thread(id=9, process=9, culprit=True, frames=[frame])]
    return incident(kind, threads=threads, child=Child(pid=9, **child))


def raised(text):
    return incident("exception", said=text)


CHATTER = [f"step {number}" for number in range(20)]
SENT = Fault(code=0, sender="other")
GOMP, IOMP = f"{SITE}/torch/lib/libgomp-a34b3233.so.1", "/opt/env/lib/libiomp5.so"
BARRIER = native("gomp_team_barrier_wait_end", GOMP)
JIT = native(library="")
LLVMLITE = [f"{SITE}/llvmlite/binding/libllvmlite.so"]
SPARSE = native("at::native::add_dense_sparse_worker_cpu<float>(at::Tensor&)", TORCH)
SPARSETOOLS = f"{SITE}/scipy/sparse/_sparsetools.cpython-311-x86_64-linux-gnu.so"
CONDA_CXX = "/opt/env/bin/../lib/libstdc++.so.6"
LOOKUP = "python: symbol lookup error: /srv/libops.so: undefined symbol: pack_v2"
OWN_LOOKUP = "ld: symbol lookup error: /lib/libstdc++.so.6: undefined symbol: _ZNSs4swaq, version GLIBCXX_3.4"
OMP_15 = "OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized."
MKL_LAYER = "Error: mkl-service + Intel(R) MKL: MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1 library."
TOO_OLD = "./tool: /lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by /srv/libops.so)"
NO_PLUGIN = "This application failed to start because no Qt platform plugin could be initialized."
STARTS_QT = python("make_qapp", "/srv/viewer.py")
THROWN = ["terminate called after throwing an instance of 'std::out_of_range'", "  what():  no such column"]
PANIC = "thread '<unnamed>' panicked at src/join.rs:40:9:"
OWN_TRACE = [
    "Segmentation fault: 11",
    "[bt] (0) /srv/libnet.so(+0x1200) [0x7f0000001200]",
    "[bt] (1) /lib/libc.so.6(+0x3c050) [0x7f000003c050]",
    "[bt] (2) /srv/libnet.so(push_layer+0x14) [0x7f0000001314]",
]
POOL_WAIT = [python("wait", "/usr/lib/python3.11/multiprocessing/pool.py"), cell()]
FORKED = [
    python("_bootstrap", "/lib/multiprocessing/process.py"),
    python("_launch", "/lib/multiprocessing/popen_fork.py"),
]
MEMMAP = Value("scan", "memmap", dtype="float64", shape=[9])


def logged(*said, kind="exit", **fields):
    return incident(kind, said=said, activity="", **fields)


def dump_of_two_waiting(*stack):
    return logged(kind="stall", threads=[Thread(id=n, frames=list(stack), waits_for="something") for n in (1, 2)])


def in_threads(crash, *stacks):
    return replace(crash, threads=[*crash.threads, *(Thread(20 + n, frames=list(s)) for n, s in enumerate(stacks))])


def blocked(*stack, helpers=None, **wait):
    thread = Thread(11, frames=list(stack), culprit=True, runs_cell=True, waits_for="a lock", **wait)
    return incident("stall", threads=[thread], helpers=helpers)


def array(name, *traits, shape=(9, 3), **fields):
    return Value(name, "ndarray", dtype="float64", shape=list(shape), traits=list(traits), **fields)


GRID = native("grid::fill(int)", f"{SITE}/grid/_core.so", package="grid 1.2")
GRID_API = python("fill", f"{SITE}/grid/api.py")
IMPORTING = [
    python("create_module", "<frozen importlib._bootstrap_external>"),
    python("<module>", f"{SITE}/grid/__init__.py"),
]
NO_GIL = "Fatal Python error: PyGILState_Release: thread state must be current when releasing"
FINALIZING = "Python runtime state: finalizing (tstate=0x10)"
COMPILED = native("kernel", "/tmp/torchinductor_me/ab/cab12.main.so")
LABEL_CHECK = "Loss.cu:250: nll: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."
CANCELLED = "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2025-03-01T09:15:02"
MSVCP = native(library="C:/env/Lib/site-packages/grid/msvcp140.dll")
HUGE = "tcmalloc: large alloc 8589934592 bytes == 0x7f00"
BATON = python("wait", f"{SITE}/torch/utils/file_baton.py")
WANTS_GIL = [native(name, "/bin/python3") for name in ("take_gil", "PyGILState_Ensure")]
POOL = [python("_worker", "/lib/concurrent/futures/thread.py"), python("run", "/lib/threading.py")]
SUBSHELL = [python("run", f"{SITE}/ipykernel/thread.py"), python("_bootstrap_inner", "/lib/threading.py")]
IN_PYTHON, ASLEEP = native("list_append", "/bin/python3"), native("epoll_wait", LIBC)
SOLVING = native("svm::Solver::Solve(int)", f"{SITE}/svm/_core.so")

EXAMPLES: dict[str, Examples] = {
    "not-thread-safe": Examples(
        "2 threads were using grid.*one thread",
        [
            in_threads(segfault(GRID, cell()), [GRID, python("other", "job.py")]),
            in_threads(segfault(GRID_API), [GRID_API]),
        ],
        [
            in_threads(segfault(GRID, cell()), [GRID], [GRID]),
            in_threads(segfault(GRID, cell()), [python("wait", "/lib/threading.py"), GRID_API]),
        ],
    ),
    "crash-in-a-pool": Examples(
        "one of 2 threads.*may not be thread-safe.*one thread",
        [in_threads(segfault(GRID, cell(), *POOL), POOL)],
        [
            segfault(GRID, cell(), *POOL),
            in_threads(abort(GRID, cell(), *POOL), POOL),
            in_threads(segfault(GRID, cell()), POOL, POOL),
            in_threads(segfault(GRID, cell(), *POOL), [python("upload", "job.py"), *POOL[1:]]),
            in_threads(segfault(GRID, cell(), *POOL), [GRID, cell(), *POOL]),
            in_threads(segfault(GRID, cell(), *SUBSHELL), SUBSHELL),
        ],
    ),
    "damage-by-other-threads": Examples(
        "2 others were using grid.*may not be thread-safe.*one thread",
        [in_threads(segfault(IN_PYTHON, cell()), [ASLEEP, GRID, *POOL], [GRID, *POOL])],
        [
            in_threads(segfault(IN_PYTHON, cell()), [GRID, *POOL]),
            in_threads(segfault(IN_PYTHON, cell()), [GRID], [GRID]),
            in_threads(segfault(IN_PYTHON, cell()), [ASLEEP, GRID, *POOL], [ASLEEP, GRID, *POOL]),
            in_threads(segfault(native("step"), cell()), [GRID, *POOL], [GRID, *POOL]),
            in_threads(abort(IN_PYTHON, cell()), [GRID, *POOL], [GRID, *POOL]),
        ],
    ),
    "window-from-another-thread": Examples(
        "main thread",
        [
            abort(said="Tcl_AsyncDelete: async handler deleted by the wrong thread"),
            abort(said="reason: 'NSPanel should only be shown on the main thread'"),
        ],
        [
            abort(said="UserWarning: Starting a Matplotlib GUI outside of the main thread will likely fail."),
            abort(said="warning: handlers can only be installed from the main thread"),
        ],
    ),
    "too-many-blas-threads": Examples(
        "OPENBLAS_NUM_THREADS",
        [segfault(said="OpenBLAS warning: precompiled NUM_THREADS exceeded, adding auxiliary array")],
        [segfault(said=["OpenBLAS warning: precompiled NUM_THREADS exceeded", *CHATTER])],
    ),
    "no-storage": Examples(
        "`x` has no storage",
        [segfault(GRID, region="null", values=[tensor("x", device="meta", traits=["no_storage"])])],
        [abort(GRID, values=[tensor("x", device="meta", traits=["no_storage"])])],
    ),
    "non-finite-data": Examples(
        "`a` holds NaN.*isfinite",
        [segfault(GRID, values=[array("a", "nan")]), incident("forced_stop", GRID, values=[array("a", "nan")])],
        [segfault(GRID, values=[array("a")]), segfault(GRID, values=[array("a", "nan")], fault=SENT)],
    ),
    "empty-data": Examples(
        "`a` is empty",
        [segfault(GRID, values=[array("a", shape=(0, 3))])],
        [
            segfault(GRID, values=[array("a", shape=())]),
            segfault(GRID, values=[array("a", shape=(0,), role="earlier")]),
        ],
    ),
    "constant-data": Examples(
        "`a` is constant",
        [segfault(GRID, values=[array("a", "constant")], warnings=["invalid value encountered in divide"])],
        [segfault(GRID, values=[array("a", "constant")])],
    ),
    "invalid-arithmetic": Examples(
        "seterr",
        [segfault(GRID, warnings=["invalid value encountered in divide"])],
        [signalled("SIGKILL", warnings=["overflow encountered in exp"])],
    ),
    "during-import": Examples(
        "importing grid.*import order",
        [
            segfault(*IMPORTING),
            abort(native("call_init", LIBC), *IMPORTING[1:]),
            segfault(python("__init__", "/usr/lib/python3.11/ctypes/__init__.py"), GRID_API),
        ],
        [
            segfault(
                GRID, python("<module>", "/srv/job.py"), python("exec_module", "<frozen importlib._bootstrap_external>")
            )
        ],
    ),
    "thread-at-shutdown": Examples(
        "background thread.*shutdown", [abort(said=[NO_GIL, FINALIZING])], [abort(said=NO_GIL)]
    ),
    "during-shutdown": Examples(
        "during shutdown",
        [segfault(GRID, activity="shutdown"), segfault(GRID, native("Py_FinalizeEx", "/bin/python3"))],
        [segfault(GRID, native("__run_exit_handlers", LIBC), cell())],
    ),
    "during-destruction": Examples(
        "being freed",
        [segfault(native("Grid::~Grid()"), cell()), segfault(GRID, python("__del__", "job.py"))],
        [abort(native("LogMessageFatal::~LogMessageFatal()")), segfault(GRID, cell(), native("subtype_dealloc"))],
    ),
    "generated-code": Examples(
        "torch.compile.*eager",
        [abort(COMPILED, cell())],
        [segfault(native("add", TORCH), cell()), segfault(JIT, cell())],
    ),
    "in-forked-child": Examples(
        "forked child.*without workers",
        [segfault(GRID, child=Child(forked=True))],
        [segfault(GRID, child=Child(forked=False))],
    ),
    "package-bug": Examples(
        "inside grid 1.2.*Upgrade grid from 1.2",
        [segfault(GRID, GRID_API, cell())],
        [
            segfault(GRID, python("_fill", f"{SITE}/grid/api.py"), cell()),
            segfault(GRID, cell("grid._core.fill(a)")),
            segfault(GRID, cell(), values=[array("a", "nan")]),
            segfault(native("fill"), cell()),
            segfault(COMPILED, GRID_API, cell()),
        ],
    ),
    "unknown": Examples("unknown", [abort(native("step"))], [segfault(native("step")), incident("stall")]),
    "several-copies": Examples(
        "2 copies",
        [segfault(native("", IOMP), libraries=[IOMP, f"{SITE}/trees/libomp.so"])],
        [
            segfault(GRID, libraries=[IOMP, f"{SITE}/trees/libomp.so"]),
            segfault(
                native("", "/a/libblas-0123abcd.so"), libraries=["/a/libblas-0123abcd.so", "/b/libblas-4567abcd.so"]
            ),
        ],
    ),
    "registered-twice": Examples(
        "twice.*verbose",
        [abort(said=": CommandLine Error: Option 'verbose' registered more than once!")],
        [segfault(said="Option 'verbose' registered more than once!")],
    ),
    "numpy-abi": Examples(
        "numpy<2",
        [logged("ValueError: numpy.dtype size changed, may indicate binary incompatibility")],
        [segfault(said=["module compiled against API version 0x10", *CHATTER])],
    ),
    "static-tls": Examples(
        "LD_PRELOAD to /l/libgomp.so.1",
        [logged("ImportError: /l/libgomp.so.1: cannot allocate memory in static TLS block")],
        [exited(said="ImportError: /l/libgomp.so.1: cannot allocate memory in static TLS block")],
    ),
    "wrong-architecture": Examples(
        "another architecture",
        [logged("(mach-o file, but is an incompatible architecture (have 'x86_64', need 'arm64'))")],
        [logged("architecture: resnet")],
    ),
    "code-signature": Examples(
        "codesign",
        [logged("Termination Reason: Namespace CODESIGNING, Code 2", kind="crash", signal="SIGKILL")],
        [logged("Termination Reason: Namespace SIGNAL, Code 9", kind="crash", signal="SIGKILL")],
    ),
    "dll-load-failed": Examples(
        "Redistributable",
        [logged(kind="crash", windows_status=0xC0000135), logged("ImportError: DLL load failed: not found")],
        [logged("ImportError: DLL load failed: The paging file is too small")],
    ),
    "old-visual-cxx": Examples(
        "Upgrade grid",
        [segfault(MSVCP, said="Faulting module name: msvcp140.dll, version: 14.16.1.0", activity="")],
        [segfault(MSVCP, said="Faulting module name: msvcp140.dll, version: 14.42.1.0", activity="")],
    ),
    "fail-fast": Examples(
        "seldom is one",
        [logged(kind="crash", signal="SIGABRT", windows_status=0xC0000409)],
        [logged(kind="crash", signal="SIGSEGV", windows_status=0xC0000005)],
    ),
    "emulated-processor": Examples(
        "emulated processor",
        [
            logged("qemu: uncaught target signal 11", kind="crash", signal="SIGSEGV"),
            logged("rosetta error: bad opcode"),
        ],
        [logged("qemu: starting", kind="crash", signal="SIGSEGV")],
    ),
    "threads-stuck-together": Examples(
        "2 threads are waiting inside grid.*one thread",
        [dump_of_two_waiting(GRID, GRID_API)],
        [dump_of_two_waiting(GRID), dump_of_two_waiting(native("get", "_queue.cpython-311.so"), GRID_API)],
    ),
    "cuda-library": Examples(
        "LD_LIBRARY_PATH.*upgrade cublas",
        [segfault(native("", "/cuda/libcublasLt.so.12")), signalled("SIGFPE", native("cublasPick", ""))],
        [segfault(GRID, native("", "/cuda/libcublas.so.12")), abort(native("", "/cuda/libcublas.so.12"))],
    ),
    "os-abort": Examples(
        "`os.abort` was called",
        [abort(cell("os.abort()")), abort(native("os_abort", "/usr/bin/python3"), cell())],
        [abort(GRID, cell("grid.fill() or os.abort()")), abort(cell())],
    ),
    "graphics-driver": Examples(
        "update the driver",
        [segfault(native("", "/usr/lib/libnvidia-glcore.so.550"))],
        [segfault(GRID, native("", "/usr/lib/libcuda.so.1")), segfault(native("", "SystemConfiguration"))],
    ),
    "cuda-assertion": Examples(
        "class label",
        [logged(LABEL_CHECK, kind="exception"), raised([LABEL_CHECK, "CUDA error: device-side assert triggered"])],
        [raised([LABEL_CHECK, "ValueError: no such device"]), segfault(said=LABEL_CHECK)],
    ),
    "rocm-fault": Examples(
        "GPU kernel failed",
        [abort(said="Memory access fault by GPU node-1 (Agent handle: 0x55) on address 0x7f00.")],
        [segfault(said="Memory access fault by GPU node-1")],
    ),
    "gpu-hardware": Examples(
        "another GPU",
        [logged("RuntimeError: CUDA error: uncorrectable ECC error encountered")],
        [segfault(said="Checked for an uncorrectable ECC error")],
    ),
    "gpu-memory": Examples(
        "GPU ran out", [abort(said="what():  CUDA out of memory.")], [segfault(said="CUDA out of memory.")]
    ),
    "gpu-not-supported": Examples(
        "get_arch_list",
        [logged("RuntimeError: CUDA error: no kernel image is available for execution on the device")],
        [logged("RuntimeError: CUDA error: invalid argument")],
    ),
    "collective-timeout": Examples(
        "did not reach.*init_process_group",
        [
            abort(said=f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number},")
            for number in (1, 5, 900)
        ],
        [abort(said="NCCL INFO watchdog thread started")],
    ),
    "ranks-never-met": Examples(
        "MASTER_ADDR",
        [logged("DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined.")],
        [logged("2/2 clients joined")],
    ),
    "peer-lost": Examples(
        "Another rank",
        [logged("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:5")],
        [logged("ConnectionResetError: Connection reset by peer")],
    ),
    "time-limit": Examples("--time", [logged(f"{CANCELLED} DUE TO TIME LIMIT ***")], [logged(f"{CANCELLED} ***")]),
    "job-cancelled": Examples(
        "NODE FAILURE. The program was not|sacct",
        [
            logged(f"{CANCELLED} DUE TO NODE FAILURE ***"),
            logged(f"{CANCELLED} DUE TO TASK FAILURE ***"),
            logged(f"{CANCELLED} ***"),
        ],
        [logged(f"{CANCELLED} DUE TO TIME LIMIT ***"), logged(f"{CANCELLED} ***", kind="crash", signal="SIGSEGV")],
    ),
    "terminal-closed": Examples(
        "tmux", [logged("Received 1 death signal, shutting down workers")], [logged("Process 9 got signal: 15")]
    ),
    "large-allocation": Examples(
        "8.0 GiB", [logged(HUGE, kind="crash")], [logged(HUGE, kind="crash", signal="SIGSEGV")]
    ),
    "commit-limit": Examples(
        "paging file", [logged("OSError: [WinError 1455] Error loading")], [logged("OSError: [WinError 145] not empty")]
    ),
    "java-memory": Examples(
        "Xmx",
        [logged("java.lang.OutOfMemoryError: Java heap space")],
        [logged("java.lang.OutOfMemoryError: unable to create new native thread")],
    ),
    "lock-file": Examples(
        r"/b/lock.*delete the file|/b/held, which process 7 holds",
        [blocked(BATON, lock_file="/b/lock"), blocked(BATON, lock_file="/b/held", lock_holders=[7])],
        [blocked(python("acquire", "/lib/threading.py"), wait_kind="lock")],
    ),
    "own-mutex": Examples(
        "holds itself",
        [
            blocked(wait_kind="mutex", wait_target=11),
            replace(blocked(wait_kind="mutex", wait_target=11), kind="deadlock"),
        ],
        [blocked(wait_kind="mutex", wait_target=12)],
    ),
    "lock-taken-again": Examples(
        "`emit` was entered again.*RLock",
        [blocked(*[python("emit", "log.py"), python("on_signal", "job.py")] * 2, wait_kind="lock")],
        [
            blocked(python("emit", "log.py"), cell(), wait_kind="lock"),
            blocked(*[python("emit", "log.py")] * 2, wait_kind="socket"),
        ],
    ),
    "gil-starved-thread": Examples(
        "grid 1.2 seems to hold the GIL",
        [in_threads(blocked(GRID, holds_gil=True), [*WANTS_GIL, GRID])],
        [
            in_threads(blocked(GRID), [*WANTS_GIL, GRID]),
            in_threads(blocked(GRID, holds_gil=True), [*WANTS_GIL, native()]),
        ],
    ),
    "call-between-copies": Examples(
        r"libfast.so and _core.so each hold a copy of the same code \(fast(_blas_|::)",
        [
            segfault(replace(GRID, function="fast_blas_copy"), native("fast_blas_gemm", "/env/lib/libfast.so")),
            segfault(replace(GRID, function="fast::Pool::add"), native("fast::start", "/env/lib/libfast.so")),
        ],
        [
            segfault(replace(GRID, function="at::add"), native("at::Tensor::add", "/srv/libops.so")),
            segfault(
                native("fast_blas_copy", "/env/lib/libfast_avx.so"), native("fast_blas_gemm", "/env/lib/libfast.so")
            ),
        ],
    ),
    "nobody-to-wake-it": Examples(
        "no other thread",
        [blocked(cell(), wait_kind="lock", helpers=0)],
        [
            blocked(cell(), wait_kind="lock", helpers=1),
            blocked(cell(), wait_kind="lock", helpers=0, wait_is_timed=True),
            blocked(GRID, cell(), wait_kind="lock", helpers=0),
        ],
    ),
    "waits-for-workers": Examples("without workers", [blocked(*POOL_WAIT)], [blocked(*POOL_WAIT, *FORKED)]),
    "waits-for-network": Examples(
        "timeout", [blocked(cell(), wait_kind="socket")], [blocked(cell(), wait_kind="child")]
    ),
    "unexplained-wait": Examples(
        "waits for a lock, inside grid", [blocked(GRID, wait_kind="lock")], [blocked(BATON), incident("stall", GRID)]
    ),
    "regex-backtracking": Examples(
        "backtracking",
        [
            incident("forced_stop", native("sre_ucs1_match", "/bin/python3")),
            incident("stall", python("sub", "re/__init__.py")),
        ],
        [incident("stall", python("callback", "job.py"), python("sub", "re/__init__.py"))],
    ),
    "solver-not-converging": Examples(
        "max_iter",
        [
            incident("forced_stop", SOLVING),
            incident("forced_stop", GRID, values=[Value("m", "SVC", traits=["no_iteration_limit"])]),
        ],
        [incident("forced_stop", GRID), blocked(SOLVING), incident("forced_stop", native("Resolver::lookup()"))],
    ),
    "unexplained-work": Examples(
        "small sample",
        [incident("forced_stop", GRID, cell()), incident("forced_stop", cell())],
        [incident("forced_stop", SOLVING), blocked(GRID)],
    ),
    "heap-corruption": Examples(
        "Heap corruption.*earlier",
        [
            *(
                abort(said=message)
                for message in (
                    "free(): invalid pointer",
                    "free(): invalid next size (fast)",
                    "free(): double free detected in tcache 2",
                    "malloc(): corrupted top size",
                    "malloc(): unaligned tcache chunk detected",
                    "malloc(): mismatching next->prev_size (unsorted)",
                    "munmap_chunk(): invalid pointer",
                    "double free or corruption (!prev)",
                    "corrupted double-linked list",
                    "corrupted size vs. prev_size while consolidating",
                    "*** Error in `python': malloc(): memory corruption (fast): 0x0000000001a2b3c0 ***",
                    "python: malloc.c:2379: sysmalloc: Assertion `old_top == initial_top (av)' failed.",
                    "Fatal glibc error: malloc.c:2599 (sysmalloc): assertion failed: old_size == 0",
                    " 40%|####  | 4/10 [00:01<00:02]free(): invalid size",
                )
            ),
            segfault(native("", LIBC), native("malloc", LIBC), native("grow")),
        ],
        [
            segfault(native("step"), said="free(): invalid pointer"),
            abort(said=["free(): invalid pointer", *CHATTER]),
            abort(said="the last run ended with free(): invalid pointer"),
            abort(said="free(): invalid pointer", fault=SENT),
            segfault(native("malloc", LIBC), region="stack_guard"),
            segfault(native("free")),
        ],
    ),
    "damaged-interpreter": Examples(
        "Python itself.*Upgrade grid from 1.2",
        [segfault(native("list_dealloc", "/bin/python3"), cell(), packages_called=["numpy 2.4", "grid 1.2"])],
        [
            segfault(native("PyList_GetItem", "/bin/python3"), GRID, cell()),
            segfault(native("strlen", LIBC), native("string_at", "/lib/_ctypes.so"), cell()),
            segfault(native("list_dealloc", "/bin/python3"), region="stack_guard"),
        ],
    ),
    "buffer-overrun": Examples(
        "fixed-size buffer",
        [abort(said="*** stack smashing detected ***: terminated")],
        [segfault(said="*** stack smashing detected ***: terminated")],
    ),
    "sanitizer-report": Examples(
        "heap-use-after-free",
        [exited(said="==7==ERROR: AddressSanitizer: heap-use-after-free on address 0x60")],
        [exited(said="AddressSanitizer is enabled")],
    ),
    "freed-storage": Examples(
        "`x`.*freed or resized",
        [segfault(SPARSE, region="null", values=[tensor("x", storage_too_small=True)])],
        [segfault(values=[tensor("x")]), signalled("SIGFPE", values=[tensor("x", storage_too_small=True)])],
    ),
    "torch-sparse-index": Examples(
        "check_invariants",
        [segfault(SPARSE)],
        [
            segfault(native("at::native::add(at::SparseTensor const&)", TORCH)),
            segfault(native("sparse_sum")),
            segfault(SPARSE, fault=SENT),
            segfault(SPARSE, values=[tensor("x", storage_too_small=True)]),
        ],
    ),
    "torch-unchecked-index": Examples(
        "ctc_loss.*out of range",
        [segfault(native("at::native::(anonymous namespace)::ctc_loss_cpu_template<float>(at::Tensor)", TORCH))],
        [segfault(native("at::native::mse_loss", TORCH)), segfault(native("ctc_loss", TORCH), region="stack_guard")],
    ),
    "scipy-sparse-index": Examples(
        "check_format",
        [segfault(native("csr_todense<long>", SPARSETOOLS)), segfault(python("toarray", f"{SITE}/scipy/sparse/_c.py"))],
        [segfault(native("step"), python("matvec", f"{SITE}/scipy/sparse/linalg/_interface.py"))],
    ),
    "numba-index": Examples(
        "numba.*boundscheck",
        [
            segfault(JIT, cell(), libraries=LLVMLITE),
            segfault(replace(JIT, file="/usr/lib/libffi.so.8"), cell(), libraries=LLVMLITE),
            segfault(JIT, native("call_cfunc", f"{SITE}/numba/_dispatcher.so")),
        ],
        [
            segfault(JIT, cell()),
            segfault(native("step"), libraries=LLVMLITE),
            segfault(JIT, native("JavaCalls::call", "/opt/jdk/libjvm.so"), libraries=LLVMLITE),
            segfault(JIT, access="execute", libraries=LLVMLITE),
            segfault(cell(), libraries=LLVMLITE),
        ],
    ),
    "cython-index": Examples(
        "Cython",
        [segfault(native("__pyx_pf_4tree_walk"))],
        [segfault(native("__pyx_pf_4tree_walk"), region="null"), segfault(native("walk"), native("__pyx_pw_4tree"))],
    ),
    "unchecked-strides": Examples(
        "sliding_window_view",
        [segfault(cell("np.lib.stride_tricks.as_strided(a, (9**9,), (8,)).sum()"))],
        [segfault(cell("tensor.as_strided((2,), (1,))"))],
    ),
    "read-only-mapping": Examples(
        r"features\.npy.*read-only",
        [mapped("r--s", "write"), mapped("r--s", "")],
        [mapped("rw-s", "write"), mapped("---p", "read"), mapped("r--p", "write", "/srv/libops.so.1")],
    ),
    "read-only-array": Examples(
        "read-only",
        [segfault(fault=None, values=[replace(MEMMAP, read_only=True)])],
        [segfault(region="null", values=[replace(MEMMAP, read_only=True)]), segfault(fault=None, values=[MEMMAP])],
    ),
    "truncated-mapping": Examples(
        "is shorter",
        [bus_error(path, file_offset=4096, file_size=160, filesystem_free=0) for path in ("/data/a.npy", "/dev/shm/a")],
        [bus_error("/data/a.npy", file_offset=4096, file_size=8192), bus_error("/data/a.npy", file_offset=4096)],
    ),
    "shared-memory-full": Examples(
        "shm-size",
        [bus_error("/dev/shm/torch_1 (deleted)", filesystem_free=0)],
        [
            replace(bus_error("/data/a.npy"), last_words=["This might be caused by insufficient shared memory (shm)."]),
            bus_error("/dev/shm/a", file_offset=4096, file_size=0, filesystem_free=0),
        ],
    ),
    "disk-full": Examples(
        "is full",
        [bus_error("/data/a.npy", access="write", file_offset=0, file_size=99, filesystem_free=0)],
        [
            bus_error("/data/a.npy", access="write", filesystem_free=2**30),
            bus_error("/a", access="read", filesystem_free=0),
        ],
    ),
    "unreadable-mapping": Examples(
        "truncated",
        [bus_error("/nfs/a.npy"), signalled("SIGBUS")],
        [signalled("SIGBUS", fault=Fault(code=128, region="wild")), signalled("SIGBUS", fault=SENT)],
    ),
    "closed-mapping": Examples(
        "closed",
        [segfault(values=[MEMMAP])],
        [segfault(values=[MEMMAP], region="null"), segfault(values=[tensor("x")])],
    ),
    "mapped-objects": Examples(
        "pointer",
        [
            segfault(values=[replace(MEMMAP, dtype="object")]),
            segfault(native("OBJECT_getitem", f"{SITE}/numpy/_core/_multiarray_umath.so")),
        ],
        [segfault(values=[Value("names", "ndarray", dtype="object")])],
    ),
    "duplicate-openmp": Examples(
        "Two copies of the OpenMP",
        [abort(said=[OMP_15, "OMP: Hint This means that ..."])],
        [segfault(said=OMP_15), abort(libraries=[GOMP, IOMP])],
    ),
    "mixed-openmp": Examples(
        "GNU and Intel OpenMP",
        [
            incident(
                "stall", native("__kmp_join_barrier", IOMP), native("mkl_blas_dgemm", "/l/libmkl_gnu_thread.so.2")
            ),
            segfault(native("fork_call", IOMP), native("body"), native("GOMP_parallel", GOMP)),
        ],
        [
            segfault(BARRIER, libraries=[GOMP, IOMP]),
            segfault(BARRIER, native("GOMP_parallel", f"{SITE}/scikit_learn.libs/libgomp-e985bcbb.so.1")),
            incident("stall", native("__kmp_join_barrier", IOMP), native("dgemm", "/l/libmkl_intel_thread.so.2")),
            incident("stall", native("join", "/l/libomp.so"), native("dgemm", "/l/libmkl_intel_thread.so.2")),
        ],
    ),
    "mkl-threading-layer": Examples("MKL_THREADING_LAYER=GNU", [exited(said=MKL_LAYER)], [segfault(said=MKL_LAYER)]),
    "foreign-libstdcxx": Examples(
        r"/opt/env/lib/libstdc\+\+\.so\.6|libplugin.so has a C\+\+ runtime built in",
        [
            segfault(native("std::ctype<wchar_t>::do_is()")),
            abort(native("free", LIBC), native("std::string::reserve", CONDA_CXX), said="free(): invalid pointer"),
        ],
        [
            segfault(native("std::string::reserve", "/usr/lib/x86_64-linux-gnu/libstdc++.so.6")),
            segfault(native("std::vector<int>::size()")),
            abort(native("__cxa_throw", CONDA_CXX), said=THROWN),
            segfault(native("malloc", LIBC), native("operator new(unsigned long)", CONDA_CXX)),
            segfault(native("step"), native("execute_native_thread_routine", CONDA_CXX)),
        ],
    ),
    "damaged-library": Examples(
        "own symbols.*memtest",
        [exited(said=OWN_LOOKUP)],
        [exited(said=OWN_LOOKUP.replace("libstdc++.so.6", "libops.so"))],
    ),
    "undefined-symbol": Examples(
        "pack_v2.*another version",
        [
            exited(said=LOOKUP, exit_status=127),
            exited(said="a: relocation error: /l/libb.so: symbol pack_v2 version B_2 not defined in file libc.so"),
        ],
        [segfault(said=LOOKUP), exited(said=OWN_LOOKUP), exited(said="ImportError: /a.so: undefined symbol: f")],
    ),
    "missing-symbol-version": Examples(
        "lacks GLIBCXX_3.4.30", [exited(said=TOO_OLD)], [exited(said=[TOO_OLD, *CHATTER])]
    ),
    "missing-library": Examples(
        "LD_LIBRARY_PATH",
        [
            abort(said="Could not load library libcudnn_cnn_infer.so.8. Error: libcuda.so: cannot open shared object"),
            abort(said="Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9}"),
            abort(said="Invalid handle. Cannot load symbol cudnnCreate"),
            exited(said="Intel MKL FATAL ERROR: Cannot load libmkl_avx2.so or libmkl_def.so."),
            exited(said="Intel oneMKL FATAL ERROR: Cannot load /opt/env/lib/libmkl_core.so.2."),
            exited(said="tool: error while loading shared libraries: libz.so.1: cannot open shared object file"),
        ],
        [abort(said="Could not load dynamic library 'libcudart.so.11.0'; dlerror: cannot open shared object file")],
    ),
    "fork-openmp-hang": Examples(
        "forked after OpenMP.*spawn",
        [with_child("deadlock", BARRIER, forked=True)],
        [with_child("stall", BARRIER, forked=False), incident("stall", BARRIER)],
    ),
    "fork-inherited-lock": Examples(
        "spawn",
        [
            with_child("stall", native("pthread_mutex_lock", LIBC), forked=True, parent_threads=4),
            incident("stall", python("acquire", "/lib/logging/__init__.py"), *FORKED, activity=""),
        ],
        [
            with_child("stall", native("pthread_mutex_lock", LIBC), forked=True, parent_threads=0),
            with_child("stall", native("read", LIBC), forked=True, parent_threads=4),
        ],
    ),
    "fork-after-threads": Examples(
        "fork.*spawn",
        [segfault(native("", IOMP), child=Child(forked=True)), segfault(native("", IOMP), activity="")],
        [
            segfault(native("", IOMP)),
            segfault(native("decode"), native("GOMP_parallel", GOMP), child=Child(forked=True, parent_threads=4)),
        ],
    ),
    "fork-after-cuda": Examples(
        "CUDA.*spawn",
        [
            abort(said="what():  CUDA error: initialization error", child=Child(forked=True)),
            segfault(native("", "/usr/lib/libcuda.so.1"), child=Child(forked=True)),
        ],
        [abort(said="what():  CUDA error: initialization error"), segfault(native("", "/usr/lib/libcuda.so.1"))],
    ),
    "gil-deadlock": Examples(
        "holds the GIL",
        [waiting("deadlock", "join", "gil")],
        [waiting("stall", "gil"), waiting("deadlock", "join", "join")],
    ),
    "mutex-deadlock": Examples(
        "mutex",
        [waiting("deadlock", "mutex", "mutex")],
        [waiting("deadlock", "mutex", "gil")],
    ),
    "condition-variable-destroyed": Examples(
        "condition variable",
        [incident(kind, native("pthread_cond_destroy@@GLIBC_2.3.2", LIBC)) for kind in ("stall", "exit_hang")],
        [incident("stall", native("pthread_cond_wait", LIBC)), segfault(native("pthread_cond_destroy", LIBC))],
    ),
    "missing-rank": Examples(
        "rank",
        [
            incident("stall", python("init_process_group", f"{SITE}/torch/distributed/distributed_c10d.py")),
            incident("forced_stop", native("c10d::Work::wait(std::chrono::milliseconds)", TORCH)),
        ],
        [incident("stall", native("c10::Storage::resize", TORCH)), segfault(native("c10d::FileStore::wait", TORCH))],
    ),
    "abandoned-mutex": Examples(
        "holder is gone",
        [waiting("stall", "orphaned_mutex")],
        [waiting("stall", "mutex")],
    ),
    "full-pipe": Examples(
        "communicate",
        [waiting("stall", "child", "full_pipe")],
        [waiting("stall", "child", "other")],
    ),
    "openmp-barrier": Examples(
        "may only be slow",
        [incident("stall", BARRIER)],
        [incident("stall", native("body"), native("GOMP_parallel", GOMP))],
    ),
    "lapack-non-finite": Examples(
        "isfinite",
        [
            incident("forced_stop", native("scipy_dgesdd_64_")),
            exited(said=" ** On entry to DLASCL parameter number  4 had an illegal value", exit_status=0),
        ],
        [incident("forced_stop", native("dgemm_kernel")), segfault(native("dgesdd_"))],
    ),
    "slow-exit": Examples(
        "cut short",
        [incident("slow_exit", native("fsync", LIBC))],
        [incident("exit_hang", native("pthread_mutex_lock", LIBC))],
    ),
    "exit-handler-hang": Examples(
        "at exit",
        [
            incident("exit_hang", native("pthread_mutex_lock", LIBC), native("exit", LIBC)),
            incident("exit_hang", python("_shutdown", "/usr/lib/python3.11/threading.py")),
        ],
        [incident("exit_hang", native("fsync", LIBC)), incident("stall", native("pthread_mutex_lock", LIBC))],
    ),
    "stack-overflow": Examples(
        "Stack overflow.*recursion",
        [
            segfault(native("save"), region="stack_guard"),
            segfault(native("save", omitted=50_000), fault=None),
            segfault(*[python("walk", "tree.py")] * 100, fault=None),
            segfault(native("free", LIBC), *[native("Link::~Link()"), native("Ref::drop()")] * 3, fault=None),
            abort(said="fatal runtime error: stack overflow"),
        ],
        [
            segfault(native("save", omitted=50_000), region="null"),
            segfault(*[native("save")] * 10, fault=None),
            segfault(*[native("_PyEval_EvalFrameDefault", ""), native("_PyFunction_Vectorcall", "")] * 15, fault=None),
        ],
    ),
    "integer-division": Examples(
        "zero.*overflow",
        [signalled("SIGFPE", fault=Fault(code=1)), signalled("SIGFPE")],
        [signalled("SIGFPE", fault=Fault(code=3)), signalled("SIGFPE", fault=SENT)],
    ),
    "floating-point-trap": Examples(
        "feenableexcept", [signalled("SIGFPE", fault=Fault(code=3))], [signalled("SIGFPE", fault=Fault(code=1))]
    ),
    "trap-instruction": Examples("trap instruction", [illegal("0f0b905d")], [illegal("62f17c48")]),
    "unsupported-instruction": Examples(
        "CPU lacks",
        [illegal("62f17c48"), signalled("SIGILL")],
        [illegal("0f0b905d"), signalled("SIGILL", fault=SENT)],
    ),
    "no-display": Examples(
        "no display",
        [abort(said=["qt.qpa.xcb: could not connect to display", NO_PLUGIN]), abort(STARTS_QT)],
        [
            segfault(STARTS_QT, said="qt.qpa.xcb: could not connect to display"),
            abort(STARTS_QT, said="FATAL: no fonts"),
        ],
    ),
    "qt-plugin": Examples(
        "headless", [abort(said=NO_PLUGIN)], [abort(said=["qt.qpa.xcb: could not connect to display", NO_PLUGIN])]
    ),
    "uncaught-cxx-exception": Examples(
        r"C\+\+ exception \(std::out_of_range\).*\"no such column\"",
        [
            abort(said=THROWN),
            abort(said="libc++abi: terminating due to uncaught exception of type std::out_of_range: no such column"),
            abort(native("std::terminate()", CONDA_CXX), said=[*THROWN, *CHATTER]),
        ],
        [segfault(said=THROWN), abort(native("check"), said=[*THROWN, *CHATTER])],
    ),
    "cxx-terminate": Examples(
        r"C\+\+ (thread|object)",
        [abort(said="terminate called without an active exception"), abort(said="pure virtual method called")],
        [abort(said=THROWN)],
    ),
    "rust-abort": Examples(
        "Rust code panicked",
        [abort(said=[PANIC, "oops"]), abort(said=[PANIC, *CHATTER, "thread caused non-unwinding panic. aborting."])],
        [abort(said=[PANIC, *CHATTER]), segfault(said=PANIC), abort(said="fatal runtime error: stack overflow")],
    ),
    "failed-assertion": Examples(
        '"[^"]*n > 0[^"]*"',
        [abort(said="python: grid.c:12: fill: Assertion `n > 0' failed."), abort(said="F a.cc:9] Check failed: n > 0")],
        [abort(said=["Assertion `n > 0' failed.", *CHATTER]), abort(said="FATAL: the table is full")],
    ),
    "own-words": Examples(
        r'"[^"]*(n > 0|--small-pages)[^"]*"',
        [
            exited(said=["pages.cc(41) [n > 0]", "Program terminated with an unrecoverable error."]),
            exited(said=["the table is full, so use --small-pages", "Aborting."]),
            abort(said=["FATAL: the table is full:", "use --small-pages", "Error: could not remove a temporary file"]),
            abort(said=["FATAL: the table is full.", " - Try --small-pages."]),
            segfault(said="ERROR: the table is full, so use --small-pages"),
        ],
        [
            abort(said=["Assertion `n > 0' failed.", *CHATTER]),
            abort(said="WARNING: error in the cache; ignoring it"),
            segfault(said=["ERROR: no GPU was found", "running on the CPU"]),
            abort(said="Epoch 3: the loss is falling"),
            abort(said="FATAL: the table is full", fault=SENT),
            abort(said=["FATAL: oops", "free(): invalid pointer"]),
        ],
    ),
    "python-fatal-error": Examples(
        "GIL|references",
        [
            abort(said="Fatal Python error: PyThreadState_Get: the function must be called with the GIL held"),
            abort(said="Fatal Python error: none_dealloc: deallocating None"),
        ],
        [abort(said="Fatal Python error: Aborted"), abort(said="Fatal Python error: Fatal Python error: Aborted")],
    ),
    "compiler-crash": Examples(
        "compiler itself",
        [segfault(said="internal compiler error: Segmentation fault", activity="")],
        [exited(said="internal compiler error: Killed (program cc1plus)", activity="")],
    ),
    "failed-allocation": Examples(
        "allocation .*failed.*limit",
        [
            abort(said="memory allocation of 24000000000 bytes failed", memory=Memory(address_space_limit=2**31)),
            abort(said="terminate called after throwing an instance of 'std::bad_alloc'"),
        ],
        [
            segfault(said="memory allocation of 24000000000 bytes failed"),
            abort(said="memory allocation of 24 bytes failed"),
            abort(said=THROWN),
        ],
    ),
    "small-allocation": Examples(
        "only 48 bytes",
        [abort(said="memory allocation of 48 bytes failed")],
        [
            abort(said="memory allocation of 48 bytes failed", memory=Memory(address_space_limit=2**31)),
            abort(said="memory allocation of 4800000000 bytes failed"),
        ],
    ),
    "misaligned-data": Examples(
        "misaligned.*copy",
        [
            signalled("SIGBUS", GRID, fault=Fault(code=1, address=0x7001, region="file", path="/data/weights")),
            signalled("SIGBUS", GRID, activity="", said="Signal code: Invalid address alignment (1)"),
            segfault(GRID, region="wild", values=[array("a", "misaligned")]),
            *(refused(code) for code in ("0f2807", "66410f6f04", "c5fd6f07", "c4c17c2800", "62f17d486f07")),
        ],
        [
            signalled("SIGBUS", GRID, fault=Fault(code=2)),
            *(refused(code) for code in ("488b07", "0f1007", "f30f6f07", "c5fe6f07", "62f17e486f07", "f20f5807")),
            segfault(fault=Fault(code=1, region="null", instruction="0f2807")),
        ],
    ),
    "failed-thread-creation": Examples(
        "could not start a thread",
        [
            exited(said="libgomp: Thread creation failed: Resource temporarily unavailable"),
            exited(said="libgomp: Thread creation failed: Operation not permitted"),
        ],
        [exited(said=["OpenBLAS blas_thread_init: pthread_create failed for thread 3 of 8", *CHATTER])],
    ),
    "out-of-memory-kill": Examples(
        "ran out of memory",
        [signalled("SIGKILL", memory=Memory(oom_kills=1))],
        [signalled("SIGKILL", memory=Memory(oom_kills=0)), signalled("SIGKILL"), segfault(memory=Memory(oom_kills=1))],
    ),
    "killed": Examples(
        "did not rise.*200 MiB|may have been killed",
        [signalled("SIGKILL", memory=Memory(oom_kills=0, used=200 * 2**20)), signalled("SIGKILL")],
        [signalled("SIGKILL", memory=Memory(oom_kills=1))],
    ),
    "memory-limit": Examples(
        "limit of 1.0 GiB",
        [incident("out_of_memory", memory=Memory(limit=2**30))],
        [segfault(memory=Memory(limit=2**30, used=2**30))],
    ),
    "resource-limit": Examples("CPU time", [signalled("SIGXCPU")], [signalled("SIGTERM")]),
    "sent-signal": Examples(
        "sent SIG",
        [
            segfault(SPARSE, fault=SENT),
            segfault(fault=Fault(code=-6, sender="self")),
            abort(fault=Fault(code=0, sender="self")),
            signalled("SIGTERM"),
        ],
        [abort(), segfault(), signalled("SIGSEGV")],
    ),
    "handled-fault": Examples(
        r"crash in push_layer \(libnet\.so\)",
        [exited(said=OWN_TRACE, exit_status=255)],
        [exited(said=[*OWN_TRACE, *CHATTER]), exited(said="Segmentation fault"), exited(said=OWN_TRACE, exit_status=0)],
    ),
    "library-exit": Examples(
        "exit",
        [exited(native("exit", LIBC), native("solve"), exit_status=0), exited(cell("os._exit(3)"))],
        [exited(said=LOOKUP), exited(activity="")],
    ),
    "null-pointer": Examples(
        "null pointer", [segfault(region="null")], [segfault(region="wild"), segfault(fault=None)]
    ),
    "wild-pointer": Examples("invalid address", [segfault(region="wild")], [segfault(region="null"), segfault(SPARSE)]),
    "write-to-constant": Examples(
        "read-only memory", [mapped("r--p", "write", "/srv/libops.so")], [mapped("r-xp", "read", "/srv/libops.so")]
    ),
    "device-mismatch": Examples(
        r'`x` is on cpu, but `net` is on cuda:0.*x\.to\("cuda:0"\)',
        [segfault(cell("net(x)"), values=[tensor("x"), module("net", "cuda:0")])],
        [
            segfault(cell("net(x.cuda())"), values=[tensor("x"), module("net", "cuda:0")]),
            segfault(cell("x * k"), values=[tensor("x", device="cuda:0"), tensor("k", shape=())]),
            segfault(cell("x[rows]"), values=[tensor("x", device="cuda:0"), tensor("rows", "int64")]),
            segfault(cell("x + y"), values=[tensor("x", device="cuda:0"), tensor("y", device="cuda")]),
        ],
    ),
    "dtype-mismatch": Examples(
        "`x` is float64, but `net` is float32",
        [segfault(cell("net(x)"), values=[module("net"), tensor("x", "float64")])],
        [
            segfault(cell("loss(x, y)"), values=[tensor("x"), tensor("y", "int64")]),
            segfault(cell("net(x.float())"), values=[module("net"), tensor("x", "float64")]),
        ],
    ),
    "sticky-cuda-error": Examples(
        "cannot use the GPU again.*%safe refresh",
        [
            raised(
                "RuntimeError: CUDA error: device-side assert triggered\nCUDA kernel errors might be reported later"
            ),
            raised("RuntimeError: HIP error: an illegal memory access was encountered"),
            raised("hipErrorLaunchTimeOut"),
            raised("CUDA driver error: misaligned address"),
            raised("CUDARuntimeError: cudaErrorIllegalAddress: an illegal memory access was encountered"),
            raised("CUDADriverError: CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure"),
            raised("CudaAPIError: [700] Call to cuMemcpyDtoH results in UNKNOWN_CUDA_ERROR"),
            raised("Triton Error [CUDA]: an illegal instruction was encountered"),
            raised("CUDA error: the launch timed out and was terminated"),
            raised("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"),
            raised("CUDA error: hardware stack error"),
            raised("CUDA error: operation not supported on global/shared address space"),
            raised("CUDA error: invalid program counter"),
            raised("CUDA error: tensor memory not completely freed"),
            raised("CUDA error: the MPS client has been terminated by the server"),
            raised("CUDA error: an async error has occured in external entity outside of CUDA"),
        ],
        [
            raised("CUDA out of memory. Tried to allocate 2.00 GiB"),
            raised("CUDA error: invalid argument\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."),
            raised("CudaAPIError: [701] Call to cuLaunchKernel results in CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
            raised("ValueError: misaligned address"),
            segfault(said="CUDA error: misaligned address"),
        ],
    ),
    "repeated-failure": Examples(
        r"2 times before\.|once before, in another notebook \(a\.ipynb\)",
        [
            (segfault(SPARSE, cell()), [segfault(SPARSE, cell()), abort(), segfault(SPARSE, cell())]),
            (segfault(SPARSE, program="/b.ipynb"), [segfault(SPARSE, program="/a.ipynb")]),
        ],
        [(segfault(SPARSE), [segfault(native("step"))]), (segfault(), [segfault()])],
    ),
    "faulty-ram": Examples(
        "memtest",
        [
            (corrupt("a.ipynb", "/l/liba.so"), [corrupt("b.ipynb", "/l/libb.so"), corrupt("c.ipynb", "/l/libc2.so")]),
            (corrupt("gzip", "", activity=""), [Incident("exit", program="ld", last_words=[OWN_LOOKUP])]),
        ],
        [
            (corrupt("a.ipynb", "/l/liba.so"), [corrupt("b.ipynb", "/l/liba.so"), corrupt("c.ipynb", "/l/liba.so")]),
            (corrupt("a.ipynb", "/l/liba.so"), [corrupt("a.ipynb", "/l/libb.so"), corrupt("a.ipynb", "/l/libc2.so")]),
            (corrupt("a.ipynb", "/l/liba.so"), [corrupt("b.ipynb", "/l/libb.so")]),
            (corrupt("gzip", "", activity=""), [Incident("exit", program="ld", last_words=[LOOKUP])]),
        ],
    ),
}


def with_history(example):
    return example if isinstance(example, tuple) else (example, [])
