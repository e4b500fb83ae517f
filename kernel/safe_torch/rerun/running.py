"""Runs a function in a child whose failure is only an answer.

Invariant: however `run` ends, the child and what it started have been killed, the child reaped, and every descriptor
closed. Calls start one at a time, so that no child has another's ends of the pipes.
"""

import contextlib
import functools
import itertools
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from safe_torch.base import linux, procfs
from safe_torch.base.errors import logged
from safe_torch.base.incident import Incident, Memory
from safe_torch.evidence import memory
from safe_torch.examine import faults
from safe_torch.examine.guarded import Watch
from safe_torch.forking import interpreter
from safe_torch.forking.child import fork_with_threads
from safe_torch.forking.deferral import signal_handlers_deferred
from safe_torch.forking.fork import ONE_AT_A_TIME, lock_for_forks
from safe_torch.rerun import files, in_child, outcomes, output, random_states
from safe_torch.rerun.channel import Finished, FromChild, Started
from safe_torch.rerun.in_child import Function
from safe_torch.rerun.outcomes import Raised, Returned

_TICK_SECONDS, _LOOK_SECONDS = 0.05, 0.3
_PARKING_SECONDS, _MOST_QUICK_LOOKS = 0.002, 1000  # between looks, once it seems to fail
_START_SECONDS = 120.0  # for a fresh child's imports, on top of a timeout
_CHUNK_BYTES = 1 << 16

# Also for saving and loading, which pause the collector and silence warnings for every thread. No child may inherit
# that. It is not the snapshots' lock, since a large result may take long.
_starting = lock_for_forks()


def run(
    function: Function, changes: Function | None = None, *, timeout: float | None = None, fresh: bool = False
) -> Returned | Raised | Incident:
    """`changes` runs in the child first: in a fresh one, before the function and what it uses are even loaded.

    An incident comes diagnosed, and with no secret masked. Stop raises KeyboardInterrupt.
    """
    if procfs.shows_signal_masks():
        faults.prepare()
    open_files = files.flush_before_fork()
    with random_states.lent() as states, contextlib.ExitStack() as cleanup:
        child = _Child(cleanup)
        if fresh:
            child.start_fresh(function, changes, states)
        else:
            child.start_forked(function, changes, states, open_files)
        ending = child.wait(timeout, is_starting=fresh)
        child.end()
        if isinstance(ending, Incident):
            return _diagnosed(ending, child.last_words())
        with _starting, open(child.outcome, "rb", closefd=False) as file:
            file.seek(0)
            outcome = outcomes.read(file, from_fork=not fresh)
        random_states.write(ending.random_states)
        return outcome


def _diagnosed(incident: Incident, last_words: list[str]) -> Incident:
    from safe_torch.diagnosis import diagnose  # not needed until something goes wrong

    incident.last_words = incident.last_words or last_words
    with logged("diagnosing"):
        incident.findings = diagnose(incident)
    return incident


def _uninterrupted() -> contextlib.AbstractContextManager[None]:
    is_main = threading.current_thread() is threading.main_thread()
    return signal_handlers_deferred() if is_main else contextlib.nullcontext()


class _Child:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup, self._pid, self._parent = cleanup, 0, os.getpid()
        self._status: int | None = None
        self._readers: dict[int, Callable[[bytes], object]] = {}  # for each of our ends that is still open
        self._forwarders: dict[int, output.Forwarder] = {}  # by pipe
        self._dump, self._resident, self._descendants = bytearray(), 0, list[int]()
        self._finished: Finished | None = None
        self._started: float | None = None

    def start_forked(
        self, function: Function, changes: Function | None, states: random_states.States | None, held: files.OpenFiles
    ) -> None:
        in_the_child: list[bool] = []  # not by the process id, which a rollback changes under a thread
        try:
            with _starting, ONE_AT_A_TIME, _uninterrupted(), contextlib.ExitStack() as childs_ends:
                ends, threads = self._connect(childs_ends), interpreter.python_threads()
                self._pid = fork_with_threads(prepare=lambda: in_the_child.append(True))
                if self._pid == 0:
                    childs_ends.pop_all()
            if self._pid == 0:
                for descriptor in self._readers:
                    os.close(descriptor)
                in_child.forked(function, changes, ends, states, held, threads)
        finally:
            if in_the_child:  # Stop came before the child was ready for it
                os._exit(1)

    def start_fresh(self, function: Function, changes: Function | None, states: random_states.States | None) -> None:
        from safe_torch.rerun import fresh

        with _starting, contextlib.ExitStack() as childs_ends:
            ends = self._connect(childs_ends)
            file = childs_ends.enter_context(open(linux.memory_file("call"), "wb"))
            command = fresh.write_order(file, function, changes, ends, states)
            passed = (file.fileno(), ends.channel, ends.dump, ends.outcome, *ends.streams.values())
            with _uninterrupted():
                process = subprocess.Popen(command, pass_fds=passed)
                self._pid, process.returncode = process.pid, 0  # we reap it ourselves

    def _connect(self, childs_ends: contextlib.ExitStack) -> in_child.Ends:
        def share(ours: int, theirs: int, reader: Callable[[bytes], object]) -> int:
            self._cleanup.callback(os.close, ours)
            childs_ends.callback(os.close, theirs)
            os.set_blocking(ours, False)
            self._readers[ours] = reader
            return theirs

        self.outcome = linux.memory_file("outcome")
        self._cleanup.callback(os.close, self.outcome)
        ours, theirs = (end.detach() for end in socket.socketpair())
        self._channel, channel = FromChild(ours), share(ours, theirs, self._take)
        dump, streams = share(*os.pipe(), self._dump.extend), {}
        for number in (2,) if output.is_real_file(sys.stdout) else (1, 2):  # the last words are on 2
            self._errors, theirs = os.pipe()
            self._forwarders[self._errors] = output.Forwarder(number)
            streams[number] = share(self._errors, theirs, self._forwarders[self._errors].write)
        self._cleanup.callback(self.end)
        return in_child.Ends(channel, dump, self.outcome, streams, os.getpid())

    def wait(self, timeout: float | None, is_starting: bool) -> Finished | Incident:
        began = flushed = looked = time.monotonic()
        self._started, quick_looks = None if is_starting else began, itertools.count()
        while True:
            # With the channel closed it is dying, and with a dump it is about to park.
            seems_to_fail = bool(self._dump) or self._channel.descriptor not in self._readers
            is_failing = seems_to_fail and next(quick_looks) < _MOST_QUICK_LOOKS
            self._read(_PARKING_SECONDS if is_failing else _TICK_SECONDS)
            if self._finished:
                return self._finished
            now = time.monotonic()
            if now - flushed > _TICK_SECONDS:  # not for every line, which would flood the front end
                flushed = now
                self._flush()
            is_late = now > (began + _START_SECONDS if self._started is None else self._started) + (timeout or math.inf)
            if not (is_failing or is_late or now - looked > _LOOK_SECONDS):
                continue
            looked = now
            if incident := self._failure(timeout if is_late else None):
                return incident

    def _failure(self, timeout: float | None) -> Incident | None:
        """`timeout` is given once it has run out."""
        watch, groups, kills_before = self._watching
        if self._reap(os.WNOHANG):
            assert self._status is not None
            if os.getpid() != self._parent:  # no Failure, which a sweep would lay at the door of this call's input
                raise ChildProcessError("This call did not finish: the kernel was set back while it ran.")
            self._drain()
            if self._status == signal.SIGINT:
                raise KeyboardInterrupt
            incident = watch.ended(self._status, self._dump.decode(errors="replace"))
            if self._status == signal.SIGKILL and self._resident and kills_before is not None:
                incident.memory = Memory(self._resident, oom_kills=(memory.oom_kills(groups) or 0) - kills_before)
            return incident
        self._resident = memory.resident([self._pid]) or self._resident
        if (has_failed := watch.look()) or timeout is not None:
            self._drain()
            self._descendants = procfs.descendants(self._pid)  # it may end while it is examined
            return watch.examine(self._dump.decode(errors="replace"), None if has_failed else timeout)
        return None

    @functools.cached_property
    def _watching(self) -> tuple[Watch, list[memory.Cgroup], int | None]:
        """Not needed for a call that is soon over."""
        groups = memory.cgroups()
        return Watch(self._pid), groups, memory.oom_kills(groups)

    def _read(self, seconds: float) -> None:
        poller = select.poll()
        for descriptor in self._readers:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(1000 * seconds):
            self._read_from(descriptor)

    def _read_from(self, descriptor: int) -> bool:
        """Whether there may be more."""
        if descriptor not in self._readers:
            return False
        try:
            data = os.read(descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if data:
            self._readers[descriptor](data)
        else:
            del self._readers[descriptor]
        return len(data) == _CHUNK_BYTES

    def _drain(self) -> None:
        """What the pipes hold now, though something may go on writing."""
        for descriptor in self._readers.keys() - {self._channel.descriptor}:
            for _ in range(16):
                if not self._read_from(descriptor):
                    break
        self._flush()

    def _flush(self) -> None:
        for forwarder in self._forwarders.values():
            forwarder.flush()

    def _take(self, data: bytes) -> None:
        match message := self._channel.take(data):
            case None:
                return
            case Finished():
                self._finished = message  # it waits, so that what it started can still be found
                return
            case Started():
                self._started = time.monotonic()
            case _:
                self._drain()
                output.publish(message)
        self._channel.let_go_on()

    def _reap(self, options: int) -> bool:
        if self._status is None:
            try:
                pid, status = os.waitpid(self._pid, options)
            except ChildProcessError:  # SIGCHLD is ignored, another thread was first, or this process was rolled back
                pid, status = self._pid, signal.SIGKILL
            self._status = status if pid else None
        return self._status is not None

    def end(self) -> None:
        if not self._pid:
            return
        with _uninterrupted():
            if not self._reap(os.WNOHANG):
                started = procfs.descendants(self._pid)
                os.kill(self._pid, signal.SIGKILL)
                _kill_all(started)
                self._reap(0)
            else:
                _kill_all([*self._descendants, *self._writers_of_errors()])
            self._pid = 0
        self._drain()

    def _writers_of_errors(self) -> list[int]:
        """What a child that died at once had started has another parent by now, but still has our pipe."""
        self._drain()
        self._read_from(self._errors)
        if self._errors not in self._readers or not linux.IS_LINUX:
            return []
        pipe = procfs.descriptor_target(os.getpid(), self._errors)
        everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        writers = [pid for pid in everyone if procfs.descriptor_target(pid, 2) == pipe]
        return [each for pid in writers for each in (pid, *procfs.descendants(pid))]

    def last_words(self) -> list[str]:
        return self._forwarders[self._errors].last_lines()


def _kill_all(pids: list[int]) -> None:
    """Not a resource tracker, which cleans up after the rest, nor what was detached on purpose."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == os.getsid(0) and not procfs.is_helper(pid):
                os.kill(pid, signal.SIGKILL)
