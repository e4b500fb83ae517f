"""Notices that the worker has died, or has parked a thread in its fault handler."""

import asyncio
import time
from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.supervisor.lifecycle import Alarm, Lifecycle
from safe_torch.supervisor.processes.spawning import Pipe, Pipes
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.tasks import Tasks

_SHARE_OF_A_CORE = 0.003
_DUMP_BYTES = 1 << 18


class CrashWatch:
    def __init__(
        self,
        pipes: Pipes,
        lifecycle: Lifecycle,
        tasks: Tasks,
        use_proc: bool,
        pump: Callable[[], None],
        sweep_children: Callable[[], bool],
        on_failure: Callable[[Alarm], None],
    ) -> None:
        self._alarm, self._lifecycle, self._tasks, self._use_proc = pipes.alarm, lifecycle, tasks, use_proc
        self._pump, self._sweep_children, self._on_failure = pump, sweep_children, on_failure
        self._dump = b""
        self._close_look: asyncio.Task[None] | None = None
        self._look_until = 0.0
        loop = asyncio.get_running_loop()
        loop.add_reader(pipes.alarm.read_end, self._on_alarm)
        loop.add_reader(pipes.child_alarm.read_end, self._on_childs_alarm, pipes.child_alarm)

    def follow(self, worker: WorkerHandle) -> None:
        self.take_dump()
        worker.process.exited.add_done_callback(lambda _: self._look())

    def take_dump(self) -> str:
        """What faulthandler wrote."""
        dump, self._dump = self._dump + self._alarm.read(), b""
        return dump.decode(errors="replace")

    async def look(self) -> float:
        """The alarm is the quick way. Polling is for when user code has turned faulthandler off."""
        started = time.thread_time()
        self._look()
        return max(1.0, (time.thread_time() - started) / _SHARE_OF_A_CORE)

    def note_native_text(self, text: str) -> None:
        if "Fatal Python error" in text:  # user code has pointed faulthandler away from our alarm
            self._look_closely()

    def _on_alarm(self) -> None:
        self._dump = (self._dump + self._alarm.read())[:_DUMP_BYTES]
        self._look_closely()

    def _on_childs_alarm(self, alarm: Pipe) -> None:
        alarm.read()  # dumps of several children interleave, so they only wake us
        self._look_closely()

    def _look_closely(self) -> None:
        """A thread parks a moment after its dump begins."""
        self._look_until = time.monotonic() + 0.5
        if self._use_proc and (self._close_look is None or self._close_look.done()):
            self._close_look = self._tasks.start(self._keep_looking())

    async def _keep_looking(self) -> None:
        while self._lifecycle.serving_worker and time.monotonic() < self._look_until:
            self._look()
            await asyncio.sleep(0.003)

    def _look(self) -> None:
        worker = self._lifecycle.serving_worker
        if worker is None:
            return
        if worker.process.exited.done():
            self._pump()  # it may have said that it is leaving
            self._on_failure(Alarm("crash"))
        elif self._use_proc and procfs.parked_threads(worker.pid):
            self._on_failure(Alarm("crash"))
        elif self._use_proc and self._sweep_children():
            self.take_dump()  # a native fork() shares the worker's alarm
