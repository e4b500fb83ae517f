"""The offer of a failed cell's checkpoint: making it, describing it, and saying when it goes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base.incident import Frame, Incident, State
from safe_torch.base.words import cells_in_words, duration_in_words, plain
from safe_torch.protocol.checkpoints import InsideCell
from safe_torch.report import parts, text
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.processes.snapshot_store import Snapshot, SnapshotStore
from safe_torch.supervisor.processes.timeline import RunningCell, Timeline
from safe_torch.supervisor.tasks import Tasks

_ENDINGS = {"crash": "the crash", "exit": "the exit", "forced_stop": "the stop", "deadlock": "the deadlock was ended"}
_MOMENTS = {
    "asked": "where it called checkpoint()",
    "statement": "between two of its statements",
    "loop": "between two passes of a loop",
    "step": "just after an optimizer step",
    "anywhere": "at no whole moment, so they may be in mid-step",
}
_DAMAGE = "The checkpoint may hold the damage to the heap."


@dataclass
class RescueOffer:
    interval: float
    store: SnapshotStore
    timeline: Timeline
    notebook: Notebook
    notices: Notices
    tasks: Tasks
    why_cell_had_none: Callable[[], str]

    def __post_init__(self) -> None:
        self.checkpoint: Snapshot | None = None
        self.why_none = "no cell has failed"
        self._may_be_damaged = False
        self._awaits_word_of_gpu: Snapshot | None = None
        self._outlived_its_gpu: Snapshot | None = None

    @property
    def has_the_last_whole_gpu_copies(self) -> bool:
        return self.checkpoint is not None and self.checkpoint is self._outlived_its_gpu

    def make(self, incident: Incident) -> list[tuple[str, str]]:
        """For the cell that has just failed. Each sentence for the report file, and as the notebook shows it."""
        from safe_torch.diagnosis import is_heap_corruption

        cell, checkpoint = self.timeline.running, self.store.checkpoint
        if cell is None or checkpoint is None or checkpoint.cell is not cell:
            if cell and self.checkpoint is None:
                self.why_none = f"In[{cell.count}] had none when it failed: {self._why_not_taken(cell)}"
            return []
        self.checkpoint, self._may_be_damaged = checkpoint, is_heap_corruption(incident)
        checkpoint.culprits += [thread.id for thread in incident.threads if thread.culprit and not thread.runs_cell]
        ago = (
            f"{duration_in_words(time.monotonic() - checkpoint.time)} before {_ENDINGS.get(incident.kind, 'it ended')}"
        )
        opening = f"%safe rescue gives them as they were {_time_into(checkpoint)} into the cell, {ago}"
        warnings = ["They may be in mid-step."] if _point_of(checkpoint).moment == "anywhere" else []
        warnings += [_DAMAGE] if self._may_be_damaged else []
        saved, shown = (f"{opening}{self._place(checkpoint, with_counters)}." for with_counters in (False, True))
        return [(saved, shown), *((warning, warning) for warning in warnings)]

    def _why_not_taken(self, cell: RunningCell) -> str:
        if not self.store.is_on:
            return self.store.why_none
        if not self.interval:
            return "checkpoints are turned off (SafeTorch.checkpoint_seconds)"
        young = f"it had run for less than {self.interval:g} s (SafeTorch.checkpoint_seconds)"
        return self.why_cell_had_none() or young

    def cell_ended(self, cell: RunningCell) -> None:
        async def drop_its_checkpoint() -> None:
            await self.store.settled()
            checkpoint = self.store.checkpoint
            if checkpoint and checkpoint.cell is cell and checkpoint is not self.checkpoint:
                if checkpoint.taken.gpu and checkpoint.has_whole_gpu_copies:
                    self._awaits_word_of_gpu = checkpoint
                    self._hear_of_gpu(self.store.current)
                else:
                    self.store.drop(checkpoint, "its cell ended")

        if cell.has_checkpoints:
            self.tasks.start(drop_its_checkpoint())

    def note_snapshot(self, snapshot: Snapshot) -> None:
        if not snapshot.is_checkpoint:
            self._hear_of_gpu(snapshot)
        elif self.checkpoint and snapshot is self.store.checkpoint and snapshot.cell:
            self.note_loss(self.checkpoint, f"a checkpoint of In[{snapshot.cell.count}] has replaced it")

    def _hear_of_gpu(self, snapshot: Snapshot | None) -> None:
        """A cell whose GPU dies ends like any other. Only the snapshot after it shows that its checkpoint is needed."""
        checkpoint = self._awaits_word_of_gpu
        if checkpoint is None or snapshot is None or snapshot.time < checkpoint.time:
            return
        self._awaits_word_of_gpu = None
        if snapshot.taken.gpu and snapshot.taken.gpu.failure and checkpoint is self.store.checkpoint:
            self.checkpoint = self._outlived_its_gpu = checkpoint
            self._may_be_damaged = False
            self.notices.say(self._in_words(checkpoint))
        else:
            self.store.drop(checkpoint, "its cell ended")

    def note_loss(self, snapshot: Snapshot, reason: str) -> None:
        if snapshot is self.checkpoint:
            self.checkpoint, self.why_none = None, f"the one of {_cell_of(snapshot)} is gone, as {reason}"
            self.notices.say(f"{_cell_of(snapshot)} can no longer be rescued: {reason}.")

    def use_up(self, checkpoint: Snapshot, state: State) -> list[str]:
        """Returns what to show of the rescue."""
        self.checkpoint, self.why_none = None, "the last one has been used"
        since = self.timeline.gap_since(checkpoint.mark).cells
        rescued = checkpoint.cell.count if checkpoint.cell else None
        discarded = [count for count in since if count != rescued and not self.notebook.has_only_our_magic(count)]
        self.store.drop(checkpoint, self.why_none)
        sentences = [
            f"your variables are as they were {self._when(checkpoint)}, {_MOMENTS[_point_of(checkpoint).moment]}."
        ]
        if discarded:
            sentences.append(f"The effects of {cells_in_words(discarded)}, which ran since, were discarded.")
        if self._may_be_damaged:
            sentences.append(_DAMAGE)
        if state.outcome == "restored":
            sentences.append("%debug reaches the locals of the functions that were running.")
        return text.labelled_state([*map(plain, sentences), *parts.state_in_words(state)[1:]])

    def status(self) -> list[str]:
        return [f"Checkpoint: {self._in_words(self.checkpoint)}"] if self.checkpoint else []

    def _in_words(self, checkpoint: Snapshot) -> str:
        return f"%safe rescue gives the variables as they were {self._when(checkpoint)}."

    def _when(self, checkpoint: Snapshot) -> str:
        return f"{_time_into(checkpoint)} into {_cell_of(checkpoint)}{self._place(checkpoint, with_counters=True)}"

    def _place(self, checkpoint: Snapshot, with_counters: bool) -> str:
        facts = []
        if place := _point_of(checkpoint).place:
            self.notebook.place_frames([frame := Frame(python=True, file=place[0], line=place[1])])
            if frame.cell is not None and checkpoint.cell:
                elsewhere = "" if frame.cell == checkpoint.cell.count else f"In[{frame.cell}], "
                facts.append(f"{elsewhere}line {frame.line}")
        if with_counters:
            facts += [f"{name} = {value}" for name, value in checkpoint.counters]
        return f" ({', '.join(facts)})" if facts else ""


def _point_of(checkpoint: Snapshot) -> InsideCell:
    assert isinstance(checkpoint.taken.point, InsideCell)
    return checkpoint.taken.point


def _cell_of(checkpoint: Snapshot) -> str:
    return f"In[{checkpoint.cell.count}]" if checkpoint.cell else "the cell"


def _time_into(checkpoint: Snapshot) -> str:
    return duration_in_words(checkpoint.time - checkpoint.cell.started if checkpoint.cell else 0)
