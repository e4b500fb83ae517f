"""dbm databases and shelves, which keep tables in memory and would write them over what was synced since."""

import ast
import contextlib
import ctypes
import os
import sys
from typing import Any, NamedTuple

from safe_torch.base.objects import instances_of, is_a
from safe_torch.worker.descriptors.descriptors import short
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

_CLASSES = (("dbm.dumb", "_Database"), ("shelve", "Shelf"))


class _Seen(NamedTuple):
    owner: Any
    files: dict[str, tuple[int, ...] | None]  # each one's identity, size and times


def _remember(_: Any) -> list[_Seen]:
    """Neither kind has a descriptor that would show a change, so their files are looked at by name."""
    classes = [getattr(sys.modules[module], name) for module, name in _CLASSES if module in sys.modules]
    owners = instances_of(*classes) if classes else []
    return [_Seen(owner, {path: _stamp(path) for path in _files_of(owner)}) for owner in owners]


def _files_of(owner: Any) -> list[str]:
    if is_a(owner, "shelve", "Shelf"):
        return _files_of(owner.dict) if vars(owner).get("cache") else []
    if is_a(owner, "dbm.dumb", "_Database") and vars(owner).get("_index") is not None:
        return [os.fsdecode(path) for path in (owner._datfile, owner._dirfile, owner._bakfile)]
    if is_a(owner, "dbm.sqlite3", "_Database") and vars(owner).get("_cx"):
        with contextlib.suppress(sys.modules["sqlite3"].Error):  # it is another thread's
            return [path := owner._cx.execute("PRAGMA database_list").fetchone()[2], path + "-wal"]
    return []


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _catch_up(_: Any, seen: list[_Seen], context: RestoreContext) -> None:
    for owner, files in seen:
        if not (changed := {path for path, stamp in files.items() if _stamp(path) != stamp}):
            continue
        name = short(next(iter(files))).removesuffix(".dat")
        if is_a(owner, "shelve", "Shelf"):
            owner.old_cache, owner.cache = owner.cache, {}
            context.notes.append(
                f"The shelf {name} changed after the snapshot, so the entries in its writeback cache may be out of "
                "date. They will not be written, and are in its attribute old_cache."
            )
        elif _read_index_again(owner, files, changed):
            context.notes.append(f"The database {name} changed after the snapshot, and its handle shows the changes.")
        else:
            owner._index = None  # closed, with nothing written
            context.objects_broken[id(owner)] = f"database {{}} ({name} can no longer be read)"


def _read_index_again(database: Any, files: dict[str, Any], changed: set[str]) -> bool:
    """A new key is appended to the index file at once. All else reaches it when it is written anew, with a backup."""
    _, index_file, backup = files
    try:
        with open(index_file, encoding="latin-1") as lines:
            on_disk = {key.encode("latin-1"): place for key, place in map(ast.literal_eval, lines)}
    except (OSError, ValueError, SyntaxError):
        return index_file not in changed
    before, now = files[index_file], _stamp(index_file)
    was_written_anew = backup in changed or (before and now and (before[0] != now[0] or before[1] > now[1]))
    database._index = on_disk if was_written_anew else on_disk | database._index
    return True


def _close_gdbm(module: Any, _: None, context: RestoreContext) -> None:
    """One whose file may no longer be written would go on in memory, as if it could."""
    refused = {entry.number: entry for entry in context.descriptors if entry.refusal}
    kinds = [kind for kind in object.__subclasses__() if (kind.__module__, kind.__name__) == ("_gdbm", "gdbm")]
    for database in instances_of(*kinds) if refused and kinds else ():
        # Its last field is the library's own handle.
        last_field = id(database) + type(database).__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
        handle = ctypes.c_void_p.from_address(last_field)
        if handle and (entry := refused.get(ctypes.CDLL(vars(module).get("__file__")).gdbm_fdesc(handle))):
            entry.owners.append(database)
            database.close()


SHELVES = Fixup("dbm", _catch_up, remember=_remember, before_a_move=True)
GDBM = Fixup("_gdbm", _close_gdbm)
