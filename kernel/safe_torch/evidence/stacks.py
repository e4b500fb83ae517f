"""Turns raw frames into one stack that a person can read. All lists run innermost first."""

import itertools
import os
import re

from safe_torch.base.frames import in_interpreter, in_libc
from safe_torch.base.incident import Frame

_INTERPRETER_LOOP = "_PyEval_EvalFrameDefault"
_RUNS_A_STATEMENT = "PyEval_EvalCode"
_INTERPRETER = re.compile(r"(lib)?python[\d.]*[dt]?(\.so.*)?|libffi.*")
_KERNEL_CODE = re.compile(r"/(IPython|ipykernel|safe_torch|tornado|traitlets|asyncio|pydevd)/|/(runpy|threading)\.py$")
_HANDLER_FRAMES = 40
_LONGEST_CYCLE = 40
_MOST_FRAMES = 400


def without_handlers(frames: list[Frame], program_counter: int) -> list[Frame]:
    """Start where the signal struck, not in the handlers that ran afterwards."""
    # The last match, because abort() and faulthandler raise their signals from the same instruction.
    matches = [index for index, frame in enumerate(frames[:_HANDLER_FRAMES]) if frame.address == program_counter]
    if not matches:
        return [Frame(address=program_counter)]
    start = matches[-1]
    while start and frames[start - 1].address == program_counter:  # functions inlined at that address
        start -= 1
    return frames[start:]


def without_wait_for_gil(frames: list[Frame]) -> list[Frame]:
    """Start where a thread asked for the GIL, if that is what it waits for."""
    waiting = list(itertools.takewhile(in_libc, frames))
    asking = list(itertools.takewhile(lambda each: in_interpreter(each) and not _is_loop(each), frames[len(waiting) :]))
    is_waiting = asking and any("pthread_cond_timedwait" in frame.function for frame in waiting)
    return frames[len(waiting) + len(asking) :] if is_waiting else frames


def merge(native: list[Frame], python_runs: list[list[Frame]]) -> list[Frame]:
    """Each call of the interpreter loop stands for one run of Python frames.

    Pairing starts from the innermost, so a native stack that ends early (in JIT code, say) still merges.
    """
    if not any(map(_is_loop, native)):
        # In Debian's stripped Python 3.14 the loop has no name. What runs a cell's statement still has one.
        start = next((index for index, frame in enumerate(native) if frame.function == _RUNS_A_STATEMENT), len(native))
        return native[:start] + [frame for run in python_runs for frame in run] + native[start:]
    runs, merged = iter(python_runs), list[Frame]()
    for frame in native:
        merged += next(runs, [frame]) if _is_loop(frame) else [frame]
    return merged + [frame for run in runs for frame in run]


def _is_loop(frame: Frame) -> bool:
    return frame.function.startswith(_INTERPRETER_LOOP) and "inlined" not in frame.function


def fold_repeats(frames: list[Frame]) -> list[Frame]:
    """A stack overflow leaves 100,000 frames of one short cycle. Keep one turn of it."""
    keys = [(frame.address, frame.function, frame.file, frame.line) for frame in frames]
    kept, index = list[Frame](), 0
    while index < len(frames) and len(kept) < _MOST_FRAMES:
        period, turns = 1, 1
        for length in range(1, _LONGEST_CYCLE):
            count = 1
            while keys[index + count * length : index + (count + 1) * length] == keys[index : index + length]:
                count += 1
            if count > 3:
                period, turns = length, count
                break
        kept += frames[index : index + period]
        kept[-1].omitted += (turns - 1) * period
        index += turns * period
    if outermost := frames[index:][-100:]:
        kept[-1].omitted += len(frames) - index - len(outermost)
    return kept + outermost


def mark_plumbing(frames: list[Frame]) -> None:
    """The interpreter's frames, the kernel's, and all that lies outside the notebook's outermost line."""
    outermost = max((index for index, frame in enumerate(frames) if frame.is_placed), default=len(frames))
    for index, frame in enumerate(frames):
        if frame.python:
            is_ours = frame.file.startswith("<frozen ") or bool(_KERNEL_CODE.search(frame.file))
        else:
            is_ours = bool(_INTERPRETER.fullmatch(os.path.basename(frame.library)))
        frame.plumbing = index > outermost or (is_ours and not frame.is_placed)
