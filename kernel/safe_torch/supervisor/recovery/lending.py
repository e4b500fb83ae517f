"""Lends the worker a throwaway copy of a snapshot, for `%debug`, a rescue by name, a save or an experiment."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.protocol.link import LinkToProcess
from safe_torch.protocol.messages import CopyGranted, CopyRefused, CopyWanted, Source, Work
from safe_torch.supervisor.processes.process import Process, why_it_failed
from safe_torch.supervisor.recovery.offer import RescueOffer
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import Tasks


@dataclass
class Lender:
    store: SnapshotStore
    offer: RescueOffer
    tasks: Tasks
    pump: Callable[[], None]

    def lend(self, request: CopyWanted, link: int, connection: int) -> None:
        self.tasks.start(self._lend(request.source, LinkToProcess(link), connection))

    async def _lend(self, source: Source, link: LinkToProcess, connection: int) -> None:
        copy: Process | None = None
        try:
            try:
                copy, answer = await self._copy(source, connection)
            except Exception as error:
                answer = CopyRefused(f"no copy could be made: {why_it_failed(error)}")
            finally:
                os.close(connection)
            with contextlib.suppress(OSError):  # the worker has stopped waiting
                link.send(answer)
            await _until_closed(link)
        finally:
            link.close()
            if copy:
                copy.kill()

    async def _copy(self, source: Source, connection: int) -> tuple[Process | None, CopyGranted | CopyRefused]:
        self.pump()  # what the worker said before it asked
        await self.store.wait_for_pending()
        if isinstance(snapshot := self._choose(source), str):
            return None, CopyRefused(snapshot, self.offer.incident if source == "failure" else None)
        if snapshot.kind == "after_cell":
            as_of, warnings, incident = f"after In[{snapshot.mark.last_cell or 0}]", [], None
        else:
            as_of, warnings, incident = self.offer.as_of(snapshot), self.offer.warnings(snapshot), self.offer.incident
        copy = await self.store.copy_of(snapshot)
        copy.send(Work(), [connection])
        return copy, CopyGranted(copy.pid, as_of, warnings, incident)

    def _choose(self, source: Source) -> Snapshot | str:
        if source == "debug":
            if snapshot := self.offer.for_debugging():
                self.offer.notebook.debugged_a_copy()
            return snapshot
        if source == "rescued frames":
            return "" if self.offer.worker_has_frames else "they are not of the last failure"
        if source != "latest":
            return self.offer.for_reading(may_be_checkpoint=source == "rescue")
        if (current := self.store.current) is None:
            return self.store.why_none
        if self.store.is_behind:
            return f"the snapshot lacks the latest cells, because {self.store.why_behind or 'none was taken since'}"
        return current


async def _until_closed(link: LinkToProcess) -> None:
    loop, closed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link.fileno(), closed.set)
    try:
        await closed.wait()
    finally:
        loop.remove_reader(link.fileno())
