"""The locks that a failed process's threads may have held, and how its copy frees them, since those threads are gone.

glibc frees its own only in `fork()`, which takes them first and so would wait for ever. None has a public name, so each
is found by its shape. One that is not found stays as it was, and at worst a question to the copy runs out of time.
"""

import _imp
import ctypes
import os
import struct
import sys
import threading
import time

from safe_torch.base import procfs
from safe_torch.base.linux import MUTEX_BYTES
from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.forking import gil, lock_queues

GIL_STATE_AT = 16  # after the switch interval and the last holder
MUTEX_STATE_BYTES = 16
_RECURSIVE_MUTEX = struct.pack("i20x", 1)  # what follows its state
_LOADER_BYTES, _ARENA_BYTES, _LIBC_DATA_BYTES = 4400, 2400, 8192
_STREAM_CHAIN_AT, _STREAM_LOCK_AT = 104, 136


def free_gil() -> bytes:
    """What a GIL holds, from GIL_STATE_AT on, when nobody has it or waits for it."""
    image, attributes = ctypes.create_string_buffer(gil.GIL_BYTES), ctypes.create_string_buffer(16)
    libc.pthread_condattr_init(attributes)
    libc.pthread_condattr_setclock(attributes, time.CLOCK_MONOTONIC)
    for offset in gil.CONDITIONS_AT:
        libc.pthread_cond_init(ctypes.byref(image, offset), attributes)
    return image.raw[GIL_STATE_AT:]


def of_the_loader() -> list[int]:
    """They are recursive mutexes, side by side in the loader's own record."""
    if not hasattr(libc, "_rtld_global"):
        return []
    start = ctypes.addressof(ctypes.c_char.in_dll(libc, "_rtld_global"))
    record = procfs.memory(os.getpid(), start, _LOADER_BYTES)
    found = {at for at in range(0, len(record), 8) if record.startswith(_RECURSIVE_MUTEX, at + MUTEX_STATE_BYTES)}
    return [start + at for at in sorted(found) if at - MUTEX_BYTES in found or at + MUTEX_BYTES in found]


def ring_of_arenas() -> tuple[int, int]:
    """malloc's main arena, whose first word is its lock, and where an arena points to the next. Zeros if not found."""
    # The main arena is defined between the standard input and output streams.
    start = min(ctypes.addressof(ctypes.c_char.in_dll(libc, name)) for name in ("_IO_2_1_stdin_", "_IO_2_1_stdout_"))
    pointer = _pointer_to_next_arena(start - _LIBC_DATA_BYTES // 2, _LIBC_DATA_BYTES * 3 // 2)
    following = ctypes.c_uint64.from_address(pointer).value if pointer else 0
    if 0 < pointer - following < _ARENA_BYTES:  # it is the only one
        return following, pointer - following
    if following and (its_pointer := _pointer_to_next_arena(following, _ARENA_BYTES)):
        return pointer - (its_pointer - following), its_pointer - following
    return 0, 0


def _pointer_to_next_arena(start: int, size: int) -> int:
    """An arena's last bin is never used, so both its links point back to it. A bitmap follows, and then the pointer."""
    words = procfs.words(os.getpid(), start, size // 8)
    empty = [index for index in range(len(words) - 4) if words[index] == words[index + 1] == start + 8 * index - 16]
    return start + 8 * empty[-1] + 32 if empty else 0


def free_the_rest() -> None:
    """In the copy, before anything else: those that can wait until Python runs."""
    lock_queues.empty_all()
    libc._IO_list_resetlock()
    stream = ctypes.c_uint64.in_dll(libc, "_IO_list_all").value
    while stream:
        if lock := ctypes.c_uint64.from_address(stream + _STREAM_LOCK_AT).value:
            ctypes.memset(lock, 0, MUTEX_STATE_BYTES)
        stream = ctypes.c_uint64.from_address(stream + _STREAM_CHAIN_AT).value
    # A module that was being imported stays half made, as it is for a circular import.
    importing = vars(sys.modules["_frozen_importlib"])
    importing["_module_locks"].clear()
    if _imp.lock_held():
        vars(_imp).update(acquire_lock=lambda: None, release_lock=lambda: None)
    vars(threading)["_active_limbo_lock"]._at_fork_reinit()
    if logging := sys.modules.get("logging"):
        vars(logging)["_after_at_fork_child_reinit_locks"]()
