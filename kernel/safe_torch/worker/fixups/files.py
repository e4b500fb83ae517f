"""Libraries that hold files: filelock, logging's rotating handlers and DuckDB."""

import contextlib
import gc
import logging
import os
import sys
from typing import Any

from safe_torch.base.objects import instances_of, is_a
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

# Newer versions of filelock disown their locks when the process id changes. These are ours again.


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


# A handler whose log the failed cell rotated would write to the old file, and rotate again over what was just kept.


def _catch_up(module: Any, _: None, context: RestoreContext) -> None:
    for reference in logging._handlerList:  # type: ignore[attr-defined]
        handler = reference()
        if isinstance(handler, module.BaseRotatingHandler) and os.path.exists(handler.baseFilename):
            now = os.stat(handler.baseFilename)
            if isinstance(handler, module.TimedRotatingFileHandler) and handler.rolloverAt <= now.st_mtime:
                handler.rolloverAt = handler.computeRollover(int(now.st_mtime))
            _leave_old_file(handler, now, context)


def _leave_old_file(handler: Any, now: os.stat_result, context: RestoreContext) -> None:
    path = os.path.realpath(handler.baseFilename)
    old = [entry for entry in context.descriptors if entry.path == path and not os.path.samestat(entry.status, now)]
    if not (old and handler.stream and handler.lock.acquire(blocking=False)):  # a thread may be in mid-record
        return
    stream, handler.stream, handler.mode = handler.stream, None, "a"  # the next record opens the file
    handler.lock.release()
    with contextlib.suppress(OSError):
        stream.close()
    for entry in old:
        entry.is_dispensable |= stream in entry.owners


ROTATED_LOGS = Fixup("logging.handlers", _catch_up, before_a_move=True)


# DuckDB opens its journal by name, so refusing writes to the database's own descriptor does not stop a commit.

_MAGIC, _MAGIC_AT = b"DUCK", 8


def _detach_stale_files(duckdb: Any, _: None, context: RestoreContext) -> None:
    refused = (entry for entry in context.descriptors if entry.refusal and entry.reads)
    stale = {entry.path for entry in refused if os.pread(entry.number, len(_MAGIC), _MAGIC_AT) == _MAGIC}
    if stale:
        # The collector does not track connections, but it does whatever holds them.
        held = gc.get_referents(*gc.get_objects())
        connections = {id(each): each for each in held if type(each) is duckdb.DuckDBPyConnection}
        context.afterwards.append(lambda: _detach(duckdb, [*connections.values(), duckdb], stale))


def _detach(duckdb: Any, connections: list[Any], stale: set[str]) -> None:
    """A connection whose main database it is gets closed. All are asked first, since that also ends its cursors."""
    for connection, name in [(each, name) for each in connections for name in _attached(duckdb, each, stale)]:
        try:
            connection.execute("pragma disable_checkpoint_on_shutdown")  # it would write stale tables
            connection.execute('detach database if exists "{}"'.format(name.replace('"', '""')))
        except duckdb.Error:
            connection.close()


def _attached(duckdb: Any, connection: Any, paths: set[str]) -> list[str]:
    try:
        rows = connection.cursor().execute("pragma database_list").fetchall()
    except duckdb.Error:  # it is closed already
        return []
    return [name for _, name, path in rows if path and os.path.realpath(path) in paths]


DUCKDB = Fixup("duckdb", _detach_stale_files)
