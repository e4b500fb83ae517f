"""The packets that sender and receiver exchange.

    sender                                   receiver
    IMPORTS, with what imports depend on ->
                                         <-  IMPORTED
    SETTINGS                             ->
                                         <-  SURVEY of its modules
    SHARED containers                    ->
    for each change to a module, each variable and each late setting:
        BEGIN, (PICKLE | PARCEL)*, END   ->
                                         <-  VERDICT
        REWIND, if either side failed
    DONE

A parcel is a large object that travels beside the pickle, ahead of the opcode that asks for it. It is written from
where it lies and read into its final place, and no pickle memo keeps a second copy of it.
"""

import enum
import pickle
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from safe_torch.variables.steps import BETWEEN_STEPS, Step

# Bound now, because a patch to pickle may arrive in the middle of a move.
_dumps, _loads = pickle.dumps, pickle.loads
_HEADER = struct.Struct("<BQ")
_BUFFER_BYTES = 1 << 16
_STEP_BYTES = 8 << 20
_REPORT_BYTES = 32 << 20
_REPORT_SECONDS = 0.1


class Packet(enum.IntEnum):
    IMPORTS = enum.auto()
    IMPORTED = enum.auto()
    SETTINGS = enum.auto()
    SURVEY = enum.auto()
    SHARED = enum.auto()
    BEGIN = enum.auto()
    PICKLE = enum.auto()
    PARCEL = enum.auto()
    END = enum.auto()
    VERDICT = enum.auto()
    REWIND = enum.auto()
    DONE = enum.auto()


class Wire:
    """One end of the stream. It reports progress, since every byte passes through it."""

    def __init__(self, stream: socket.socket, progress: Callable[[Step, int], None]) -> None:
        self._stream = stream
        self._reader = stream.makefile("rb", _BUFFER_BYTES)
        self._unsent = bytearray()
        self._progress = progress
        self._step = BETWEEN_STEPS
        self._moved = self._reported_bytes = 0
        self._reported_at = 0.0
        self._failure: BaseException | None = None

    def close(self) -> None:
        """Leaves the socket open, for its owner to close."""
        self._reader.close()

    def check(self) -> None:
        """Raises the stream's own failure again, so that it is never blamed on the step that was under way."""
        if self._failure is not None:
            raise self._failure

    def work_on(self, step: Step) -> None:
        if step == self._step and self._reported_at:
            self.tick()
        else:
            self._step = step
            self._report()

    def has_input(self) -> bool:
        poller = select.poll()
        poller.register(self._stream, select.POLLIN)
        return bool(poller.poll(0))

    def tick(self, moved: int = 0) -> None:
        self._moved += moved
        if (
            self._moved - self._reported_bytes >= _REPORT_BYTES
            or time.monotonic() - self._reported_at > _REPORT_SECONDS
        ):
            self._report()

    def _report(self) -> None:
        self._reported_bytes, self._reported_at = self._moved, time.monotonic()
        self._guarded(self._progress, self._step, self._moved)

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except BaseException as error:
            self._failure = error
            raise

    def send_packet(self, packet: Packet, payload: memoryview) -> None:
        self._unsent += _HEADER.pack(packet, len(payload))
        self.send_bytes(payload)

    def send_message(self, packet: Packet, message: object) -> None:
        self.send_packet(packet, memoryview(_dumps(message, pickle.HIGHEST_PROTOCOL)))
        self.flush()

    def send_bytes(self, payload: memoryview) -> None:
        if len(payload) < _BUFFER_BYTES:
            self._unsent += payload
            if len(self._unsent) >= _BUFFER_BYTES:
                self.flush()
            self.tick(len(payload))
            return
        self.flush()
        for start in range(0, len(payload), _STEP_BYTES):
            step = payload[start : start + _STEP_BYTES]
            self._guarded(self._stream.sendall, step)
            self.tick(len(step))

    def flush(self) -> None:
        self._guarded(self._stream.sendall, self._unsent)
        self._unsent.clear()

    def receive_header(self) -> tuple[Packet, int]:
        packet, length = _HEADER.unpack(self.receive_bytes(_HEADER.size))
        return Packet(packet), length

    def receive_message(self) -> tuple[Packet, Any]:
        packet, length = self.receive_header()
        return packet, _loads(self.receive_bytes(length))

    def receive_bytes(self, length: int) -> bytearray:
        payload = bytearray(length)
        self.receive_into(memoryview(payload))
        return payload

    def receive_into(self, target: memoryview) -> None:
        for start in range(0, len(target), _STEP_BYTES):
            step = target[start : start + _STEP_BYTES]
            self._guarded(self._fill, step)
            self.tick(len(step))

    def skip(self, length: int) -> None:
        for start in range(0, length, _STEP_BYTES):
            self.receive_bytes(min(_STEP_BYTES, length - start))

    def _fill(self, target: memoryview) -> None:
        try:
            complete = self._reader.readinto(target) == len(target)
        except ConnectionResetError:
            complete = False
        if not complete:
            raise EOFError("the other process left before the move was complete")
