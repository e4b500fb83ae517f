"""A thread that answers the supervisor's questions, even while the cell's own thread is parked or stuck."""

import contextlib
import os
import pathlib
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, assert_never

from safe_torch.base import linux
from safe_torch.base.incident import Value
from safe_torch.examine import contents, describe, inputs
from safe_torch.protocol import messages, questions
from safe_torch.protocol.checkpoints import SeekCheckpoint
from safe_torch.protocol.gpu import FetchFromGpu, GpuFetch
from safe_torch.protocol.link import LinkToSupervisor
from safe_torch.worker.paths import paths_in

_LOCK_NAME = re.compile(r"(^|[/._-])(lock|lck)[^/]*$", re.IGNORECASE)

Instruction = messages.Order | SeekCheckpoint  # what the agent passes on


class Agent(threading.Thread):
    pydev_do_not_trace = is_pydev_daemon_thread = True

    def __init__(
        self,
        link: LinkToSupervisor,
        shell: Any,
        on_order: Callable[[Instruction], None],
        fetch_from_gpu: Callable[[FetchFromGpu, int], GpuFetch],
    ) -> None:
        super().__init__(name="Safe Torch", daemon=True)
        self._link, self._shell, self._on_order = link, shell, on_order
        self._fetch_from_gpu = fetch_from_gpu
        self._supervisor = os.getppid()
        self._inputs: list[inputs.Input] = []

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # it must reach the cell's thread
        with contextlib.suppress(EOFError, OSError):
            while True:
                (order, self._descriptors), answer = self._link.receive(), None
                with contextlib.suppress(Exception):  # the process may be damaged
                    answer = self._answer(order.question) if isinstance(order, messages.Ask) else self._on_order(order)
                if isinstance(order, messages.Ask):
                    self._link.send(messages.Answer(order.number, answer))
        if os.getpgrp() == self._supervisor:
            with contextlib.suppress(OSError):
                os.kill(self._supervisor, 0)
                return  # user code closed the link; the supervisor lives
            os.killpg(0, signal.SIGKILL)

    def _answer(self, question: questions.Question) -> object:
        match question:
            case questions.ValuesOnLine(threads):
                self._inputs = self._inputs_of(threads)
                return [each.value for each in self._inputs]
            case questions.ContentsOfValues(seconds):
                return contents.traits_of(self._inputs, seconds)
            case questions.PointingInto(spans):
                return describe.pointing_into(describe.variables_of(self._shell), spans)
            case questions.AwaitedLockFile(thread):
                return _awaited_lock_file(thread)
            case questions.UntouchedValues(line, earlier):
                return self._untouched_values(line, earlier)
            case SeekCheckpoint():
                self._on_order(question)
                return True
            case questions.OwnPages(starts, size):
                return all(linux.own_pages(start, size) for start in starts)
            case questions.LargestValues():
                return describe.largest(describe.variables_of(self._shell))
            case FetchFromGpu():
                return self._fetch_from_gpu(question, self._descriptors[0])
            case questions.PathsInVariables():
                return paths_in(describe.variables_of(self._shell))
            case questions.JoinedThread(thread):
                return _joined_thread(thread)
            case questions.NeededWorkers(thread):
                return _needed_workers(thread)
            case _:
                assert_never(question)

    def _inputs_of(self, threads: list[int]) -> list[inputs.Input]:
        for stack in map(_stack_of, threads):
            for depth, frame in enumerate(stack):
                if self._is_notebook_code(frame):
                    return inputs.of_call(frame, stack[:depth][::-1])
        return []

    def _untouched_values(self, line: str, earlier: str) -> list[Value]:
        mentioned = set(re.findall(r"\w+", earlier)) | set(re.findall(r"\w+", line.rpartition(";")[0]))
        scope = {name: value for name, value in self._shell.user_ns.items() if name not in mentioned}
        return [each.value for each in inputs.named_in(line.rpartition(";")[2], scope)]

    def _is_notebook_code(self, frame: FrameType) -> bool:
        return self._shell.compile.format_code_name(frame.f_code.co_filename) is not None


def _joined_thread(thread: int) -> int | None:
    for frame in _stack_of(thread)[:3]:
        if frame.f_code is threading.Thread.join.__code__:
            return frame.f_locals["self"].native_id
    return None


def _awaited_lock_file(thread: int) -> str | None:
    """A file that exists and is called a lock, whose path the waiting code has in hand."""
    for frame in _stack_of(thread)[:3]:
        held = list(frame.f_locals.values()) if frame.f_code.co_name != "<module>" else []
        for _ in range(2):  # in `self`, or in an object of `self`
            held += [part for item in held[:30] for part in describe.attributes_of(item).values()]
        for item in held:
            path = str(item) if type(item) in (str, pathlib.PosixPath) else ""
            if _LOCK_NAME.search(path[-200:]) and os.path.lexists(path):
                return os.path.abspath(path)
    return None


def _needed_workers(thread: int) -> list[int]:
    for frame in _stack_of(thread)[:5]:
        job = frame.f_locals.get("self") if frame.f_code.co_name == "get" else None
        if job is not None and describe.is_a(job, "multiprocessing.pool", "ApplyResult"):
            return [process.pid for process in job._pool._pool] if list(job._cache) == [job._job] else []
    return []


def _stack_of(native_id: int) -> list[FrameType]:
    def frames() -> Iterator[FrameType]:
        for thread in threading.enumerate():
            if thread.native_id == native_id and (innermost := sys._current_frames().get(thread.ident or 0)):
                yield from (frame for frame, _ in traceback.walk_stack(innermost))

    return list(frames())
