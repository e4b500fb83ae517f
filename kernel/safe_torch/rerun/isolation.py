"""One call of `safe_torch.isolated`: turns what `run` found into a result or an exception."""

import functools
import inspect
import re
import warnings
from typing import Any

from safe_torch import Failure
from safe_torch.base.incident import Incident
from safe_torch.forking.child import has_started_gpu
from safe_torch.rerun.outcomes import Returned
from safe_torch.rerun.running import run

_ABOUT_THE_GPU = re.compile(r"\bcu(da|blas|dnn)|nccl|\bhip(error|\b)", re.IGNORECASE)
_USE_FRESH = (
    "CUDA had already started in this process, and a copy of it cannot use the GPU. "
    "Use isolated(..., fresh=True), which runs the call in a new process."
)


def call(function: functools.partial[Any], timeout: float | None, fresh: bool) -> Any:
    __tracebackhide__ = True
    if inspect.iscoroutinefunction(function):
        raise TypeError("An async function cannot be isolated. Isolate a plain one that runs it with asyncio.run.")
    is_gpu_barred = not fresh and has_started_gpu()
    outcome = run(function, timeout=timeout, fresh=fresh)
    if isinstance(outcome, Returned):
        for note in outcome.notes:
            warnings.warn(note, stacklevel=3)
        return outcome.value
    if isinstance(outcome, Incident):
        raise _failure(outcome, _name_of(function.func), is_gpu_barred)
    error = outcome.error
    if is_gpu_barred and _ABOUT_THE_GPU.search(f"{type(error).__name__} {error}"):
        raise RuntimeError(_USE_FRESH) from error
    try:
        raise error
    finally:
        del error, outcome  # this frame is in its traceback


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _failure(incident: Incident, function_name: str, is_gpu_barred: bool) -> Failure:
    from safe_torch.base import secrets, words
    from safe_torch.report import parts, text

    incident = secrets.mask_fields(incident)
    name = parts.ERROR_NAMES[incident.kind]
    lines = text.render(incident, with_values=True)
    state = [f"Only this call of {words.plain(function_name)} was lost. The caller's variables are as they were."]
    if is_gpu_barred and incident.kind != "timeout":
        state.append(f"If it did GPU work, that is the cause: {_USE_FRESH}")
    report = "\n".join(re.sub(r"\x1b\[[0-9;]*m", "", line) for line in [*lines, *text.labelled_state(state)])
    return Failure(f"{name} in {function_name}: {parts.headline(incident)}", name, report)
