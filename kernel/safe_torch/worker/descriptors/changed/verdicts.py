"""Decides, for each file that is open for writing, whether its handle may go on."""

import contextlib
import mmap
import os
import time

from safe_torch.base.errors import logged
from safe_torch.base.linux import FILE_CLOCK_LAG, map_over
from safe_torch.base.procfs import Mapping, Maps
from safe_torch.worker.descriptors.changed import hdf5, layers, logs, sqlite, unfinished
from safe_torch.worker.descriptors.changed.handle import CHANGED, Handle, Restoration
from safe_torch.worker.descriptors.descriptors import Descriptor

_JOURNALS = (".wal", "-wal", ".journal", "-journal")
_GDBM_MARKS = (b"\x9a\x57\x13", b"\x13\x57\x9a")  # in its first four bytes, in either byte order


def handles_of(entries: list[Descriptor], restoration: Restoration) -> list[Handle]:
    copies: dict[Descriptor, list[Descriptor]] = {}
    for entry in entries:
        if entry.is_file and entry.writes and not entry.is_dead:
            copies.setdefault(entry.original or entry, []).append(entry)
    index = layers.Layers()
    return [Handle(group, restoration, index) for group in copies.values()]


def check_files(handles: list[Handle]) -> None:
    open_paths = {handle.entry.path for handle in handles}
    journals = {handle: journal for handle in handles if (journal := _new_journal_of(handle, open_paths))}
    if not (journals or any(handle.has_changed for handle in handles)):
        return
    databases = sqlite.databases(handles)
    for family in databases:
        sqlite.check(family)
    others = [handle for handle in handles if not any(handle in family for family in databases)]
    changed = [handle for handle in others if handle.has_changed]
    maps = Maps.of(os.getpid()).mappings if changed else []
    for handle in changed:
        is_empty = handle.now.st_size == handle.entry.size == 0 and not handle.was_set_aside
        if is_empty and (handle.entry.locked or not handle.was_deleted):
            continue  # a lock file, as a rule
        goes_on = False
        # A file that we cannot read, copy or make sense of is not known to be safe.
        with logged("checking a file that changed"), contextlib.suppress(OSError):
            goes_on = _stays_mapped(handle, maps) or _let_go_on(handle)
        if not (goes_on or handle.entry.refusal):
            is_gone = handle.was_deleted or handle.was_set_aside
            handle.refuse("was deleted or replaced after the snapshot" if is_gone else CHANGED)
    for handle in others:
        if handle in journals and not handle.entry.refusal:
            handle.refuse(f"depends on {journals[handle]}, which {CHANGED}")
    _refuse_companions(others)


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


def _stays_mapped(handle: Handle, maps: list[Mapping]) -> bool:
    """Where memory is the file, nothing stale is remembered. But gdbm caches tables too, so it is cut off."""
    paths = (handle.entry.path, handle.path_now)
    mapped = [mapping for mapping in maps if mapping.permissions[1::2] == "ws" and mapping.path in paths]
    if not mapped or not any(mark in handle.read(0, 4) for mark in _GDBM_MARKS):
        return bool(mapped)
    for start, end, _, offset, _ in mapped:
        map_over(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, handle.number, offset)
    return False


def _let_go_on(handle: Handle) -> bool:
    may_repair = handle.restoration.occasion != "move"
    if unfinished.has_such_a_format(handle):
        if may_repair:
            return unfinished.go_on(handle)
        return not (handle.was_deleted or handle.layer("gzip", "GzipFile")) and logs.was_only_flushed(handle)
    if handle.was_deleted or handle.was_set_aside:
        return False
    if (flushed := hdf5.flushed_length(handle)) is not None:
        if may_repair and not handle.was_touched_since and hdf5.cache_is_newer(handle, flushed):
            return True
        if may_repair and hdf5.open_afresh(handle):
            how = ", for reading only" if handle.restoration.occasion == "undo" else ""
            note = f"{handle.entry.short_path} {CHANGED}, and was opened again as it was last flushed{how}."
            handle.restoration.notes.append(note)
            return True
        hdf5.close_netcdf(handle)
        return False
    if logs.is_log(handle):
        logs.go_on(handle)
        return True
    return logs.was_only_flushed(handle)


def flush(handles: list[Handle]) -> None:
    """For a process that will be killed, where an ordinary exit would have done this."""
    for handle in handles:
        if not handle.entry.refusal:
            with logged("flushing a file"), contextlib.suppress(OSError):
                layers.flush(handle.layers, handle.numbers)
