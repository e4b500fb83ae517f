"""What stands in for a descriptor that cannot come back. Reading and writing fail at once."""

import contextlib
import select
import socket

from safe_torch.base.procfs import inode_of
from safe_torch.worker.descriptors import sockets
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind


def install(entry: Descriptor) -> None:
    stand_in: socket.socket | select.epoll
    if entry.socket and entry.socket.is_connection:
        stand_in = _closed_connection(entry.socket.is_network)
    elif entry.kind in (Kind.PIPE, Kind.TERMINAL):
        stand_in = _reset_connection()
    else:
        stand_in = _never_ready()
    with stand_in:
        entry.become(stand_in.fileno())
    entry.stand_in = inode_of(entry.number)


def _closed_connection(is_network: bool) -> socket.socket:
    """Of the same kind, because libraries ask a socket for its port and set TCP's options on it."""
    pair = None
    if is_network:
        with contextlib.suppress(OSError):
            pair = sockets.loopback_pair()
    end, peer = pair or socket.socketpair()
    peer.close()
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    return end


def _reset_connection() -> socket.socket:
    """The peer closes with a byte unread, so a read raises. A quiet end would pass for the whole of the output."""
    end, peer = socket.socketpair()
    with peer:
        end.send(b".")
    return end


def _never_ready() -> "select.epoll":
    """Whoever waits on a listener or a device expects no end, and would spin on one."""
    return select.epoll()
