"""Makes eventfds, timerfds, signalfds and epoll sets again, from what /proc said of them.

The old ones would not do: they hold what the failed cell made of them, and the snapshot may be promoted again.
"""

import contextlib
import ctypes
import os
import re
import struct
import time

from safe_torch.base import procfs
from safe_torch.worker.descriptors.calls import call
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind

_SEMAPHORE, _ADD = 1, 1
_EXCLUSIVE, _ONE_SHOT = 1 << 28, 1 << 30
_NANOSECONDS = 10**9
_EPOLL_EVENT = struct.Struct("=IQ" if os.uname().machine == "x86_64" else "IQ")
_MEMBER = re.compile(r"^tfd: +(\d+) events: +(\w+) data: +(\w+)(?: +pos:\S+ ino:(\w+))?", re.MULTILINE)
_WATCH = re.compile(r"^inotify wd:(\w+)", re.MULTILINE)


def rebuild(entries: list[Descriptor]) -> None:
    """Marks as dead what it cannot make. Epoll sets are left empty, for `fill_epoll_sets`."""
    makers = {Kind.EVENT: _eventfd, Kind.TIMER: _timerfd, Kind.SIGNALS: _signalfd, Kind.EPOLL: _epoll}
    for entry in entries:
        try:
            if entry.kind is Kind.WATCHES:
                _remove_later_watches(entry)
            elif entry.kind in makers and entry.original:
                entry.become(entry.original.number)
            elif entry.kind in makers:
                entry.replace_with(makers[entry.kind](entry))
        except OSError:
            entry.is_dead = True


def _field(entry: Descriptor, name: str) -> str:
    return entry.details.partition(f"\n{name}:")[2].partition("\n")[0].strip()


def _eventfd(entry: Descriptor) -> int:
    new = call("eventfd", 0, _SEMAPHORE if _field(entry, "eventfd-semaphore") == "1" else 0)
    os.write(new, struct.pack("Q", int(_field(entry, "eventfd-count"), 16)))
    return new


def _timerfd(entry: Descriptor) -> int:
    """It keeps its deadline, and fires at once if that has passed."""
    left, interval = (_nanoseconds(_field(entry, name)) for name in ("it_value", "it_interval"))
    if int(_field(entry, "ticks")):
        left = 1
    elif left:
        left = max(left - int((time.monotonic() - entry.time) * _NANOSECONDS), 1)
    new = call("timerfd_create", int(_field(entry, "clockid")), 0)
    setting = struct.pack("4l", *divmod(interval, _NANOSECONDS), *divmod(left, _NANOSECONDS))
    call("timerfd_settime", new, 0, setting, None)
    return new


def _nanoseconds(pair: str) -> int:
    seconds, rest = map(int, pair.strip("()").split(","))
    return seconds * _NANOSECONDS + rest


def _signalfd(entry: Descriptor) -> int:
    return call("signalfd", -1, (ctypes.c_uint64 * 16)(int(_field(entry, "sigmask"), 16)), 0)


def _epoll(_: Descriptor) -> int:
    return call("epoll_create1", 0)


def _remove_later_watches(entry: Descriptor) -> None:
    then, now = (
        set(_WATCH.findall(text)) for text in (entry.details, procfs.read(f"/proc/self/fdinfo/{entry.number}"))
    )
    for watch in now - then:
        call("inotify_rm_watch", entry.number, int(watch, 16))
    if then - now:
        raise OSError("a watch was removed, and its path is not known")


def fill_epoll_sets(entries: list[Descriptor]) -> None:
    """A dead member is always ready. It is reported once, so that its owner learns of it and no loop spins."""
    known = {entry.number: entry for entry in entries}
    for entry in entries:
        if entry.kind is not Kind.EPOLL or entry.is_dead:
            continue
        for text, mask, data, inode in _MEMBER.findall(entry.details):
            number, events = int(text), int(mask, 16)
            if member := known.get(number):
                if inode and int(inode, 16) != member.status.st_ino:  # it was closed, and its number used again
                    continue
                if member.is_dead:
                    events = events & ~_EXCLUSIVE | _ONE_SHOT
            with contextlib.suppress(OSError):
                call("epoll_ctl", entry.number, _ADD, number, _EPOLL_EVENT.pack(events, int(data, 16)))
