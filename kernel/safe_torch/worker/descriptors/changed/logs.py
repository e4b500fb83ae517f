"""Logs and other plain appends go on from the file's new end. What was in their buffers must land once."""

import contextlib
import io
import os

from safe_torch.worker.descriptors.changed.handle import Handle

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x5d\x00\x00", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_STANDARD_OUTPUT = {1, 2}
_SAMPLE_BYTES = 4096
_TENSORBOARD_MARK = ".tfevents."


def is_log(handle: Handle) -> bool:
    head = handle.read(0, _SAMPLE_BYTES)
    if not handle.was_at_end or head.startswith(_COMPRESSED):
        return False
    if handle.layer("gzip", "GzipFile") or handle.layer("zipfile", "ZipFile"):
        return False
    if _STANDARD_OUTPUT.intersection(handle.numbers):
        return True
    if handle.layers:
        is_text = bool(handle.layer("io", "TextIOWrapper") or handle.layer("codecs", "StreamWriter"))
        is_plain = is_text or handle.appends
    else:  # Other binary that a native library appends is a journal, which it will replay or delete.
        is_plain = b"\0" not in head or _TENSORBOARD_MARK in os.path.basename(handle.entry.path)
        is_plain &= handle.appends or handle.last_offset == handle.now.st_size
    # What the failed cell finished, or began again, is a document and no log.
    return is_plain and (handle.appends or not (handle.entry.reads or handle.was_closed or handle.growth < 0))


def go_on(handle: Handle) -> bool:
    """False if it is not known whether the buffered bytes now stand in the file exactly once."""
    buffered, is_certain = handle.take_buffered(), True
    landed = _landed(handle, len(buffered))
    if landed is None:
        is_certain = False
        landed = len(buffered) if handle.read(handle.entry.size, len(buffered)) == buffered else 0
    handle.write(buffered[landed:])
    if buffered or not handle.entry.reads:
        os.lseek(handle.number, 0, os.SEEK_END)
        for layer in handle.layers:
            with contextlib.suppress(io.UnsupportedOperation):  # a standard stream, which began as a pipe
                layer.seek(0, os.SEEK_END)
    return is_certain


def _landed(handle: Handle, buffered: int) -> int | None:
    """How many of them the dead worker wrote. They were the first in line, and only its own writes moved its offset."""
    if not buffered or handle.was_closed:
        return buffered
    if handle.last_offset is None:
        return None
    written = handle.last_offset - handle.entry.size
    if handle.last_offset == handle.entry.offset:
        written = 0
    elif written <= 0 or written >= buffered:  # if it moved back, the seek flushed them
        return buffered
    return None if handle.was_touched_since else written


def was_only_flushed(handle: Handle) -> bool:
    """True if the file is just what the snapshot's own flush would make of it. Then any format can go on."""
    if handle.appends or not handle.was_at_end or handle.growth <= 0 or handle.was_closed:
        return False
    buffered = handle.take_buffered()
    if len(buffered) < handle.growth or not buffered.startswith(handle.read(handle.entry.size, handle.growth)):
        return False
    handle.write(buffered[handle.growth :])
    os.lseek(handle.number, 0, os.SEEK_END)
    return True
