from safe_torch.supervisor.recovery.after_failure import Examine

__all__ = ["Examine"]
