"""Memory maps are mapped again rather than copied, since they may be far larger than memory."""

import mmap
import os
from dataclasses import dataclass
from typing import Any

from safe_torch.variables.memory import extent_of, is_readable, memory_at
from safe_torch.variables.packing import Packing
from safe_torch.variables.parcels import Inbox
from safe_torch.variables.reasons import CannotMove

_COMPARED_BYTES = 1 << 20


@dataclass(frozen=True)
class _Mapping:
    path: str
    offset: int
    access: int


def reduce_mmap(packing: Packing, mapped: mmap.mmap) -> Any:
    if mapped.closed:
        raise CannotMove("it holds a memory map that was closed")
    start, size = extent_of(mapped)
    mapping = _file_mapping_at(start)
    if not is_readable(start, size) or (mapping and os.stat(mapping.path).st_size < mapping.offset + size):
        raise CannotMove("it is mapped from a file that has been truncated")
    if mapping is None:
        packing.remarks.append(
            ("Memory maps without a file on disk were copied, and are no longer shared: {}.", mapped)
        )
        packing.outbox.post((mmap.mmap, (-1, size)), memory_at(start, size))
        return Inbox.take, (packing.outbox,), mapped.tell(), None, None, mmap.mmap.seek
    edits = _private_edits(packing, mapped, mapping) if mapping.access == mmap.ACCESS_COPY else []
    return _map_again, (mapping, size, edits), mapped.tell(), None, None, mmap.mmap.seek


def _file_mapping_at(address: int) -> _Mapping | None:
    """None unless the address maps a file that can still be opened by its name."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, _device, _inode, *rest = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                if not rest or rest[0].endswith(b" (deleted)") or not os.path.isfile(rest[0]):
                    return None
                writable = mmap.ACCESS_WRITE if permissions.endswith(b"s") else mmap.ACCESS_COPY
                access = writable if b"w" in permissions else mmap.ACCESS_READ
                return _Mapping(os.fsdecode(rest[0]), int(offset, 16) + address - start, access)
    return None


def _private_edits(packing: Packing, mapped: mmap.mmap, mapping: _Mapping) -> list[tuple[int, bytes]]:
    """The parts of a copy-on-write map that differ from its file."""
    edits = []
    with open(mapping.path, "rb") as file:
        file.seek(mapping.offset)
        for position in range(0, len(mapped), _COMPARED_BYTES):
            part = mapped[position : position + _COMPARED_BYTES]
            if part != file.read(len(part)):
                edits.append((position, part))
            packing.tick()
    return edits


def _map_again(mapping: _Mapping, size: int, edits: list[tuple[int, bytes]]) -> mmap.mmap:
    with open(mapping.path, "r+b" if mapping.access == mmap.ACCESS_WRITE else "rb") as file:
        mapped = mmap.mmap(file.fileno(), size, access=mapping.access, offset=mapping.offset)
    for position, part in edits:
        mapped[position : position + len(part)] = part
    return mapped
