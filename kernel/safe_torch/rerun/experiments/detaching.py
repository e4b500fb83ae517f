"""Cuts a forked process off from what it shares with its parent: open files, pipes, sockets and mapped memory.

Invariant: afterwards nothing that the process reads or writes through them is seen by anyone else. Even a read
counts, since it moves the position of a file that the kernel has open, or takes bytes from its pipe.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import socket
import stat
from collections.abc import Set

from safe_torch.base import linux, procfs

_LARGEST_COPY = 64 << 20  # a larger file that is open for update can only be read
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def detach(once_writable: Set[int] = frozenset()) -> None:
    """For a process with one thread. Those descriptors can be written to again, if they have been made read-only."""
    for mapping in procfs.Maps.of(os.getpid()).mappings:
        if mapping.permissions[1::2] == "ws":
            _make_private(mapping)
    numbers = procfs.own_descriptors()
    inodes = {number: procfs.inode_of(number) for number in numbers}
    pipes = {number for number in numbers if stat.S_ISFIFO(os.fstat(number).st_mode)}
    for reader in [number for number in pipes if _access(number) == os.O_RDONLY]:
        # A library that wakes its own thread through a pipe needs both ends.
        if writers := [each for each in pipes if inodes[each] == inodes[reader] and _access(each) == os.O_WRONLY]:
            read_end, write_end = os.pipe()
            _put(read_end, reader)
            _put(write_end, *writers)
            numbers -= {reader, *writers}
    for number in numbers:
        _put(_stand_in(number, os.O_RDWR if number in once_writable else _access(number)), number)


def _access(number: int) -> int:
    return fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE


def _put(new: int, *numbers: int) -> None:
    for number in numbers:
        with contextlib.suppress(OSError):  # a mere path has no flags
            fcntl.fcntl(new, fcntl.F_SETFL, fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_NONBLOCK | os.O_APPEND))
        os.dup2(new, number, inheritable=os.get_inheritable(number))
    os.close(new)


def _stand_in(number: int, access: int) -> int:
    status, target = os.fstat(number), procfs.descriptor_target(os.getpid(), number)
    if stat.S_ISSOCK(status.st_mode):
        ours, peer = socket.socketpair()
        peer.close()
        return ours.detach()
    if target == "anon_inode:[eventfd]":
        return linux.libc.eventfd(0, 0)
    if target == "anon_inode:[eventpoll]":
        with select.epoll() as poller:
            return os.dup(poller.fileno())
    if stat.S_ISDIR(status.st_mode) or target in ("/dev/urandom", "/dev/random"):
        return os.dup(number)
    if stat.S_ISREG(status.st_mode) and target.startswith("/") and access != os.O_WRONLY:
        with contextlib.suppress(OSError):  # it can no longer be read, or has no position
            return _own_file(number, status.st_size, access)
    if stat.S_ISREG(status.st_mode) and target.startswith("/"):
        return linux.memory_file("discarded")
    return os.open(os.devnull, os.O_RDWR)


def _own_file(number: int, size: int, access: int) -> int:
    position = os.lseek(number, 0, os.SEEK_CUR)
    own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
    if access == os.O_RDWR and size <= _LARGEST_COPY:
        original, own = own, linux.memory_file("copy")
        os.sendfile(own, original, 0, size)
        os.close(original)
    os.lseek(own, position, os.SEEK_SET)
    return own


def _make_private(mapping: procfs.Mapping) -> None:
    """A file is mapped again, which costs nothing and keeps a truncated one truncated. Other memory is copied."""
    size, offset = mapping.end - mapping.start, mapping.offset
    protection = _READ_WRITE | (mmap.PROT_EXEC if "x" in mapping.permissions else 0)
    if os.path.isfile(mapping.path):
        source = os.open(mapping.path, os.O_RDONLY)
    else:
        source, offset = linux.memory_file("copy"), 0
        os.ftruncate(source, size)
        written = 0
        # The system reads the memory for us, and stops at a page that would be a bus error. A device is not read.
        while written < size and not os.path.exists(mapping.path):
            count = linux.libc.write(source, ctypes.c_void_p(mapping.start + written), min(size - written, 1 << 30))
            written = written + count if count > 0 else size
    if not linux.map_over(mapping.start, size, protection, mmap.MAP_PRIVATE, source, offset):
        raise OSError(f"could not confine the rerun: {mapping.path or 'memory'} is shared")
    os.close(source)
