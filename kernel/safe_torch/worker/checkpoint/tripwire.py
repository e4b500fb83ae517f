"""Calls back on the main thread: at once, or when it reaches the top of a given loop or returns from a given function.

Nothing here sends a signal, and nothing stays on once the wire is cleared, so a cell runs at full speed in between.
"""

import ctypes
import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from types import CodeType, FrameType
from typing import Any

from safe_torch.base.linux import address_of
from safe_torch.forking.gil import this_thread_state

Trip = Callable[[FrameType, int | None], None]  # given the frame, and the loop's top or None for a return

_SECONDS_PER_EVENT = 0.5e-6
_MOST_EVENTS = 1_000_000
_LEVELS_TO_BEGIN, _LEVELS_FOR_A_CALLBACK, _LEVELS_FOR_OUR_WORK = 12, 5, 200
_RETURN_VALUE = dis.opmap["RETURN_VALUE"]
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_enter_tracing, _leave_tracing = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


class RecursionRoom:
    """Lends the main thread more depth for a while, so that our calls on top of the cell's cannot reach the limit.

    It changes that thread's own count of the levels that remain, which `sys.getrecursionlimit()` does not show.
    """

    def __init__(self) -> None:
        """On the main thread. In its state, that count lies just before the limit."""
        fields = (ctypes.c_int * 32).from_address(this_thread_state())
        limit = sys.getrecursionlimit()
        index = next(index for index in range(1, 32) if fields[index] == limit and 0 < fields[index - 1] < limit)
        self.remaining = ctypes.c_int.from_address(ctypes.addressof(fields) + (index - 1) * ctypes.sizeof(ctypes.c_int))

    def __enter__(self) -> None:
        self.remaining.value += _LEVELS_FOR_OUR_WORK

    def __exit__(self, *_: object) -> None:
        self.remaining.value -= _LEVELS_FOR_OUR_WORK


class MainThreadCall:
    """Runs a function between two bytecodes of the main thread. What it raises is raised there.

    Python's pending calls take a C function, and a ctypes callback cannot raise. `PyObject_IsTrue` can: it is given
    this object, and calls `__bool__`. That is made of built-ins alone, and pauses tracing round the function, because
    the user's trace or profile function would see even one frame of ours.
    """

    __bool__: Any = property(operator.attrgetter("_run_steps"))

    def __init__(self, function: Callable[[FrameType], None], room: RecursionRoom) -> None:
        """On the main thread."""
        self._function, self._room, self._is_pending = function, room, False
        self._pause_tracing = functools.partial(_enter_tracing, this_thread_state())
        self._resume_tracing = functools.partial(_leave_tracing, this_thread_state())

    def request(self) -> None:
        """It is ignored if the main thread is so deep that the first of those calls could fail."""
        if not self._is_pending and self._room.remaining.value > _LEVELS_TO_BEGIN:
            steps: tuple[Any, ...] = self._pause_tracing, self._call, self._resume_tracing
            self._is_pending, self._run_steps = True, functools.partial(any, map(operator.call, steps))
            if _add_pending_call(address_of(ctypes.pythonapi.PyObject_IsTrue), self):
                self._is_pending = False

    def _call(self) -> None:
        try:
            with self._room:
                self._function(sys._getframe(1))
        except BaseException:
            self._resume_tracing()
            raise
        finally:
            self._is_pending = False


class _Wire:
    def __init__(self, trip: Trip, room: RecursionRoom) -> None:
        self._trip, self._room, self._lent = trip, room, 0
        self._tops: Mapping[CodeType, Set[int]] = {}
        self._returns: Set[CodeType] = set()
        self._events = 0

    @property
    def seconds_spent(self) -> float:
        """An estimate of what it has cost since it was set."""
        return self._events * _SECONDS_PER_EVENT

    def _lend(self, levels: int) -> None:
        """Our callbacks run on top of the cell's deepest frame."""
        self._room.remaining.value += levels - self._lent
        self._lent = levels


class _Monitoring(_Wire):
    """Python 3.12 and later: only the watched code is slowed, and other tools are not disturbed."""

    _tool: int | None = None
    _monitoring: Any = getattr(sys, "monitoring", None)

    def set(self, tops: Mapping[CodeType, Set[int]], returns: Set[CodeType], frames: Iterable[FrameType]) -> None:
        self.clear()
        monitoring, events = self._monitoring, self._monitoring.events
        self._tool = next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)
        if self._tool is None:
            return
        self._tops, self._returns, self._events = tops, returns, 0
        self._lend(_LEVELS_FOR_A_CALLBACK)
        monitoring.use_tool_id(self._tool, "Safe Torch")
        monitoring.register_callback(self._tool, events.JUMP, self._on_jump)
        monitoring.register_callback(self._tool, events.PY_RETURN, self._on_return)
        for code in tops:
            monitoring.set_local_events(self._tool, code, events.JUMP)
        for code in returns:
            monitoring.set_local_events(self._tool, code, events.PY_RETURN)

    def clear(self) -> None:
        if self._tool is not None:
            for code in (*self._tops, *self._returns):
                self._monitoring.set_local_events(self._tool, code, 0)
            self._monitoring.free_tool_id(self._tool)
            self._tool = None
            self._lend(0)

    def _on_jump(self, code: CodeType, source: int, target: int) -> object:
        if target not in self._tops.get(code, ()):
            return self._monitoring.DISABLE
        return self._trip(sys._getframe(1), target) if target < source else None

    def _on_return(self, *_: object) -> None:
        self._trip(sys._getframe(1), None)


class _Tracing(_Wire):
    """Python 3.11 has one trace function for a thread, so a debugger's or a coverage tool's is left in place."""

    _frames: list[FrameType] | None = None

    def set(self, tops: Mapping[CodeType, Set[int]], returns: Set[CodeType], frames: Iterable[FrameType]) -> None:
        self.clear()
        if sys.gettrace() is None and (tops or returns):
            self._tops, self._returns, self._events = tops, returns, 0
            self._frames = [frame for frame in frames if frame.f_code in tops or frame.f_code in returns]
            for frame in self._frames:
                frame.f_trace = self._on_event
            self._lend(_LEVELS_FOR_A_CALLBACK)
            sys.settrace(self._on_call)

    def clear(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in self._frames or ():
            if frame.f_trace == self._on_event:
                frame.f_trace = None
        self._frames = None
        self._lend(0)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        self._events += 1
        if self._frames is None or self._events > _MOST_EVENTS:
            self.clear()
        elif frame.f_code in self._tops or frame.f_code in self._returns:
            return self._on_event
        return None

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        self._events += 1
        code = frame.f_code
        if self._frames is None or self._events > _MOST_EVENTS:
            frame.f_trace = None
            self.clear()
        elif event == "line" and frame.f_lasti in self._tops.get(code, ()):
            self._trip(frame, frame.f_lasti)
        elif event == "return" and code in self._returns and code.co_code[frame.f_lasti] == _RETURN_VALUE:
            self._trip(frame, None)


def tripwire(trip: Trip, room: RecursionRoom) -> _Monitoring | _Tracing:
    return _Monitoring(trip, room) if sys.version_info >= (3, 12) else _Tracing(trip, room)
