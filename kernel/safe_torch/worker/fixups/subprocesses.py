"""The old worker's children cannot be waited for any more, which Popen takes to mean that they ended with status 0.

The supervisor has inherited them, and tells how each ended. No status is ever made up: where the undone cell had
collected one itself, asking for it is an error.
"""

import os
import sys
import time
from typing import Any, NamedTuple

from safe_torch.base import procfs
from safe_torch.base.objects import instances_of
from safe_torch.protocol.files import ExitStatuses
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

_REAPING_SECONDS = 5.0
_POLL_SECONDS = 0.01
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
_LOST = "it ended, but its exit status was lost when the kernel was rolled back"
_UNKNOWN_TO_ASYNCIO = 255


class _Children(NamedTuple):
    noted: float  # in the ticks by which /proc dates births
    ended: dict[int, int]  # the return codes that were waiting to be collected


def _remember(_: Any) -> _Children | None:
    try:
        has_one_ended = os.waitid(os.P_ALL, 0, _PEEK) is not None
    except ChildProcessError:
        return None
    codes = {pid: _peek(pid) for pid in procfs.children(os.getpid())} if has_one_ended else {}
    ended = {pid: code for pid, code in codes.items() if code is not None}
    return _Children(time.clock_gettime(time.CLOCK_BOOTTIME) * procfs.TICKS_PER_SECOND, ended)


def _peek(pid: int) -> int | None:
    try:
        end = os.waitid(os.P_PID, pid, _PEEK)
    except ChildProcessError:  # another thread has just collected it
        return None
    return None if end is None else end.si_status if end.si_code == os.CLD_EXITED else -end.si_status


class _Watch:
    def __init__(self, pid: int, children: _Children) -> None:
        self.pid, self._noted, self._supervisor = pid, children.noted, os.getppid()
        self._code = children.ended.get(pid)
        self._was_there = self._status() is not None

    def is_running(self) -> bool:
        return (status := self._status()) is not None and status.state not in "ZX"

    def is_lost(self) -> bool:
        return not self._was_there and self._known_code() is None

    def wait(self) -> int | None:
        """Its return code."""
        while self.is_running():
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + (_REAPING_SECONDS if self._was_there else 0)
        while (code := self._known_code()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._was_there = False
        return code

    @property
    def had_ended(self) -> bool:
        return not self.is_running() and self._known_code() is not None

    def _known_code(self) -> int | None:
        if self._code is None and (status := ExitStatuses.look_up(self._supervisor, self.pid)) is not None:
            self._code = os.waitstatus_to_exitcode(status)
        return self._code

    def _status(self) -> procfs.Stat | None:
        status = procfs.stat(self.pid)
        return status if status and status.born <= self._noted + 1 else None  # a younger one only has its id


def _watch_children(module: Any, children: _Children | None, context: RestoreContext) -> None:
    if children is None:
        return
    watches = {}
    for child in instances_of(module.Popen):
        if getattr(child, "pid", None) and child.returncode is None and "_try_wait" not in vars(child):
            watches[child.pid] = watch = _Watch(child.pid, children)
            _follow(child, watch)
            if watch.had_ended:
                child.returncode = watch.wait()
            elif watch.is_lost():
                context.objects_broken[id(child)] = "the exit status of child process {} (it has ended)"
    if watches and (transports := sys.modules.get("asyncio.base_subprocess")):
        for transport in instances_of(transports.BaseSubprocessTransport):
            if transport.get_pid() in watches:
                _follow_for_asyncio(transport, watches[transport.get_pid()])


def _follow(child: Any, watch: _Watch) -> None:
    def try_wait(flags: int) -> tuple[int, int]:
        return (0, 0) if flags & os.WNOHANG and watch.is_running() else (watch.pid, 0)

    def note_end(*_: object) -> None:
        """It waits itself, because a revived thread that was inside waitpid comes here at once."""
        child.returncode = watch.wait()
        if child.returncode is None:
            raise ChildProcessError(_LOST)

    def poll(_deadstate: int | None = None, **_: object) -> int | None:
        if child.returncode is None and not watch.is_running():
            if _deadstate is not None and watch.is_lost():  # it is being dropped, and nobody asked
                return _deadstate
            note_end()
        return child.returncode

    def send_signal(signum: int) -> None:
        if watch.is_running():
            os.kill(watch.pid, signum)

    child._try_wait, child._handle_exitstatus, child._internal_poll = try_wait, note_end, poll
    child.send_signal = send_signal


def _follow_for_asyncio(transport: Any, watch: _Watch) -> None:
    """asyncio's own watcher finds that it has no such child, and announces an end with 255 at once."""
    announce = transport._process_exited

    def announce_the_true_end(_: int) -> None:
        if watch.is_running():
            transport._loop.call_later(_POLL_SECONDS * 5, announce_the_true_end, 0)
        else:
            announce(_UNKNOWN_TO_ASYNCIO if (code := watch.wait()) is None else code)

    transport._process_exited = announce_the_true_end


POPEN = Fixup("subprocess", _watch_children, remember=_remember)
