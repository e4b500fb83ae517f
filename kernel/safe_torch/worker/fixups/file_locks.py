"""Newer versions of filelock disown their locks when the process id changes. These are ours again."""

import os
import sys
from typing import Any

from safe_torch.examine.describe import is_a
from safe_torch.worker.fixups.instances import instances_of
from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _adopt(module: Any, worker: int, context: RestoreContext) -> None:
    lost = {entry.number: entry for entry in context.descriptors if entry.lost_lock or entry.refusal}
    held = {lock: lock._context.lock_file_fd for lock in instances_of(module.BaseFileLock) if "_context" in vars(lock)}
    for name in ("filelock._core._fork", "filelock._api"):
        if hasattr(bookkeeping := sys.modules.get(name), "_FORK_STATE"):
            _renumber(bookkeeping, worker)
    for lock, number in held.items():
        if vars(lock).get("_creator_pid") == worker:
            lock._creator_pid = os.getpid()
        if number is None:
            continue
        if number in lost:
            lost[number].owners.append(lock)
            lock._context.lock_file_fd, lock._context.lock_counter = None, 0  # so that acquire() takes it afresh
        elif is_a(lock, "filelock", "SoftFileLock") or not lock.is_locked:  # a soft one's file names the dead worker
            context.objects_broken[id(lock)] = "file lock {} (release it and acquire it again)"


def _renumber(bookkeeping: Any, worker: int) -> None:
    state = vars(bookkeeping._FORK_STATE)
    if "process_identity" in state:
        state["process_identity"] = os.getpid(), *state["process_identity"][1:]
    elif "pid" in state:
        state["pid"] = os.getpid()
    for descriptor in getattr(bookkeeping, "_OWNED_DESCRIPTORS", {}).values():
        if descriptor.creator_pid == worker:
            object.__setattr__(descriptor, "creator_pid", os.getpid())


FILELOCK = Fixup("filelock", _adopt, remember=lambda _: os.getpid())
