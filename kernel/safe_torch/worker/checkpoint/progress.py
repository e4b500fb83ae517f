"""Says how far a checkpoint's loops had come, and so which pass comes next.

A loop's variable cannot tell: the step may be 10, the items may be out of order, and the body may have changed it. So
we ask the loop's iterator. Only in a snapshot: before Python 3.13, reading a function's locals keeps them alive.
"""

import itertools
import operator
from types import FrameType, GeneratorType
from typing import Any, Literal, NamedTuple

from safe_torch.protocol.checkpoints import Progress
from safe_torch.worker.checkpoint import bytecode

Stage = Literal["had not begun", "was under way", "was finished"]

_RANGE_ITERATOR = type(iter(range(0)))
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
_DOES_NO_WORK = ("LOAD_", "POP_JUMP", "JUMP_", "COMPARE_OP", "BINARY_OP", "IS_OP", "CONTAINS_OP", "UNARY_NOT")
_FILLERS = ("NOP", "NOT_TAKEN", "TO_BOOL", "PUSH_NULL", "PRECALL", "POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1")
_PREFIXES: dict[Stage, str] = {"had not begun": "before ", "was under way": "", "was finished": "after "}
_AFTER_THE_LOOP = "the code after the loop"
_MOST_COUNTERS = 4
_WHILE_LOOP = (
    "A pass of the `while` loop was about to begin, and its condition may have been tested: "
    "go on by running the loop again, without the lines that set it up."
)


class Position(NamedTuple):
    """Both in words, such as "epoch = 58" and "epoch = 59"."""

    this: str
    following: str


def read(frames: list[FrameType], loop_top: int | None, called_checkpoint: bool) -> Progress:
    """Given the notebook's frames, outermost first. The other two say where the last of them stands."""
    passes: list[tuple[Position, Stage]] = []
    unnumbered = ""
    for frame in frames:
        is_last, loops = frame is frames[-1], _open_loops(frame)
        for loop, iterator in loops:
            stage: Stage = "was under way"
            if is_last and loop.top == loop_top:
                stage = "was finished"
            elif loop.top <= frame.f_lasti < loop.body:
                continue  # it is fetching an item, so its iterator and its variable may not agree
            elif is_last and called_checkpoint and loop is loops[-1][0]:
                stage = _stage_of_call(frame, loop)
            if position := _position(iterator, loop.names) or _position_by_variable(frame, loop.names):
                passes.append((position, stage))
            else:
                item = f"the item in `{', '.join(loop.names)}`" if loop.names else "the latest item"
                unnumbered = f"The pass with {_advice(Position(item, 'the next item'), stage)}"
    counters = [_PREFIXES[stage] + position.this for position, stage in passes[:_MOST_COUNTERS]]
    sentences = [f"{position.this} {stage}." for position, stage in passes[:-1]] + [
        _advice(*last) for last in passes[-1:]
    ]
    words = "The pass with " + " Within it, the pass with ".join(sentences) if passes else unnumbered
    if not words and loop_top is not None:
        words = _WHILE_LOOP
    return Progress(counters, words)


def _advice(position: Position, stage: Stage) -> str:
    this, following = position
    if stage == "was under way":
        return f"{this} {stage}: go on from {this} to do its first part again, or from {following} to skip its rest."
    return f"{this} {stage}: go on from {following if stage == 'was finished' else this}."


def _open_loops(frame: FrameType) -> list[tuple[bytecode.Loop, Any]]:
    """The `for` loops round where it stands, with their iterators."""
    code, slots = frame.f_code, dict(bytecode.shape_at(frame).iterators)
    openings = ((loop, next(bytecode.instructions_from(code, loop.top)).offset) for loop in bytecode.loops_of(code))
    return [(loop, bytecode.value_at(frame, slots[offset])) for loop, offset in openings if offset in slots]


def _stage_of_call(frame: FrameType, loop: bytecode.Loop) -> Stage:
    """Whether `checkpoint()` is the last thing that the pass does, the first, or neither."""
    code = frame.f_code
    call, each = itertools.islice(bytecode.instructions_from(code, frame.f_lasti), 2)
    while each.opname in (*_FILLERS, *bytecode.JUMPS_ALWAYS):
        if each.opname in bytecode.JUMPS_ALWAYS and each.argval <= call.offset:
            if each.argval == loop.top:
                return "was finished"
            break
        here, following = itertools.islice(bytecode.instructions_from(code, each.offset), 2)
        each = next(bytecode.instructions_from(code, here.argval)) if "JUMP" in here.opname else following
    earlier = itertools.takewhile(lambda each: each.offset < call.offset, bytecode.instructions_from(code, loop.body))
    is_in_inner_loop = any(other.top > loop.top and other.holds(call.offset) for other in bytecode.loops_of(code))
    has_worked = is_in_inner_loop or not all(each.opname.startswith(_DOES_NO_WORK + _FILLERS) for each in earlier)
    return "was under way" if has_worked else "had not begun"


def _position(iterator: Any, names: tuple[str, ...]) -> Position | None:
    kind, name = type(iterator), names[0] if names else "_"
    if kind is _RANGE_ITERATOR:
        _, (numbers,), done = iterator.__reduce__()
        following = numbers.start + (done or 0) * numbers.step
        return _numbered(name, following - numbers.step, following if following in numbers else None)
    if kind is enumerate:
        _, (items, following) = iterator.__reduce__()
        is_last = type(items) in (_RANGE_ITERATOR, *_SEQUENCE_ITERATORS) and not operator.length_hint(items)
        return _numbered(name if len(names) > 1 else "_", following - 1, None if is_last else following)
    if kind in _SEQUENCE_ITERATORS:
        _, (items,), done = iterator.__reduce__()
        if type(items) not in (list, tuple) or not 0 < done <= len(items):
            return None
        is_last = done == len(items)
        if len(items) <= 1000 and all(map(_is_counter, items)) and len(set(items)) == len(items):
            return _numbered(name, items[done - 1], None if is_last else items[done])
        return Position(f"index {done - 1}", _AFTER_THE_LOOP if is_last else f"index {done}")
    if kind is zip and len(names) > 1:
        return _position(iterator.__reduce__()[1][0], names[:1])
    if kind is GeneratorType and iterator.gi_frame and iterator.gi_frame.f_globals.get("__package__") == "tqdm":
        # A progress bar passes each item straight on, so its own loop's iterator tells.
        inner = _open_loops(iterator.gi_frame)
        return _position(inner[0][1] if inner else iterator.gi_yieldfrom, names)
    return None


def _position_by_variable(frame: FrameType, names: tuple[str, ...]) -> Position | None:
    for name in names:
        if _is_counter(value := frame.f_locals.get(name, frame.f_globals.get(name))) and not name.startswith("_"):
            return Position(f"{name} = {value}", "the next item")
    return None


def _numbered(name: str, this: int, following: int | None) -> Position:
    label = "number " if name.startswith("_") else f"{name} = "
    return Position(f"{label}{this}", _AFTER_THE_LOOP if following is None else f"{label}{following}")


def _is_counter(value: object) -> bool:
    return type(value) is int and value.bit_length() < 64
