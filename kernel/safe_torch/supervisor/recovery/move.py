"""Moves a snapshot's variables into a fresh worker.

Importing, pickling and loading run arbitrary code, so any step can crash or hang. That step is then skipped, and the
move starts again in new processes.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safe_torch.base import procfs
from safe_torch.base.incident import State
from safe_torch.base.words import listed, plain, size_in_words
from safe_torch.protocol.link import descriptor_pair
from safe_torch.protocol.messages import CloseFiles
from safe_torch.protocol.moves import FinishMove, Leave, MoveFinished, Receive, Send, Sent
from safe_torch.protocol.steps import Step
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.processes.process import ProcessFailed
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.gpu_fetch import GpuFetcher
from safe_torch.supervisor.recovery.move_attempt import End, StepFailed, follow_both
from safe_torch.supervisor.recovery.orphans import Orphans
from safe_torch.supervisor.recovery.workers import Workers
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore

_MOST_ATTEMPTS = 20
_QUIET_SECONDS = 1.5  # a shorter move shows no progress
_MOST_REASONS = 8


@dataclass
class Move:
    timeout: float
    ledger: Ledger
    relay: Relay
    notices: Notices
    store: SnapshotStore
    workers: Workers
    orphans: Orphans
    fetcher: GpuFetcher
    no_room_for_a_copy_of: Callable[[Snapshot], str]

    def cancel(self) -> None:
        self._cancelled = True

    async def run(
        self,
        snapshot: Snapshot,
        state: State,
        old: WorkerHandle | None,
        idle_workers: Sequence[int],
        can_be_cancelled: bool,
    ) -> WorkerHandle:
        """`old` is a healthy worker. It is ended only once the variables have arrived."""
        self._started, self._cancelled, self._can_be_cancelled = time.monotonic(), False, can_be_cancelled
        request = self.ledger.foreground()
        self._notice = self.notices.open(request) if request else None
        try:
            if shortage := self.no_room_for_a_copy_of(snapshot):
                raise ProcessFailed(shortage)
            if old:
                await self.fetcher.from_waiting(old, snapshot)
            worker, sent = await self._attempt_until_it_works(snapshot, old)
            if old:
                await self._see_off(old, sent if snapshot is self.store.current else None)
            device_files = snapshot.taken.gpu.device_files if snapshot.taken.gpu else []
            children = await self.orphans.reap(sent.children, idle_workers, device_files)
            _describe(state, sent, await self._finish(worker, sent), children)
            return worker
        finally:
            self.fetcher.forget()
            if self._notice:
                self._notice.clear()

    async def _attempt_until_it_works(self, snapshot: Snapshot, old: WorkerHandle | None) -> tuple[WorkerHandle, Sent]:
        skipped: dict[Step, str] = {}
        for _ in range(_MOST_ATTEMPTS):
            worker = self.workers.spawn()
            try:
                return worker, await self._attempt(snapshot, worker, skipped, old)
            except ProcessFailed as failure:
                await worker.end()
                if not isinstance(failure, StepFailed) or failure.step in skipped:
                    raise
                skipped[failure.step] = str(failure)
        raise ProcessFailed(f"more than {_MOST_ATTEMPTS} variables or libraries crashed or hung it")

    async def _attempt(
        self, snapshot: Snapshot, worker: WorkerHandle, skipped: dict[Step, str], old: WorkerHandle | None
    ) -> Sent:
        self.workers.order_start(worker, awaits_move=True)
        copy = await self.store.copy_of(snapshot)
        try:
            sending, receiving = descriptor_pair()
            stream = procfs.descriptor_target(os.getpid(), sending)
            files = None if old else snapshot.files_at_exit
            is_current = old is not None and snapshot is self.store.current  # no code has run since
            copy.hand_over(Send(list(skipped.items()), self.fetcher.found, files, is_current=is_current), sending)
            worker.process.send(Receive(), [each for each in (receiving, self.fetcher.file) if each is not None])
            os.close(receiving)
            await worker.connect(4 * self.timeout)  # the sender gets ready meanwhile
            sender, receiver = End(copy, "pickling it"), End(worker.process, "loading it")

            def meanwhile() -> None:
                worker.skim_journal()
                self._show_progress(receiver)

            return await follow_both(sender, receiver, stream, self.timeout, meanwhile)
        finally:
            await copy.kill_and_wait()

    def _show_progress(self, receiver: End) -> None:
        if self._cancelled and self._can_be_cancelled:
            raise ProcessFailed("you pressed Stop")
        if self._notice and time.monotonic() - self._started > _QUIET_SECONDS:
            step, progress = receiver.step, f"{size_in_words(receiver.size)} so far"
            if step.kind == "import":
                progress = f"importing {step.name}"
            elif step.kind == "variable":
                progress += f", now {step.name}"
            way_out = "Press Stop to cancel." if self._can_be_cancelled else "The rollback failed, so Stop is ignored."
            self._notice.show([plain(f"Moving the variables to a fresh process: {progress}. {way_out}")])

    async def _see_off(self, old: WorkerHandle, sent: Sent | None) -> None:
        """Only if the variables were its own does it run their finalizers, which could otherwise delete files."""
        self.relay.pump()
        self.relay.take_on(None)
        await old.see_off(Leave(sent.moved, sent.left) if sent else CloseFiles([]), self.timeout)

    async def _finish(self, worker: WorkerHandle, sent: Sent) -> MoveFinished:
        worker.process.send(FinishMove(sent.made_in, sent.cell_numbers, sent.lineage))
        timeout = 8 * self.timeout  # starting a GPU can take a while
        finished = await worker.process.expect(MoveFinished, timeout)
        await worker.until_ready(timeout)
        return finished


def _describe(state: State, sent: Sent, finished: MoveFinished, children: list[str]) -> None:
    state.outcome, state.variables = "carried", finished.variables
    state.notes += sent.notes + finished.notes
    state.notes += [f"Not moved: {phrase}." for phrase in finished.lost_otherwise]
    names = list(finished.lost)
    for name in names[:_MOST_REASONS]:
        origin = f"from In[{sent.made_in[name]}]; " if sent.made_in.get(name) else ""
        state.not_restored.append(f"{name} ({origin}{finished.lost[name]})")
    # A report shortens a long list, and no variable may go unnamed.
    for group in (names[_MOST_REASONS:], [f'thread "{name}"' for name in sent.threads], children):
        if group:
            state.not_restored.append(listed(group, most=100))
