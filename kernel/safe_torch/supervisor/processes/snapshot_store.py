"""Holds the snapshots by id. Each replaces the last one of its kind, but only once it has reported in."""

import asyncio
import time
from dataclasses import dataclass, field

from safe_torch.base import procfs
from safe_torch.base.incident import State
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.link import descriptor_pair
from safe_torch.protocol.messages import AfterCell, Copy, Dormant, SnapshotTaken
from safe_torch.supervisor.processes.process import Process, Reaper, why_it_failed
from safe_torch.supervisor.processes.timeline import Mark, RunningCell, Timeline
from safe_torch.supervisor.tasks import Hook


@dataclass(eq=False)
class Snapshot:
    taken: SnapshotTaken
    process: Process
    mark: Mark
    time: float = field(default_factory=time.monotonic)
    cell: RunningCell | None = None  # that a checkpoint lies in
    counters: list[tuple[str, int]] = field(default_factory=list)  # never to be saved in a file
    culprits: list[int] = field(default_factory=list)  # threads that have failed since it was taken
    is_reserve: bool = False  # replaced, but kept because its copies of GPU tensors are whole and the newer one's not
    files_at_exit: OpenFilesAtExit | None = None  # for a checkpoint, those of the worker that took it

    @property
    def is_checkpoint(self) -> bool:
        return not isinstance(self.taken.point, AfterCell)

    @property
    def has_whole_gpu_copies(self) -> bool:
        """As whole as the budgets allow."""
        gpu = self.taken.gpu
        return gpu is None or (gpu.is_finished and not gpu.failure)

    def is_older_than(self, pid: int) -> bool:
        return procfs.is_younger(pid, than=self.process.pid)


class SnapshotStore:
    def __init__(self, reaper: Reaper, timeline: Timeline, timeout: float) -> None:
        self._reaper, self._timeline, self._timeout = reaper, timeline, timeout
        self._held: dict[str, Snapshot] = {}
        self._arriving: dict[str, Snapshot] = {}
        self._adopting: asyncio.Task[None] | None = None
        self.on_replacing: Hook[[Snapshot, Snapshot]] = Hook()  # the old one, still alive, and the new
        self.on_added: Hook[[Snapshot]] = Hook()
        self.on_loss: Hook[[Snapshot, str]] = Hook()  # one has gone, for this reason, with none to replace it
        self.why_none = "the kernel had not taken a snapshot yet"
        self.why_behind = ""
        self.is_on = True
        self.files_at_exit: OpenFilesAtExit | None = None  # of the failed worker, until it has a successor

    @property
    def current(self) -> Snapshot | None:
        """The one to roll back to."""
        return next((each for each in self._in_use() if not each.is_checkpoint), None)

    @property
    def checkpoint(self) -> Snapshot | None:
        return next((each for each in self._in_use() if each.is_checkpoint), None)

    @property
    def reserve(self) -> Snapshot | None:
        return next((each for each in self._held.values() if each.is_reserve and not each.is_checkpoint), None)

    def _in_use(self) -> list[Snapshot]:
        return [each for each in self._held.values() if not each.is_reserve]

    @property
    def newest(self) -> Snapshot | None:
        """As `current`, but counting one that has yet to report in."""
        return next((each for each in reversed(self._arriving.values()) if not each.is_checkpoint), self.current)

    async def settled(self) -> Snapshot | None:
        """The current one, once all that were taken have reported in."""
        while self._adopting and not self._adopting.done():
            await asyncio.wait([self._adopting])
        return self.current

    def turned_off(self, reason: str) -> None:
        self.is_on, self.why_none = False, reason

    def add(self, taken: SnapshotTaken, worker: Process) -> None:
        if (link := worker.take_snapshot_link(taken.id)) is None:
            self.why_behind = "the link to a snapshot did not arrive"
            return
        snapshot = self._arriving[taken.id] = Snapshot(taken, Process(link, self._reaper), self._timeline.now)
        if not snapshot.is_checkpoint:
            self.why_behind = ""
        elif cell := self._timeline.running:
            snapshot.cell, cell.has_checkpoints = cell, True

        async def adopt_in_turn(earlier: asyncio.Task[None] | None) -> None:
            try:
                if earlier:
                    await asyncio.wait([earlier])
                await self._adopt(snapshot)
            except Exception as failure:
                snapshot.process.kill()
                reason = f"a snapshot could not be made: {why_it_failed(failure)}"
                if not snapshot.is_checkpoint:
                    self.why_behind = reason
                self.on_loss(snapshot, reason)
            finally:
                del self._arriving[taken.id]

        self._adopting = asyncio.create_task(adopt_in_turn(self._adopting))

    async def _adopt(self, snapshot: Snapshot) -> None:
        dormant = await snapshot.process.expect(Dormant, self._timeout)
        snapshot.process.identify(dormant.pid)
        snapshot.counters = dormant.counters
        if self._is_worse_than_its_forerunner(snapshot):
            snapshot.process.kill()
            self.on_added(snapshot)
            return
        self._make_way_for(snapshot)
        self._held[snapshot.taken.id] = snapshot
        snapshot.process.exited.add_done_callback(lambda _: self.drop(snapshot, "the snapshot process was killed"))
        self._timeline.keep_only_for(each.mark for each in (*self._held.values(), *self._arriving.values()))
        self.on_added(snapshot)

    def _is_worse_than_its_forerunner(self, snapshot: Snapshot) -> bool:
        """A checkpoint without whole copies of the GPU's data must not replace one that has them."""
        older, gpu = self.checkpoint, snapshot.taken.gpu
        if not (snapshot.is_checkpoint and gpu and older) or snapshot.has_whole_gpu_copies:
            return False
        return older.has_whole_gpu_copies and (older.cell is snapshot.cell or bool(gpu.failure))

    def _make_way_for(self, snapshot: Snapshot) -> None:
        for older in [each for each in self._held.values() if each.is_checkpoint == snapshot.is_checkpoint]:
            if older.has_whole_gpu_copies and not snapshot.has_whole_gpu_copies and not older.is_checkpoint:
                older.is_reserve = True
            else:
                self.on_replacing(older, snapshot)
                self._held.pop(older.taken.id).process.kill()

    def drop(self, snapshot: Snapshot | None, reason: str) -> None:
        if snapshot and self._held.pop(snapshot.taken.id, None):
            snapshot.process.kill()
            if snapshot.is_reserve:
                return
            if not snapshot.is_checkpoint:
                self.why_none = reason
            self.on_loss(snapshot, reason)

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

    def note_files_at_exit(self, files_at_exit: OpenFilesAtExit) -> None:
        self.files_at_exit = files_at_exit
        if (checkpoint := self.checkpoint) and checkpoint.files_at_exit is None:
            checkpoint.files_at_exit = files_at_exit

    def returned_to(self, snapshot: Snapshot | None) -> None:
        """A new worker has this one's state, or with None, no state at all."""
        self._timeline.return_to(snapshot.mark if snapshot else Mark(0, None))
        self.why_behind, self.files_at_exit = "", None
