"""Takes file locks again. Closing any descriptor of a file drops its POSIX locks, so this comes after all reading."""

import fcntl
import os
import re
import struct
from typing import NamedTuple

from safe_torch.base import procfs
from safe_torch.worker.descriptors.descriptors import Descriptor
from safe_torch.worker.descriptors.relatives import Relatives

_LINE = re.compile(r"^lock:\s+\d+: (\w+) +\w+ +(\w+) .* (\d+) (\d+|EOF)$", re.MULTILINE)
_COMMANDS = {"POSIX": fcntl.F_SETLK, "OFDLCK": 37}


class Lock(NamedTuple):
    kind: str
    is_exclusive: bool
    start: int
    length: int  # 0 means to the end, however far


def held_by(entry: Descriptor) -> list[Lock]:
    return [
        Lock(kind, mode == "WRITE", int(start), 0 if end == "EOF" else int(end) - int(start) + 1)
        for kind, mode, start, end in _LINE.findall(entry.details)
    ]


def take_again(entries: list[Descriptor], relatives: Relatives) -> list[Descriptor]:
    """Never waits. Marks those that another process has now, or whose file is no longer the one that others lock.

    Returns those that will be free once the present worker has ended.
    """
    waiting = []
    for entry in entries:
        if not entry.locked or entry.is_dead or entry.refusal:
            continue
        if entry.original:
            entry.become(entry.original.number)
            entry.lost_lock = entry.original.lost_lock
        elif entry.status.st_nlink and not os.fstat(entry.number).st_nlink:
            entry.lost_lock = True
        elif _take(entry) or (entry.lock_follows_forks and _take_from_a_relative(entry, relatives)):
            pass
        elif relatives.present_worker_has_locked(entry):
            waiting.append(entry)
        else:
            entry.lost_lock = True
    return waiting


def _take_from_a_relative(entry: Descriptor, relatives: Relatives) -> bool:
    offset, inode = os.lseek(entry.number, 0, os.SEEK_CUR), procfs.inode_of(entry.number)

    def is_the_one(copy: int) -> bool:
        return procfs.inode_of(copy) == inode and "\nlock:" in procfs.read(f"/proc/self/fdinfo/{copy}")

    if not relatives.take_back(entry, is_the_one):
        return False
    os.lseek(entry.number, offset, os.SEEK_SET)
    return _take(entry)


def _take(entry: Descriptor) -> bool:
    try:
        for lock in held_by(entry):
            if lock.kind == "FLOCK":
                fcntl.flock(entry.number, fcntl.LOCK_NB | (fcntl.LOCK_EX if lock.is_exclusive else fcntl.LOCK_SH))
            elif lock.kind in _COMMANDS:
                mode = fcntl.F_WRLCK if lock.is_exclusive else fcntl.F_RDLCK
                request = struct.pack("hhqqi4x", mode, os.SEEK_SET, lock.start, lock.length, 0)
                fcntl.fcntl(entry.number, _COMMANDS[lock.kind], request)
            else:
                return False
    except OSError:
        return False
    return True
