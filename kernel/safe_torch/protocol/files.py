"""What the supervisor and a new worker tell each other of files and children."""

import contextlib
import math
import os
import stat
import struct
import time
from collections.abc import Iterator

import msgspec

from safe_torch.base import procfs
from safe_torch.base.linux import memory_file


class OpenFile(msgspec.Struct, frozen=True):
    number: int
    path: str
    inode: tuple[int, int]
    offset: int
    size: int
    changed: float


class OpenFilesAtExit(msgspec.Struct, frozen=True):
    """What the old worker had open for writing, or None if it was gone before we could look."""

    open_files: list[OpenFile] | None = None
    time: float = 0.0  # of its end


class Children(msgspec.Struct, frozen=True):
    """Of the old worker's processes."""

    to_end: list[int] = []  # pool workers, which are of no use any more
    accounted_for: list[int] = []  # already named among the losses


class ExitStatuses:
    """How an old worker's children ended. The supervisor inherits them, so it alone finds out.

    It keeps a table of fixed size in a file in memory, which any later worker can read through /proc.
    """

    _NAME, _ROWS, _ROW = "safe-torch-exit-statuses", 1 << 16, struct.Struct("ii")

    def __init__(self) -> None:
        self._file = memory_file(self._NAME)

    def record(self, pid: int, status: int) -> None:
        with contextlib.suppress(OSError):  # out of memory; the status is then said to be unknown
            os.pwrite(self._file, self._ROW.pack(pid, status), self._offset_of(pid))

    @classmethod
    def look_up(cls, supervisor: int, pid: int) -> int | None:
        """As waitpid gave it."""
        with contextlib.suppress(OSError, struct.error):
            for number in map(int, os.listdir(f"/proc/{supervisor}/fd")):
                if procfs.descriptor_target(supervisor, number).startswith(f"/memfd:{cls._NAME}"):
                    with open(f"/proc/{supervisor}/fd/{number}", "rb", buffering=0) as file:
                        found, status = cls._ROW.unpack(os.pread(file.fileno(), cls._ROW.size, cls._offset_of(pid)))
                    return status if found == pid else None
        return None

    @classmethod
    def _offset_of(cls, pid: int) -> int:
        return pid % cls._ROWS * cls._ROW.size


def open_for_writing(deadline: float = math.inf) -> Iterator[tuple[int, int, str]]:
    """The process id, descriptor and path of every file that a process which we can see may write."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if time.monotonic() > deadline:
            return
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            for link in links:
                with contextlib.suppress(FileNotFoundError):  # closed meanwhile
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        yield int(pid), int(link.name), os.readlink(link.path)
