"""Asks for a checkpoint when the running cell has gone long enough without one.

An interval that the user set is kept, whatever it costs. The default one stretches when checkpoints are dear.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base import procfs
from safe_torch.base.words import duration_in_words
from safe_torch.evidence import memory
from safe_torch.protocol.checkpoints import InsideCell, SeekCheckpoint
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.lifecycle import Lifecycle
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.snapshots.timeline import RunningCell, Timeline

_SHARE_OF_THE_CELL = 0.018  # we aim at 2%, and the cost is an estimate
_LONGEST_STRETCH = 170.0  # we promise three minutes, and finding a whole moment takes some seconds
_DEAREST_PAGE_COPY = 20e-6  # seconds
_ALWAYS_AFFORDABLE = 0.25  # seconds, for a cell's first
# A checkpoint that fills the memory is dropped as soon as a new worker starts, so it must not replace a smaller one.
_ROOM_FOR_A_RESCUE = 128 << 20
_LONGEST_GRACE, _LEAST_TIMEOUT = 2.0, 2.0


@dataclass
class CheckpointClock:
    interval: float
    lifecycle: Lifecycle
    ledger: Ledger
    timeline: Timeline
    store: SnapshotStore
    has_room_for: Callable[[int], bool]
    is_debugging: Callable[[], bool]
    is_interval_chosen: bool = False

    def __post_init__(self) -> None:
        self._grace = min(self.interval / 4, _LONGEST_GRACE)
        self._cell: RunningCell | None = None
        self._since = self._due = 0.0
        self._then: procfs.Stat | None = None
        self._is_seeking = False
        self.why_none = ""  # why the running cell has had none, if there is more to say than that it is young
        self._stretch = ""  # of the latest cell whose interval was stretched

    def status(self) -> list[str]:
        return [self._stretch] if self._stretch else []

    def cell_began(self) -> None:
        if self.timeline.running is not self._cell:
            self._cell, self.why_none = self.timeline.running, ""
            self._start_period()

    def note_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.is_checkpoint:
            self._start_period()
            self.why_none = ""

    def note_loss(self, snapshot: Snapshot, reason: str) -> None:
        """It was paid for, so the next one waits its turn."""
        if snapshot.is_checkpoint and snapshot.cell is self._cell:
            self._start_period()
            self.why_none = reason

    def note_skip(self, reason: str) -> None:
        self.why_none, self._is_seeking = reason, False
        self._due = time.monotonic() + self._grace * 4

    def _start_period(self) -> None:
        self._since, self._is_seeking = time.monotonic(), False
        self._due = self._since + self.interval
        self._then = procfs.stat(self.lifecycle.worker.pid) if self.lifecycle.worker else None

    async def look(self) -> float:
        worker, request, now = self.lifecycle.serving_worker, self.ledger.foreground(), time.monotonic()
        if not (worker and request and self.store.is_on and self.timeline.running):
            return min(self.interval, 1.0)
        if now < self._due:
            return min(self._due - now, 1.0)
        if request.awaits_input or self.is_debugging():
            self.why_none = "it was waiting for input()" if request.awaits_input else "it was paused in the debugger"
            return 1.0
        if not self._is_seeking and not self._can_afford_one(worker.pid, self.timeline.running):
            return self._grace
        self._is_seeking = True
        self.why_none = "one was due, but the cell had not yet come to a point where it could be taken"
        # Awaited, so that questions cannot pile up while native code keeps the GIL.
        await worker.process.ask(SeekCheckpoint(self._grace, max(self.interval / 2, _LEAST_TIMEOUT)), math.inf)
        return self._grace / 2

    def _can_afford_one(self, pid: int, cell: RunningCell) -> bool:
        checkpoint = self.store.checkpoint
        is_first, last = checkpoint is None, checkpoint or self.store.current
        rewritten = memory.private(last.process.pid) if last else 0
        cost = 0.0 if self.is_interval_chosen or last is None else self._cost_of(last, pid, rewritten)
        interval = min(cost / _SHARE_OF_THE_CELL, _LONGEST_STRETCH)
        if time.monotonic() < self._since + interval and not (is_first and cost < _ALWAYS_AFFORDABLE):
            self._due = self._since + interval
            stretched = f"stretched to {duration_in_words(interval)}, as each would cost about {cost:.1f} s"
            self.why_none = f"the interval between checkpoints was {stretched}"
            self._stretch = (
                f"Checkpoints: in In[{cell.count}] the interval was {stretched}. "
                "An interval that you set is kept (SafeTorch.checkpoint_seconds)."
            )
            return False
        if not self.has_room_for(rewritten if is_first else _ROOM_FOR_A_RESCUE):
            self._due = time.monotonic() + self.interval / 4
            self.why_none = "there was no room in memory for one"
            return False
        return True

    def _cost_of(self, last: Snapshot, pid: int, rewritten: int) -> float:
        """The next one is taken to cost what the last snapshot has: its search, its fork and the pages copied since."""
        search = last.taken.point.search_seconds if isinstance(last.taken.point, InsideCell) else 0.0
        return search + last.taken.seconds + self._cost_of_copying(pid, rewritten // procfs.PAGE_BYTES)

    def _cost_of_copying(self, pid: int, pages: int) -> float:
        """Their share of the time that the system has spent on the worker's page faults."""
        then, now = self._then, procfs.stat(pid)
        if not (then and now):
            return 0.0
        in_system = (now.system_ticks - then.system_ticks) / procfs.TICKS_PER_SECOND
        return pages * min(in_system / max(now.page_faults - then.page_faults, pages, 1), _DEAREST_PAGE_COPY)
