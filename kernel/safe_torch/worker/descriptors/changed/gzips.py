"""A gzip stream that the failed cell extended. The restored compressor never saw those bytes, so what it wrote next
would be unreadable. It is given them, and its own version of them takes the place of the tail."""

import os
import zlib

from safe_torch.worker.descriptors.changed.handle import Handle

_GZIP_FORMAT = 31
_MOST_FILE_BYTES = 64 << 20  # all are inflated, to find where the last member begins
_MOST_ADDED_BYTES = 32 << 20
_STEP = 1 << 14


def catch_up(handle: Handle) -> bool:
    stream = handle.layer("gzip", "GzipFile")
    if not stream or handle.layer("tarfile", "TarFile") or handle.was_closed or not handle.was_at_end:
        return False
    if handle.growth < 0 or handle.now.st_size > _MOST_FILE_BYTES:
        return False
    if handle.last_offset not in (None, handle.now.st_size):  # the tail is another writer's
        return False
    tail = handle.take_buffered()
    if (added := _inflate_beyond(handle, stream.size)) is None:
        return False
    stream_start = os.lseek(handle.number, 0, os.SEEK_CUR)
    with handle.diverted() as scratch:
        stream.write(added)
        stream.flush()
        tail += os.pread(scratch, os.fstat(scratch).st_size, stream_start)
    os.ftruncate(handle.number, handle.entry.size)
    handle.write(tail)
    os.lseek(handle.number, 0, os.SEEK_END)
    return True


def _inflate_beyond(handle: Handle, known: int) -> bytes | None:
    """What the open member holds after its first `known` bytes. None unless it is still the file's last, and open."""
    inflater, to_skip, added = zlib.decompressobj(_GZIP_FORMAT), known, bytearray()
    with handle.for_reading() as file:
        while chunk := file.read(_STEP):
            plain = inflater.decompress(chunk)
            if inflater.eof:
                if file.seek(-len(inflater.unused_data), os.SEEK_CUR) > handle.entry.size:
                    return None
                inflater, to_skip, added = zlib.decompressobj(_GZIP_FORMAT), known, bytearray()
                continue
            if len(added) <= _MOST_ADDED_BYTES:
                added += plain[to_skip:]
            to_skip = max(to_skip - len(plain), 0)
    return bytes(added) if len(added) <= _MOST_ADDED_BYTES else None
