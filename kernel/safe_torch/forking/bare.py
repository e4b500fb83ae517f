"""A copy of this process as it is now, with only the calling thread. It works on any Linux machine.

No thread is paused, no fork handler runs and no lock is waited for, so it suits a process that has crashed. The other
threads' Python frames stay readable, which `os.fork` would delete. Whatever lock they held stays held.
"""

import ctypes
import os
import signal
import struct
import threading

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.base.linux import system_call
from safe_torch.forking import gil, lock_queues

_CLONE_PARENT = 0x8000
_SWITCH_INTERVALS = (0.02, 0.02, 0.1, 0.5, 2.0, 10.0)  # the last must outlast the fork of a very large process
_DESCRIPTOR_BYTES = 1024


def bare_fork(as_sibling: bool = False) -> int:
    """From any thread. The copy's id, or zero in the copy. A sibling is the child of our own parent."""
    found = gil.locate()
    flags = signal.SIGCHLD | (_CLONE_PARENT if as_sibling else 0)
    own_id = struct.pack("i", threading.get_native_id())
    id_at = ctypes.string_at(threading.get_ident(), _DESCRIPTOR_BYTES).find(own_id)
    # A demand for the GIL that is copied leaves the copy waiting for ever for the thread that made it. We see the same
    # demand here, as a change of hands, and try again with a longer interval between demands.
    for interval in _SWITCH_INTERVALS:
        gate, opener = os.pipe()
        try:
            with gil.switch_interval(interval):
                switches = found and found.switches()
                if (pid := system_call("clone", flags, 0, 0, 0, 0)) == 0:
                    _begin_alone(found, id_at, gate, opener)
                    return 0
                if switches == (found and found.switches()):
                    libc.write(opener, b"!", 1)
                    return pid
        finally:
            libc.close(gate)
            libc.close(opener)
        os.kill(pid, signal.SIGKILL)
        if not as_sibling:
            os.waitpid(pid, 0)
    raise OSError("other threads kept taking the GIL")


def _begin_alone(found: gil.Gil | None, id_at: int, gate: int, opener: int) -> None:
    if found:
        found.forget_waiters()
    lock_queues.empty_all()
    if id_at >= 0:  # libc's note of this thread's id
        ctypes.c_int.from_address(threading.get_ident() + id_at).value = os.getpid()
    libc.dup2(gate, opener)  # closes our copy of the write end, and keeps the number for the caller to close
    if libc.read(gate, ctypes.create_string_buffer(1), 1) == 0:
        os._exit(0)
