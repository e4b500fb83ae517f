"""A forked process has no timers. Interval timers are set again, and POSIX ones are named."""

import functools
import signal
import time
from typing import Any, NamedTuple

from safe_torch.base import procfs
from safe_torch.base.words import counted
from safe_torch.worker.fixups.interface import Fixup, RestoreContext


class _Timers(NamedTuple):
    time: float
    settings: dict[int, tuple[float, float]]  # seconds left, and the interval
    posix: int


def _remember(_: Any) -> _Timers:
    kinds = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    posix = procfs.read("/proc/self/timers").count("ClockID:")
    return _Timers(time.monotonic(), {kind: signal.getitimer(kind) for kind in kinds}, posix)


def _set_again(_: Any, timers: _Timers, context: RestoreContext) -> None:
    for kind, (left, interval) in timers.settings.items():
        if not left:
            continue
        if kind == signal.ITIMER_REAL:  # the others count CPU time, and that which was used is undone
            left -= time.monotonic() - timers.time
        if left > 0:
            context.afterwards.append(functools.partial(signal.setitimer, kind, left, interval))
        elif interval and signal.getsignal(signal.SIGALRM) is not signal.SIG_DFL:
            context.afterwards.append(functools.partial(signal.setitimer, kind, interval, interval))
        else:  # Its signal may be what ended the worker, and there is no cell left for it to interrupt.
            context.not_restored.append("the alarm timer (its time has passed)")
    if timers.posix:
        context.not_restored.append(counted(timers.posix, "POSIX timer"))


TIMERS = Fixup("signal", _set_again, remember=_remember)
