"""What a forked child inherits that is the caller's to use or to end, and what it must end itself."""

import atexit
import gc
import queue
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Any

_EXECUTORS = ("concurrent.futures.process", "joblib.externals.loky.process_executor")

_kept: list[Any] = []  # dropping the last reference to one of the caller's objects would finalise it


def disown(threads: Iterable[threading.Thread]) -> None:
    """`threads` were the caller's. Pools start their own workers when they are next used."""
    gc.freeze()  # nor may the caller's garbage be finalised twice
    atexit._clear()
    signal.set_wakeup_fd(-1)
    if module := sys.modules.get("concurrent.futures.thread"):
        module._threads_queues.clear()
        for thread in threads:
            if vars(thread).get("_target") is module._worker and (executor := vars(thread)["_args"][0]()):
                _restart(executor)
    for module in filter(None, map(sys.modules.get, _EXECUTORS)):
        module._threads_wakeups.clear()
    if module := sys.modules.get("joblib.externals.loky.reusable_executor"):
        _kept.append(module._executor)
        vars(module).update(_executor=None, _executor_kwargs=None, _executor_lock=threading.RLock())
    if module := sys.modules.get("multiprocessing.process"):
        _kept.append(module._children)
        vars(module)["_children"] = set()
        module.current_process()._config["daemon"] = False  # its children are ended with it in any case
    if module := sys.modules.get("multiprocessing.util"):
        _kept.append(module._finalizer_registry.copy())
        module._finalizer_registry.clear()
        module._run_after_forkers()


def _restart(executor: Any) -> None:
    _kept.append(vars(executor).copy())
    executor._threads, executor._work_queue = set(), queue.SimpleQueue()
    executor._idle_semaphore, executor._shutdown_lock = threading.Semaphore(0), threading.Lock()


def wait_for_threads() -> None:
    """As at the end of a program: one of them may be writing a file."""
    vars(threading)["_shutdown"]()


def run_exit_handlers() -> None:
    """Only those that the call registered."""
    atexit._run_exitfuncs()
    if module := sys.modules.get("multiprocessing.util"):
        module._exit_function()
