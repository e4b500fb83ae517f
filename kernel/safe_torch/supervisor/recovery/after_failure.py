"""The switch after a failure: examine the worker, roll back, and report."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.questions import LargestValues, UntouchedValues
from safe_torch.supervisor.front.answers import Answers
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.notices import Report
from safe_torch.supervisor.lifecycle import Alarm
from safe_torch.supervisor.processes.process import send_signal
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.blame import Suspicions
from safe_torch.supervisor.recovery.examination import Examiner
from safe_torch.supervisor.recovery.offer import RescueOffer
from safe_torch.supervisor.recovery.query_values import warnings_of_short_files
from safe_torch.supervisor.recovery.routes import Outcome, Routes
from safe_torch.supervisor.recovery.switch import SwitchProgress
from safe_torch.supervisor.recovery.written_files import WrittenFiles
from safe_torch.supervisor.reporting.reporter import Reporter
from safe_torch.supervisor.snapshots.snapshot import Snapshot


@dataclass
class Recovery:
    routes: Routes
    examiner: Examiner
    notebook: Notebook
    offer: RescueOffer
    reporter: Reporter
    answers: Answers

    def __post_init__(self) -> None:
        self._store, self._suspicions = self.routes.store, Suspicions()
        self.routes.on_new_process.add(self._suspicions.note_new_process)

    async def run(self, failure: Alarm, worker: WorkerHandle, progress: SwitchProgress) -> None:
        with contextlib.ExitStack() as holding:
            if failure.kind == "out_of_memory":
                _stop_the_leak(worker, holding)
            await self._recover(failure, worker, progress, holding.close)

    async def _recover(
        self, failure: Alarm, worker: WorkerHandle, progress: SwitchProgress, resume_children: Callable[[], None]
    ) -> None:
        failed_at = time.monotonic()
        self._suspicions.note_threads(worker.pid, self._store.newest)
        incident, failed_copy, why_no_copy = await self.examiner.examine_and_copy(worker, failure)
        try:
            files = OpenFilesAtExit(worker.files.written, time.time())
            snapshot = await self._store.wait_for_pending()
            written_files = WrittenFiles(worker, snapshot, self.notebook, incident)
            self.offer.make(incident, failed_copy or why_no_copy, failed_at)
        except BaseException:
            if failed_copy:
                failed_copy.kill()
            raise
        self._store.note_files_at_exit(files)
        successor, incident.state = progress.outcome = await self._roll_back(snapshot, incident, resume_children)
        if successor and not incident.state.lost_cells:
            await self._ask_successor_about_values(successor, incident)
        if successor:
            incident.state.notes += await warnings_of_short_files(successor, incident)
            incident.state.notes += await written_files.sentences(successor)
        report = self.reporter.conclude(incident)
        self.offer.add_to(incident)  # after it was saved: the offer holds values, and ends with this kernel
        self.answers.after_failure(report, then_debug=bool(successor and successor.debugs_failures))

    async def report_failed_start(self, worker: WorkerHandle | None, error: Exception) -> Report:
        incident = await self.examiner.examine(worker, Alarm("crash")) if worker else Incident("exit")
        incident.activity = "start-up"
        if isinstance(error, OSError):
            incident.last_words.append(str(error))
        return self.reporter.conclude(incident)

    async def _roll_back(
        self, snapshot: Snapshot | None, incident: Incident, resume_children: Callable[[], None]
    ) -> Outcome:
        self._suspicions.note_death(incident, self.notebook.next_count)
        if self._suspicions.is_hopeless:
            for each in snapshot.lineage()[::-1] if snapshot else ():
                self._store.drop(each, "the kernel kept dying by itself after each rollback")
        if snapshot is None or self._suspicions.is_hopeless:
            return await self.routes.roll_back()
        blame = self._suspicions.blame(snapshot, incident)
        await self.routes.orphans.end_those_after(snapshot, incident.kind)
        resume_children()
        return await self.routes.roll_back(blame, self._suspicions.reason_to_move(incident))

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


def _stop_the_leak(worker: WorkerHandle, holding: contextlib.ExitStack) -> None:
    """It may be in a child, which would use up the margin if it ran again before the cell's children are ended."""
    worker.process.signal(signal.SIGSTOP)
    for pid in procfs.descendants(worker.pid):
        if (status := procfs.stat(pid)) and status.state != "T":
            send_signal(pid, signal.SIGSTOP)
            holding.callback(send_signal, pid, signal.SIGCONT)
