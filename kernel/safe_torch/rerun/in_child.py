"""The life of a guarded child. Its caller kills it: nothing unwinds into the caller's code."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safe_torch.base import linux, procfs
from safe_torch.examine import faults
from safe_torch.rerun import files, inherited, outcomes, output, random_states
from safe_torch.rerun.channel import Finished, Started, ToCaller
from safe_torch.rerun.outcomes import Raised, Returned

Function = Callable[[], Any]
_FIRST_TO_BE_KILLED = 1000  # when memory runs out


class Ends(NamedTuple):
    """The child's descriptors."""

    channel: int
    dump: int
    outcome: int
    streams: dict[int, int]  # by the standard descriptor that each replaces
    caller: int


def forked(
    function: Function,
    changes: Function | None,
    ends: Ends,
    states: random_states.States | None,
    open_files: files.OpenFiles,
    threads: list[threading.Thread],
) -> None:
    with never_returning():
        guard(ends)
        inherited.disown(threads)
        files.adopt(open_files)
        output.redirect(ends.streams)

        def prepare() -> Function:
            if changes:
                changes()
            random_states.begin_forked(states)
            return function

        serve(prepare, ends, states, is_fresh=False)


def guard(ends: Ends) -> None:
    linux.mark_as_watched()
    linux.die_with_parent()
    if os.getppid() != ends.caller:
        os._exit(1)
    linux.adopt_orphans()  # so that the caller finds all that the call has started
    linux.set_oom_score_adjustment(_FIRST_TO_BE_KILLED)
    for descriptor in (ends.channel, ends.dump, ends.outcome):
        os.set_inheritable(descriptor, False)
    if procfs.shows_signal_masks():
        faults.arm_guarded(ends.dump)
    else:  # nobody would see that it has parked
        faulthandler.enable(ends.dump)
    # Stop goes to the whole group. It ends the call even in native code, and even if the caller is not the main thread.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def serve(prepare: Callable[[], Function], ends: Ends, states: random_states.States | None, is_fresh: bool) -> None:
    caller, callers_error = ToCaller(ends.channel), sys.exception()
    output.relay_displays(caller)
    figures = output.open_figures()
    outcome: Returned | Raised
    try:
        function = prepare()
        if is_fresh:  # its start is not the call's time
            caller.send(Started())
        outcome = Returned(function())
    except BaseException as error:
        outcome = Raised(error)
    if not caller.is_ours:  # the function forked, and its child came back
        os._exit(isinstance(outcome, Raised))
    changed = random_states.changed_since(states)
    try:
        output.show_figures(besides=figures)
        inherited.wait_for_threads()
        files.flush_at_end()
    except Exception as error:  # the disk is full, say
        outcome = outcome if isinstance(outcome, Raised) else Raised(error)
    with open(ends.outcome, "wb") as file:
        outcomes.write(outcome, file, callers_error)
    inherited.run_exit_handlers()
    caller.send(Finished(changed))


@contextlib.contextmanager
def never_returning() -> Iterator[None]:
    try:
        yield
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)
