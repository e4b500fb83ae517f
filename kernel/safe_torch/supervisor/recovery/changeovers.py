"""Every change of worker: the start, a recovery, a refresh and a rescue.

Invariant: a changeover ends with a worker serving or with the phase BROKEN, and with every request that the old worker
left open answered. That holds after an error of our own too: one handler stands round them all.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from safe_torch.base.incident import Incident, State
from safe_torch.base.words import plain
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.messages import Stay
from safe_torch.protocol.questions import LargestValues, UntouchedValues
from safe_torch.report import parts, text
from safe_torch.supervisor.front.answers import Answers
from safe_torch.supervisor.front.debug_session import DebugSession
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.lifecycle import Failure, Lifecycle, Phase, Trigger
from safe_torch.supervisor.processes.process import ProcessFailed, why_it_failed
from safe_torch.supervisor.processes.snapshot_store import Snapshot, SnapshotStore
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.move_source import source_for_a_move
from safe_torch.supervisor.recovery.query_values import warnings_of_short_files
from safe_torch.supervisor.recovery.rescue import RescueOffer
from safe_torch.supervisor.recovery.starter import Starter
from safe_torch.supervisor.recovery.succession import Outcome, Succession
from safe_torch.supervisor.recovery.written_files import WrittenFiles, changed_since
from safe_torch.supervisor.reporting.reporter import Reporter
from safe_torch.supervisor.tasks import Hook, Tasks, internal_error

Examine = Callable[[WorkerHandle, Failure], Awaitable[Incident]]
_NEWER_THAN_THE_CHECKPOINT = "Files that changed after the checkpoint are not set back"
_WRITTEN_IN_LEAVING = "Files that changed just now, as the cell's `with` and `finally` blocks ended"


@dataclass
class _Progress:
    """How far a changeover has come, which is what the handler needs to finish it."""

    error_name: str = parts.ERROR_NAMES["crash"]
    outcome: Outcome | None = None  # the best worker known so far
    is_answered: bool = False


@dataclass
class Changeovers:
    lifecycle: Lifecycle
    tasks: Tasks
    relay: Relay
    answers: Answers
    debug_session: DebugSession
    notebook: Notebook
    reporter: Reporter
    store: SnapshotStore
    starter: Starter
    succession: Succession
    offer: RescueOffer
    examine: Examine
    on_serving: Hook[[WorkerHandle]] = field(default_factory=Hook)

    def __post_init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._progress = _Progress()

    def start(self) -> None:
        self._begin(Trigger.FRESH_WORKER_NEEDED, _Progress(), self._start_fresh)

    def recover(self, failure: Failure) -> None:
        if worker := self.lifecycle.serving_worker:
            progress = _Progress(parts.ERROR_NAMES[failure.kind])
            self._begin(Trigger.REPLACEMENT_BEGUN, progress, lambda: self._recover(worker, failure))

    def refresh(self, obstacle: str) -> None:
        self._replace_healthy_worker(lambda worker: self._refresh(worker, obstacle))

    def rescue(self) -> None:
        self._replace_healthy_worker(self._rescue)

    def _replace_healthy_worker(self, work: Callable[[WorkerHandle], Awaitable[None]]) -> None:
        if worker := self.lifecycle.serving_worker:
            progress = _Progress(outcome=Outcome(worker, State("untouched")))
            self._begin(Trigger.REPLACEMENT_BEGUN, progress, lambda: work(worker))
        elif self.lifecycle.phase is Phase.CLOSING and self.lifecycle.worker:
            self.decline(self.lifecycle.worker, "the shutdown")

    def decline(self, worker: WorkerHandle, why: str) -> None:
        """For a refresh or a rescue that could not begin."""
        worker.process.send(Stay())
        self.answers.after_withheld_cell([plain(f"Nothing was changed, because of {why}.")], has_new_worker=False)

    async def abandon(self) -> WorkerHandle | None:
        """Returns the healthy worker, if that leaves one that can still run its exit handlers."""
        if not self._task or self._task.done():
            return None
        self._task.cancel()
        await asyncio.wait([self._task])
        worker, outcome = self.lifecycle.worker, self._progress.outcome
        if not (worker and outcome and outcome.worker is worker):
            return None
        await self.starter.end_all_but(worker)
        worker.process.send(Stay())
        return worker

    def _begin(self, trigger: Trigger, progress: _Progress, work: Callable[[], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                why = internal_error(error)
                try:
                    await self._finish_plainly(why)
                except Exception as second_error:
                    await self._break_down(internal_error(second_error))

        self.lifecycle.advance(trigger)
        self._progress = progress
        self._task = self.tasks.start(guarded())

    async def _start_fresh(self) -> None:
        self.relay.native.tail.clear()
        worker = None
        try:
            worker = self.starter.spawn()
            self.relay.take_on(worker)  # a start-up file may print more than the journal holds
            self.starter.order_start(worker, awaits_move=False)
            await worker.connect()
            await worker.until_ready()
        except (ProcessFailed, OSError) as failure:
            incident = await self.examine(worker, Failure("crash")) if worker else Incident("exit")
            incident.activity = "start-up"
            if isinstance(failure, OSError):
                incident.last_words.append(str(failure))
            report = self.reporter.conclude(incident)
            self.answers.after_failed_start(report.error, report)
            self.lifecycle.advance(Trigger.GAVE_UP)
        else:
            await self._serve(worker)

    async def _recover(self, worker: WorkerHandle, failure: Failure) -> None:
        self.succession.note_threads(worker)
        incident = await self.examine(worker, failure)
        files_at_exit = OpenFilesAtExit(worker.files.written, time.time())
        written_files = WrittenFiles(worker, await self.store.settled(), self.notebook, incident)
        self.store.note_files_at_exit(files_at_exit)
        successor, incident.state = self._progress.outcome = await self.succession.after(incident)
        if successor and not incident.state.lost_cells:
            await self._ask_successor_about_values(successor, incident)
        if successor:
            incident.state.notes += await warnings_of_short_files(successor, incident)
            incident.state.notes += await written_files.sentences(successor)
        offer = self.offer.make(incident)
        incident.state.notes[:0] = [saved for saved, _ in offer]
        report = self.reporter.conclude(incident)
        incident.state.notes[: len(offer)] = [shown for _, shown in offer]
        self.answers.after_failure(report)
        await self._continue_with(successor)

    async def _ask_successor_about_values(self, worker: WorkerHandle, incident: Incident) -> None:
        """The failed worker may have been unable to describe its variables. Its successor can describe them
        as they were before the cell."""
        place = incident.place
        if incident.memory and incident.memory.largest_before_cell:
            incident.memory.largest = await worker.process.ask(LargestValues(), 2) or []
        elif place and not incident.values and (place.cell, place.function) == (incident.cell, "<module>"):
            question = UntouchedValues(place.source, self.notebook.source_before(place))
            incident.values = await worker.process.ask(question, 1) or []
            incident.values_before_cell = bool(incident.values)

    async def _refresh(self, old: WorkerHandle, obstacle: str) -> None:
        snapshot = await self.store.settled()
        if snapshot and snapshot.taken.gpu and snapshot.taken.gpu.failure and self.offer.has_the_last_whole_gpu_copies:
            await self._rescue(old)
            return
        obstacle = obstacle or self.store.why_behind or ("" if snapshot else self.store.why_none)
        if snapshot and not obstacle and self.store.state_of(snapshot).lost_cells:
            obstacle = "the snapshot lacks the latest cells"
        if snapshot and not obstacle:
            source, state = source_for_a_move(self.store, snapshot, worker_is_healthy=True)
            try:
                self._progress.outcome = Outcome(await self.succession.move(source, state, old), state)
            except Exception as error:
                obstacle = why_it_failed(error)
        lines = []
        if obstacle and old.process.exited.done():  # it had already made way
            await self.starter.end_all_but()
            self._progress.outcome = await self.succession.from_snapshot()
            lines = [plain(f"The move failed: {obstacle}.")]
        assert self._progress.outcome
        successor, state = self._progress.outcome
        if successor is old:
            lines = [plain(f"Nothing was moved: {obstacle}. The kernel and its variables are as they were.")]
            if not self.store.is_on:
                self.store.drop(snapshot, self.store.why_none)
        else:
            lines += text.state_lines(state)
        self.answers.after_withheld_cell(lines, has_new_worker=successor is not old)
        await self._continue_with(successor)

    async def _rescue(self, old: WorkerHandle) -> None:
        await self.store.settled()
        lines = [plain(f"There is no checkpoint to rescue: {self.offer.why_none}.")]
        if self.offer.checkpoint and self.answers.has_cell_in_a_subshell():
            lines = [plain("Nothing was changed: a cell is running in a subshell, and the rescue would end it.")]
        elif checkpoint := self.offer.checkpoint:
            lines = await self._return_to(checkpoint, old)
        assert self._progress.outcome
        self.answers.after_withheld_cell(lines, has_new_worker=self._progress.outcome.worker is not old)
        await self._continue_with(self._progress.outcome.worker)

    async def _return_to(self, checkpoint: Snapshot, old: WorkerHandle) -> list[str]:
        """Returns what to show."""
        newer = await changed_since(checkpoint.taken.began, old, self.notebook, _NEWER_THAN_THE_CHECKPOINT)
        began = time.time()
        try:
            worker, state = self._progress.outcome = await self.succession.rescue(checkpoint, old)
        except Exception as error:
            failed = f"The rescue failed: {why_it_failed(error)}."
            if old.process.exited.done():  # it had already made way
                await self.starter.end_all_but()
                self._progress.outcome = await self.succession.from_snapshot()
                return [plain(failed), *text.state_lines(self._progress.outcome.state)]
            await self.starter.end_all_but(old)
            written = await changed_since(began, old, self.notebook, _WRITTEN_IN_LEAVING)
            return [plain(" ".join([failed, "The kernel and its variables are as they were.", *written]))]
        assert worker
        state.notes += newer + await changed_since(began, worker, self.notebook, _WRITTEN_IN_LEAVING)
        return self.offer.use_up(checkpoint, state)

    async def _continue_with(self, successor: WorkerHandle | None) -> None:
        self._progress.is_answered = True
        await self.starter.end_all_but(successor)
        if successor:
            await self._serve(successor)
        else:
            self.lifecycle.advance(Trigger.FRESH_WORKER_NEEDED)
            await self._start_fresh()

    async def _serve(self, worker: WorkerHandle) -> None:
        self.relay.take_on(worker)
        if worker.has_served:
            worker.process.send(Stay())
        else:
            worker.has_served = True
            await self.debug_session.replay(worker)
        self.lifecycle.advance(Trigger.WORKER_READY)
        self.on_serving(worker)

    async def _finish_plainly(self, why: str) -> None:
        """With the worker that we have, else one from the snapshot, else a fresh one, and with no report."""
        progress = self._progress
        if self.lifecycle.phase is Phase.STARTING:
            await self._break_down(why)
            return
        outcome = progress.outcome
        if outcome is None or (outcome.worker and outcome.worker.process.exited.done()):
            self.relay.pump()
            self.relay.take_on(None)
            await self.starter.end_all_but()
            outcome, progress.is_answered = await self.succession.from_snapshot(), False
        if not progress.is_answered:
            lines = [plain(f"The kernel's process had to be replaced. There is no report, because of {why}.")]
            is_old = outcome.worker is not None and outcome.worker.has_served
            if is_old:
                lines = [plain(f"Nothing was changed, because of {why}.")]
            self.answers.without_report(progress.error_name, lines + text.state_lines(outcome.state), not is_old)
        await self._continue_with(outcome.worker)

    async def _break_down(self, why: str) -> None:
        """The last resort. The next cell starts a fresh worker."""
        lines = [plain(f"The kernel has no variables and could not start, because of {why}. Run a cell to try again.")]
        try:
            self.relay.take_on(None)
            self.succession.forget_state()
            await self.starter.end_all_but()
        finally:
            self.lifecycle.advance(Trigger.GAVE_UP)
            self.answers.after_failed_start({"ename": self._progress.error_name, "evalue": why, "traceback": lines})
