"""Makes pipes and sockets again, where no other process has a part in their state, and dead ends for the rest."""

import contextlib
import fcntl
import os
import select
import socket
from collections import defaultdict
from collections.abc import Iterable

from safe_torch.base.procfs import inode_of
from safe_torch.worker.descriptors import sockets
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind
from safe_torch.worker.descriptors.relatives import Relatives

_ROOM = 1 << 21

Copies = list[Descriptor]  # of one pipe, or of one socket


def rebuild(entries: list[Descriptor], relatives: Relatives) -> None:
    """Marks as dead what it cannot make."""
    for entry in entries:
        if entry.kind in (Kind.PIPE, Kind.SOCKET, Kind.TERMINAL, Kind.DEVICE):
            entry.is_dead = True
    for copies in _by_inode(entry for entry in entries if entry.path.startswith("pipe:")).values():
        with contextlib.suppress(OSError):
            _rebuild_pipe(copies, relatives)
    by_inode = _by_inode(entry for entry in entries if entry.socket)
    described = [(copies, old) for copies in by_inode.values() if (old := copies[0].socket)]
    by_route = {old.route: copies for copies, old in described if old.is_network and old.is_connection}
    for copies, old in described:
        with contextlib.suppress(OSError):
            if not old.is_connection:
                _rebuild_alone(copies, old, relatives)
    for copies, old in described:  # after the listeners, one of whose ports a new connection might take
        peers = by_route.get((old.route[1], old.route[0])) if old.is_network else by_inode.get(old.peer_inode)
        with contextlib.suppress(OSError):
            if old.is_connection and peers and copies[0].number < peers[0].number:
                _rebuild_pair(copies, peers, relatives)


def _by_inode(entries: Iterable[Descriptor]) -> dict[int, Copies]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.status.st_ino].append(entry)
    return groups


def _is_private(ends: Copies, relatives: Relatives) -> bool:
    """Every forked child inherits an event loop's channels, which never block. Any other may be meant for it."""
    return all(end.flags & os.O_NONBLOCK for end in ends) or not any(map(relatives.hold, ends))


def _install(copies: Copies, new: int) -> None:
    for entry in copies:
        entry.replace_with(os.dup(new))
        entry.is_dead = False


def _rebuild_pipe(copies: Copies, relatives: Relatives) -> None:
    readers, writers = [end for end in copies if not end.writes], [end for end in copies if not end.reads]
    if not readers or (unread := readers[0].unread) is None:
        return
    if not (readers[0].has_ended or (writers and _is_private(copies, relatives))):
        return
    reader, writer = os.pipe()
    try:
        if len(unread) > fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, len(unread))
        os.write(writer, unread)
        _install(readers, reader)
        _install(writers, writer)
    finally:
        os.close(reader)
        os.close(writer)


def _rebuild_alone(copies: Copies, old: sockets.Socket, relatives: Relatives) -> None:
    def is_the_one(number: int) -> bool:
        found = sockets.describe(number)
        return (found.type, found.address, found.is_connection) == (old.type, old.address, False)

    if old.is_bound and relatives.take_back(copies[0], is_the_one):
        _install(copies, copies[0].number)
        return
    new = sockets.make_like(old)
    _install(copies, new)
    os.close(new)


def _rebuild_pair(near: Copies, far: Copies, relatives: Relatives) -> None:
    old, other = near[0].socket, far[0].socket
    assert old and other
    if not (old.is_at_rest and other.is_at_rest):
        return
    # A connection to the process's own port was not made for a child, whoever inherited it.
    if not (old.is_network or _is_private(near + far, relatives)):
        return
    for unread in (near[0].unread, far[0].unread):
        if unread is None or (unread and old.type != socket.SOCK_STREAM):  # only the first datagram can be seen
            return
    one, two = sockets.loopback_pair() if old.is_network else socket.socketpair(type=old.type)
    with one, two:
        for copies, opposite in ((near, two), (far, one)):
            if unread := copies[0].unread:
                opposite.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM)
                opposite.setblocking(False)
                opposite.sendall(unread)
        for copies, new, like in ((near, one, old), (far, two, other)):
            sockets.set_options(new.fileno(), like)
            _install(copies, new.fileno())


def install_dead_ends(entries: list[Descriptor]) -> None:
    """In the place of whatever could not come back. Reading and writing fail at once."""
    for entry in entries:
        if entry.is_dead:
            _install_dead_end(entry)


def _install_dead_end(entry: Descriptor) -> None:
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
