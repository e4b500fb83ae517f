"""Messages about checkpoints."""

from typing import Literal

from safe_torch.protocol.tagged import AnsweredWith, Tagged


class CheckpointSkipped(Tagged, frozen=True):
    reason: str


Moment = Literal["asked", "statement", "loop", "step", "anywhere"]


class InsideCell(Tagged, frozen=True):
    moment: Moment
    place: tuple[str, int] | None = None  # the innermost notebook file and line
    search_seconds: float = 0.0  # what watching for the moment cost the cell


class SeekCheckpoint(AnsweredWith[bool], frozen=True):
    """Its answer says only that it was heard. Both are in seconds."""

    grace: float  # for each kind of moment to come, before the next best will do
    timeout: float  # for any whole moment to come
