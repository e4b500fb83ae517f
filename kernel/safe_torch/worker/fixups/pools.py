"""A multiprocessing pool belongs to the process that made it. It gets new workers; its unfinished results fail."""

import functools
from typing import Any

from safe_torch.base.words import counted
from safe_torch.worker.fixups.instances import instances_of
from safe_torch.worker.fixups.interface import LOST_WITH_THE_WORKER, Fixup, RestoreContext


def _restart_pools(module: Any, _: None, context: RestoreContext) -> None:
    for pool in instances_of(module.Pool):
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
            _fail(result, module)
        pool._terminate.cancel()
        arguments = pool._processes, pool._initializer, pool._initargs, pool._maxtasksperchild, pool._ctx
        context.afterwards.append(functools.partial(module.Pool.__init__, pool, *arguments))


def _fail(result: Any, module: Any) -> None:
    error = RuntimeError(LOST_WITH_THE_WORKER)
    if isinstance(result, module.IMapIterator):
        result._items.append((False, error))
        result._length = result._index
    else:
        result._success, result._value = False, error
        result._event.set()


POOLS = Fixup("multiprocessing.pool", _restart_pools)
