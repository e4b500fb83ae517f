"""From Python 3.13, releasing a lock hands it straight to a thread that has waited a while. If that thread is not in
this process, the lock is never free again. So threads that will not be revived must leave Python's queues of waiters.

No call here releases the GIL.
"""

import ctypes
import os
import sys
from collections.abc import Iterable

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.forking.pausing import Paused

# A waiter's entry is on its own stack: the semaphore that it sleeps on, then its links in a circular list.
_LINKS_AFTER_SEMAPHORE = 32
_NEXT, _PREVIOUS = 0, 8


def empty_all() -> None:
    """When no other thread is coming back."""
    if hasattr(ctypes.pythonapi, "_PyParkingLot_AfterFork"):
        ctypes.pythonapi._PyParkingLot_AfterFork()


def remove(threads: Iterable[Paused]) -> None:
    if sys.version_info < (3, 13):
        return
    for thread in threads:
        if thread.call.word and thread.call.stack_pointer <= thread.call.word < thread.descriptor:
            _unlink(thread.call.word + _LINKS_AFTER_SEMAPHORE)


def _unlink(entry: int) -> None:
    following, previous = _read(entry + _NEXT), _read(entry + _PREVIOUS)
    if _read(following + _PREVIOUS) == entry == _read(previous + _NEXT):  # otherwise it waits for something else
        ctypes.c_uint64.from_address(following + _PREVIOUS).value = previous
        ctypes.c_uint64.from_address(previous + _NEXT).value = following


def _read(address: int) -> int:
    """Zero if nothing is mapped there."""
    word, memory = ctypes.c_uint64(), libc.open(b"/proc/self/mem", os.O_RDONLY | os.O_CLOEXEC)
    libc.pread(memory, ctypes.byref(word), ctypes.c_size_t(8), ctypes.c_uint64(address))
    libc.close(memory)
    return word.value
