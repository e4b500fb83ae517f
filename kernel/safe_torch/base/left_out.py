"""Memory that a fork leaves out, because it is marked MADV_DONTFORK or MADV_WIPEONFORK.

In a copy the first kind is a gap. Something new would fill it, and the old memory's owner would read and write that. So
we close each gap with inaccessible memory of the second kind. That mark is inherited, and goes when it is unmapped.
"""

import ctypes
import functools
import mmap
import os
import re

from safe_torch.base import procfs
from safe_torch.base.linux import libc_holding_gil as libc

MARKED = "marked to be left out of forks"

_INACCESSIBLE, _WIPE_ON_FORK = 0, 18
_BLANK = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_map = ctypes.PYFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", libc))

_gaps: list[range] = []  # of the fork that made this process, since one may have been filled before we could close it
os.register_at_fork(after_in_child=_gaps.clear)


def gaps_in_a_copy_of(pid: int) -> list[range]:
    """It takes half as long as the fork."""
    return _marked(pid, "dc")


def close_gaps(gaps: list[range]) -> None:
    """First thing in the copy."""
    _gaps[:] = gaps
    for gap in gaps:
        size, address = ctypes.c_size_t(len(gap)), _map(gap.start, len(gap), _INACCESSIBLE, _BLANK, -1, 0)
        if address == gap.start:
            libc.madvise(ctypes.c_void_p(address), size, _WIPE_ON_FORK)
        elif address != -1:
            libc.munmap(ctypes.c_void_p(address), size)


class LeftOut:
    """For one look at a copy's memory."""

    def overlaps(self, address: int, size: int, is_never_wiped: bool) -> bool:
        """The marks are slow to read. But malloc's and shared memory are not wiped, nor is a resident page."""
        is_unwiped = is_never_wiped or (_is_resident(address) and _is_resident(address + size - 1))
        spans = _gaps if is_unwiped else _gaps + self._wiped
        return size > 0 and any(span.start < address + size and address < span.stop for span in spans)

    @functools.cached_property
    def _wiped(self) -> list[range]:
        return _marked(os.getpid(), "wf")


def _marked(pid: int, flag: str) -> list[range]:
    """Each mapping's entry begins with its addresses and ends with its flags."""
    text, spans = procfs.read(f"/proc/{pid}/smaps"), []
    for flags in re.finditer(rf"\nVmFlags:.* {flag}\b", text):
        entry = text[max(text.rfind("\nVmFlags:", 0, flags.start()), 0) : flags.start()]
        spans += [range(mapping.start, mapping.end) for mapping in procfs.Maps(entry).mappings]
    return spans


def _is_resident(address: int) -> bool:
    answer = ctypes.c_ubyte()
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return libc.mincore(page, ctypes.c_size_t(1), ctypes.byref(answer)) == 0 and bool(answer.value & 1)
