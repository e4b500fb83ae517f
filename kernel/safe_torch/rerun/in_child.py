"""The life of a guarded child. Its caller kills it: nothing unwinds into the caller's code."""

import contextlib
import gc
import linecache
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from safe_torch.base import linux
from safe_torch.examine import faults
from safe_torch.rerun import files, inherited, outcomes, output, random_states
from safe_torch.rerun.channel import Finished, Started, ToCaller
from safe_torch.rerun.outcomes import Raised, Returned
from safe_torch.variables.load import load

Function = Callable[[], Any]
CALL, CHANGES = "the call", "the changes"
_FIRST_TO_BE_KILLED = 1000  # when memory runs out


class Ends(NamedTuple):
    """The child's descriptors."""

    channel: int
    dump: int
    outcome: int
    streams: dict[int, int]  # by the standard descriptor that each replaces
    caller: int


@dataclass
class Setting:
    """What a fresh child is told of its caller, before the call itself."""

    ends: Ends
    arguments: list[str]
    has_shell: bool
    cells: dict[str, Any]  # linecache's entries that no file backs
    random_states: random_states.States | None


def forked(
    function: Function,
    changes: Function | None,
    ends: Ends,
    states: random_states.States | None,
    open_files: files.OpenFiles,
    threads: list[threading.Thread],
) -> None:
    with _never_returning():
        _guard(ends)
        inherited.disown(threads)
        files.adopt(open_files)
        output.redirect(ends.streams)

        def prepare() -> Function:
            if changes:
                changes()
            random_states.begin_forked(states)
            return function

        _serve(prepare, ends, states, open_files)


def fresh(descriptor: int) -> None:
    with _never_returning(), open(descriptor, "rb") as source:
        source.seek(0)
        setting: Setting = pickle.load(source)
        _guard(setting.ends)
        sys.argv[:] = setting.arguments
        linecache.cache.update(setting.cells)
        output.redirect(setting.ends.streams)
        if setting.has_shell:
            output.start_shell()

        def prepare() -> Function:
            if (changes := _received(source, CHANGES)) is not None:
                changes()
            function: Function = _received(source, CALL)
            source.close()
            gc.freeze()
            random_states.begin_fresh(setting.random_states)
            return function

        _serve(prepare, setting.ends, setting.random_states, None)


def _received(source: Any, name: str) -> Any:
    namespace = vars(sys.modules["__main__"])
    for lost, reason in load(source, namespace).lost.items():
        raise TypeError(f"With fresh=True, {lost} did not arrive in the new process: {reason}.")
    return namespace.pop(name)


def _guard(ends: Ends) -> None:
    linux.mark_as_watched()
    linux.die_with_parent()
    if os.getppid() != ends.caller:
        os._exit(1)
    linux.adopt_orphans()  # so that the caller finds all that the call has started
    linux.set_oom_score_adjustment(_FIRST_TO_BE_KILLED)
    for descriptor in (ends.channel, ends.dump, ends.outcome):
        os.set_inheritable(descriptor, False)
    faults.arm_guarded(ends.dump)
    # Stop goes to the whole group. It ends the call even in native code, and even if the caller is not the main thread.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _serve(
    prepare: Callable[[], Function], ends: Ends, states: random_states.States | None, open_files: files.OpenFiles | None
) -> None:
    caller, callers_error = ToCaller(ends.channel), sys.exception()
    output.relay_displays(caller)
    figures = output.open_figures()
    outcome: Returned | Raised
    try:
        function = prepare()
        if open_files is None:  # a fresh child's start is not the call's time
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
        files.flush_at_end(open_files)
    except Exception as error:  # the disk is full, say
        outcome = outcome if isinstance(outcome, Raised) else Raised(error)
    with open(ends.outcome, "wb") as file:
        outcomes.write(outcome, file, callers_error)
    inherited.run_exit_handlers()
    caller.send(Finished(changed))


@contextlib.contextmanager
def _never_returning() -> Iterator[None]:
    try:
        yield
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)
