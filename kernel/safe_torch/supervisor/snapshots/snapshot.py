"""What the supervisor knows of one dormant copy of the worker."""

import os
import time
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from safe_torch.base import procfs
from safe_torch.base.words import listed, size_in_words
from safe_torch.evidence import memory, packages
from safe_torch.protocol.checkpoints import InsideCell, Progress
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.messages import AfterCell, AtFailure, SnapshotTaken
from safe_torch.supervisor.processes.process import Process
from safe_torch.supervisor.snapshots.timeline import Mark, RunningCell

Kind = Literal["after_cell", "checkpoint", "failure"]
_KINDS: dict[type, Kind] = {AfterCell: "after_cell", InsideCell: "checkpoint", AtFailure: "failure"}


class Use(IntEnum):
    """What a snapshot is kept for. When memory is short they give way in this order."""

    UNDO = 0
    GPU_COPIES = 1  # its host copies are whole, and those of the one to roll back to are not
    POST_MORTEM = 2
    RESCUE = 3
    ROLLBACK = 4


@dataclass(eq=False)
class Snapshot:
    taken: SnapshotTaken
    process: Process
    mark: Mark  # the cells whose effects it holds
    parent: "Snapshot | None" = None  # the newest one that is still held, of those whose state it continues
    cell: RunningCell | None = None  # that it lies inside
    time: float = field(default_factory=time.monotonic)
    use: Use | None = None
    is_offered: bool = False
    size: int | None = None  # bytes that it holds and newer ones do not, once that has been measured
    progress: Progress = field(default_factory=Progress)  # never to be saved in a file
    culprits: list[int] = field(default_factory=list)  # threads that have failed since it was taken
    files_at_exit: OpenFilesAtExit | None = None  # of the worker that took it, once that has gone

    @property
    def kind(self) -> Kind:
        return _KINDS[type(self.taken.point)]

    @property
    def is_checkpoint(self) -> bool:
        return self.kind == "checkpoint"

    @property
    def has_whole_gpu_copies(self) -> bool:
        """As whole as the budgets allow."""
        gpu = self.taken.gpu
        return gpu is None or (gpu.is_finished and not gpu.failure)

    @property
    def why_it_cannot_be_promoted(self) -> str:
        if self.kind == "failure":
            return "The failed process cannot run again"
        if self.taken.uses_gpu:
            return "A GPU was in use, and only a fresh process can use it again"
        if paths := self.taken.unforkable:
            owners = packages.owners(os.path.realpath(path) for path in paths)
            names = {owners.get(os.path.realpath(path), os.path.basename(path)) for path in paths}
            return f"Threads of {listed(sorted(names), 3)} could not be kept, and it may not work without them"
        return ""

    @property
    def own_memory(self) -> str:
        return size_in_words(memory.private(self.process.pid))

    def lineage(self) -> "list[Snapshot]":
        """This one and its ancestors, the newest first."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    def is_older_than(self, pid: int) -> bool:
        return procfs.is_younger(pid, than=self.process.pid)
