"""The part of a stack that is the user's to see."""

import itertools
import sysconfig
from types import FrameType, TracebackType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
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


def locals_of(shell: Any, frames: list[FrameType], of_libraries: bool = False) -> dict[str, Any]:
    """Of the user's functions. Where several have a name, the innermost counts."""
    found: dict[str, Any] = {}
    for frame in visible(frames):
        if frame.f_code.co_name != "<module>" and (of_libraries or _is_users(shell, frame)):
            found |= {
                name: value for name, value in frame.f_locals.items() if name.isidentifier() and name not in found
            }
    return found


def _is_users(shell: Any, frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_installed = file.startswith((*_LIBRARIES, "<frozen")) or "/site-packages/" in file or "/dist-packages/" in file
    return frame.f_globals is shell.user_global_ns or not is_installed


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
