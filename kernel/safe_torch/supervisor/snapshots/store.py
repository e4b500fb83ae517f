"""Holds every snapshot. One counts only once it has reported in, and `retention.keep` says which others then go."""

import asyncio
import itertools

import msgspec

from safe_torch.base.incident import State
from safe_torch.base.words import size_in_words
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.link import descriptor_pair
from safe_torch.protocol.messages import AtFailure, Copy, Dormant, SnapshotTaken
from safe_torch.supervisor.processes.process import Process, Reaper, why_it_failed
from safe_torch.supervisor.snapshots.retention import UNDO_CELLS, Budget, best_checkpoint, keep
from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use
from safe_torch.supervisor.snapshots.timeline import START, Timeline
from safe_torch.supervisor.tasks import Hook


class SnapshotStore:
    def __init__(self, reaper: Reaper, timeline: Timeline, timeout: float, undo_bytes: int) -> None:
        self._reaper, self._timeline, self._timeout, self._budget = reaper, timeline, timeout, Budget(undo_bytes)
        self.held: list[Snapshot] = []  # the oldest first
        self.current: Snapshot | None = None  # the one to roll back to
        self._pending: list[Snapshot] = []
        self._adopting: asyncio.Task[None] | None = None
        self._has_moved = False
        self._why_gone: dict[int, str] = {}  # by depth, of those that an undo would need
        self._failures = itertools.count()
        self.on_added: Hook[[Snapshot]] = Hook()  # those that it replaces are still alive
        self.on_loss: Hook[[Snapshot, str]] = Hook()  # one has gone, for this reason, while it was still of use
        self.why_none = "the kernel had not taken a snapshot yet"
        self.why_behind = ""
        self.is_on = True

    @property
    def checkpoint(self) -> Snapshot | None:
        """The running cell's."""
        return best_checkpoint([each for each in self.held if each.cell is self._timeline.running])

    @property
    def newest(self) -> Snapshot | None:
        """As `current`, but counting one that has yet to report in."""
        return next((each for each in reversed(self._pending) if each.kind == "after_cell"), self.current)

    @property
    def newest_checkpoint(self) -> Snapshot | None:
        """As `checkpoint`, likewise."""
        return best_checkpoint([each for each in (*self.held, *self._pending) if each.cell is self._timeline.running])

    @property
    def is_behind(self) -> bool:
        """Whether the current one lacks a cell that may have changed variables."""
        return self.current is None or self.current.mark.depth != self._timeline.now.depth

    def kept_for(self, use: Use) -> list[Snapshot]:
        return [each for each in self.held if each.use is use]

    async def wait_for_pending(self) -> Snapshot | None:
        """The current one, once all that were taken have reported in."""
        while self._adopting and not self._adopting.done():
            await asyncio.wait([self._adopting])
        return self.current

    def turned_off(self, reason: str) -> None:
        self.is_on, self.why_none = False, reason
        self.drop(self.current, reason)  # that a refresh moved from

    def add(self, taken: SnapshotTaken, worker: Process) -> None:
        if (link := worker.take_snapshot_link(taken.id)) is None:
            self.why_behind = "the link to a snapshot did not arrive"
            return
        self._pending.append(snapshot := Snapshot(taken, Process(link, self._reaper), self._timeline.now))
        if snapshot.is_checkpoint:
            snapshot.cell = self._timeline.running
        else:
            self.why_behind = ""

        async def adopt_in_turn(earlier: asyncio.Task[None] | None) -> None:
            try:
                if earlier:
                    await asyncio.wait([earlier])
                await self._adopt(snapshot)
            except Exception as failure:
                reason = f"a snapshot could not be made: {why_it_failed(failure)}"
                if snapshot not in self.held:
                    snapshot.process.kill()
                    if snapshot.kind == "after_cell":
                        self.why_behind, snapshot.use = reason, Use.ROLLBACK
                    self.on_loss(snapshot, reason)
            finally:
                self._pending.remove(snapshot)

        self._adopting = asyncio.create_task(adopt_in_turn(self._adopting))

    def add_failed_copy(self, process: Process) -> Snapshot:
        """It was never a healthy worker's to describe, so what is known of its GPU comes from the last one that was."""
        name, last = f"failure.{next(self._failures)}", self.checkpoint or self.current
        taken = SnapshotTaken(name, AtFailure(), 0.0, [])
        if last:
            taken = msgspec.structs.replace(taken, uses_gpu=last.taken.uses_gpu, gpu=last.taken.gpu)
        self._hold(
            snapshot := Snapshot(taken, process, self._timeline.now, cell=self._timeline.running, is_offered=True)
        )
        return snapshot

    async def _adopt(self, snapshot: Snapshot) -> None:
        dormant = await snapshot.process.expect(Dormant, self._timeout)
        snapshot.process.identify(dormant.pid)
        snapshot.progress = dormant.progress
        self._hold(snapshot)

    def _hold(self, snapshot: Snapshot) -> None:
        if snapshot.kind == "after_cell":
            snapshot.parent, self.current = None if self._has_moved else self.current, snapshot
            self._has_moved = False
        self.held.append(snapshot)
        snapshot.process.exited.add_done_callback(lambda _: self.drop(snapshot, "the snapshot process was killed"))
        self.on_added(snapshot)
        self.apply_retention()

    def apply_retention(self) -> None:
        """After any change to what `keep` reads."""
        uses = keep(self.held, self.current, self._budget)
        for snapshot in list(self.held):
            if snapshot in uses:
                snapshot.use = uses[snapshot]
            else:
                self._release(snapshot, self._why_not_kept_for_undo(snapshot))
        self._timeline.keep_only_for(each.mark for each in (*self.held, *self._pending))

    def give_up(self, use: Use, reason: str) -> None:
        """Lowers the budget for a moment, so that all that are kept for this use or a lesser one go."""
        uses = keep(self.held, self.current, self._budget._replace(least_use=use + 1))
        for snapshot in [each for each in self.held if each not in uses]:
            self.drop(snapshot, reason)

    def drop(self, snapshot: Snapshot | None, reason: str) -> None:
        if snapshot is None or snapshot not in self.held:
            return
        if snapshot is self.current:
            self.why_none = self.why_behind = reason
        self._release(snapshot, reason)
        self.on_loss(snapshot, reason)
        if self.current:
            self.current.use = Use.ROLLBACK

    def _release(self, snapshot: Snapshot, reason: str) -> None:
        self.held.remove(snapshot)
        snapshot.process.kill()
        for child in self.held:
            if child.parent is snapshot:
                child.parent = snapshot.parent
        if snapshot.parent and snapshot.size and snapshot.parent.size is not None:
            snapshot.parent.size += snapshot.size  # at most: they may have shared it all
        if snapshot is self.current:
            self.current = snapshot.parent
        if snapshot.kind == "after_cell":
            self._why_gone[snapshot.mark.depth] = reason
            self._why_gone.pop(snapshot.mark.depth - 2 * UNDO_CELLS, None)
        snapshot.parent = None

    def _why_not_kept_for_undo(self, snapshot: Snapshot) -> str:
        lineage = self.current.lineage() if self.current else []
        if not self._budget.undo_bytes:
            return "undo is turned off (SafeTorch.undo_memory)"
        if snapshot not in lineage:
            return "the variables have moved to a fresh process since"
        if snapshot.mark.depth < lineage[0].mark.depth - UNDO_CELLS:
            return f"only the last {UNDO_CELLS} cells can be undone"
        held = sum(each.size or 0 for each in lineage[1 : lineage.index(snapshot) + 1])
        allowed = size_in_words(self._budget.undo_bytes)
        return f"keeping what it changed took {size_in_words(held)}, and SafeTorch.undo_memory is {allowed}"

    def before_last_cell(self) -> Snapshot | str:
        """The one that an undo returns to, or else why there is none."""
        depth = self._timeline.now.depth - 1
        if not self.is_on:
            return self.why_none
        for snapshot in self.current.lineage() if self.current else ():
            if snapshot.mark.depth == depth:
                return snapshot
        return self._why_gone.get(depth, "no snapshot was taken just before it")

    async def copy_of(self, snapshot: Snapshot) -> Process:
        ours, theirs = descriptor_pair()
        copy = Process(ours, self._reaper)
        snapshot.process.hand_over(Copy(), theirs)
        try:
            copy.identify((await copy.expect(Dormant, self._timeout)).pid)
        except BaseException:
            copy.kill()
            raise
        return copy

    def state_of(self, snapshot: Snapshot) -> State:
        """What a return to this snapshot keeps and loses."""
        gap = self._timeline.gap_since(snapshot.mark)
        state = State("restored", snapshot.mark.last_cell, len(snapshot.taken.variables), gap.cells)
        if gap.has_widget_changes:
            state.not_restored.append("the latest changes made through widgets")
        if gap.has_silent_code:
            state.not_restored.append("the effects of code that the front end ran silently")
        if self.why_behind and any(gap):
            state.notes.append(f"No newer snapshot exists because {self.why_behind}.")
        return state

    def note_files_at_exit(self, files: OpenFilesAtExit) -> None:
        """Of a worker that has gone. One inside a cell keeps those of the worker that ran that cell."""
        for snapshot in self.held:
            if snapshot.kind == "after_cell" or snapshot.files_at_exit is None:
                snapshot.files_at_exit = files

    def switched_to(self, snapshot: Snapshot, has_moved: bool) -> None:
        """The current one stays until the new worker has its own, so that a death meanwhile loses nothing."""
        self.why_behind, self._has_moved = "", has_moved
        if snapshot.kind == "after_cell":
            self._timeline.return_to(snapshot.mark)
            self.current = snapshot
        else:
            self._timeline.count_last_cell()
        self.apply_retention()
        self._why_gone = {depth: why for depth, why in self._why_gone.items() if depth < self._timeline.now.depth}

    def start_afresh(self) -> None:
        """The next worker has no state at all."""
        for snapshot in self.current.lineage()[::-1] if self.current else ():
            self.drop(snapshot, "the kernel had only just started afresh")
        self._timeline.return_to(START)
        self.why_behind = ""
