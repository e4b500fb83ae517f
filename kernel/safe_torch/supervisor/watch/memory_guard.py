"""Near a limit: warn, give up the snapshots that are to blame, the least useful first, and then stop the cell."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safe_torch.base import linux, procfs
from safe_torch.base.incident import Memory
from safe_torch.base.settings import SafeTorch
from safe_torch.base.words import size_in_words
from safe_torch.evidence import memory
from safe_torch.evidence.memory_limits import Limit, find_limits
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.lifecycle import Alarm, Lifecycle
from safe_torch.supervisor.processes.process import send_signal
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use
from safe_torch.supervisor.snapshots.store import SnapshotStore

_FASTEST_GROWTH = 4 << 30  # bytes a second
_SHORTEST_PAUSE = 0.002
_WARN_AT, _CALM_AT = 0.85, 0.75
_POST_MORTEM_COMMANDS = ("%safe", "%debug", "%tb")
_REAL_LIMITS = ("cgroup", "machine")
_RECHECK_SECONDS = 30  # a container's limit can be changed


@dataclass
class MemoryGuard:
    settings: SafeTorch
    lifecycle: Lifecycle
    ledger: Ledger
    store: SnapshotStore
    notices: Notices
    on_failure: Callable[[Alarm], None]

    def __post_init__(self) -> None:
        self._groups = memory.cgroups(Path(self.settings.proc_self)) if self.settings.use_proc else []
        self._limits: list[Limit] = []
        self._limits_found_at = self._children_found_at = -float(_RECHECK_SECONDS)
        self._children: list[int] = []
        self._newest_pid = 0  # when the children were last listed
        self._kills_at_start = memory.oom_kills(self._groups)
        self._own_at_start = self._own = self._with_children = 0
        self._at_rest: int | None = None  # the worker and its children, when the last cell had ended
        self._least_beside_copy = math.inf  # the worker and its children, since a failed copy has been kept
        self._used: dict[str, int] = {}
        self._warned: set[str] = set()
        self._reached: Limit | None = None

    def cell_began(self) -> None:
        if self.settings.use_proc and (worker := self.lifecycle.worker):
            self._kills_at_start, self._at_rest = memory.oom_kills(self._groups), None
            self._own_at_start = self._own = memory.resident([worker.pid])
            if self.store.kept_for(Use.POST_MORTEM):
                self._make_room_for_the_cell()

    def _make_room_for_the_cell(self) -> None:
        """A failed copy may fill the limit, and a cell could use up the rest before our next look. Mostly the system
        would then kill only the copy."""
        request = self.ledger.foreground()
        reads_the_copy = request and str(request.content.get("code")).lstrip().startswith(_POST_MORTEM_COMMANDS)
        if not reads_the_copy and any(group.dies_whole() for group in self._groups):
            for limit in self._limits:
                if limit.source == "cgroup" and limit.used() > limit.size - 2 * limit.margin:
                    self.store.give_up(Use.POST_MORTEM, _given_up_for(limit))

    async def look(self) -> float:
        worker = self.lifecycle.serving_worker
        if worker is None:
            return self._look_during_a_switch()
        if time.monotonic() - self._limits_found_at > _RECHECK_SECONDS:
            self._limits = find_limits(self.settings.memory_limit, self._groups, self.family)
            self._limits_found_at = time.monotonic()
        self._own = memory.resident([worker.pid]) or self._own
        before, self._with_children = self._with_children, self._own + memory.resident(self._recent_children())
        if self._at_rest is None and not self.ledger.foreground():
            self._at_rest, self._own_at_start = self._with_children, self._own
        has_copy = self.store.kept_for(Use.POST_MORTEM)
        self._least_beside_copy = min(self._least_beside_copy, self._with_children) if has_copy else math.inf
        pause = 1.0
        for limit in self._limits:
            used = self._used[limit.source] = limit.used()
            # They take a moment to go, which must be over by the time that the cell has to be stopped.
            if used >= min(_WARN_AT * limit.size, limit.size - 2 * limit.margin) and self.store.kept_for(Use.UNDO):
                self.store.give_up(Use.UNDO, "memory was short")
                return _SHORTEST_PAUSE
            self._warn(limit, used)
            if limit.source == "advice":
                continue
            room = limit.size - limit.margin - used
            if room <= 0 and not self._is_freeing():
                self._act(limit, worker, -room, self._with_children - before)
            # What a leak takes between two looks comes out of the room that examining it needs.
            if limit.source == "cgroup" and self._with_children > before:
                pause = min(pause, max(room / _FASTEST_GROWTH / 2, _SHORTEST_PAUSE))
            else:
                pause = min(pause, max(room / _FASTEST_GROWTH, 0.025 if self.ledger.foreground() else 0.1))
        return pause

    def _look_during_a_switch(self) -> float:
        """The next worker takes memory as it starts, beside a failed copy that may nearly fill the limit."""
        for limit in self._limits:
            if limit.source == "cgroup" and limit.size - limit.used() < limit.leeway:
                self.store.give_up(Use.POST_MORTEM, _given_up_for(limit))
        return max(min(self.room() / _FASTEST_GROWTH, 0.2), _SHORTEST_PAUSE)

    def _recent_children(self) -> list[int]:
        """Listing them is dear with many threads, but a new one can fill a container in a fraction of a second."""
        newest, now = procfs.newest_pid(), time.monotonic()
        if (worker := self.lifecycle.worker) and (newest != self._newest_pid or now - self._children_found_at > 1):
            self._children, self._children_found_at, self._newest_pid = procfs.descendants(worker.pid), now, newest
        return self._children

    def family(self) -> list[int]:
        """The worker, its children and its snapshots."""
        holders = (self.lifecycle.worker, *self.store.held)
        return [*(each.process.pid for each in holders if each), *self._recent_children()]

    def _warn(self, limit: Limit, used: int) -> None:
        if used < _CALM_AT * limit.size:
            self._warned.discard(limit.source)
        elif used >= _WARN_AT * limit.size and limit.source not in self._warned and not self._is_freeing():
            self._warned.add(limit.source)
            self.notices.say(f"memory is running low: {limit.share(used)}.")

    def _act(self, limit: Limit, worker: WorkerHandle, excess: int, latest_growth: int) -> None:
        first = min((each.use for each in self.store.held if each.use is not None), default=Use.ROLLBACK)
        reason = _given_up_for(limit)
        if first <= Use.POST_MORTEM:
            # After OutOfMemory the failed copy fills the limit by itself. It stays until someone needs the room.
            overshoot = limit.size // 4 if limit.source == "setting" else limit.leeway  # of the leak, between two looks
            growth = max(self._own - self._own_at_start, self._with_children - self._least_beside_copy)
            is_needed = excess > overshoot or growth > limit.leeway // 2
            if first < Use.POST_MORTEM or is_needed:
                self.store.give_up(first, reason)
            return
        if limit.is_enforced_by_us and self._end_isolated_call(limit, worker, excess):
            return
        snapshots_share = self._share_of_snapshots(worker)
        if snapshots_share > limit.leeway and first is Use.RESCUE:
            self.store.give_up(first, reason)
            return
        if snapshots_share > limit.leeway:
            self.store.give_up(first, "the snapshot was given up to make room in memory")
            self.notices.say(
                f"to stay within {limit.words}, the snapshot was dropped ({size_in_words(snapshots_share)}). "
                "Your variables are unprotected until the next one, when this cell ends."
            )
            return
        is_our_doing = limit.source == "setting" or latest_growth > 0  # a cgroup has neighbours
        is_over = limit.is_enforced_by_us and excess >= snapshots_share
        if is_over and is_our_doing and self._has_grown_by(limit.size // 100, worker, snapshots_share):
            self._reached, self._at_rest = limit, None
            self.on_failure(Alarm("out_of_memory"))

    def _has_grown_by(self, size: int, worker: WorkerHandle, snapshots_share: int) -> bool:
        """The largest process may settle it. Sharing out pages is slow, and a leak uses up the margin meanwhile."""
        if self._at_rest is not None:
            return self._with_children - self._at_rest > size
        largest = max(memory.resident([pid]) for pid in (worker.pid, *self._children))
        return largest - self._own_at_start > size or self._own_use(worker, snapshots_share) - self._own_at_start > size

    def _end_isolated_call(self, limit: Limit, worker: WorkerHandle, excess: int) -> bool:
        """One that fills the memory costs only itself, and its caller gets a Failure."""
        calls = [
            (memory.private(pid), pid) for pid in procfs.descendants(worker.pid) if linux.is_watched_by_parent(pid)
        ]
        size, pid = max(calls, default=(0, 0))
        if size <= max(excess, limit.size // 100):
            return False
        send_signal(pid, signal.SIGKILL)
        self.notices.say(f"an isolated call was killed to stay within {limit.words} (it held {size_in_words(size)}).")
        return True

    def _share_of_snapshots(self, worker: WorkerHandle) -> int:
        """Pages that only snapshots share are private to none of them."""
        pids = [each.process.pid for each in self.store.held]
        together = memory.proportional([worker.pid, *pids]) - memory.resident([worker.pid]) if len(pids) > 1 else 0
        return max(together, sum(map(memory.private, pids)))

    def has_room_for(self, size: int) -> bool:
        return all(limit.used() + size < limit.size - limit.margin for limit in self._limits)

    def _own_use(self, worker: WorkerHandle, snapshots_own: int) -> int:
        family = self.family()
        return memory.proportional(family) - snapshots_own if self._children else memory.resident([worker.pid])

    def _is_freeing(self) -> bool:
        """A process that has been killed takes a moment to give its pages back."""
        statuses = map(procfs.stat, {*procfs.children(os.getpid())} - {*self.family()} | {*self._children})
        return any(status and status.is_exiting and status.state != "Z" for status in statuses)

    def measurements(self, worker: WorkerHandle) -> Memory:
        limit, self._reached, self._least_beside_copy = self._reached, None, math.inf
        if limit:  # the leak is held still by now
            self._own = self._own_use(worker, self._share_of_snapshots(worker)) or self._own
        used = self._used[limit.source] if limit else memory.resident([worker.pid]) or self._own
        limit = limit or next((each for each in self._limits if each.source != "advice"), None)
        result = Memory(used or None, growth=self._own - self._own_at_start if self._own_at_start else None)
        if limit and limit.source != "advice":
            result.limit, result.limit_source = limit.size, limit.source
        kills = memory.oom_kills(self._groups)
        if kills is not None and self._kills_at_start is not None:
            result.oom_kills, self._kills_at_start = kills - self._kills_at_start, kills
        return result

    def room(self) -> float:
        """The bytes that are left before the system would kill."""
        rooms = (limit.size - limit.used() for limit in self._limits if limit.source in _REAL_LIMITS)
        return min(rooms, default=math.inf)

    def seconds_to_spare(self) -> float:
        """How long a stopped worker may run again before a real limit could be reached."""
        return max(0.0, min(0.25, self.room() / _FASTEST_GROWTH))

    def no_room_for_a_copy_of(self, snapshot: Snapshot) -> str:
        needed = memory.resident([snapshot.process.pid])
        for limit in self._limits:
            with contextlib.suppress(OSError):
                if limit.source in _REAL_LIMITS and needed > limit.size - limit.used():
                    return f"a second copy of {size_in_words(needed)} does not fit in {limit.words}"
        return ""

    def room_beside_a_copy_of(self, snapshot: Snapshot) -> int:
        rooms = (limit.size - limit.margin - limit.used() for limit in self._limits if limit.source in _REAL_LIMITS)
        return max(min(rooms, default=0) - memory.resident([snapshot.process.pid]), 0)

    def status(self) -> list[str]:
        if not (self._limits and self.lifecycle.worker):
            return []
        limit = self._limits[0]
        if limit.source in ("setting", "advice"):
            # A snapshot that is being born or torn down has a share in the worker's pages, yet cannot be measured.
            used = max(memory.proportional(self.family()), memory.resident([self.lifecycle.worker.pid]))
        else:
            used = limit.used()
        return [f"Memory: {limit.share(used)}."]


def _given_up_for(limit: Limit) -> str:
    return f"it was given up to stay within {limit.words}, as memory was short"
