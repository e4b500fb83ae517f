"""Decides, for each file that is open for writing, whether its handle may go on."""

import contextlib
import os
import time

from safe_torch.base.linux import FILE_CLOCK_LAG
from safe_torch.base.procfs import Maps
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.worker.descriptors.changed import gzips, hdf5, layers, logs, sqlite, unfinished
from safe_torch.worker.descriptors.changed.handle import CHANGED, Handle
from safe_torch.worker.descriptors.descriptors import Descriptor

_JOURNALS = (".wal", "-wal", ".journal", "-journal")


def handles_of(entries: list[Descriptor], files_at_exit: OpenFilesAtExit) -> list[Handle]:
    copies: dict[Descriptor, list[Descriptor]] = {}
    for entry in entries:
        if entry.is_file and entry.writes and not entry.is_dead:
            copies.setdefault(entry.original or entry, []).append(entry)
    index = layers.Layers()
    return [Handle(group, files_at_exit, index) for group in copies.values()]


def settle(handles: list[Handle], may_repair: bool) -> list[str]:
    """Returns sentences for the report. A process that is about to end has no use for repairs."""
    open_paths = {handle.entry.path for handle in handles}
    journals = {handle: journal for handle in handles if (journal := _new_journal_of(handle, open_paths))}
    if not (journals or any(handle.was_written or handle.was_deleted for handle in handles)):
        return []
    notes: list[str] = []
    databases = sqlite.databases(handles)
    for family in databases:
        sqlite.settle(family)
    others = [handle for handle in handles if not any(handle in family for family in databases)]
    changed = [handle for handle in others if handle.was_written or handle.was_deleted]
    mapped = _mapped_for_writing() if changed else set()
    for handle in changed:
        if handle.entry.path in mapped:  # its memory is the file, so it remembers nothing stale
            continue
        if handle.now.st_size == handle.entry.size == 0 and (handle.entry.locked or not handle.was_deleted):
            continue  # a lock file, as a rule
        goes_on = False
        with contextlib.suppress(Exception):  # a file that we cannot make sense of is not known to be safe
            goes_on = not handle.was_deleted and _let_go_on(handle, may_repair, notes)
        if not (goes_on or handle.entry.refusal):
            handle.refuse("was deleted or replaced after the snapshot" if handle.was_deleted else CHANGED)
    for handle in others:
        if handle in journals and not handle.entry.refusal:
            handle.refuse(f"depends on {journals[handle]}, which {CHANGED}")
    _refuse_companions(others)
    return notes


def _new_journal_of(handle: Handle, open_paths: set[str]) -> str:
    """A native database may put its changes in a file beside itself, which it had not yet opened at the snapshot."""
    entry = handle.entry
    if not entry.reads:
        return ""
    noted = time.time() - (time.monotonic() - entry.time)
    for path in {entry.path + ending for ending in _JOURNALS} - open_paths:
        with contextlib.suppress(OSError):
            if (status := os.stat(path)).st_size and status.st_mtime > noted - FILE_CLOCK_LAG and not handle.layers:
                return os.path.basename(path)
    return ""


def _refuse_companions(handles: list[Handle]) -> None:
    """A native database and its journal, as "a.db" and "a.db.wal", stand or fall together."""
    refused = [handle.entry for handle in handles if handle.entry.refusal and not handle.entry.is_dispensable]
    for handle in handles:
        for entry in refused:
            shorter, longer = sorted((handle.entry.path, entry.path), key=len)
            if longer.startswith((shorter + ".", shorter + "-")) and not (handle.entry.refusal or handle.layers):
                handle.refuse(f"depends on {entry.short_path}, which {entry.refusal}")


def refuse_unlocked(handles: list[Handle]) -> None:
    """Those whose lock was not to be had. It reads no other file, since that would drop the lock on it."""
    why = "could not be locked again"
    unlocked = [handle for handle in handles if handle.entry.lost_lock and handle.now.st_size]
    paths = set(map(sqlite.main_path, unlocked))
    for family in sqlite.databases([handle for handle in handles if sqlite.main_path(handle) in paths]):
        sqlite.refuse(family, why)
    for handle in unlocked:
        if not handle.entry.refusal:
            handle.refuse(why)


def _mapped_for_writing() -> set[str]:
    paths = (mapping.path for mapping in Maps.of(os.getpid()).mappings if mapping.permissions[1::2] == "ws")
    return {each for path in paths for each in (path, path.removesuffix(" (deleted)"))}


def _let_go_on(handle: Handle, may_repair: bool, notes: list[str]) -> bool:
    name = handle.entry.short_path
    is_as_left = may_repair and not handle.was_touched_since  # otherwise even its first part may not be the handle's
    if (flushed := hdf5.flushed_length(handle)) is not None:
        if is_as_left and hdf5.cache_is_newer(handle, flushed):
            return True
        if may_repair and hdf5.open_afresh(handle):
            notes.append(f"{name} {CHANGED}, and was opened again as it was last flushed.")
            return True
        hdf5.close_netcdf(handle)
        return False
    if logs.is_log(handle):
        if not logs.go_on(handle):
            notes.append(f"What was buffered for {name} may be missing from it, or there twice.")
        return True
    if is_as_left and unfinished.is_unfinished(handle):
        unfinished.drop_tail(handle)
        return True
    if handle.layer("gzip", "GzipFile"):
        return is_as_left and gzips.catch_up(handle)
    return logs.was_only_flushed(handle)


def flush(handles: list[Handle]) -> None:
    """For a process that will be killed, where an ordinary exit would have done this."""
    for handle in handles:
        if not handle.entry.refusal:
            with contextlib.suppress(Exception):
                layers.flush(handle.layers, handle.numbers)
