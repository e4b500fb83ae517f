"""Which objects a rollback leaves broken, and the words for each. In the words, {} stands for the variable."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from safe_torch.base import left_out, procfs
from safe_torch.base.objects import attributes_of, is_a
from safe_torch.variables.gpu.devices import current_devices
from safe_torch.variables.memory import extent_of
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind

_CHANGES_STAY = " (changes to it were not undone)"
MAPPED_FILE, SHARED_MEMORY = "mapped file {}", "shared memory {}"
LEFT_OUT = f"memory {{}} (it is {left_out.MARKED})"

Paths = Callable[[Any], Iterable[Any]]


def _always(_: Any) -> bool:
    return True


class KnownClass(NamedTuple):
    module: str
    name: str
    is_affected: Callable[[Any], bool]
    words: str
    is_often_internal: bool = False  # libraries use it among their own threads, so it counts only close to a variable


_CLASSES = (
    KnownClass("subprocess", "Popen", lambda item: item.returncode is None, "child process {}"),
    KnownClass(
        "multiprocessing.process", "BaseProcess", lambda item: item._popen.returncode is None, "child process {}"
    ),
    KnownClass("multiprocessing.managers", "BaseManager", lambda item: item._state.value == 1, "child process {}"),
    KnownClass("multiprocessing.managers", "BaseProxy", _always, "proxy {}" + _CHANGES_STAY),
    KnownClass("multiprocessing.queues", "Queue", _always, "queue {}"),
    KnownClass("multiprocessing.queues", "SimpleQueue", _always, "queue {}"),
    KnownClass("multiprocessing.shared_memory", "SharedMemory", _always, "shared memory {}" + _CHANGES_STAY),
    KnownClass("multiprocessing.sharedctypes", "SynchronizedBase", _always, "shared memory {}" + _CHANGES_STAY),
    *(
        KnownClass(
            "multiprocessing.synchronize", name, _always, "shared lock {}" + _CHANGES_STAY, is_often_internal=True
        )
        for name in ("SemLock", "Event", "Condition", "Barrier")
    ),
)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
# Their fileno() changes nothing, which cannot be said of every object's.
_WITH_DESCRIPTORS = (
    ("_socket", "socket"),
    ("select", "epoll"),
    ("multiprocessing.connection", "Connection"),
    ("psycopg", "BaseConnection"),
    ("psycopg2.extensions", "connection"),
)
# Native objects that tell which files they have open, and how to ask them.
_WITH_PATHS: dict[tuple[str, str], Paths] = {
    ("lmdb", "Environment"): lambda item: [item.path(), os.path.join(item.path(), "data.mdb")],
    ("duckdb", "DuckDBPyConnection"): lambda item: [
        row[2] for row in item.cursor().sql("PRAGMA database_list").fetchall()
    ],
}
_NOUNS = {
    Kind.PIPE: "pipe",
    Kind.SOCKET: "socket",
    Kind.TERMINAL: "terminal",
    Kind.DEVICE: "device",
    Kind.EPOLL: "epoll set",
    Kind.EVENT: "eventfd",
    Kind.TIMER: "timerfd",
    Kind.SIGNALS: "signalfd",
    Kind.WATCHES: "inotify watch",
}


def class_of(item: Any) -> KnownClass | None:
    return next((known for known in _CLASSES if is_a(item, known.module, known.name)), None)


def has_descriptor(item: Any) -> bool:
    return type(item) in _FILES or any(is_a(item, *names) for names in _WITH_DESCRIPTORS)


def number_of(item: Any) -> int:
    while type(item) in _FILES[1:]:
        item = item.buffer if type(item) is io.TextIOWrapper else item.raw
    if is_a(item, "socket", "SocketIO"):
        item = item._sock
    return item.fileno() if has_descriptor(item) else -1


def way_to_paths(item: Any) -> Paths | None:
    """Anything else that can be closed, and has a file's path for an attribute, is taken to have it open."""
    if ask := next((ask for names, ask in _WITH_PATHS.items() if is_a(item, *names)), None):
        return functools.partial(_ask_unless_closed, ask)
    can_be_closed = any("close" in vars(kind) for kind in type(item).__mro__)
    return (lambda item: attributes_of(item).values()) if can_be_closed else None


def _ask_unless_closed(ask: Paths, item: Any) -> Iterable[Any]:
    try:
        return ask(item)
    except Exception:  # Each library has an error of its own for a closed object.
        return ()


def process_of(item: Any) -> int | None:
    if is_a(item, "multiprocessing.managers", "BaseManager"):
        item = item._process
    is_process = is_a(item, "subprocess", "Popen") or is_a(item, "multiprocessing.process", "BaseProcess")
    return item.pid if is_process else None


def has_data(item: Any) -> bool:
    is_buffer = type(item) is memoryview or is_a(item, "mmap", "mmap") or is_a(item, "ctypes", "Array")
    return is_buffer or is_a(item, "numpy", "ndarray") or is_a(item, "torch", "Tensor") or _is_ctypes_value(item)


def _is_ctypes_value(item: Any) -> bool:
    return is_a(item, "ctypes", "_SimpleCData") or is_a(item, "ctypes", "Structure")


def lost_data(item: Any, maps: procfs.Maps, lost: left_out.LeftOut) -> str:
    """For something that `has_data`: words if its bytes are not those that it had at the snapshot."""
    address, size = _extent_of_data(item)
    if not size:
        return ""
    mapping = maps.at(address)
    shared = mapping if mapping and mapping.permissions[1::2] == "ws" else None
    is_all_shared = shared is not None and address + size <= shared.end
    if lost.overlaps(address, size, is_all_shared or _is_from_malloc(item)):
        return LEFT_OUT
    if shared:
        is_file = os.path.isfile(shared.path) and not shared.path.startswith("/dev/shm/")
        return (MAPPED_FILE if is_file else SHARED_MEMORY) + _CHANGES_STAY
    return ""


def _is_from_malloc(item: Any) -> bool:
    if is_a(item, "torch", "Tensor"):
        with sys.modules["torch"]._C.DisableTorchFunction():
            return item.untyped_storage().resizable()
    while is_a(item, "numpy", "ndarray"):
        item = sys.modules["numpy"].ndarray.base.__get__(item)
    return item is None


def _extent_of_data(item: Any) -> tuple[int, int]:
    if not is_a(item, "torch", "Tensor"):
        return extent_of(item)
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        storage = item.untyped_storage()
        return extent_of(storage) if item.device.type == "cpu" and not current_devices().device_of(storage) else (0, 0)


def held_lock(lock: Any) -> str:
    if lock.acquire(blocking=False):
        lock.release()
        return ""
    return "lock {} (it is held, perhaps by a lost thread)"


def descriptor(entry: Descriptor, is_named_by_path: bool = False) -> str:
    subject = "it" if is_named_by_path else entry.short_path
    if entry.refusal:
        return f"writing to file {{}} ({subject} {entry.refusal}; close it and open it again)"
    if entry.lost_lock:
        return f"the lock on file {{}} ({subject} could not be locked again)"
    if entry.is_file:
        return f"file {{}} ({subject} could not be opened again)"
    return _NOUNS[entry.kind] + " {}"
