"""Messages that steer a move."""

import msgspec

from safe_torch.protocol.files import Children, OpenFilesAtExit
from safe_torch.protocol.gpu import GpuFetch
from safe_torch.protocol.steps import Step
from safe_torch.protocol.tagged import Tagged


class Send(Tagged, frozen=True):
    """To a snapshot's copy, with the stream to write the variables to."""

    skipped: list[tuple[Step, str]]  # what crashed or hung an earlier attempt, and how
    fetched: GpuFetch
    files_at_exit: OpenFilesAtExit | None = None  # None while the old worker lives, and its files are still its own
    is_current: bool = True  # whether no code has run since the snapshot was taken


class Receive(Tagged, frozen=True):
    """To a fresh worker, with the stream to read the variables from, and the file of a GpuFetch if there is one."""


class FinishMove(Tagged, frozen=True):
    """The old process is gone, and its GPU memory with it."""

    made_in: dict[str, int]
    cell_numbers: dict[str, int]
    lineage: str = ""


class LeftBehind(msgspec.Struct, frozen=True):
    """Objects of the old worker, by id."""

    finalizers_moved: list[int]
    attributes: list[tuple[int, str]]


class Leave(Tagged, frozen=True):
    """To the old worker after a refresh: close what did not move, and end."""

    moved: list[str]
    left: LeftBehind


class MoveProgress(Tagged, frozen=True):
    step: Step
    size: int


class OtherEndLeft(Tagged, frozen=True):
    """From either end, which then waits to be ended. The other's own link says why it left, and at which step."""


class Received(Tagged, frozen=True):
    pass


class Sent(Tagged, frozen=True):
    moved: list[str]
    left: LeftBehind
    made_in: dict[str, int]
    cell_numbers: dict[str, int]
    threads: list[str]
    children: Children
    notes: list[str] = []
    lineage: str = ""


class MoveFinished(Tagged, frozen=True):
    variables: int  # how many arrived
    lost: dict[str, str]
    lost_otherwise: list[str]
    notes: list[str]


MoveOrder = Send | Receive | FinishMove | Leave
MoveReply = MoveProgress | OtherEndLeft | Received | Sent | MoveFinished
