"""Which library started a native thread, and how it does without that thread in a copy."""

import _thread
import contextlib
import ctypes
import functools
import os
import re
import threading
import time
from collections.abc import Set

from safe_torch.base import procfs
from safe_torch.base.linux import address_of, libc, robust_list_of
from safe_torch.forking import calls, libraries
from safe_torch.forking.libraries import Library

# After a plain fork, each restarts its threads by itself or is reset by `forget_pools`.
_SURVIVORS = re.compile(r"lib(gomp|omp|iomp5)[-.]|openblas|^workqueue\.|^jemalloc_bg_thd$")
# torch's pthreadpool has a fork handler. Its inter-op and distributed threads, which are std::threads, have none.
_SURVIVORS_UNLESS_CPP_THREAD = re.compile(r"libtorch_cpu\.")
# Arrow's pools have one too. The threads of the cloud clients that it bundles, which are plain C's, have none.
_SURVIVORS_IF_CPP_THREAD = re.compile(r"libarrow\.")
_DESCRIPTOR_WORDS = 288
_STORAGE_ID = 9  # RTLD_DI_TLS_MODID


def owners(lost: Set[int], ran_fork_handlers: bool) -> list[str]:
    """Paths of the libraries that would miss these threads."""
    return sorted({_missed_by(number, ran_fork_handlers) for number in lost} - {""})


@functools.lru_cache(maxsize=4096)
def _missed_by(thread_id: int, ran_fork_handlers: bool) -> str:
    library, is_cpp_thread = _origin(descriptor_of(thread_id))
    if library is None:
        return ""  # it has ended, or it is the system's own, or this libc hides its owner
    if not ran_fork_handlers:
        return library.path
    thread_name = procfs.read(f"/proc/self/task/{thread_id}/comm").strip()
    survives = _SURVIVORS.search(library.name) or _SURVIVORS.search(thread_name) or library == libraries.interpreter()
    of_this_kind = _SURVIVORS_IF_CPP_THREAD if is_cpp_thread else _SURVIVORS_UNLESS_CPP_THREAD
    return "" if survives or of_this_kind.match(library.name) else library.path


def descriptor_of(thread_id: int) -> int:
    """Its pthread_t, or zero. glibc registers an address inside that with the system, as its robust list."""
    head = robust_list_of(thread_id)
    return head and head - robust_list_of(0) + threading.get_ident()


def owner_of(descriptor: int) -> Library | None:
    """None also for a thread that Python started."""
    library, _ = _origin(descriptor)
    return None if library == libraries.interpreter() else library


def _origin(descriptor: int) -> tuple[Library | None, bool]:
    """By its start routine, which unlike its stack can be read while it runs. Also whether it is a std::thread."""
    offset = start_routine_offset()
    words = procfs.words(os.getpid(), descriptor + offset, 2) if descriptor and offset else ()
    library = libraries.at(words[0]) if len(words) == 2 else None
    if library is None or "libstdc++" not in library.name:
        return library, False
    # The argument is an object whose vtable lies in the library that made the thread.
    vtable = procfs.words(os.getpid(), words[1], 1)
    return (libraries.at(vtable[0]) if vtable else None) or library, True


@functools.cache
def start_routine_offset() -> int:
    """In a descriptor; zero if unknown. It starts a thread to find out, so call it once before any is paused."""
    seen: list[tuple[int, tuple[int, ...]]] = []

    def look() -> None:
        seen.append((threading.get_native_id(), procfs.words(os.getpid(), threading.get_ident(), _DESCRIPTOR_WORDS)))

    _thread.start_new_thread(look, ())
    while not seen or calls.cpu_time(seen[0][0]) is not None:
        time.sleep(0.0001)
    maps = procfs.Maps.of(os.getpid())
    interpreter = maps.code_at(address_of(ctypes.pythonapi.Py_IncRef))
    return next((8 * index for index, word in enumerate(seen[0][1]) if maps.code_at(word) == interpreter), 0)


def pool_runtimes() -> list[Library]:
    return [each for each in libraries.loaded() if each.name.startswith("libgomp") or "openblas" in each.name]


def forget_pools(runtimes: list[Library]) -> None:
    """In a copy that lacks them, libgomp and OpenBLAS would wait for their threads for ever. Now they start others."""
    for library in runtimes:
        with contextlib.suppress(OSError, ValueError):  # it was deleted, or is a build with other symbols
            runtime = ctypes.CDLL(library.path, os.RTLD_NOLOAD)
            if library.name.startswith("libgomp"):
                _forget_openmp_pool(library, runtime)
            elif not calls.other_threads():  # all threads share its one pool, which may be alive
                ctypes.c_int.in_dll(runtime, "blas_server_avail").value = 0


def _forget_openmp_pool(library: Library, runtime: ctypes.CDLL) -> None:
    """libgomp finds its pool through thread-local storage alone. Zeroing that makes this thread look new."""
    storage_id, size = ctypes.c_size_t(), library.zeroed_thread_local_bytes
    if hasattr(runtime, "kmp_get_stacksize") or not size:  # LLVM's runtime under this name; it handles forks itself
        return
    if libc.dlinfo(ctypes.c_void_p(runtime._handle), _STORAGE_ID, ctypes.byref(storage_id)):
        return
    threads, dynamic = runtime.omp_get_max_threads(), runtime.omp_get_dynamic()
    find_storage = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t * 2)(("__tls_get_addr", libc))
    ctypes.memset(find_storage((ctypes.c_size_t * 2)(storage_id.value, 0)), 0, size)
    runtime.omp_set_num_threads(threads)
    runtime.omp_set_dynamic(dynamic)
