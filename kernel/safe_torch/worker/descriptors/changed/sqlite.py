"""SQLite expects other writers, and notices their changes, as long as it has no transaction open."""

import contextlib
import os
import re
import sys
from collections import defaultdict
from typing import Any

from safe_torch.base.objects import instances_of
from safe_torch.worker.descriptors import locks
from safe_torch.worker.descriptors.changed.handle import Handle

_SIGNATURE = b"SQLite format 3\0"
_COMPANION = re.compile(r"-(wal|shm|journal)$")
_IN_USE_BYTE = 128  # of the -shm file; every connection locks it for as long as it is open


def databases(handles: list[Handle]) -> list[list[Handle]]:
    """Each with the files that it keeps beside itself, which stand or fall together."""
    families = defaultdict(list)
    for handle in handles:
        families[main_path(handle)].append(handle)
    return [family for family in families.values() if any(map(_is_database, family))]


def main_path(handle: Handle) -> str:
    return _COMPANION.sub("", handle.entry.path)


def _is_database(handle: Handle) -> bool:
    try:
        return handle.entry.reads and handle.read(0, len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def _role(handle: Handle) -> str:
    return match[1] if (match := _COMPANION.search(handle.entry.path)) else "main"


def check(family: list[Handle]) -> None:
    was_written = any(handle.was_written for handle in family if _role(handle) in ("main", "wal"))
    if was_written and _was_in_a_transaction(family):
        refuse(family, "changed while a transaction was open")
    elif any(handle.was_deleted for handle in family):
        refuse(family, "was closed or deleted after the snapshot")


def refuse(family: list[Handle], why: str) -> None:
    main = next(filter(_is_database, family))
    main.entry.owners += _connections_to(main.entry.path)
    for handle in family:
        # If it could read its journal, a rollback would delete it, and the next reader needs it to repair the database.
        handle.refuse(why, os.O_PATH if _role(handle) == "journal" else os.O_RDONLY)
        handle.entry.is_dispensable = handle is not main
    _close(main.entry.owners)


def _was_in_a_transaction(family: list[Handle]) -> bool:
    has_wal = any(_role(handle) == "shm" for handle in family)
    for handle in family:
        for lock in locks.held_by(handle.entry):
            is_routine = lock.start == _IN_USE_BYTE if _role(handle) == "shm" else has_wal
            if lock.is_exclusive or not is_routine:
                return True
    return False


def _connections_to(path: str) -> list[Any]:
    found = []
    for connection in instances_of(sys.modules["sqlite3"].Connection) if "sqlite3" in sys.modules else ():
        with contextlib.suppress(sys.modules["sqlite3"].Error):  # closed, or another thread's
            if path in [os.path.realpath(row[2]) for row in connection.execute("PRAGMA database_list") if row[2]]:
                found.append(connection)
    return found


def _close(connections: list[Any]) -> None:
    """Connections within one process share their view of a file's locks, so a new one needs the old ones gone."""
    cursors = instances_of(sys.modules["sqlite3"].Cursor) if connections else []
    for item in [cursor for cursor in cursors if cursor.connection in connections] + connections:
        with contextlib.suppress(sys.modules["sqlite3"].Error):
            item.close()
