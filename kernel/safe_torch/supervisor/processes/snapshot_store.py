from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.store import SnapshotStore

__all__ = ["Snapshot", "SnapshotStore"]
