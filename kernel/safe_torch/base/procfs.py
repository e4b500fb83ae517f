"""Access to /proc. No reader disturbs the process, and each returns nothing for one that is gone or closed to us."""

import bisect
import contextlib
import functools
import os
import signal
import struct
import threading
from collections.abc import Set
from typing import NamedTuple

from safe_torch.base import parking

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_EXITING_FLAG = 4
_STAT_COLUMNS = (1, 2, 7, 11, 12, 17, 19, 29)

Inode = tuple[int, int]


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    group: int
    page_faults: int
    cpu_ticks: int
    threads: int
    born: int
    blocked: int
    is_exiting: bool
    system_ticks: int  # the part of `cpu_ticks` that the system spent for it


class SystemCall(NamedTuple):
    number: int  # -1 for a thread that is stopped outside any call
    arguments: tuple[int, ...]
    stack_pointer: int
    program_counter: int


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str


def read(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, 1 << 16), b"")))
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def fields(path: str) -> dict[str, str]:
    """Of a file with a name and a value on each line."""
    rows = (line.replace(":", " ", 1).split() for line in read(path).splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def own_descriptors(besides: Set[int] = frozenset()) -> set[int]:
    found = set()
    for number in set(_numbers_in("/proc/self/fd")) - besides:
        with contextlib.suppress(OSError):  # the listing's own descriptor
            os.get_inheritable(number)
            found.add(number)
    return found


def inode_of(number: int) -> Inode | None:
    try:
        status = os.fstat(number)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def descriptor_target(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def open_files(pid: int) -> set[str]:
    return {descriptor_target(pid, number) for number in _numbers_in(f"/proc/{pid}/fd")}


def working_folder(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return ""


def thread_ids(pid: int) -> list[int]:
    return _numbers_in(f"/proc/{pid}/task")


def stat(pid: int, thread_id: int | None = None) -> Stat | None:
    text = read(f"/proc/{pid}/task/{thread_id}/stat" if thread_id else f"/proc/{pid}/stat")
    name, _, rest = text.partition("(")[2].rpartition(") ")
    values = rest.split()
    if len(values) < 30:
        return None
    parent, group, faults, user, system, threads, born, blocked = (int(values[i]) for i in _STAT_COLUMNS)
    is_exiting = bool(int(values[6]) & _EXITING_FLAG or int(values[28]) & parking.bit(signal.SIGKILL))
    return Stat(name, values[0], parent, group, faults, user + system, threads, born, blocked, is_exiting, system)


def is_alive(pid: int) -> bool:
    status = stat(pid)
    return status is not None and status.state not in "ZX"


def is_younger(pid: int, than: int) -> bool:
    """False if either is gone. Births are timed in ticks, so ids decide a tie."""
    one, other = stat(pid), stat(than)
    return bool(one and other and (one.born, pid) > (other.born, than))


def wakeups(pid: int, thread_id: int) -> int:
    return int(fields(f"/proc/{pid}/task/{thread_id}/status").get("voluntary_ctxt_switches", 0))


def cpu_time(pid: int, thread_id: int) -> int | None:
    """In nanoseconds, as the thread's own clock has it."""
    words = read(f"/proc/{pid}/task/{thread_id}/schedstat").split()
    return int(words[0]) if words else None


def system_call(pid: int, thread_id: int) -> SystemCall | None:
    """None also for a thread that is running."""
    words = read(f"/proc/{pid}/task/{thread_id}/syscall").split()
    if len(words) < 3:
        return None
    *arguments, stack_pointer, program_counter = (int(word, 16) for word in words[1:])
    return SystemCall(int(words[0]), tuple(arguments), stack_pointer, program_counter)


@functools.cache
def shows_signal_masks() -> bool:
    """Proved on this very thread. gVisor shows none, so a thread that was parked there would never be noticed."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [parking.WAKE])
    try:
        thread_id = threading.get_native_id()
        status, whole_mask = stat(os.getpid(), thread_id), _blocked_signals(os.getpid(), thread_id)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return status is not None and bool(status.blocked & whole_mask & parking.bit(parking.WAKE))


def _signal_mask(status_path: str, name: str) -> int:
    return int(fields(status_path).get(name, "0"), 16)


def _blocked_signals(pid: int, thread_id: int) -> int:
    return _signal_mask(f"/proc/{pid}/task/{thread_id}/status", "SigBlk")


def is_blocked(pid: int, thread_id: int, signum: int) -> bool:
    return bool(_blocked_signals(pid, thread_id) & parking.bit(signum))


def is_pending(pid: int, signum: int) -> bool:
    """Sent to the whole process, and not yet taken by any of its threads."""
    return bool(_signal_mask(f"/proc/{pid}/status", "ShdPnd") & parking.bit(signum))


def is_caught(pid: int, signum: int) -> bool:
    return bool(_signal_mask(f"/proc/{pid}/status", "SigCgt") & parking.bit(signum))


def parked_threads(pid: int) -> dict[int, int]:
    """The threads that wait in our fault handler, and the signal of each."""
    parked = {}
    for thread_id in thread_ids(pid):
        status = stat(pid, thread_id)
        may_be_parked = status and status.blocked == parking.SHORT_MASK and status.state != "R"
        if may_be_parked and (signum := parking.signal_for(_blocked_signals(pid, thread_id))):
            parked[thread_id] = signum
    return parked


def newest_pid() -> int:
    """The id that was given out last, to any process or thread. Zero if unknown."""
    return int(read("/proc/loadavg").rpartition(" ")[2] or 0)


def children(pid: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel built without that file
        return [other for other in _numbers_in("/proc") if (status := stat(other)) and status.parent == pid]
    return [int(child) for task in thread_ids(pid) for child in read(f"/proc/{pid}/task/{task}/children").split()]


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for child in found:
        found.extend(children(child))
    return found


def is_helper(pid: int) -> bool:
    """multiprocessing's, joblib's or the debugger's, which the user neither started nor waits for."""
    command = read(f"/proc/{pid}/cmdline")
    return "resource_tracker import main" in command or "debugpy/adapter" in command


def is_fork_of(child: int, parent: int) -> bool:
    """An exec lays out a new address space, and with it a new auxiliary vector."""
    return read(f"/proc/{child}/auxv") == read(f"/proc/{parent}/auxv") != ""


def memory(pid: int, address: int, size: int) -> bytes:
    """May be shorter than asked for."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def write_memory(pid: int, address: int, data: bytes) -> None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), data, address)


def words(pid: int, address: int, count: int) -> tuple[int, ...]:
    data = memory(pid, address, 8 * count)
    return struct.unpack_from(f"{len(data) // 8}Q", data)


class Maps:
    def __init__(self, text: str) -> None:
        self.mappings = []
        for line in text.split("\n"):
            with contextlib.suppress(ValueError):
                span, permissions, offset, _, _, *path = line.split(None, 5)
                start, end = (int(address, 16) for address in span.split("-"))
                self.mappings.append(Mapping(start, end, permissions, int(offset, 16), "".join(path)))
        self._starts = [mapping.start for mapping in self.mappings]

    @classmethod
    def of(cls, pid: int) -> "Maps":
        try:
            with open(f"/proc/{pid}/maps", "rb") as file:
                return cls(os.fsdecode(file.read()))
        except OSError:
            return cls("")

    def at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self.mappings[index] if index >= 0 and address < self.mappings[index].end else None

    def code_at(self, address: int) -> Mapping | None:
        mapping = self.at(address)
        return mapping if mapping and "x" in mapping.permissions else None

    def counterpart(self, own_address: int) -> int | None:
        """Where the other process has what we have at this address, if that lies in a file that both have loaded."""
        own = Maps.of(os.getpid())
        path = mapping.path if (mapping := own.at(own_address)) else ""
        if not path:  # zeroed data follows its file's last mapping
            path = next((each.path for each in reversed(own.mappings) if each.path and each.end <= own_address), "")
        ours, theirs = (next((m.start for m in maps.mappings if m.path == path), None) for maps in (own, self))
        return own_address - ours + theirs if path and ours is not None and theirs is not None else None

    @property
    def libraries(self) -> list[str]:
        return list(dict.fromkeys(m.path for m in self.mappings if "x" in m.permissions and m.path.startswith("/")))
