"""Logs and other plain appends go on from the file's new end. What was in their buffers must land once."""

import os

from safe_torch.worker.descriptors.changed import layers
from safe_torch.worker.descriptors.changed.handle import Handle

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x5d\x00\x00", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_STANDARD_OUTPUT = {1, 2}
_SAMPLE_BYTES = 4096
_TENSORBOARD_MARK = ".tfevents."


def is_log(handle: Handle) -> bool:
    head = handle.read(0, _SAMPLE_BYTES)
    if not handle.was_at_end or head.startswith(_COMPRESSED):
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


def go_on(handle: Handle) -> None:
    """Says so if it is not known whether what was buffered now stands in the file exactly once."""
    notes, name = handle.restoration.notes, handle.entry.short_path
    if _may_have_flushed_a_hidden_buffer(handle):
        notes.append(f"If a native library had buffered anything for {name}, that will be in it twice.")
    buffered = handle.take_buffered()
    if (landed := _landed(handle, len(buffered))) is None:
        notes.append(f"What was buffered for {name} may be missing from it, or there twice.")
        landed = len(buffered) if handle.read(handle.entry.size, len(buffered)) == buffered else 0
    if buffered or not handle.entry.reads:
        handle.go_to_end(buffered[landed:])


def _may_have_flushed_a_hidden_buffer(handle: Handle) -> bool:
    if handle.layers or _STANDARD_OUTPUT.intersection(handle.numbers) or layers.has_a_c_buffer(handle.numbers):
        return False
    return handle.last_offset != handle.entry.offset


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
    handle.go_to_end(buffered[handle.growth :])
    return True
