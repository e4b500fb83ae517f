"""Gives a snapshot's copy its descriptors back, before any of its threads runs."""

import gc

from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.worker.descriptors import channels, dead_ends, events, files, locks
from safe_torch.worker.descriptors.changed import verdicts
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind
from safe_torch.worker.descriptors.relatives import Relatives


def for_a_worker(entries: list[Descriptor], files_at_exit: OpenFilesAtExit) -> list[str]:
    """Returns sentences for the report. What is lost is marked in the entries."""
    relatives = Relatives()
    gc.unfreeze()  # owners are found through the collector, which does not see frozen objects
    files.reopen(entries)
    handles = verdicts.handles_of(entries, files_at_exit)
    notes = verdicts.settle(handles, may_repair=True)
    locks.take_again(entries, relatives)
    verdicts.refuse_unlocked(handles)
    channels.rebuild(entries, relatives)
    events.rebuild(entries)
    _install_dead_ends(entries)
    events.fill_epoll_sets(entries)
    return notes


def for_a_sender(entries: list[Descriptor], files_at_exit: OpenFilesAtExit | None) -> list[str]:
    """It only reads, and takes no port or lock. `remains` means that the worker is dead, so we flush its buffers."""
    files.reopen(entries, read_only=files_at_exit is None)
    for entry in entries:
        if entry.kind is not Kind.FILE:
            entry.is_dead = True
    _install_dead_ends(entries)
    if files_at_exit is None:
        return []
    handles = verdicts.handles_of(entries, files_at_exit)
    notes = verdicts.settle(handles, may_repair=False)
    verdicts.flush(handles)
    return notes


def flush_files(entries: list[Descriptor]) -> None:
    """In the live worker, before its variables are moved."""
    verdicts.flush(verdicts.handles_of(entries, OpenFilesAtExit()))


def _install_dead_ends(entries: list[Descriptor]) -> None:
    for entry in entries:
        if entry.is_dead:
            dead_ends.install(entry)
