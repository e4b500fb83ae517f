"""Watches a worker on its way out, for a crash or a proven hang. One that is merely slow is never called hung."""

import asyncio
from collections import deque

from safe_torch.base import parking, procfs
from safe_torch.base.incident import Incident
from safe_torch.evidence import waits
from safe_torch.evidence.activity import Activity
from safe_torch.evidence.endings import UNKNOWN_STATUS
from safe_torch.examine import unwinding
from safe_torch.supervisor.lifecycle import Alarm
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.examination import Examine
from safe_torch.supervisor.reporting.inspector import Inspector
from safe_torch.supervisor.reporting.reporter import Reporter

_ORDINARY_EXIT_SECONDS = 0.8
_LOOK_SECONDS, _LOOKS_COMPARED = 0.2, 6
_EXAMINATION_SECONDS = 2.0  # Jupyter's SIGKILL is on its way


class ExitWatch:
    def __init__(self, use_proc: bool, inspector: Inspector, reporter: Reporter, examine: Examine) -> None:
        self._use_proc, self._inspector, self._reporter, self._examine = use_proc, inspector, reporter, examine
        self._examination: asyncio.Future[Incident] | None = None
        self._unfinished: Incident | None = None
        self._samples: deque[Activity] = deque(maxlen=_LOOKS_COMPARED)
        self._is_stuck = False

    async def leave_word(self, worker: WorkerHandle) -> None:
        """For the next kernel of this notebook, since no front end is listening any more."""
        exited, incident = worker.process.exited, self._unfinished
        if self._examination is None and exited.done() and -exited.result() in parking.FATAL:
            self._examination = asyncio.ensure_future(self._examine(worker, Alarm("crash")))
        if self._examination and (await asyncio.wait([self._examination], timeout=_EXAMINATION_SECONDS))[0]:
            incident = self._examination.result()
            incident.activity = "shutdown"
        elif self._examination or (exited.done() and (exited.result() >= 0 or exited.result() == UNKNOWN_STATUS)):
            return
        elif incident and not self._is_stuck:
            incident.kind = "slow_exit"
        if incident and (path := self._reporter.conclude(incident).path):
            self._reporter.store.mark_unseen(path)

    async def watch(self, worker: WorkerHandle) -> None:
        """Returns when waiting longer is pointless."""
        await asyncio.sleep(_ORDINARY_EXIT_SECONDS)
        judging = asyncio.create_task(self._judge_progress(worker))
        try:
            await self._until_crash_or_proven_hang(worker)
        finally:
            judging.cancel()

    async def _judge_progress(self, worker: WorkerHandle) -> None:
        """Beside the unwinder, which can take seconds."""
        while self._use_proc:
            is_stuck = worker.is_leaving and not self._may_be_working(worker, _waits_of(worker))
            await asyncio.sleep(_LOOK_SECONDS)
            self._is_stuck = is_stuck  # only now, because a worker that is being killed looks busy

    async def _until_crash_or_proven_hang(self, worker: WorkerHandle) -> None:
        while True:
            if self._use_proc and procfs.parked_threads(worker.pid):
                self._examination = asyncio.ensure_future(self._examine(worker, Alarm("crash")))
                await asyncio.shield(self._examination)  # it ends the worker, which ends this watch
                return
            if self._use_proc and worker.is_leaving and await self._is_proven_hang(worker):
                return
            await asyncio.sleep(_LOOK_SECONDS)

    async def _is_proven_hang(self, worker: WorkerHandle) -> bool:
        """An untimed wait in a native exit handler, with no thread or child left that is getting anywhere."""
        before = _waits_of(worker)
        own, known = before.get(worker.pid), self._unfinished
        if known and known.culprit and known.culprit.waits_for == (own.words if own else ""):
            return False
        self._unfinished = await self._capture(worker, own)
        in_exit_handler = any(frame.function in ("exit", "__GI_exit") for frame in self._unfinished.stack)
        is_still = before == _waits_of(worker) and not procfs.children(worker.pid)
        if in_exit_handler and is_still and all(wait and not wait.timed for wait in before.values()):
            self._is_stuck = True
            return True
        return False

    def _may_be_working(self, worker: WorkerHandle, all_waits: dict[int, waits.Wait | None]) -> bool:
        """It has made progress lately, or waits for something that may yet come: a timeout, a child or a socket."""
        children = [pid for pid in procfs.descendants(worker.pid) if not procfs.is_helper(pid)]
        self._samples.append(Activity.of(worker.pid, worker.pid, children, outputs=0))
        own = all_waits.get(worker.pid)
        if own is None or own.timed or children or self._samples[-1].shows_progress_since(self._samples[0]):
            return True
        others = (all_waits.get(thread) for thread in worker.users_threads())
        return any(wait is None or wait.kind in ("sleep", "socket", "gil") for wait in others)

    async def _capture(self, worker: WorkerHandle, wait: waits.Wait | None) -> Incident:
        incident = Incident("exit_hang", activity="shutdown", libraries=procfs.Maps.of(worker.pid).libraries)
        # A running thread's registers can be had only by stopping it for a moment.
        incident.threads, _, _ = await unwinding.threads_of(
            self._inspector, worker.pid, ("passive" if wait else "attach",)
        )
        for thread in incident.threads:
            if thread.id == worker.pid:
                thread.culprit = True
                if wait:
                    wait.note_on(thread)
        self._inspector.annotate(incident.threads, worker)
        return incident


def _waits_of(worker: WorkerHandle) -> dict[int, waits.Wait | None]:
    """Without the kernel's own threads, whose timers free nobody."""
    found = waits.of_process(worker.pid, worker.gil)
    return {number: wait for number, wait in found.items() if number not in worker.kernel_threads}
