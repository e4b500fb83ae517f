"""The table of lines that tell of a failure: what failing code says, and how its death is reported."""

from dataclasses import dataclass
from enum import IntEnum

from safe_torch.base import patterns
from safe_torch.base.incident import Kind
from safe_torch.evidence.logs.faulthandler import SIGNALS


class Stage(IntEnum):
    """The order in which the parts of one failure reach a log."""

    WARNING = 0  # matters only if a death follows
    MESSAGE = 1  # the failing code says why
    SIGNAL = 2  # a handler or a debugger names the signal
    STACK = 3
    OBITUARY = 4  # a shell, a parent or a scheduler reports the death


@dataclass(frozen=True)
class LineForm:
    """A pattern's groups say how it ended: `name`, `description`, `number`, `status` or `windows`; and `program`."""

    hints: tuple[str, ...]  # every matching line holds one of these, and they are far quicker to look for
    pattern: str
    stage: Stage
    kind: Kind = "crash"
    signal: str = ""
    ending: str = ""  # for a form that names no signal
    quoted: bool = False  # the line says more than how it ended, so it is among the last words
    handled: bool = False  # printed by the program's own signal handler, whose frames top the backtrace


# Lines in which failing code speaks for itself. Each is a failure even if the log does not show the death.


def _abort(pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.MESSAGE, "crash", "SIGABRT", quoted=True)


def _error(pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.MESSAGE, "exit", quoted=True)


def _exception(pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.MESSAGE, "exception", quoted=True)


def _warning(pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.WARNING, quoted=True)


HEAP = _abort(patterns.HEAP, "(): ", "corrupt", "malloc", "fastbin", "to free invalid", "not allocated", "freed object")
_MESSAGES = (
    HEAP,
    _abort(patterns.BUFFER_OVERRUN, " detected ***"),
    _abort(patterns.DUPLICATE_OPENMP, "OMP: Error"),
    _abort(patterns.CXX_EXCEPTION, "terminate called", "uncaught exception"),
    _abort(patterns.CXX_TERMINATE, "terminate called", "pure virtual"),
    _abort(f"{patterns.RUST_ABORT}|{patterns.RUST_OVERFLOW}", "panic", "fatal runtime", "overflowed"),
    _abort(patterns.PYTHON_FATAL, "Fatal Python"),
    _abort(r"no Qt platform plugin could be initialized|could not find or load the Qt platform plugin", "Qt platform"),
    _abort(patterns.ROCM_FAULT, "fault by GPU", "HSA_STATUS"),
    _abort(patterns.CUDNN_SYMBOL, "Cannot load symbol"),
    _abort(r"memory allocation of \d{1,20} bytes failed", "bytes failed"),
    _abort(r"Tcl_AsyncDelete: |fork\(\) was called\..{0,120}Crashing instead", "Tcl_Async", "Crashing instead"),
    # A CUDA kernel's assertion does not end the process: the next CUDA call raises an error.
    _exception(patterns.CUDA_ASSERTION, "Assertion"),
    _abort(
        r"Assertion [`'].{1,300}' failed\.?$|Assertion failed: (?:\(|.{1,300}, file ).{1,300}|: failed assertion [`']",
        "ssertion",
    ),
    _abort(r"\b[A-Z]{2,20}_ASSERT(?:: \S{1,400}:\d|\(.{1,600}\) failed)", "_ASSERT"),
    _error(patterns.SANITIZER, "Sanitizer"),
    _error(patterns.MKL_LAYER, "MKL_THREADING"),
    _error(patterns.UNDEFINED_SYMBOL, "undefined symbol"),
    _error(patterns.RELOCATION, "not defined in file"),
    _error(patterns.MISSING_VERSION, "' not found"),
    _error(patterns.MISSING_LIBRARY, "shared object", "not load", "load any of", "MKL FATAL", "not locate"),
    _error(patterns.DLL_LOAD, "DLL load", "WinError"),
    _error(patterns.DYLD_SYMBOL, "ymbol not found", "missing symbol"),
    _error(patterns.WRONG_ARCHITECTURE, "architecture", "ELF class"),
    _error(rf"Error: .{{0,40}}(?:{patterns.NUMPY_ABI})", "binary incompat", "compiled against"),
    _error(patterns.ROSETTA_ERROR, "rosetta error"),
    _error(patterns.STATIC_TLS, "static TLS"),
    _error(
        patterns.FAILED_THREAD,
        "ThreadPoolBuild",
        "hread constructor",
        "hread creation",
        "OMP: Error",
        "pthread_create",
        "spawn thread",
        "new thread",
    ),
    _error(patterns.FAILED_ALLOCATION, "memory", "Memory", "thread-local"),
    _error(f"{patterns.PAGING_FILE}|{patterns.JVM_MEMORY}", "1455", "paging file", "the Java", "java.lang.Out"),
    _error(f"{patterns.CUDA_AFTER_FORK}|{patterns.OPENMP_AFTER_FORK}", "forked subprocess", "before forking", "fork()"),
    LineForm(
        ("atchdog", "Timed out"), patterns.COLLECTIVE_TIMEOUT, Stage.MESSAGE, "exit", "", "a timeout", quoted=True
    ),
    _exception(
        f"{patterns.RENDEZVOUS_TIMEOUT}|{patterns.PEER_LOST}", "Timed out", "by peer", "emoteError", "remote pro"
    ),
    _exception("|".join(patterns.STICKY_CUDA_ERRORS.values()), *patterns.STICKY_CUDA_HINTS),
    _exception(
        rf"^(?=.{{0,200}}(?:Error|error)).{{0,300}}?(?:{patterns.GPU_MEMORY})", "of memory", "ALLOC_FAILED", "OOM when"
    ),
    _exception(patterns.GPU_UNSUPPORTED, "no kernel image", "PTX was"),
    _exception(
        r"Error: (?:CUDA|cuDNN|NCCL) error\b|\bnccl[A-Z]\w{1,30}Error: ",
        "CUDA error",
        "cuDNN error",
        "NCCL error",
        "nccl",
    ),
    _exception(patterns.PANIC_EXCEPTION, "PanicException"),
    LineForm(
        ("emory", "kill event", "OOMKilled", "TERM_MEM", "job killed", "available RAM", "by YARN"),
        patterns.OOM_KILL,
        Stage.MESSAGE,
        signal="SIGKILL",
        quoted=True,
    ),
    LineForm(("memory budget",), patterns.OVER_MEMORY_BUDGET, Stage.MESSAGE, ending="a memory limit", quoted=True),
    LineForm(("shared memory",), patterns.SHARED_MEMORY, Stage.MESSAGE, signal="SIGBUS", quoted=True),
)
# Tried last: any library's way of saying that it cannot go on, and what is often said long before a death.
_GENERAL = (
    LineForm(
        ("FATAL", "Fatal", "LLVM ERROR", " F ", "F0", "F1", "erminated", "ERROR STOP", "runtime error"),
        r"^[^\sa-z]{0,3}(?:[\w.-]{1,30}:? ){0,3}(?:FATAL|Fatal error|Fatal Error|LLVM ERROR|ERROR STOP)\b"
        r"(?![\d .%]{1,200}$).{8}"  # but not a row of figures, in a table of classes
        r"|^F(?:\d{4} [\d:.]{8,26} +\d{1,16})? \S{1,200}:\d{1,6}\] |Program (?:is T|t)erminated(?:\.| with an)"
        r"|^Fortran runtime error: ",
        Stage.MESSAGE,
        ending="a fatal error",
        quoted=True,
    ),
    LineForm(("panicked at",), patterns.RUST_PANIC, Stage.WARNING, quoted=True),
    LineForm(
        ("RUST_BACKTRACE",), r"^note: run with `RUST_BACKTRACE=1`", Stage.MESSAGE, "exception", ending="a Rust panic"
    ),
    _warning(patterns.NO_DISPLAY, "connect to", "open display"),
    _warning(r"Check failed: |what\(\): ", "Check failed", "what():"),
    _warning(patterns.OTHER_PLATFORM, "host platform"),
    _warning(patterns.CPU_FEATURE, "compiled to use"),
    _warning(patterns.NOT_WRITABLE, "is not writ"),
    _warning(patterns.BAD_LAPACK_ARGUMENT, "n entry to"),
    _warning(patterns.LARGE_ALLOCATION, "large alloc", "Allocation of"),
    _warning(patterns.NUMPY_ABI, "NumPy 1.x"),
    _warning(f"{patterns.OBJC_AFTER_FORK}|{patterns.CODE_SIGNATURE}", "fork", "CODESIGNING"),
)


# Lines that say that a program died or hung, whatever the reason: a handler's, a shell's, a parent's.

DESCRIPTIONS = {
    **SIGNALS,
    "Killed": "SIGKILL",
    "Abort trap": "SIGABRT",
    "Trace/breakpoint trap": "SIGTRAP",
    "Trace/BPT trap": "SIGTRAP",
    "Bad system call": "SIGSYS",
    "CPU time limit exceeded": "SIGXCPU",
    "File size limit exceeded": "SIGXFSZ",
}
_ZSH = {
    "segmentation fault": "SIGSEGV",
    "abort": "SIGABRT",
    "IOT instruction": "SIGABRT",
    "bus error": "SIGBUS",
    "illegal hardware instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "killed": "SIGKILL",
    "trace trap": "SIGTRAP",
}
_MACH = {
    "EXC_BAD_ACCESS": "SIGSEGV",
    "EXC_BAD_INSTRUCTION": "SIGILL",
    "EXC_ARITHMETIC": "SIGFPE",
    "EXC_BREAKPOINT": "SIGTRAP",
}
_TRAPS = {"invalid opcode": "SIGILL", "divide error": "SIGFPE", "general protection": "SIGSEGV"}  # in `dmesg`
SIGNAL_OF = {**DESCRIPTIONS, **_ZSH, **_MACH, **_TRAPS}
_NUMBERS = {  # of the fatal signals: on Linux, then on macOS where it differs
    "SIGSEGV": "11",
    "SIGABRT": "6",
    "SIGBUS": "7|10",
    "SIGILL": "4",
    "SIGFPE": "8",
    "SIGKILL": "9",
    "SIGTRAP": "5",
    "SIGSYS": "31|12",
    "SIGXCPU": "24",
    "SIGXFSZ": "25",
}
FATAL = tuple(_NUMBERS)
DESCRIBED = f"(?P<description>{'|'.join(DESCRIPTIONS)})"
# A description may be followed by its signal's number. Any other number is a count, as in a summary's "Aborted: 0".
_ITS_NUMBER = "|".join(f"(?<={words}): ?(?:{_NUMBERS[name]})" for words, name in DESCRIPTIONS.items())
NAMED = rf"\b(?P<name>{'|'.join(FATAL)})\b"
_JOB = r"\bline \d{1,6}: +\d{1,9} |^\d{1,9} +|sh: +\d{1,9} +"
_WINDOWS = r"(?P<windows>0[xX][cC48eE]0[0-9a-fA-F]{6}|-?\d{10})\b"


def _signalled(pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.SIGNAL)


def _obituary(pattern: str, *hints: str, ending: str = "") -> LineForm:
    return LineForm(hints, pattern, Stage.OBITUARY, ending=ending)


def _ended_by(ending: str, pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.OBITUARY, "exit", ending=ending, quoted=True)


def _dump(pattern: str, *hints: str) -> LineForm:
    return LineForm(hints, pattern, Stage.SIGNAL, "stall", ending="a stack dump, perhaps of a hang")


COMPILER = LineForm(
    ("compiler error",), rf"internal compiler error: (?:{DESCRIBED})?.{{0,200}}", Stage.SIGNAL, quoted=True
)
HANDLER = LineForm(
    ("Caught signal", "Signal: ", "*** Break", *FATAL), patterns.HANDLED_SIGNAL, Stage.SIGNAL, quoted=True, handled=True
)
DEBUGGER = _signalled(
    r"(?:(?:Program|Thread [\d.]{1,9}(?: \".{0,40}\")?) received|Program terminated with|stop reason =)"
    r" signal (?P<name>SIG\w{2,6})\b",
    "signal SIG",
)
SYSTEM_LOG = LineForm(
    ("segfault at",),
    r"(?<!\S)(?P<program>\S{1,40})\[\d{1,9}\]: {1,2}segfault at [0-9a-f]{1,16} i[pn] .*",
    Stage.OBITUARY,
    signal="SIGSEGV",
)
_ENDINGS = (
    COMPILER,
    # Threads that fail together write over each other.
    _signalled(rf"Fatal Python error: .{{0,200}}?{DESCRIBED}", "Fatal Python"),
    # Debuggers, and the reports of macOS, Windows and the JVM.
    DEBUGGER,
    _signalled(rf"stop reason = (?P<description>{'|'.join(_MACH)})", "EXC_"),
    _signalled(rf"^(?:Exception Type: +)?EXC_\w{{1,30}} \({NAMED}", "EXC_"),
    _signalled(rf"^# +{NAMED} \(0x\w{{1,2}}\) at pc=", " at pc="),
    _signalled(rf"^# +EXCEPTION_\w{{1,40}} \({_WINDOWS}\) at pc=", " at pc="),
    LineForm((", pid=",), r"^# +(?:Internal|Out of Memory) Error \(.{1,200}, pid=", Stage.SIGNAL, signal="SIGABRT"),
    _signalled(rf"Windows fatal exception: (?:code {_WINDOWS}|(?P<meaning>[a-z ]{{5,30}}))", "Windows fatal"),
    _signalled(
        rf"(?:Exception [Cc]ode:\s{{1,40}}|(?:nhandled exception|Exception thrown) at .{{1,400}}: ){_WINDOWS}",
        "xception ",
    ),
    _signalled(r"(?: - code |ExceptionCode: )(?P<windows>[c48]0[0-9a-f]{6}) \(", " - code ", "ExceptionCode"),
    _signalled(r"OSError: exception: (?P<meaning>access violation|stack overflow)", "OSError: exception"),
    HANDLER,
    LineForm(tuple(SIGNALS), rf"(?:^|\s){DESCRIBED}(?:{_ITS_NUMBER})$", Stage.SIGNAL, quoted=True, handled=True),
    _signalled(rf"Signal: {NAMED}|`(?P<description>Segmentation fault)` is detected by the", "Signal: ", "is detected"),
    _signalled(r"^Signal: (?P<number>\d{1,2}) \([A-Z]{3,4}\)$", "Signal: "),  # coredumpctl's
    LineForm(("qemu: ",), r"qemu: uncaught target signal (?P<number>\d{1,2})", Stage.OBITUARY, quoted=True),
    # Shells.
    _obituary(rf"{DESCRIBED} {{1,40}}\(core dumped\)", "(core dumped)"),
    _obituary(rf"(?:^|{_JOB}){DESCRIBED}(?:{_ITS_NUMBER})?(?:$|  | python)", *DESCRIPTIONS),
    _obituary(
        rf"(?:^zsh: |^\+? {{0,4}}\d{{1,9}} )(?P<description>{'|'.join(_ZSH)})(?: \(core dumped\))?(?:$|  | \S*python)",
        *_ZSH,
    ),
    SYSTEM_LOG,
    _obituary(rf"traps: (?P<program>\S{{1,40}})\[\d{{1,9}}\] (?:trap )?(?P<description>{'|'.join(_TRAPS)})", "traps: "),
    # Parents, launchers and schedulers.
    _obituary(
        rf"(?:killed by|terminated (?:by|with)|died with|exited (?:on|with)|interrupted by|[Cc]aught) .{{0,20}}{NAMED}",
        *FATAL,
    ),
    _obituary(
        rf"(?:killed by signal:|exited on signal \d{{1,2}}|\btasks? [\d,-]{{1,40}}:) \(?{DESCRIBED}", *DESCRIPTIONS
    ),
    _obituary(
        rf"(?:[Ss]ignal:? \d{{1,2}}(?: \(|, )"
        rf"|exit codes of the workers are \{{|code=(?:dumped|killed), signal=|was sent ){NAMED}",
        *FATAL,
    ),
    _obituary(r"\bcode=(?:dumped|killed), status=(?P<number>\d{1,2})/", ", status="),  # systemd's
    _obituary(
        r"(?:KILLED BY SIGNAL:|terminated by signal|killed by signal) (?P<number>\d{1,2})\b", "Y SIGNAL", "y signal"
    ),
    _obituary(
        rf"(?:[Ee]xit(?:ed)?(?: with)?|return) ?(?:[Cc]ode|status) {{0,3}}[:=]? ?\(?"
        rf"(?:(?P<status>-(?:[46789]|11)|13[245679])\b|{_WINDOWS})",
        "xitcode",
        "xitCode",
        "xit code",
        "xit Code",
        "xit status",
        "xited with",
        "return code",
        "returncode",
    ),
    _obituary(rf"-\d{{10}} \({_WINDOWS}", " (0x"),  # PyCharm's, in any language
    _ended_by("the job's time limit", patterns.TIME_LIMIT, "TIME LIMIT", "walltime", "TERM_RUN", "DeadlineExceeded"),
    _obituary(r"MPI_ABORT was invoked|application called MPI_Abort", "MPI_A", ending="a call of MPI_Abort"),
    _ended_by("a cancelled job", patterns.JOB_CANCELLED, "CANCELLED AT"),
    _ended_by("a hang-up (SIGHUP)", patterns.HANGUP, "death signal", "got signal"),
    _obituary(
        r"KernelRestarter: restart|\bkernel [\w-]{8,40} restarted|The kernel (?:for .{1,300} )?appears to have died"
        r"|The Kernel crashed while executing|Disposing session as kernel process died|DeadKernelError: "
        r"|Your session crashed|Kernel died, restarting|The kernel died|Restarting kernel\.\.\.$",
        "KernelRestarter",
        " restarted",
        "died",
        " crashed",
        "DeadKernel",
        ending="the death of a Jupyter kernel",
    ),
    _obituary(
        r"worker \(pids?[ (].{1,100}\) exited unexpectedly|BrokenProcessPool: |TerminatedWorkerError: "
        r"|[Ww]orker (?:'\w{1,9}' crashed|died unexpectedly|exited unexpectedly)|subprocesses has abruptly died",
        "unexpectedly",
        "BrokenProcessPool",
        "TerminatedWorker",
        " crashed",
        "abruptly",
        ending="the death of a worker process",
    ),
    _obituary(
        r"python\w?\.exe has stopped working|Python (?:quit unexpectedly|has stopped working)",
        "stopped working",
        "quit unex",
    ),
    # Someone who takes a running program's stack is looking at a hang.
    _dump(r"^Timeout \(\d{1,4}:\d\d:\d\d(?:\.\d{1,6})?\)!|^\+{3,200} Timeout \+{3}", "Timeout (", "+ Timeout +"),
    _dump(r"^Process \d{1,9}: (?P<program>\S{0,300}python\S{0,20})", "Process "),
)

FORMS = (*_MESSAGES, *_ENDINGS, *_GENERAL)  # in the order in which they are tried
