"""One quiet notice for a cell that is blocked and getting nowhere. It never ends anything."""

import time
from collections.abc import Awaitable, Callable, Sequence

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.evidence import waits
from safe_torch.evidence.activity import Activity
from safe_torch.protocol.questions import AwaitedLockFile, JoinedThread
from safe_torch.report import text
from safe_torch.supervisor.front.ledger import Request
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.reporting.reporter import Reporter
from safe_torch.supervisor.watch.locator import awaited_threads


class StallWatch:
    def __init__(
        self,
        seconds: float,
        publisher: Publisher,
        notices: Notices,
        reporter: Reporter,
        where_it_is: Callable[[WorkerHandle, Request], Awaitable[Incident]],
        excuses: Sequence[Callable[[], bool]],
    ) -> None:
        self._seconds, self._publisher, self._notices, self._reporter = seconds, publisher, notices, reporter
        self._where_it_is, self._excuses = where_it_is, excuses
        self._request: Request | None = None

    def _begin(self, request: Request) -> None:
        self._request, self._notice = request, self._notices.open(request)
        self._last: Activity | None = None
        self._still_since = time.monotonic()
        self._next_look = 0.0

    async def sample(self, worker: WorkerHandle, request: Request, children: list[int]) -> None:
        if not self._seconds:
            return
        if request is not self._request:
            self._begin(request)
        thread = worker.thread_of(request.subshell)
        earlier, now = self._last, Activity.of(worker.pid, thread, children, self._publisher.outputs)
        self._last = now
        is_excused = request.awaits_input or any(excuse() for excuse in self._excuses)
        if is_excused or (earlier and now.shows_progress_since(earlier)):
            self._still_since, self._next_look = now.at, 0.0
            self._notice.clear()
            return
        still_for = now.at - self._still_since
        if earlier is None or still_for < max(self._seconds, self._next_look):
            return
        wait = waits.of_thread(worker.pid, thread, procfs.thread_ids(worker.pid), worker.gil)
        if wait is None or (wait.kind == "sleep" and now.wakeups == earlier.wakeups):
            return
        self._next_look = 2 * still_for  # looking costs a process, so look ever less often
        incident = await self._where_it_is(worker, request)
        if _is_deliberate(incident, wait):
            self._notice.clear()
            return
        if wait.kind == "sleep" and (polling := incident.culprit):
            waits.note_lock_file(polling, await worker.process.ask(AwaitedLockFile(thread), 0.5) or "")
            polling.waits_for = "something that it keeps polling for"
        joined = await worker.process.ask(JoinedThread(thread), 0.5) if wait.kind == "lock" else None
        if not worker.process.exited.done():
            latest = [self._reporter.last.incident] if self._reporter.last else []
            incident.findings = self._reporter.findings_for(incident, latest)
            for other in awaited_threads(worker, incident, joined):  # after the findings, since this is no proof
                other.culprit = True
            self._notice.show(text.stall_notice(incident, still_for))


def _is_deliberate(incident: Incident, wait: waits.Wait) -> bool:
    """A sleep that the notebook itself asked for: time.sleep in a loop, or an await on a timer."""
    if incident.place is None:
        return wait.timed
    inner = incident.stack[: next((index for index, frame in enumerate(incident.stack) if frame is incident.place), 0)]
    return wait.kind == "sleep" and all(frame.plumbing or "/libc" in frame.library for frame in inner)
