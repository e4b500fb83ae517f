"""Gathers the evidence from a worker that has died or must die, and leaves it dead."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from safe_torch.base import complaints, frames, procfs
from safe_torch.base.incident import Incident, Thread
from safe_torch.evidence import imports, memory, parked
from safe_torch.evidence.logs.faulthandler import is_part_of_dump
from safe_torch.examine import examination
from safe_torch.examine.copying import CopyFailed
from safe_torch.examine.examination import Examination
from safe_torch.examine.unwinding import Method
from safe_torch.protocol.link import descriptor_pair
from safe_torch.protocol.messages import Dormant
from safe_torch.protocol.questions import AGENT
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.lifecycle import Alarm
from safe_torch.supervisor.processes.process import Process, ProcessFailed, send_signal
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery import query_values
from safe_torch.supervisor.reporting.inspector import Inspector
from safe_torch.supervisor.tasks import internal_error
from safe_torch.supervisor.watch.locator import helpers_of
from safe_torch.supervisor.watch.memory_guard import MemoryGuard

Examine = Callable[[WorkerHandle, Alarm], Awaitable[Incident]]

_ACTIVITIES = {
    "execute_request": "cell",
    "complete_request": "completion",
    "inspect_request": "inspection",
    "comm_msg": "widget callback",
    "comm_open": "widget callback",
    "comm_close": "widget callback",
}
_STOPPING_SECONDS, _EXIT_SECONDS, _LETTING_GO_SECONDS = 0.5, 2.0, 5.0
_METHODS: tuple[Method, ...] = ("attach", "passive", "native")
_MOST_WORDS = 60
_SUSPECT_CELLS = 2
# Near a real limit, looking must not be what reaches it: with `memory.oom.group` the system then kills everything.
_ROOM_FOR_PYSTACK, _ROOM_FOR_A_COPY, _LAST_ROOM = 160 << 20, 48 << 20, 12 << 20
_ROOM_CHECK_SECONDS = 0.003


class Examined(NamedTuple):
    incident: Incident
    copy: Process | None  # dormant, and holding nothing open
    why_no_copy: str  # it can follow "because"


@dataclass
class Examiner:
    use_proc: bool
    ledger: Ledger
    relay: Relay
    notebook: Notebook
    inspector: Inspector
    memory_guard: MemoryGuard
    take_dump: Callable[[], str]
    fetch_from_gpu: Callable[[WorkerHandle], Awaitable[None]]

    async def examine(self, worker: WorkerHandle, failure: Alarm) -> Incident:
        """For a worker that was starting or leaving, and has no variables worth a copy."""
        return (await _WorkerExamination(self, worker, failure, wants_copy=False).run()).incident

    async def examine_and_copy(self, worker: WorkerHandle, failure: Alarm) -> Examined:
        steps = _WorkerExamination(self, worker, failure, wants_copy=True)
        try:
            return await steps.run()
        except BaseException:
            if steps.copy:
                steps.copy.kill()
            raise


class _WorkerExamination:
    def __init__(self, examiner: Examiner, worker: WorkerHandle, failure: Alarm, wants_copy: bool) -> None:
        self._examiner, self._worker, self._proof, self._wants_copy = examiner, worker, failure.waits, wants_copy
        self._incident = Incident(failure.kind, snapshot_timeout=failure.snapshot_timeout)
        self._cell_thread = worker.pid
        self._agent = next((n for n in procfs.thread_ids(worker.pid) if worker.thread_names.get(n) == AGENT), 0)
        self._parked: parked.Parked | None = None
        self.copy: Process | None = None
        self._why_no_copy = ""

    async def run(self) -> Examined:
        if self._incident.kind != "out_of_memory":
            return await self._run()
        earlier = {*procfs.children(os.getpid()), *procfs.descendants(self._worker.pid)}
        guarding = asyncio.create_task(self._keep_within_memory(earlier))
        try:
            return await self._run()
        finally:
            guarding.cancel()

    async def _run(self) -> Examined:
        examiner, worker, incident = self._examiner, self._worker, self._incident
        incident.memory = examiner.memory_guard.measurements(worker) if examiner.use_proc else None
        self._note_request()
        try:
            if examiner.use_proc and not worker.process.exited.done() and procfs.is_alive(worker.pid):
                await self._examine_alive()
        except Exception as error:
            why = internal_error(error)
            incident.gaps.append(f"some evidence, because of {why}")
            self._why_no_copy = f"there was {why}"
        examiner.relay.take_on(None)
        died_by_itself = worker.process.exited.done() or not (self._parked or incident.kind != "crash")
        if not worker.process.exited.done():
            worker.files.look(worker.pid)  # again, in case it has run since
        await worker.end()
        examiner.relay.pump()
        if incident.kind in ("crash", "exit"):
            self._read_status_and_dump(died_by_itself)
            if died_by_itself or not (self._parked and incident.kind == "crash"):
                self._note_last_words()
        if incident.activity == "cell":
            incident.warnings = query_values.numpy_warnings(examiner.relay.printed.text)
        examiner.inspector.annotate(incident.threads, worker, self._cell_thread)
        self._note_suspects()
        incident.is_kept = self.copy is not None
        return Examined(incident, self.copy, "" if self.copy else self._why_no_copy or self._why_it_is_gone())

    async def _keep_within_memory(self, earlier: set[int]) -> None:
        """Ends the unwinder and the copies, if they come close to the limit."""
        while True:
            await asyncio.sleep(_ROOM_CHECK_SECONDS)
            if self._examiner.memory_guard.room() < _LAST_ROOM:
                for pid in set(procfs.children(os.getpid())) - earlier:
                    send_signal(pid, signal.SIGKILL)

    async def _examine_alive(self) -> None:
        examiner, worker, incident = self._examiner, self._worker, self._incident
        steps = Examination(examiner.inspector, worker.pid, incident, worker.gil, self._proof)
        self._parked, is_copied = steps.parked, False
        if incident.kind == "crash":
            self._note_last_words()
        try:
            async with asyncio.TaskGroup() as together:
                if steps.parked:  # the unwinder can start up meanwhile, as it is known whom to blame
                    together.create_task(steps.read_stacks(_METHODS, self._blamed(steps), once_stopped=True))
                is_copied = await self._freeze(steps)
                self._note_request()  # again: a cell can end while another thread fails
                examiner.relay.take_on(None)
                if incident.kind == "out_of_memory" and is_copied and examiner.memory_guard.room() < _ROOM_FOR_PYSTACK:
                    await steps.read_stacks(("native",), self._blamed(steps))  # the copy has the Python frames
                    incident.gaps.append("Python frames of other threads, because memory was too short to read them")
                elif not steps.parked:
                    together.create_task(steps.read_stacks(_METHODS, self._blamed(steps)))
                if is_copied:
                    await self._question_copy(steps, self._blamed(steps))
            await steps.read_account()
        finally:
            steps.copying.close(keep=self.copy is not None)
        if incident.memory:
            incident.memory.address_space_limit = memory.address_space_limit(worker.pid)
            incident.memory.largest = steps.account.largest or []
            incident.memory.largest_before_cell = incident.kind == "out_of_memory" and steps.account.largest is None
        if incident.kind == "forced_stop":
            incident.helpers = helpers_of(worker, incident.threads, self._cell_thread)
        if incident.kind == "crash" and (self.copy or not is_copied):  # a copy that died may have spoken too
            examiner.relay.pump()
            self._note_last_words()  # again, for what came through another process
        await self._fetch_from_gpu(steps)
        if incident.kind == "exit" and steps.parked:
            self._resume_for(steps, steps.parked.thread_id)
            steps.let_exit()
            await asyncio.wait([worker.process.exited], timeout=_EXIT_SECONDS)

    async def _freeze(self, steps: Examination) -> bool:
        """Leaves the worker stopped. Says whether it was copied first."""
        worker, seconds = self._worker, examination.GIL_SECONDS
        try:
            if self._incident.snapshot_timeout is not None:
                raise CopyFailed("the process was stuck in taking a snapshot")
            if not (self._wants_copy and self._agent):
                raise CopyFailed("the process was not ready to be copied")
            taker, guard = self._spare_thread(steps), self._examiner.memory_guard
            if self._incident.kind == "out_of_memory":
                if guard.room() < _ROOM_FOR_A_COPY:
                    raise CopyFailed("there was no memory left for a copy")
                seconds = min(seconds, guard.seconds_to_spare() / 2)
                worker.process.signal(signal.SIGCONT)
            await steps.make_copy(self._agent, taker, seconds)
            return True
        except CopyFailed as obstacle:
            self._why_no_copy = str(obstacle)
            return False
        finally:
            worker.process.signal(signal.SIGSTOP)
            await steps.runner.until(lambda: parked.is_stopped(worker.pid), _STOPPING_SECONDS)
            worker.files.look(worker.pid)

    def _spare_thread(self, steps: Examination) -> int:
        """One of the kernel's that is at rest. It keeps the GIL for good, and the agent may yet have to answer."""
        worker = self._worker
        idle = (n for n, wait in steps.waits.items() if wait and wait.kind != "gil" and n != steps.gil_holder)
        spare = (n for n in idle if n in worker.kernel_threads and not worker.thread_names[n].startswith("subshell-"))
        return next((n for n in spare if n != self._agent and steps.can_reach(n)), self._agent)

    def _blamed(self, steps: Examination) -> list[int]:
        blamed, holder = steps.blamed(self._cell_thread), steps.gil_holder
        if self._incident.kind == "forced_stop" and holder and holder not in self._worker.kernel_threads:
            # It may be what keeps the cell from running.
            return list(dict.fromkeys([holder, *(blamed if self._incident.activity != "idle" else [])]))
        return blamed

    async def _question_copy(self, steps: Examination, blamed: list[int]) -> None:
        threads = [*blamed, self._cell_thread]
        if self._incident.activity == "idle":
            self._why_no_copy = "no cell was running"
            with contextlib.suppress(CopyFailed):
                await steps.question_copy(blamed)
            return
        ours, theirs = descriptor_pair()
        copy = Process(ours, self._examiner.inspector.reaper)
        try:
            try:
                await steps.question_copy(threads, theirs)
            finally:
                os.close(theirs)
            copy.identify(steps.copying.pid)
            await copy.expect(Dormant, _LETTING_GO_SECONDS)
            self.copy = copy
        except CopyFailed as obstacle:
            self._why_no_copy = str(obstacle)
        except ProcessFailed as failure:
            self._why_no_copy = f"the process was too damaged to be kept ({failure})"
        finally:
            if not self.copy:
                copy.kill()

    async def _fetch_from_gpu(self, steps: Examination) -> None:
        """Not with a damaged heap, nor where there is no memory to put it in."""
        from safe_torch.diagnosis import is_heap_corruption

        incident = self._incident
        if (
            self._agent
            and (incident.kind in ("deadlock", "forced_stop") or steps.parked)
            and not is_heap_corruption(incident)
        ):
            fetching = asyncio.ensure_future(self._examiner.fetch_from_gpu(self._worker))
            try:
                if not (await asyncio.wait([fetching], timeout=0.005))[0]:  # it has something to ask
                    self._resume_for(steps, self._agent)
                await fetching
            finally:
                fetching.cancel()

    def _resume_for(self, steps: Examination, thread: int) -> None:
        in_python = (each.id for each in self._incident.threads if any(frame.python for frame in each.frames))
        steps.leave_python_to(thread, {*in_python, *self._worker.thread_names})
        self._worker.process.signal(signal.SIGCONT)

    def _note_suspects(self) -> None:
        """The stack shows who noticed a damaged heap. Whoever damaged it has already returned."""
        from safe_torch.diagnosis import is_heap_corruption

        incident = self._incident
        if incident.kind == "crash" and (is_heap_corruption(incident) or frames.failed_in_interpreter(incident.stack)):
            cells = [source for _, source in self._examiner.notebook.cells_after(None)]
            code = [incident.place.source if incident.place else "", *reversed(cells[-_SUSPECT_CELLS:])]
            incident.packages_called = imports.packages_called("\n".join(code), cells, incident.libraries)

    def _note_last_words(self) -> None:
        # Python follows a fatal error with every thread's stack, which would push its message out.
        lines = [line for line in self._examiner.relay.native.tail.lines(2000) if not is_part_of_dump(line)]
        words = self._incident.last_words = complaints.last_lines(lines, _MOST_WORDS)
        if self._parked and (message := self._parked.abort_message) and not any(message in line for line in words):
            words.append(message)

    def _note_request(self) -> None:
        self._examiner.relay.pump()
        request = self._examiner.ledger.foreground()
        if request and request.replied:
            request = None
        self._incident.activity = _ACTIVITIES.get(request.kind, "idle") if request else "idle"
        self._incident.cell = request.count if request else None
        self._cell_thread = self._worker.thread_of(request.subshell if request else None)

    def _read_status_and_dump(self, died_by_itself: bool) -> None:
        """What needs no living process: the exit status and faulthandler's dump."""
        incident, exited = self._incident, self._worker.process.exited
        dump, text = self._examiner.take_dump(), self._examiner.relay.native.tail.text
        if died_by_itself and exited.done():
            examination.note_status(incident, exited.result(), dump)
        if not incident.threads:
            no_proc = "native frames, which need Linux's /proc (SafeTorch.use_proc)"
            incident.gaps.append(examination.why_no_stack(incident) if self._examiner.use_proc else no_proc)
        if not dump and (start := text.rfind("Fatal Python error")) >= 0:  # user code had pointed faulthandler there
            dump = text[start:]
        examination.note_dump(incident, dump)
        if not incident.threads and incident.activity == "cell" and (statement := self._examiner.notebook.statement):
            incident.threads.append(Thread(self._cell_thread, frames=[statement], runs_cell=True))
            incident.gaps[-1] += ". The line shown is where the running top-level statement begins"

    def _why_it_is_gone(self) -> str:
        if not self._examiner.use_proc:
            return "copying a process needs Linux's /proc (SafeTorch.use_proc)"
        if self._incident.signal == "SIGKILL":
            return "SIGKILL ends a process at once"
        return "the process ended before it could be copied"
