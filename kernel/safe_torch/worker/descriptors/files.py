"""Opens the user's files again."""

import os

from safe_torch.worker.descriptors import calls
from safe_torch.worker.descriptors.descriptors import Descriptor

_REOPEN_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | getattr(os, "O_DIRECT", 0)


def reopen(entries: list[Descriptor], read_only: bool = False) -> None:
    """Each at the offset that it had. Marks as dead those that cannot be opened."""
    for entry in entries:
        if not entry.is_file or entry.is_dead or entry.flags & os.O_PATH:
            continue
        try:
            if entry.original:
                entry.become(entry.original.number)
                entry.is_dead = entry.original.is_dead
            else:
                flags = os.O_RDONLY if read_only else entry.flags & _REOPEN_FLAGS
                entry.replace_with(os.open(calls.path_of(entry.number), flags))
                os.lseek(entry.number, entry.offset, os.SEEK_SET)
        except OSError:
            entry.is_dead = True
