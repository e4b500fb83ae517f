"""Measures what the snapshots for undo hold, which is dear, so it is done beside the cells and never before one."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base import procfs
from safe_torch.evidence import memory
from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import Tasks

_SHARE_OF_A_CORE = 0.02
_ENDING_SECONDS = 0.1  # for a snapshot that has just been killed to give up its share of the pages


@dataclass
class UndoSizes:
    store: SnapshotStore
    tasks: Tasks
    undo_bytes: int
    kernels_processes: Callable[[], list[int]]

    def __post_init__(self) -> None:
        self._measuring: asyncio.Task[None] | None = None
        self._resident = 0

    def note_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot is not self.store.current or not self.undo_bytes:
            return
        before, self._resident = self._resident, memory.resident([snapshot.process.pid])
        if snapshot.parent and snapshot.parent.size is None and before - self._resident > self.undo_bytes:
            snapshot.parent.size = before - self._resident  # so that deleting large data frees it at once
        if self._measuring is None or self._measuring.done():
            self._measuring = self.tasks.start(self._measure_all())

    async def _measure_all(self) -> None:
        await asyncio.sleep(_ENDING_SECONDS)
        while (current := self.store.current) and any(each.size is None for each in current.lineage()[1:]):
            older, started = current.lineage()[1:], time.monotonic()
            pids = [each.process.pid for each in older]
            total = await asyncio.to_thread(_held_by, pids, current.process.pid, self.kernels_processes())
            # What is unexplained is laid to the newest, so that it cannot be kept without counting.
            unexplained = max(total - sum(each.size or 0 for each in older), 0)
            for snapshot in (each for each in older if each.size is None):
                snapshot.size, unexplained = unexplained, 0
            self.store.apply_retention()
            for snapshot in self.store.kept_for(Use.UNDO):
                _make_first_victim(snapshot.process.pid)
            await asyncio.sleep(min((time.monotonic() - started) / _SHARE_OF_A_CORE, 2.0))


def _held_by(older: list[int], current: int, everyone: list[int]) -> int:
    """What ending `older` would free: all the kernel's pages, less the current snapshot's and each other's own."""
    sharers = [
        pid for pid in {*everyone, *older, current} if pid in (*older, current) or procfs.is_fork_of(pid, current)
    ]
    others = set(sharers) - {*older, current}
    return memory.proportional(sharers) - memory.resident([current]) - sum(map(memory.private, others))


def _make_first_victim(pid: int) -> None:
    try:
        with open(os.path.join("/proc", str(pid), "oom_score_adj"), "w") as file:
            file.write("1000")
    except OSError:  # it has gone, or this system has no such file
        pass
