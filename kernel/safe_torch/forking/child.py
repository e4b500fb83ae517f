"""A child like that of `os.fork`, but in which the native thread pools still work.

Python's fork hooks run, and its other threads are gone, as libraries expect. Unlike after `os.fork`, their
`threading.local` values are not finalised, which would flush or delete what the parent still uses.
"""

import _imp
import contextlib
import functools
import gc
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator

from safe_torch.base import procfs
from safe_torch.base.linux import IS_LINUX, libc_holding_gil, signals_blocked
from safe_torch.forking import bare, calls, fork, gil, interpreter, native_threads, process_id, reviving
from safe_torch.forking.census import Census
from safe_torch.forking.libraries import Library
from safe_torch.forking.pausing import Paused, PausedThreads

# Their threads spin between jobs, and a job lasts only as long as the call that asked for it.
_ONLY_COMPUTE = re.compile(r"lib(gomp|omp|iomp5|tbb)[-.]|openblas")
_WRITING = ("write", "writev", "pwrite", "pwrite64", "fwrite", "send", "sendto", "sendmsg")
_SECONDS_FOR_WORK_TO_END = 0.1
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")

_census = Census(lambda thread: False)


def fork_with_threads(prepare: Callable[[], None] = lambda: None) -> int:
    """From any thread. The id of our child, or zero in it. `prepare` runs there before the pools' threads do.

    The child must end with `os._exit`. It does so by itself if `prepare` raises.
    """
    if not IS_LINUX or gil.locate() is None:
        if (pid := os.fork()) == 0:
            with _or_exit():
                prepare()
        return pid
    parent, others, runtimes = os.getpid(), calls.other_threads(), _runtimes(len(sys.modules))
    still, forker, pools = PausedThreads(), None, dict[int, Library]()
    with fork.ONE_AT_A_TIME, signals_blocked():
        if others and not has_started_gpu() and isinstance(found := _forker(), fork.ThreadKeepingForker):
            forker, pools = found, _pools_at_rest(others)
        with _fork_hooks():
            pid, still = _fork(forker) if others else (bare.bare_fork(), still)
        if pid:
            return pid
        with _or_exit():
            interpreter.become_forked_child()
            prepare()
            if forker and still.paused:
                _revive_pools(forker, still, pools, parent)
            else:
                native_threads.forget_pools(runtimes)
    return 0


def has_started_gpu() -> bool:
    """The driver's own fork handlers must then run, so that the child cannot touch the parent's work on the device."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and getattr(cuda, "is_initialized", bool)():
        return True
    return _has_gpu_device() and not procfs.open_files(os.getpid()).isdisjoint(_GPU_DEVICES)


@functools.cache
def _has_gpu_device() -> bool:
    return any(map(os.path.exists, _GPU_DEVICES))


@functools.lru_cache(maxsize=1)
def _runtimes(module_count: int) -> list[Library]:
    """Looked for again after any import."""
    return native_threads.pool_runtimes()


@functools.cache
def _forker() -> fork.Forker:
    return fork.best_forker(gil.locate())


def _fork(forker: fork.ThreadKeepingForker | None) -> tuple[int, PausedThreads]:
    if forker:
        with contextlib.suppress(fork.NeverStill):
            return fork.when_still(_census, lambda plumbing, users: forker.fork_child())
    # OpenBLAS's fork handler waits for ever if another thread is using its pool.
    _wait_while(lambda: any(map(fork.is_running, _census.take()[0])), 10 * _SECONDS_FOR_WORK_TO_END)
    return bare.between_demands(libc_holding_gil.fork), PausedThreads()


def _pools_at_rest(threads: Iterable[int]) -> dict[int, Library]:
    """The owner of each native thread. All that the child will want to know of them is found out here, and kept."""
    pools = {number: owner for number in threads if (owner := _owner_of(number))}
    for library in set(pools.values()):
        process_id.links_to_redirect(library, os.getpid())
    writers = [number for number, library in pools.items() if _may_write(library)]
    _wait_while(lambda: calls.RUNNING in map(calls.of_thread, writers), _SECONDS_FOR_WORK_TO_END)
    return pools


@functools.lru_cache(maxsize=4096)
def _owner_of(thread_id: int) -> Library | None:
    _wait_while(lambda: not native_threads.descriptor_of(thread_id) and fork.is_running(thread_id), 1.0)  # it is new
    return native_threads.owner_of(native_threads.descriptor_of(thread_id))


@functools.cache
def _may_write(library: Library) -> bool:
    return not _ONLY_COMPUTE.search(library.name) and any(map(library.links_to, _WRITING))


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.0005)


def _revive_pools(
    forker: fork.ThreadKeepingForker, still: PausedThreads, pools: dict[int, Library], parent: int
) -> None:
    """Not of a library that is in the middle of the parent's work and could write it out a second time."""
    paused = {number: each for number, each in still.paused.items() if number in pools}
    busy = {pools[number] for number, each in paused.items() if _is_at_work(each) and _may_write(pools[number])}
    wanted = {
        number: each
        for number, each in paused.items()
        if each.may_serve_a_pool and not each.wants_gil and pools[number] not in busy
    }
    for number in still.paused.keys() - wanted.keys():
        forker.machine.mark_as_ended(still.paused[number].descriptor)
    for library in {pools[number] for number in wanted}:
        process_id.hide_change_from(library, parent)
    reviving.restore_traits(wanted, reviving.start_threads(forker.machine, wanted))


def _is_at_work(thread: Paused) -> bool:
    return thread.call.number == calls.RUNNING.number


@contextlib.contextmanager
def _fork_hooks() -> Iterator[None]:
    """The parent's part of what `os.fork` does. `PyOS_BeforeFork` would also take a lock that pausing needs."""
    before, after = _hook_lists()
    pid = os.getpid()
    _run_hooks(reversed(before))
    _imp.acquire_lock()
    try:
        yield
    finally:
        if os.getpid() == pid:
            _imp.release_lock()
            _run_hooks(after)


def _run_hooks(hooks: Iterable[Callable[[], object]]) -> None:
    for hook in list(hooks):
        try:
            hook()
        except Exception:  # as `os.fork` does with a library's hook
            traceback.print_exc()


@functools.cache
def _hook_lists() -> list[list[Callable[[], object]]]:
    """Python shows them to nobody but the collector."""
    marks = (functools.partial(int), functools.partial(int))
    os.register_at_fork(before=marks[0], after_in_parent=marks[1])
    with interpreter.frozen_objects_listed():
        lists = [each for each in gc.get_referrers(*marks) if type(each) is list]
    return [next(each for each in lists if mark in each) for mark in marks]


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    """Nothing may unwind into the parent's code."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)
