"""The records that a save writes and a load reads. Saved files hold them, so they are part of `rebuild.FORMAT`.

    for each item:  BEGIN, (PICKLE | BUFFER | LARGE)*, then END, or FAILED if it could not be pickled
    DONE

An item is one pickle of a key and a value; under the step MANY, the value is a dictionary of plain variables. All items
share one memo, which is what keeps the links between them.

A buffer is a large object that travels beside the pickle, which refers to it by its number within the stream. It is
written from where it lies and read into its final place, so there is never a second copy of it.
"""

import enum
import pickle
import struct
from collections.abc import Callable
from typing import Any, Protocol

from safe_torch.protocol.steps import StepReporter

# Bound now, because a patch to pickle may arrive in the middle of a move.
dumps, loads = pickle.dumps, pickle.loads

PROTOCOL = 5
RECIPE_SIZE = struct.Struct("<I")
_HEADER = struct.Struct("<BQ")
_SMALL_BYTES = 1 << 12
_STEP_BYTES = 8 << 20

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]  # makes the object that a buffer's contents are read into


class Record(enum.IntEnum):
    BEGIN = 1  # the step's kind, a space and its name
    PICKLE = 2  # part of the item's pickle
    BUFFER = 3  # the size of the rest of the recipe; the library that it needs, a space and its pickle; the contents
    LARGE = 4  # a buffer that is a large string, bytes or bytearray: pickle's opcode for it, then the contents
    END = 5
    FAILED = 6  # the reason
    MANY = 7  # from here on BEGIN is not flushed, so it does not tell where a saver died
    DONE = 8  # the notes, one a line
    MESSAGE = 9  # between items, for the program round the save. A file has none.
    WALKING = 10  # anywhere: with a byte if the saver begins the step WALK, and empty once that is over


class Sink(Protocol):
    """`write` takes everything, as that of a buffered file does."""

    def write(self, data: Any, /) -> object: ...

    def flush(self) -> object: ...


class Source(Protocol):
    """Each gives less than was asked only at the end, as those of a buffered file do."""

    def read(self, size: int, /) -> bytes: ...

    def readinto(self, target: Any, /) -> int: ...


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


class Writer:
    def __init__(self, sink: Sink, progress: StepReporter) -> None:
        self.progress = progress
        self._sink = sink
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raises the sink's own failure again, so that it is never blamed on the variable that was under way."""
        if self._failure is not None:
            raise self._failure

    def write(self, record: Record, head: bytes = b"", contents: bytes | memoryview = b"") -> None:
        size = len(head) + len(contents)
        try:
            if size < _SMALL_BYTES:
                self._sink.write(_HEADER.pack(record, size) + head + contents)
                self.progress.tick(size)
                return
            self._sink.write(_HEADER.pack(record, size) + head)
            for start in range(0, len(contents), _STEP_BYTES):
                self._sink.write(part := memoryview(contents)[start : start + _STEP_BYTES])
                self.progress.tick(len(part))
        except BaseException as error:
            self._failure = error
            raise

    def flush(self) -> None:
        self._sink.flush()


class Reader:
    """Raises EOFError if the stream ends early."""

    def __init__(self, source: Source, progress: StepReporter) -> None:
        self.progress = progress
        self.is_saver_walking = False
        self._source = source

    def header(self) -> tuple[int, int]:
        """The next record's kind, and the size of what follows."""
        while len(data := self._source.read(_HEADER.size)) == _HEADER.size:
            record, size = _HEADER.unpack(data)
            if record != Record.WALKING:
                return record, size
            self.is_saver_walking = bool(self.read(size))
        raise EOFError

    def read(self, size: int) -> bytes:
        data = self._source.read(size)
        if len(data) < size:
            raise EOFError
        self.progress.tick(size)
        return data

    def read_into(self, target: memoryview) -> None:
        for start in range(0, len(target), _STEP_BYTES):
            part = target[start : start + _STEP_BYTES]
            if self._source.readinto(part) < len(part):
                raise EOFError
            self.progress.tick(len(part))

    def pass_over(self, size: int) -> None:
        for start in range(0, size, _STEP_BYTES):
            self.read(min(_STEP_BYTES, size - start))


class Outbox:
    """The file that the pickler writes to, and the way for buffers past it."""

    def __init__(self, writer: Writer) -> None:
        self.pickled_bytes = 0
        self._writer = writer
        self._buffers = 0
        self._large_opcode = b""

    def post(self, library: str, recipe: Recipe, contents: bytes | memoryview = b"") -> int:
        """Returns the buffer's number. The loader imports the library, follows the recipe, and fills the result."""
        head = f"{library} ".encode() + dumps(recipe, PROTOCOL)
        self._writer.write(Record.BUFFER, RECIPE_SIZE.pack(len(head)) + head, contents)
        self._buffers += 1
        return self._buffers - 1

    def write(self, data: Any) -> None:
        """The pickler hands over whole frames. A large string comes by itself, after a frame with its opcode added.

        The loader keeps an item's pickle until that has loaded, so such a string is taken out and made a buffer.
        """
        if self._large_opcode:
            opcode, self._large_opcode = self._large_opcode, b""
            self._writer.write(Record.LARGE, opcode, pickle.PickleBuffer(data).raw())
            data = pickle.BININT + self._buffers.to_bytes(4, "little") + pickle.BINPERSID
            self._buffers += 1
        elif size := _size_of_last_opcode(data):
            data, self._large_opcode = data[:-size], data[-size : 1 - size]
        self.pickled_bytes += len(data)
        self._writer.write(Record.PICKLE, b"", data)

    def abandon_item(self) -> None:
        self._large_opcode = b""


def _size_of_last_opcode(data: bytes) -> int:
    """Of one that follows the frame: a byte, and a length of four or eight. Under four bytes make no frame."""
    start = 2 if data.startswith(pickle.PROTO) else 0
    if data.startswith(pickle.FRAME, start):
        start += 9 + int.from_bytes(data[start + 1 : start + 9], "little")
    unframed = len(data) - start
    return 9 if unframed >= 9 else 5 if unframed >= 5 else 0
