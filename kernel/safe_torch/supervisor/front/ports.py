"""The five sockets that front ends connect to."""

import argparse
import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.connect import ConnectionFileMixin
from jupyter_core.paths import jupyter_runtime_dir
from tornado.ioloop import IOLoop
from zmq.eventloop.zmqstream import ZMQStream

from safe_torch.supervisor.front.presence import Presence

BACKLOG = 200_000  # messages held for a slow reader; zmq's default of 1,000 drops most of a flood
_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.XPUB, "hb": zmq.ROUTER}


class Connection(ConnectionFileMixin):
    """The connection file. As with the stock kernel, one that does not exist yet is written."""

    secret_key = public_key = b""

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "Connection":
        parser = argparse.ArgumentParser(prog="safe-torch", add_help=False, allow_abbrev=False)
        parser.add_argument("-f", "--f", dest="connection_file", required=True)
        for name in ("ip", "transport"):
            parser.add_argument(f"--{name}")
        for channel in _KINDS:
            parser.add_argument(f"--{channel}", dest=f"{channel}_port", type=int)
        given = {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value}
        path = Path(given.pop("connection_file"))
        if not path.exists() and path.name == str(path):
            path = Path(jupyter_runtime_dir(), path)
        connection = cls(connection_file=os.path.abspath(path), **given)
        if path.exists():
            connection.load_connection_file()
        return connection

    def load_connection_info(self, info: Any) -> None:
        """jupyter_client before 8.9 does not read the keys, though a newer server may have written them."""
        super().load_connection_info(info)
        self.secret_key, self.public_key = (info.get(f"curve_{kind}key", "").encode() for kind in ("secret", "public"))

    def details(self) -> dict[str, Any]:
        info = self.get_connection_info().items()
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in info}

    def bind(self, socket: zmq.Socket[bytes], channel: str) -> None:
        if self.secret_key:
            socket.curve_secretkey, socket.curve_publickey = self.secret_key, self.public_key
            socket.curve_server = True
        port = getattr(self, f"{channel}_port")
        if self.transport == "ipc":
            port = port or next(n for n in range(1, 1 << 16) if not os.path.exists(f"{self.ip}-{n}"))
            socket.bind(f"ipc://{self.ip}-{port}")
        elif port:
            socket.bind(f"tcp://{self.ip}:{port}")
        else:
            port = socket.bind_to_random_port(f"tcp://{self.ip}")
        setattr(self, f"{channel}_port", port)

    def record_ports(self) -> None:
        path = Path(self.connection_file)
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.write_connection_file()
        elif any(not (known := json.loads(path.read_bytes())).get(f"{channel}_port") for channel in _KINDS):
            path.write_text(json.dumps({**known, **self.details()}))


class Ports:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._streams: dict[str, ZMQStream] = {}
        for channel, kind in _KINDS.items():
            socket = self._context.socket(kind)
            socket.linger, socket.sndhwm = 1000, BACKLOG
            socket.set(zmq.XPUB_VERBOSE if kind == zmq.XPUB else zmq.ROUTER_HANDOVER, 1)
            connection.bind(socket, channel)
            if channel == "hb":
                threading.Thread(target=_echo, args=[socket], name="heartbeat", daemon=True).start()
            else:
                self._streams[channel] = ZMQStream(socket)
        self.presence = Presence(self._streams["shell"].socket)
        connection.record_ports()

    def listen(self, on_message: Callable[[str, list[bytes]], None]) -> None:
        def take(channel: str, frames: list[zmq.Frame]) -> None:
            if channel == "shell":
                self.presence.heard(frames)
            on_message(channel, [frame.bytes for frame in frames])

        for channel, stream in self._streams.items():
            stream.on_recv(functools.partial(take, channel), copy=False)

    def send(self, channel: str, frames: Sequence[bytes]) -> None:
        """At once, where ZMQStream would queue one message for each turn of the loop."""
        stream = self._streams[channel]
        stream.socket.send_multipart(frames)
        if int(stream.socket.events) & zmq.POLLIN:
            IOLoop.current().add_callback(self._receive, stream)  # the send may have used up its wake-up

    def _receive(self, stream: ZMQStream) -> None:
        if not stream.closed():
            stream.flush(zmq.POLLIN)

    def close(self) -> None:
        self.presence.close()
        for stream in self._streams.values():
            stream.close()
        self._context.term()
        if self._connection.transport == "ipc":
            self._connection.cleanup_ipc_files()
        self._connection.cleanup_connection_file()  # only if we wrote it


def _echo(socket: zmq.Socket[bytes]) -> None:
    with socket, contextlib.suppress(zmq.ContextTerminated):
        zmq.proxy(socket, socket)
