"""One attempt at a move: follows both ends, and says which step is to blame if one crashes or hangs."""

import asyncio
import time
from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.evidence import waits
from safe_torch.protocol.messages import Reply
from safe_torch.protocol.moves import MoveProgress, OtherEndLeft, Sent
from safe_torch.protocol.steps import BETWEEN_STEPS, Step
from safe_torch.supervisor.processes.process import Process, ProcessFailed

_LONGEST_IMPORT = 40  # times the timeout
_DOING = {"import": "importing it", "survey": "looking through the modules", "walk": "looking through the variables"}


class StepFailed(ProcessFailed):
    def __init__(self, reason: str, step: Step) -> None:
        super().__init__(reason)
        self.step = step


class End:
    def __init__(self, process: Process, doing: str) -> None:
        self.process, self._doing = process, doing
        self.step, self.size = BETWEEN_STEPS, 0
        self.heard = self._last_message = time.monotonic()
        self._cpu_ticks = 0

    async def follow(self) -> Reply:
        try:
            while isinstance(reply := await self.process.receive(), MoveProgress | OtherEndLeft):
                self.step = reply.step if isinstance(reply, MoveProgress) else BETWEEN_STEPS
                self.size = reply.size if isinstance(reply, MoveProgress) else self.size
                self.heard = self._last_message = time.monotonic()
        except ProcessFailed as failure:
            raise self.blame(str(failure)) from None
        return reply

    def count_a_working_import(self, timeout: float) -> None:
        """An import cannot report its progress. It is stuck only if it waits, with no timeout, and nothing runs."""
        if self.step.kind != "import" or time.monotonic() - self._last_message > _LONGEST_IMPORT * timeout:
            return
        pid = self.process.pid
        statuses = map(procfs.stat, [pid, *procfs.descendants(pid)])
        before, self._cpu_ticks = self._cpu_ticks, sum(status.cpu_ticks for status in statuses if status)
        wait = waits.of_thread(pid, pid, procfs.thread_ids(pid), None)
        if self._cpu_ticks != before or wait is None or wait.timed:
            self.heard = time.monotonic()

    def is_blocked_on(self, stream: str) -> bool:
        pid = self.process.pid
        call = procfs.system_call(pid, pid)
        return bool(call and call.arguments and procfs.descriptor_target(pid, call.arguments[0]) == stream)

    def blame(self, reason: str) -> ProcessFailed:
        words = f"{_DOING.get(self.step.kind, self._doing)} failed: {reason}"
        return StepFailed(words, self.step) if self.step.kind else ProcessFailed(words)


async def follow_both(sender: End, receiver: End, stream: str, timeout: float, meanwhile: Callable[[], None]) -> Sent:
    sending, receiving = tasks = [asyncio.create_task(end.follow()) for end in (sender, receiver)]
    try:
        while not (sending.done() and receiving.done()):
            for task in (await asyncio.wait(tasks, timeout=0.1, return_when=asyncio.FIRST_EXCEPTION))[0]:
                task.result()
            meanwhile()
            receiver.count_a_working_import(timeout)
            if time.monotonic() - max(sender.heard, receiver.heard) > timeout:
                stuck = receiver if sending.done() or sender.is_blocked_on(stream) else sender
                raise stuck.blame(f"it hung for {timeout:g} s")
        sent = sending.result()
        assert isinstance(sent, Sent)
        return sent
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
