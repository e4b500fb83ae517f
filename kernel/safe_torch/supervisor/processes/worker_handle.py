"""The supervisor's hold on one worker."""

import contextlib
import itertools
import math
import os
import shutil
import tempfile

import zmq

from safe_torch.base import procfs
from safe_torch.evidence.waits import GilReader
from safe_torch.protocol import journal
from safe_torch.protocol.handles import RELAY_IDENTITY
from safe_torch.protocol.messages import CloseFiles, Listening, Promote, Ready, Start, ThreadStarted
from safe_torch.protocol.moves import Leave
from safe_torch.supervisor.processes.open_files import WorkersFiles
from safe_torch.supervisor.processes.process import Process, ProcessFailed

_LONGEST_FOLDER = 70  # a socket's whole path must fit in about 100 bytes
_generations = itertools.count(1)


class WorkerHandle:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.generation = next(_generations)
        self.gil: GilReader | None = None
        self.thread_names: dict[int, str] = {process.pid: "MainThread"}
        self.kernel_threads: set[int] = set()
        self.has_served = False
        self.debugs_failures = False  # %pdb was on when it started
        self.files_set_back: list[str] = []  # by its promotion
        self.is_leaving = False  # its kernel loop has ended in the ordinary way
        self.forking_since: float | None = None
        self.files = WorkersFiles()
        self._journal_memory = open(journal.create_memory(), "rb", buffering=0)  # noqa: SIM115
        self.journal = journal.JournalReader(self._journal_memory.fileno())
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._socket_folder = ""

    @property
    def pid(self) -> int:
        return self.process.pid

    def make_socket_folder(self) -> str:
        """Ours to remove, so that a worker that is killed cannot leave it behind."""
        for parent in (os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/var/tmp", "/dev/shm"):
            if parent and len(os.fsencode(os.path.abspath(parent))) <= _LONGEST_FOLDER:
                with contextlib.suppress(OSError):
                    self._socket_folder = tempfile.mkdtemp(prefix="safe-torch-", dir=os.path.abspath(parent))
                    return self._socket_folder
        raise OSError("no writable folder with a short path for the kernel's sockets; set TMPDIR to one")

    def order(self, order: Start | Promote) -> None:
        with self._journal_memory:
            self.process.send(order, [self._journal_memory.fileno()])

    async def connect(self, seconds: float = math.inf) -> None:
        for channel, endpoint in (await self.process.expect(Listening, seconds)).endpoints.items():
            self._sockets[channel] = zmq.Context.instance().socket(zmq.DEALER)
            socket = self._sockets[channel]
            socket.linger = socket.sndhwm = 0
            socket.routing_id = RELAY_IDENTITY + str(self.generation).encode()
            socket.connect(endpoint)
            socket.send(b"hello")

    async def until_ready(self, seconds: float = math.inf) -> Ready:
        ready = await self.process.expect(Ready, seconds)
        self.gil = GilReader(*ready.gil) if ready.gil else None
        self.debugs_failures, self.files_set_back = ready.debugs_failures, ready.files_set_back
        return ready

    def send(self, channel: str, frames: list[bytes]) -> None:
        if socket := self._sockets.get(channel):
            socket.send_multipart(frames, zmq.DONTWAIT)

    def skim_journal(self) -> None:
        """For a worker that is not yet ours to relay: drop what its imports print."""
        for entry in self.journal.read():
            if isinstance(entry, ThreadStarted):
                self.note_thread(entry)

    def note_thread(self, thread: ThreadStarted) -> None:
        if len(self.thread_names) % 1024 == 0:
            living = procfs.thread_ids(self.pid)
            self.thread_names = {number: self.thread_names[number] for number in living if number in self.thread_names}
        self.thread_names[thread.id] = thread.name
        if thread.is_kernel:
            self.kernel_threads.add(thread.id)
        else:
            self.kernel_threads.discard(thread.id)

    def thread_of(self, subshell: str | None) -> int:
        name = f"subshell-{subshell}"
        return next((number for number in self.kernel_threads if self.thread_names.get(number) == name), self.pid)

    def users_threads(self) -> list[int]:
        """Threads that user code or its libraries started."""
        others = (number for number in procfs.thread_ids(self.pid) if number not in {self.pid, *self.kernel_threads})
        return [n for n in others if (status := procfs.stat(self.pid, n)) and not status.name.startswith("ZMQbg")]

    async def see_off(self, order: Leave | CloseFiles | None, seconds: float) -> None:
        """For a healthy worker that waits to be replaced."""
        if order:
            self.process.send(order)
            with contextlib.suppress(ProcessFailed):  # It never replies: it ends, crashes or runs out of time.
                await self.process.receive(seconds)
        await self.end()

    async def end(self) -> None:
        await self.process.kill_and_wait()
        self._journal_memory.close()
        while self._sockets:
            self._sockets.popitem()[1].close()
        self.process.close_snapshot_links()
        if self._socket_folder:
            shutil.rmtree(self._socket_folder, ignore_errors=True)
