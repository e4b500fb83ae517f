"""The dead worker's children cannot be waited for any more, which Popen takes to mean that they ended with status 0.

Each is watched through a process descriptor instead. Linux 6.15 and later tell its exit status that way too.
"""

import contextlib
import fcntl
import os
import struct
import time
import weakref
from typing import Any

from safe_torch.base import procfs
from safe_torch.worker.descriptors.relatives import process_descriptor
from safe_torch.worker.fixups.instances import instances_of
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

_UNKNOWN_STATUS = 255 << 8  # as asyncio and multiprocessing report a child that they could not wait for
_INFO = struct.Struct("Q52xi")
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8
_REAPING_SECONDS = 1.0
_POLL_SECONDS = 0.01


class _Watch:
    def __init__(self, pid: int) -> None:
        status = procfs.stat(pid)
        is_ours = status is not None and status.parent == os.getppid()  # otherwise another process has the id now
        self.pid, self._born = pid, status.born if status and is_ours else None
        self._descriptor: int | None = None
        if is_ours:
            with contextlib.suppress(OSError):
                self._descriptor = process_descriptor(pid)
                weakref.finalize(self, os.close, self._descriptor).atexit = False

    def is_running(self) -> bool:
        status = procfs.stat(self.pid)
        return status is not None and status.born == self._born and status.state not in "ZX"

    def wait(self) -> int:
        """Its status, as waitpid would give it."""
        while self.is_running():
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _REAPING_SECONDS
        with contextlib.suppress(OSError):
            while self._descriptor is not None and time.monotonic() < deadline:
                known, status = _INFO.unpack(fcntl.ioctl(self._descriptor, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
                if known & _INFO_EXIT:
                    return status
                time.sleep(_POLL_SECONDS)  # it is known once the supervisor has reaped the process
        return _UNKNOWN_STATUS


def _has_children(_: Any) -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _watch_children(module: Any, had_children: bool, _: RestoreContext) -> None:
    for child in instances_of(module.Popen) if had_children else ():
        if getattr(child, "pid", None) and child.returncode is None and "_try_wait" not in vars(child):
            _watch(child, _Watch(child.pid))


def _watch(child: Any, watch: _Watch) -> None:
    def try_wait(flags: int) -> tuple[int, int]:
        return (0, 0) if flags & os.WNOHANG and watch.is_running() else (watch.pid, 0)

    def note_end(*_: object) -> None:
        """It waits itself, because a revived thread that was inside waitpid comes here at once."""
        child.returncode = os.waitstatus_to_exitcode(watch.wait())

    def poll(*_: object, **__: object) -> int | None:
        if child.returncode is None and not watch.is_running():
            note_end()
        return child.returncode

    child._try_wait, child._handle_exitstatus, child._internal_poll = try_wait, note_end, poll


POPEN = Fixup("subprocess", _watch_children, remember=_has_children)
