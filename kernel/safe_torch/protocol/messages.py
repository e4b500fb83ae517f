"""Every message between the supervisor and its processes.

Events go through the journal, in order with the worker's output. Orders and replies go over a link.
"""

import json
from typing import Any, Generic, Literal, TypeVar

import msgspec

from safe_torch.base.incident import Incident
from safe_torch.protocol.checkpoints import CheckpointSkipped, InsideCell, Progress
from safe_torch.protocol.files import Children, OpenFilesAtExit
from safe_torch.protocol.gpu import GpuCopies
from safe_torch.protocol.moves import MoveOrder, MoveReply
from safe_torch.protocol.questions import Question
from safe_torch.protocol.tagged import Tagged

T = TypeVar("T")


# Events


class CellCompiled(Tagged, frozen=True):
    file: str
    count: int
    source: str
    dropped_lines: int  # IPython strips leading blank lines, which the editor still counts


class StatementBegan(Tagged, frozen=True):
    file: str
    line: int | None


class ThreadStarted(Tagged, frozen=True):
    id: int
    name: str
    is_kernel: bool


class CommTaken(Tagged, frozen=True):
    """A widget's message was handled beside a running cell. ipykernel publishes no status for those."""

    header: str


class SnapshotsOff(Tagged, frozen=True):
    reason: str


class SnapshotStarted(Tagged, frozen=True):
    pass


class SnapshotSkipped(Tagged, frozen=True):
    reason: str


class AfterCell(Tagged, frozen=True):
    pass


class AtFailure(Tagged, frozen=True):
    pass


Point = AfterCell | InsideCell | AtFailure


class SnapshotTaken(Tagged, frozen=True):
    id: str  # the same as in the SnapshotLink that was sent just before
    point: Point
    seconds: float
    variables: list[str]
    began: float = 0.0  # by the clock of files
    thread_clocks: dict[int, int | None] = {}  # the CPU time of each of the user's Python threads, if it was at rest
    threads: list[str] = []  # their names
    lost_threads: list[str] = []  # those that it could not keep
    why_threads_are_lost: str = ""  # if this system can keep none
    unforkable: list[str] = []  # libraries that would miss a native thread which it could not keep
    uses_gpu: bool = False
    gpu: GpuCopies | None = None


class SwitchRequested(Tagged, frozen=True):
    """By the running cell, whose answer must now wait for the outcome."""


Action = Literal["refresh", "rescue", "rescue --at-crash", "undo"]


class SwitchReady(Tagged, frozen=True):
    """That cell has ended. The worker now waits to be ended, or told to stay."""

    action: Action
    why_no_snapshot: str  # where the action needs a new one
    pool_workers: list[int]
    threads: list[str]  # the user's Python threads


class VariablesChanged(Tagged, frozen=True):
    """By `%safe`, so the running cell can be undone like any other."""


class SecretsSet(Tagged, frozen=True):
    """In the worker's environment, so that reports can mask them."""

    values: list[str]


class AddToReport(Tagged, frozen=True):
    lines: list[str]  # of Markdown


class Leaving(Tagged, frozen=True):
    pass


class ShowStatus(Tagged, frozen=True):
    pass


class ShowReport(Tagged, frozen=True):
    markdown: bool


class CommandStarted(Tagged, frozen=True):
    pass


class CommandFailed(Tagged, frozen=True):
    status: int


Event = (
    CellCompiled
    | StatementBegan
    | ThreadStarted
    | CommTaken
    | SnapshotsOff
    | SnapshotStarted
    | SnapshotSkipped
    | CheckpointSkipped
    | SnapshotTaken
    | SwitchRequested
    | SwitchReady
    | VariablesChanged
    | SecretsSet
    | AddToReport
    | Leaving
    | ShowStatus
    | ShowReport
    | CommandStarted
    | CommandFailed
)

# Orders


class SessionInfo(msgspec.Struct, frozen=True):
    """What any new worker needs in order to take over."""

    generation: int
    socket_folder: str
    missed_cells: list[tuple[int, str]]
    next_count: int
    subshells: list[str]


class WorkerSettings(msgspec.Struct, frozen=True):
    use_proc: bool
    snapshots: bool
    gpu_copy_limit: int
    gpu_copy_seconds: float
    memory_limit: int
    proc_self: str
    recovery_seconds: float
    autosave_seconds: float
    autosave_disk: int


class Start(Tagged, frozen=True):
    """To a fresh worker, with its journal."""

    session_info: SessionInfo
    connection: dict[str, Any]
    connection_file: str
    session: str
    cell_folder: str
    error_log: str
    settings: WorkerSettings
    awaits_move: bool


class Copy(Tagged, frozen=True):
    """To a snapshot, with the link for its copy."""


class Blame(msgspec.Struct, frozen=True):
    """What is known of the threads since the snapshot, by the ids that they had in it."""

    culprits: list[int] = []
    was_idle: bool = False  # no cell was running
    suspects_background_work: bool = False  # a timer, a task or a thread would fail again
    unmoved_threads: list[int] = []
    knows_what_ran: bool = False


Occasion = Literal["failure", "rescue", "undo"]


class Promote(Tagged, frozen=True):
    """To a snapshot's copy, with its journal."""

    session_info: SessionInfo
    touched_comms: list[str]
    blame: Blame
    files_at_exit: OpenFilesAtExit
    occasion: Occasion
    present_worker: int = 0  # if one still lives, with its locks and ports


class Work(Tagged, frozen=True):
    """To a throwaway copy, with the connection on which the worker will give it a job."""


class CopyGranted(Tagged, frozen=True):
    pid: int
    as_of: str  # follows "as they were"
    warnings: list[str]  # sentences on how far its variables can be trusted
    incident: Incident | None


class CopyRefused(Tagged, frozen=True):
    reason: str  # empty if the worker itself has what was asked for
    incident: Incident | None = None  # of the failure that has no copy


class CloseFiles(Tagged, frozen=True):
    """To the old worker in a rescue: finish writing the files that its successor does not have open, and end."""

    besides: list[tuple[int, int]]  # inodes


class Stay(Tagged, frozen=True):
    pass


class ReplaceSnapshot(Tagged, frozen=True):
    """The last one is gone."""


class Ask(Tagged, frozen=True):
    number: int
    question: Question


Order = (
    Start | Copy | Promote | Work | CopyGranted | CopyRefused | MoveOrder | Stay | CloseFiles | ReplaceSnapshot | Ask
)

# Replies


class Answer(Tagged, frozen=True):
    number: int
    answer: Any  # checked by its question's `read_answer`


class SnapshotLink(Tagged, frozen=True):
    """From the worker, with the link to a new snapshot."""

    id: str


# "rescue" is the failure or else its checkpoint, and "debug" is the failure unless an exception has followed it.
# "rescued frames" is always refused, with no reason if those that the worker has are the last failure's.
Source = Literal["latest", "failure", "rescue", "debug", "rescued frames"]


class CopyWanted(Tagged, frozen=True):
    """From the worker, with a link for the answer and the copy's end of a connection. It lives as the link does."""

    source: Source


class Dormant(Tagged, frozen=True):
    pid: int
    progress: Progress = Progress()  # of the loops round a checkpoint


class Listening(Tagged, frozen=True):
    endpoints: dict[str, str]


class Ready(Tagged, frozen=True):
    gil: tuple[int, int] | None  # its address, and where a thread state keeps its thread's id
    not_restored: list[str] = []
    notes: list[str] = []
    children: Children = Children()
    files_set_back: list[str] = []
    debugs_failures: bool = False  # %pdb is on


class Failed(Tagged, frozen=True):
    reason: str


Reply = Answer | SnapshotLink | CopyWanted | Dormant | Listening | Ready | Failed | MoveReply

Message = Event | Order | Reply


def encode(message: Message) -> bytes:
    """One line. Through `json`, because msgspec's encoders reject the lone surrogates that stand for raw bytes."""
    return json.dumps(msgspec.to_builtins(message)).encode()


class Decoder(Generic[T]):
    def __init__(self, union: Any) -> None:
        # msgspec keeps what it has worked out about a struct's fields, and not about a bare union.
        self._envelope = msgspec.defstruct("Envelope", [("message", union)])

    def __call__(self, data: bytes | bytearray) -> T:
        """Raises ValueError for anything but a member of the union."""
        envelope: Any = msgspec.convert({"message": json.loads(data)}, self._envelope, str_keys=True)
        return envelope.message


decode_event = Decoder[Event](Event)
decode_order = Decoder[Order](Order)
decode_reply = Decoder[Reply](Reply)
