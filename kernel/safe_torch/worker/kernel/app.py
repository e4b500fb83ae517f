"""ipykernel's application, listening only to the supervisor."""

import atexit
import contextlib
import io
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

import zmq
from ipykernel.kernelapp import IPKernelApp

from safe_torch.base import secrets
from safe_torch.base.procfs import own_descriptors, thread_ids
from safe_torch.protocol.link import LinkToSupervisor
from safe_torch.protocol.messages import Listening, Start
from safe_torch.worker.kernel import internals
from safe_torch.worker.kernel.output import JournalPublisher, JournalStream, RelayedSession

_CHANNELS = ("shell", "stdin", "control", "iopub")


class _ServersLog(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(secrets.mask(text))
        return len(text)


class WorkerApp(IPKernelApp):
    shell: Any
    link: LinkToSupervisor
    order: Start
    socket_folder: str
    terminal: TextIO
    socket_descriptors: set[int]  # opened for the kernel's sockets and their threads
    socket_threads: set[int]

    @classmethod
    def for_order(cls, order: Start, link: LinkToSupervisor, terminal: int) -> "WorkerApp":
        app = cls.instance()
        app.order, app.link, app.socket_folder = order, link, order.session_info.socket_folder
        app.terminal = _ServersLog(open(terminal, "wb", closefd=False), line_buffering=True)  # noqa: SIM115
        app.initialize()
        return app

    def init_connection_file(self) -> None:
        # The public file and ports, so that %connect_info and second clients reach the supervisor.
        self.connection_file = self.order.connection_file
        self.session = RelayedSession(parent=self, session=self.order.session)
        self.load_connection_info(cast(Any, self.order.connection))
        self.capture_fd_output = False
        if self.outstream_class == "ipykernel.iostream.OutStream":
            self.outstream_class = f"{JournalStream.__module__}.{JournalStream.__name__}"
        for handler in self.log.handlers:
            if type(handler) is logging.StreamHandler:
                handler.setStream(self.terminal)

    def write_connection_file(self, **_: Any) -> None:
        """The supervisor owns the file."""

    def init_poller(self) -> None:
        """The supervisor watches Jupyter."""

    def init_heartbeat(self) -> None:
        """The supervisor answers the heartbeat."""

    def log_connection_info(self) -> None:
        with _replaced(sys, __stdout__=self.terminal):
            super().log_connection_info()

    def init_io(self) -> None:
        # With quiet=False ipykernel echoes to these, which would come back into the cell.
        with _replaced(sys, __stdout__=self.terminal, __stderr__=self.terminal):
            super().init_io()

    def init_extensions(self) -> None:
        if not self.order.awaits_move:
            super().init_extensions()

    def init_code(self) -> None:
        """Start-up files and lines have run once. What they made arrives with the move."""
        if not self.order.awaits_move:
            super().init_code()

    def patch_io(self) -> None:
        """faulthandler needs no patch: our streams have real descriptors."""

    def init_sockets(self, start_publisher: bool = True) -> None:
        """The socket files last only until the supervisor has connected.

        No thread of the user's may be running: whatever it opened meanwhile would be taken for ours.
        """
        before, threads_before = own_descriptors(), set(thread_ids(os.getpid()))
        folder = self.socket_folder
        ports = {f"{channel}_port": number for number, channel in enumerate(_CHANNELS, 1)}
        address = os.path.join(folder, "k")
        try:
            with _replaced(self, transport="ipc", ip=address, **ports, **internals.without_encryption(self)):
                atexit.unregister(self.close)
                super().init_sockets()
            endpoints = {channel: f"ipc://{address}-{ports[f'{channel}_port']}" for channel in _CHANNELS[:3]}
            self.link.send(Listening(endpoints))
            for channel in endpoints:
                getattr(self, f"{channel}_socket").recv_multipart()  # the supervisor's greeting
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self.socket_descriptors = own_descriptors() - before
        self.socket_threads = set(thread_ids(os.getpid())) - threads_before
        if start_publisher:
            self.iopub_thread.start()

    def init_iopub(self, context: zmq.Context[Any]) -> None:
        if self.iopub_thread is None:
            self.configure_tornado_logger()
            self.iopub_thread = JournalPublisher.__new__(JournalPublisher)
        # After a promotion the same object starts afresh: streams and comms everywhere refer to it.
        JournalPublisher.__init__(self.iopub_thread, context.socket(zmq.PUB))
        atexit.unregister(self.iopub_thread.stop)
        self.iopub_socket = self.iopub_thread.background_socket


@contextlib.contextmanager
def _replaced(owner: object, **values: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
