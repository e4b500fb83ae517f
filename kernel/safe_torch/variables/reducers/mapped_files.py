"""Memory maps are mapped again rather than copied, since they may be far larger than memory."""

import mmap
import os
from dataclasses import dataclass
from typing import Any

from safe_torch.base.procfs import Maps
from safe_torch.variables import rebuild
from safe_torch.variables.memory import extent_of, is_readable, memory_at
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove

_COMPARED_BYTES = 1 << 20


@dataclass(frozen=True)
class FileMapping:
    path: str
    offset: int
    access: int


def reduce_mmap(packing: Packing, mapped: mmap.mmap) -> Any:
    if mapped.closed:
        raise CannotMove("it holds a memory map that was closed")
    start, size = extent_of(mapped)
    packing.regions.refuse_if_left_out(start, size, is_from_malloc=False)
    mapping = file_mapping_at(start)
    if not is_readable(start, size) or (mapping and os.stat(mapping.path).st_size < mapping.offset + size):
        raise CannotMove("it is mapped from a file that has been truncated")
    if mapping is None:
        packing.remarks.append(
            ("Memory maps without a file on disk were copied, and are no longer shared: {}.", mapped)
        )
        made = packing.as_buffer("mmap", (mmap.mmap, (-1, size)), memory_at(start, size))
        return *made, mapped.tell(), None, None, mmap.mmap.seek
    if not packing.peer.replaces:  # It may be loaded when the file has changed, or has gone.
        packing.remarks.append(("Memory maps still rely on their files, which were not copied: {}.", mapped))
    edits = _private_edits(packing, mapped, mapping) if mapping.access == mmap.ACCESS_COPY else []
    arguments = (mapping.path, mapping.offset, size, mapping.access, edits)
    return rebuild.mapped_file, arguments, mapped.tell(), None, None, mmap.mmap.seek


def file_mapping_at(address: int) -> FileMapping | None:
    """None unless the address maps a file that can still be opened by its name."""
    found = Maps.of(os.getpid()).at(address)
    if found is None or found.path.endswith(" (deleted)") or not os.path.isfile(found.path):
        return None
    writable = mmap.ACCESS_WRITE if found.permissions.endswith("s") else mmap.ACCESS_COPY
    access = writable if "w" in found.permissions else mmap.ACCESS_READ
    return FileMapping(found.path, found.offset + address - found.start, access)


def _private_edits(packing: Packing, mapped: mmap.mmap, mapping: FileMapping) -> list[tuple[int, bytes]]:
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
