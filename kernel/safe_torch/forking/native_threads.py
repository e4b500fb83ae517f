"""Which libraries own the native threads that a snapshot could not keep, and whether they can do without them."""

import contextlib
import ctypes
import functools
import os
import re
import struct
import threading
from collections.abc import Set

from safe_torch.base.linux import address_of, libc, robust_list_of

# After a plain fork, each restarts its threads by itself after a fork or is reset by a fixup.
_SURVIVORS = re.compile(r"lib(gomp|omp|iomp5)[-.]|openblas|^workqueue\.|^jemalloc_bg_thd$")
# torch's pthreadpool has a fork handler. Its inter-op and distributed threads, which are std::threads, have none.
_SURVIVORS_UNLESS_CPP_THREAD = re.compile(r"libtorch_cpu\.")
# Arrow's pools have one too. The threads of the cloud clients that it bundles, which are plain C's, have none.
_SURVIVORS_IF_CPP_THREAD = re.compile(r"libarrow\.")
_DESCRIPTOR_BYTES = 1536


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("library", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def owners(lost: Set[int], ran_fork_handlers: bool) -> list[str]:
    """Paths of the libraries that would miss these threads."""
    return sorted({_owner(number, ran_fork_handlers) for number in lost} - {""})


@functools.lru_cache(maxsize=4096)
def _owner(thread_id: int, ran_fork_handlers: bool) -> str:
    try:
        routine, argument = _start_of(thread_id)
        library = _library_at(routine)
        is_cpp_thread = "libstdc++" in library
        if is_cpp_thread:  # the argument is an object whose vtable lies in the library that made the thread
            library = _library_at(_words_at(argument, 8)[0]) or library
        with open(f"/proc/self/task/{thread_id}/comm") as file:
            thread_name = file.read().strip()
    except (OSError, ValueError):
        return ""  # it has ended, or it is the system's own, or this libc hides its owner
    if not ran_fork_handlers:
        return library
    name = os.path.basename(library)
    survives = _SURVIVORS.search(name) or _SURVIVORS.search(thread_name) or library == _interpreter()
    of_this_kind = _SURVIVORS_IF_CPP_THREAD if is_cpp_thread else _SURVIVORS_UNLESS_CPP_THREAD
    return "" if survives or of_this_kind.match(name) else library


def _start_of(thread_id: int) -> tuple[int, int]:
    """A thread's start routine and its argument. Unlike its stack pointer, these can be had while it runs."""
    offset = _start_routine_offset()
    routine, argument = _words_at(_descriptor_of(thread_id) + offset, 16)
    return routine, argument


@functools.cache
def _start_routine_offset() -> int:
    """Found in a Python thread, whose start routine is known to lie in the interpreter."""
    for thread in threading.enumerate():
        if thread.daemon and thread.native_id:
            for index, word in enumerate(_words_at(_descriptor_of(thread.native_id), _DESCRIPTOR_BYTES)):
                if word and _library_at(word) == _interpreter():
                    return 8 * index
    raise ValueError("no start routine found")


def _descriptor_of(thread_id: int) -> int:
    """glibc registers an address inside each thread's descriptor with the system, as its robust list."""
    if not (head := robust_list_of(thread_id)):
        raise ValueError("the thread has ended, or has not started yet")
    return head


def _words_at(address: int, size: int) -> tuple[int, ...]:
    with open("/proc/self/mem", "rb", buffering=0) as memory, contextlib.suppress(OverflowError, struct.error):
        return struct.unpack(f"{size // 8}Q", os.pread(memory.fileno(), size, address))
    raise ValueError("unreadable address")


@functools.lru_cache(maxsize=256)
def _library_at(address: int) -> str:
    info = _SymbolInfo()
    return os.fsdecode(info.library or b"") if libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info)) else ""


def _interpreter() -> str:
    return _library_at(address_of(ctypes.pythonapi.Py_IncRef))
