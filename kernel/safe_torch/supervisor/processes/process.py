"""The supervisor's children. The reaper alone waits for them, so an id is ours to signal until it says otherwise."""

import asyncio
import collections
import contextlib
import itertools
import math
import os
import select
import signal
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from safe_torch.base import procfs
from safe_torch.evidence.endings import UNKNOWN_STATUS, status_in_words
from safe_torch.protocol import messages, questions
from safe_torch.protocol.files import ExitStatuses
from safe_torch.protocol.link import LinkToProcess
from safe_torch.protocol.messages import Order, Reply
from safe_torch.protocol.tagged import AnsweredWith
from safe_torch.supervisor.tasks import Hook, internal_error

T = TypeVar("T")

_PARKING_CHECK_SECONDS = 0.2
_STRANGER_CHECK_SECONDS = 0.05
_DYING_SECONDS = 30  # a process stuck in a driver can outlast SIGKILL


class ProcessFailed(Exception):
    """Its text finishes the sentence "... failed because"."""


def why_it_failed(error: Exception) -> str:
    return str(error) if isinstance(error, ProcessFailed | OSError) else f"there was {internal_error(error)}"


def send_signal(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def is_in_our_group(pid: int) -> bool:
    """A process that left it asked to outlive the kernel, and does so under the stock one."""
    return (status := procfs.stat(pid)) is not None and status.group == os.getpgrp()


def is_ours(pid: int) -> bool:
    """The group counts too, because a process that is passing to a new parent is missed among the descendants."""
    if is_in_our_group(pid) and procfs.is_younger(pid, than=os.getpid()):
        return True
    return pid in procfs.descendants(os.getpid())


def is_gone(pid: int) -> bool:
    """Not from /proc, which may hide other users' processes. Nor is 0 gone, the id of one outside the container."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class Reaper:
    def __init__(self) -> None:
        self._watched: dict[int, asyncio.Future[int]] = {}
        self.recently_reaped: collections.deque[int] = collections.deque(maxlen=64)
        self._statuses = ExitStatuses()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        loop.call_soon(self._reap)

    @property
    def ours(self) -> set[int]:
        """Processes that are part of the kernel, as against the user's."""
        return set(self._watched)

    def watch(self, pid: int) -> asyncio.Future[int]:
        """Resolves to the exit status, negative for a signal."""
        exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        try:
            os.kill(pid, 0)
            self._watched[pid] = exited
            self._poll_unless_adopted(pid)
        except ProcessLookupError:  # a snapshot, reaped before it could tell us its id
            exited.set_result(-signal.SIGKILL)
        return exited

    def _poll_unless_adopted(self, pid: int) -> None:
        """Older releases of gVisor accept our request to adopt orphans, and ignore it. No SIGCHLD comes for those."""
        status = procfs.stat(pid)
        if pid not in self._watched or (status and status.parent == os.getpid()) or not procfs.stat(os.getpid()):
            return
        if status and (status.state != "Z" or status.threads > 1):
            asyncio.get_running_loop().call_later(_STRANGER_CHECK_SECONDS, self._poll_unless_adopted, pid)
        else:
            self._watched.pop(pid).set_result(UNKNOWN_STATUS)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                self.recently_reaped.append(reaped[0])
                if os.WIFSTOPPED(reaped[1]):
                    continue
                if exited := self._watched.pop(reaped[0], None):
                    exited.set_result(os.waitstatus_to_exitcode(reaped[1]))
                else:
                    self._statuses.record(*reaped)

    def users_processes(self) -> list[int]:
        """Everything below the supervisor that user code started."""
        return [pid for pid in procfs.descendants(os.getpid()) if pid not in self._watched]


async def end_all(pids: Iterable[int], grace: float = 0.3) -> None:
    """SIGTERM first: it lets a resource tracker, which ignores it, clean up and leave by itself."""
    born = {pid: status.born for pid in pids if (status := procfs.stat(pid))}

    def left() -> list[int]:
        statuses = {pid: procfs.stat(pid) for pid in born}
        return [pid for pid, status in statuses.items() if status and status.born == born[pid] and status.state != "Z"]

    for signum, timeout in ((signal.SIGTERM, grace), (signal.SIGKILL, 1.0)):
        for pid in left():
            send_signal(pid, signum)
            send_signal(pid, signal.SIGCONT)  # a stopped process would not get it
        deadline = time.monotonic() + timeout
        while left() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)


class Process:
    """A worker, a snapshot or a snapshot's copy."""

    def __init__(self, link: int, reaper: Reaper) -> None:
        self.pid = 0
        self._link, self._reaper = LinkToProcess(link), reaper
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._inbox: asyncio.Queue[Reply | None] = asyncio.Queue()  # None once the link has closed
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._snapshot_links: dict[str, int] = {}  # they outlast the link, for the journal may still speak of them
        self._question_numbers = itertools.count()
        self.on_copy_wanted: Hook[[messages.CopyWanted, int, int]] = Hook()
        self._listening = True
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        self._link.socket.settimeout(5)
        self._loop.add_reader(link, self._read_link)

    def identify(self, pid: int) -> None:
        self.pid = pid
        self.exited = self._reaper.watch(pid)
        self.exited.add_done_callback(lambda _: self._hang_up())

    def send(self, order: Order, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # its death shows elsewhere
            self._link.send(order, descriptors)

    def hand_over(self, order: Order, descriptor: int) -> None:
        try:
            self.send(order, [descriptor])
        finally:
            os.close(descriptor)

    def take_snapshot_link(self, snapshot_id: str) -> int | None:
        """Also closes any that came before it and were never described, which ends those snapshots."""
        self._read_link()
        while snapshot_id in self._snapshot_links:
            oldest = next(iter(self._snapshot_links))
            link = self._snapshot_links.pop(oldest)
            if oldest == snapshot_id:
                return link
            os.close(link)
        return None

    def close_snapshot_links(self) -> None:
        while self._snapshot_links:
            os.close(self._snapshot_links.popitem()[1])

    async def receive(self, seconds: float = math.inf) -> Reply:
        deadline = time.monotonic() + seconds
        while True:
            try:
                async with asyncio.timeout(min(_PARKING_CHECK_SECONDS, max(deadline - time.monotonic(), 0))):
                    reply = await self._inbox.get()
                break
            except TimeoutError:
                if self.pid and procfs.parked_threads(self.pid):
                    raise ProcessFailed("it crashed") from None
                if time.monotonic() >= deadline:
                    raise ProcessFailed(f"it did not answer in {seconds:g} s") from None
        if reply is None:
            self._inbox.put_nowait(None)
            await asyncio.wait([self.exited], timeout=0.5 if self.pid else 0)
            raise ProcessFailed(status_in_words(self.exited.result()) if self.exited.done() else "it is gone")
        if isinstance(reply, messages.Failed):
            raise ProcessFailed(reply.reason)
        return reply

    async def expect(self, kind: type[T], seconds: float = math.inf) -> T:
        reply = await self.receive(seconds)
        if not isinstance(reply, kind):
            raise ProcessFailed(f"it sent {type(reply).__name__} in place of {kind.__name__}")
        return reply

    async def ask(self, question: AnsweredWith[T], seconds: float, descriptors: Sequence[int] = ()) -> T | None:
        """The agent's answer, if it gives one in time."""
        number = next(self._question_numbers)
        answer = self._answers[number] = self._loop.create_future()
        self.send(messages.Ask(number, cast(questions.Question, question)), descriptors)
        await asyncio.wait([answer, self.exited], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        del self._answers[number]
        return question.read_answer(answer.result()) if answer.done() else None

    def signal(self, signum: int) -> None:
        if self.pid and not self.exited.done():
            send_signal(self.pid, signum)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._hang_up()  # a snapshot whose id we never learned ends when its link closes

    async def kill_and_wait(self) -> None:
        self.kill()
        # No turn of the loop for one that is gone, so that nothing gets between a report and the next worker.
        if self.pid and not self.exited.done():
            await asyncio.wait([self.exited], timeout=_DYING_SECONDS)

    def _read_link(self) -> None:
        try:
            while self._listening and self._poller.poll(0):
                self._link.fill()
                while delivery := self._link.next_buffered():
                    self._deliver(*delivery)
        except (EOFError, OSError, ValueError):
            self._stop_listening()

    def _deliver(self, reply: Reply, descriptors: list[int]) -> None:
        if isinstance(reply, messages.SnapshotLink):
            (self._snapshot_links[reply.id],) = descriptors
        elif isinstance(reply, messages.CopyWanted):
            self.on_copy_wanted(reply, *descriptors)
        elif not isinstance(reply, messages.Answer):
            self._inbox.put_nowait(reply)
        elif answer := self._answers.get(reply.number):
            answer.set_result(reply.answer)

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening = False
            self._loop.remove_reader(self._link.fileno())
            self._link.close()
            self._inbox.put_nowait(None)

    def _hang_up(self) -> None:
        self._read_link()
        self._stop_listening()
