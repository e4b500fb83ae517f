"""Messages about checkpoints, and the words for where in its cell one was taken."""

from typing import Literal

import msgspec

from safe_torch.protocol.tagged import AnsweredWith, Tagged


class CheckpointSkipped(Tagged, frozen=True):
    reason: str


Moment = Literal["asked", "statement", "loop", "trainer", "step", "anywhere"]

MOMENT_IN_WORDS: dict[Moment, str] = {
    "asked": "where it called checkpoint()",
    "statement": "between two of its statements",
    "loop": "between two passes of a loop",
    "trainer": "between two steps of the trainer",
    "step": "just after an optimizer step, so a scheduler or a step counter may be one behind",
    "anywhere": "at no whole moment, so they may be in mid-step",
}


class InsideCell(Tagged, frozen=True):
    moment: Moment
    place: tuple[str, int] | None = None  # the innermost notebook file and line
    search_seconds: float = 0.0  # what watching for the moment cost the cell


class SeekCheckpoint(AnsweredWith[bool], frozen=True):
    """Its answer says only that it was heard. Both are in seconds."""

    grace: float  # for each kind of moment to come, before the next best will do
    timeout: float  # for any whole moment to come


class Progress(msgspec.Struct, frozen=True):
    """How far the loops round a checkpoint had come. It holds values, so it is never saved in a file."""

    counters: list[str] = []  # such as "after epoch = 58"
    next_pass: str = ""  # sentences
    resume_code: list[str] = []  # the lines that resume a trainer


def place_in_words(line: str, progress: Progress | None = None) -> str:
    """Such as " (line 3, after epoch = 58)". `line` is "line 3", "In[2], line 3", or "" if it is not known."""
    facts = ", ".join(filter(None, [line, *(progress.counters if progress else ())]))
    return f" ({facts})" if facts else ""


def how_to_go_on(point: InsideCell, progress: Progress, line: str) -> str:
    """What to say after a rescue, above `progress.resume_code`. It may be empty."""
    if point.moment == "statement" and line:
        return f"The earlier statements had run: go on from {line}."
    return progress.next_pass
