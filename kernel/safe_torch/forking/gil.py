"""Finds the GIL in memory, so that the supervisor can see who holds it, and a snapshot who waits for it."""

import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from safe_torch.base.linux import MUTEX_BYTES, libc_holding_gil

NO_DEMANDS_SECONDS = 1.0  # a switch interval for steps that a demand for the GIL would leave waiting for ever
_RUNTIME_BYTES = 1 << 20
_ODD_INTERVAL = 4871  # microseconds
_SWITCHES_AT, _CONDITION_AT, _MUTEX_AT = 24, 32, 80
_SECOND_CONDITION_AT = _MUTEX_AT + MUTEX_BYTES  # it has two conditions, each followed by its mutex
CONDITIONS_AT = (_CONDITION_AT, _SECOND_CONDITION_AT)
GIL_BYTES = 2 * _SECOND_CONDITION_AT - _CONDITION_AT


class Gil(NamedTuple):
    address: int
    thread_id_offset: int  # where a thread state keeps its thread's id

    @property
    def memory(self) -> range:
        return range(self.address, self.address + GIL_BYTES)

    @property
    def condition(self) -> range:
        """What its waiters sleep on."""
        return range(self.address + _CONDITION_AT, self.address + _MUTEX_AT)

    def switches(self) -> int:
        """How many times it has changed hands."""
        return ctypes.c_uint64.from_address(self.address + _SWITCHES_AT).value

    def forget_waiters(self) -> bytes:
        """In a fork's child, which would wait for them to wake. Returns what `recall_waiters` needs."""
        before, libc = ctypes.string_at(self.condition.start, len(self.condition)), libc_holding_gil
        attributes = ctypes.create_string_buffer(16)
        libc.pthread_condattr_init(attributes)
        libc.pthread_condattr_setclock(attributes, time.CLOCK_MONOTONIC)
        libc.pthread_cond_init(ctypes.c_void_p(self.condition.start), attributes)
        libc.pthread_mutex_init(ctypes.c_void_p(self.address + _MUTEX_AT), None)
        return before

    def recall_waiters(self, condition: bytes) -> None:
        """Just before they are revived, and while there is no other thread. It keeps the GIL, as memmove would not."""
        (ctypes.c_ubyte * len(condition)).from_address(self.condition.start)[:] = list(condition)
        # Their waits ran out long ago. Seeing that it has changed hands, they wait again instead of demanding it.
        ctypes.c_uint64.from_address(self.address + _SWITCHES_AT).value += 1


@functools.cache
def locate() -> Gil | None:
    """Offsets differ between builds, so both are searched for by their known contents. The GIL's struct opens with
    the switch interval, its last holder and whether it is locked."""
    with switch_interval((_ODD_INTERVAL + 0.5) / 1e6), contextlib.suppress(OSError, ValueError):
        runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
        state = this_thread_state()
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            # The interval alone, as the read itself lets another thread become the last holder.
            contents, opening = os.pread(memory.fileno(), _RUNTIME_BYTES, runtime), struct.pack("Q", _ODD_INTERVAL)
            thread_id = os.pread(memory.fileno(), 512, state).index(struct.pack("Q", threading.get_native_id()))
        offset = contents.index(opening)
        while ctypes.c_uint64.from_address(runtime + offset + 8).value != state:
            offset = contents.index(opening, offset + 1)
        return Gil(runtime + offset, thread_id)
    return None


def this_thread_state() -> int:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()


@contextlib.contextmanager
def switch_interval(seconds: float) -> Iterator[None]:
    """How long a thread that begins to wait for the GIL now will wait before it demands it."""
    microseconds = round(sys.getswitchinterval() * 1e6)
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval((microseconds + 0.5) / 1e6)  # it is stored rounded down
