"""Gives a snapshot's copy its descriptors back, before any of its threads runs."""

import gc
import os

from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.worker.descriptors import channels, events, locks
from safe_torch.worker.descriptors.changed import verdicts
from safe_torch.worker.descriptors.changed.handle import Handle, Restoration
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind
from safe_torch.worker.descriptors.relatives import Relatives


def for_a_worker(entries: list[Descriptor], restoration: Restoration) -> None:
    """What is lost is marked in the entries."""
    relatives = restoration.relatives
    gc.unfreeze()  # owners are found through the collector, which does not see frozen objects
    _reopen_files(entries)
    handles = verdicts.handles_of(entries, restoration)
    verdicts.check_files(handles)
    if waiting := locks.take_again(entries, relatives):
        restoration.once_alone.append(lambda: _take_over_locks(waiting, handles))
    verdicts.refuse_unlocked(handles)
    channels.rebuild(entries, relatives)
    events.rebuild(entries)
    channels.install_dead_ends(entries)
    events.fill_epoll_sets(entries)


def for_a_sender(entries: list[Descriptor], files_at_exit: OpenFilesAtExit | None) -> list[str]:
    """It only reads, and takes no port or lock. `files_at_exit` means that the worker is dead, so we flush for it.

    Returns sentences for the report.
    """
    _reopen_files(entries, read_only=files_at_exit is None)
    for entry in entries:
        if entry.kind is not Kind.FILE:
            entry.is_dead = True
    channels.install_dead_ends(entries)
    if files_at_exit is None:
        return []
    restoration = Restoration("move", files_at_exit)
    handles = verdicts.handles_of(entries, restoration)
    verdicts.check_files(handles)
    verdicts.flush(handles)
    return restoration.notes


def flush_files(entries: list[Descriptor]) -> None:
    """In the live worker, before its variables are moved."""
    verdicts.flush(verdicts.handles_of(entries, Restoration("move", OpenFilesAtExit())))


def _reopen_files(entries: list[Descriptor], read_only: bool = False) -> None:
    """Marks as dead those that cannot be opened."""
    for entry in entries:
        if not entry.is_file or entry.is_dead or entry.flags & os.O_PATH:
            continue
        try:
            if entry.original:
                entry.become(entry.original.number)
                entry.is_dead = entry.original.is_dead
            else:
                entry.reopen_as(entry.number, read_only)
        except OSError:
            entry.is_dead = True


def _take_over_locks(entries: list[Descriptor], handles: list[Handle]) -> None:
    locks.take_again(entries, Relatives())
    verdicts.refuse_unlocked(handles)
