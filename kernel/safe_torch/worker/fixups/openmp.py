"""After a plain fork, libgomp (torch, scikit-learn, LightGBM, numba) waits for ever for threads that are gone.

It finds its pool through thread-local storage alone. Zeroing that makes this thread look new, so the next
parallel region starts a new pool. Pausing the pool before the fork would work too, but would cost the live worker
its threads after every cell.
"""

import ctypes
import os
from typing import Any

from safe_torch.base.linux import libc
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

_THREAD_LOCAL_SEGMENT = 7


class _Segment(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("offset", ctypes.c_uint64),
        ("address", ctypes.c_uint64),
        ("physical_address", ctypes.c_uint64),
        ("initialised_size", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("alignment", ctypes.c_uint64),
    )


class _Library(ctypes.Structure):
    _fields_ = (
        ("base", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("segments", ctypes.POINTER(_Segment)),
        ("segment_count", ctypes.c_uint16),
        ("counters", ctypes.c_uint64 * 2),
        ("storage_id", ctypes.c_size_t),
    )


_VISITOR = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.c_void_p)


def _runtimes() -> list[tuple[str, int, int]]:
    """Each loaded libgomp's path, and the id and size of its thread-local storage."""
    found = []

    def visit(pointer: Any, *_: Any) -> int:
        library = pointer.contents
        if os.path.basename(library.path).startswith(b"libgomp"):
            for segment in library.segments[: library.segment_count]:
                if segment.type == _THREAD_LOCAL_SEGMENT and not segment.initialised_size:
                    found.append((os.fsdecode(library.path), library.storage_id, segment.size))
        return 0

    libc.dl_iterate_phdr(_VISITOR(visit), None)
    return found


def _forget_pools(_: Any, __: None, context: RestoreContext) -> None:
    for path, storage_id, size in _runtimes() if context.has_lost_native_threads else ():
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        if hasattr(runtime, "kmp_get_stacksize"):  # LLVM's runtime under this name; it handles forks itself
            continue
        threads, dynamic = runtime.omp_get_max_threads(), runtime.omp_get_dynamic()
        find_storage = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t * 2)(("__tls_get_addr", libc))
        ctypes.memset(find_storage((ctypes.c_size_t * 2)(storage_id, 0)), 0, size)
        runtime.omp_set_num_threads(threads)
        runtime.omp_set_dynamic(dynamic)


GNU_OPENMP = Fixup("ctypes", _forget_pools, before_a_move=True)
