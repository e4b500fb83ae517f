"""What `keep` promises, on any history of snapshots."""

from hypothesis import given, settings
from hypothesis import strategies as st

from safe_torch.protocol.checkpoints import InsideCell
from safe_torch.protocol.gpu import GpuCopies
from safe_torch.protocol.messages import AfterCell, AtFailure, SnapshotTaken
from safe_torch.supervisor.snapshots.retention import UNDO_CELLS, Budget, keep
from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use
from safe_torch.supervisor.snapshots.timeline import Mark, RunningCell

quickly = settings(derandomize=True, deadline=None, max_examples=200)
budgets = st.builds(Budget, st.sampled_from([0, 5, 100]), st.just(Use.UNDO))


@st.composite
def histories(draw):
    """The snapshots, oldest first, and the current one."""
    snapshots, current, depth, cell = [], None, 0, RunningCell(1)
    has_gpu = draw(st.booleans())
    for time, point in enumerate(draw(st.lists(st.sampled_from([AfterCell(), InsideCell("loop"), AtFailure()])))):
        gpu = GpuCopies("", [], draw(st.booleans()), "", False, []) if has_gpu else None
        snapshot = Snapshot(SnapshotTaken(str(time), point, 0.0, [], gpu=gpu), None, Mark(time, None, depth), time=time)
        if snapshot.kind == "after_cell":
            depth += draw(st.integers(0, 2))
            snapshot.mark, snapshot.size = Mark(time, None, depth), draw(st.none() | st.integers(0, 9))
            snapshot.parent, current = current, snapshot
            cell.is_running, cell = False, RunningCell(depth)
        else:
            snapshot.cell, snapshot.is_offered = cell, draw(st.booleans())
        snapshots.append(snapshot)
    return snapshots, current


@quickly
@given(histories(), budgets)
def test_what_a_recovery_or_an_offer_needs_is_kept(history, budget):
    snapshots, current = history
    uses = keep(snapshots, current, budget)
    assert [each for each, use in uses.items() if use is Use.ROLLBACK] == ([current] if current else [])
    assert all(each in uses for each in snapshots if each.is_offered)
    running = [each for each in snapshots if each.is_checkpoint and each.cell.is_running]
    assert any(each in uses for each in running) == bool(running)
    lineage = current.lineage() if current else []
    assert any(each.has_whole_gpu_copies for each in lineage) == any(
        e.has_whole_gpu_copies for e in lineage if e in uses
    )


@quickly
@given(histories(), budgets)
def test_undo_keeps_one_snapshot_a_cell_within_its_budget(history, budget):
    snapshots, current = history
    kept = [each for each, use in keep(snapshots, current, budget).items() if use is Use.UNDO]
    depths = [current.mark.depth - each.mark.depth for each in kept]
    assert len(set(depths)) == len(depths) and set(depths) <= set(range(1, UNDO_CELLS + 1))
    assert sum(each.size or 0 for each in kept) <= budget.undo_bytes and (budget.undo_bytes or not kept)


@quickly
@given(histories(), budgets, st.sampled_from(Use))
def test_a_lower_budget_drops_only_the_lesser_uses(history, budget, least):
    uses = keep(*history, budget)
    assert keep(*history, budget._replace(least_use=least)) == {each: use for each, use in uses.items() if use >= least}
