"""The Python objects and C streams that write through a descriptor, and their buffers."""

import contextlib
import ctypes
import functools
import gc
import io
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from safe_torch.base.linux import libc_holding_gil
from safe_torch.base.objects import of_types

# module, class, and the attribute that holds the file below
_WRAPPERS = (
    ("io", "BufferedWriter", "raw"),
    ("io", "BufferedRandom", "raw"),
    ("io", "TextIOWrapper", "buffer"),
    ("codecs", "StreamWriter", "stream"),
    ("gzip", "GzipFile", "fileobj"),
    ("bz2", "BZ2File", "_fp"),
    ("lzma", "LZMAFile", "_fp"),
    ("compression.zstd", "ZstdFile", "_fp"),
    ("zipfile", "ZipFile", "fp"),
    ("tarfile", "TarFile", "fileobj"),
)


class Layers:
    """Looks through the heap once, and only if it is asked something."""

    def on(self, numbers: Iterable[int]) -> list[Any]:
        """Outermost first, since each flushes into the next."""
        raw, above = self._index
        found = [file for number in numbers for file in raw[number]]
        for file in found:
            found.extend(above[id(file)])
        return found[::-1]

    @functools.cached_property
    def _index(self) -> tuple[dict[int, list[Any]], dict[int, list[Any]]]:
        below = {
            kind: attribute
            for module, name, attribute in _WRAPPERS
            if isinstance(base := getattr(sys.modules.get(module), name, None), type)
            for kind in (base, *type.__subclasses__(base))
        }
        raw, above = defaultdict(list), defaultdict(list)
        gc.unfreeze()
        for item in of_types([io.FileIO, *below]):
            with contextlib.suppress(AttributeError, ValueError):  # closed, half made or detached
                if type(item) is io.FileIO:
                    raw[item.fileno()].append(item)
                else:
                    above[id(getattr(item, below[type(item)]))].append(item)
        return raw, above


def flush(layers: list[Any], numbers: Iterable[int]) -> None:
    for layer in layers:
        if hasattr(layer, "flush"):
            with contextlib.suppress(ValueError, RuntimeError):  # closed, or a paused thread is inside it
                layer.flush()
    for stream in _c_streams_on(set(numbers)):
        if _stdio("__fpending")(stream):
            _stdio("fflush_unlocked")(stream)


def has_a_c_buffer(numbers: Iterable[int]) -> bool:
    """A C++ stream has a FILE too, but never gives it a buffer: it keeps one of its own, which we cannot see."""
    return any(map(_stdio("__fbufsize"), _c_streams_on(set(numbers))))


def _stdio(name: str) -> Callable[[int | None], Any]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((name, libc_holding_gil))


def _c_streams_on(numbers: set[int]) -> list[int]:
    """The FILE pointers, from glibc's list of them. No lock is taken: a paused thread may hold one."""
    if not hasattr(libc_holding_gil, "_IO_iter_begin"):
        return []
    found, place = [], _stdio("_IO_iter_begin")(None)
    while place:
        stream = _stdio("_IO_iter_file")(place)
        if libc_holding_gil.fileno_unlocked(ctypes.c_void_p(stream)) in numbers:
            found.append(stream)
        place = _stdio("_IO_iter_next")(place)
    return found
