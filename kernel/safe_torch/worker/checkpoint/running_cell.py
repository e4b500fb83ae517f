"""The frames of the cell that is running on the main thread, whether it is computing or awaiting."""

import asyncio
import gc
import itertools
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from safe_torch.worker.checkpoint.surroundings import Surroundings
from safe_torch.worker.kernel import internals

_RUN_CODE, _TASK_STEP = InteractiveShell.run_code.__code__, asyncio.Handle._run.__code__
# Code that holds something of the interpreter's or of ours, which a promoted copy would need.
_DELICATE = ("importlib.", "_frozen_importlib", "safe_torch.", "bdb", "_pydev", "pydev")
_KINDS_OF_GENERATOR = (("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await"))
_STEPS_OF_GENERATORS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper", "anext_awaitable")


class CellFrames:
    def __init__(self, shell: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._shell, self._loop = shell, loop
        self._own_task: asyncio.Task[Any] | None = None
        self._older_tasks: set[asyncio.Task[Any]] = set()
        self._place: tuple[str, int] | None = None
        self.surroundings = Surroundings()  # before the present statement

    @property
    def awaits(self) -> bool:
        return self._own_task is not None

    def note_statement(self, place: tuple[str, int] | None) -> bool:
        """Returns whether it is the first on its line. A cell that awaits runs in a task of its own."""
        self.surroundings, earlier, self._place = Surroundings(), self._place, place
        task = asyncio.current_task(self._loop)
        if self._own_task is None and task and not internals.is_kernel_task(task):
            self._own_task, self._older_tasks = task, asyncio.all_tasks(self._loop) - {task}
        return place != earlier

    def tasks(self) -> list[asyncio.Task[Any]]:
        """Its own, and those that it started."""
        newer = asyncio.all_tasks(self._loop) - self._older_tasks if self.awaits else set()
        return [task for task in newer if not internals.is_kernel_task(task)]

    def stack_at(self, frame: FrameType) -> list[FrameType]:
        """Outermost first. Empty if this frame is not working for the cell."""
        stack = [each for each, _ in traceback.walk_stack(frame)][::-1]
        if inside := _after(_RUN_CODE, stack):
            return inside
        task = asyncio.current_task(self._loop)
        return _after(_TASK_STEP, stack) if task is not self._own_task and task in self.tasks() else []

    def stacks(self, frame: FrameType) -> list[list[FrameType]]:
        """That one, and one for each of its tasks that is waiting. The cell's own code comes first."""
        current = asyncio.current_task(self._loop)
        waiting = sorted((task for task in self.tasks() if task is not current), key=lambda t: t is not self._own_task)
        chains = {task: list(await_chain(task.get_coro())) for task in waiting}
        found = [_after(_RUN_CODE, chain) if task is self._own_task else chain for task, chain in chains.items()]
        found.insert(len(found) if self._own_task in waiting else 0, self.stack_at(frame))
        return [stack for stack in found if stack]

    def is_notebook_code(self, frame: FrameType) -> bool:
        """By its globals, which holds for the bodies of magics too."""
        return frame.f_globals is self._shell.user_global_ns


def runners(frame: FrameType) -> list[FrameType]:
    """IPython's frames that are running a statement of a cell, from this frame outwards."""
    return [each for each, _ in traceback.walk_stack(frame) if each.f_code is _RUN_CODE]


def is_delicate(stack: list[FrameType]) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(_DELICATE) for frame in stack)


def _after(code: object, stack: list[FrameType]) -> list[FrameType]:
    return list(itertools.dropwhile(lambda frame: frame.f_code is not code, stack))[1:]


def await_chain(awaitable: Any) -> Iterator[FrameType]:
    """The frames of a suspended coroutine or generator, and of those that it waits for."""
    if type(awaitable).__name__ in _STEPS_OF_GENERATORS:  # these show their generator to the collector alone
        yield from await_chain(gc.get_referents(awaitable)[0])
    for own, awaited in _KINDS_OF_GENERATOR:
        if frame := getattr(awaitable, own, None):
            yield frame
            yield from await_chain(getattr(awaitable, awaited))
