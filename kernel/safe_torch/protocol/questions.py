"""Questions for a worker's agent."""

from safe_torch.base.incident import Thread, Value
from safe_torch.protocol.checkpoints import SeekCheckpoint
from safe_torch.protocol.gpu import FetchFromGpu
from safe_torch.protocol.tagged import AnsweredWith

AGENT = "Safe Torch"  # the name of its thread


class PythonStacks(AnsweredWith[list[Thread]], frozen=True):
    pass


class PointingInto(AnsweredWith[list[str]], frozen=True):
    """The variables that hold data in these ranges of addresses."""

    spans: list[tuple[int, int]]


class AwaitedLockFile(AnsweredWith[str], frozen=True):
    thread: int


class UntouchedValues(AnsweredWith[list[Value]], frozen=True):
    """After a rollback: those on the failing line that the earlier lines of its cell did not mention."""

    line: str
    earlier: str


class OwnPages(AnsweredWith[bool], frozen=True):
    """Copy these pieces of memory now, where they are shared with a snapshot, as a write to them would."""

    starts: list[int]
    size: int


class LargestValues(AnsweredWith[list[Value]], frozen=True):
    pass


class PathsInVariables(AnsweredWith[list[str]], frozen=True):
    pass


class JoinedThread(AnsweredWith[int], frozen=True):
    thread: int


class NeededWorkers(AnsweredWith[list[int]], frozen=True):
    """The workers of a pool whose only job this thread waits for. Any of them that is busy is busy with it."""

    thread: int


Question = (
    PythonStacks
    | PointingInto
    | AwaitedLockFile
    | UntouchedValues
    | LargestValues
    | OwnPages
    | PathsInVariables
    | SeekCheckpoint
    | JoinedThread
    | NeededWorkers
    | FetchFromGpu
)
