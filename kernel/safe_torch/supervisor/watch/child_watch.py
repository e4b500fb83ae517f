"""Reports a crash in one of the user's child processes, and then lets it die of its true signal."""

import asyncio
import functools
import signal
import time
from dataclasses import dataclass

from safe_torch.base import linux, parking, procfs
from safe_torch.base.incident import Child, Incident, State
from safe_torch.evidence import parked, signal_frame
from safe_torch.examine.examination import Examination
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.notices import Notice, Notices, Report
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.lifecycle import Lifecycle
from safe_torch.supervisor.processes.process import Reaper, send_signal
from safe_torch.supervisor.reporting.inspector import Inspector
from safe_torch.supervisor.reporting.reporter import Reporter
from safe_torch.supervisor.tasks import Tasks

_ROLES = {
    "torch/utils/data/_utils/worker.py": "DataLoader worker",
    "loky/process_executor.py": "joblib worker",
    "concurrent/futures/process.py": "process executor's worker",
    "multiprocessing/pool.py": "pool worker",
}
_MOST_REPORTS_PER_CELL = 5


@dataclass
class _Alike:
    report: Report
    notice: Notice | None


@dataclass
class ChildWatch:
    lifecycle: Lifecycle
    ledger: Ledger
    relay: Relay
    reaper: Reaper
    inspector: Inspector
    reporter: Reporter
    notices: Notices
    tasks: Tasks

    def __post_init__(self) -> None:
        self._in_hand: set[int] = set()
        self._one_at_a_time = asyncio.Lock()
        self._seen: dict[tuple[object, ...], _Alike] = {}

    def cell_began(self, request: Request) -> None:
        """Crashes are counted together for as long as one cell runs, or one pause between cells lasts."""
        self._seen.clear()
        request.on_end.append(self._seen.clear)

    def sweep(self) -> bool:
        """Whether any child is parked."""
        for pid in set(self.reaper.users_processes()) - self._in_hand:
            if (found := parked.read(pid)) and not linux.is_watched_by_parent(pid):
                self._in_hand.add(pid)
                task = self.tasks.start(self._handle(pid, found))
                task.add_done_callback(functools.partial(self._let_go, pid))
        return bool(self._in_hand)

    async def _handle(self, pid: int, found: parked.Parked) -> None:
        try:
            if found.signum != parking.EXIT:  # a native fork()'s ordinary exit passes through our handler too
                async with self._one_at_a_time:
                    await self._report(pid, found)
        finally:
            await self._release(pid, found)

    def _let_go(self, pid: int, _: object) -> None:
        self._in_hand.discard(pid)

    async def _report(self, pid: int, found: parked.Parked) -> None:
        request = self.ledger.foreground()
        request = request if request and request.is_cell else None
        signature = _signature(pid, found)
        if alike := self._seen.get(signature):
            assert alike.report.incident.child
            alike.report.incident.child.count += 1
        elif len(self._seen) < _MOST_REPORTS_PER_CELL:
            report = self.reporter.conclude(await self._examine(pid, found, request))
            is_open = request is not None and self.ledger.get(request.id) is not None
            alike = self._seen[signature] = _Alike(report, None)
            if request and is_open:
                alike.notice = self.notices.open(request, lasting=True)
                alike.notice.show(report.lines)
                self.notices.show_details(report, request)
            self.notices.show_in_next_cell(report, shown_in=[request] if request and is_open else [])
            return
        if alike and alike.notice:
            alike.notice.show(alike.report.lines)

    async def _examine(self, pid: int, found: parked.Parked, request: Request | None) -> Incident:
        incident, child = Incident("crash"), Child(pid)
        if worker := self.lifecycle.worker:
            child.forked, child.parent_threads = procfs.is_fork_of(pid, worker.pid), len(worker.users_threads())
        incident.child = child
        incident.activity, incident.cell = ("cell", request.count) if request else ("idle", None)
        steps = Examination(self.inspector, pid, incident, gil=None, proof={}, found=found)
        await steps.read_child(("passive", "native"))
        for thread in incident.threads:
            thread.process = pid
        self.relay.pump()
        self.inspector.annotate(incident.threads)
        if found.signum == signal.SIGABRT:  # other output may be any process's, and says nothing of a fault
            incident.last_words = found.abort_message.splitlines() or self.relay.native.tail.lines(10)
        files = [frame.file for thread in incident.threads for frame in thread.frames]
        child.role = next((role for file in files for ending, role in _ROLES.items() if file.endswith(ending)), "")
        incident.state = State("untouched")
        return incident

    async def _release(self, pid: int, found: parked.Parked) -> None:
        """Our handler resets itself in a child, so the signal, sent again, is fatal as soon as the handler returns."""
        if found.thread_id not in procfs.parked_threads(pid):
            return
        is_still_caught = procfs.is_caught(pid, found.signum)
        if found.signum != parking.EXIT and not is_still_caught:
            linux.signal_thread(pid, found.thread_id, found.signum)
        elif found.frame and found.frame.code > 0:  # a native fork() kept the worker's handler
            signal_frame.block_on_return(pid, found.frame)
        linux.signal_thread(pid, found.thread_id, parking.WAKE)
        born, deadline = procfs.stat(pid), time.monotonic() + 1
        while procfs.is_alive(pid) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        is_same = born and (now := procfs.stat(pid)) and now.born == born.born
        if is_same and is_still_caught and found.signum != parking.EXIT:
            send_signal(pid, signal.SIGKILL)


def _signature(pid: int, found: parked.Parked) -> tuple[object, ...]:
    """The signal and the faulting instruction, wherever its library was loaded."""
    address = found.frame.program_counter if found.frame else 0
    mapping = procfs.Maps.of(pid).at(address)
    where = (mapping.path, address - mapping.start) if mapping else ()
    return found.signum, where, found.abort_message
