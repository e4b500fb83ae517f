"""Moved."""

from safe_torch.forking.deferral import signal_handlers_deferred

__all__ = ["signal_handlers_deferred"]
