"""A loaded native library, as its own memory shows it. The loader is not asked: a paused thread may hold its lock."""

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from safe_torch.base import procfs
from safe_torch.base.linux import address_of, libc

_ELF, _HEADERS_AT, _HEADER_COUNT_AT = b"\x7fELF\x02", 32, 56
_HEADER = struct.Struct("2I6Q")
_LOADED, _THREAD_LOCAL, _WRITABLE = 1, 7, 2
_MOST_DATA = 64 << 20


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    size_in_file: int
    size: int
    alignment: int


@dataclass(frozen=True)
class Library:
    path: str
    start: int

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @functools.cached_property
    def segments(self) -> list[Segment]:
        header = procfs.memory(os.getpid(), self.start, 64)
        if not header.startswith(_ELF):
            return []
        (offset,) = struct.unpack_from("Q", header, _HEADERS_AT)
        (count,) = struct.unpack_from("H", header, _HEADER_COUNT_AT)
        table = procfs.memory(os.getpid(), self.start + offset, count * _HEADER.size)
        return [Segment(*row) for row in _HEADER.iter_unpack(table)]

    @property
    def zeroed_thread_local_bytes(self) -> int:
        """Zero also if any of its thread-local variables has an initial value."""
        return sum(each.size for each in self.segments if each.type == _THREAD_LOCAL and not each.size_in_file)

    def links_to(self, function: str) -> list[int]:
        """Where it keeps the address of this libc function. Nowhere, if it does not call it."""
        if not hasattr(libc, function):
            return []
        return [address for address, _ in self._find(struct.pack("Q", address_of(getattr(libc, function))))]

    def has_stored(self, number: int) -> bool:
        """In a static variable, and since it was loaded: its tables may hold any number by chance."""
        wanted = struct.pack("i", number)
        return any(offset is None or self._in_file(offset, 4) != wanted for _, offset in self._find(wanted))

    def _find(self, wanted: bytes) -> Iterator[tuple[int, int | None]]:
        """Each aligned place in its data, with the offset in the file if it has one."""
        loaded = [each for each in self.segments if each.type == _LOADED]
        for segment in (each for each in loaded if each.flags & _WRITABLE):
            start = self.start + segment.address - loaded[0].address
            data, at = procfs.memory(os.getpid(), start, min(segment.size, _MOST_DATA)), -1
            while (at := data.find(wanted, at + 1)) >= 0:
                if (start + at) % len(wanted) == 0:
                    yield start + at, segment.offset + at if at < segment.size_in_file else None

    def _in_file(self, offset: int, size: int) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError:  # it was deleted or upgraded
            return b""


def loaded() -> list[Library]:
    maps = procfs.Maps.of(os.getpid())
    starts = {each.path: each.start for each in reversed(maps.mappings) if each.offset == 0}
    return [Library(path, starts[path]) for path in maps.libraries if path in starts]


@functools.lru_cache(maxsize=256)
def at(address: int) -> Library | None:
    maps = procfs.Maps.of(os.getpid())
    if not (mapping := maps.at(address)) or not mapping.path.startswith("/"):
        return None
    starts = [each.start for each in maps.mappings if each.path == mapping.path and each.offset == 0]
    return Library(mapping.path, max((start for start in starts if start <= address), default=0))


def interpreter() -> Library | None:
    return at(address_of(ctypes.pythonapi.Py_IncRef))
