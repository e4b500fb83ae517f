"""What a child says to its caller. It waits until each message is dealt with, so that its text cannot overtake."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from typing import Any, NamedTuple

_LENGTH = struct.Struct("Q")


class Started(NamedTuple):
    """The function is about to run."""


class Finished(NamedTuple):
    """The outcome is in its file."""

    random_states: dict[str, Any]


class Shown(NamedTuple):
    method: str  # of IPython's display publisher
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class CommMessage(NamedTuple):
    """From a widget to the front end."""

    comm_id: str
    type: str
    keywords: dict[str, Any]


Message = Started | Finished | Shown | CommMessage


class ToCaller:
    def __init__(self, descriptor: int) -> None:
        self._socket, self._lock, self._pid = socket.socket(fileno=descriptor), threading.RLock(), os.getpid()
        self._socket.settimeout(None)

    @property
    def is_ours(self) -> bool:
        """Not so in a process that the call has forked."""
        return os.getpid() == self._pid

    def send(self, message: Message) -> None:
        data = pickle.dumps(message)
        with self._lock:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)
            if not self._socket.recv(1):
                os._exit(1)  # the caller has gone


class FromChild:
    """It never waits: the child may be parked in the middle of a message."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._received = descriptor, bytearray()

    def take(self, data: bytes) -> Message | None:
        self._received += data
        size = len(self._received) - _LENGTH.size
        if size < 0 or size < _LENGTH.unpack_from(self._received)[0]:
            return None
        message: Message = pickle.loads(self._received[_LENGTH.size :])
        self._received.clear()
        return message

    def let_go_on(self) -> None:
        with contextlib.suppress(ConnectionError):  # it has died, which is noticed elsewhere
            os.write(self.descriptor, b"!")
