"""The caller's open files, as a forked child uses them.

Invariant: each buffered byte is written once, by the process that made it. So the caller flushes before the fork, and
the child drops whatever another thread has buffered since, and flushes when it ends.
"""

import contextlib
import ctypes
import fcntl
import io
import os
import stat
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from safe_torch.base import linux, procfs
from safe_torch.base.objects import of_types, with_subclasses
from safe_torch.forking.interpreter import frozen_objects_listed

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
# Their writers keep state that the caller would go on from, over what the child wrote. With the method that writes:
_ARCHIVES = {
    ("gzip", "GzipFile"): "write",
    ("bz2", "BZ2File"): "write",
    ("lzma", "LZMAFile"): "write",
    ("zipfile", "ZipFile"): "_writecheck",
    ("tarfile", "TarFile"): "addfile",
}
_WRITTEN_FROM, _WRITTEN_TO, _NEXT_STREAM, _MOST_STREAMS = 4, 5, 13, 64  # words of a FILE
_Key = tuple[int, int, int]  # a descriptor and its inode


@dataclass
class _Search:
    """Finding file objects takes a look at every object.

    But while this record is in the collector's young generations, so is all that is newer, and a look there will do.
    """

    writers: list[weakref.ref[Any]] = field(default_factory=list)


_last_search: _Search | None = None


@dataclass
class OpenFiles:
    writers: list[Any]
    read_only: list[_Key]


def flush_before_fork() -> OpenFiles:
    global _last_search
    last, objects = _last_search, of_types([_Search, *_file_classes()], generations=(0, 1))
    if id(last) not in map(id, objects):
        with frozen_objects_listed():
            objects = of_types(_file_classes())
    search = _Search()
    writers = list({id(each): each for each in _open_writers_of(last) + _writers_among(objects)}.values())
    search.writers, _last_search = list(map(weakref.ref, writers)), search
    with contextlib.suppress(OSError):  # its owner will meet this at its next flush
        _flush(writers)
    return OpenFiles(writers, _read_only_files())


def adopt(files: OpenFiles) -> None:
    """In the child."""
    for text in (each for each in files.writers if isinstance(each, io.TextIOWrapper)):
        _drop_pending_text(text)
    for writer in files.writers:
        if isinstance(writer, _BUFFERS):
            with contextlib.suppress(ValueError, OSError):  # a thread closed it
                kind: Any = io.BufferedWriter if isinstance(writer, io.BufferedWriter) else io.BufferedRandom
                kind.__init__(writer, writer.raw)  # an empty buffer, and a lock that no thread holds
        elif method := _archive_method(writer):
            setattr(writer, method, _refuse)
    for key in files.read_only:
        _give_own_position(key)


def flush_at_end() -> None:
    """In the child, where the collector lists only the objects that the call made."""
    _flush(_open_writers_of(_last_search) + _writers_among(of_types(_file_classes())))


def _open_writers_of(search: _Search | None) -> list[Any]:
    found = (reference() for reference in (search.writers if search else ()))
    return [each for each in found if each is not None and not _is_closed(each)]


def _read_only_files() -> list[_Key]:
    found = []
    for number in procfs.own_descriptors() if linux.IS_LINUX else map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            if stat.S_ISREG(status.st_mode) and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                found.append((number, status.st_dev, status.st_ino))
    return found


def _archive_classes() -> dict[type, str]:
    found = {getattr(sys.modules.get(home), name, None): method for (home, name), method in _ARCHIVES.items()}
    return {kind: method for kind, method in found.items() if kind is not None}


def _file_classes() -> list[type]:
    return with_subclasses(io.TextIOWrapper, *_BUFFERS, *_archive_classes())


def _writers_among(objects: list[Any]) -> list[Any]:
    return [each for each in objects if not _is_closed(each) and (_is_plain_writer(each) or _archive_method(each))]


def _is_closed(file: Any) -> bool:
    try:
        return bool(file.closed if hasattr(file, "closed") else file.fp is None)
    except (ValueError, AttributeError):  # it is detached, or half made
        return True


def _is_plain_writer(file: Any) -> bool:
    buffer = file.buffer if isinstance(file, io.TextIOWrapper) else file
    return isinstance(buffer, _BUFFERS) and isinstance(buffer.raw, io.FileIO)


def _archive_method(file: Any) -> str:
    """Of an archive that is open for writing, or of the text over one."""
    if isinstance(file, io.TextIOWrapper):
        return "write" if _archive_method(file.buffer) else ""
    method = next((method for kind, method in _archive_classes().items() if isinstance(file, kind)), "")
    return method if method and (file.writable() if method == "write" else file.mode != "r") else ""


def _flush(writers: Iterable[Any]) -> None:
    """It raises the first error, after trying all."""
    errors = []
    for writer in writers:
        try:
            if not _is_closed(writer) and _is_plain_writer(writer):
                writer.flush()
        except OSError as error:
            errors.append(error)
        except ValueError:  # a thread has just closed it
            pass
    if _c_streams_hold_output():
        linux.libc.fflush(None)
    if errors:
        raise errors[0]


def _c_streams_hold_output() -> bool:
    """`fflush(NULL)` waits for any thread that is reading a stream, so it is not called for nothing."""
    try:
        stream = ctypes.c_size_t.in_dll(linux.libc, "_IO_list_all").value
    except ValueError:  # not glibc
        return True
    for _ in range(_MOST_STREAMS):
        if not stream:
            return False
        fields = procfs.words(os.getpid(), stream, _NEXT_STREAM + 1)  # safely: another thread may be closing it
        if len(fields) <= _NEXT_STREAM or fields[_WRITTEN_TO] > fields[_WRITTEN_FROM]:
            break
        stream = fields[_NEXT_STREAM]
    return True


def _drop_pending_text(text: Any) -> None:
    if not _is_closed(text) and _is_plain_writer(text):
        stand_ins = vars(text.buffer)
        stand_ins.update(write=len, flush=int)
        io.TextIOWrapper.flush(text)
        del stand_ins["write"], stand_ins["flush"]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise OSError(
        "An isolated call cannot write to a compressed file or an archive that its caller has open: "
        "that would corrupt it. Return the data and write it in the caller, or open a file inside the call."
    )


def _give_own_position(key: _Key) -> None:
    """Otherwise reading it here would make the caller skip what was read."""
    number = key[0]
    with contextlib.suppress(OSError):
        if procfs.inode_of(number) == key[1:]:
            reopened = os.open(f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
            try:
                os.lseek(reopened, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, number, os.get_inheritable(number))
            finally:
                os.close(reopened)
