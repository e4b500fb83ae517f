"""Work that goes on between cells: asyncio's tasks and timers, and threads that wait on a condition."""

import contextlib
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

from safe_torch.base.words import listed
from safe_torch.worker.fixups.interface import Fixup, RestoreContext
from safe_torch.worker.kernel import internals


def forget_waiters(lost: list[threading.Thread], stacks: Mapping[threading.Thread, list[FrameType]]) -> None:
    """A condition, and so a queue, still lists a lost thread that waited on it, and would wake that one."""
    for frame in (frame for thread in lost for frame in stacks[thread][:1]):
        if frame.f_code is threading.Condition.wait.__code__:
            with contextlib.suppress(KeyError, ValueError):  # it had yet to enlist, or had been woken
                frame.f_locals["self"]._waiters.remove(frame.f_locals["waiter"])


def _name_tasks(asyncio: Any, _: None, context: RestoreContext) -> None:
    """The kernel's loop runs whenever a cell awaits or has ended, so any of them may have acted since the snapshot."""
    loop = asyncio.get_running_loop()
    tasks = [task for task in asyncio.all_tasks(loop) if not (internals.is_kernel_task(task) or task.cancelling())]
    callbacks = [timer._callback for timer in loop._scheduled if not timer.cancelled()]
    work = [task.get_coro() for task in tasks if task is not asyncio.current_task(loop)]
    work += [callback for callback in callbacks if getattr(callback, "__module__", None) == "__main__"]
    if names := sorted({f"{getattr(each, '__qualname__', type(each).__name__)}()" for each in work}):
        context.notes.append(
            f"asyncio's tasks and timers go on from the earlier point, and may repeat their work: {listed(names, 3)}."
        )


ASYNCIO = Fixup("asyncio", _name_tasks)
