"""Sends what the kernel says to the journal instead of through zmq, so that a crash loses none of it."""

import contextlib
import ctypes
import functools
import json
import os
import select
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from ipykernel.iostream import BackgroundSocket, IOPubThread, OutStream
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session

from safe_torch.base.linux import libc, libc_holding_gil
from safe_torch.base.procfs import inode_of
from safe_torch.protocol.handles import CHILD_TEXT, RELAY_IDENTITY, Handles
from safe_torch.protocol.journal import JournalWriter, pack_frames
from safe_torch.protocol.messages import Event

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_UNBUFFERED = 2
_LARGEST_DATAGRAM = 2000  # macOS allows little more
_BACKLOG_TIMEOUT = 0.05


class OutputWriter:
    """The process's one way out. Only the worker itself may write to the journal; forked children go round it."""

    journal: JournalWriter
    owner: int
    is_muted = False  # only what keeps widgets true gets through

    def __init__(self, handles: Handles) -> None:
        self._doorbell = handles.doorbell
        self._child_messages = handles.child_messages
        self._channel_inode = inode_of(handles.child_messages)
        # Copies, as in ipykernel: a tool that captures fd 1 may write what it gets to sys.stdout.fileno().
        self.stream_descriptors = {name: os.dup(number) for name, number in _DESCRIPTORS.items()}
        backlogs = (handles.stdout_backlog, handles.stderr_backlog, handles.child_backlog)
        polled = ctypes.create_string_buffer(b"".join(struct.pack("ihh", b, select.POLLIN, 0) for b in backlogs))
        self._has_backlog = functools.partial(libc_holding_gil.poll, polled, len(backlogs), 0)
        self._impatient_until = 0.0

    def take_over(self, memory: int) -> None:
        self.owner, self.journal = os.getpid(), JournalWriter(memory, self._doorbell)
        os.close(memory)

    def write_text(self, stream: str, parent: dict[str, Any], text: str) -> None:
        if os.getpid() != self.owner:
            header = json.dumps(parent, default=json_default).encode()
            self._send_from_child([CHILD_TEXT, stream.encode(), header, text.encode(errors="replace")])
            return
        if self.is_muted:
            return
        if text != "\n" and self._has_backlog():  # print() has just looked, for the line itself
            self._let_native_output_pass()
        self.journal.write_text(stream, parent, text)

    def write_message(self, channel: str, frames: Sequence[Any]) -> None:
        if os.getpid() != self.owner:
            self._send_from_child(frames)
            return
        if self.is_muted and not bytes(frames[0]).startswith(b"comm-"):
            return
        if self._has_backlog():
            self._let_native_output_pass()
        self.journal.write_message(channel, frames)

    def write_event(self, event: Event) -> None:
        if os.getpid() == self.owner:
            self.journal.write_event(event)

    def _let_native_output_pass(self) -> None:
        """Keeps Python's output behind earlier native output, unless that is an endless flood."""
        started = time.monotonic()
        while started > self._impatient_until and self._has_backlog():
            if time.monotonic() > started + _BACKLOG_TIMEOUT:
                self._impatient_until = started + 5
            libc_holding_gil.usleep(20)

    def _send_from_child(self, frames: Sequence[Any]) -> None:
        """One datagram, so that children cannot interleave. A large message travels in it as a file."""
        if inode_of(self._child_messages) != self._channel_inode:  # a daemon closes all its descriptors
            return
        payload = pack_frames(frames)
        with contextlib.suppress(OSError):
            if len(payload) <= _LARGEST_DATAGRAM:
                os.write(self._child_messages, payload)
                return
            with tempfile.TemporaryFile() as file, socket.socket(fileno=os.dup(self._child_messages)) as channel:
                channel.setblocking(True)
                file.write(payload)
                file.flush()
                socket.send_fds(channel, [b"file"], [file.fileno()])


class JournalStream(OutStream):
    writer: OutputWriter
    _has_hooks = False

    def write(self, string: str) -> int:
        if self._has_hooks or self.pub_thread is None or not isinstance(string, str):
            return super().write(string) or len(string)
        if self.echo is not None:
            self.echo.write(string)
        self.writer.write_text(self.name, self.parent_header, string)
        return len(string)

    def flush(self) -> None:
        if self._has_hooks:
            super().flush()
        self.writer.journal.flush()

    def register_hook(self, hook: Any) -> None:
        self._has_hooks = True  # hooks take whole messages, which only ipykernel's own path builds
        super().register_hook(hook)

    def fileno(self) -> int:
        return self.writer.stream_descriptors[self.name]


class JournalPublisher(IOPubThread):
    writer: OutputWriter

    def send_multipart(self, frames: Sequence[Any], *_: Any, **__: Any) -> None:
        self.writer.write_message("iopub", frames)


class _JournalSocket:
    def __init__(self, writer: OutputWriter, channel: str) -> None:
        self._writer, self._channel = writer, channel

    def send_multipart(self, frames: Sequence[Any], **_: Any) -> None:
        self._writer.write_message(self._channel, frames)


class _LocalIdentity(list[bytes]):
    """Of a request that the kernel sent to itself, as the debugger does."""


class RelayedSession(Session):
    """Hides the relay's identity from the kernel, and sends replies through the journal."""

    writer: OutputWriter

    def feed_identities(self, msg_list: Any, copy: bool = True) -> Any:
        identities, rest = super().feed_identities(msg_list, copy)
        if identities and identities[0].startswith(RELAY_IDENTITY):
            return identities[1:], rest
        return _LocalIdentity(identities), rest

    def send(
        self,
        stream: Any,
        msg_or_type: Any,
        content: Any = None,
        parent: Any = None,
        ident: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        self.pid = os.getpid()
        if self.pid != self.writer.owner:  # a forked child may display things, and say nothing else
            if msg_or_type == "status" or not isinstance(stream, JournalPublisher | BackgroundSocket):
                stream = None
        elif isinstance(msg_or_type, str) and type(ident) is list:
            if msg_or_type.endswith("_reply"):
                stream = _JournalSocket(self.writer, "reply")
            elif msg_or_type == "input_request":
                stream = _JournalSocket(self.writer, "stdin")
        return super().send(stream, msg_or_type, content, parent, ident, *arguments, **keywords)


def unbuffer_native_output() -> None:
    """C holds back what it prints to a pipe, and a crash would lose it."""
    name = "__stdoutp" if sys.platform == "darwin" else "stdout"
    with contextlib.suppress(ValueError):
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, name), None, _UNBUFFERED, ctypes.c_size_t(0))
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            stream.reconfigure(line_buffering=True)
