"""What the supervisor remembers of the session, to name lines in a report and to brief the next worker."""

import contextlib
from typing import Any, NamedTuple

from safe_torch.base.incident import Frame
from safe_torch.protocol.messages import CellCompiled, StatementBegan
from safe_torch.supervisor.front.ledger import Request
from safe_torch.supervisor.snapshots.timeline import Timeline
from safe_torch.supervisor.tasks import Hook

_KEPT_CHARACTERS = 4 << 20
_KEPT_CELLS = 5000
_MAGIC_BODIES = ("<timed exec>", "<timed eval>")


class _CellFile(NamedTuple):
    number: int
    source: str
    dropped_lines: int


class Notebook:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.on_cell_raised: Hook[[str]] = Hook()  # in the main shell, with the exception's name
        self.on_cell_over: Hook[[]] = Hook()  # there, in whatever way
        self._has_magic_changed_variables = self._has_debugged_a_copy = False
        self.next_count = 1
        self.statement: Frame | None = None  # the top-level one that began last
        self.last_begun: Request | None = None
        self.subshells: list[str] = []
        self._history: dict[int, str] = {}
        self._files: dict[str, _CellFile] = {}
        self._characters = 0

    def cell_began(self, request: Request) -> None:
        code, self.statement = request.content.get("code", ""), None
        self.last_begun = request
        if request.subshell is None:
            self._timeline.cell_began(request.count)
            request.on_end += [self.on_cell_over, self._timeline.cell_is_over]  # the last runs first
        if request.number is not None:
            self.next_count = request.number + 1
            self._history[request.number] = code
            self._trim(len(code))

    def note_reply(self, request: Request, content: dict[str, Any]) -> None:
        if request.is_execute and "execution_count" in content:
            self.next_count = content["execution_count"] + 1
            can_be_undone = self._has_magic_changed_variables or not self._only_looks(request.number or 0)
            self._has_magic_changed_variables = self._has_debugged_a_copy = False
            self._timeline.cell_finished(request.number, can_be_undone)
            if request.subshell is None and request.failed:
                self.on_cell_raised(content.get("ename", ""))
        elif request.kind == "create_subshell_request" and not request.failed:
            self.subshells.append(content["subshell_id"])
        elif request.kind == "delete_subshell_request" and not request.failed:
            self.subshells.remove(request.content["subshell_id"])

    def magic_changed_variables(self) -> None:
        self._has_magic_changed_variables = True

    def debugged_a_copy(self) -> None:
        self._has_debugged_a_copy = True

    def note_finished(self, request: Request) -> None:
        if request.kind in ("comm_open", "comm_msg", "comm_close"):
            self._timeline.widget_changed()

    def statement_began(self, statement: StatementBegan) -> None:
        self.statement = Frame("<module>", python=True, file=statement.file, line=statement.line)

    def cell_compiled(self, cell: CellCompiled) -> None:
        file, count, source, dropped_lines = cell.file, cell.count, cell.source, cell.dropped_lines
        number = self.next_count - 1
        running = self._history.get(number, "")
        if count >= number and running.lstrip().startswith("%%") and source != running and source.strip() in running:
            # A magic such as %%capture runs its body as a cell: with this cell's number or, in newer IPython, the next.
            above = running.count("\n", 0, running.rindex(source.strip()))
            dropped_lines += above - source.count("\n", 0, len(source) - len(source.lstrip()))
            count, source = number, running
        previous = self._files.pop(file, None)
        self._files[file] = _CellFile(count, source, dropped_lines)
        self._trim(0 if previous else len(source))

    def _trim(self, added: int) -> None:
        self._characters += added
        while len(self._history) > 1 and (self._characters > _KEPT_CHARACTERS or len(self._history) > _KEPT_CELLS):
            self._characters -= len(self._history.pop(next(iter(self._history))))
        while len(self._files) > 1 and (self._characters > _KEPT_CHARACTERS or len(self._files) > _KEPT_CELLS):
            self._characters -= len(self._files.pop(next(iter(self._files))).source)

    def cells_after(self, last: int | None) -> list[tuple[int, str]]:
        return [(count, code) for count, code in self._history.items() if count > (last or 0)]

    def _only_looks(self, count: int) -> bool:
        """Whether the cell is all `%safe`, `%tb` and the debugging of a copy. False if it is no longer remembered."""
        lines = [line.partition("#")[0].split() for line in self._history.get(count, "").splitlines()]
        return any(lines) and all(
            words[0] in ("%safe", "%tb") or (words == ["%debug"] and self._has_debugged_a_copy)
            for words in lines
            if words
        )

    def source_before(self, place: Frame) -> str:
        return "\n".join(self._history.get(place.cell or 0, "").split("\n")[: (place.line or 1) - 1])

    def place_frames(self, frames: list[Frame]) -> None:
        """Give each frame of notebook code its cell, and its line as the editor numbers it."""
        outer: _CellFile | None = None
        for frame in reversed(frames):
            cell = self._files.get(frame.file) if frame.python else None
            if cell:
                outer = cell
                self._place(frame, cell, cell.dropped_lines)
            elif outer and frame.file in _MAGIC_BODIES and outer.source.lstrip().startswith("%%"):
                body = outer.source.lstrip().partition("\n")[2].lstrip("\n")
                self._place(frame, outer, outer.source.count("\n") - body.count("\n"))

    def _place(self, frame: Frame, cell: _CellFile, offset: int) -> None:
        frame.cell = cell.number
        if frame.line:
            frame.line += offset
            with contextlib.suppress(IndexError):
                frame.source = cell.source.split("\n")[frame.line - 1][:500]
