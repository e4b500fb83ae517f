"""Keeps the host copies of GPU tensors ready for each snapshot, and goes on with them while the kernel is idle."""

import asyncio
import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safe_torch.base import procfs
from safe_torch.examine import describe
from safe_torch.protocol import messages
from safe_torch.protocol.gpu import FetchFromGpu, GpuCopies, GpuFetch
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.origins import is_the_kernels
from safe_torch.variables.reasons import CannotMove, error_in_words

_SLICE_SECONDS = 0.2  # the longest that a new cell waits for us
_LONGER_IN_A_CELL = 10  # a checkpoint has no idle time to finish in, and its cost spaces out the next ones
_PAUSE_SECONDS, _PAUSE_WHILE_BUSY_SECONDS = 0.01, 0.25
_SHARE_TO_STAY_BELOW = 0.8  # of a memory limit, whose guard warns a little above


class GpuKeeper:
    def __init__(self, shell: Any, loop: asyncio.AbstractEventLoop, settings: messages.WorkerSettings) -> None:
        self.copies = HostCopies(settings.gpu_copy_limit, settings.gpu_copy_seconds)
        self.on_finished: Callable[[], None] = lambda: None
        self._shell, self._loop, self._settings = shell, loop, settings
        self._timer: asyncio.TimerHandle | None = None
        self._finished_when_idle = False
        shell.events.register("pre_execute", self._give_way)

    @property
    def device_prefixes(self) -> tuple[str, ...]:
        return self.copies.devices.files

    def is_in_use(self, open_files: list[str]) -> bool:
        """By torch, or by any library that has started a driver."""
        return self.copies.is_in_use or any(path.startswith(self.device_prefixes) for path in open_files)

    def before_snapshot(self, between_cells: bool) -> GpuCopies | None:
        resume, self._finished_when_idle = self._finished_when_idle, False
        if not self.copies.is_in_use:
            return None
        self._give_way()
        seconds = self._settings.gpu_copy_seconds
        self._refresh(seconds if between_cells else _LONGER_IN_A_CELL * seconds, resume, between_cells)
        copies = self.copies
        if between_cells and not copies.is_finished:
            self._timer = self._loop.call_later(_PAUSE_SECONDS, self._go_on)
        return GpuCopies(
            copies.summary(),
            list(copies.left_out),
            copies.is_finished,
            copies.failure,
            can_be_fetched=bool(copies.without_a_copy()),
            device_files=self._device_files(),
        )

    def fetch(self, question: FetchFromGpu, file: int) -> GpuFetch:
        """On the agent's thread, while the cell's thread waits or is parked."""
        from safe_torch.variables.gpu import fetching

        variables, found = {key: self._shell.user_ns.get(key) for key in describe.keys_of(self._shell)}, []
        try:
            if question.is_for_its_copy:
                room = min(question.room, self._settings.gpu_copy_limit)
                fetching.fetch_at_failure(self.copies, variables | _locals(), file, room, question.seconds)
            elif question.is_healthy:
                found = fetching.fetch_everything(self.copies, variables, file, question.room, question.seconds)
            else:
                found = fetching.fetch_unchanged(self.copies, file, question.room, question.seconds)
        except CannotMove as obstacle:
            return GpuFetch([], str(obstacle))
        except RuntimeError as error:  # the device is dead
            return GpuFetch([], f"the GPU could not be read ({error_in_words(error)})")
        finally:
            os.close(file)
        return GpuFetch([(each.key, each.offset, each.size, each.checksums) for each in found])

    def _give_way(self) -> None:
        self._finished_when_idle = False
        if self._timer:
            self._timer.cancel()

    def _go_on(self) -> None:
        if not self.copies.can_reach_the_device:
            return
        is_busy = False
        with contextlib.suppress(RuntimeError), self.copies.devices.unobserved():  # The refresh finds out why.
            is_busy = self.copies.devices.is_recording() or not self.copies.devices.is_idle()
        if not is_busy:
            self._refresh(_SLICE_SECONDS, resume=True)
        if self.copies.is_finished:
            self._finished_when_idle = True
            self.on_finished()
        else:
            self._timer = self._loop.call_later(_PAUSE_WHILE_BUSY_SECONDS if is_busy else _PAUSE_SECONDS, self._go_on)

    def _refresh(self, seconds: float, resume: bool, between_cells: bool = True) -> None:
        shell = self._shell
        cell = shell.execution_count - 1 if between_cells else None
        self.copies.refresh(shell.user_ns, describe.keys_of(shell), cell, self._free_bytes(), seconds, resume)

    def _free_bytes(self) -> float:
        from safe_torch.evidence import memory, memory_limits

        groups = memory.cgroups(Path(self._settings.proc_self))
        limits = memory_limits.find_limits(self._settings.memory_limit, groups, _this_process_and_its_children)
        return min((_SHARE_TO_STAY_BELOW * limit.size - limit.used() for limit in limits), default=float("inf"))

    def _device_files(self) -> list[str]:
        return sorted(path for path in procfs.open_files(os.getpid()) if path.startswith(self.device_prefixes))


def _locals() -> dict[Any, Any]:
    """Of every function that is running, outside the kernel itself."""
    found: dict[Any, Any] = {}
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            module = str(frame.f_globals.get("__name__"))
            if frame.f_code.co_flags & inspect.CO_NEWLOCALS and (module == "__main__" or not is_the_kernels(module)):
                found |= {(id(frame), name): value for name, value in frame.f_locals.items()}
    return found


def _this_process_and_its_children() -> list[int]:
    return [os.getpid(), *procfs.descendants(os.getpid())]
