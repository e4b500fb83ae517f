"""A thread that answers the supervisor's questions, even while the cell's own thread is stuck."""

import ast
import contextlib
import os
import pathlib
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, assert_never

from safe_torch.base import linux
from safe_torch.base.errors import logged
from safe_torch.base.incident import Thread, Value
from safe_torch.base.objects import attributes_of, is_a
from safe_torch.examine import describe, describer, in_the_copy, inputs, source
from safe_torch.forking.interpreter import python_threads
from safe_torch.protocol import messages, questions
from safe_torch.protocol.checkpoints import SeekCheckpoint
from safe_torch.protocol.gpu import FetchFromGpu, GpuFetch
from safe_torch.protocol.link import LinkToSupervisor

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
        keep_failed_copy: in_the_copy.Keep,
    ) -> None:
        super().__init__(name=questions.AGENT, daemon=True)
        self._link, self._shell, self._on_order = link, shell, on_order
        self._fetch_from_gpu = fetch_from_gpu
        self._supervisor = os.getppid()
        in_the_copy.keeper = in_the_copy.Keeper(keep_failed_copy, lambda: describe.variables_of(shell))

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # it must reach the cell's thread
        with contextlib.suppress(EOFError, OSError):
            while True:
                (order, self._descriptors), answer = self._link.receive(), None
                with logged(f"answering {type(getattr(order, 'question', order)).__name__}"):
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
            case questions.PythonStacks():
                ids = filter(None, (thread.native_id for thread in python_threads()))
                return [Thread(number, frames=describer.python_frames(_stack_of(number))) for number in ids]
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
                return describe.largest(describe.variables_of(self._shell), {})
            case FetchFromGpu():
                return self._fetch_from_gpu(question, self._descriptors[0])
            case questions.PathsInVariables():
                return describe.paths_in(describe.variables_of(self._shell))
            case questions.JoinedThread(thread):
                return _joined_thread(thread)
            case questions.NeededWorkers(thread):
                return _needed_workers(thread)
            case _:
                assert_never(question)

    def _untouched_values(self, line: str, earlier: str) -> list[Value]:
        """`earlier` may hold magics, so any word of it counts as a mention."""
        *before, last = source.parse(line.strip()).body or [ast.Pass()]
        mentioned = {*re.findall(r"\w+", earlier), *(name for each in before for name in source.names_in(each))}
        scope = {name: value for name, value in self._shell.user_ns.items() if name not in mentioned}
        return [each.value for each in inputs.named_in(list(source.in_order(last)), scope)]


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
            held += [part for item in held[:30] for part in attributes_of(item).values()]
        for item in held:
            path = str(item) if type(item) in (str, pathlib.PosixPath) else ""
            if _LOCK_NAME.search(path[-200:]) and os.path.lexists(path):
                return os.path.abspath(path)
    return None


def _needed_workers(thread: int) -> list[int]:
    for frame in _stack_of(thread)[:5]:
        job = frame.f_locals.get("self") if frame.f_code.co_name == "get" else None
        if job is not None and is_a(job, "multiprocessing.pool", "ApplyResult"):
            return [process.pid for process in job._pool._pool] if list(job._cache) == [job._job] else []
    return []


def _stack_of(native_id: int) -> list[FrameType]:
    ident = next((thread.ident for thread in python_threads() if thread.native_id == native_id), None)
    innermost = sys._current_frames().get(ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
