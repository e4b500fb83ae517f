"""Formats whose index is written last. Until then nobody can read what the failed cell added, and only the old handle
can save what came before it. So the tail is dropped, and the handle goes on."""

import os
import sys

from safe_torch.worker.descriptors.changed.handle import Handle

_PARQUET_MARKS = (b"PAR1", b"PARE")


def is_unfinished(handle: Handle) -> bool:
    if handle.was_closed or handle.appends or handle.growth < 0:
        return False
    return _is_parquet_without_footer(handle) or _is_zip_without_directory(handle)


def drop_tail(handle: Handle) -> None:
    os.ftruncate(handle.number, handle.entry.size)
    if archive := handle.layer("zipfile", "ZipFile"):
        archive._didModify = True  # an appended entry overwrites the directory, so it must be written again


def _is_parquet_without_footer(handle: Handle) -> bool:
    size = handle.now.st_size
    has_footer = size > 8 and handle.read(size - 4, 4) in _PARQUET_MARKS
    return handle.was_at_end and handle.read(0, 4) in _PARQUET_MARKS and not has_footer


def _is_zip_without_directory(handle: Handle) -> bool:
    if not handle.layer("zipfile", "ZipFile"):
        return False
    zipfile = sys.modules["zipfile"]
    try:
        with handle.for_reading() as file, zipfile.ZipFile(file):
            return False
    except zipfile.BadZipFile:
        return True
