"""Gets the GPU data that a snapshot has no copy of from the old worker, before that is ended."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base import linux, procfs
from safe_torch.protocol.gpu import FILE_AT_FAILURE, FetchFromGpu, GpuFetch
from safe_torch.supervisor.processes.process import ProcessFailed
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore

_LONGEST_SECONDS = 3600


@dataclass
class GpuFetcher:
    timeout: float
    store: SnapshotStore
    room_beside_a_copy_of: Callable[[Snapshot], int]

    def __post_init__(self) -> None:
        self.file: int | None = None  # in memory; the data lies in it, and the new worker maps it
        self.found = GpuFetch([])

    async def from_parked(self, worker: WorkerHandle) -> None:
        """The snapshot gets only what is provably unchanged since. It may be too damaged to answer."""
        snapshot = await self.store.wait_for_pending()
        if snapshot is None:
            return
        can_be_fetched = snapshot.taken.gpu and snapshot.taken.gpu.can_be_fetched
        if can_be_fetched and not await self._fetch(worker, snapshot, is_healthy=False):
            return
        if (file := _file_of_failed_copy(worker.pid)) is not None:
            fetched, seconds = os.fstat(self.file).st_size if self.file is not None else 0, self.timeout / 4
            room = max(self.room_beside_a_copy_of(snapshot) - fetched, 0) // 2
            try:
                await worker.process.ask(FetchFromGpu(False, room, seconds, is_for_its_copy=True), seconds + 1, [file])
            finally:
                os.close(file)

    async def from_waiting(self, worker: WorkerHandle, snapshot: Snapshot) -> None:
        """Raises ProcessFailed rather than let a refresh lose what is still there."""
        if not snapshot.taken.gpu or snapshot.taken.gpu.failure:
            return
        if snapshot is not self.store.current:
            if snapshot.taken.gpu.can_be_fetched:
                await self._fetch(worker, snapshot, is_healthy=False)
            return
        if not await self._fetch(worker, snapshot, is_healthy=True):
            raise ProcessFailed("the GPU could not be read")
        if self.found.obstacle:
            raise ProcessFailed(self.found.obstacle)

    def forget(self) -> None:
        if self.file is not None:
            os.close(self.file)
        self.file, self.found = None, GpuFetch([])

    async def _fetch(self, worker: WorkerHandle, snapshot: Snapshot, is_healthy: bool) -> bool:
        self.forget()
        self.file = file = linux.memory_file("safe-torch-gpu")
        question = FetchFromGpu(is_healthy, self.room_beside_a_copy_of(snapshot), self.timeout / 2)
        answer = asyncio.create_task(worker.process.ask(question, _LONGEST_SECONDS, [file]))
        try:
            size = -1
            while not answer.done() and size < (size := os.fstat(file).st_size):
                await asyncio.wait([answer], timeout=self.timeout)
            found = answer.result() if answer.done() else None
        finally:
            answer.cancel()
        self.found = found or self.found
        return found is not None


def _file_of_failed_copy(worker: int) -> int | None:
    """Such a copy is our child, and has one only if a GPU was in use. The copy of an earlier failure is older."""
    for pid in procfs.children(os.getpid()):
        with contextlib.suppress(OSError):
            for number in map(int, os.listdir(f"/proc/{pid}/fd") if procfs.is_younger(pid, than=worker) else ()):
                if procfs.descriptor_target(pid, number).startswith(f"/memfd:{FILE_AT_FAILURE}"):
                    return os.open(f"/proc/{pid}/fd/{number}", os.O_RDWR)
    return None
