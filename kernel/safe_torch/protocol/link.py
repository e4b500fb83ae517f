"""Orders and replies between the supervisor and one of its processes.

A message is one line that opens with the number of descriptors sent with it, so that none can be taken for another
message's.
"""

import os
import socket
from collections import deque
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from safe_torch.protocol import messages
from safe_torch.protocol.messages import Order, Reply

Outgoing = TypeVar("Outgoing", bound=messages.Message)
Incoming = TypeVar("Incoming")
T = TypeVar("T")


class Delivery(NamedTuple, Generic[T]):
    message: T
    descriptors: list[int]


def descriptor_pair() -> tuple[int, int]:
    one, other = socket.socketpair()
    return one.detach(), other.detach()


class _Link(Generic[Outgoing, Incoming]):
    _decode: ClassVar[messages.Decoder[Incoming]]

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.settimeout(None)  # user code may have set a default
        self._descriptors: deque[int] = deque()
        self._unread = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Outgoing, descriptors: Sequence[int] = ()) -> None:
        line = b"%d %b\n" % (len(descriptors), messages.encode(message))
        sent = socket.send_fds(self.socket, [line], descriptors) if descriptors else 0
        if sent < len(line):
            self.socket.sendall(line[sent:])

    def receive(self) -> Delivery[Incoming]:
        """Raises EOFError once the other side is gone."""
        while (delivery := self.next_buffered()) is None:
            self.fill()
        return delivery

    def expect(self, kind: type[T]) -> Delivery[T]:
        message, descriptors = self.receive()
        if not isinstance(message, kind):
            raise ValueError(f"expected {kind.__name__}, not {type(message).__name__}")
        return Delivery(message, descriptors)

    def fill(self) -> None:
        try:
            self.socket.recv(1, socket.MSG_PEEK)  # waits with no buffer, which a rollback would leak with this thread
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 8)
        except ConnectionError:
            raise EOFError from None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors.extend(descriptors)
        if not data:
            raise EOFError
        self._unread += data

    def next_buffered(self) -> Delivery[Incoming] | None:
        """Raises ValueError if the link can no longer be trusted."""
        end = self._unread.find(b"\n")
        if end < 0:
            return None
        count, _, body = self._unread[:end].partition(b" ")
        del self._unread[: end + 1]
        message = self._decode(body)
        if int(count) > len(self._descriptors):
            raise ValueError(f"the descriptors of a {type(message).__name__} did not arrive")
        return Delivery(message, [self._descriptors.popleft() for _ in range(int(count))])

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


class LinkToProcess(_Link[Order, Reply]):
    _decode = messages.decode_reply


class LinkToSupervisor(_Link[Reply, Order]):
    _decode = messages.decode_order
