"""The system calls that a thread may be paused in, and how each goes on as if it had not been. x86-64."""

import ctypes
import math
import os
import threading
import time
from typing import NamedTuple

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.base.linux import system_call

POLL, YIELD, NANOSLEEP, RECEIVE, FUTEX, RESTART, CLOCK_NANOSLEEP = 7, 24, 35, 45, 202, 219, 230
CONNECT, SIGNAL_WAIT, SEMAPHORE_WAIT, EPOLL_WAIT_PRECISELY = 42, 128, 220, 441
EPOLL_WAITS = (232, 281)
SOCKET_WAITS = (RECEIVE, CONNECT, 0, 19, 47, 299, 43, 288)  # and read, readv, recvmsg, recvmmsg, accept, accept4
# A signal costs these nothing that making the call again does not give back. A write would come up short.
_WAITS = {
    *(POLL, NANOSLEEP, FUTEX, RESTART, CLOCK_NANOSLEEP, SIGNAL_WAIT, SEMAPHORE_WAIT, EPOLL_WAIT_PRECISELY),
    *EPOLL_WAITS,
    *SOCKET_WAITS,
    *(23, 270, 271),  # select, pselect6, ppoll
    *(34, 130),  # pause, rt_sigsuspend
    *(61, 247),  # wait4, waitid
    *(72, 73),  # fcntl, flock
    *(65, 70, 243),  # semop, msgrcv, mq_timedreceive
}
_WAIT_FOR_ALL, _ABSOLUTE = 0x100, 1
_FUTEX_WAIT, _FUTEX_WAIT_UNTIL, _FUTEX_PRIVATE, _FUTEX_REALTIME = 0, 9, 128, 256
_ONE_THREADS_SCHEDULER_CLOCK = 6
_LENGTH_AT, _NAME_AT, _LISTING_BYTES = 16, 19, 4096
_text = ctypes.create_string_buffer(256)


class Call(NamedTuple):
    number: int  # -1 for a thread that is in none
    arguments: tuple[int, ...] = ()
    stack_pointer: int = 0
    program_counter: int = 0  # just after the instruction

    @property
    def is_wait(self) -> bool:
        return self.number in _WAITS and not (self.number == RECEIVE and self.arguments[3] & _WAIT_FOR_ALL)

    @property
    def word(self) -> int | None:
        """The address of the futex, if it waits on one."""
        return self.arguments[0] if self.number == FUTEX else None

    def deadline(self) -> float | None:
        """On the monotonic clock, for a wait that only this time or another thread of ours can end."""
        if self.number == CLOCK_NANOSLEEP and self.arguments[1] == _ABSOLUTE:
            return _time_at(self.arguments[2], is_realtime=self.arguments[0] == time.CLOCK_REALTIME)
        if self.number != FUTEX or not self.arguments[1] & _FUTEX_PRIVATE:
            return None
        operation, timeout = self.arguments[1] & 0x7F, self.arguments[3]
        if operation in (_FUTEX_WAIT, _FUTEX_WAIT_UNTIL) and not timeout:
            return math.inf
        if operation == _FUTEX_WAIT_UNTIL:
            return _time_at(timeout, is_realtime=bool(self.arguments[1] & _FUTEX_REALTIME))
        return None

    def again(self) -> int:
        """The number to go on with. With a relative timeout, its own would start the whole time afresh."""
        number, arguments = self.number, self.arguments
        is_relative = (
            number == NANOSLEEP
            or (number == CLOCK_NANOSLEEP and arguments[1] != _ABSOLUTE)
            or (number == POLL and milliseconds(arguments[2]) > 0)
            or (number == FUTEX and arguments[1] & 0x7F == _FUTEX_WAIT and arguments[3])
        )
        return RESTART if is_relative else number


RUNNING = Call(-1)


def milliseconds(argument: int) -> int:
    return ctypes.c_int(argument).value


def read_keeping_gil(thread_id: int, name: bytes) -> bytes:
    """The start of one of the thread's files in /proc. Empty if it has ended."""
    return read_start(b"/proc/self/task/%d/%b" % (thread_id, name))


def read_start(path: bytes) -> bytes:
    """It keeps the GIL."""
    descriptor = libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    size = libc.read(descriptor, _text, ctypes.c_size_t(len(_text)))
    libc.close(descriptor)
    return _text.raw[: max(size, 0)]


def other_threads() -> set[int]:
    return _numbers_in(b"/proc/self/task")[0] - {threading.get_native_id()}


def open_descriptors() -> set[int]:
    numbers, used_for_listing = _numbers_in(b"/proc/self/fd")
    return numbers - {used_for_listing}


def _numbers_in(folder: bytes) -> tuple[set[int], int]:
    """And the descriptor that read them. `os.listdir` lets go of the GIL, which a busy thread keeps for its turn."""
    descriptor, found = libc.open(folder, os.O_RDONLY | os.O_CLOEXEC), set()
    if descriptor < 0:
        raise OSError(f"{folder.decode()} could not be listed")
    listing = ctypes.create_string_buffer(_LISTING_BYTES)
    try:
        while size := system_call("getdents64", descriptor, ctypes.addressof(listing), _LISTING_BYTES):
            entries, start = ctypes.string_at(listing, size), 0
            while start < size:
                found.add(entries[start + _NAME_AT : entries.index(0, start + _NAME_AT)])
                start += entries[start + _LENGTH_AT]
    finally:
        libc.close(descriptor)
    return {int(name) for name in found - {b".", b".."}}, descriptor


def of_thread(thread_id: int) -> Call | None:
    """None for a thread that has ended."""
    words = read_keeping_gil(thread_id, b"syscall").split()
    if len(words) < 9:
        return RUNNING if words else None
    *arguments, stack_pointer, program_counter = (int(word, 16) for word in words[1:])
    return Call(int(words[0]), tuple(arguments), stack_pointer, program_counter)


def clock_of(thread_id: int) -> int:
    """The id of its CPU clock, which Linux encodes as the complement of the thread's id above three flags."""
    return ~thread_id << 3 | _ONE_THREADS_SCHEDULER_CLOCK


def cpu_time(thread_id: int) -> int | None:
    """In nanoseconds. It moves whenever the thread runs at all."""
    try:
        return time.clock_gettime_ns(clock_of(thread_id))
    except OSError:
        return None


def _time_at(address: int, is_realtime: bool) -> float:
    seconds, nanoseconds = (ctypes.c_int64 * 2).from_address(address)
    return seconds + nanoseconds / 1e9 - (time.time() - time.monotonic() if is_realtime else 0)
