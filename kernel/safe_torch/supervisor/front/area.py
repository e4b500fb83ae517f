"""One request's output area, as a front end has it, so that what we put there can be seen.

JupyterLab draws a cell's first 50 outputs and hides the rest behind "Show more outputs". Nothing can be inserted among
them later. So a cell that gets that far is given one empty output, the slot, which repeats what we say below it.
"""

import asyncio
import json
import uuid

from safe_torch.report import flowing
from safe_torch.supervisor.front.ledger import FrontEnd, Request
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.front.widgets import Widgets

_DRAWN = 50
_SLOT_INDEX = _DRAWN - 3  # the server adds outputs of its own when it limits a flood
_KEYS_OF_ERRORS = ("error", "callback")
_MOST_KEPT_BYTES = 1 << 18

Bundle = dict[str, str]  # by MIME type
Output = list[str] | Bundle


def bundle(output: Output, front_end: FrontEnd) -> Bundle:
    if isinstance(output, dict):
        return output
    if not output:
        return {}
    plain = {"text/plain": "\n".join(output)}
    return plain | {"text/html": flowing.as_html(output)} if front_end == "lab" else plain


class Area:
    def __init__(self, request: Request, publisher: Publisher, widgets: Widgets) -> None:
        self.header, self.client, self.front_end = request.header, request.client, request.front_end
        self._publisher, self._widgets = publisher, widgets
        self._is_interactive = bool(request.content.get("allow_stdin"))  # nbconvert and papermill are not
        self._keeps_outputs = request.front_end == "lab"
        self._notices: dict[object, tuple[Output, list[str]]] = {}  # each with what the slot says of it
        self._start_empty()

    def _start_empty(self) -> None:
        self._count, self._last_stream, self._clears_at_next = 0, "", False
        self._display_ids: dict[object, str] = {}
        self._slot_id, self._in_slot = "", dict[object, list[str]]()
        self._kept: list[tuple[str, bytes]] = []
        self._kept_bytes = 0

    def note(self, kind: str, stream: str, content: bytes) -> None:
        """Just before the front end gets this message."""
        if kind == "clear_output":
            if json.loads(content).get("wait"):
                self._clears_at_next = True
            else:
                self._cleared()
            return
        if kind != "update_display_data":
            if self._clears_at_next:
                self._cleared()
            if not stream or stream != self._last_stream:
                self._count_one_more(stream)
            self._last_stream = stream
        self._keep(kind, content)

    def _count_one_more(self, stream: str) -> None:
        # A client that we do not know may be built on Lab, or may be a program that counts its displays.
        may_be_lab = not self.front_end and self._is_interactive and bool(stream or self._last_stream)
        if self._count == _SLOT_INDEX and not self._slot_id and (self.front_end == "lab" or may_be_lab):
            self._slot_id = uuid.uuid4().hex
            self._send("display_data", {}, self._slot_id)
        self._count += 1

    def _cleared(self) -> None:
        self._start_empty()
        if self._notices:
            asyncio.get_running_loop().call_soon(self._redraw)

    def _redraw(self) -> None:
        for key, (data, in_slot) in list(self._notices.items()):
            if key not in self._display_ids:
                self.put(key, data, in_slot)

    def put(self, key: object, data: Output, in_slot: list[str]) -> None:
        """An output that a later `put` changes in place. It comes back if the cell clears its outputs."""
        if self._clears_at_next and key not in self._display_ids:
            self._cleared()  # this very output sets it off
        self._notices[key] = data, in_slot
        is_new = key not in self._display_ids
        display_id = self._display_ids.setdefault(key, uuid.uuid4().hex)
        self._send("display_data" if is_new else "update_display_data", data, display_id)
        if is_new or key in self._in_slot:
            self.repeat_in_slot(key, in_slot)

    def remove(self, key: object) -> None:
        if self._notices.pop(key, None) and key in self._display_ids:
            self._send("update_display_data", {}, self._display_ids[key])
        if self._in_slot.get(key):
            self.repeat_in_slot(key, [])

    def repeat_in_slot(self, key: object, lines: list[str]) -> None:
        """For the output that was added last, unless it is still among those drawn. Or else for a change to one."""
        is_hidden = self._count > _DRAWN or key in self._in_slot
        if self._slot_id and is_hidden and lines != self._in_slot.get(key, []):
            self._in_slot[key] = lines
            shown = {key: each for key, each in self._in_slot.items() if each}
            data = bundle([line for each in shown.values() for line in ("", *each)][1:], self.front_end)
            if "text/html" in data:
                boxes = (flowing.as_html(each, key in _KEYS_OF_ERRORS, is_boxed=True) for key, each in shown.items())
                data["text/html"] = "".join(boxes)
            self._send("update_display_data", data, self._slot_id)

    def _send(self, kind: str, data: Output, display_id: str) -> None:
        content = {"data": bundle(data, self.front_end), "metadata": {}, "transient": {"display_id": display_id}}
        self._publisher.clear_the_way()
        with self._widgets.past_captures(self.header):
            self._publisher.publish(kind, content, self.header)

    def _keep(self, kind: str, content: bytes) -> None:
        self._kept_bytes += len(content)
        if self._keeps_outputs and self._kept_bytes <= _MOST_KEPT_BYTES:
            self._kept.append((kind, content))
        else:
            self._kept = []

    def note_typed(self, echo: str) -> None:
        """Lab itself adds an answered prompt to the outputs."""
        self.note("stream", "stdin", json.dumps({"name": "stdin", "text": echo + "\n"}).encode())

    def remove_input_box(self) -> None:
        """Only clearing the cell removes Lab's box, so this is done only if all else can be put back."""
        self._publisher.flush()
        if self._keeps_outputs and self._kept_bytes <= _MOST_KEPT_BYTES and not self._slot_id:
            kept, self._notices = self._kept, {}
            self._publisher.publish("clear_output", {"wait": False}, self.header)
            for kind, content in kept:
                self._publisher.publish(kind, json.loads(content), self.header)

    def finish(self) -> None:
        self._keeps_outputs, self._kept = False, []
