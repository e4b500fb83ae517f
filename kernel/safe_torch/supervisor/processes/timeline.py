from safe_torch.supervisor.snapshots.timeline import RunningCell, Timeline

__all__ = ["RunningCell", "Timeline"]
