"""Gathers the evidence from a worker that has died or must die, and leaves it dead."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from safe_torch.base import frames, linux, parking, procfs
from safe_torch.base.incident import Child, Incident, Thread
from safe_torch.evidence import imports, memory, parked, stacks, waits
from safe_torch.evidence.logs.faulthandler import is_part_of_dump, read_dump
from safe_torch.protocol.questions import LargestValues
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.lifecycle import Failure
from safe_torch.supervisor.processes.process import UNKNOWN_STATUS, signal_name
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery import query_values
from safe_torch.supervisor.reporting.inspector import Inspector, Method
from safe_torch.supervisor.tasks import internal_error
from safe_torch.supervisor.watch.locator import helpers_of
from safe_torch.supervisor.watch.memory_guard import MemoryGuard

_ACTIVITIES = {
    "execute_request": "cell",
    "complete_request": "completion",
    "inspect_request": "inspection",
    "comm_msg": "widget callback",
    "comm_open": "widget callback",
    "comm_close": "widget callback",
}
_EXIT_SECONDS = 2.0
_MOST_WORDS = 60
_SUSPECT_CELLS = 2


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

    async def examine(self, worker: WorkerHandle, failure: Failure) -> Incident:
        return await _Examination(self, worker, failure).run()


class _Examination:
    def __init__(self, examiner: Examiner, worker: WorkerHandle, failure: Failure) -> None:
        self._examiner, self._worker, self._proof = examiner, worker, failure.waits
        self._waits: dict[int, waits.Wait | None] = {}
        self._incident = Incident(failure.kind, snapshot_timeout=failure.snapshot_timeout)
        self._has_proc = examiner.use_proc
        self._cell_thread = worker.pid
        self._abort_message = ""

    async def run(self) -> Incident:
        examiner, worker, incident = self._examiner, self._worker, self._incident
        found = await self._freeze()
        examiner.relay.pump()
        examiner.relay.take_on(None)
        self._note_request(examiner.ledger.foreground())
        incident.memory = examiner.memory_guard.measurements(worker) if self._has_proc else None
        try:
            if self._has_proc and not worker.process.exited.done() and procfs.is_alive(worker.pid):
                await self._examine(found)
        except Exception as error:
            incident.gaps.append(f"some evidence, because of {internal_error(error)}")
        died_by_itself = worker.process.exited.done() or not (found or incident.kind != "crash")
        if not worker.process.exited.done():
            worker.files.look(worker.pid)  # again, because it has run since
        await worker.end()
        examiner.relay.pump()
        if incident.kind in ("crash", "exit"):
            self._read_status_and_dump(died_by_itself)
            if died_by_itself or not incident.last_words:
                self._note_last_words()
        else:
            examiner.take_dump()  # of a thread that we parked ourselves
        if incident.activity == "cell":
            incident.warnings = query_values.numpy_warnings(examiner.relay.printed.text)
        examiner.inspector.annotate(incident.threads, worker, self._cell_thread)
        self._note_suspects()
        return incident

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
        words = self._incident.last_words = lines[-_MOST_WORDS:]
        if self._abort_message and not any(self._abort_message in line for line in words):
            words.append(self._abort_message)

    async def _freeze(self) -> parked.Parked | None:
        if not self._has_proc or self._worker.process.exited.done():
            return None
        found = parked.read(self._worker.pid)
        self._waits = waits.of_process(self._worker.pid, self._worker.gil)  # stopping it disturbs them
        await query_values.until_stopped(self._worker)
        self._worker.files.look(self._worker.pid)
        return found

    def _note_request(self, request: Request | None) -> None:
        if request and request.replied:
            request = None
        self._incident.activity = _ACTIVITIES.get(request.kind, "idle") if request else "idle"
        self._incident.cell = request.count if request else None
        self._cell_thread = self._worker.thread_of(request.subshell if request else None)

    async def _examine(self, found: parked.Parked | None) -> None:
        incident, pid = self._incident, self._worker.pid
        incident.libraries = procfs.Maps.of(pid).libraries
        if incident.memory:
            incident.memory.address_space_limit = memory.address_space_limit(pid)
        methods: tuple[Method, ...] = ("attach", "passive", "native")
        if found:
            incident.kind = "exit" if found.signum == parking.EXIT else "crash"
            incident.signal = signal_name(found.signum) if incident.kind == "crash" else ""
            incident.fault, self._abort_message = found.fault, found.abort_message
        if incident.kind == "out_of_memory" or (incident.fault and incident.fault.region == "stack_guard"):
            methods = methods[1:]  # pystack needs memory, and many seconds for 100,000 frames
        read = await self._examiner.inspector.threads_of(pid, methods, found.registers if found else None)
        incident.threads, incident.unwound_by = read.threads, read.method
        incident.gaps = read.gaps + (found.gaps if found else [])
        await self._mark_culprits(found)
        if incident.kind == "crash":
            self._examiner.relay.pump()
            self._note_last_words()  # before the process runs again, and perhaps says more
        await self._ask_about_values()
        if self._can_be_left_running(found):
            self._worker.process.signal(signal.SIGCONT)
            await self._examiner.fetch_from_gpu(self._worker)
        if incident.kind == "exit" and found:
            await self._let_exit(found)

    async def _mark_culprits(self, found: parked.Parked | None) -> None:
        incident, pid = self._incident, self._worker.pid
        for child in {process for process, _ in self._proof} - {pid}:
            for thread in await self._examiner.inspector.look_at(child):
                thread.process = child
                incident.threads.append(thread)
            incident.child = Child(child, procfs.is_fork_of(child, pid))
        present = {(thread.process or pid, thread.id) for thread in incident.threads}
        blamed = [(pid, found.thread_id)] if found else list(self._proof) or [(pid, self._cell_thread)]
        holder = self._worker.gil.holder(pid) if self._worker.gil and incident.kind == "forced_stop" else None
        if holder and holder[0] not in self._worker.kernel_threads:  # it may be what keeps the cell from running
            blamed = list(dict.fromkeys([(pid, holder[0]), *(blamed if incident.activity != "idle" else [])]))
        incident.threads += [Thread(n, process=None if p == pid else p) for p, n in blamed if (p, n) not in present]
        for thread in incident.threads:
            key = (thread.process or pid, thread.id)
            thread.culprit = key in blamed
            if wait := self._waits.get(thread.id) if incident.kind == "forced_stop" else self._proof.get(key):
                wait.note_on(thread)
        if incident.kind == "forced_stop":
            incident.helpers = helpers_of(self._worker, incident.threads, self._cell_thread)

    async def _ask_about_values(self) -> None:
        incident, worker = self._incident, self._worker
        if incident.activity == "idle":
            return
        if incident.kind == "out_of_memory" and incident.memory:
            worker.process.signal(signal.SIGCONT)
            answer = await worker.process.ask(LargestValues(), self._examiner.memory_guard.seconds_to_spare())
            incident.memory.largest = answer or []
            incident.memory.largest_before_cell = answer is None
        else:
            incident.values = await query_values.values_on_line(worker, incident, self._cell_thread, self._waits)

    def _can_be_left_running(self, found: parked.Parked | None) -> bool:
        """Whether the cell will get no further, and the GIL is free for the worker to answer."""
        worker = self._worker
        holder = worker.gil.holder(worker.pid) if worker.gil else None
        if holder and any(thread.culprit and thread.id == holder[0] for thread in self._incident.threads):
            return False
        if found is None:
            return self._incident.kind == "deadlock"
        wait = self._waits.get(self._cell_thread)
        waits_for_good = wait is not None and wait.kind != "gil" and not wait.timed  # as it does for autograd's threads
        return found.thread_id == self._cell_thread or self._incident.activity == "idle" or waits_for_good

    async def _let_exit(self, found: parked.Parked) -> None:
        """Only so do we learn the status, and get what a Fortran runtime still holds in its buffers."""
        self._worker.process.signal(signal.SIGCONT)
        linux.signal_thread(self._worker.pid, found.thread_id, parking.WAKE)
        await asyncio.wait([self._worker.process.exited], timeout=_EXIT_SECONDS)

    def _read_status_and_dump(self, died_by_itself: bool) -> None:
        """What needs no living process: the exit status and faulthandler's dump."""
        incident, exited = self._incident, self._worker.process.exited
        dump = self._examiner.take_dump()
        if died_by_itself and exited.done():
            if exited.result() == UNKNOWN_STATUS:
                incident.signal = incident.signal or read_dump(dump)[0]
            elif exited.result() >= 0:
                incident.kind, incident.exit_status = "exit", exited.result()
            elif incident.kind == "crash":
                incident.signal = incident.signal or signal_name(-exited.result())
        if not incident.threads:
            incident.gaps.append(self._why_no_stack())
        if not any(frame.python for thread in incident.threads for frame in thread.frames):
            text = self._examiner.relay.native.tail.text
            with contextlib.suppress(ValueError):
                dump = dump or text[text.rindex("Fatal Python error") :]
            self._add_python_frames(read_dump(dump)[1])
        if not incident.threads and incident.activity == "cell" and (statement := self._examiner.notebook.statement):
            incident.threads.append(Thread(self._cell_thread, frames=[statement], runs_cell=True))
            incident.gaps[-1] += ". The line shown is where the running top-level statement begins"

    def _why_no_stack(self) -> str:
        if not self._has_proc:
            return "native frames, which need Linux's /proc (SafeTorch.use_proc)"
        if self._incident.signal == "SIGKILL":
            return "the stack, because SIGKILL ends a process at once"
        if not procfs.shows_signal_masks():
            return "native frames, because this system cannot show a crashed thread (see `safe-torch doctor`)"
        return "the stack, because the process ended without running Safe Torch's handler"

    def _add_python_frames(self, dumped: list[Thread]) -> None:
        culprit = self._incident.culprit
        for thread in dumped:
            thread.runs_cell = any(frame.function == "dispatch_shell" for frame in thread.frames)
            if thread.culprit and culprit:
                culprit.frames = stacks.merge(culprit.frames, [thread.frames])
            else:
                self._incident.threads.append(thread)
