"""Forks a process that is not our child, with none of Python's fork hooks and none of its after-fork clean-up.

That clean-up would finalise the other threads' `threading.local` values, flushing and deleting what they still use.
The new process is the supervisor's child, because user code could see one of ours in `os.wait()`.
"""

import contextlib
import functools
import itertools
import operator
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, TypeVar

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.base.linux import signals_blocked
from safe_torch.forking import bare, calls, gil, lock_queues, native_threads
from safe_torch.forking.census import Census
from safe_torch.forking.machine import Machine, Unsupported
from safe_torch.forking.pausing import NotStill, OutOfTime, PausedThreads, Pauser

_GO_BETWEEN_SECONDS = 2.0
_TRYING_SECONDS, _FEWEST_TRIES = 0.25, 16  # one turn of another thread with the GIL can use up much of that time
_MOST_SECONDS, _TRIES_OF_A_SLOW_FORK = 2.0, 2  # no further attempt begins after both
_LONG_SWITCH_INTERVAL = 0.03  # for when busy threads keep taking the GIL before all are paused
_Result = TypeVar("_Result")


def lock_for_forks() -> Any:
    """A re-entrant lock that is free in a fork's child, unless the forking thread holds it."""
    lock: Any = threading.RLock()
    os.register_at_fork(after_in_child=lambda: lock._is_owned() or lock._at_fork_reinit())
    return lock


# Two threads that paused each other would both wait. Fork hooks run under it, so take it before any that they need.
ONE_AT_A_TIME = lock_for_forks()


class NeverStill(Exception):
    """Its text says what kept moving."""


def when_still(census: Census, attempt: Callable[[set[int], set[int]], _Result]) -> _Result:
    """Repeats an attempt to fork for as long as it raises `NotStill`. It is given the plumbing's and the users' ids."""
    with ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        started, obstacle = time.monotonic(), "the threads could not all be paused in time"
        for tries in itertools.count(1):
            users, plumbing = census.take()
            try:
                with signals_blocked():  # a handler could need a paused thread, and in the copy do harm
                    return attempt(plumbing, set(users))
            except OutOfTime:
                break
            except NotStill as moved:
                if moved.thread in users:
                    obstacle = f'thread "{users[moved.thread].name}" was running native code'
            spent = time.monotonic() - started
            if tries >= _FEWEST_TRIES and spent > _TRYING_SECONDS:
                break
            if tries >= _TRIES_OF_A_SLOW_FORK and spent > _MOST_SECONDS:
                break
            if tries == _FEWEST_TRIES // 2:
                stack.enter_context(gil.switch_interval(_LONG_SWITCH_INTERVAL))
            time.sleep(0.0002)
    raise NeverStill(obstacle)


def best_forker(found: gil.Gil | None) -> "ThreadKeepingForker | PlainForker":
    try:
        if found is None:
            raise Unsupported("this Python's GIL could not be found")
        native_threads.start_routine_offset()
        return ThreadKeepingForker(_machine(), found)
    except Unsupported as obstacle:
        return PlainForker(found, str(obstacle))


_machine = functools.cache(Machine)  # two would pass glibc's signal to each other for ever


class ThreadKeepingForker:
    """Pauses the other threads, so that a copy can revive them. No library's fork handler runs."""

    obstacle = ""

    def __init__(self, machine: Machine, found: gil.Gil) -> None:
        self.machine, self.gil = machine, found
        self._pauser = Pauser(machine, found)
        self.newest_copy = 0

    def others_still(self, plumbing: Set[int], users: Set[int]) -> contextlib.AbstractContextManager[PausedThreads]:
        return self._pauser.all_still(plumbing)

    def fork(self, still: PausedThreads) -> bool:
        """True in the new process."""
        started = time.monotonic()
        pid = self.newest_copy = self.machine.fork()
        if pid == 0:
            if still.missing or any(thread.wants_gil for thread in still.paused.values()):
                still.gil_waiters = self.gil.forget_waiters()
            lock_queues.remove(thread for thread in still.paused.values() if not thread.registers)  # plumbing
            return True
        self._pauser.fork_seconds = time.monotonic() - started
        try:
            self._pauser.check(still)
        except NotStill:
            os.kill(pid, signal.SIGKILL)
            raise
        return False

    def fork_child(self) -> tuple[int, PausedThreads]:
        """A child of our own, which has been found whole before it goes on. Its id is zero in itself."""
        with self._pauser.all_still(frozenset()) as still:
            started = time.monotonic()

            def check() -> None:
                self._pauser.fork_seconds = time.monotonic() - started
                self._pauser.check(still)

            return bare.fork_if(check, lambda: self.machine.fork(as_sibling=False)), still

    def fork_alone(self) -> bool:
        """For a process with one thread."""
        return self.machine.fork() == 0

    def resting_clock(self, thread_id: int) -> int | None:
        """The thread's CPU time, as it was once the last fork was over for it."""
        return self._pauser.resting_clocks.get(thread_id)


class PlainForker:
    """libc's fork, for systems on which threads cannot be paused. It runs native libraries' fork handlers.

    OpenBLAS's handler waits for ever if another thread is using its pool. So we fork only while every other Python
    thread is asleep: none is then computing, and none can start to without the GIL.
    """

    newest_copy = 0  # only the go-between learns its id

    def __init__(self, found: gil.Gil | None, obstacle: str) -> None:
        self.gil, self.obstacle = found, obstacle
        self._clocks: dict[int, int | None] = {}

    @contextlib.contextmanager
    def others_still(self, plumbing: Set[int], users: Set[int]) -> Iterator[PausedThreads]:
        others = {int(name) for name in os.listdir("/proc/self/task")} - {os.getpid(), *plumbing}
        self._clocks = {number: calls.cpu_time(number) for number in users}
        if running := next(filter(is_running, users), None):
            raise NotStill(running)
        yield PausedThreads(missing=others, disturbed=set(users), plumbing=plumbing)

    def fork(self, still: PausedThreads) -> bool:
        # Lazy iterators, because at any bytecode we may lose the GIL.
        clocks = {calls.clock_of(number): used for number, used in self._clocks.items() if used is not None}
        unmoved = map(operator.eq, map(time.clock_gettime_ns, clocks), clocks.values())
        with gil.switch_interval(gil.NO_DEMANDS_SECONDS):
            is_new = self._fork_twice(only_if=map(all, [unmoved]))
        if is_new and self.gil:
            self.gil.forget_waiters()
        if is_new:
            lock_queues.empty_all()
        return is_new

    def fork_alone(self) -> bool:
        supervisor = os.getppid()
        is_new = self._fork_twice(only_if=[True])
        while is_new and os.getppid() != supervisor:  # it will ask to die with its parent: not the go-between
            libc.usleep(200)
        return is_new

    def resting_clock(self, thread_id: int) -> int | None:
        return self._clocks.get(thread_id)

    def _fork_twice(self, only_if: Iterable[bool]) -> bool:
        """A go-between forks the new process and exits, which hands it to the supervisor, a subreaper."""
        started = time.monotonic()
        try:
            (pid,) = map(operator.call, itertools.compress([libc.fork], only_if))
        except (ValueError, OSError):  # a thread has moved, or has ended
            raise NotStill from None
        if pid < 0:
            raise OSError("the system refused to fork")
        if pid == 0:
            if libc.fork() == 0:
                return True
            os._exit(0)
        deadline = time.monotonic() + _GO_BETWEEN_SECONDS + 5 * (time.monotonic() - started)
        while libc.waitpid(pid, None, os.WNOHANG) == 0:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
                libc.waitpid(pid, None, 0)
                raise NotStill
            libc.usleep(200)
        return False


Forker = ThreadKeepingForker | PlainForker


def is_running(thread_id: int) -> bool:
    return calls.read_keeping_gil(thread_id, b"stat").rpartition(b") ")[2][:1] in (b"R", b"D")
