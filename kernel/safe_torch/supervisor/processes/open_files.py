"""What a worker has open for writing. Its offsets tell which of a snapshot's buffers it has flushed since."""

import contextlib
import os
import stat

from safe_torch.base import procfs
from safe_torch.protocol.files import OpenFile


class WorkersFiles:
    """As they were at the last look that found the process alive."""

    def __init__(self) -> None:
        self.written: list[OpenFile] | None = None
        self.folder = ""  # the working one

    def look(self, pid: int) -> None:
        self.folder = procfs.working_folder(pid) or self.folder
        if (written := _written_by(pid)) is not None:
            self.written = written


def _written_by(pid: int) -> list[OpenFile] | None:
    """None if the process is gone, even in part: a file that is missing would pass for one that it closed."""
    found = []
    try:
        links = list(os.scandir(f"/proc/{pid}/fd"))
    except OSError:
        return None
    for link in links:
        with contextlib.suppress(OSError, KeyError):
            if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR and stat.S_ISREG((now := link.stat()).st_mode):
                offset = int(procfs.fields(f"/proc/{pid}/fdinfo/{link.name}")["pos"])
                inode, path = (now.st_dev, now.st_ino), os.readlink(link.path)
                found.append(OpenFile(int(link.name), path, inode, offset, now.st_size, now.st_ctime))
    status = procfs.stat(pid)
    return found if links and status and not status.is_exiting else None
