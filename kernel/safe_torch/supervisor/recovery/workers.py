"""Makes workers: fresh ones, and promoted copies of a snapshot."""

import asyncio
import os
import tempfile
from dataclasses import dataclass

import msgspec

from safe_torch.base.settings import SafeTorch
from safe_torch.evidence.activity import Activity
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.messages import Blame, CopyWanted, Occasion, Promote, Ready, SessionInfo, Start, WorkerSettings
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.ports import Connection
from safe_torch.supervisor.processes.process import Process, ProcessFailed, Reaper
from safe_torch.supervisor.processes.spawning import Spawned, Spawner
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.snapshots.timeline import Timeline
from safe_torch.supervisor.tasks import Hook

_LONGEST_DEPARTURE = 40  # times our patience


@dataclass
class Workers:
    settings: SafeTorch
    connection: Connection
    spawner: Spawner
    reaper: Reaper
    notebook: Notebook
    timeline: Timeline
    store: SnapshotStore
    error_log: str
    spawned: Spawned | None  # the first worker, which was started before the supervisor's own imports

    def __post_init__(self) -> None:
        self.cell_folder = os.path.join(tempfile.gettempdir(), f"ipykernel_{os.getpid()}")
        self.on_copy_wanted: Hook[[CopyWanted, int, int]] = Hook()
        self._workers: list[WorkerHandle] = []

    def spawn(self) -> WorkerHandle:
        spawned, self.spawned = self.spawned or self.spawner.spawn_worker(), None
        process = Process(spawned.link, self.reaper)
        process.identify(spawned.pid)
        process.on_copy_wanted = self.on_copy_wanted
        self._workers.append(worker := WorkerHandle(process))
        return worker

    def order_start(self, worker: WorkerHandle, awaits_move: bool) -> None:
        order = Start(
            self._session_info(worker, since=None),
            self.connection.details(),
            self.connection.connection_file,
            self.connection.session.session,  # Lab drops messages from a session that it takes for old
            self.cell_folder,
            self.error_log,
            msgspec.convert(self.settings, WorkerSettings, from_attributes=True),
            awaits_move,
        )
        worker.order(order)

    async def promote(
        self, snapshot: Snapshot, blame: Blame, occasion: Occasion, old: WorkerHandle | None
    ) -> tuple[WorkerHandle, Ready]:
        copy = await self.store.copy_of(snapshot)
        try:
            copy.on_copy_wanted = self.on_copy_wanted
            self._workers.append(worker := WorkerHandle(copy))
        except BaseException:
            copy.kill()
            raise
        session_info = self._session_info(worker, since=snapshot.mark.last_cell)
        comms = self.timeline.comms_used_since(snapshot.mark)
        files = snapshot.files_at_exit or OpenFilesAtExit()
        worker.order(Promote(session_info, comms, blame, files, occasion, old.pid if old else 0))
        await worker.connect(self.settings.recovery_seconds)
        if snapshot.is_checkpoint:
            return worker, await _until_it_has_left_its_cell(worker, self.settings.recovery_seconds)
        return worker, await worker.until_ready(self.settings.recovery_seconds)

    async def end_all_but(self, *kept: WorkerHandle | None) -> None:
        """So that a switch that broke off, at whatever step, leaves no worker behind."""
        for worker in [each for each in self._workers if each not in kept]:
            await worker.end()
            self._workers.remove(worker)

    def _session_info(self, worker: WorkerHandle, since: int | None) -> SessionInfo:
        notebook, folder = self.notebook, worker.make_socket_folder()
        return SessionInfo(
            worker.generation, folder, notebook.cells_after(since), notebook.next_count, notebook.subshells
        )


async def _until_it_has_left_its_cell(worker: WorkerHandle, timeout: float) -> Ready:
    """Freeing the cell's frames can take long, so only a lack of progress ends the wait early."""
    ready = asyncio.ensure_future(worker.until_ready(_LONGEST_DEPARTURE * timeout))
    try:
        while True:
            before = Activity.of(worker.pid, worker.pid, [], outputs=0)
            if (await asyncio.wait([ready], timeout=timeout))[0]:
                return ready.result()
            if not Activity.of(worker.pid, worker.pid, [], outputs=0).shows_progress_since(before):
                raise ProcessFailed(f"it made no progress in leaving the cell for {timeout:g} s")
    finally:
        ready.cancel()
