"""Pools of threads and processes. They get new workers, and their unfinished tasks fail."""

import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, InvalidStateError
from types import FrameType
from typing import Any

from safe_torch.base.objects import instances_of
from safe_torch.base.words import counted
from safe_torch.forking import native_threads
from safe_torch.worker.fixups.interface import LOST_WITH_THE_WORKER, Fixup, RestoreContext

# An executor with worker processes or a lost thread would queue work for nobody. It starts again, and tasks fail.


def _fail(tasks: Iterable[Any], context: RestoreContext) -> None:
    futures = [task.future for task in tasks if task and not task.future.done()]

    def fail_all() -> None:
        for future in futures:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(BrokenExecutor(LOST_WITH_THE_WORKER))

    if futures:
        context.afterwards.append(fail_all)
        context.not_restored.append(counted(len(futures), "unfinished executor task"))


def _task_of(module: Any, stack: list[FrameType]) -> Any:
    return next((frame.f_locals["self"] for frame in stack if frame.f_code is module._WorkItem.run.__code__), None)


def _take_queued(executor: Any) -> list[Any]:
    tasks = [executor._work_queue.get_nowait() for _ in range(executor._work_queue.qsize())]
    if None in tasks:  # it tells the workers of an executor that was shut down to end
        executor._work_queue.put(None)
    return tasks


def _restart_thread_executors(module: Any, _: None, context: RestoreContext) -> None:
    for executor in instances_of(module.ThreadPoolExecutor) if context.threads or context.is_rescue else ():
        lost = executor._threads & set(context.threads)
        tasks = [_task_of(module, context.stacks[thread]) for thread in lost]
        executor._threads -= lost
        if context.is_rescue:  # they are the rest of the cell's work, and one of them may be what failed
            tasks += _take_queued(executor)
        if lost and not executor._threads:
            tasks += _take_queued(executor)
            executor._work_queue = queue.SimpleQueue()
            executor._idle_semaphore, executor._shutdown_lock = threading.Semaphore(0), threading.Lock()
        for thread in lost:
            module._threads_queues.pop(thread, None)
            if _task_of(module, context.stacks[thread]) is None:
                context.threads_replaced.add(thread)
        _fail(tasks, context)


def _retire_managers(module: Any, context: RestoreContext) -> None:
    """Through the manager threads, which also know the workers of an executor that was dropped with work to do."""
    for manager in set(module._threads_wakeups) & context.stacks.keys():
        context.threads_replaced.add(manager)
        context.retire(manager.processes.values(), (manager.call_queue, manager.result_queue))
        manager.thread_wakeup.close()  # so that dropping the executor does not try to wake the thread
    module._threads_wakeups.clear()
    _fail(instances_of(module._WorkItem), context)


def _restart_process_executors(module: Any, _: None, context: RestoreContext) -> None:
    _retire_managers(module, context)
    for executor in instances_of(module.ProcessPoolExecutor):
        context.objects_fixed.add(id(executor))
        if not (executor._shutdown_thread or executor._broken):
            arguments = executor._max_workers, executor._mp_context, executor._initializer, executor._initargs
            module.ProcessPoolExecutor.__init__(executor, *arguments, max_tasks_per_child=executor._max_tasks_per_child)


def _forget_joblibs_executor(module: Any, _: None, context: RestoreContext) -> None:
    if executor := module._executor:
        _retire_managers(sys.modules[module.ProcessPoolExecutor.__module__], context)
        executor._flags.flag_as_shutting_down()
        executor._executor_manager_thread = executor._executor_manager_thread_wakeup = None
        module._executor = module._executor_kwargs = None


THREAD_EXECUTORS = Fixup("concurrent.futures.thread", _restart_thread_executors)
PROCESS_EXECUTORS = Fixup("concurrent.futures.process", _restart_process_executors)
JOBLIB = Fixup("joblib.externals.loky.reusable_executor", _forget_joblibs_executor)


# A multiprocessing pool belongs to the process that made it. It gets new workers; its unfinished results fail.


def _has_made_queues() -> bool:
    """Pools and a loader's workers need them. Looking through the whole heap is the dearest part of a rollback."""
    return "multiprocessing.queues" in sys.modules


def _restart_pools(module: Any, _: None, context: RestoreContext) -> None:
    for pool in instances_of(module.Pool) if _has_made_queues() else ():
        if getattr(pool, "_state", None) != module.RUN:
            continue
        context.objects_fixed.add(id(pool))
        context.threads_replaced |= {pool._worker_handler, pool._task_handler, pool._result_handler}
        if isinstance(pool, module.ThreadPool):
            context.threads_replaced.update(pool._pool)
        else:
            context.retire(pool._pool, (pool._inqueue, pool._outqueue))
        context.retire((), [pool._change_notifier])
        if pool._cache:
            context.not_restored.append(counted(len(pool._cache), "unfinished pool result"))
        for result in list(pool._cache.values()):
            _fail_result(result, module)
        pool._terminate.cancel()
        arguments = pool._processes, pool._initializer, pool._initargs, pool._maxtasksperchild, pool._ctx
        context.afterwards.append(functools.partial(module.Pool.__init__, pool, *arguments))


def _fail_result(result: Any, module: Any) -> None:
    error = RuntimeError(LOST_WITH_THE_WORKER)
    if isinstance(result, module.IMapIterator):
        result._items.append((False, error))
        result._length = result._index
    else:
        result._success, result._value = False, error
        result._event.set()


POOLS = Fixup("multiprocessing.pool", _restart_pools)


# A DataLoader with persistent workers keeps an iterator whose workers belonged to the dead process.


def _drop_workers(module: Any, _: None, context: RestoreContext) -> None:
    iterators = instances_of(module._MultiProcessingDataLoaderIter) if _has_made_queues() else []
    for loader in instances_of(module.DataLoader) if iterators else ():  # each epoch begins with new workers
        if vars(loader).get("_iterator") is not None:
            context.objects_fixed.add(id(loader))
    for iterator in iterators:
        if getattr(iterator, "_shutdown", True):
            continue
        context.objects_fixed.add(id(iterator))
        context.retire(iterator._workers, (*iterator._index_queues, iterator._worker_result_queue))
        context.threads_replaced.add(vars(iterator).get("_pin_memory_thread"))
        if iterator._tasks_outstanding:
            context.objects_broken[id(iterator)] = "DataLoader iterator {} (call iter() on the loader again)"
        if iterator._worker_pids_set:
            module._utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._shutdown = True
        iterator._next_data = _refuse
        if iterator._persistent_workers:
            _restart_at_next_epoch(iterator, module)


def _refuse() -> None:
    raise RuntimeError("this iterator's workers ended when the kernel was rolled back; call iter() on the loader again")


def _restart_at_next_epoch(iterator: Any, module: Any) -> None:
    def restart(loader: Any, first_iter: bool = False) -> None:
        generator = loader.generator or module.torch.default_generator
        state = generator.get_state()

        def reset_without_the_extra_draw(*arguments: Any, **keywords: Any) -> None:
            # A new iterator draws a seed that a persistent one would not, shifting every later random number.
            generator.set_state(state)
            del iterator._reset
            iterator._reset(*arguments, **keywords)

        vars(iterator).clear()
        iterator._reset = reset_without_the_extra_draw
        type(iterator).__init__(iterator, loader)

    iterator._reset = restart


DATALOADERS = Fixup("torch.utils.data.dataloader", _drop_workers)


def _forget_openmp_pools(_: Any, __: None, context: RestoreContext) -> None:
    """libgomp (torch, scikit-learn, LightGBM, numba) would wait for ever for threads that are gone."""
    if context.has_lost_native_threads:
        native_threads.forget_pools(
            [each for each in native_threads.pool_runtimes() if each.name.startswith("libgomp")]
        )


GNU_OPENMP = Fixup("ctypes", _forget_openmp_pools, before_a_move=True)
