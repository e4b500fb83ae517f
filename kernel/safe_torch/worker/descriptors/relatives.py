"""The kernel's other processes, which may hold what the snapshot had: forked children, or the present worker."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.worker.descriptors import calls
from safe_torch.worker.descriptors.descriptors import Descriptor

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # the same on every architecture


def process_descriptor(pid: int) -> int:
    return calls.call("syscall", *map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))


class Relatives:
    def __init__(self, present_worker: int = 0) -> None:
        self.present_worker = present_worker  # in a rescue or an undo, it lives until this process is ready

    @functools.cached_property
    def processes(self) -> set[int]:
        """The supervisor adopts orphans, so they are all its descendants."""
        return set(procfs.descendants(os.getppid())) - {os.getpid()}

    @functools.cached_property
    def _held(self) -> set[str]:
        return {target for pid in self.processes for target in procfs.open_files(pid)}

    def hold(self, entry: Descriptor) -> bool:
        return entry.path in self._held

    def present_worker_has_locked(self, entry: Descriptor) -> bool:
        worker = self.present_worker
        is_same = bool(worker) and procfs.descriptor_target(worker, entry.number) == entry.path
        return is_same and "\nlock:" in procfs.read(f"/proc/{worker}/fdinfo/{entry.number}")

    def take_back(self, entry: Descriptor, is_the_one: Callable[[int], bool]) -> bool:
        """A port or lock that one of them keeps can be shared. It has it under the number that it inherited."""
        for pid in self.processes:
            if not _is_alike(procfs.descriptor_target(pid, entry.number), entry):
                continue
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, process := process_descriptor(pid))
                copy = calls.call("syscall", *map(ctypes.c_long, (_PIDFD_GETFD, process, entry.number, 0)))
                stack.callback(os.close, copy)
                if is_the_one(copy):
                    entry.become(copy)
                    return True
        return False


def _is_alike(target: str, entry: Descriptor) -> bool:
    return target == entry.path or (entry.socket is not None and target.startswith("socket:"))
