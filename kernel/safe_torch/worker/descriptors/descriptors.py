"""Notes the user's open descriptors. This runs in the live worker after every cell: it is quick and changes nothing."""

import contextlib
import ctypes
import enum
import fcntl
import os
import select
import stat
import sys
import termios
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from safe_torch.base import procfs
from safe_torch.base.procfs import Inode, inode_of
from safe_torch.worker.descriptors import calls
from safe_torch.worker.descriptors.sockets import Socket

_STATELESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "anon_inode:")
_MOST_UNREAD_BYTES = 1 << 20
_SPLICE_WITHOUT_WAITING = 2
_REOPEN_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | getattr(os, "O_DIRECT", 0)
SAMPLE_BYTES = 1024


class Kind(enum.Enum):
    FILE = "file"
    PIPE = "pipe"
    SOCKET = "socket"
    TERMINAL = "terminal"
    DEVICE = "device"
    # These have the name that /proc gives them.
    EPOLL = "anon_inode:[eventpoll]"
    EVENT = "anon_inode:[eventfd]"
    TIMER = "anon_inode:[timerfd]"
    SIGNALS = "anon_inode:[signalfd]"
    WATCHES = "anon_inode:inotify"


_NAMELESS = {kind.value: kind for kind in Kind if kind.value.startswith("anon_inode:")}


@dataclass(eq=False)
class Descriptor:
    number: int
    kind: Kind
    path: str
    status: os.stat_result
    inheritable: bool
    flags: int
    time: float  # when it was noted, by time.monotonic
    details: str = ""  # its fdinfo
    unread: bytes | None = b""  # in a pipe or socket; None if they could not be copied
    has_ended: bool = False  # a pipe that has no writer left
    # Noted in the snapshot:
    socket: Socket | None = None
    original: "Descriptor | None" = None  # an earlier one of which this is a copy, as dup makes them
    sample: bytes = b""  # the end of a file that is being written, which later shows whether it has only grown
    # Found after a rollback:
    is_dead: bool = False  # it could not come back, and any use of it fails
    is_dispensable: bool = False  # lost, but not worth a word: its owner makes a new one unasked
    stand_in: Inode | None = None  # what has a dead one's number, until its owner closes it
    refusal: str = ""  # why a file may no longer be written
    lost_lock: bool = False
    owners: list[object] = field(default_factory=list)  # objects that are known to depend on it

    @property
    def inode(self) -> Inode:
        return self.status.st_dev, self.status.st_ino

    @property
    def is_still_open(self) -> bool:
        return procfs.inode_of(self.number) == self.inode

    @property
    def is_still_dead(self) -> bool:
        """Once its owner or a fixup has closed it, its number may belong to something new."""
        return self.is_dead and procfs.inode_of(self.number) == self.stand_in

    @property
    def short_path(self) -> str:
        return short(self.path)

    @property
    def size(self) -> int:
        return self.status.st_size

    @property
    def offset(self) -> int:
        return int(self.details.split(None, 2)[1])

    @property
    def is_file(self) -> bool:
        return self.kind is Kind.FILE

    @property
    def reads(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_WRONLY

    @property
    def writes(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def locked(self) -> bool:
        return "\nlock:" in self.details

    @property
    def lock_follows_forks(self) -> bool:
        """flock's kind belongs to the open file, not to the process."""
        return " FLOCK " in self.details or " OFDLCK " in self.details

    @property
    def is_noticeable(self) -> bool:
        """Whether the live worker could tell that a snapshot holds it for a moment."""
        if self.is_file:
            return self.writes or self.locked
        return self.kind not in (Kind.EPOLL, Kind.SIGNALS, Kind.WATCHES)

    def become(self, other: int) -> None:
        """Its number now stands for what `other` does."""
        os.dup2(other, self.number, self.inheritable)

    def replace_with(self, replacement: int) -> None:
        """Takes a new descriptor over, with the old one's blocking mode."""
        try:
            os.set_blocking(replacement, not self.flags & os.O_NONBLOCK)
            self.become(replacement)
        finally:
            os.close(replacement)

    def reopen_as(self, file: int, read_only: bool = False) -> None:
        """Opens that descriptor's file afresh under its own number, with the flags and offset that it had."""
        self.replace_with(os.open(calls.path_of(file), os.O_RDONLY if read_only else self.flags & _REOPEN_FLAGS))
        os.lseek(self.number, self.offset, os.SEEK_SET)


def short(path: str) -> str:
    return path.removesuffix(" (deleted)").removeprefix(procfs.working_folder(os.getpid()) + "/")


class StandardStreams:
    """User code may copy these descriptors, or put others in their place, so they are known by inode, not number."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.originals = {number: os.dup(number) for number in numbers if inode_of(number)}
        self.inodes = {inode_of(number) for number in self.originals}

    def restore(self, entries: list[Descriptor]) -> bool:
        """Those that led to a pipe or socket of the user's that is dead now. Says whether there were any."""
        redirected = [entry for entry in entries if entry.number in self.originals and entry.is_dead]
        for entry in redirected:
            entry.become(self.originals[entry.number])
            entries.remove(entry)
        return bool(redirected)


def survey(numbers: set[int], kept: set[int], standard: StandardStreams, worker: int | None = None) -> list[Descriptor]:
    """A snapshot passes the worker's id, because a fork does not inherit POSIX locks."""
    found, now = [], time.monotonic()
    for number in sorted(numbers - (kept - standard.originals.keys())):
        with contextlib.suppress(OSError):  # another thread closed it
            status = os.fstat(number)
            if (status.st_dev, status.st_ino) in standard.inodes:
                continue
            path = os.readlink(calls.path_of(number))
            if kind := _kind_of(path, status.st_mode):
                flags = fcntl.fcntl(number, fcntl.F_GETFL)
                entry = Descriptor(number, kind, path, status, os.get_inheritable(number), flags, now)
                _note_state(entry)
                if worker and entry.is_file:
                    lines = procfs.read(f"/proc/{worker}/fdinfo/{number}").splitlines(keepends=True)
                    entry.details += "".join(line for line in lines if " POSIX " in line)
                found.append(entry)
    return found


def _kind_of(path: str, mode: int) -> Kind | None:
    """None for what a snapshot simply keeps."""
    if path.startswith(_STATELESS):
        return _NAMELESS.get(path)
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        return Kind.FILE
    if stat.S_ISFIFO(mode):
        return Kind.PIPE
    if stat.S_ISSOCK(mode):
        return Kind.SOCKET
    return Kind.TERMINAL if path.startswith(("/dev/pt", "/dev/tty")) else Kind.DEVICE


def _note_state(entry: Descriptor) -> None:
    if entry.is_file or entry.path in _NAMELESS:
        if not (details := procfs.read(f"/proc/self/fdinfo/{entry.number}")):
            raise OSError("it has been closed")
        entry.details = details
    elif entry.kind is Kind.SOCKET:
        entry.unread = _unread_bytes(entry)
    elif entry.kind is Kind.PIPE and entry.reads:
        poller = select.poll()
        poller.register(entry.number, select.POLLHUP)
        entry.has_ended = bool(poller.poll(0))
        entry.unread = _unread_bytes(entry)


def _unread_bytes(entry: Descriptor) -> bytes | None:
    """Without taking them."""
    try:
        size = int.from_bytes(fcntl.ioctl(entry.number, termios.FIONREAD, bytes(4)), sys.byteorder)
        if not size:
            return b""
        if size > _MOST_UNREAD_BYTES:
            return None
        data = (_peek_pipe if entry.kind is Kind.PIPE else calls.peek_socket)(entry.number, size)
    except OSError:
        return None
    return data if len(data) == size else None


def _peek_pipe(number: int, size: int) -> bytes:
    reader, writer = os.pipe()
    try:
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, fcntl.fcntl(number, fcntl.F_GETPIPE_SZ))
        count = calls.call("tee", number, writer, ctypes.c_size_t(size), _SPLICE_WITHOUT_WAITING)
        return os.read(reader, count)
    finally:
        os.close(reader)
        os.close(writer)
