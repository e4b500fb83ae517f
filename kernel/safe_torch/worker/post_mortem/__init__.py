"""Looking into a failure afterwards: `%debug`, `%tb` and `%safe rescue`. The work is done in throwaway copies."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from IPython.core.error import UsageError

from safe_torch.base.words import listed
from safe_torch.protocol.messages import Action
from safe_torch.worker.kernel.magic import Subcommand
from safe_torch.worker.post_mortem.frames import cut_our_end_off, locals_of
from safe_torch.worker.services import Services

_LAST_ERROR = ("last_type", "last_value", "last_traceback", "last_exc")


def install(
    services: Services, request: Callable[[Action], None], rescued_frames: Callable[[], list[FrameType]]
) -> Subcommand:
    _extend_debugging(services)
    _ignore_usage_errors(services.shell)

    def rescue(arguments: list[str]) -> None:
        from safe_torch.worker.post_mortem import by_name

        names = [name for argument in arguments for name in argument.split(",") if name and name != "--at-crash"]
        if unknown := [name for name in names if not name.isidentifier()]:
            raise UsageError(f"{unknown[0]!r} is not the name of a variable. Use: {subcommand.synopsis}")
        if names:
            by_name.rescue(services, names, [] if "--at-crash" in arguments else rescued_frames())
        else:
            request("rescue --at-crash" if arguments else "rescue")

    def complete() -> list[str]:
        from safe_torch.worker.post_mortem import by_name

        return ["--at-crash", *by_name.names_on_offer(services, rescued_frames())]

    summary = "Get the work of the cell that failed: all of it, or the variables that you name."
    subcommand = Subcommand("rescue", "[--at-crash] [NAME...]", summary, rescue, complete)
    return subcommand


def locals_in_words(rescued_frames: list[FrameType]) -> list[str]:
    if names := list(locals_of(rescued_frames)):
        return [f"`%debug` and `%safe rescue NAME` reach the running functions' locals: {listed(names, 12)}."]
    return []


def _extend_debugging(services: Services) -> None:
    shell = services.shell
    open_debugger, show_traceback = shell.debugger, shell.find_line_magic("tb")

    @functools.wraps(open_debugger)
    def debugger(force: bool = False) -> None:
        from safe_torch.worker.post_mortem import debugging

        if not (force and debugging.debug_failure(services)):
            cut_our_end_off(vars(sys).get("last_traceback"))
            open_debugger(force)

    def tb(line: str) -> None:
        from safe_torch.worker.post_mortem import debugging

        if not debugging.show_failure(services, line):
            show_traceback(line)

    tb.__doc__, shell.debugger = show_traceback.__doc__, debugger
    shell.register_magic_function(tb, "line")


def _ignore_usage_errors(shell: Any) -> None:
    """IPython keeps one as the last error, so after a mistyped `%safe`, `%debug` would open in our files."""
    last: dict[str, Any] = {}

    def remember() -> None:
        last.update((name, vars(sys)[name]) for name in _LAST_ERROR if name in vars(sys))

    def restore() -> None:
        if isinstance(vars(sys).get("last_value"), UsageError):
            for name in _LAST_ERROR:
                vars(sys).pop(name, None)
            vars(sys).update(last)
        last.clear()

    shell.events.register("pre_execute", remember)
    shell.events.register("post_execute", restore)
