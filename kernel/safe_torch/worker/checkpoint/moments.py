"""Which moments of a running cell are whole, from the best to the least good.

A reach of N takes in the notebook's loops that are nested at most N deep. An inner loop may be one part of a step of
the outer one, so it is accepted only when the outer one has not come round.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from safe_torch.base.objects import with_subclasses
from safe_torch.protocol.checkpoints import Moment
from safe_torch.worker.checkpoint.bytecode import loops_of
from safe_torch.worker.checkpoint.trainers import training_in

WIDEST_REACH = 3  # any loop, and any optimizer step


class Moments(NamedTuple):
    loop_tops: dict[CodeType, set[int]]
    returns: set[CodeType]  # of an optimizer's step, or a trainer's


def within(reach: int, stacks: list[list[FrameType]], is_notebook_code: Callable[[FrameType], bool]) -> Moments:
    tops: dict[CodeType, set[int]] = {}
    returns = _optimizer_steps() if reach else set()
    for stack in stacks:
        depth = 0
        if training := training_in(stack):  # a loop that it calls is one part of its step
            stack = stack[: stack.index(training.frame)]
            returns = training.returns_to_watch(reach)
        for frame in filter(is_notebook_code, stack):
            loops = loops_of(frame.f_code)
            for loop in loops:
                round_it = sum(1 for other in loops if other is not loop and other.holds(loop.top))
                if depth + round_it <= reach or reach == WIDEST_REACH:
                    tops.setdefault(frame.f_code, set()).add(loop.top)
            depth += sum(1 for loop in loops if loop.holds(frame.f_lasti))
    return Moments(tops, returns)


def _optimizer_steps() -> set[CodeType]:
    """torch wraps the `step` of each optimizer class once it has an instance. Its own hooks are no use here: their
    table cannot be changed while a step may be reading it."""
    base = getattr(sys.modules.get("torch.optim.optimizer"), "Optimizer", None)
    classes = with_subclasses(base) if base else []
    steps = (vars(each).get("step") for each in classes)
    return {step.__code__ for step in steps if step and getattr(step, "hooked", False) and hasattr(step, "__code__")}


def at_return(reach: int, stack: list[FrameType], is_notebook_code: Callable[[FrameType], bool]) -> Moment | None:
    """Given the stack of a watched function that is returning. A notebook's own loop has more to do after its step."""
    *outer, step = stack
    if training := training_in(stack):
        is_whole = step.f_code in training.returns_to_watch(reach) and training.trainer.is_whole(step)
        return "trainer" if is_whole else None
    if any(frame.f_code is step.f_code for frame in outer):  # one optimizer wraps another
        return None
    callers = [frame for frame in outer if not str(frame.f_globals.get("__name__")).startswith("torch.")]
    return "step" if reach == WIDEST_REACH or not (callers and is_notebook_code(callers[-1])) else None
