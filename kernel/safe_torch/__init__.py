"""A Jupyter kernel in which a native crash is no worse than an exception.

`checkpoint`, `isolated` and `Failure` are public. Importing this package imports nothing else of it.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

__version__ = "0.1.0"
__all__ = ["Failure", "checkpoint", "isolated"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_take_checkpoint: Callable[[], None] | None = None  # set by the kernel


def checkpoint() -> None:
    """Save the running cell's progress now, for `%safe rescue`.

    It does nothing in another kernel, a script or a child process. On another thread than the cell's, it asks for a
    checkpoint at the cell's next whole moment.
    """
    if _take_checkpoint is not None:
        _take_checkpoint()


class Failure(Exception):
    """An isolated call crashed, exited, deadlocked, was killed or ran out of time.

    `name` is the error's name, such as "NativeCrash". `report` is the whole text, with the stacks and the cause.
    """

    def __init__(self, summary: str, name: str = "", report: str = "") -> None:
        super().__init__(summary)
        self.name, self.report = name, report or summary  # a DataLoader raises it again with only a text
        if report:
            self.add_note(report)

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return self.report.splitlines()


@overload
def isolated(
    function: Callable[_Parameters, _Result], *, timeout: float | None = None, fresh: bool = False
) -> Callable[_Parameters, _Result]: ...
@overload
def isolated(
    *, timeout: float | None = None, fresh: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...
def isolated(function: Any = ..., *, timeout: float | None = None, fresh: bool = False) -> Any:
    """Changes to variables stay in the copy: each call runs in a copy of this process, and only its result comes back.

    A crash, a native exit, a deadlock, a kill or `timeout` seconds raise `Failure`. Ordinary exceptions pass through.
    Output shows as it happens, writes to files are real, and the global random states go on as if it had run here.

    With `fresh`, the call runs in a new process, which is sent the function, its arguments and the globals that it
    uses. That is for GPU work once CUDA has started here.

        for config in configs:
            try:
                results[config] = isolated(run)(config)
            except Failure as failure:
                failed[config] = failure.report

    It is also a decorator, with or without arguments.
    """
    if timeout is not None and (isinstance(timeout, bool) or not hasattr(timeout, "__float__")):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if timeout is not None and (timeout <= 0 or math.isnan(timeout)):
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
    if function is ...:
        return functools.partial(isolated, timeout=timeout, fresh=fresh)
    if not callable(function):
        kind = type(function).__name__
        raise TypeError(f"isolated takes a function, and got a value of type {kind}. Write isolated(f)(x).")

    @functools.wraps(function, updated=())
    def call_isolated(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        call = importlib.import_module("safe_torch.rerun.isolation").call
        return call(functools.partial(function, *arguments, **keywords), timeout and float(timeout), fresh)

    return call_isolated
