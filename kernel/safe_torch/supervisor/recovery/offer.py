"""What is kept of the last cell that failed: its checkpoint, and the copy of its process.

The offer lasts until a newer failure replaces it or its memory is needed, and the user is told when it goes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from safe_torch.base.incident import Frame, Incident
from safe_torch.base.words import duration_in_words, plain
from safe_torch.protocol.checkpoints import MOMENT_IN_WORDS, InsideCell, how_to_go_on, place_in_words
from safe_torch.report import text
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.processes.process import Process
from safe_torch.supervisor.snapshots.retention import best_checkpoint
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.snapshots.timeline import Timeline

_ENDINGS = {
    "crash": "the crash",
    "exit": "the exit",
    "forced_stop": "the stop",
    "deadlock": "the deadlock was ended",
    "out_of_memory": "memory ran out",
}
_RESCUED = "it was rescued"
_NO_FAILURE = "nothing has failed in this kernel"


@dataclass
class _Kept:
    cell: str = "the cell"  # "In[3]"
    incident: Incident | None = None  # None after an ordinary exception
    failed_at: float = 0.0
    checkpoint: Snapshot | None = None
    failed_copy: Snapshot | None = None
    why_no_copy: str = _NO_FAILURE
    why_no_checkpoint: str = ""
    may_be_damaged: bool = False
    has_outlived_its_gpu: bool = False
    used_by: int | None = None  # the cell of its rescue
    worker_has_frames: bool = False  # since that rescue
    sentences: list[str] = field(default_factory=list)  # in the incident's report


@dataclass
class RescueOffer:
    store: SnapshotStore
    timeline: Timeline
    notebook: Notebook
    notices: Notices
    why_cell_has_no_checkpoint: Callable[[], str]

    def __post_init__(self) -> None:
        self._kept, self._replaced = _Kept(), ""
        self._newest_error: Incident | None = None  # None if that is an ordinary exception

    @property
    def has_the_last_whole_gpu_copies(self) -> bool:
        kept = self._kept
        return kept.checkpoint is not None and kept.has_outlived_its_gpu and kept.used_by is None

    def make(self, incident: Incident, failed_copy: Process | str, failed_at: float) -> None:
        """`failed_copy` may be the reason why there is none."""
        from safe_torch.diagnosis import is_heap_corruption

        self._newest_error = incident
        if incident.activity != "cell" and isinstance(failed_copy, str):
            return
        cell = f"In[{incident.cell}]" if incident.cell else f"the {incident.activity}"
        kept = _Kept(cell, incident, failed_at, self.store.checkpoint, may_be_damaged=is_heap_corruption(incident))
        kept.why_no_checkpoint = self.why_cell_has_no_checkpoint() if self.timeline.running else ""
        self._replaced = self._replace(kept)
        if isinstance(failed_copy, str):
            kept.why_no_copy = f"there is no copy of the process in which {cell} failed, because {failed_copy}"
        else:
            kept.failed_copy = self.store.add_failed_copy(failed_copy)
        if kept.checkpoint:
            kept.checkpoint.culprits += [each.id for each in incident.threads if each.culprit and not each.runs_cell]

    def add_to(self, incident: Incident) -> None:
        if incident is self._kept.incident and incident.state:
            self._kept.sentences = self._sentences()
            incident.state.notes[:0] = filter(None, [*self._kept.sentences, self._replaced])

    def note_exception(self) -> None:
        self._newest_error = None

    def cell_raised(self, name: str) -> None:
        """Stop is no failure, and must not take the offer of a real one away."""
        if name != "KeyboardInterrupt" and (checkpoint := self.store.newest_checkpoint):
            self._offer_checkpoint(checkpoint, f"ended in {name}")

    def note_snapshot(self, snapshot: Snapshot) -> None:
        kept = self._kept
        if kept.checkpoint and kept.used_by is not None and (snapshot.mark.undoable_cell or 0) > kept.used_by:
            # It stayed in case the rescue was undone at once.
            kept.checkpoint.is_offered, kept.checkpoint, kept.why_no_checkpoint = False, None, _RESCUED
        self._offer_if_gpu_died(snapshot)

    def note_undo(self, cell: int) -> list[str]:
        """Returns a sentence if that cell was the rescue."""
        kept = self._kept
        if cell != kept.used_by:
            return []
        kept.used_by, kept.worker_has_frames = None, False
        return [
            f"The checkpoint of {kept.cell} is gone."
            if kept.why_no_checkpoint == _RESCUED
            else "`%safe rescue` repeats it."
        ]

    def _offer_if_gpu_died(self, snapshot: Snapshot) -> None:
        """A cell whose GPU dies may end like any other. Only the snapshot after it shows that."""
        if snapshot.kind != "after_cell" or not (snapshot.taken.gpu and snapshot.taken.gpu.failure):
            return
        since = snapshot.parent.time if snapshot.parent else 0.0
        checkpoint = best_checkpoint([each for each in self.store.held if each.time > since])
        if checkpoint and checkpoint.has_whole_gpu_copies:
            if checkpoint is not self._kept.checkpoint:
                self._offer_checkpoint(checkpoint, "lost the GPU")
            self._kept.has_outlived_its_gpu = True

    def _offer_checkpoint(self, checkpoint: Snapshot, ending: str) -> None:
        cell = f"In[{checkpoint.cell.count}]" if checkpoint.cell else "the cell"
        replaced = self._replace(_Kept(cell, checkpoint=checkpoint, why_no_copy=f"{cell} did not crash: it {ending}"))
        self.notices.say(f"%safe rescue gives the variables as they were {self.as_of(checkpoint)}. {replaced}".strip())

    def _replace(self, newer: _Kept) -> str:
        """Returns a sentence on what that ends."""
        older, self._kept = self._kept, newer
        _take_out_of_report(older)
        gone = [each for each in (older.checkpoint, older.failed_copy) if each]
        for snapshot in (*gone, *self.store.held):
            snapshot.is_offered = False
        if newer.checkpoint:
            newer.checkpoint.is_offered = True
        self.store.apply_retention()
        return f"This replaces what was kept of {older.cell}." if gone and older.used_by is None else ""

    def note_loss(self, snapshot: Snapshot, reason: str) -> None:
        kept = self._kept
        if snapshot is kept.checkpoint:
            kept.checkpoint, kept.why_no_checkpoint = None, reason
            if kept.used_by is None:
                self.notices.say(f"the checkpoint of {kept.cell} can no longer be rescued: {reason}.")
        elif snapshot is kept.failed_copy:
            kept.failed_copy = None
            kept.why_no_copy = f"the copy of the process in which {kept.cell} failed is gone, as {reason}"
            self.notices.say(f"{kept.why_no_copy}.")
        else:
            return
        _take_out_of_report(kept)

    def for_a_rescue(self, at_crash: bool) -> Snapshot | str:
        """Or else why there is none."""
        kept = self._kept
        if at_crash:
            return kept.failed_copy or kept.why_no_copy
        if kept.used_by is not None:
            again = " (%safe rescue --at-crash goes back to the failure itself)" if kept.failed_copy else ""
            return f"the rescue of {kept.cell} has been used{again}"
        return kept.checkpoint or kept.failed_copy or self._why_neither()

    def for_reading(self, may_be_checkpoint: bool) -> Snapshot | str:
        kept = self._kept
        if not may_be_checkpoint:
            return kept.failed_copy or kept.why_no_copy
        return kept.failed_copy or kept.checkpoint or self._why_neither()

    @property
    def worker_has_frames(self) -> bool:
        """Whether those of the worker's latest rescue belong to this failure, and not to an older one."""
        return self._kept.worker_has_frames

    def for_debugging(self) -> Snapshot | str:
        """An empty reason means that the newest error is the worker's own."""
        if self._newest_error is None:
            return ""
        if self._newest_error is not self._kept.incident:
            return "the last failure was outside any cell, and no copy of its process was kept"
        return self.for_reading(may_be_checkpoint=False)

    def _why_neither(self) -> str:
        kept = self._kept
        why = f" ({kept.why_no_checkpoint})" if kept.why_no_checkpoint else ""
        return f"there is no checkpoint{why}, and {kept.why_no_copy}"

    @property
    def incident(self) -> Incident | None:
        return self._kept.incident

    def use_up(self, snapshot: Snapshot, has_frames: bool) -> tuple[list[str], list[str]]:
        """What to show of a rescue: sentences on the state, and lines on how to go on."""
        kept, point = self._kept, snapshot.taken.point
        kept.used_by, kept.worker_has_frames = self.timeline.now.undoable_cell or 0, has_frames
        _take_out_of_report(kept)
        if not isinstance(point, InsideCell):
            self._newest_error = kept.incident
            return [
                f"your variables are as they were {self.as_of(snapshot)}, in a fresh process.",
                *self.warnings(snapshot),
                *self._locals(),
            ], []
        if has_frames:
            self.note_exception()  # the worker has left the cell by one
        opening = f"your variables are as they were {self.as_of(snapshot)}, {MOMENT_IN_WORDS[point.moment]}."
        advice = how_to_go_on(point, snapshot.progress, self._line(snapshot))
        lines = text.labelled("Next:", plain(advice)) if advice else []
        lines += [f"    {plain(line)}" for line in snapshot.progress.resume_code]
        return [opening, *self._damage()], lines

    def status(self) -> list[str]:
        kept, lines = self._kept, []
        if kept.checkpoint and kept.used_by is None:
            lines.append(f"Checkpoint: %safe rescue gives the variables as they were {self.as_of(kept.checkpoint)}.")
        if kept.failed_copy:
            lines.append(
                f"Failed process: a copy from {kept.cell} is kept for %debug, %safe rescue and %safe why, "
                f"and holds {kept.failed_copy.own_memory} of its own."
            )
        return lines

    def as_of(self, snapshot: Snapshot) -> str:
        """Follows "as they were"."""
        if not snapshot.is_checkpoint:
            return f"when {self._kept.cell} failed"
        return f"{_time_into(snapshot)} into {self._kept.cell}{place_in_words(self._line(snapshot), snapshot.progress)}"

    def warnings(self, snapshot: Snapshot) -> list[str]:
        point = snapshot.taken.point
        is_whole = isinstance(point, InsideCell) and point.moment != "anywhere"
        return ([] if is_whole else ["The cell may have been in mid-step."]) + self._damage()

    def _damage(self) -> list[str]:
        return ["The heap was corrupt, so values may be damaged."] if self._kept.may_be_damaged else []

    def _sentences(self) -> list[str]:
        kept, sentences = self._kept, []
        if checkpoint := kept.checkpoint:
            ending = _ENDINGS.get(kept.incident.kind if kept.incident else "", "it ended")
            when = (
                f"{_time_into(checkpoint)} into the cell, {duration_in_words(kept.failed_at - checkpoint.time)} before"
            )
            place = place_in_words(self._line(checkpoint), checkpoint.progress)
            sentences = [f"`%safe rescue` gives them as they were {when} {ending}{place}.", *self.warnings(checkpoint)]
        if kept.failed_copy:
            everything = "`%safe rescue --at-crash`" if checkpoint else "`%safe rescue`"
            sentences += [
                *self._locals(),
                f"{everything} gives all the variables as they were at the failure, and `%debug` opens it.",
            ]
        return sentences

    def _locals(self) -> list[str]:
        names = self._kept.incident.locals_worth_keeping[:6] if self._kept.incident else []
        return (
            [f"`%safe rescue {' '.join(names)}` copies {'those locals' if names[1:] else 'that local'}."]
            if names
            else []
        )

    def _line(self, checkpoint: Snapshot) -> str:
        point = checkpoint.taken.point
        if not (isinstance(point, InsideCell) and point.place and checkpoint.cell):
            return ""
        self.notebook.place_frames([frame := Frame(python=True, file=point.place[0], line=point.place[1])])
        if frame.cell is None:
            return ""
        return f"line {frame.line}" if frame.cell == checkpoint.cell.count else f"In[{frame.cell}], line {frame.line}"


def _take_out_of_report(kept: _Kept) -> None:
    """`%safe report` must not offer what is gone."""
    if kept.incident and (state := kept.incident.state):
        state.notes = [note for note in state.notes if note not in kept.sentences]


def _time_into(checkpoint: Snapshot) -> str:
    return duration_in_words(checkpoint.time - checkpoint.cell.started if checkpoint.cell else 0)
