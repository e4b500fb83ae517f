"""A DataLoader with persistent workers keeps an iterator whose workers belonged to the dead process."""

from typing import Any

from safe_torch.worker.fixups.instances import instances_of
from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _drop_workers(module: Any, _: None, context: RestoreContext) -> None:
    iterators = instances_of(module._MultiProcessingDataLoaderIter)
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
