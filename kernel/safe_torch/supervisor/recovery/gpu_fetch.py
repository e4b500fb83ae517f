"""Gets the GPU data that a snapshot has no copy of from the old worker, before that is ended."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base import linux
from safe_torch.protocol.gpu import FetchFromGpu, GpuFetch
from safe_torch.supervisor.processes.process import ProcessFailed
from safe_torch.supervisor.processes.snapshot_store import Snapshot, SnapshotStore
from safe_torch.supervisor.processes.worker_handle import WorkerHandle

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
        """Its cell has failed, so only what is provably unchanged is taken. It may be too damaged to answer."""
        snapshot = await self.store.settled()
        if snapshot and snapshot.taken.gpu and snapshot.taken.gpu.can_be_fetched:
            await self._fetch(worker, snapshot, is_healthy=False)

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
