"""Extends fault handling to the processes that user code starts through fork or multiprocessing."""

import contextlib
import multiprocessing.process
import os
import sys
from typing import Any

from safe_torch.base import linux
from safe_torch.examine import faults, pools

# The child may run another Python, in which we are not installed, or in another version.
_ARM_IF_INSTALLED = """
try:
    from safe_torch.examine.children import arm_spawned
    arm_spawned(supervisor, alarm, segment)
except (ImportError, TypeError):
    pass
"""


class _ArmsWhenUnpickled:
    def __init__(self, supervisor: int, alarm: int, segment: int | None) -> None:
        self._names = {"supervisor": supervisor, "alarm": alarm, "segment": segment}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_ARM_IF_INSTALLED, self._names)


def arm_forked(supervisor: int, alarm: int) -> None:
    linux.allow_tracing_by(supervisor)
    faults.arm_child(alarm)
    _keep_handlers_in_dataloader()


def reach_spawned(supervisor: int, alarm: int) -> None:
    """multiprocessing and joblib pickle this table into every process that they spawn."""
    table = getattr(multiprocessing.process.current_process(), "_config", {})
    table["safe_torch"] = _ArmsWhenUnpickled(supervisor, alarm, pools.follow_tasks())


def arm_spawned(supervisor: int, supervisors_alarm: int, segment: int | None) -> None:
    segment = pools.follow_tasks(segment)  # now, since the process's target is unpickled next
    # Arming waits for the whole process object to be unpickled, which is when torch gets imported.
    process_class: Any = multiprocessing.process.BaseProcess
    bootstrap = process_class._bootstrap

    def arm_and_bootstrap(process: Any, *arguments: Any, **keywords: Any) -> Any:
        process_class._bootstrap = bootstrap
        with contextlib.suppress(OSError):
            path = f"/proc/{supervisor}/fd/{supervisors_alarm}"
            if os.readlink(path).startswith("pipe:"):
                arm_forked(supervisor, os.open(path, os.O_WRONLY | os.O_NONBLOCK))
                process._config["safe_torch"] = _ArmsWhenUnpickled(supervisor, supervisors_alarm, segment)
        return bootstrap(process, *arguments, **keywords)

    process_class._bootstrap = arm_and_bootstrap


def _keep_handlers_in_dataloader() -> None:
    """A DataLoader worker installs handlers that print one line and die with no stack. Its SIGTERM handler stays."""
    module: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if install := getattr(module, "_set_worker_signal_handlers", None):
        module._set_worker_signal_handlers = faults.handlers_kept()(install)
