"""Has a failed process copy itself, and hears what the copy says.

Invariant: the copy is made while no thread is in the middle of changing Python's objects. Either one of the process's
threads has taken the GIL for us, or its holder will never move again. Nobody gives it back, so from then on no Python
runs in the failed process.
"""

import contextlib
import json
import os
import signal
import socket
from collections.abc import Iterable, Sequence

import msgspec

from safe_torch.base import parking, procfs
from safe_torch.evidence import parked, signal_frame, waits
from safe_torch.examine import describer, requests
from safe_torch.examine.describer import Account
from safe_torch.examine.in_the_copy import Query, peer_of
from safe_torch.examine.requests import Action
from safe_torch.examine.runner import Runner

_CHILD_SECONDS = 30  # a held child goes on by itself, should its examiner die
_FOR_GOOD = 1 << 30
_ANSWER_SECONDS = 2.0  # for a thread to get a processor, on a loaded machine
_CLONE_SECONDS = 20.0  # for page tables of hundreds of gigabytes
_START_SECONDS = 3.0


class CopyFailed(Exception):
    """Its text says why, and can follow "because"."""


class Copying:
    def __init__(self, runner: Runner, pid: int) -> None:
        self._runner, self._pid = runner, pid
        self.registers: dict[int, list[int]] = {}  # of the threads that were held
        self.pid = 0  # the copy's, once it has connected
        self._new: set[int] = set()
        self._closing = contextlib.ExitStack()
        self._connection: socket.socket | None = None

    async def hold(self, thread: int, seconds: int = _CHILD_SECONDS) -> bool:
        """Stops a thread where it is, and notes its registers."""
        if not await self._sleeps_after(thread, Action.HOLD, seconds, _ANSWER_SECONDS):
            return False
        if frame := signal_frame.find(self._pid, thread, parking.REQUEST):
            self.registers[thread] = frame.dwarf_registers
        return True

    async def take_gil(self, gil: waits.GilReader | None, taker: int, stuck: Sequence[int], seconds: float) -> None:
        """A holder that does not hand it over in time is in native code, and is held there."""
        holder = gil.holder(self._pid) if gil else None
        if (holder and holder[0] in stuck) or len(procfs.thread_ids(self._pid)) == 1:
            return
        if await self._sleeps_after(taker, Action.TAKE_GIL, _FOR_GOOD, seconds) or not gil:
            return
        still = {taker, *stuck}
        while await self._runner.until(lambda: gil.holder(self._pid), _ANSWER_SECONDS):
            if holder := gil.holder(self._pid):
                if holder[0] in still:
                    return
                if not await self.hold(holder[0], _FOR_GOOD):
                    raise CopyFailed("the thread that held the GIL could not be stopped")
                still.add(holder[0])  # but it may just have let go

    async def copy(self, thread: int, and_stop: bool) -> None:
        """Returns when the copy exists. With `and_stop`, the process has then stopped itself."""
        self._listener = self._closing.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind("")  # to a name of the system's choice, with no file
        self._listener.listen()
        self._listener.setblocking(False)
        before, seconds = self._processes_nearby(), 0 if and_stop else _CHILD_SECONDS
        if and_stop:
            requests.send(self._pid, thread, Action.COPY, seconds, self._listener.getsockname()[1:])
            await self._runner.until(lambda: parked.is_stopped(self._pid) or self._is_deaf(thread), _CLONE_SECONDS)
        else:
            await self._sleeps_after(thread, Action.COPY, seconds, _CLONE_SECONDS, self._listener.getsockname()[1:])
        self._new = self._processes_nearby() - before
        if not self._new:
            raise CopyFailed("the system refused to copy the process")

    async def ask(self, query: Query, link: int | None = None) -> None:
        """With a link, the copy stays, and goes on over that."""
        await self._runner.until(lambda: self._accept() or not any(map(procfs.is_alive, self._new)), _START_SECONDS)
        if not self._connection:
            raise CopyFailed("the process was too damaged for its copy to start")
        with contextlib.suppress(ConnectionError):  # its death shows in its silence
            socket.send_fds(self._connection, [json.dumps(query).encode()], [] if link is None else [link])

    async def account(self) -> Account | None:
        """As far as the copy got."""
        received = bytearray()

        def has_ended() -> bool:
            try:
                while self._connection and (data := self._connection.recv(1 << 16)):
                    received.extend(data)
            except BlockingIOError:
                return received.endswith(b'"is_whole": true}\n')
            except ConnectionError:
                pass
            return True

        await self._runner.until(has_ended, describer.SECONDS)
        lines = received.split(b"\n")[:-1]
        return msgspec.convert(json.loads(lines[-1]), Account, str_keys=True) if lines else None

    def hold_for_good(self, threads: Iterable[int]) -> None:
        """In a stopped process. When it goes on, each runs our handler before anything else."""
        for thread in threads:
            requests.send(self._pid, thread, Action.HOLD, _FOR_GOOD)

    def close(self, keep: bool = False) -> None:
        """A copy that never connected ends when it finds nobody listening, or by its own alarm."""
        self._closing.close()
        if self.pid and not keep and self.pid in self._processes_nearby():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _accept(self) -> bool:
        """Anyone can connect to such a name, so the caller must be the process that has just appeared."""
        with contextlib.suppress(BlockingIOError):
            while not self._connection:
                connection = self._closing.enter_context(self._listener.accept()[0])
                if (peer := peer_of(connection)) in self._new:
                    connection.setblocking(False)
                    self._connection, self.pid = connection, peer
        return bool(self._connection)

    def _processes_nearby(self) -> set[int]:
        return {*procfs.children(os.getpid()), *procfs.children(self._pid)}

    def _is_deaf(self, thread: int) -> bool:
        return procfs.stat(self._pid, thread) is None or procfs.is_blocked(self._pid, thread, parking.REQUEST)

    async def _sleeps_after(
        self, thread: int, action: Action, seconds: int, timeout: float, address: bytes = b""
    ) -> bool:
        """The handler ends in a sleep, deeper in the stack than any that it interrupted."""
        before = procfs.system_call(self._pid, thread)

        def is_asleep() -> bool:
            call = procfs.system_call(self._pid, thread)
            return bool(call and waits.is_sleep(call) and not (before and before.stack_pointer == call.stack_pointer))

        requests.send(self._pid, thread, action, seconds, address)
        await self._runner.until(lambda: is_asleep() or self._is_deaf(thread), timeout)
        return is_asleep() and not self._is_deaf(thread)
