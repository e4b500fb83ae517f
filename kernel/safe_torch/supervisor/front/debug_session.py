"""The front end believes that its debugger is still attached. Make that true of each new worker."""

import asyncio
from typing import Any

from jupyter_client.session import Session

from safe_torch.supervisor.front.ledger import Request
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.processes.worker_handle import WorkerHandle

_SETUP = ("initialize", "attach", "setBreakpoints", "setExceptionBreakpoints")


def is_debugger_setup(request: Request) -> bool:
    return request.kind == "debug_request" and request.content.get("command") in _SETUP


class DebugSession:
    def __init__(self, session: Session, publisher: Publisher, notices: Notices, timeout: float) -> None:
        self._session, self._publisher, self._notices, self._timeout = session, publisher, notices, timeout
        self._setup: dict[tuple[str, str], dict[str, Any]] = {}
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self._paused_thread: int | None = None

    def is_paused(self) -> bool:
        return self._paused_thread is not None

    def note_request(self, request: Request) -> None:
        if request.kind != "debug_request":
            return
        command = request.content.get("command")
        if command == "disconnect":
            self._setup.clear()
            self._paused_thread = None
        elif command in _SETUP:
            self._setup[command, str(request.content.get("arguments", {}).get("source"))] = request.content

    def note_event(self, event: dict[str, Any]) -> None:
        if event.get("event") == "stopped":
            self._paused_thread = event["body"].get("threadId", 0)
        elif event.get("event") == "continued":
            self._paused_thread = None

    def note_reply(self, request_id: str) -> None:
        if reply := self._awaited.pop(request_id, None):
            reply.set_result(None)

    async def replay(self, worker: WorkerHandle) -> None:
        if self.is_paused():
            body = {"threadId": self._paused_thread, "allThreadsContinued": True}
            self._publisher.publish("debug_event", {"seq": 0, "type": "event", "event": "continued", "body": body}, {})
            self._paused_thread = None
        for content in list(self._setup.values()):
            message = self._session.msg("debug_request", content)
            reply = self._awaited[message["msg_id"]] = asyncio.get_running_loop().create_future()
            worker.send("control", self._session.serialize(message, b"supervisor"))
            outcomes: list[asyncio.Future[Any]] = [reply, worker.process.exited]
            await asyncio.wait(outcomes, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                self._notices.say_in_next_cell("The debugger did not come back. Turn it off and on again.")
                return
