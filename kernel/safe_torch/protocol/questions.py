"""Questions for a worker's agent."""

from safe_torch.base.incident import Trait, Value
from safe_torch.protocol.checkpoints import SeekCheckpoint
from safe_torch.protocol.gpu import FetchFromGpu
from safe_torch.protocol.tagged import AnsweredWith


class ValuesOnLine(AnsweredWith[list[Value]], frozen=True):
    """What the innermost notebook line of the first of these threads that has one may have used."""

    threads: list[int]


class ContentsOfValues(AnsweredWith[list[list[Trait]]], frozen=True):
    """What the last ValuesOnLine hold, in their order. Only for a worker that is about to be killed."""

    seconds: float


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
    ValuesOnLine
    | ContentsOfValues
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
