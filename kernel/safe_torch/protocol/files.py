"""What a new worker is told of the old one's files and children."""

import msgspec


class OpenFile(msgspec.Struct, frozen=True):
    number: int
    path: str
    inode: tuple[int, int]
    offset: int
    size: int
    changed: float


class OpenFilesAtExit(msgspec.Struct, frozen=True):
    """What the failed worker had open for writing, or None if it was gone before we could look."""

    open_files: list[OpenFile] | None = None
    time: float = 0.0  # of its end


class Children(msgspec.Struct, frozen=True):
    """Of the old worker's processes."""

    to_end: list[int] = []  # pool workers, which are of no use any more
    accounted_for: list[int] = []  # already named among the losses
