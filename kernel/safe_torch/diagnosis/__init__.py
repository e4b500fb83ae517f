"""Why a failure happened and what to try: pure rules over an `Incident`."""

from safe_torch.diagnosis.engine import diagnose, diagnose_again
from safe_torch.diagnosis.families.heap import is_heap_corruption
from safe_torch.diagnosis.next_steps import next_steps

__all__ = ["diagnose", "diagnose_again", "is_heap_corruption", "next_steps"]
