"""Timed waits of which the system keeps no record: made again after a pause, each would start its whole time afresh,
and under a stream of pauses never end. We note when each is due, and mark it so as to know it at the next pause.

Nothing tells how long a thread had waited before its first pause. So such a wait may end late, once, by that much. It
never ends early. Where Python itself made the call, its own deadline holds.
"""

import ctypes
import errno
import functools
import math
import signal
import socket
import sys
import time

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.forking import calls
from safe_torch.forking.stubs import SavedRegisters

_TIME_REGISTERS = {calls.SIGNAL_WAIT: "rdx", calls.SEMAPHORE_WAIT: "r10", calls.EPOLL_WAIT_PRECISELY: "r10"}
_MARK = 0x5AFE << 32  # for a register of which the system reads only the lower half
_NEARBY_CODE, _STACK_WORDS = 2048, 64
_KEPT = ("rbx", "rbp", "r12", "r13", "r14", "r15")  # across a call

_due: dict[int, tuple[int, float]] = {}  # by thread: what marks its wait, and when that ends


def forget_all_but(living: set[int]) -> None:
    for ended in _due.keys() - living:
        del _due[ended]


def keep_on_time(thread_id: int, descriptor: int | None, call_number: int, frame: SavedRegisters) -> bool:
    """Edits the frame of a paused thread that is about to make its call again. False if it now returns instead.

    With no `descriptor` its Python frame is not looked at, which costs time for every thread in the process.
    """
    if call_number in calls.EPOLL_WAITS and (milliseconds := calls.milliseconds(frame.r10)) > 0:
        caller = descriptor and sys._current_frames().get(descriptor)
        if caller and caller.f_globals.get("__name__") == "selectors":  # Python tries again, by its own deadline
            return _fail(frame, errno.EINTR)
        # One more millisecond tells this wait from the next.
        due = _due_at(thread_id, milliseconds, (milliseconds + 1) / 1000)
        frame.r10 = min(max(math.ceil((due - time.monotonic()) * 1000), 1), 2**31 - 1)
        _due[thread_id] = frame.r10, due
    elif call_number in _TIME_REGISTERS and (address := getattr(frame, _TIME_REGISTERS[call_number])):
        # The caller's own timespec may be shared, or constant.
        seconds, nanoseconds = (ctypes.c_int64 * 2).from_address(address)
        due = _due_at(thread_id, address, seconds + nanoseconds / 1e9)
        due = _pythons_deadline(frame, due) if call_number == calls.SIGNAL_WAIT else due
        frame.spare[:] = divmod(math.ceil(min(max(due - time.monotonic(), 0), 2**62) * 1e9), 10**9)
        setattr(frame, _TIME_REGISTERS[call_number], ctypes.addressof(frame.spare))
        _due[thread_id] = ctypes.addressof(frame.spare), due
    elif call_number in calls.SOCKET_WAITS and (timeout := _socket_timeout(call_number, frame.rdi & 0xFFFFFFFF)):
        # A socket's timeout cannot be shortened for one call, so that is ended at the first pause after it is due.
        due = _due_at(thread_id, frame.rdi, timeout)
        if due <= time.monotonic():
            return _fail(frame, errno.EINPROGRESS if call_number == calls.CONNECT else errno.EAGAIN)
        frame.rdi |= _MARK
        _due[thread_id] = frame.rdi, due
    return True


def _due_at(thread_id: int, mark: int, seconds: float) -> float:
    ours, due = _due.get(thread_id, (None, 0.0))
    return due if mark == ours else time.monotonic() + seconds


def _fail(frame: SavedRegisters, error: int) -> bool:
    frame.rax, frame.rip = -error, frame.rip + 2
    return False


def _socket_timeout(call_number: int, descriptor: int) -> float:
    option = socket.SO_SNDTIMEO if call_number == calls.CONNECT else socket.SO_RCVTIMEO
    timeout = (ctypes.c_int64 * 2)()
    libc.getsockopt(descriptor, socket.SOL_SOCKET, option, timeout, ctypes.byref(ctypes.c_int(16)))
    return float(timeout[0] + timeout[1] / 1e6)


def _pythons_deadline(frame: SavedRegisters, latest: float) -> float:
    """`signal.sigtimedwait` keeps it, in nanoseconds, in a register or on the stack. We cannot leave Python to try
    again: if that time passes meanwhile, it returns a signal made of uninitialised memory."""
    words = [*(ctypes.c_int64 * _STACK_WORDS).from_address(frame.rsp), *(getattr(frame, name) for name in _KEPT)]
    if not any(abs(word - _code_of_sigtimedwait()) < _NEARBY_CODE for word in words):  # libc returns elsewhere
        return latest
    return max((word / 1e9 for word in words if time.monotonic() < word / 1e9 <= latest), default=latest)


@functools.cache
def _code_of_sigtimedwait() -> int:
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCFunction_GetFunction", ctypes.pythonapi))
    return int(find(signal.sigtimedwait))
