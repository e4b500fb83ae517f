"""Python's own records of its threads, in a copy whose threads have new ids or none."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Set
from types import FrameType
from typing import Any

from safe_torch.forking import gil

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PREVIOUS, _NEXT = 0, 8  # in a thread state
_PID_IN_LOOP_HOLDER = 24


def _api(name: str, *arguments: int) -> int:
    function = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arguments))((name, ctypes.pythonapi))
    return function(*arguments) or 0


def _word(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


def python_threads() -> list[threading.Thread]:
    """Not `threading.enumerate`: a paused thread may hold its lock, and the debugger hides its threads from it."""
    return list(vars(threading)["_active"].values())


def states_by_thread(found: gil.Gil) -> dict[int, int]:
    states, state = {}, _api("PyInterpreterState_ThreadHead", _api("PyInterpreterState_Get"))
    while state:
        states[_word(state + found.thread_id_offset).value] = state
        state = _api("PyThreadState_Next", state)
    return states


def renumber(found: gil.Gil, states: Mapping[int, int], new_ids: Mapping[int, int]) -> None:
    for thread in python_threads():
        if thread.native_id and thread.native_id in new_ids:
            vars(thread)["_native_id"] = new_ids[thread.native_id]
    for old in new_ids.keys() & states.keys():
        _word(states[old] + found.thread_id_offset).value = new_ids[old]
        if sys.version_info < (3, 12):
            _keep_running_loop(states[old])


def _keep_running_loop(state: int) -> None:
    """Python 3.11's asyncio disowns a thread's running loop when the process id has changed."""
    ours = ctypes.string_at(gil.this_thread_state(), 256)
    offset = ours.index(_api("PyThreadState_GetDict").to_bytes(8, sys.byteorder))
    if address := _word(state + offset).value:
        holder = ctypes.cast(address, ctypes.py_object).value.get("__asyncio_running_event_loop__")
        if type(holder).__name__ == "_RunningLoopHolder":
            ctypes.c_int.from_address(id(holder) + _PID_IN_LOOP_HOLDER).value = os.getpid()


def declare_ended(thread: Any) -> None:
    """So that joining it, as Python does at exit, returns."""
    vars(threading)["_active"].pop(thread.ident, None)
    if handle := vars(thread).get("_os_thread_handle") or vars(thread).get("_handle"):
        if not isinstance(thread, vars(threading)["_DummyThread"]):
            handle._set_done()
    elif (lock := vars(thread).get("_tstate_lock")) and lock.locked():
        lock.release()


def unlist(states: Set[int]) -> None:
    """Tools that list threads no longer see these. They are never freed: that would finalise what they refer to.

    A newer thread must exist, so that none of them heads the list.
    """
    for state in states:
        previous, following = _word(state + _PREVIOUS).value, _word(state + _NEXT).value
        if previous and _api("PyThreadState_Next", previous) == state == _word(previous + _NEXT).value:
            _word(previous + _NEXT).value = following
            if following:
                _word(following + _PREVIOUS).value = previous


def become_forked_child() -> None:
    """What Python does after `os.fork`, which includes the hooks, except that it does not find the other threads."""
    ours, newest = gil.this_thread_state(), _api("PyThreadState_New", _api("PyInterpreterState_Get"))
    others, state = set(), newest
    while state := _api("PyThreadState_Next", state):
        others.add(state)
    unlist(others - {ours})
    ctypes.pythonapi.PyOS_AfterFork_Child()


@contextlib.contextmanager
def frozen_objects_listed() -> Iterator[None]:
    """The collector does not list what `gc.freeze` has put aside."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    try:
        yield
    finally:
        if was_frozen:
            gc.freeze()


def stack_of(thread: threading.Thread, innermost: Mapping[int, FrameType]) -> list[FrameType]:
    frame = innermost.get(thread.ident or 0)
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def is_users_code(frame: FrameType) -> bool:
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    is_installed = file.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in file
    return not (is_installed or module.startswith("safe_torch."))
