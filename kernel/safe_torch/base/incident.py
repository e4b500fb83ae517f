"""What is known about one failure: plain data between evidence, diagnosis and report.

These classes are also the report file's format. Add fields with defaults; never rename or remove one.
An empty string or None means "not known".
"""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal[
    "crash",
    "exit",
    "deadlock",
    "forced_stop",
    "out_of_memory",
    "stall",
    "exit_hang",
    "slow_exit",
    "exception",
    "timeout",
]
Certainty = Literal["certain", "likely", "possible"]
Trait = Literal["nan", "infinite", "constant", "unscaled", "no_storage", "no_iteration_limit", "misaligned"]
# Other than a plain name on the failing line: whose method it called, what else that call got, what the cell made, or
# a local of one of the user's functions.
Role = Literal["", "receiver", "argument", "earlier", "local"]
WaitKind = Literal[
    "",
    "mutex",
    "orphaned_mutex",
    "join",
    "gil",
    "child",
    "openmp",  # at a barrier, as the only thread of its process
    "barrier",
    "lock",
    "file_lock",
    "socket",
    "full_pipe",
    "sleep",
    "other",
]
REPEAT = "repeated-failure"  # the one finding that is context, not a cause


@dataclass
class Frame:
    function: str = ""  # demangled
    python: bool = False
    file: str = ""  # source file
    line: int | None = None
    library: str = ""  # path of the binary; empty for Python frames and JIT code
    package: str = ""  # the installed distribution that owns it, as "torch 2.13.0"
    address: int | None = None
    cell: int | None = None  # execution count, for code written in the notebook
    source: str = ""  # the line's text, for code written in the notebook or in the script that is running
    plumbing: bool = False  # part of the interpreter or the kernel: folded away in short reports
    omitted: int = 0  # how many repeating frames were cut out just outside this one
    in_script: bool = False  # written in the script that is running, where there is no notebook

    @property
    def is_placed(self) -> bool:
        """Whether it is a line of the notebook, or of the script."""
        return self.cell is not None or self.in_script


@dataclass
class Thread:
    id: int = 0
    name: str = ""
    frames: list[Frame] = field(default_factory=list)  # innermost first
    culprit: bool = False  # it crashed, called exit(), or is part of the hang
    runs_cell: bool = False
    holds_gil: bool = False
    waits_for: str = ""  # in words: "a mutex held by thread 12"
    process: int | None = None  # set for a thread of a child process
    wait_kind: WaitKind = ""
    wait_target: int | None = None  # the thread, or the child process, that alone can end the wait
    wait_is_timed: bool = False
    lock_file: str = ""  # the path of the lock that it waits for
    lock_holders: list[int] | None = None  # the processes that have a system lock on that file


@dataclass
class Fault:
    """What the operating system said about a fatal signal."""

    code: int | None = None  # si_code; zero or less when a process sent the signal
    sender: Literal["", "self", "other"] = ""
    address: int | None = None
    access: Literal["", "read", "write", "execute"] = ""
    region: Literal["", "null", "wild", "unmapped", "stack_guard", "file", "anonymous"] = ""
    path: str = ""  # of the mapped file; ends in " (deleted)" once it is unlinked
    permissions: str = ""  # of the mapping, as in /proc/PID/maps
    file_offset: int | None = None
    file_size: int | None = None
    filesystem_free: int | None = None
    instruction: str = ""  # hex of the bytes at the program counter


@dataclass
class Value:
    """A variable's metadata. Never its contents."""

    name: str
    type: str = ""  # "Tensor", "ndarray", "csr_array", or a module's class
    is_module: bool = False  # a torch.nn.Module; dtype and device are those of its parameters
    dtype: str = ""
    shape: list[int] | None = None
    device: str = ""
    size: int | None = None  # bytes
    storage_too_small: bool = False  # the storage cannot hold this shape: freed or resized
    read_only: bool = False
    traits: list[Trait] = field(default_factory=list)
    role: Role = ""


@dataclass
class Variable:
    """A loop variable or an argument. Unlike a Value it may tell contents, so it is never saved."""

    name: str
    text: str = ""  # "431", "'a.png'" or "list of 1,000", with secrets masked
    value: Value | None = None  # in place of the text, for an array, a table or a module


@dataclass
class Scope:
    """One frame of the user's code, and which item it was working on."""

    function: str
    variables: list[Variable] = field(default_factory=list)


@dataclass
class Memory:
    """Bytes. `oom_kills` is how far the system's counter rose during the cell."""

    used: int | None = None
    growth: int | None = None
    limit: int | None = None
    limit_source: Literal["", "setting", "cgroup", "machine"] = ""
    address_space_limit: int | None = None
    oom_kills: int | None = None
    largest: list[Value] = field(default_factory=list)
    largest_before_cell: bool = False  # the dying process could not be asked


@dataclass
class Child:
    """The failure happened in child processes, not in the one that holds the variables."""

    pid: int = 0
    forked: bool | None = None  # False for a spawned child
    role: str = ""  # "DataLoader worker", "pool worker", "joblib worker"
    count: int = 1
    parent_threads: int | None = None  # threads that user code or its libraries had started in the parent


@dataclass
class State:
    """What became of the variables."""

    outcome: Literal["restored", "carried", "lost", "untouched"] = "lost"
    as_of: int | None = None  # the last cell whose effects are present
    variables: int = 0
    lost_cells: list[int] = field(default_factory=list)  # finished, but not in the snapshot
    not_restored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # whole sentences


@dataclass
class Finding:
    rule: str
    certainty: Certainty
    cause: str
    advice: str
    evidence: list[str] = field(default_factory=list)


class _NeverSaved:
    """A slot is neither a field nor in `vars()`, so no way of writing an Incident out can see it."""

    __slots__ = ("_scopes",)

    @property
    def scopes(self) -> list[Scope]:
        """Outermost first."""
        return getattr(self, "_scopes", [])

    @scopes.setter
    def scopes(self, scopes: list[Scope]) -> None:
        self._scopes = scopes


@dataclass
class Incident(_NeverSaved):
    kind: Kind
    time: str = ""  # ISO 8601, UTC
    program: str = ""  # the notebook, or the executable that a log names
    activity: str = ""  # "cell", "call", "completion", "inspection", "widget callback", "idle", "start-up", "shutdown"
    cell: int | None = None
    signal: str = ""  # "SIGSEGV"
    exit_status: int | None = None
    windows_status: int | None = None  # `signal` is then the nearest POSIX equivalent
    ending: str = ""  # how a log says that it ended, where that names no signal: "a kernel restart"
    fault: Fault | None = None
    threads: list[Thread] = field(default_factory=list)
    last_words: list[str] = field(default_factory=list)  # the last lines of native output, or the exception's text
    nearby_lines: list[str] = field(default_factory=list, compare=False)  # what else a log holds round the failure
    warnings: list[str] = field(default_factory=list)  # NumPy's, of invalid arithmetic in the failing cell
    values: list[Value] = field(default_factory=list)  # named on the failing line, or made just before it
    values_before_cell: bool = False  # the failing process could not be asked
    libraries: list[str] = field(default_factory=list)  # paths of all loaded binaries
    extension_modules: list[str] = field(default_factory=list)  # as faulthandler lists them, in order of import
    packages_called: list[str] = field(default_factory=list)  # by the last cells, latest first; after damage to memory
    helpers: int | None = None  # how many other threads and child processes the user's code has running
    memory: Memory | None = None
    child: Child | None = None
    gaps: list[str] = field(default_factory=list)  # evidence that is missing, and why
    versions: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    state: State | None = None
    unwound_by: Literal["", "attach", "passive", "native"] = ""  # with ptrace, through /proc, or native frames alone
    snapshot_timeout: int | None = None  # seconds; no deadlock was proven, but a snapshot took longer than this
    timeout: float | None = None  # the seconds that an isolated call was given, if it ran out of them
    in_loop: bool = False  # of the user's code
    looped_function: str = ""  # the user's function that the outermost such loop was calling, as it is written there
    locals_worth_keeping: list[str] = field(default_factory=list)  # names: a model, an optimizer, a list of results
    is_kept: bool = False  # a dormant copy of the failed process was kept

    @property
    def culprit(self) -> Thread | None:
        """The thread to blame; among several, the one that runs the cell."""
        culprits = [thread for thread in self.threads if thread.culprit]
        return next((thread for thread in culprits if thread.runs_cell), culprits[0] if culprits else None)

    @property
    def stack(self) -> list[Frame]:
        return self.culprit.frames if self.culprit else []

    @property
    def place(self) -> Frame | None:
        """The innermost notebook line of the culprit, else of the thread that runs the cell. Or a script's line."""
        candidates = self.stack + [frame for thread in self.threads if thread.runs_cell for frame in thread.frames]
        return next((frame for frame in candidates if frame.is_placed), None)
