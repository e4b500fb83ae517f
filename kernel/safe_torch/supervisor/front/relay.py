"""Passes all that the worker says on to front ends, and keeps the ledger true as it does so."""

import asyncio
import json
from typing import Any

from safe_torch.protocol import journal
from safe_torch.protocol.messages import Event
from safe_torch.supervisor.front.child_output import ChildOutput
from safe_torch.supervisor.front.ledger import DELIMITER, Ledger, Request
from safe_torch.supervisor.front.native_output import NativeOutput, Tail
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.lifecycle import Lifecycle
from safe_torch.supervisor.processes.spawning import Pipes
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.tasks import Hook, internal_error

_UNHURRIED_SECONDS = 0.05
_REPLIES_READ = ("execute_reply", "create_subshell_reply", "delete_subshell_reply", "input_request")
_OUTPUTS_READ = ("status", "execute_input", "error", "debug_event")

Content = dict[str, Any]


class Relay:
    def __init__(self, pipes: Pipes, ledger: Ledger, publisher: Publisher, lifecycle: Lifecycle) -> None:
        self._doorbell, self._ledger, self._publisher, self._lifecycle = pipes.doorbell, ledger, publisher, lifecycle
        self.native = NativeOutput(pipes.stdout, pipes.stderr)
        self._children = ChildOutput(pipes.child_messages, publisher)
        self.printed = Tail()
        self._last_parent: Content = {}
        self._announced_start = False
        self._timer: asyncio.TimerHandle | None = None

        self.on_event: Hook[[WorkerHandle, Event]] = Hook()
        self.on_cell_began: Hook[[Request]] = Hook()
        self.on_exception: Hook[[Request, Content]] = Hook()
        self.on_reply: Hook[[Request, Content]] = Hook()  # the content is read only for _REPLIES_READ
        self.on_reply_to_us: Hook[[str]] = Hook()  # with the id of a request that is not in the ledger
        self.on_finished: Hook[[Request]] = Hook()
        self.on_debug_event: Hook[[Content]] = Hook()
        self.on_comm_output: Hook[[str]] = Hook()
        self.on_native_text: Hook[[str]] = Hook()

        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(pipes.doorbell.read_end, self._answer_doorbell)
        self._loop.add_reader(pipes.child_messages, self._pump_children)
        for pipe in self.native.pipes.values():
            self._loop.add_reader(pipe.read_end, self.pump)

    def take_on(self, worker: WorkerHandle | None) -> None:
        """From now on, listen to this worker alone."""
        self._lifecycle.worker = worker
        self.pump()

    def _answer_doorbell(self) -> None:
        if journal.RING_NOW in self._doorbell.read():
            self.pump()
            self._publisher.flush()
        else:
            self._pump_soon()

    def _pump_soon(self) -> None:
        self._timer = self._timer or self._loop.call_later(_UNHURRIED_SECONDS, self._pump_now)

    def _pump_now(self) -> None:
        self._timer = None
        self.pump()

    def pump(self) -> None:
        """The worker writes to the journal only while its native pipes are empty. So whatever is in the journal
        once a pipe is seen to hold something is older than that."""
        waiting, worker = self.native.waiting(), self._lifecycle.worker
        if worker and (entries := worker.journal.read()):
            for entry in entries:
                try:
                    self._handle(worker, entry)
                except Exception as error:
                    internal_error(error)
            self._pump_soon()  # the worker rings for text only when it finds the journal empty
        self._read_native(waiting)

    def _read_native(self, streams: list[str]) -> None:
        for stream in streams:
            text, request = self.native.read(stream), self._ledger.foreground()
            if text and (parent := request.header if request else self._last_parent):
                self._publisher.text(stream, parent, text)
            self.on_native_text(text)

    def _handle(self, worker: WorkerHandle, entry: journal.Entry) -> None:
        match entry:
            case journal.Text(stream, parent, text):
                self.printed.add(text)
                self._publisher.text(stream, parent, text)
            case journal.JupyterMessage(channel, frames):
                header, parent_header, _, content = frames[frames.index(DELIMITER) + 2 :][:4]
                kind, parent_id = json.loads(header)["msg_type"], json.loads(parent_header).get("msg_id")
                is_read = kind in _OUTPUTS_READ or kind in _REPLIES_READ
                details = json.loads(content.decode(errors="replace")) if is_read else {}
                request = self._ledger.get(parent_id)
                if channel == "iopub":
                    self._relay_output(kind, request, details, frames)
                elif request:
                    self._relay_reply(channel, request, details, frames)
                else:
                    self.on_reply_to_us(parent_id)
                    self._publisher.forward("stdin" if channel == "stdin" else "shell", frames)
            case _:
                self.on_event(worker, entry)

    def _relay_output(self, kind: str, request: Request | None, content: Content, frames: list[bytes]) -> None:
        if kind == "status":
            self._relay_status(content["execution_state"], request, frames)
            return
        self._publisher.forward("iopub", frames)
        if kind == "execute_input" and request:
            request.count = content["execution_count"]
            self.on_cell_began(request)
        elif kind == "error" and request:
            self.on_exception(request, content)
        elif kind == "debug_event":
            self.on_debug_event(content)
        else:
            self._publisher.count_output(0)
            if frames[0].startswith(b"comm-"):
                self.on_comm_output(frames[0].removeprefix(b"comm-").decode(errors="replace"))

    def _relay_status(self, state: str, request: Request | None, frames: list[bytes]) -> None:
        if state == "starting":
            if self._announced_start:
                return
            self._announced_start = True
        elif request and state == "busy":
            self._ledger.start(request)
            if request.is_cell:
                self._last_parent = request.header
        elif request and request.withheld is not None:
            request.withheld.append(("iopub", frames))
            return
        elif request:
            self._read_native(self.native.waiting())
            self._children.forward_waiting()
            self.finish(request)
        self._publisher.forward("iopub", frames)

    def finish(self, request: Request) -> None:
        self.on_finished(request)
        self._ledger.close(request)

    def _relay_reply(self, channel: str, request: Request, content: Content, frames: list[bytes]) -> None:
        if channel == "stdin":
            request.input_request = content
            self._publisher.forward("stdin", frames)
            return
        if request.final_reply:
            self._publisher.reply(request, request.final_reply)
            return
        request.failed = content.get("status", "ok") != "ok"
        self.on_reply(request, content)
        if request.withheld is not None:
            request.withheld.append((request.channel, frames))
        else:
            request.replied = True
            self._publisher.forward(request.channel, frames)

    def _pump_children(self) -> None:
        self._children.forward_waiting(before_each=self.pump)  # the journal's entries are older, as in `pump`
