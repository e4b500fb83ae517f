"""The part of a stack that is the user's to see."""

import itertools
from types import FrameType, TracebackType
from typing import Any

from safe_torch.examine import scopes

_KERNELS = ("safe_torch.", "IPython.", "ipykernel.")


def visible(frames: list[FrameType]) -> list[FrameType]:
    """Innermost first, up to the cell's own frame, and without the kernel's."""
    cells = [
        index
        for index, frame in enumerate(frames)
        if _module(frame).startswith("IPython.") and frame.f_code.co_name == "run_code"
    ]
    return [
        frame for frame in itertools.islice(frames, max(cells, default=None)) if not _module(frame).startswith(_KERNELS)
    ]


def as_traceback(frames: list[FrameType]) -> TracebackType | None:
    traceback = None
    for frame in visible(frames):
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or frame.f_code.co_firstlineno)
    return traceback


def cut_our_end_off(traceback: TracebackType | None) -> None:
    """An error that we raise, such as a Failure, is to be debugged where the user called us."""
    last_of_theirs = None
    while traceback:
        if not _module(traceback.tb_frame).startswith("safe_torch."):
            last_of_theirs = traceback
        traceback = traceback.tb_next
    if last_of_theirs:
        last_of_theirs.tb_next = None


def locals_of(frames: list[FrameType]) -> dict[str, Any]:
    """Of the user's functions. Where several have a name, the innermost counts."""
    found: dict[str, Any] = {}
    for frame in visible(frames):
        if frame.f_code.co_name != "<module>" and scopes.is_users(frame):
            found |= {
                name: value for name, value in frame.f_locals.items() if name.isidentifier() and name not in found
            }
    return found


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
