"""Every request that a front end has sent and that has not yet seen its idle status."""

import hmac
import json
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

DELIMITER = b"<IDS|MSG>"
_SIGNATURES_KEPT = 1 << 14

FrontEnd = Literal["lab", "vscode", ""]


class BadMessage(ValueError):
    pass


@dataclass(eq=False)
class Request:
    channel: str
    frames: list[bytes]
    identities: list[bytes]
    header: dict[str, Any]
    content: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    arrived: float = field(default_factory=time.time)
    sent: bool = False
    started: float | None = None
    replied: bool = False
    failed: bool = False
    count: int | None = None  # its execution count, once announced
    input_request: dict[str, Any] | None = None  # the content of one that is unanswered
    withheld: list[tuple[str, list[bytes]]] | None = None  # its reply and idle, while its worker is replaced
    final_reply: dict[str, Any] | None = None  # in place of the worker's, for a failed cell that is being debugged
    on_end: list[Callable[[], None]] = field(default_factory=list)  # called just before its idle

    @property
    def id(self) -> str:
        return self.header["msg_id"]

    @property
    def kind(self) -> str:
        return self.header["msg_type"]

    @property
    def client(self) -> str:
        """Each tab has its own, and a reload makes a new one."""
        return str(self.header.get("session"))

    @property
    def front_end(self) -> FrontEnd:
        """Told by what each adds to a cell's request. Notebook 7 counts as Lab."""
        if str(self.metadata.get("cellId")).startswith("vscode-"):
            return "vscode"
        return "lab" if "deletedCells" in self.metadata else ""

    @property
    def comm_id(self) -> str:
        """Of the widget that sent it."""
        return str(self.content.get("comm_id", "")) if self.kind == "comm_msg" else ""

    @property
    def awaits_input(self) -> bool:
        return self.input_request is not None

    @property
    def lane(self) -> tuple[str, Any]:
        """Requests in one lane run one after another."""
        return self.channel, self.subshell

    @property
    def subshell(self) -> str | None:
        return self.header.get("subshell_id")

    @property
    def is_execute(self) -> bool:
        return self.kind == "execute_request"

    @property
    def is_cell(self) -> bool:
        """An execute whose output someone sees."""
        return self.is_execute and not self.content.get("silent")

    @property
    def is_in_notebook(self) -> bool:
        """False for a front end's own query, whose output nobody sees."""
        return bool(self.content.get("store_history", True))

    @property
    def number(self) -> int | None:
        """Its N in In[N]. Blank cells and a front end's own queries are announced with a count that they do not use."""
        is_counted = self.is_in_notebook and str(self.content.get("code", "")).strip()
        return self.count if is_counted else None

    @property
    def stops_queue_on_error(self) -> bool:
        return self.is_cell and bool(self.content.get("stop_on_error", True))

    def end_notices(self) -> None:
        while self.on_end:
            self.on_end.pop()()


class Ledger:
    def __init__(self, sign: Callable[[list[bytes]], bytes]) -> None:
        self._sign = sign
        self._signatures: OrderedDict[bytes, None] = OrderedDict()
        self._open: dict[str, Request] = {}
        self._running: dict[tuple[str, Any], Request] = {}

    def verify(self, channel: str, frames: list[bytes]) -> Request:
        """Refuses whatever a worker would refuse; such a request would otherwise stay open for ever."""
        try:
            split = frames.index(DELIMITER)
            signature, *signed = frames[split + 1 : split + 6]
            if (expected := self._sign(signed)) and not hmac.compare_digest(signature, expected):
                raise BadMessage("its signature is wrong")
            header, parent, metadata, content = (json.loads(frame.decode(errors="replace")) for frame in signed)
            well_formed = all(isinstance(part, dict) for part in (header, parent, metadata, content))
            if not (well_formed and isinstance(header["msg_id"], str) and isinstance(header["msg_type"], str)):
                raise BadMessage("its parts have the wrong types")
            hash(header.get("subshell_id"))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadMessage(str(error) if isinstance(error, BadMessage) else f"it is malformed ({error!r})") from None
        if expected:
            if signature in self._signatures:
                raise BadMessage("it repeats an earlier message")
            self._signatures[signature] = None
            if len(self._signatures) > _SIGNATURES_KEPT:
                self._signatures.popitem(last=False)
        return Request(channel, frames, frames[:split], header, content, metadata)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._open.values()))

    def add(self, request: Request) -> None:
        self._open[request.id] = request

    def get(self, request_id: Any) -> Request | None:
        return self._open.get(request_id)

    def start(self, request: Request) -> None:
        if (previous := self._running.get(request.lane)) and previous is not request:
            self.close(previous)  # an interrupt can make ipykernel skip an idle
        request.started = time.monotonic()
        self._running[request.lane] = request

    def close(self, request: Request) -> None:
        self._open.pop(request.id, None)
        if self._running.get(request.lane) is request:
            del self._running[request.lane]
        request.end_notices()

    def take_back(self, request: Request) -> None:
        """To be sent again, to the next worker."""
        if self._running.get(request.lane) is request:
            del self._running[request.lane]
        request.sent, request.started = False, None

    def rewrite(self, request: Request, changes: dict[str, Any]) -> None:
        """Of what the worker will be sent. To us it stays the request that it was."""
        split = request.frames.index(DELIMITER)
        signed = [*request.frames[split + 2 : split + 5], json.dumps(request.content | changes).encode()]
        request.frames = [*request.frames[: split + 1], self._sign(signed), *signed]

    def withhold_main_cell(self) -> None:
        """Its worker is to be replaced when it ends, and the outcome belongs in its output."""
        if (cell := self._running.get(("shell", None))) and cell.withheld is None:
            cell.withheld = []

    def running(self) -> list[Request]:
        return list(self._running.values())

    def foreground(self) -> Request | None:
        """The running shell request that the user most likely has in mind: a cell first, the main shell first."""
        shell = (request for request in self._running.values() if request.channel == "shell")
        return min(shell, key=lambda request: (not request.is_execute, request.subshell is not None), default=None)

    def awaited(self) -> Request | None:
        """The foreground request, or else a cell that the worker has not managed to start."""
        return self.foreground() or next((r for r in self._open.values() if r.sent and r.is_execute), None)
