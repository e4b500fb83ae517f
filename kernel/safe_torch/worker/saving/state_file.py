"""A file of saved variables.

    "Safe Torch variables, format 1\\n"
    the stream of `variables.save`
    a `Contents`, as JSON
    its size (8 bytes) and its CRC-32 (4 bytes), little-endian

`Contents` holds a CRC-32 for each block of all that precedes it. So nothing is believed, and no pickle is run, before
every byte has been checked. The checksums show damage, and are no defence against forgery.
"""

import contextlib
import dataclasses
import fcntl
import functools
import glob
import io
import json
import os
import re
import stat
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgspec

from safe_torch.variables.rebuild import FORMAT

_MAGIC = b"Safe Torch variables, format "
_HEADING = re.compile(re.escape(_MAGIC) + rb"(\d{1,6})\n")
_TRAILER = struct.Struct("<QI")
_BLOCK_BYTES = 32 << 20
_READ_BYTES = 1 << 18  # small enough to stay in the processor's cache
_LARGEST_CONTENTS = 1 << 28
_THREADS = min(4, os.cpu_count() or 1)
_SHARE_BYTES = 2 << 20  # a huge page
_UNFINISHED = ".safe-torch-partial"


class Refused(Exception):
    """Its text says why, and can follow the file's name and a colon."""


@dataclass
class Contents:
    """A later release may add fields with defaults, and stay within the format."""

    time: float  # since the epoch
    versions: dict[str, str]  # of Python, under "Python", and of the libraries that were imported
    variables: int
    made_in: dict[str, int]  # the cell of each variable that was left out, where it is known
    left_out: dict[str, str]  # why
    checksums: list[int] = field(default_factory=list)


def is_a_save(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


class Draft:
    """A new file beside `path`, which takes that name only when it is whole. Closing it before then removes it."""

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        _check_replaceable(self._path)
        folder, name = os.path.split(self._path)
        remove_abandoned_drafts(folder)
        self.descriptor, self._own_path = tempfile.mkstemp(_UNFINISHED, f".{name[:40]}.", folder)
        with contextlib.suppress(OSError):  # Without locks, nobody takes it for abandoned either.
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        self._checksums: list[int] = []

    def start_afresh(self) -> None:
        """The stream is then written to the descriptor, by any process."""
        os.ftruncate(self.descriptor, 0)
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        os.write(self.descriptor, b"%s%d\n" % (_MAGIC, FORMAT))
        self._checksums.clear()

    def catch_up(self) -> bool:
        """Sums one more block while the rest is being written, if there is one.

        From the file, since memory that other processes share could change between being summed and being written.
        """
        start, size = len(self._checksums) * _BLOCK_BYTES, os.fstat(self.descriptor).st_size
        if start + _BLOCK_BYTES > size:
            return False
        self._checksums.append(_checksum(self.descriptor, size, start))
        return True

    def finish(self, contents: Contents) -> int:
        """Returns the file's size."""
        size = os.fstat(self.descriptor).st_size
        contents.checksums = [*self._checksums, *_checksums(self.descriptor, len(self._checksums), size)]
        text = json.dumps(dataclasses.asdict(contents)).encode()
        with open(os.dup(self.descriptor), "ab") as file:  # A network file system reports a full disk on closing.
            file.write(text + _TRAILER.pack(len(text), zlib.crc32(text)))
        if os.path.exists(self._path):
            os.fsync(self.descriptor)  # Or a power cut could leave neither the older save nor this one.
        _check_replaceable(self._path)
        os.replace(self._own_path, self._path)
        return os.fstat(self.descriptor).st_size

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._own_path)
        os.close(self.descriptor)


def _check_replaceable(path: str) -> None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return
    if stat.S_ISDIR(status.st_mode):
        raise Refused("it is a folder")
    if not stat.S_ISREG(status.st_mode) or (status.st_size and not is_a_save(path)):
        raise Refused("it exists and is not a file of saved variables, so it is not overwritten")
    if not status.st_mode & stat.S_IWUSR:
        raise Refused("it is read-only")


def remove_abandoned_drafts(folder: str) -> None:
    """Those of saves that were killed. One that is being written is locked, or still empty."""
    for path in glob.glob(f"{glob.escape(folder)}/.*{_UNFINISHED}"):
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if file.read(len(_MAGIC)) == _MAGIC:
                os.unlink(path)


class Saved:
    """An open file whose heading and `contents` have been checked. Raises Refused or OSError."""

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Refused("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not an ordinary file")
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(open(path, "rb"))
            self._start = self._read_heading()
            self.contents, self.size = self._read_contents()
            on_failure.pop_all()

    def fileno(self) -> int:
        return self._file.fileno()

    def verify(self, show: Callable[[int], None]) -> None:
        """`show` is given the bytes so far."""
        if len(self.contents.checksums) != -(-self.size // _BLOCK_BYTES):
            raise Refused("it is damaged (part of it is missing)")
        for block, checksum in enumerate(_checksums(self.fileno(), 0, self.size)):
            if checksum != self.contents.checksums[block]:
                raise Refused("it is damaged (a checksum is wrong)")
            show(block * _BLOCK_BYTES)

    def stream(self) -> "Stream":
        """From its start, wherever a child has left the position that it shares."""
        os.lseek(self.fileno(), self._start, os.SEEK_SET)
        return Stream(self.fileno())

    def close(self) -> None:
        self._file.close()

    def _read_heading(self) -> int:
        heading = _HEADING.match(os.pread(self.fileno(), 64, 0))
        if not heading:
            raise Refused("it was not written by `%safe save`")
        if (number := int(heading[1])) > FORMAT:
            raise Refused(f"it has format {number}, which needs a newer Safe Torch (this one reads up to {FORMAT})")
        return heading.end()

    def _read_contents(self) -> tuple[Contents, int]:
        """With the size of what precedes them."""
        end = os.fstat(self.fileno()).st_size - _TRAILER.size
        size, checksum = _TRAILER.unpack(os.pread(self.fileno(), _TRAILER.size, end))
        if size <= min(end - self._start, _LARGEST_CONTENTS):
            text = os.pread(self.fileno(), size, end - size)
            if zlib.crc32(text) == checksum:
                with contextlib.suppress(ValueError, msgspec.ValidationError):
                    return msgspec.convert(json.loads(text), Contents), end - size
        raise Refused("it is damaged or was cut short")


class Stream(io.BufferedReader):
    """Fills a large buffer from several threads. Most of that time goes on page faults, which they can share."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(io.FileIO(descriptor, closefd=False), 1 << 16)
        self._pool = ThreadPoolExecutor(_THREADS)

    def readinto(self, target: Any, /) -> int:
        if len(target) <= _SHARE_BYTES:
            return super().readinto(target)
        position = self.tell()

        def fill(start: int) -> int:
            return os.preadv(self.fileno(), [target[start : start + _SHARE_BYTES]], position + start)

        size = sum(self._pool.map(fill, range(0, len(target), _SHARE_BYTES)))
        self.seek(position + size)
        return size

    def close(self) -> None:
        self._pool.shutdown()
        super().close()


def _checksums(descriptor: int, first_block: int, end: int) -> Iterator[int]:
    starts = range(first_block * _BLOCK_BYTES, end, _BLOCK_BYTES)
    checksum = functools.partial(_checksum, descriptor, end)
    if len(starts) <= 1:
        yield from map(checksum, starts)
    else:
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from pool.map(checksum, starts)


def _checksum(descriptor: int, end: int, start: int) -> int:
    checksum, end = 0, min(end, start + _BLOCK_BYTES)
    buffer = memoryview(bytearray(_READ_BYTES))
    while start < end and (size := os.preadv(descriptor, [buffer[: end - start]], start)):
        checksum, start = zlib.crc32(buffer[:size], checksum), start + size
    return checksum
