"""Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

_were_enabled: list[bool] = []  # before each pause that is in force


def pause_for_good() -> None:
    """In a process that will run no more cells."""
    _were_enabled.append(gc.isenabled())
    gc.disable()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    pause_for_good()
    try:
        yield
    finally:
        if _were_enabled.pop():
            gc.enable()


def is_on_but_for_pauses() -> bool:
    """As the user's code left it."""
    return _were_enabled[0] if _were_enabled else gc.isenabled()
