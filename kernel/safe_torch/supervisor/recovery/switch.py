"""The frame round every change of worker: the start, a recovery, and what `%safe` asks for.

Invariant: a switch ends with a worker serving or with the phase BROKEN, and with every request that the old worker
left open answered. That holds after an error of our own too: one handler stands round them all.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from safe_torch.base.incident import State
from safe_torch.base.words import plain
from safe_torch.protocol.messages import Stay
from safe_torch.report import parts, text
from safe_torch.supervisor.front.answers import Answers
from safe_torch.supervisor.front.notices import Report
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.lifecycle import Lifecycle, Phase, Trigger
from safe_torch.supervisor.processes.process import ProcessFailed
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.routes import Outcome, Routes
from safe_torch.supervisor.tasks import Hook, Tasks, internal_error


@dataclass
class SwitchProgress:
    """How far a switch has come, which is what the handler needs to finish it."""

    error_name: str = parts.ERROR_NAMES["crash"]
    outcome: Outcome | None = None  # the best worker known so far
    is_answered: bool = False


# Sets the outcome, and answers the open requests.
Work = Callable[[WorkerHandle, SwitchProgress], Awaitable[None]]


@dataclass
class Switch:
    lifecycle: Lifecycle
    tasks: Tasks
    relay: Relay
    answers: Answers
    routes: Routes
    prepare_worker: Callable[[WorkerHandle], Awaitable[None]]  # before its first request
    report_failed_start: Callable[[WorkerHandle | None, Exception], Awaitable[Report]]

    def __post_init__(self) -> None:
        self.on_serving: Hook[[WorkerHandle]] = Hook()
        self._workers = self.routes.workers
        self._task: asyncio.Task[None] | None = None
        self._progress = SwitchProgress()

    def start(self) -> None:
        self._begin(Trigger.FRESH_WORKER_NEEDED, SwitchProgress(), self._start_fresh)

    def from_failed_worker(self, error_name: str, work: Work) -> None:
        if worker := self.lifecycle.serving_worker:
            self._replace(worker, SwitchProgress(error_name), work)

    def from_healthy_worker(self, work: Work) -> None:
        if worker := self.lifecycle.serving_worker:
            self._replace(worker, SwitchProgress(outcome=Outcome(worker, State("untouched"))), work)
        elif self.lifecycle.phase is Phase.CLOSING and self.lifecycle.worker:
            self.decline(self.lifecycle.worker, "the shutdown")

    def decline(self, worker: WorkerHandle, why: str) -> None:
        """For a healthy worker whose switch could not begin."""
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
        await self._workers.end_all_but(worker)
        worker.process.send(Stay())
        return worker

    def _replace(self, worker: WorkerHandle, progress: SwitchProgress, work: Work) -> None:
        async def work_and_continue() -> None:
            await work(worker, progress)
            progress.is_answered = True
            assert progress.outcome
            await self._continue_with(progress.outcome.worker)

        self._begin(Trigger.REPLACEMENT_BEGUN, progress, work_and_continue)

    def _begin(self, trigger: Trigger, progress: SwitchProgress, work: Callable[[], Awaitable[None]]) -> None:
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
            worker = self._workers.spawn()
            self.relay.take_on(worker)  # a start-up file may print more than the journal holds
            self._workers.order_start(worker, awaits_move=False)
            await worker.connect()
            await worker.until_ready()
        except (ProcessFailed, OSError) as failure:
            report = await self.report_failed_start(worker, failure)
            self.answers.after_failed_start(report.error, report)
            self.lifecycle.advance(Trigger.GAVE_UP)
        else:
            await self._serve(worker)

    async def _continue_with(self, successor: WorkerHandle | None) -> None:
        await self._workers.end_all_but(successor)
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
            await self.prepare_worker(worker)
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
            await self._workers.end_all_but()
            outcome, progress.is_answered = await self.routes.roll_back(), False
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
            self.routes.forget_state()
            await self._workers.end_all_but()
        finally:
            self.lifecycle.advance(Trigger.GAVE_UP)
            self.answers.after_failed_start({"ename": self._progress.error_name, "evalue": why, "traceback": lines})
