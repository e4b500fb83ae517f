"""A condition, and so a queue, still lists a lost thread that waited on it. It would wake that, not a living one."""

import contextlib
import threading
from collections.abc import Mapping
from types import FrameType


def forget_waiters(lost: list[threading.Thread], stacks: Mapping[threading.Thread, list[FrameType]]) -> None:
    for frame in (frame for thread in lost for frame in stacks[thread][:1]):
        if frame.f_code is threading.Condition.wait.__code__:
            with contextlib.suppress(KeyError, ValueError):  # it had yet to enlist, or had been woken
                frame.f_locals["self"]._waiters.remove(frame.f_locals["waiter"])
