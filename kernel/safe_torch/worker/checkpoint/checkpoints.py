"""Takes a checkpoint when one is due, at the best moment that comes in time.

The supervisor keeps the clock, and keeps asking until it has its checkpoint. Each time that its question reaches the
main thread, we look at the cell's stack again, and widen the search if the last one has had its chance.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import safe_torch
from safe_torch.base.errors import log_error, logged
from safe_torch.forking.deferral import signal_handlers_deferred
from safe_torch.protocol.checkpoints import InsideCell, Moment, Progress, SeekCheckpoint
from safe_torch.worker.checkpoint import moments, progress, running_cell, trainers
from safe_torch.worker.checkpoint.bytecode import loops_of
from safe_torch.worker.checkpoint.surroundings import Surroundings
from safe_torch.worker.checkpoint.tripwire import MainThreadCall, RecursionRoom, tripwire
from safe_torch.worker.kernel.output import OutputWriter

if TYPE_CHECKING:
    from safe_torch.worker.checkpoint.leaving import Departure

_DYNAMO = "torch._dynamo.eval_frame"

# Returns True in a copy of the checkpoint that has become the worker.
Take = Callable[[InsideCell], bool]


class Checkpoints:
    def __init__(self, shell: Any, loop: asyncio.AbstractEventLoop, writer: OutputWriter, take: Take) -> None:
        self._shell, self._loop, self._writer, self._take_snapshot = shell, loop, writer, take
        self._room = RecursionRoom()
        self._wire = tripwire(self._on_trip, self._room)
        self._look_soon = MainThreadCall(self._look, self._room)
        self._read_progress: Callable[[], Progress] = Progress
        self._cell: running_cell.CellFrames | None = None
        self._search = SeekCheckpoint(grace=1.0, timeout=30.0)
        self._reach, self._was_anywhere, self._is_due = 0, False, False
        self._watched: moments.Moments | None = None
        self._watched_since = self._last_taken = 0.0
        self.departure: Departure | None = None
        self.after_leaving: Callable[[], object] | None = None  # what a copy does in place of becoming the kernel
        self.rescued_frames: list[FrameType] = []  # of the latest rescue, innermost first
        self.leaving_notes: list[str] = []  # what the latest rescue left open or set back
        self._context_changes: dict[contextvars.ContextVar[Any], object] = {}  # of a rescued cell, for the next
        safe_torch._take_checkpoint = self._on_request

    def progress(self) -> Progress:
        """Only in a snapshot."""
        with logged("reading how far a checkpoint's loops had come"):
            return self._read_progress()
        return Progress()

    @property
    def is_in_cell(self) -> bool:
        return self._cell is not None

    @property
    def surroundings(self) -> Surroundings | None:
        """As they were before the running statement."""
        return self._cell.surroundings if self._cell else None

    async def finish_leaving(self) -> None:
        if self.departure:
            await self.departure.finish()
            self.rescued_frames = self.departure.frames
            self._context_changes = self.departure.context_changes
        self.departure, self._writer.is_muted = None, False

    @contextlib.contextmanager
    def cell_running(self) -> Iterator[None]:
        while self._context_changes:
            contextvars.ContextVar.set(*self._context_changes.popitem())
        self._cell, self._last_taken = running_cell.CellFrames(self._shell, self._loop), time.monotonic()
        try:
            yield
        finally:
            self._cell = None
            if self._is_due:
                self._rest()

    def before_statement(self, place: tuple[str, int] | None = None) -> None:
        if self._cell is None or threading.current_thread() is not threading.main_thread():
            return
        self._reach, self._was_anywhere = 0, False
        is_outermost = not running_cell.runners(frame := sys._getframe(1))  # not of a cell that a magic runs
        begins_a_line = self._cell.note_statement(place) if is_outermost else False
        if self._is_due and is_outermost and (begins_a_line or place is None):
            with self._unobtrusively():
                self._take("statement", frame, place=place)

    def seek(self, search: SeekCheckpoint) -> None:
        """On the agent's thread."""
        # A request that comes just after a checkpoint was sent before the supervisor had heard of it.
        if (cell := self._cell) and time.monotonic() - self._last_taken > search.grace:
            self._search, self._is_due = search, True
            _hide_from_dynamo(Checkpoints, MainThreadCall, RecursionRoom, type(self._wire))
            self._look_soon.request()
            if cell.awaits:
                self._loop.call_soon_threadsafe(int)

    def _on_request(self) -> None:
        if self._cell is None or os.getpid() != self._writer.owner:
            return
        if threading.current_thread() is not threading.main_thread():
            self._is_due = True
            self._look_soon.request()
            return
        with self._room, self._unobtrusively():
            if self._cell.stack_at(frame := sys._getframe(2)):
                self._take("asked", frame)

    def _look(self, frame: FrameType) -> None:
        cell = self._cell
        if cell is None or not self._is_due or self.departure or os.getpid() != self._writer.owner:
            return
        with self._unobtrusively():
            if running_cell.is_delicate(stack := cell.stack_at(frame)) or not (stack or cell.awaits):
                return
            waited = time.monotonic() - self._watched_since if self._watched else 0.0
            timeout = self._search.grace if self._was_anywhere else self._search.timeout
            if self._reach < moments.WIDEST_REACH or waited < timeout:
                self._watch(cell, frame, widen=waited > self._search.grace)
            elif stack or asyncio.current_task(self._loop) is None:
                self._take("anywhere", frame)

    def _watch(self, cell: running_cell.CellFrames, frame: FrameType, widen: bool) -> None:
        stacks = cell.stacks(frame)
        at = functools.partial(moments.within, stacks=stacks, is_notebook_code=cell.is_notebook_code)
        reach, found = self._reach, at(self._reach)
        spent = found if widen else moments.Moments({}, set())
        while found == spent and reach < moments.WIDEST_REACH:
            found = at(reach := reach + 1)
        if reach != self._reach or self._watched is None:
            self._watched_since = time.monotonic()
        if (reach, found) != (self._reach, self._watched):
            self._reach, self._watched = reach, found
            self._wire.set(found.loop_tops, found.returns, (each for stack in stacks for each in stack))

    def _on_trip(self, frame: FrameType, loop_top: int | None) -> None:
        with self._room:
            cell = self._cell
            if os.getpid() != self._writer.owner:
                self._rest()
            elif cell and threading.current_thread() is threading.main_thread():
                with self._unobtrusively():
                    self._take_if_whole(cell, frame, loop_top)

    def _take_if_whole(self, cell: running_cell.CellFrames, frame: FrameType, loop_top: int | None) -> None:
        stack = cell.stack_at(frame)
        if not stack or running_cell.is_delicate(stack):
            return
        if loop_top is not None:
            line = next(loop.line for loop in loops_of(frame.f_code) if loop.top == loop_top)
            self._take("loop", frame, (frame.f_code.co_filename, line), loop_top)
        elif moment := moments.at_return(self._reach, stack, cell.is_notebook_code):
            self._take(moment, frame)

    def _rest(self) -> None:
        self._watched, self._is_due = None, False
        self._wire.clear()

    def _take(
        self, moment: Moment, frame: FrameType, place: tuple[str, int] | None = None, loop_top: int | None = None
    ) -> None:
        cell, searching = self._cell, self._wire.seconds_spent if self._watched else 0.0
        self._rest()
        if cell is None or self.departure:
            return
        running = cell.stack_at(frame)
        stack = running or next(iter(cell.stacks(frame)), [])
        notebook = list(filter(cell.is_notebook_code, stack))
        if notebook and not place:
            place = notebook[-1].f_code.co_filename, notebook[-1].f_lineno
        self._was_anywhere, self._last_taken = moment == "anywhere", math.inf
        called_checkpoint = moment == "asked" and notebook[-1:] == [frame]
        self._read_progress = functools.partial(self._progress_of, stack, notebook, loop_top, called_checkpoint)
        try:
            # A kernel that starts here inherits the context, which must not hold what `np.errstate` and the like set.
            has_taken_over = cell.surroundings.context.copy().run(
                self._take_snapshot, InsideCell(moment, place, searching)
            )
        finally:
            self._read_progress, self._last_taken = Progress, time.monotonic()
        if has_taken_over:
            self._leave(cell, frame, is_inside=bool(running) or moment == "statement")

    def _leave(self, cell: running_cell.CellFrames, frame: FrameType, is_inside: bool) -> None:
        self._writer.is_muted = True  # the cell's request was answered long ago
        try:
            from safe_torch.worker.checkpoint.leaving import Departure

            self.departure = Departure(self._shell, cell, frame, self._room)
            self.leaving_notes = self.departure.notes
            self.departure.begin(frame if is_inside else None, self.after_leaving)
        except Exception as error:  # it must reach none of the cell's handlers, and the cell must not go on
            log_error("leaving a rescued cell", error)
            os._exit(1)

    def _progress_of(
        self, stack: list[FrameType], notebook: list[FrameType], loop_top: int | None, called_checkpoint: bool
    ) -> Progress:
        found = progress.read(notebook, loop_top, called_checkpoint)
        if (training := trainers.training_in(stack)) and (code := training.resume_code(self._shell.user_ns, notebook)):
            return Progress(found.counters, "These lines save the trainer as it is now, and resume it:", code)
        return found

    @contextlib.contextmanager
    def _unobtrusively(self) -> Iterator[None]:
        set_hook = getattr(sys.modules.get(_DYNAMO), "set_eval_frame", lambda _: None)
        hook = set_hook(None)
        try:
            with signal_handlers_deferred(), logged("seeking a checkpoint"):
                yield
        finally:
            if not self.departure:
                set_hook(hook)


def _hide_from_dynamo(*classes: type) -> None:
    """Inside `torch.compile`, it would try to compile our callbacks too."""
    if skip_code := getattr(sys.modules.get(_DYNAMO), "skip_code", None):
        for method in (each for owner in classes for each in vars(owner).values() if isinstance(each, FunctionType)):
            skip_code(method.__code__)
