"""The file that the pickler writes and the unpickler reads, and the parcels that travel beside the pickle."""

import io
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

from safe_torch.variables.memory import memory_of
from safe_torch.variables.wire import Packet, Wire

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
_NO_CONTENTS = memoryview(b"")
_SIZE_BYTES = 8


class Outbox:
    """Stands for the receiver's `Inbox` wherever it appears in a pickle."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def write(self, data: Any) -> None:
        self._wire.send_packet(Packet.PICKLE, pickle.PickleBuffer(data).raw())

    def post(self, recipe: Recipe, contents: memoryview = _NO_CONTENTS) -> None:
        """The receiver follows the recipe, and fills the memory of the result with the contents."""
        self._wire.send_packet(Packet.PARCEL, memoryview(pickle.dumps(recipe, pickle.HIGHEST_PROTOCOL)))
        self._wire.send_bytes(memoryview(len(contents).to_bytes(_SIZE_BYTES)))
        self._wire.send_bytes(contents)


class Inbox:
    """Reads the packets of one item at a time, and never past its end."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._parcels: deque[Any] = deque()
        self._first = io.BytesIO()
        self._pickle_left = 0
        self._parcel_left = 0
        self._ended = False

    def take(self) -> Any:
        return self._parcels.popleft()

    def put_first(self, data: bytes) -> None:
        """Has this read before anything from the stream."""
        self._first = io.BytesIO(data)

    def read(self, length: int) -> bytes:
        data = bytearray(length)
        self.readinto(memoryview(data))
        return bytes(data)

    def readinto(self, target: memoryview) -> int:
        done = self._first.readinto(target)
        while done < len(target):
            while not self._pickle_left:
                if self._ended:
                    raise pickle.UnpicklingError("the sender gave up")
                self._next_packet(keep=True)
            step = min(self._pickle_left, len(target) - done)
            self._wire.receive_into(target[done : done + step])
            self._pickle_left -= step
            done += step
        return done

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            line += self.read(1)
        return line

    def finish_item(self) -> None:
        """Discards whatever was not read."""
        while not self._ended:
            self._wire.skip(self._pickle_left + self._parcel_left)
            self._pickle_left = self._parcel_left = 0
            self._next_packet(keep=False)
        self._ended = False
        self._parcels.clear()

    def _next_packet(self, keep: bool) -> None:
        packet, length = self._wire.receive_header()
        if packet is Packet.PICKLE:
            self._pickle_left = length
        elif packet is Packet.END:
            self._wire.skip(length)
            self._ended = True
        else:
            recipe = self._wire.receive_bytes(length)
            self._parcel_left = int.from_bytes(self._wire.receive_bytes(_SIZE_BYTES))
            if keep:
                self._open_parcel(*pickle.loads(recipe))

    def _open_parcel(self, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        parcel = make(*arguments)
        if self._parcel_left:
            self._wire.receive_into(memory_of(parcel)[: self._parcel_left])
            self._parcel_left = 0
        self._parcels.append(parcel)
