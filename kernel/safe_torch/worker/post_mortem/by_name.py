"""`%safe rescue NAME...`."""

from types import FrameType

from IPython.core.error import UsageError

from safe_torch.worker.services import Services


def rescue(services: Services, names: list[str], rescued_frames: list[FrameType]) -> None:
    raise UsageError("%safe rescue takes no names yet.")


def names_on_offer(services: Services, rescued_frames: list[FrameType]) -> list[str]:
    return []
