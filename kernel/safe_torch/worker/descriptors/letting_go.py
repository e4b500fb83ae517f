"""The first thing that a new snapshot does.

Invariant: a dormant snapshot holds nothing that the live worker could notice: no port, lock, pipe end or file
offset. Each descriptor's number stays taken all the same, because some object still believes that it owns it.
"""

import contextlib
import ctypes
import mmap
import os

from safe_torch.base import procfs
from safe_torch.base.linux import map_over
from safe_torch.worker.descriptors import calls, sockets
from safe_torch.worker.descriptors.descriptors import SAMPLE_BYTES, Descriptor, Kind

_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
_KCMP = {"x86_64": 312, "aarch64": 272}
_MOST_COMPARED = 8


def let_go(entries: list[Descriptor]) -> None:
    """A file becomes a bare reference to its inode. inotify stays, as the paths that it watches cannot be learnt."""
    _find_copies(entries)
    for entry in entries:
        if entry.kind is Kind.SOCKET:
            with contextlib.suppress(OSError):
                entry.socket = sockets.describe(entry.number)
        elif entry.is_file and entry.writes and entry.size:
            with contextlib.suppress(OSError), open(calls.path_of(entry.number), "rb", buffering=0) as file:
                size = min(entry.size, SAMPLE_BYTES)
                entry.sample = os.pread(file.fileno(), size, entry.size - size)
    placeholder = os.open(os.devnull, os.O_PATH)
    for entry in entries:
        if entry.lock_follows_forks:
            _map_afresh(entry)
        if entry.kind is not Kind.WATCHES and not (entry.is_file and _keep_only_the_inode(entry)):
            entry.become(placeholder)
    os.close(placeholder)


def unmap_devices(prefixes: tuple[str, ...]) -> None:
    """A driver keeps a dead worker's GPU memory for as long as any process maps its device."""
    lines = procfs.read("/proc/self/maps").split("\n") if prefixes else []
    # The worker waits for us, so only the few lines that may match are parsed.
    for mapping in procfs.Maps("\n".join(line for prefix in prefixes for line in lines if prefix in line)).mappings:
        if mapping.path.startswith(prefixes):
            map_over(mapping.start, mapping.end - mapping.start, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def _find_copies(entries: list[Descriptor]) -> None:
    """They share an offset, locks or a count, and must do so again."""
    alike: dict[tuple[procfs.Inode, tuple[str, ...]], list[Descriptor]] = {}
    for entry in entries:
        if entry.details and entry.kind is not Kind.WATCHES:
            lines = tuple(line for line in entry.details.split("\n") if not line.startswith(("flags:", "it_value:")))
            earlier = alike.setdefault((entry.inode, lines), [])
            entry.original = next((other for other in earlier[-_MOST_COMPARED:] if _are_copies(entry, other)), None)
            if not entry.original:
                earlier.append(entry)


def _are_copies(one: Descriptor, other: Descriptor) -> bool:
    """For two that /proc describes alike. Containers often forbid asking, and then only strong signs count."""
    if number := _KCMP.get(os.uname().machine):
        pid = os.getpid()
        with contextlib.suppress(OSError):
            return calls.call("syscall", *map(ctypes.c_long, (number, pid, pid, 0, one.number, other.number))) == 0
    if one.is_file:
        return one.flags == other.flags and (one.lock_follows_forks or (not one.reads and one.offset > 0))
    return "\neventfd-id:" in one.details or "\ntfd:" in one.details


def _keep_only_the_inode(entry: Descriptor) -> bool:
    try:
        reference = os.open(calls.path_of(entry.number), os.O_PATH)
    except OSError:
        entry.is_dead = True
        return False
    entry.become(reference)
    os.close(reference)
    return True


def _map_afresh(entry: Descriptor) -> None:
    """A memory map keeps the open file alive, and its lock with it. Put one of another open file in its place."""
    for start, end, permissions, offset, path in procfs.Maps.of(os.getpid()).mappings:
        if path != entry.path:
            continue
        is_shared = permissions.endswith("s")
        if "w" in permissions and not is_shared:
            raise OSError(f"it would keep {path} locked, through a copy-on-write map")
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in permissions)
        flags = mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE
        with open(calls.path_of(entry.number), "r+b" if "w" in permissions else "rb", buffering=0) as file:
            if not map_over(start, end - start, protection, flags, file.fileno(), offset):
                raise OSError(f"it would keep {path} locked, through a memory map")
