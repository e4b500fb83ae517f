"""zip, Parquet and gzip files that are still being written.

Only the old handle can finish such a file, and so save what was written before the snapshot. It cannot go on after a
tail that it never saw, so the file is set back. A gzip stream is then given what could be read of that tail.
"""

import os
import struct
import sys
import zlib
from typing import Any

from safe_torch.worker.descriptors.changed import layers, set_back
from safe_torch.worker.descriptors.changed.handle import Handle

_PARQUET_MARKS = (b"PAR1", b"PARE")
_ZIP_HEADER = struct.Struct("<4s10xI")  # an entry's signature and checksum
_GZIP_FORMAT = 31
_MOST_GZIP_BYTES = 64 << 20  # all are inflated, to find where the last member begins
_MOST_ADDED_BYTES = 32 << 20
_STEP = 1 << 14


def has_such_a_format(handle: Handle) -> bool:
    is_archive = handle.layer("zipfile", "ZipFile") or handle.layer("gzip", "GzipFile")
    return bool(is_archive) or handle.read(0, 4) in _PARQUET_MARKS


def go_on(handle: Handle) -> bool:
    archive, stream = handle.layer("zipfile", "ZipFile"), handle.layer("gzip", "GzipFile")
    if not (archive or handle.was_at_end) or (handle.was_closed and not handle.was_set_aside):
        return False
    if handle.was_deleted and not handle.is_held_by_present_worker():
        return False
    if handle.growth > 0 and _is_finished(handle):
        return False
    is_ours, restoration = set_back.is_ours(handle), handle.restoration
    if not handle.has_its_sample():
        if is_ours and restoration.occasion == "rescue" and set_back.take_back_tail(handle):
            return True
        if not (archive and _has_its_entries(handle, archive)):
            return False
    if stream and is_ours and restoration.occasion == "failure" and not handle.layer("tarfile", "TarFile"):
        _catch_up(handle, stream)
    else:
        set_back.set_back(handle, is_ours)
    if archive:
        archive._didModify = True  # an appended entry overwrites the directory, so it must be written again
    return True


def _is_finished(handle: Handle) -> bool:
    if handle.layer("zipfile", "ZipFile"):
        zipfile = sys.modules["zipfile"]
        try:
            with handle.for_reading() as file, zipfile.ZipFile(file) as found:
                # The last entry may itself be a zip file, whose directory is then taken for the whole's.
                own = handle.layer("zipfile", "ZipFile").filelist
                return not (own and found.filelist and found.filelist[0].header_offset > own[-1].header_offset)
        except zipfile.BadZipFile:
            return False
    if handle.layer("gzip", "GzipFile"):
        if handle.now.st_size > _MOST_GZIP_BYTES:
            return handle.last_offset is None
        return _inflate_beyond(handle, sys.maxsize) is None
    return handle.now.st_size > 8 and handle.read(handle.now.st_size - 4, 4) in _PARQUET_MARKS


def _has_its_entries(handle: Handle, archive: Any) -> bool:
    """An archive that was opened for appending loses its old directory, and so its sample, to the first new entry."""
    if handle.growth < 0 or handle.was_touched_since or not archive.filelist:
        return False
    last = archive.filelist[-1]
    header = handle.read(last.header_offset, _ZIP_HEADER.size).ljust(_ZIP_HEADER.size)
    return _ZIP_HEADER.unpack(header) == (b"PK\3\4", 0 if last.flag_bits & 8 else last.CRC)


def _catch_up(handle: Handle, stream: Any) -> None:
    """As a log does, it keeps what reached the disk."""
    buffered = handle.take_buffered()  # only now does the stream's size count all that it was given
    added = _inflate_beyond(handle, stream.size) if handle.now.st_size <= _MOST_GZIP_BYTES else None
    set_back.set_back(handle, may_touch=True)
    handle.write(buffered)
    os.lseek(handle.number, 0, os.SEEK_END)
    if added and len(added) <= _MOST_ADDED_BYTES:
        stream.write(added)
        layers.flush(handle.layers, handle.numbers)


def _inflate_beyond(handle: Handle, known: int) -> bytes | None:
    """What the open member holds after its first `known` bytes. None unless it is still the file's last, and open."""
    inflater, to_skip, added = zlib.decompressobj(_GZIP_FORMAT), known, bytearray()
    with handle.for_reading() as file:
        while chunk := file.read(_STEP):
            try:
                plain = inflater.decompress(chunk)
            except zlib.error:  # someone else has written to it
                return None
            if inflater.eof:
                if file.seek(-len(inflater.unused_data), os.SEEK_CUR) > handle.entry.size:
                    return None
                inflater, to_skip, added = zlib.decompressobj(_GZIP_FORMAT), known, bytearray()
                continue
            if len(added) <= _MOST_ADDED_BYTES:
                added += plain[to_skip:]
            to_skip = max(to_skip - len(plain), 0)
    return bytes(added)
