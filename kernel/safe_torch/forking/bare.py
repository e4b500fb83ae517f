"""A copy of this process as it is now, with only the calling thread. It works on any Linux machine.

No thread is paused, no fork handler runs and no lock is waited for, so it suits a process that has crashed. The other
threads' Python frames stay readable, which `os.fork` would delete. Whatever lock they held stays held.
"""

import contextlib
import ctypes
import os
import signal
import struct
import threading
from collections.abc import Callable

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.base.linux import system_call
from safe_torch.forking import gil, lock_queues
from safe_torch.forking.pausing import NotStill

_CLONE_PARENT = 0x8000
_SWITCH_INTERVALS = (0.02, 0.02, 0.1, 0.5, 2.0, 10.0)  # the last must outlast the fork of a very large process
_DESCRIPTOR_BYTES = 1024


def bare_fork(as_sibling: bool = False) -> int:
    """From any thread. The copy's id, or zero in the copy. A sibling is the child of our own parent."""
    flags = signal.SIGCHLD | (_CLONE_PARENT if as_sibling else 0)
    descriptor = threading.get_ident()
    id_at = ctypes.string_at(descriptor, _DESCRIPTOR_BYTES).find(struct.pack("i", threading.get_native_id()))
    pid = between_demands(lambda: system_call("clone", flags, 0, 0, 0, 0))
    if pid == 0 and id_at >= 0:  # libc's note of this thread's id
        ctypes.c_int.from_address(descriptor + id_at).value = os.getpid()
    return pid


def between_demands(fork: Callable[[], int]) -> int:
    """A demand for the GIL that is copied leaves the copy waiting for ever for the thread that made it. We see the same
    demand here, as a change of hands, and try again with a longer interval between demands."""
    found = gil.locate()

    def check() -> None:
        if switches != (found and found.switches()):
            raise NotStill

    for interval in _SWITCH_INTERVALS:
        with gil.switch_interval(interval), contextlib.suppress(NotStill):
            switches = found and found.switches()
            return fork_if(check, fork)
    raise OSError("other threads kept taking the GIL")


def fork_if(check: Callable[[], None], fork: Callable[[], int]) -> int:
    """`check` runs here after the fork. If it raises, the copy ends before it has done anything. It keeps the GIL."""
    ends = (ctypes.c_int * 2)()
    if libc.pipe2(ends, os.O_CLOEXEC):
        raise OSError("no more files can be opened")
    gate, opener = ends
    try:
        if (pid := fork()) == 0:
            _begin_alone(gate, opener)
            return 0
        if pid < 0:
            raise OSError("the system refused to fork")
        try:
            check()
        except BaseException:
            libc.kill(pid, signal.SIGKILL)
            libc.waitpid(pid, None, 0)
            raise
        libc.write(opener, b"!", 1)
        return pid
    finally:
        libc.close(gate)
        libc.close(opener)


def _begin_alone(gate: int, opener: int) -> None:
    if found := gil.locate():
        found.forget_waiters()
    lock_queues.empty_all()
    libc.dup2(gate, opener)  # closes our copy of the write end, and keeps the number for the caller to close
    if libc.read(gate, ctypes.create_string_buffer(1), 1) == 0:
        os._exit(0)
