"""What a socket is bound and connected to, noted so that one like it can be made."""

import contextlib
import fcntl
import os
import socket
import stat
import struct
import sys
from dataclasses import dataclass, field

from safe_torch.base.procfs import Inode
from safe_torch.worker.descriptors import calls

_TCP_CLOSED, _TCP_ESTABLISHED = 7, 1
_UNSENT_BYTES = 0x894B  # SIOCOUTQNSD
_NETLINK_SOCK_DIAG, _DIAG_BY_FAMILY, _DIAG_SHOW_PEER, _DIAG_PEER = 4, 20, 4, 2
_CONNECT_SECONDS = 2
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"
_OPTIONS_OF_CONNECTIONS = {socket.SOL_SOCKET: "SO_RCVTIMEO SO_SNDTIMEO", socket.IPPROTO_TCP: "TCP_NODELAY"}
_OPTIONS = {
    socket.SOL_SOCKET: "SO_REUSEADDR SO_REUSEPORT SO_KEEPALIVE SO_BROADCAST SO_RCVTIMEO SO_SNDTIMEO SO_BINDTODEVICE",
    socket.IPPROTO_TCP: "TCP_NODELAY",
    socket.IPPROTO_IPV6: "IPV6_V6ONLY",
}


@dataclass
class Socket:
    family: int
    type: int
    address: bytes  # a sockaddr, as the system gave it
    peer_address: bytes
    options: dict[tuple[int, int], bytes] = field(default_factory=dict)
    is_listening: bool = False
    is_connection: bool = False  # to a peer that keeps state of its own
    is_at_rest: bool = True  # it has sent all that it was given, and neither side has begun to close it
    peer_inode: int = 0
    file: tuple[Inode, int] | None = None  # the inode and mode of the path that it is bound to

    @property
    def is_network(self) -> bool:
        return self.family in (socket.AF_INET, socket.AF_INET6)

    @property
    def path(self) -> bytes:
        return self.address[2:].partition(b"\0")[0] if self.family == socket.AF_UNIX else b""

    @property
    def is_bound(self) -> bool:
        """To a port, or to a name."""
        return any(self.address[2:4]) if self.is_network else len(self.address) > 2

    @property
    def route(self) -> tuple[bytes, bytes]:
        """The far end of a TCP connection has the same two, the other way round."""
        return _port_and_host(self.address), _port_and_host(self.peer_address)


def _port_and_host(address: bytes) -> bytes:
    is_ipv4 = int.from_bytes(address[:2], sys.byteorder) == socket.AF_INET
    return address[2:4] + (address[4:8] if is_ipv4 else address[8:24].removeprefix(_MAPPED_IPV4))


def describe(number: int) -> Socket:
    family, kind, is_listening = (
        int.from_bytes(calls.option(number, socket.SOL_SOCKET, name), sys.byteorder)
        for name in (socket.SO_DOMAIN, socket.SO_TYPE, socket.SO_ACCEPTCONN)
    )
    found = Socket(family, kind, calls.own_address(number), calls.peer_address(number), is_listening=bool(is_listening))
    if found.is_listening:
        found.file = _file_at(found.path)
    elif family == socket.AF_UNIX and found.peer_address:
        found.is_connection, found.peer_inode = True, _peer_inode(os.fstat(number).st_ino)
    elif family == socket.AF_UNIX:
        found.file = _file_at(found.path)
    elif found.is_network and kind == socket.SOCK_STREAM:
        state = int.from_bytes(calls.option(number, socket.IPPROTO_TCP, socket.TCP_INFO)[:1])
        found.is_connection = state != _TCP_CLOSED
        found.is_at_rest = state == _TCP_ESTABLISHED and not any(fcntl.ioctl(number, _UNSENT_BYTES, bytes(4)))
    for level, names in (_OPTIONS_OF_CONNECTIONS if found.is_connection else _OPTIONS).items():
        for name in (getattr(socket, name) for name in names.split()):
            if any(value := calls.option(number, level, name)):
                found.options[level, name] = value
    return found


def _file_at(path: bytes) -> tuple[Inode, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return ((status.st_dev, status.st_ino), status.st_mode) if stat.S_ISSOCK(status.st_mode) else None


def _peer_inode(inode: int) -> int:
    """From unix_diag, as `ss` gets it. Zero if the peer is gone or the system will not say."""
    question = struct.pack("BBHIIIii", socket.AF_UNIX, 0, 0, 0, inode, _DIAG_SHOW_PEER, -1, -1)
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as diag:
        diag.send(struct.pack("IHHII", 16 + len(question), _DIAG_BY_FAMILY, 1, 0, 0) + question)
        answer = diag.recv(4096, socket.MSG_DONTWAIT)
        attributes = answer[32:] if struct.unpack_from("IH", answer)[1] == _DIAG_BY_FAMILY else b""
        while attributes:
            size, kind = struct.unpack_from("HH", attributes)
            if kind == _DIAG_PEER:
                return struct.unpack_from("I", attributes, 4)[0]
            attributes = attributes[(size + 3) & ~3 :]
    return 0


def set_options(number: int, old: Socket) -> None:
    for (level, name), value in old.options.items():
        calls.call("setsockopt", number, level, name, value, len(value))


def make_like(old: Socket) -> int:
    """For one that is no connection: a listener, a datagram socket, or one that has not been used yet."""
    if old.type == socket.SOCK_RAW or not (old.is_network or old.family == socket.AF_UNIX):
        raise OSError("its state is not known")
    with socket.socket(old.family, old.type) as new:
        set_options(new.fileno(), old)
        if old.path:
            _bind_to_path(new.fileno(), old)
        elif old.is_bound:
            calls.call("bind", new.fileno(), old.address, len(old.address))
        if old.is_listening:
            new.listen(socket.SOMAXCONN)
        elif old.peer_address:
            calls.call("connect", new.fileno(), old.peer_address, len(old.peer_address))
        return new.detach()


def _bind_to_path(number: int, old: Socket) -> None:
    """The dead worker's socket file is in the way. It is removed only if it is still that one, and nobody answers."""
    if old.file is None:
        raise OSError("its path was gone")
    if _file_at(old.path) == old.file:
        with socket.socket(socket.AF_UNIX, old.type) as caller:
            caller.setblocking(False)
            try:
                caller.connect(old.path)
            except ConnectionRefusedError:
                os.unlink(old.path)
    mode = stat.S_IMODE(old.file[1])
    os.fchmod(number, mode)  # so that the new file is never more open than the old one
    calls.call("bind", number, old.address, len(old.address))
    os.chmod(old.path, mode)


def loopback_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as caller:
        listener.settimeout(_CONNECT_SECONDS)
        caller.settimeout(_CONNECT_SECONDS)
        caller.connect(listener.getsockname())
        while True:
            accepted, address = listener.accept()
            if address == caller.getsockname():
                return caller.dup(), accepted
            accepted.close()
