"""The Linux calls that the standard library lacks. On a system that lacks one too, it does nothing."""

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Iterator

IS_LINUX = sys.platform == "linux"
libc = ctypes.CDLL(None, use_errno=True)
# Calls through this handle keep the GIL, so that no other Python thread moves meanwhile.
libc_holding_gil = ctypes.PyDLL(None)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_CLOSE_ON_EXEC = 1
_RLIMIT_LOCKS, _MARK = 10, 1 << 30
FILE_CLOCK_LAG = 0.01  # files are stamped by a clock that ticks at least a hundred times a second
_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_ALL_SIGNALS = b"\xff" * 128
# Calls that glibc does not wrap, or not in every version. Code that only runs on x86-64 has its own numbers.
_GENERIC_CALLS = {"clone": 220, "get_robust_list": 100, "getdents64": 61, "tgkill": 131, "rt_tgsigqueueinfo": 240}
_CALLS = {
    "x86_64": {"clone": 56, "get_robust_list": 274, "getdents64": 217, "tgkill": 234, "rt_tgsigqueueinfo": 297},
    "ppc64le": {"clone": 120, "get_robust_list": 299, "getdents64": 202, "tgkill": 250, "rt_tgsigqueueinfo": 322},
    "aarch64": _GENERIC_CALLS,
    "riscv64": _GENERIC_CALLS,
}
MACHINE = os.uname().machine
MUTEX_BYTES = 48 if MACHINE == "aarch64" else 40  # of a pthread_mutex_t
_libc_with_errno = ctypes.PyDLL(None, use_errno=True)


def system_call(name: str, *arguments: int) -> int:
    """It keeps the GIL, and raises OSError if it fails or if its number on this machine is not known."""
    if not IS_LINUX or MACHINE not in _CALLS:
        raise OSError(errno.ENOSYS, f"{name} is not known on {sys.platform} for {MACHINE}")
    result: int = _libc_with_errno.syscall(*map(ctypes.c_long, (_CALLS[MACHINE][name], *arguments)))
    if result == -1:
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
    return result


def _prctl(option: int, value: int) -> None:
    if IS_LINUX:
        libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def die_with_parent() -> None:
    """SIGKILL, because a process parked in a fault handler blocks everything else."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def allow_tracing_by(pid: int) -> None:
    """Under Yama, let that process and its descendants read this one."""
    _prctl(_PR_SET_PTRACER, pid)


def mark_as_watched() -> None:
    """Our parent examines our failures, so nobody else need. The mark is a limit that Linux has long ceased to
    enforce, set to our own id: anyone can read it, and it does not hold for the children that inherit it."""
    if IS_LINUX:
        with contextlib.suppress(OSError, ValueError):  # its hard limit is low: failures are then reported twice
            resource.setrlimit(_RLIMIT_LOCKS, (_MARK + os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def is_watched_by_parent(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return IS_LINUX and resource.prlimit(pid, _RLIMIT_LOCKS)[0] == _MARK + pid
    return False


def signal_thread(pid: int, thread_id: int, signum: int) -> None:
    with contextlib.suppress(OSError):  # it has ended
        system_call("tgkill", pid, thread_id, signum)


def robust_list_of(thread_id: int) -> int:
    """Where any process's thread lists its robust mutexes, which glibc does inside its descriptor. Zero if unknown."""
    head, size = ctypes.c_ulong(), ctypes.c_ulong()
    with contextlib.suppress(OSError):
        system_call("get_robust_list", thread_id, ctypes.addressof(head), ctypes.addressof(size))
    return head.value


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    previous = ctypes.create_string_buffer(128)  # through libc: the signal module would build a set of enums
    libc_holding_gil.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS, previous)
    try:
        yield
    finally:
        libc_holding_gil.pthread_sigmask(signal.SIG_SETMASK, previous, None)


def kill_group_when_we_end() -> None:
    """Have the system kill our process group as it closes our descriptors, however we end.

    A pipe signals when its write end closes, but only if its read end is still open. So no other process is given
    these, and there are two, with their ends in opposite order. Arming a write end would kill us at once under gVisor.
    """
    if not (IS_LINUX and os.getsid(0) == os.getpid()):  # otherwise the group is not ours alone
        return
    (below_its_write_end, _), (moved, write_end) = os.pipe(), os.pipe()
    above_its_write_end = fcntl.fcntl(moved, fcntl.F_DUPFD_CLOEXEC, write_end)
    os.close(moved)
    for read_end in (below_its_write_end, above_its_write_end):
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def set_oom_score_adjustment(score: int) -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"%d" % min(score, 1000))


def oom_score_adjustment() -> int:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj") as file:
        return int(file.read())
    return 0


def own_pages(start: int, size: int) -> bool:
    """Takes the page faults of a write to this memory, and changes none of it. From Linux 5.14."""
    return libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _POPULATE_WRITE) == 0


def map_over(start: int, size: int, protection: int, flags: int, descriptor: int, offset: int = 0) -> bool:
    """Puts a map of the file in place of this memory."""
    map_file = ctypes.CFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", libc))
    return bool(map_file(start, size, protection, flags | _MAP_FIXED, descriptor, offset) == start)


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def memory_file(name: str) -> int:
    """The descriptor of a new file that has no path. Through libc, because conda's Pythons have no wrapper for it."""
    if hasattr(libc, "memfd_create") and (descriptor := libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)) >= 0:
        return descriptor
    import tempfile  # slow to import, and needed only on other systems

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
