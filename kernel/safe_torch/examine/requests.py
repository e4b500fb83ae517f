"""What an examiner can have any thread of an armed process do, by a signal: hold still, take the GIL, or copy it.

Invariant: no Python runs in the failed process, and nothing in it is changed. The handler, in `requests_*.s`, makes
a bare clone. Only the copy is repaired: its locks are freed, and Python goes on in a new thread, which has a stack, a
malloc arena and a thread state that the failure never touched.
"""

import contextlib
import ctypes
import enum
import functools
import mmap
import os
import signal
import struct
from collections.abc import Callable

from safe_torch.base import parking, procfs
from safe_torch.base.linux import MACHINE, address_of, libc, system_call
from safe_torch.examine import locks
from safe_torch.forking import gil

CODE = {
    "x86_64": bytes.fromhex(
        "000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000f30f1efa"
        "837e08b27401c3534889f3837b1801721c7708ff15b3ffffffeb12b838000000488b7b2031f60f054885c074228b7b1c5b85ff74"
        "06ff2599ffffffb8270000000f0589c7be13000000ff258dffffff488b058effffff488b158fffffff4885c07413c70000000000"
        "488b0410483b0571ffffff75ed488b2d78ffffff488b7d08488b7510488b55184889d9ff55004883c52048837d000075e389c785"
        "c07407b8e70000000f05b8220000000f05ebf7"
    ),
    "aarch64": bytes.fromhex(
        "000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000290840b9"
        "3f39013140000054c0035fd6f30301aaf4031eaa691a40b93f050071430100548800005450fdff5800023fd606000014881b80d2"
        "601240f9010080d2010000d4600100b4fe0314aa601e40b96000003430fcff5800021fd6881580d2010000d461028052d0fbff58"
        "00021fd6c9fbff58eafbff58c90000b4eb0309aa7f0100b96b696af87f0109eba1ffff5454fbff58900240a9810a41a9e30313aa"
        "00023fd6890e42f869ffffb560000034c80b80d2010000d4280980d2000080d2010080d2020080d2030080d2010000d4faffff17"
    ),
}
_HANDLER_AT, _SIGNAL_CODE = 48, -78
_CLONE_PARENT = 0x8000
_SECONDS_TO_BEGIN = 30  # a copy that has not begun its work by then ends itself


class Action(enum.IntEnum):
    HOLD, TAKE_GIL, COPY = range(3)


class Siginfo(ctypes.Structure):
    """The system passes on its first 48 bytes."""

    _fields_ = (
        ("signum", ctypes.c_int64),
        ("code", ctypes.c_int64),
        ("examiner", ctypes.c_int32),
        ("user", ctypes.c_uint32),
        ("action", ctypes.c_int32),
        ("seconds", ctypes.c_int32),
        ("clone_flags", ctypes.c_int64),
        ("address", ctypes.c_char * 8),  # where the examiner listens for the copy
        ("unused", ctypes.c_char * 80),
    )


def is_heeded_by(pid: int) -> bool:
    return procfs.is_caught(pid, parking.REQUEST)


def send(pid: int, thread_id: int, action: Action, seconds: int, address: bytes = b"") -> None:
    """Afterwards the thread sleeps for `seconds`. With none, it stops the whole process.

    A copy is our own child if the process is, and otherwise that process's, so that user code never sees it.
    """
    status = procfs.stat(pid)
    flags = signal.SIGCHLD | (_CLONE_PARENT if status and status.parent == os.getpid() else 0)
    request = Siginfo(parking.REQUEST, _SIGNAL_CODE, os.getpid(), os.getuid(), action, seconds, flags, address)
    with contextlib.suppress(OSError):  # it has ended
        system_call("rt_tgsigqueueinfo", pid, thread_id, parking.REQUEST, ctypes.addressof(request))


@functools.cache
def handler(in_the_copy: Callable[[Siginfo], None]) -> int | None:
    """The address of the signal's handler. None where no copy can be made."""
    found = gil.locate() if MACHINE in CODE and hasattr(libc, "gnu_get_libc_version") else None
    if found is None:
        return None
    start_thread = ctypes.CFUNCTYPE(None, ctypes.POINTER(Siginfo))(lambda request: in_the_copy(request.contents))
    blocked = (ctypes.c_uint64 * 16)(~parking.bit(signal.SIGALRM))
    free_gil, new_thread = ctypes.create_string_buffer(locks.free_gil()), ctypes.c_ulong()
    calls: list[tuple[object, int, int, int]] = [
        (libc.sigprocmask, signal.SIG_SETMASK, ctypes.addressof(blocked), 0),
        *((libc.signal, signum, signal.SIG_DFL, 0) for signum in (*parking.FATAL, signal.SIGALRM)),
        (libc.alarm, _SECONDS_TO_BEGIN, 0, 0),
        *((libc.memset, lock, 0, locks.MUTEX_STATE_BYTES) for lock in locks.of_the_loader()),
        (libc.memcpy, found.address + locks.GIL_STATE_AT, ctypes.addressof(free_gil), len(free_gil) - 1),
        (libc.pthread_create, ctypes.addressof(new_thread), 0, address_of(start_thread)),
    ]
    words = [word for function, *arguments in calls for word in (address_of(function), *arguments)]
    table = (ctypes.c_uint64 * (len(words) + 1))(*words)
    functions = map(address_of, (ctypes.pythonapi.PyGILState_Ensure, libc.sleep, libc.kill))
    header = struct.pack("6Q", *functions, *locks.ring_of_arenas(), ctypes.addressof(table))
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(header + CODE[MACHINE][len(header) :])
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    if libc.mprotect(ctypes.c_void_p(start), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        return None  # a security policy forbids executable memory
    # Never freed, for a crash may come while Python is shutting down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((page, table, start_thread, blocked, free_gil, new_thread)))
    return start + _HANDLER_AT
