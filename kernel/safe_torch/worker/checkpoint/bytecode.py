"""The loops and the value stack of running code. From its bytecode, since a magic's body has no source to parse.

Python shows no frame's value stack, which is where a `for` keeps its iterator and a `with` its manager. So
`value_at` reads memory. Nothing calls it in a healthy worker: only in a snapshot, or in a copy of one.
"""

import bisect
import ctypes
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple

_ADDS_TO_A_COMPREHENSION = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
JUMPS_ALWAYS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_NEVER_FALLS_THROUGH = (*JUMPS_ALWAYS, "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_WORD, _TAG_BITS = 8, 3  # from 3.14 on, a reference keeps flags in its lowest bits
_DATA_POINTER_AT = 3 * _WORD  # in a frame object, after its count, its type and f_back


class Loop(NamedTuple):
    top: int  # the offset to which each pass jumps back
    end: int  # of the last such jump
    line: int
    names: tuple[str, ...]  # that a `for` assigns; none for a `while`
    body: int  # the offset after those assignments

    def holds(self, offset: int) -> bool:
        return self.top <= offset <= self.end


class StackShape(NamedTuple):
    """Just before an instruction."""

    depth: int
    iterators: tuple[tuple[int, int], ...]  # the offset of each open loop's FOR_ITER, and its iterator's slot


@functools.lru_cache(maxsize=64)
def instructions_of(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def instructions_from(code: CodeType, offset: int) -> Iterator[dis.Instruction]:
    """Beginning with the one that holds this offset, and without the prefixes of large arguments."""
    instructions = instructions_of(code)
    first = max(bisect.bisect(instructions, offset, key=lambda each: each.offset) - 1, 0)
    return (each for each in itertools.islice(instructions, first, None) if each.opname != "EXTENDED_ARG")


@functools.lru_cache(maxsize=32)
def loops_of(code: CodeType) -> tuple[Loop, ...]:
    """Its `for` and `while` loops, each before those inside it."""
    if code.co_name in _COMPREHENSIONS:
        return ()
    ends: dict[int, int] = {}
    comprehensions, is_in_handlers = set(), False
    for before, each in itertools.pairwise(instructions_from(code, 0)):
        # From 3.12 on, exception handlers lie at the end, and jump back to where their `try` ended.
        is_in_handlers |= sys.version_info >= (3, 12) and each.opname in ("PUSH_EXC_INFO", "CLEANUP_THROW")
        if "JUMP_BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname and not is_in_handlers:
            ends[each.argval] = each.offset
            if before.opname in _ADDS_TO_A_COMPREHENSION:
                comprehensions.add(each.argval)
    tops = (top for top in sorted(ends.keys() - comprehensions) if not _is_inlined_builtin(code, top))
    return tuple(_loop(code, top, ends[top]) for top in tops)


def _is_inlined_builtin(code: CodeType, top: int) -> bool:
    """From 3.14 on, `any` and `all` of a generator expression are loops in their caller."""
    return [each.opname for each in itertools.islice(instructions_from(code, top), 2)] == ["FOR_ITER", "TO_BOOL"]


def _loop(code: CodeType, top: int, end: int) -> Loop:
    rest = instructions_from(code, top)
    opening, names = next(rest), list[str]()
    body = opening.offset + 2
    for each, following in itertools.pairwise(rest) if opening.opname == "FOR_ITER" else ():
        if not each.opname.startswith(("STORE_", "UNPACK_")):
            break
        body = following.offset
        if each.opname == "STORE_FAST_LOAD_FAST":
            names.append(each.argval[0])
            break
        if each.opname.startswith("STORE_"):
            names += each.argval if isinstance(each.argval, tuple) else [each.argval]
    return Loop(top, end, (opening.positions and opening.positions.lineno) or 0, tuple(names), body)


@functools.lru_cache(maxsize=32)
def stack_shapes(code: CodeType) -> dict[int, StackShape]:
    """By offset. The compiler sees to it that every path to an instruction leaves the same shape."""
    by_offset = {each.offset: each for each in instructions_of(code)}
    after = dict(itertools.pairwise(by_offset))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    shapes: dict[int, StackShape] = {}
    paths: list[tuple[int, int, tuple[tuple[int, int], ...]]] = [(0, 0, ())]
    while paths:
        offset, depth, iterators = paths.pop()
        if offset in shapes:
            continue
        each = by_offset[offset]
        untouched = depth - (each.argval if each.opname == "SWAP" else 0)  # as when a `return` leaves a loop
        iterators = tuple(pair for pair in iterators if pair[1] < untouched and pair[0] != offset)
        if each.opname == "FOR_ITER":
            iterators += ((offset, depth - 1),)
        shapes[offset] = StackShape(depth, iterators)
        for entry in handlers:
            if entry.start <= offset < entry.end:
                kept = tuple(pair for pair in iterators if pair[1] < entry.depth)
                paths.append((entry.target, entry.depth + entry.lasti + 1, kept))
        if each.opcode in dis.hasjrel and each.opname != "END_ASYNC_FOR":  # its target is only for tools
            paths.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True), iterators))
        if each.opname not in _NEVER_FALLS_THROUGH and offset in after:
            # A generator is first resumed with a value, which only newer versions count.
            effect = 1 if each.opname == "RETURN_GENERATOR" else dis.stack_effect(each.opcode, each.arg, jump=False)
            paths.append((after[offset], depth + effect, iterators))
    return shapes


def shape_at(frame: FrameType) -> StackShape:
    return stack_shapes(frame.f_code)[next(instructions_from(frame.f_code, frame.f_lasti)).offset]


def exit_about_to_be_called(frame: FrameType) -> Any:
    """The bound `__exit__`, for a frame that is at WITH_EXCEPT_START."""
    slot = shape_at(frame).depth - 4
    if sys.version_info < (3, 14):
        return value_at(frame, slot)
    function, manager = value_at(frame, slot - 1), value_at(frame, slot)
    return function if manager is None else MethodType(function, manager)


def value_at(frame: FrameType, slot: int) -> Any:
    """Of the value stack of a frame that has not ended. The slot must be in use."""
    code = frame.f_code
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    address = _word_of(frame, _first_variable() + variables + slot)
    return ctypes.cast(address, ctypes.py_object).value if address else None


def _word_of(frame: FrameType, index: int) -> int:
    data = ctypes.c_size_t.from_address(id(frame) + _DATA_POINTER_AT).value
    return ctypes.c_size_t.from_address(data + index * _WORD).value & ~_TAG_BITS


@functools.cache
def _first_variable(marker: object = object()) -> int:
    """Where a frame's data keeps it. That differs between versions, so this function looks for its own."""
    frame, address = sys._getframe(), id(marker)
    for index in range(16):
        if _word_of(frame, index) == address:
            return index
    raise NotImplementedError("this Python lays out its frames in an unknown way")
