"""The throwaway process that describes a failure from inside.

Reading a value can crash or hang, for a bad value may be why we are here. So it sends its whole Account again after
each step, the riskiest steps come last, and the examiner keeps the last Account that arrived.
"""

import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from safe_torch.base import procfs
from safe_torch.base.incident import Frame, Scope, Value
from safe_torch.evidence.stacks import fold_repeats
from safe_torch.examine import contents, describe, inputs, scopes

SECONDS = 5.0  # for all of it, on a loaded machine
_READING_CPU_SECONDS, _READING_SECONDS = 0.3, 1.0


@dataclass
class Account:
    stacks: dict[int, list[Frame]] = field(default_factory=dict)  # Python's own, by thread
    scopes: list[Scope] = field(default_factory=list)
    in_loop: bool = False
    looped_function: str = ""
    locals_worth_keeping: list[str] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    largest: list[Value] | None = None
    secrets: list[str] = field(default_factory=list)  # to mask in source lines and last words too
    is_whole: bool = False


def run(
    connection: int,
    stacks: dict[int, list[FrameType]],
    frames: list[FrameType],
    reads_contents: bool,
    variables_to_measure: Mapping[str, Any] | None,
) -> None:
    _become_harmless(connection)
    account = Account({thread: python_frames(stack) for thread, stack in stacks.items()})
    with open(connection, "w") as answers:
        for _ in _steps(account, frames, reads_contents, variables_to_measure):
            print(json.dumps(account, default=vars), file=answers, flush=True)


def python_frames(stack: list[FrameType]) -> list[Frame]:
    return fold_repeats(
        [Frame(each.f_code.co_name, python=True, file=each.f_code.co_filename, line=each.f_lineno) for each in stack]
    )


def _become_harmless(connection: int) -> None:
    """It holds nothing open, says nothing, and ends in time."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in procfs.own_descriptors(besides={connection, nothing}):
        os.dup2(nothing, descriptor)
    sys.stdout = sys.stderr = None
    warnings.simplefilter("ignore")
    signal.setitimer(signal.ITIMER_REAL, SECONDS)


def _steps(
    account: Account, frames: list[FrameType], reads_contents: bool, variables_to_measure: Mapping[str, Any] | None
) -> Iterator[None]:
    yield
    own = scopes.users_frames(frames)
    account.in_loop, account.looped_function = scopes.loop_of(own)
    account.secrets = scopes.secrets_in(own)
    account.scopes, shown = scopes.items_of(own)
    yield
    used = inputs.of_failure(frames, own, shown)
    account.values = [each.value for each in used]
    account.locals_worth_keeping = scopes.locals_worth_keeping(own)
    yield
    if variables_to_measure is not None:
        account.largest = describe.largest(variables_to_measure, scopes.locals_of(own))
        yield
    if reads_contents:
        contents.prepare(_READING_CPU_SECONDS, _READING_SECONDS)
        for value, item in used:
            if traits := contents.traits_of(value, item):
                for same in (value, *(each.value for each in shown if each.item is item and each.value is not value)):
                    same.traits += traits
                yield
    account.is_whole = True
    yield
