"""Ends the kernel, inside Jupyter's grace period even when the worker hangs on its way out.

Jupyter sends an interrupt and a shutdown_request, then SIGTERM to the group at 2.5 s and SIGKILL at 5 s. A slow
exit handler may be saving someone's work, so before SIGTERM only a proven hang is cut short.
"""

import asyncio
import os
import shutil
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from safe_torch.base import procfs
from safe_torch.supervisor.front.answers import Answers
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.lifecycle import Lifecycle, Phase, Trigger
from safe_torch.supervisor.processes import group_signals
from safe_torch.supervisor.processes.process import Reaper, end_all, is_gone, is_in_our_group, is_ours, send_signal
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.exit_watch import ExitWatch
from safe_torch.supervisor.recovery.workers import Workers
from safe_torch.supervisor.snapshots.snapshot import Use
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import log

_AFTER_SIGTERM_SECONDS = 1.0


@dataclass
class Shutdown:
    lifecycle: Lifecycle
    ledger: Ledger
    reaper: Reaper
    relay: Relay
    answers: Answers
    store: SnapshotStore
    workers: Workers
    exit_watch: ExitWatch
    abandon_switch: Callable[[], Awaitable[WorkerHandle | None]]

    def __post_init__(self) -> None:
        self._begun = asyncio.Event()
        self._terminated: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._graceful = False
        self._unsent: Request | None = None
        group_signals.on_termination(self._terminate, self._is_users_code)

    def _is_users_code(self, sender: int) -> bool:
        if is_ours(sender) or sender in self.reaper.recently_reaped:
            return True
        # The worker can reap the shell that ran `kill 0` before we look. In doubt, the variables are kept.
        if is_gone(sender) and self.ledger.awaited() and self._has_sigterm_hit_our_children():
            log.warning("Not shutting down for a SIGTERM: its sender has ended, and may have been the running cell's.")
            return True
        return False

    def _has_sigterm_hit_our_children(self) -> bool:
        """It stays pending in a snapshot, which blocks it, and in a worker that it has killed."""
        worker = self.lifecycle.worker
        if worker and worker.process.exited.done() and worker.process.exited.result() == -signal.SIGTERM:
            return True
        return any(procfs.is_pending(pid, signal.SIGTERM) for pid in self.reaper.ours)

    async def watch_jupyter(self) -> None:
        named = os.environ.get("JPY_PARENT_PID", "")
        parent, is_direct = os.getppid(), named == str(os.getppid())
        while named.isdigit() and named not in ("0", "1"):
            await asyncio.sleep(1)
            went_as_we_started = parent == 1 and is_gone(int(named))
            if went_as_we_started or (os.getppid() != parent and (is_direct or os.getppid() == 1)):
                log.warning("Jupyter has exited; shutting down.")
                self._terminate(signal.SIGTERM)
                return

    def requested(self, request: Request) -> None:
        if worker := self.lifecycle.serving_worker or (self.lifecycle.worker if self._graceful else None):
            self._graceful = True
            worker.send(request.channel, request.frames)
        else:
            self._unsent = request
        self._begin()

    def worker_leaves(self) -> None:
        """After a shutdown_request, or exit() in a cell."""
        self._graceful = True
        self._begin()

    def _terminate(self, signum: int) -> None:
        if not self._terminated.done():
            self._terminated.set_result(signum)
        self._begin()

    def _begin(self) -> None:
        self._graceful = self._graceful or self.lifecycle.phase is Phase.SERVING
        self.lifecycle.advance(Trigger.CLOSE)
        self._begun.set()

    async def finished(self) -> int:
        await self._begun.wait()
        status = 0
        try:
            if (healthy := await self.abandon_switch()) and self._unsent:
                self._graceful = True
                healthy.send(self._unsent.channel, self._unsent.frames)
            await self.store.wait_for_pending()
            self.store.give_up(Use.ROLLBACK, "the kernel is shutting down")
            if self._graceful and (worker := self.lifecycle.worker):
                await self._see_out(worker)
                status = max(worker.process.exited.result(), 0) if worker.process.exited.done() else 0
            self.relay.pump()
        finally:
            self.answers.at_shutdown()
            await self._clean_up()
        return 128 + self._terminated.result() if self._terminated.done() else status

    async def _see_out(self, worker: WorkerHandle) -> None:
        exited = worker.process.exited
        watching = asyncio.create_task(self.exit_watch.watch(worker))
        outcomes: list[asyncio.Future[object]] = [exited, self._terminated, watching]  # type: ignore[list-item]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        watching.cancel()
        if self._terminated.done():
            await asyncio.wait([exited], timeout=0.05)  # it has the signal already, if the whole group was sent it
            worker.process.signal(signal.SIGTERM)
            await asyncio.wait([exited], timeout=_AFTER_SIGTERM_SECONDS)
        await self.exit_watch.leave_word(worker)

    async def _clean_up(self) -> None:
        for pid in self.reaper.ours:
            send_signal(pid, signal.SIGKILL)
        await self.workers.end_all_but()
        await end_all(filter(is_in_our_group, procfs.descendants(os.getpid())))
        shutil.rmtree(self.workers.cell_folder, ignore_errors=True)
