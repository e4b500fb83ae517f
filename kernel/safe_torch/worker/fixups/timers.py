"""A forked process has no timers, and its CPU clocks start from zero."""

import functools
import os
import signal
import sys
import time
from typing import Any, NamedTuple

from safe_torch.base import procfs
from safe_torch.base.words import counted
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

_CPU_CLOCKS = ("process_time", "thread_time", "getrusage", "os.times", "cpu_times", "CLOCK_PROCESS_CPUTIME_ID")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Timers(NamedTuple):
    noted: float
    settings: dict[int, tuple[float, float]]  # seconds left, and the interval
    posix: int

    def remaining(self) -> tuple[dict[int, tuple[float, float]], list[str]]:
        """What to give `setitimer` now, by kind, and words for what is lost."""
        settings, lost = {}, []
        for kind, (left, interval) in self.settings.items():
            if not left:
                continue
            if kind == signal.ITIMER_REAL:  # the others count CPU time, and that which was used is undone
                left -= time.monotonic() - self.noted
            if left > 0:
                settings[kind] = left, interval
            elif interval and signal.getsignal(signal.SIGALRM) is not signal.SIG_DFL:
                settings[kind] = interval, interval
            else:  # Its signal may be what ended the worker, and there is no cell left for it to interrupt.
                lost.append("the alarm timer (its time has passed)")
        if self.posix:
            lost.append(counted(self.posix, "POSIX timer"))
        return settings, lost


def _remember(_: Any) -> Timers:
    kinds = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    posix = procfs.read("/proc/self/timers").count("ClockID:")
    return Timers(time.monotonic(), {kind: signal.getitimer(kind) for kind in kinds}, posix)


def _set_again(_: Any, timers: Timers, context: RestoreContext) -> None:
    settings, lost = timers.remaining()
    context.afterwards += [functools.partial(signal.setitimer, kind, *setting) for kind, setting in settings.items()]
    context.not_restored += lost


def _name_cpu_clocks(ipython: Any, _: None, context: RestoreContext) -> None:
    """No process can set them. That is worth a word only to someone whose cells or modules mention one."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)}
    own = (file for file in files if type(file) is str and file.endswith(".py") and not _is_a_librarys(file))
    sources = "\n".join([*ipython.get_ipython().history_manager.input_hist_raw, *map(procfs.read, own)])
    if clock := next((name for name in _CPU_CLOCKS if name in sources), None):
        context.notes.append(f"CPU time, as {clock} gives it, counts from zero again.")


def _is_a_librarys(file: str) -> bool:
    return "/safe_torch/" in file or "-packages/" in file or file.startswith(_STANDARD_LIBRARY)


TIMERS = Fixup("signal", _set_again, remember=_remember)
CPU_CLOCKS = Fixup("IPython", _name_cpu_clocks)
