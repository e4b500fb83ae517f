"""Finds the allocation that an array or a storage lives in.

Whatever shares memory in the old process must share it in the new one, so each allocation is sent once and the rest
are rebuilt as views of it. Usually a chain of `base` attributes leads to the owner. Borrowed memory, as from
`torch.from_numpy`, has no such chain: its owner is found by address, among everything that the variables hold.
"""

import array
import bisect
import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from safe_torch.base import left_out
from safe_torch.base.objects import is_a
from safe_torch.base.procfs import Maps
from safe_torch.variables import rebuild
from safe_torch.variables.memory import extent_of, is_readable, plain_array, storage_of
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.stream import Recipe

# These are pickled in their own right, so a view can simply refer to them.
_BUFFERS = (bytes, bytearray, array.array, mmap.mmap)
_ALIGNMENT = 16


@dataclass(eq=False)
class Block:
    """An allocation that travels as a buffer."""

    start: int
    size: int
    library: str  # that the recipe needs
    recipe: Recipe
    # Held so that the address is not reused for something else.
    owner: Any


@dataclass
class _Span:
    start: int
    end: int
    owner: Any


class Regions:
    def __init__(self, everything: Callable[[], Iterable[Any]]) -> None:
        self._everything = everything
        self._blocks: dict[tuple[int, int], Block] = {}
        self._left_out = left_out.LeftOut()

    def locate(self, value: Any) -> tuple[Any, int]:
        """What to pickle in order to get the value's memory across, and the address at which that starts."""
        owner = owner_of(value)
        if isinstance(owner, mmap.mmap) and owner.closed:
            raise CannotMove("it points into a memory map that was closed")
        start, size = extent_of(owner)
        if owner is not value:
            used_start, used_size = extent_of(value)
            if not start <= used_start <= used_start + used_size <= start + size:
                raise CannotMove("it points outside the memory that it was made from")
        if not _owns_memory(owner):
            span = self._span_around(start, start + size) or _Span(start, start + size, owner)
            start, size, owner = span.start, span.end - span.start, span.owner
        if isinstance(owner, _BUFFERS):
            return owner, start
        if (start, size) not in self._blocks:
            self.refuse_if_left_out(start, size, is_from_malloc=_owns_memory(owner))
            self._blocks[start, size] = _block(start, size, owner)
        block = self._blocks[start, size]
        return block, block.start

    def refuse_if_left_out(self, start: int, size: int, is_from_malloc: bool) -> None:
        if self._left_out.overlaps(start, size, is_from_malloc):
            raise CannotMove(f"its memory is {left_out.MARKED}")

    def _span_around(self, start: int, end: int) -> _Span | None:
        index = bisect.bisect_right(self._spans, start, key=lambda span: span.start) - 1
        return self._spans[index] if index >= 0 and end <= self._spans[index].end else None

    @cached_property
    def _spans(self) -> list[_Span]:
        """Disjoint and in order. One that was merged from partly overlapping spans has no owner."""
        found = [span for value in self._everything() if (span := _span_of(value))]
        found.sort(key=lambda span: (span.start, -span.end, not _owns_memory(span.owner)))
        merged: list[_Span] = []
        for span in found:
            if not merged or span.start >= merged[-1].end:
                merged.append(span)
            elif span.end > merged[-1].end:
                merged[-1] = _Span(merged[-1].start, span.end, None)
        return merged


def owner_of(value: Any) -> Any:
    """The last link in the chain of bases whose extent is known."""
    owner = link = value
    while link is not None:
        if is_a(link, "numpy", "ndarray"):
            owner, link = link, link.base
        elif isinstance(link, memoryview):
            link = link.obj
        elif isinstance(link, _BUFFERS):
            return link
        elif (storage := storage_of(link)) is not None:
            return storage
        else:
            # `as_strided` puts a holder of its own between the view and the array.
            link = vars(link).get("base") if type(link).__name__ == "DummyArray" else None
    return owner


def _owns_memory(owner: Any) -> bool:
    if is_a(owner, "numpy", "ndarray"):
        return owner.flags.owndata
    if is_a(owner, "torch", "UntypedStorage"):
        return owner.resizable()
    return isinstance(owner, _BUFFERS)


def may_hold_memory(value: Any) -> bool:
    return issubclass(type(value), _BUFFERS) or is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor")


def _span_of(value: Any) -> _Span | None:
    try:
        if issubclass(type(value), _BUFFERS) or is_a(value, "numpy", "ndarray"):
            owner = owner_of(value)
        elif (owner := storage_of(value)) is None or owner.device.type != "cpu":
            return None
        start, size = extent_of(owner)
    except (ValueError, RuntimeError):  # Closed or released: it is refused when its own turn comes.
        return None
    return _Span(start, start + size, owner) if size else None


def _block(start: int, size: int, owner: Any) -> Block:
    if is_a(owner, "numpy", "ndarray") and owner.flags.owndata:
        layout = plain_array(owner)
        return Block(start, size, "numpy", (rebuild.new_array, (layout.shape, layout.dtype, layout.strides)), owner)
    if not is_readable(start, size):
        raise CannotMove("its memory cannot be read (it is unmapped, pinned, or past the end of its file)")
    if is_a(owner, "torch", "UntypedStorage"):
        return Block(start, size, "torch", (rebuild.new_storage, (size, is_in_shared_memory(owner))), owner)
    # Starting at an aligned address keeps every view as aligned as it was.
    padding = start % _ALIGNMENT
    return Block(start - padding, size + padding, "builtins", (bytearray, (size + padding,)), owner)


def is_in_shared_memory(storage: Any) -> bool:
    """torch also calls a private map of a file shared."""
    found = Maps.of(os.getpid()).at(storage.data_ptr()) if storage.is_shared() else None
    return found is not None and found.permissions.endswith("s")
