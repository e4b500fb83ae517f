"""Pays for the next pass over data that the last cell rewrote, while the kernel is idle.

After a fork, the first write to each page copies it. What one cell rewrote the next is likely to rewrite too, so the
worker takes its own copy beforehand. That spends the memory early, so it is done only with plenty to spare.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base import procfs
from safe_torch.protocol.questions import OwnPages
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.lifecycle import Lifecycle
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import Tasks

_PIECE = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 3, 512
_LEAST_PIECES, _MOST_PIECES = 8, 4096
_PIECES_AT_ONCE = 4
_ROOM_NEEDED = 4  # times the size


@dataclass
class Rewrites:
    lifecycle: Lifecycle
    ledger: Ledger
    store: SnapshotStore
    tasks: Tasks
    has_room_for: Callable[[int], bool]

    def __post_init__(self) -> None:
        self._faults = 0
        self._prepared: Snapshot | None = None

    def compare(self, new: Snapshot) -> None:
        """With its parent, which may be about to end."""
        worker, old = self.lifecycle.serving_worker, new.parent
        if old is None or not self._is_idle() or not (worker and (status := procfs.stat(worker.pid))):
            return
        faults, self._faults = status.page_faults - self._faults, status.page_faults
        if faults * procfs.PAGE_BYTES < _LEAST_PIECES * _PIECE and old is not self._prepared:
            return
        pieces = _rewritten(old.process.pid, new.process.pid)
        if len(pieces) >= _LEAST_PIECES:
            self.tasks.start(self._prepare(worker, old, new, pieces))

    async def _prepare(self, worker: WorkerHandle, old: Snapshot, new: Snapshot, pieces: list[int]) -> None:
        if old not in self.store.held:
            await asyncio.wait([old.process.exited], timeout=5)  # its pages are the ones to use
        if not self.has_room_for(_ROOM_NEEDED * len(pieces) * _PIECE):
            return
        self._prepared = new
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            is_wanted = self._is_idle() and self.store.newest is new and self.lifecycle.serving_worker is worker
            question = OwnPages(pieces[first : first + _PIECES_AT_ONCE], _PIECE)
            if not (is_wanted and await worker.process.ask(question, 5)):
                return

    def _is_idle(self) -> bool:
        return not any(request.is_execute for request in self.ledger)


def _rewritten(old: int, new: int) -> list[int]:
    """The starts of the pieces that differ wherever we look. One that was written here and there is left alone."""
    starts = sorted(_pieces_of(old) & _pieces_of(new))[:_MOST_PIECES]
    offsets = [index * _PIECE // _SAMPLES for index in range(_SAMPLES)]
    try:
        with open(f"/proc/{old}/mem", "rb", 0) as before, open(f"/proc/{new}/mem", "rb", 0) as after:

            def differs(address: int) -> bool:
                return os.pread(before.fileno(), _SAMPLE_BYTES, address) != os.pread(
                    after.fileno(), _SAMPLE_BYTES, address
                )

            return [start for start in starts if all(differs(start + offset) for offset in offsets)]
    except OSError:
        return []


def _pieces_of(pid: int) -> set[int]:
    private = (m for m in procfs.Maps.of(pid).mappings if m.permissions == "rw-p" and m.path in ("", "[heap]"))
    return {start for m in private for start in range(m.start + -m.start % _PIECE, m.end - _PIECE + 1, _PIECE)}
