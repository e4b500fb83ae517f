"""The registry of rules. A rule is a pure function from clues to a verdict, or to None when it has nothing to say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from safe_torch.base.incident import Certainty, Kind
from safe_torch.diagnosis.clues import Clues

DEATHS: tuple[Kind, ...] = ("crash", "exit")
HANGS: tuple[Kind, ...] = ("deadlock", "stall", "forced_stop", "exit_hang")
UNPROVEN_HANGS: tuple[Kind, ...] = ("stall", "forced_stop")


class Rank(IntEnum):
    """Findings are ordered by rank, then by certainty. But own words lead, unless a cause is surer than they are."""

    CAUSE = 0  # names what went wrong
    WORDS = 1  # quotes the failing code: left out once a cause is certain, or is drawn from those words
    FACTOR = 2  # a circumstance that may lie behind a cause
    SYMPTOM = 3  # only restates the failure: left out once anything above is likely
    FALLBACK = 4  # given only when there is nothing else to say
    PATTERN = 5  # drawn from other failures: never the answer on its own


@dataclass(frozen=True)
class Verdict:
    certainty: Certainty
    cause: str
    advice: str
    evidence: Sequence[str]


Check = Callable[[Clues], Verdict | None]


@dataclass(frozen=True)
class Rule:
    name: str
    family: str
    sign: str  # what it looks for, in words
    kinds: tuple[Kind, ...]
    rank: Rank
    check: Check


RULES: list[Rule] = []


def rule(name: str, kinds: tuple[Kind, ...] = ("crash",), rank: Rank = Rank.CAUSE) -> Callable[[Check], Check]:
    """Register a check. Its docstring and its module's name become its row in docs/causes.md."""

    def register(check: Check) -> Check:
        sign = " ".join((check.__doc__ or "").split())
        RULES.append(Rule(name, check.__module__.rpartition(".")[2], sign, kinds, rank, check))
        return check

    return register
