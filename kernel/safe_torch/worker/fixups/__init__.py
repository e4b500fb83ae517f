"""Library fixups. To add a library, write one `Fixup`, list it here and test it."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

from safe_torch.base.errors import log_error, logged
from safe_torch.worker.fixups import (
    background,
    connections,
    debugger,
    displays,
    files,
    pools,
    process_helpers,
    shelves,
    subprocesses,
    timers,
)
from safe_torch.worker.fixups.background import forget_waiters
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

__all__ = ["RestoreContext", "apply", "descriptors_to_keep", "finish", "forget_waiters", "remember"]

FIXUPS: dict[str, Fixup] = {
    "GNU OpenMP": pools.GNU_OPENMP,
    "debugpy": debugger.DEBUGPY,
    "multiprocessing": process_helpers.CHILD_TABLE,
    "multiprocessing's resource tracker": process_helpers.resource_tracker("multiprocessing.resource_tracker"),
    "joblib's resource tracker": process_helpers.resource_tracker("joblib.externals.loky.backend.resource_tracker"),
    "multiprocessing's fork server": process_helpers.FORK_SERVER,
    "multiprocessing's resource sharer": process_helpers.RESOURCE_SHARER,
    "psutil": process_helpers.PSUTIL,
    "ThreadPoolExecutor": pools.THREAD_EXECUTORS,
    "ProcessPoolExecutor": pools.PROCESS_EXECUTORS,
    "joblib": pools.JOBLIB,
    "multiprocessing.Pool": pools.POOLS,
    "DataLoader": pools.DATALOADERS,
    "tqdm": displays.TQDM,
    "ipywidgets": displays.IPYWIDGETS,
    "subprocess": subprocesses.POPEN,
    "multiprocessing.Queue": connections.QUEUES,
    "multiprocessing.Manager": connections.PROXIES,
    "zmq": connections.ZMQ,
    "DuckDB": files.DUCKDB,
    "filelock": files.FILELOCK,
    "logging": files.ROTATED_LOGS,
    "urllib3": connections.URLLIB3,
    "httpcore": connections.HTTPCORE,
    "httpcore2": connections.HTTPCORE2,
    "aiohttp": connections.AIOHTTP,
    "shelve": shelves.SHELVES,
    "gdbm": shelves.GDBM,
    "asyncio": background.ASYNCIO,
    "Interval timers": timers.TIMERS,
    "CPU clocks": timers.CPU_CLOCKS,
}


def _applicable() -> list[tuple[str, Fixup, Any]]:
    return [(name, fixup, module) for name, fixup in FIXUPS.items() if (module := sys.modules.get(fixup.module))]


def remember() -> dict[str, Any]:
    remembered = {}
    for name, fixup, module in _applicable():
        with logged(f"noting the state of {name}"):  # one library must not cost the whole snapshot
            remembered[name] = fixup.remember(module)
    return remembered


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
        log_error(f"fixing {name} up", error)
        context.notes.append(f"{name} may not work ({type(error).__name__}: {error}); try %safe refresh.")
