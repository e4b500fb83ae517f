"""What each thread of a process waits for, read from /proc without its noticing."""

import contextlib
import functools
import os
import platform
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from safe_torch.base import linux, procfs
from safe_torch.base.incident import Thread, WaitKind

# fmt: off
_CALLS = {
    "x86_64": {0: "read", 1: "write", 7: "poll", 23: "select", 34: "pause", 35: "sleep", 42: "socket", 43: "socket",
               45: "socket", 47: "socket", 61: "wait4", 72: "file_lock", 73: "file_lock", 202: "futex", 230: "sleep",
               232: "epoll", 270: "select", 271: "ppoll", 281: "epoll", 288: "socket", 2: "open", 257: "open"},
    "aarch64": {22: "epoll", 25: "file_lock", 32: "file_lock", 63: "read", 64: "write", 72: "select", 73: "ppoll",
                98: "futex", 101: "sleep", 115: "sleep", 202: "socket", 203: "socket", 207: "socket", 212: "socket",
                242: "socket", 260: "wait4", 56: "open"},
}.get(platform.machine(), {})
# fmt: on
_TIMEOUT_ARGUMENT = {"futex": 3, "select": 4, "ppoll": 2}
_MILLISECONDS_ARGUMENT = {"poll": 2, "epoll": 3}
_FUTEX_WAITS, _FUTEX_PRIVATE = (0, 9), 128
_GIL_BYTES = 32 + 48 + linux.MUTEX_BYTES  # its fields, its condition variable and its mutex
_LARGEST_JOIN_STATE = 3
_DESCRIPTOR_AROUND_ROBUST_LIST = range(-64, 1024)
_OPENMP = re.compile(r"lib(gomp|omp|iomp5)[-.]")

OPENMP_BARRIER = "an OpenMP barrier"


@dataclass(frozen=True)
class Wait:
    kind: WaitKind
    words: str
    timed: bool
    target: int | None = None  # the thread, or the child process, that alone can end it
    detail: tuple[int, ...] = ()  # tells one wait from the next of its kind
    lock_file: str = ""
    is_private: bool = False  # no other process can end it

    def note_on(self, thread: Thread) -> None:
        thread.waits_for, thread.wait_kind, thread.wait_target = self.words, self.kind, self.target
        thread.wait_is_timed = self.timed
        note_lock_file(thread, self.lock_file)


def note_lock_file(thread: Thread, path: str) -> None:
    thread.lock_file = path
    with contextlib.suppress(OSError):
        inode = os.stat(path).st_ino
        # A waiter's row has an arrow before its kind. Devices are not compared: on btrfs and overlays they differ.
        rows = re.findall(rf"^\d+: \w+ +\w+ +\w+ (-?\d+) \w+:\w+:{inode} ", procfs.read("/proc/locks"), re.MULTILINE)
        thread.lock_holders = sorted(set(map(int, rows)))


class GilReader(NamedTuple):
    """Another process's GIL."""

    address: int
    thread_id_offset: int

    def holder(self, pid: int) -> tuple[int, int] | None:
        """The thread that holds it, and how many times it has changed hands."""
        fields = procfs.words(pid, self.address, 4)
        if len(fields) < 4 or fields[2] & 0xFFFFFFFF != 1:
            return None
        thread_id = procfs.words(pid, fields[1] + self.thread_id_offset, 1)
        return (thread_id[0], fields[3]) if thread_id else None


def of_process(pid: int, gil: GilReader | None = None) -> dict[int, Wait | None]:
    """None for a thread that is running, or that cannot be read."""
    threads = procfs.thread_ids(pid)
    return {thread_id: of_thread(pid, thread_id, threads, gil) for thread_id in threads}


def of_thread(pid: int, thread_id: int, threads: list[int], gil: GilReader | None) -> Wait | None:
    call = procfs.system_call(pid, thread_id)
    if call is None or call.number < 0:
        return None
    name, arguments = _CALLS.get(call.number, ""), call.arguments
    if name in _TIMEOUT_ARGUMENT:
        timed = arguments[_TIMEOUT_ARGUMENT[name]] != 0
    elif name in _MILLISECONDS_ARGUMENT:
        timed = not arguments[_MILLISECONDS_ARGUMENT[name]] & 0x80000000
    else:
        timed = name in ("sleep", "socket", "open", "")  # a socket's timeout is not among the arguments
    if name == "futex" and arguments[1] & 0x7F in _FUTEX_WAITS:
        return _futex_wait(pid, thread_id, call, timed, threads, gil)
    if name == "ppoll" and not arguments[1]:  # of no descriptors, which is how aarch64 pauses
        name = "sleep" if timed else "pause"
    if name == "sleep" or (name == "select" and timed and not arguments[0]):
        return Wait("sleep", "a sleep to end", True)
    if name == "wait4":
        child = arguments[0] & 0xFFFFFFFF
        if 0 < child < 0x80000000:
            return Wait("child", f"child process {child} to end", False, child)
        return Wait("child", "any child process to end", False)
    if name in ("read", "write", "file_lock"):
        return _descriptor_wait(name, procfs.descriptor_target(pid, arguments[0]))
    if name == "socket":
        return Wait("socket", "a socket", timed)
    words = {
        "open": "a file or a named pipe to open",
        "pause": "a signal",
        "futex": "a lock",
        "": "a system call to return",
    }
    return Wait("other", words.get(name, "a pipe or a socket"), timed)


def is_sleep(call: procfs.SystemCall) -> bool:
    return _CALLS.get(call.number) == "sleep"


def _descriptor_wait(call: str, target: str) -> Wait:
    if call == "file_lock":
        return Wait("file_lock", f"a file lock on {target or 'a file'}", False, lock_file=target)
    kind = target.partition(":")[0]
    name = {"pipe": "a pipe", "socket": "a socket"}.get(kind, target or "a file")
    if call == "read":
        return Wait("socket" if kind == "socket" else "other", f"data from {name}", False)
    return Wait("full_pipe" if kind == "pipe" else "other", f"room in {name}, which nothing is reading", False)


def _futex_wait(
    pid: int, thread_id: int, call: procfs.SystemCall, timed: bool, threads: list[int], gil: GilReader | None
) -> Wait:
    address, operation, expected = call.arguments[0], call.arguments[1], call.arguments[2] & 0xFFFFFFFF
    detail = (address, expected, call.stack_pointer)
    if gil and 0 <= address - gil.address < _GIL_BYTES and (holder := gil.holder(pid)):
        # A waiter's timeout only makes it ask again, so this wait is endless too.
        return Wait("gil", f"the GIL, held by thread {holder[0]}", False, holder[0], (holder[1],), is_private=True)
    is_private = bool(operation & _FUTEX_PRIVATE)
    wait = functools.partial(Wait, detail=detail, is_private=is_private)
    if not is_private and (joined := _joined_thread(address, expected, threads)):
        return Wait("join", f"thread {joined} to end", timed, joined, detail, is_private=True)
    if expected == 2 and is_private and len(mutex := procfs.memory(pid, address, 20)) == 20:
        state, _, owner, users, kind = struct.unpack("iIiIi", mutex)
        if state == 2 and users >= 1 and kind & ~0x303 == 0 and owner > 0:
            if owner == thread_id:
                return wait("mutex", "a mutex that it holds itself", timed, owner)
            if owner in threads:
                return wait("mutex", f"a mutex held by thread {owner}", timed, owner)
            return wait("orphaned_mutex", f"a mutex held by thread {owner}, which is gone", timed)
    if is_private and not timed and thread_id == pid and gil is None and _is_called_from_openmp(pid, call):
        return wait("openmp" if len(threads) == 1 else "barrier", OPENMP_BARRIER, False)
    return wait("lock", "a lock or a condition variable", timed)


def _joined_thread(address: int, expected: int, threads: list[int]) -> int | None:
    """pthread_join waits for the system to clear a word in the other thread's descriptor. In older glibcs that word is
    the thread's id. In newer ones it is a state, and only its place tells whose it is."""
    if expected in threads and expected > _LARGEST_JOIN_STATE:
        return expected
    heads = ((thread, linux.robust_list_of(thread)) for thread in threads)
    return next((thread for thread, head in heads if head and address - head in _DESCRIPTOR_AROUND_ROBUST_LIST), None)


def _is_called_from_openmp(pid: int, call: procfs.SystemCall) -> bool:
    maps = procfs.Maps.of(pid)
    code = (maps.code_at(address) for address in (call.program_counter, *procfs.words(pid, call.stack_pointer, 32)))
    names = (os.path.basename(mapping.path) for mapping in code if mapping)
    caller = next((name for name in names if not name.startswith(("libc.", "libc-", "libpthread"))), "")
    return bool(_OPENMP.match(caller))


def endless(pid: int, gil: GilReader | None) -> dict[int, Wait]:
    """In one sample, the waits that keep a process's first thread from ever going on. Empty if nothing proves that."""
    threads = procfs.thread_ids(pid)

    @functools.cache
    def wait_of(thread: int) -> Wait | None:
        # A thread that waits for the GIL wakes every few milliseconds, so it can be caught running.
        return of_thread(pid, thread, threads, gil) or of_thread(pid, thread, threads, gil)

    if (own := wait_of(pid)) is None:
        return {}
    holder = gil.holder(pid) if gil else None
    if cycle := chain_into_cycle(pid, wait_of) or (holder and chain_into_cycle(holder[0], wait_of)):
        return cycle
    # With every thread in an endless wait that only another of them could end, nobody is left to release a mutex.
    if not all((wait := wait_of(thread)) and wait.is_private and not wait.timed for thread in threads):
        return {}
    if own.kind in ("mutex", "orphaned_mutex", "openmp"):
        return {pid: own}
    return next(({pid: own, **cycle} for thread in threads if (cycle := chain_into_cycle(thread, wait_of))), {})


def chain_into_cycle(start: int, wait_of: Callable[[int], Wait | None]) -> dict[int, Wait]:
    """The endless waits that lead from this thread into a cycle of two or more threads. Empty if none does."""
    chain: dict[int, Wait] = {}
    thread = start
    while (wait := wait_of(thread)) and wait.kind in ("mutex", "join", "gil") and not wait.timed and wait.target:
        chain[thread] = wait
        if wait.target in chain:
            # A thread that relocks its own mutex may be using it as a semaphore that another thread releases.
            return chain if wait.target != thread else {}
        thread = wait.target
    return {}
