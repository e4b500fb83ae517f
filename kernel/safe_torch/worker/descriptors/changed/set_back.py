"""Puts a file back as it was at the snapshot, for a writer that can only go on from there.

Invariant: no byte is destroyed, and only a file that is provably ours is touched. Usually the writer gets a copy of the
file's first part, and the old file is renamed. A checkpoint still refers to that, so a rescue finds its own point in
it. Where the first part is large, the tail is copied and then cut off instead, and a rescue takes it from that copy.
If the file is not ours to touch, as in every undo, the writer goes on in its copy, under another name.

It cannot wait until the handle is first used, because nothing can come between a native writer and its descriptor.
The names begin with "_", so that readers of a folder of Parquet files skip them.
"""

import contextlib
import glob
import itertools
import os
import stat
import time
from collections.abc import Iterator

from safe_torch.protocol.files import open_for_writing
from safe_torch.worker.descriptors import calls
from safe_torch.worker.descriptors.changed.handle import CHANGED, SET_ASIDE, Handle, beside
from safe_torch.worker.descriptors.descriptors import SAMPLE_BYTES, short

LARGE_BYTES = 64 << 20
_COPY_SECONDS = 8  # the supervisor gives up on a promotion after 15, by default
_STEP = 16 << 20
_TAIL = "from-byte-"


def is_ours(handle: Handle) -> bool:
    """Whether the file at the handle's path holds only what this kernel wrote through that handle."""
    entry, restoration = handle.entry, handle.restoration
    if restoration.occasion == "undo" or not entry.status.st_nlink:
        return False
    writers = {(pid, number) for pid, number, path in open_for_writing() if path == entry.path}
    family = {os.getpid(), *restoration.relatives.processes}
    if any(pid not in family or number not in handle.numbers for pid, number in writers):
        return False
    if handle.is_held_by_present_worker():
        return True
    if handle.path_now != entry.path or handle.was_touched_since:
        return False
    if handle.last_offset is None:  # it was killed outright
        return bool(entry.sample) and handle.has_its_sample()
    if handle.layer("zipfile", "ZipFile"):  # which goes back and forth
        return handle.last_offset != entry.offset
    return handle.last_offset == handle.now.st_size


def set_back(handle: Handle, may_touch: bool) -> None:
    """For a file whose first part is intact. If it raises OSError, the file at the path is as it was."""
    entry, size = handle.entry, handle.entry.size
    if not entry.status.st_nlink:  # a temporary file, whose tail nobody else could ever read
        os.ftruncate(handle.number, size)
        return
    is_cheaper_in_place = not handle.growth or size > max(handle.growth, LARGE_BYTES) or handle.now.st_nlink > 1
    if may_touch and is_cheaper_in_place and not handle.was_deleted:
        tail = _cut(handle, size) if handle.growth else ""
        _note(handle, tail, _put_in_place(handle.path_now, entry.path) if handle.path_now != entry.path else "")
        return
    with _new_file(handle, "restored") as (copy, name), handle.for_reading() as source:
        _copy(source.fileno(), 0, size, copy)
        whole = _put_in_place(name, entry.path) if may_touch else ""
        handle.reopen_as(copy)
    if may_touch:
        _note(handle, "", whole)
    else:
        handle.restoration.notes.append(
            f"{entry.short_path} {CHANGED}, so its writer goes on in {short(name)}, a copy of it as it was then."
        )


def take_back_tail(handle: Handle) -> bool:
    """In a rescue, for a file that the rollback cut short of the checkpoint's point."""
    size, prefix = handle.entry.size, beside(handle.entry.path, _TAIL)
    for name in glob.glob(glob.escape(prefix) + "*") if handle.path_now == handle.entry.path else ():
        number = name.removeprefix(prefix).partition("-")[0]
        if not number.isdigit() or (cut_at := int(number)) > min(size - 1, handle.now.st_size):
            continue
        with open(name, "rb") as tail:
            start = max(size - SAMPLE_BYTES, 0)
            middle = max(start, cut_at)
            sample = handle.read(start, middle - start) + os.pread(tail.fileno(), size - middle, middle - cut_at)
            if sample != handle.entry.sample:
                continue
            newer = _cut(handle, cut_at) if handle.now.st_size > cut_at else ""
            with open(calls.path_of(handle.number), "r+b", buffering=0) as file:
                file.seek(cut_at)
                _copy(tail.fileno(), 0, size - cut_at, file.fileno())
        _note(handle, newer, "")
        return True
    return False


def _note(handle: Handle, tail: str, whole: str) -> None:
    kept = [f"what was cut from its end is in {short(tail)}"] if tail else []
    kept += [f"the file as it was found is now {short(whole)}"] if whole else []
    handle.restoration.files_set_back.append(handle.entry.path)
    handle.restoration.notes.append(
        "; ".join([f"{handle.entry.short_path} was unfinished, and was set back for its writer to go on", *kept]) + "."
    )


def _cut(handle: Handle, size: int) -> str:
    with _new_file(handle, f"{_TAIL}{size}") as (tail, name), handle.for_reading() as source:
        _copy(source.fileno(), size, os.fstat(handle.number).st_size - size, tail)
        os.ftruncate(handle.number, size)
    return name


def _put_in_place(name: str, path: str) -> str:
    """Returns the new name of the file that was there."""
    aside = _free_name(path, SET_ASIDE)
    os.rename(path, aside)
    try:
        os.rename(name, path)
    except OSError:
        os.rename(aside, path)
        raise
    return aside


def _free_name(path: str, label: str) -> str:
    names = (beside(path, label if number == 1 else f"{label}-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextlib.contextmanager
def _new_file(handle: Handle, label: str) -> Iterator[tuple[int, str]]:
    """With the old one's owner and mode. It is removed again after an error."""
    name = _free_name(handle.entry.path, label)
    number = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with contextlib.suppress(PermissionError):
            os.fchown(number, handle.now.st_uid, handle.now.st_gid)
        with contextlib.suppress(PermissionError):  # a file system that has no modes
            os.fchmod(number, stat.S_IMODE(handle.now.st_mode))
        yield number, name
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)
        raise
    finally:
        os.close(number)


def _copy(source: int, start: int, size: int, target: int) -> None:
    deadline, end = time.monotonic() + _COPY_SECONDS, start + size
    while start < end:
        if time.monotonic() > deadline:
            raise TimeoutError("it is too large to copy")
        if not (count := os.sendfile(target, source, start, min(end - start, _STEP))):
            raise OSError("it has become shorter")
        start += count
