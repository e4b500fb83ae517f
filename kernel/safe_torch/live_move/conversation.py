"""What the two ends of a live move say to each other, round the one-way stream of `variables`.

sender                                          receiver
the library stage's own messages          <->
for what comes before the variables, for the variables, and for what comes after them:
    Round, and a stream of items           ->
                                          <-    RoundResult
Summary                                    ->
"""

import contextlib
import select
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from safe_torch.protocol.steps import Step, StepReporter
from safe_torch.variables.load import FailedItem
from safe_torch.variables.stream import PROTOCOL, Reader, Record, Source, Writer, dumps, loads

_BUFFER_BYTES = 1 << 16
_Message = TypeVar("_Message")

Call = tuple[Callable[..., object], tuple[Any, ...]]


@dataclass
class Item:
    """A call for the receiver to make. It shares objects with the variables, and with every other item."""

    step: Step
    call: Call
    # Given the reason. It may return items to send in its place.
    on_failure: Callable[[str], "Iterable[Item] | None"]


class Round(NamedTuple):
    is_final: bool  # no more variables will come, so an item that misses a global has failed


class RoundResult(NamedTuple):
    failures: list[FailedItem]
    clean_ups: list[int]  # the sender's ids of the finalizers that have arrived so far


class Summary(NamedTuple):
    lost: dict[str, str]  # by variable, why
    lost_otherwise: list[str]
    notes: list[str]
    device_state: dict[str, Any]


class Conversation:
    """One end. It raises EOFError or OSError once the other has left."""

    def __init__(self, stream: socket.socket, progress: StepReporter) -> None:
        self._stream = stream
        self._sink, self._source = stream.makefile("wb", _BUFFER_BYTES), stream.makefile("rb", _BUFFER_BYTES)
        self.progress, self.work_on, self.tick = progress, progress.work_on, progress.tick
        self.writer, self.reader = Writer(self._sink, progress), Reader(cast(Source, self._source), progress)

    def close(self) -> None:
        """Leaves the socket open, for its owner to close."""
        self._source.close()
        with contextlib.suppress(ConnectionError):  # The failure that left something unsent is on its way up.
            self._sink.close()

    def send(self, message: object) -> None:
        """A message is an instance of a class that both ends can import, and holds plain data."""
        self.writer.write(Record.MESSAGE, b"", dumps(message, PROTOCOL))
        self.writer.flush()

    def receive(self, *expected: type[_Message]) -> _Message:
        record, size = self.reader.header()
        message = loads(self.reader.read(size)) if record == Record.MESSAGE else None
        if not isinstance(message, expected):
            raise TypeError(f"{type(message).__name__} came in place of {expected[0].__name__}")
        return message

    def has_input(self) -> bool:
        poller = select.poll()
        poller.register(self._stream, select.POLLIN)
        return bool(poller.poll(0))
