"""Library fixups. To add a library, write one `Fixup`, list it here and test it."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

from safe_torch.worker.fixups import (
    dataloaders,
    debugger,
    duckdb_files,
    executors,
    file_locks,
    idle_connections,
    message_queues,
    openmp,
    pools,
    process_helpers,
    progress_bars,
    rotated_logs,
    subprocesses,
    timers,
    widgets,
)
from safe_torch.worker.fixups.conditions import forget_waiters
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

__all__ = ["RestoreContext", "apply", "descriptors_to_keep", "finish", "forget_waiters", "remember"]

FIXUPS: dict[str, Fixup] = {
    "GNU OpenMP": openmp.GNU_OPENMP,
    "debugpy": debugger.DEBUGPY,
    "multiprocessing": process_helpers.CHILD_TABLE,
    "multiprocessing's resource tracker": process_helpers.resource_tracker("multiprocessing.resource_tracker"),
    "joblib's resource tracker": process_helpers.resource_tracker("joblib.externals.loky.backend.resource_tracker"),
    "multiprocessing's fork server": process_helpers.FORK_SERVER,
    "multiprocessing's resource sharer": process_helpers.RESOURCE_SHARER,
    "psutil": process_helpers.PSUTIL,
    "ThreadPoolExecutor": executors.THREAD_EXECUTORS,
    "ProcessPoolExecutor": executors.PROCESS_EXECUTORS,
    "joblib": executors.JOBLIB,
    "multiprocessing.Pool": pools.POOLS,
    "DataLoader": dataloaders.DATALOADERS,
    "tqdm": progress_bars.TQDM,
    "ipywidgets": widgets.IPYWIDGETS,
    "subprocess": subprocesses.POPEN,
    "multiprocessing.Queue": message_queues.QUEUES,
    "multiprocessing.Manager": message_queues.PROXIES,
    "zmq": message_queues.ZMQ,
    "DuckDB": duckdb_files.DUCKDB,
    "filelock": file_locks.FILELOCK,
    "logging": rotated_logs.ROTATED_LOGS,
    "urllib3": idle_connections.URLLIB3,
    "httpcore": idle_connections.HTTPCORE,
    "httpcore2": idle_connections.HTTPCORE2,
    "aiohttp": idle_connections.AIOHTTP,
    "Interval timers": timers.TIMERS,
}


def _applicable() -> list[tuple[str, Fixup, Any]]:
    return [(name, fixup, module) for name, fixup in FIXUPS.items() if (module := sys.modules.get(fixup.module))]


def remember() -> dict[str, Any]:
    return {name: fixup.remember(module) for name, fixup, module in _applicable()}


def descriptors_to_keep() -> set[int]:
    kept = (number for _, fixup, module in _applicable() for number in fixup.keep_descriptors(module))
    return {number for number in kept if number is not None}


def apply(remembered: dict[str, Any], context: RestoreContext, for_a_move: bool = False) -> None:
    gc.unfreeze()  # fixups find objects through the collector, which does not see frozen ones
    for name, fixup, module in _applicable():
        if name in remembered and (fixup.before_a_move or not for_a_move):
            planned = len(context.afterwards)
            _attempt(name, context, functools.partial(fixup.repair, module, remembered[name], context))
            steps = context.afterwards[planned:]
            context.afterwards[planned:] = [functools.partial(_attempt, name, context, step) for step in steps]


def finish(context: RestoreContext) -> None:
    for step in context.afterwards:
        step()


def _attempt(name: str, context: RestoreContext, step: Callable[[], object]) -> None:
    try:
        step()
    except Exception as error:
        context.notes.append(f"{name} may not work ({type(error).__name__}: {error}); try %safe refresh.")
