"""What has happened in the notebook, in order, so that it is known exactly what any snapshot lacks."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Mark(NamedTuple):
    position: int  # how many requests had finished
    last_cell: int | None  # the last cell whose effects are present
    depth: int = 0  # how many cells that can be undone have their effects present
    undoable_cell: int | None = None  # the last of those


START = Mark(0, None)


class Gap(NamedTuple):
    cells: list[int]
    has_widget_changes: bool
    has_silent_code: bool


@dataclass(eq=False)
class RunningCell:
    count: int | None
    started: float = field(default_factory=time.monotonic)
    is_running: bool = True


class Timeline:
    def __init__(self) -> None:
        self.now = START
        self.running: RunningCell | None = None  # in the main shell
        self._cells: dict[int, int] = {}  # position to execution count
        self._undoable: set[int | None] = set()
        self._comms: dict[str, int] = {}
        self._last_widget_change = self._last_silent_code = 0

    def cell_began(self, count: int | None) -> None:
        self.cell_is_over()
        self.running = RunningCell(count)

    def cell_is_over(self) -> None:
        if self.running:
            self.running.is_running, self.running = False, None

    def cell_finished(self, count: int | None, can_be_undone: bool = True) -> None:
        """No count means code that a front end ran silently."""
        self.now = self.now._replace(position=self.now.position + 1, last_cell=count or self.now.last_cell)
        if can_be_undone and count:
            self.count_last_cell()
        if count is None:
            self._last_silent_code = self.now.position
        else:
            self._cells[self.now.position] = count

    def count_last_cell(self) -> None:
        """As one that can be undone."""
        if self.now.undoable_cell != self.now.last_cell:
            self.now = self.now._replace(depth=self.now.depth + 1, undoable_cell=self.now.last_cell)
            self._undoable.add(self.now.last_cell)

    def widget_changed(self) -> None:
        self.now = self.now._replace(position=self.now.position + 1)
        self._last_widget_change = self.now.position

    def comm_used(self, comm_id: str) -> None:
        self._comms[comm_id] = self.now.position

    def comms_used_since(self, mark: Mark) -> list[str]:
        return [comm_id for comm_id, position in self._comms.items() if position >= mark.position]

    def gap_since(self, mark: Mark) -> Gap:
        cells = [count for position, count in self._cells.items() if position > mark.position]
        return Gap(cells, self._last_widget_change > mark.position, self._last_silent_code > mark.position)

    def undoable_since(self, mark: Mark) -> list[int]:
        """Those of the gap's cells that may have changed variables."""
        return [count for count in self.gap_since(mark).cells if count in self._undoable]

    def return_to(self, mark: Mark) -> None:
        """The new worker never had what came after the mark, so the next report must not count it again."""
        self._cells = {position: count for position, count in self._cells.items() if position <= mark.position}
        self._last_widget_change = min(self._last_widget_change, mark.position)
        self._last_silent_code = min(self._last_silent_code, mark.position)
        self.now = mark._replace(position=self.now.position)

    def keep_only_for(self, marks: Iterable[Mark]) -> None:
        """Forgets what all of these already hold."""
        oldest = min((mark.position for mark in marks), default=self.now.position)
        self._cells = {position: count for position, count in self._cells.items() if position > oldest}
        self._undoable &= set(self._cells.values())
        self._comms = {comm_id: position for comm_id, position in self._comms.items() if position >= oldest}
