"""Which snapshots are kept. All of retention is `keep`, which is pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use

UNDO_CELLS = 3


class Budget(NamedTuple):
    undo_bytes: int
    least_use: Use | int = Use.UNDO  # raised when memory is short


def keep(snapshots: Sequence[Snapshot], current: Snapshot | None, budget: Budget) -> dict[Snapshot, Use]:
    """`snapshots` come oldest first, and `current` is the one whose state the worker continues."""
    wanted = [*_between_cells(current, budget.undo_bytes), *_inside_cells(snapshots, current)]
    # One that has several uses is kept for the last.
    return {snapshot: use for snapshot, use in sorted(wanted, key=lambda pair: pair[1]) if use >= budget.least_use}


def _between_cells(current: Snapshot | None, undo_bytes: int) -> Iterator[tuple[Snapshot, Use]]:
    if current is None:
        return
    yield current, Use.ROLLBACK
    ancestors = current.lineage()[1:]
    if not current.has_whole_gpu_copies and (whole := [each for each in ancestors if each.has_whole_gpu_copies]):
        yield whole[0], Use.GPU_COPIES
    depth, held = current.mark.depth, 0
    for snapshot in ancestors if undo_bytes else ():
        held += snapshot.size or 0
        if held > undo_bytes or snapshot.mark.depth < current.mark.depth - UNDO_CELLS:
            return
        if snapshot.mark.depth < depth:  # else a newer one holds the same cells
            depth = snapshot.mark.depth
            yield snapshot, Use.UNDO


def _inside_cells(snapshots: Sequence[Snapshot], current: Snapshot | None) -> Iterator[tuple[Snapshot, Use]]:
    for snapshot in snapshots:
        if snapshot.is_offered:
            yield snapshot, Use.POST_MORTEM if snapshot.kind == "failure" else Use.RESCUE
    if best := best_checkpoint([each for each in snapshots if _may_yet_be_offered(each, current)]):
        yield best, Use.RESCUE


def best_checkpoint(snapshots: Sequence[Snapshot]) -> Snapshot | None:
    """The newest, unless an older one has whole copies of the GPU's data and it has not."""
    checkpoints = (each for each in reversed(snapshots) if each.is_checkpoint)
    return max(checkpoints, key=lambda each: each.has_whole_gpu_copies, default=None)


def _may_yet_be_offered(snapshot: Snapshot, current: Snapshot | None) -> bool:
    if snapshot.cell is None or snapshot.is_offered:
        return False
    # A cell whose GPU dies ends like any other. Only the snapshot after it shows that its checkpoint is needed.
    awaits_word_of_gpu = snapshot.taken.gpu is not None and (current is None or current.time < snapshot.time)
    return snapshot.cell.is_running or awaits_word_of_gpu
