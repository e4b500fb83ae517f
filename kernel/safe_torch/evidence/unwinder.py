"""A short-lived program that prints a process's stacks. It is separate because unwinders crash and hang.

    python -m safe_torch.evidence.unwinder '{"pid": 1, "method": "attach", "registers": {}, "once_stopped": false}'

"attach" may use ptrace. "passive" cannot be noticed by the process. "native" is passive without pystack.

Each line is a method and its threads. A line with no method holds Python's frames alone: they come first where they
cost nothing, for the rest may not come in time.
"""

import contextlib
import itertools
import json
import os
import re
import resource
import sys
import time
from typing import Any

from safe_torch.base import procfs
from safe_torch.base.incident import Frame, Thread
from safe_torch.base.linux import MACHINE, die_with_parent
from safe_torch.evidence import parked, signal_frame, stacks
from safe_torch.evidence.demangle import demangle
from safe_torch.evidence.passive_unwinding import PassiveUnwinder

_MOST_THREADS = 64
_STOPPING_SECONDS = 5  # a thread that is stuck in a driver never stops
_NEAR_THE_END = 14
_LARGE_CODE = 32 << 20  # bytes in one library; pystack searches all its symbols several times for each frame
_RUNTIME = re.compile(r"/lib-dynload/|/(libc\.so|libffi|(lib)?python\d)[^/]*$")

Registers = dict[int, list[int]]
NativeStacks = dict[int, list[Frame]]


def _with_pystack(pid: int, attach: bool) -> list[Any]:
    from pystack.engine import NativeReportingMode, get_process_threads

    mode = NativeReportingMode.ALL if attach else NativeReportingMode.OFF
    return get_process_threads(pid, stop_process=attach, native_mode=mode)


def _python_calls(thread: Any) -> list[list[Frame]]:
    """Innermost first, in runs: one for each native call of the interpreter loop."""
    runs: list[list[Frame]] = []
    for frame in thread.all_frames if thread else ():
        if frame.is_entry or not runs:
            runs.append([])
        if not frame.is_shim:
            code = frame.code
            runs[-1].append(Frame(code.scope, python=True, file=code.filename, line=code.location.lineno))
    return [run[::-1] for run in reversed(runs)]


def _native_frames(thread: Any) -> list[Frame]:
    def known(text: str) -> str:
        return "" if text == "???" else text

    return [
        Frame(
            demangle(known(frame.symbol)), file=known(frame.path), line=frame.linenumber or None, address=frame.address
        )
        for frame in reversed(thread.native_frames)
    ]


def _passive_frames(pid: int, registers: Registers, wanted: list[int]) -> NativeStacks:
    if MACHINE not in signal_frame.LAYOUTS:
        return {}
    unwinder = PassiveUnwinder(pid)
    return unwinder.frames({number: unwinder.walk(number, registers.get(number)) for number in wanted})


def _frames_from_registers(pid: int, registers: Registers, maps: procfs.Maps) -> NativeStacks:
    """In place of pystack's, so with source lines."""
    unwinder = PassiveUnwinder(pid)
    walks = {number: unwinder.walk(number, saved) for number, saved in registers.items()}
    native = unwinder.frames(walks)
    for number, walk in walks.items():
        for frame, (address, is_exact) in zip(native[number], walk.addresses, strict=True):
            if (mapping := maps.at(address)) and not _RUNTIME.search(mapping.path):
                frame.file, frame.line = unwinder.line_at(address - (not is_exact))
    return native


def _shortcut(pid: int, registers: Registers, maps: procfs.Maps) -> NativeStacks | None:
    """The passive stacks, where attaching would be slow and would add nothing: no frame, and no source line."""
    numbers = procfs.thread_ids(pid)
    has_large_code = any(each.end - each.start > _LARGE_CODE for each in maps.mappings if "x" in each.permissions)
    if not (registers and (has_large_code or len(numbers) > _MOST_THREADS)):
        return None
    try:
        unwinder = PassiveUnwinder(pid)
    except OSError:
        return None
    walks = {number: unwinder.walk(number, registers.get(number)) for number in numbers}
    if not all(walk.is_whole for walk in walks.values()):
        return None
    for address, _ in (each for number in registers.keys() & walks.keys() for each in walks[number].addresses):
        mapping = maps.at(address)
        if mapping and not _RUNTIME.search(mapping.path) and unwinder.has_debug_information(address):
            return None
    return unwinder.frames(walks)


def _ended_itself(frames: list[Frame], maps: procfs.Maps) -> bool:
    return all((mapping := maps.at(frame.address or 0)) and "/libc" in mapping.path for frame in frames[:2])


def _correct_names(pid: int, frames: list[Frame]) -> None:
    """After a call that never returns, such as abort(), pystack names whichever function comes next in the file."""
    names = PassiveUnwinder(pid)
    for frame in itertools.takewhile(lambda frame: not frame.function.startswith("_PyEval"), frames[1:_NEAR_THE_END]):
        if frame.address and (caller := names.name_at(frame.address - 1)) != names.name_at(frame.address):
            frame.function, frame.file, frame.line = caller, "", None


def read_threads(pid: int, method: str, registers: Registers) -> tuple[str, list[Thread]]:
    """With the method that was used in the end."""
    maps, threads = procfs.Maps.of(pid), []
    native = _shortcut(pid, registers, maps) if method == "attach" else None
    if native is not None:
        method = "passive"
    try:
        found = {thread.tid: thread for thread in _with_pystack(pid, method == "attach")} if method != "native" else {}
    except Exception:
        if method == "attach" or native is not None:
            raise
        found = {}  # not a Python process, perhaps
    if method == "attach":
        native = {number: _native_frames(thread) for number, thread in found.items()}
        # pystack cannot get past a call through a bad pointer, nor past a signal frame on aarch64.
        astray = {number: saved for number, saved in registers.items() if not maps.code_at(saved[-1])}
        if beyond_it := registers if MACHINE == "aarch64" else astray:
            with contextlib.suppress(OSError):
                native |= _frames_from_registers(pid, beyond_it, maps)
    elif native is None:
        calls = {number: list(itertools.chain(*_python_calls(thread))) for number, thread in found.items() if number}
        _answer(None, [Thread(number, frames=stacks.fold_repeats(frames)) for number, frames in calls.items()])
        wanted = list(dict.fromkeys([*registers, *found, *procfs.thread_ids(pid)]))
        native = _passive_frames(pid, registers, wanted[:_MOST_THREADS])
    for number in filter(None, {**found, **native}):
        frames = native.get(number, [])
        if number in registers:
            frames = stacks.without_handlers(frames, program_counter=registers[number][-1])
            if method == "attach" and _ended_itself(frames, maps):
                with contextlib.suppress(OSError):
                    _correct_names(pid, frames)
        for frame in frames:
            mapping = maps.at(frame.address or 0)
            if mapping and mapping.path.startswith("/"):
                frame.library = mapping.path
            else:  # JIT code, for which pystack offers the nearest library's names
                frame.function, frame.file, frame.line = "", "", None
        merged = stacks.fold_repeats(stacks.merge(frames, _python_calls(found.get(number))))
        threads.append(Thread(number, frames=merged, holds_gil=number in found and found[number].holds_the_gil > 0))
    return method, threads


def _await_stop(pid: int, method: str) -> None:
    if method != "native":
        with contextlib.suppress(ImportError):  # the slow part of starting; a failure is told when it is used
            import pystack.engine  # noqa: F401
    deadline = time.monotonic() + _STOPPING_SECONDS
    while not parked.is_stopped(pid) and time.monotonic() < deadline:
        time.sleep(0.002)


def _answer(method: str | None, threads: list[Thread]) -> None:
    print(json.dumps((method, threads), default=vars), flush=True)


if __name__ == "__main__":
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.loads(sys.argv[1])
    saved = {int(number): values for number, values in request["registers"].items()}
    if request["once_stopped"]:
        _await_stop(request["pid"], request["method"])
    _answer(*read_threads(request["pid"], request["method"], saved))
    os._exit(0)  # the user is waiting, and there is nothing to tidy
