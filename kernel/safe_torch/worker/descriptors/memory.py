"""Memory that a fork does not simply copy: what is marked to be left out or wiped, and a GPU driver's mappings."""

import ctypes
import functools
import mmap
from collections.abc import Iterable, Iterator

from safe_torch.base import procfs
from safe_torch.base.linux import libc_holding_gil, map_over
from safe_torch.forking import calls

_INACCESSIBLE = 0
_BLANK = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_map = ctypes.PYFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", libc_holding_gil))


class InheritedMemory:
    """Made in the live process just before the fork."""

    def __init__(self, device_prefixes: tuple[str, ...] = ()) -> None:
        self._device_prefixes = device_prefixes
        self._before = ""
        self._gone: list[tuple[int, int]] = []

    @property
    def is_listed(self) -> bool:
        return bool(self._before)

    def list_mappings(self) -> None:
        """Only the list shows what a copy lacks. It takes as long as half a fork, and few processes need it."""
        self._before = procfs.read("/proc/self/maps")

    def let_go(self) -> None:
        """At once in the copy. Both kinds of memory become inaccessible, and their addresses stay taken.

        A driver keeps a dead worker's GPU memory for as long as any process maps its device. And a gap that was left
        open would be filled with something new, which the old memory's owner would then read and write.
        """
        if not self.is_listed:
            return
        now = procfs.read("/proc/self/maps").split("\n")
        missing = _parse(set(self._before.split("\n")).difference(now))
        self._before = ""
        for start, end in _gaps(missing, _parse(now)) if missing else ():
            self._gone.append((start, end))
            if (address := _map(start, end - start, _INACCESSIBLE, _BLANK, -1, 0)) not in (start, -1):
                libc_holding_gil.munmap(ctypes.c_void_p(address), ctypes.c_size_t(end - start))  # it was just filled
        for mapping in _parse(line for prefix in self._device_prefixes for line in now if prefix in line):
            if mapping.path.startswith(self._device_prefixes):
                map_over(mapping.start, mapping.end - mapping.start, _INACCESSIBLE, _BLANK, -1)

    def was_left_out(self, address: int, size: int, is_from_malloc: bool) -> bool:
        """Whether any of these bytes are gone, or have been wiped, which nobody asks for with what malloc gave."""
        is_kept = is_from_malloc or (_is_resident(address) and _is_resident(address + size - 1))
        spans = self._gone if is_kept else self._gone + self._wiped
        return any(start < address + size and address < end for start, end in spans)

    @functools.cached_property
    def _wiped(self) -> list[tuple[int, int]]:
        """The flags are slow to read in a large process. A wiped page is not resident, which spares most of that."""
        headings, heading = [], ""
        for line in procfs.read("/proc/self/smaps").split("\n"):
            if not line[:1].isupper():
                heading = line
            elif line.startswith("VmFlags:") and "wf" in line.split():
                headings.append(heading)
        return [(mapping.start, mapping.end) for mapping in _parse(headings)]


def is_whole_copy(pid: int) -> bool:
    """Just after the fork, by its size. False may only mean that one of us has mapped more since."""
    theirs, ours = (
        calls.read_start(path).partition(b" ")[0] for path in (b"/proc/%d/statm" % pid, b"/proc/self/statm")
    )
    return theirs == ours != b""


def _parse(lines: Iterable[str]) -> list[procfs.Mapping]:
    """Without the stack and the heap, whose ends move."""
    return [mapping for mapping in procfs.Maps("\n".join(lines)).mappings if mapping.path not in ("[stack]", "[heap]")]


def _gaps(old: list[procfs.Mapping], present: list[procfs.Mapping]) -> Iterator[tuple[int, int]]:
    """The parts of the old mappings that none of the present ones, which are in order, covers."""
    for mapping in old:
        start, end = mapping.start, mapping.end
        for other in present:
            if other.start < end and start < other.end:
                if start < other.start:
                    yield start, other.start
                start = other.end
        if start < end:
            yield start, end


def _is_resident(address: int) -> bool:
    answer = ctypes.c_ubyte()
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return libc_holding_gil.mincore(page, ctypes.c_size_t(1), ctypes.byref(answer)) == 0 and bool(answer.value & 1)
