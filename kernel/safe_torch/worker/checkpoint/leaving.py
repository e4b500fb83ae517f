"""Ends the cell in a checkpoint that has taken over.

Invariant: no more of the user's code runs, and none of its objects is finalized. The files are newer than this
process, so what would be clean-up after Stop is damage here.

The cell leaves by an exception, because native code on its stack has locks and guards to release. A trace function
sees each instruction that the cell's frames are then about to run. Unless `blocks` trusts it, the trace function raises
again, just as if that handler's first instruction had failed. So every handler is entered, and left at once.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import gc
import inspect
import itertools
import operator
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from safe_torch.base.errors import logged
from safe_torch.base.linux import address_of
from safe_torch.base.words import listed
from safe_torch.worker.checkpoint import blocks, bytecode, running_cell
from safe_torch.worker.checkpoint.surroundings import keep_for_ever
from safe_torch.worker.checkpoint.tripwire import RecursionRoom
from safe_torch.worker.kernel import internals

_CALL, _LINE, _RETURN, _OPCODE = 0, 2, 3, 7
_set_trace = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(("PyEval_SetTrace", ctypes.pythonapi))
# What the interpreter does on the way into a handler and out of it. An exception there would upset its books.
_BOOKKEEPING = ("PUSH_EXC_INFO", "NOP", "RERAISE", "COPY POP_EXCEPT", "POP_EXCEPT RERAISE")
_AWAITING_AN_EXIT = ("WITH_EXCEPT_START", "GET_AWAITABLE", "LOAD_CONST", "SEND")
_COULD_NOT_UNWIND = "The cell was awaiting, so its `with` blocks were not closed."


class Rescued(BaseException):
    """The cell was here when its checkpoint was taken."""


_LEAVING = (Rescued, asyncio.CancelledError)


class Departure:
    def __init__(self, shell: Any, cell: running_cell.CellFrames, frame: FrameType, room: RecursionRoom) -> None:
        self._shell, self._cell, self._room = shell, cell, room
        self._stacks, self._tasks = cell.stacks(frame), cell.tasks()
        self.frames = self._stacks[0][::-1] if self._stacks else []  # innermost first
        self._traceback: TracebackType | None = None
        for each in self.frames:
            self._traceback = TracebackType(self._traceback, each, each.f_lasti, each.f_lineno or 0)
        self.notes: list[str] = []
        self.context_changes: dict[contextvars.ContextVar[Any], object] = {}  # that outlasted the statement's blocks
        self._blocks = blocks.Blocks(cell.is_notebook_code, self._watch)
        self._watched: set[FrameType] = set()
        self._in_new_handler: set[FrameType] = set()
        self._closing: dict[FrameType, set[int]] = {}  # the offsets that a trusted exit may pass through
        self._set_back: dict[str, None] = {}
        self._undo = contextlib.ExitStack()
        self._last_act: Callable[[], object] | None = None

    def begin(self, frame: FrameType | None, last_act: Callable[[], object] | None) -> None:
        """Given the frame that is running, unless the cell is waiting in the event loop.

        A copy that is not to be a kernel has a last act, which never returns. It must not go back to the event loop.
        """
        self._last_act = last_act
        if last_act and not (frame and running_cell.runners(frame)):
            self.notes += [_COULD_NOT_UNWIND] if self._stacks else []
            self._conclude()
        self._undo.enter_context(internals.errors_unnoticed(self._shell))
        self._undo.callback(setattr, self._shell, "custom_exceptions", self._shell.custom_exceptions)
        self._shell.showtraceback, self._shell.custom_exceptions = self._when_caught, ()
        self._undo.enter_context(self._room)
        self._undo.callback(self._keep_what_was_dropped, *_reference_counts())
        self._undo.callback(sys.settrace, sys.gettrace())
        self._undo.callback(self._watched.clear)
        self._watch([each for stack in self._stacks for each in stack])
        self._cancel_tasks()
        self.trace()
        if frame:
            raise Rescued

    def _cancel_tasks(self) -> None:
        """Cancelling one also cancels what it awaits, which an earlier cell may have started."""
        already = {task for task in asyncio.all_tasks() if task.cancelling()}
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        reached = {task for task in asyncio.all_tasks() if task.cancelling() and not internals.is_kernel_task(task)}
        for task in reached - already - set(self._tasks):
            self._tasks.append(task)
            self._watch(list(running_cell.await_chain(task.get_coro())))
        for task in self._tasks:
            for callback, _ in list(task._callbacks or ()):
                if getattr(callback, "__globals__", None) is self._shell.user_global_ns:
                    task.remove_done_callback(callback)

    def _watch(self, frames: list[FrameType]) -> None:
        keep_for_ever(frames)
        self._watched.update(frames)
        for frame in frames:
            frame.f_trace = _TracesWhenDropped(self)
            frame.f_trace_lines = frame.f_trace_opcodes = True

    def trace(self) -> None:
        """A Python trace function is removed once it raises, and a C one is not. This C function has the right
        arguments, and passes them to `__delitem__` as a slice from the frame's address to the kind of event."""
        if self._watched:
            _set_trace(address_of(ctypes.pythonapi.PySequence_DelSlice), self)

    def __delitem__(self, traced: slice) -> None:
        frame, event = sys._getframe(1), ctypes.c_int(traced.stop).value
        if frame in self._watched:
            if event in (_LINE, _RETURN, _OPCODE) and not self._may_go_on(frame, event):
                raise Rescued
        elif event == _CALL and (caller := frame.f_back) in self._watched and caller and not self._may_call(caller):
            self._watch([frame])  # native code has swallowed the exception, and calls back again
            raise Rescued

    def _may_call(self, caller: FrameType) -> bool:
        instruction = next(bytecode.instructions_from(caller.f_code, caller.f_lasti))
        return _is_trusted(caller) or instruction.offset in self._closing.get(caller, ())

    def _may_go_on(self, frame: FrameType, event: int) -> bool:
        instructions = list(itertools.islice(bytecode.instructions_from(frame.f_code, frame.f_lasti), 4))
        names = [each.opname for each in instructions]
        if event == _RETURN:
            return not names[0].startswith("RETURN_") or _is_being_handled()
        if names[0] in _BOOKKEEPING or " ".join(names[:2]) in _BOOKKEEPING:
            if names[0] == "PUSH_EXC_INFO":
                self._in_new_handler.add(frame)
            return True
        is_new_handler = frame in self._in_new_handler
        self._in_new_handler.discard(frame)
        if instructions[0].offset in self._closing.get(frame, ()):
            return True
        if names[0] == "WITH_EXCEPT_START":
            with logged("judging a `with` block in a rescue"):
                if self._blocks.may_close(frame, bytecode.exit_about_to_be_called(frame)):
                    steps = instructions if tuple(names) == _AWAITING_AN_EXIT else instructions[:1]
                    self._closing[frame] = {each.offset for each in steps}
                    return True
            return False
        if not _is_trusted(frame):
            if is_new_handler:
                self._blocks.note_skipped_handler(frame)
            return False
        # Its handlers run whole. The end of one is still inside the enclosing blocks, unlike what follows it.
        if event == _OPCODE:
            return not (names[0] == "POP_EXCEPT" and isinstance(sys.exception(), _LEAVING))
        return _is_being_handled()

    def _when_caught(self, *_: object, **__: object) -> None:
        if running_cell.runners(caller := sys._getframe(1)) == [caller]:  # else a magic's inner cell has ended
            if self._last_act:
                self._conclude()
            self.context_changes = self._cell.surroundings.context_changes()
            self._restore_surroundings()  # before the kernel flushes a stream that is not its own

    async def finish(self) -> None:
        """Once the cell's request has ended."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        self._conclude()
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.exception()  # or asyncio would complain that nobody had
        error = Rescued(Rescued.__doc__).with_traceback(self._traceback)
        vars(sys).update(last_type=Rescued, last_value=error, last_exc=error, last_traceback=self._traceback)
        self._shell.InteractiveTB.tb = self._traceback

    def _conclude(self) -> None:
        self._undo.close()
        self._restore_surroundings()
        functions = (frame for frame in self.frames if frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        for frame in filter(self._cell.is_notebook_code, functions):
            for value in frame.f_locals.values():
                blocks.spare_at_exit(value)
        self.notes += self._blocks.sentences()
        if self._set_back:
            self.notes.append(f"Set back to how it was before the statement: {listed(list(self._set_back))}.")
        if self._last_act:
            self._last_act()

    def _restore_surroundings(self) -> None:
        if self._stacks:
            skipped_clean_up = self._blocks.has_refused_any or _COULD_NOT_UNWIND in self.notes
            self._set_back |= dict.fromkeys(self._cell.surroundings.restore(skipped_clean_up))

    @staticmethod
    def _keep_what_was_dropped(objects: list[object], counts: list[int]) -> None:
        """A frame keeps its locals. It does not keep a `for` loop's generator or a `with` block's manager, nor does
        native code its arguments. They are among the objects that have lost a reference."""
        has_lost_one = list(map(operator.lt, map(sys.getrefcount, objects), counts))
        keep_for_ever(list(itertools.compress(objects, has_lost_one)))


class _TracesWhenDropped:
    """The first exception may leave through a trace function, the user's or on Python 3.11 our own. Python then turns
    tracing off, and after that drops the frame's `f_trace`."""

    def __init__(self, departure: Departure) -> None:
        self._departure = departure

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        self._departure.trace()


def _reference_counts() -> tuple[list[object], list[int]]:
    objects = gc.get_objects()
    return objects, list(map(sys.getrefcount, objects))


def _is_trusted(frame: FrameType) -> bool:
    return blocks.is_trusted(frame.f_globals.get("__name__"))


def _is_being_handled() -> bool:
    error = sys.exception()
    while error and not isinstance(error, _LEAVING):
        error = error.__context__
    return error is not None
