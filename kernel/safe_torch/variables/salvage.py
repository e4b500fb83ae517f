"""Loads the items that follow one that failed, which may share objects with it.

A shared object is written once, inside the first item that holds it. If that item cannot be loaded, nobody can be asked
to send the object again, and the unpickler's memo may hold it half built. So the failed pickle is kept as bytes, and
when a later item refers to an object in it, just that object is built.

That is possible because each object is one unbroken span of opcodes, which makes it and then fills it, and reaches
outside itself only by fetching from the memo. A span is made into a pickle of its own by rewriting those fetches.

Invariant: a memo entry is either whole or UNBUILT. Nothing from a pickle that raised is ever entered.
"""

import bisect
import pickle
from array import array
from collections.abc import Callable, Container, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

_UNBUILT = object()
_MEMOIZE, _MARK, _FRAME = pickle.MEMOIZE[0], pickle.MARK[0], pickle.FRAME[0]
_FETCHES = frozenset(pickle.BINGET + pickle.LONG_BINGET)
_REWRITTEN = _FETCHES | {_MEMOIZE, _FRAME}
_FILLS = frozenset(pickle.APPEND + pickle.APPENDS + pickle.SETITEM + pickle.SETITEMS + pickle.ADDITEMS + pickle.BUILD)
_DROPS = frozenset(pickle.POP + pickle.POP_MARK)
# Then POP. The arguments of any other call are memoized, and any other POP drops a second copy made in a circle.
_SETS_THE_STATE = (pickle.TUPLE2[0], pickle.REDUCE[0])
_IDLE = frozenset(pickle.PROTO + pickle.FRAME + pickle.STOP)
_TICK_BYTES = 1 << 16


def framed(opcodes: bytes | bytearray) -> bytes:
    """A whole pickle, from opcodes that leave nothing on the stack."""
    size = (len(opcodes) + 2).to_bytes(8, "little")
    return b"".join((pickle.PROTO, b"\x05", pickle.FRAME, size, opcodes, pickle.NONE, pickle.STOP))


class Salvage:
    def __init__(self, memo: list[Any], run: Callable[[bytes], dict[int, Any]], tick: Callable[[], None]) -> None:
        """`run` loads a pickle and returns its memo. It resolves a persistent id of `~index` with `get(index)`."""
        self._memo, self._run, self._tick = memo, run, tick
        self._unfinished: list[_Item] = []

    def add(self, data: bytes) -> int:
        """Takes the next item's pickle, and builds nothing yet. Returns the memo index of the item itself."""
        item = _Item(data, len(self._memo), self._tick)
        self._unfinished.append(item)
        self._memo += [_UNBUILT] * len(item.memoized_at)
        return len(self._memo) - 1

    def get(self, index: int) -> Any:
        if self._memo[index] is _UNBUILT:
            position = bisect.bisect_right(self._unfinished, index, key=lambda item: item.first) - 1
            item = self._unfinished[position]
            spans = [item.whole] if index == item.whole.entry else self._spans_needed_for(item, index)
            program, entries = item.program_for(spans)
            built = self._run(program)
            for own_index, entry in enumerate(entries):
                self._memo[entry] = built[own_index]
            item.built += spans
            if index == item.whole.entry:
                del self._unfinished[bisect.bisect_right(self._unfinished, index, key=lambda item: item.first) - 1]
        return self._memo[index]

    def _spans_needed_for(self, item: "_Item", index: int) -> list["_Span"]:
        """Within one item references may run in a circle, so all that the object needs from there is built at once."""
        spans, seen = [item.span_of(index)], {index}
        for span in spans:  # It grows meanwhile.
            for entry in item.fetched_in(span):
                is_new = entry >= item.first and entry not in seen and self._memo[entry] is _UNBUILT
                if is_new and not span.start <= item.memoized_at[entry - item.first] < span.end:
                    seen.add(entry)
                    spans.append(item.span_of(entry))
        return _outermost(spans)


class _Span(NamedTuple):
    start: int
    end: int
    entry: int  # the memo index of the object that it makes


def _outermost(spans: list[_Span]) -> list[_Span]:
    """Two spans are apart, or one lies within the other."""
    found: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not found or span.start >= found[-1].end:
            found.append(span)
    return found


class _Item:
    def __init__(self, data: bytes, first: int, tick: Callable[[], None]) -> None:
        self._data, self._tick = data, tick
        self.first = first  # the memo index of its first object
        self.memoized_at = array("q", (at for _, at, _ in self._opcodes(0, len(data), (_MEMOIZE,))))
        self.whole = _Span(0, len(data) - len(pickle.STOP), first + len(self.memoized_at) - 1)
        self.built: list[_Span] = []

    def span_of(self, entry: int) -> _Span:
        start, end = self._extents[entry - self.first]
        return _Span(start, end, entry)

    def fetched_in(self, span: _Span) -> Iterator[int]:
        for start, end, _ in self._unbuilt_parts_of(span):
            for _, at, after in self._opcodes(start, end, _FETCHES):
                yield int.from_bytes(self._data[at + 1 : after], "little")

    def program_for(self, spans: list[_Span]) -> tuple[bytes, list[int]]:
        """A pickle that builds the spans, and the index in the stream's memo of each entry in its own."""
        data, program = self._data, bytearray()
        own_index: dict[int, int] = {}

        def fetch(entry: int) -> bytes:
            if entry in own_index:
                return pickle.LONG_BINGET + own_index[entry].to_bytes(4, "little")
            return pickle.BININT + (~entry).to_bytes(4, "little", signed=True) + pickle.BINPERSID

        for span in spans:
            for start, end, built_entry in self._unbuilt_parts_of(span):
                entry = self.first + bisect.bisect_left(self.memoized_at, start)
                for opcode, at, after in self._opcodes(start, end, _REWRITTEN):
                    if opcode == _MEMOIZE:
                        own_index[entry] = len(own_index)
                        entry += 1
                    else:
                        program += data[start:at]
                        program += b"" if opcode == _FRAME else fetch(int.from_bytes(data[at + 1 : after], "little"))
                        start = after
                program += data[start:end]
                program += b"" if built_entry is None else fetch(built_entry)
            program += pickle.POP
        return framed(program), list(own_index)

    def _unbuilt_parts_of(self, span: _Span) -> Iterator[tuple[int, int, int | None]]:
        """Each stretch of opcodes, and the entry that follows it and has been built already."""
        start = span.start
        for built in _outermost([each for each in self.built if span.start <= each.start and each.end <= span.end]):
            yield start, built.start, built.entry
            start = built.end
        yield start, span.end, None

    @cached_property
    def _extents(self) -> list[list[int]]:
        """Where each memoized object starts and ends, found by following what each opcode does to the stack."""
        extents: list[list[int]] = []
        stack: list[list[int]] = []
        marks: list[tuple[int, int]] = []  # the depth of the stack, and the position
        operands, before = _operand_counts(), (0, 0)
        for opcode, start, end in self._opcodes(0, len(self._data), set(range(256)) - _IDLE):
            if opcode == _MARK:
                marks.append((len(stack), start))
            elif opcode == _MEMOIZE:
                stack[-1][1] = end
                extents.append(stack[-1])
            else:
                if (count := operands[opcode]) is None:
                    depth, start = marks.pop()
                else:
                    depth = len(stack) - count + (opcode in _FILLS)
                    start = stack[depth][0] if depth < len(stack) else start
                del stack[depth:]
                if opcode not in _FILLS and opcode not in _DROPS:
                    stack.append([start, end])
                elif opcode in _FILLS or before == _SETS_THE_STATE:
                    stack[-1][1] = end
            before = (before[1], opcode)
        return extents

    def _opcodes(self, at: int, end: int, wanted: Container[int]) -> Iterator[tuple[int, int, int]]:
        """Each with its start and end. `pickletools.genops` would decode every argument, and take ten times as long."""
        data, sizes = self._data, _argument_sizes()
        while at < end:
            self._tick()
            pause = min(at + _TICK_BYTES, end)
            while at < pause:
                size = sizes[opcode := data[at]]
                after = at + 1 + abs(size)
                if size < 0:
                    after += data[at + 1] if size == -1 else int.from_bytes(data[at + 1 : after], "little")
                if opcode in wanted:
                    yield opcode, at, after
                at = after


@cache
def _argument_sizes() -> dict[int, int]:
    """By opcode. A negative size is that of a length, which so many more bytes follow."""
    import pickletools

    lengths = {
        pickletools.TAKEN_FROM_ARGUMENT1: -1,
        pickletools.TAKEN_FROM_ARGUMENT4: -4,
        pickletools.TAKEN_FROM_ARGUMENT4U: -4,
        pickletools.TAKEN_FROM_ARGUMENT8U: -8,
    }
    sizes = {ord(opcode.code): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
    return {code: lengths.get(size, size) for code, size in sizes.items() if size != pickletools.UP_TO_NEWLINE}


@cache
def _operand_counts() -> dict[int, int | None]:
    """By opcode, how many objects it takes from the stack. None for all down to the mark."""
    import pickletools

    return {
        ord(opcode.code): None if pickletools.markobject in opcode.stack_before else len(opcode.stack_before)
        for opcode in pickletools.opcodes
    }
