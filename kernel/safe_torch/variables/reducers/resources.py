"""Objects that are tied to the old process, but of which the new one can have an equal."""

import ast
import contextvars
import copyreg
import gc
import logging
import threading
from typing import Any

from safe_torch.variables import rebuild
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove

_new = copyreg.__newobj__  # type: ignore[attr-defined]
_LOCK = type(threading.Lock())


def reduce_lock(packing: Packing, lock: Any) -> Any:
    """A library's lock guards its own data. A variable's may be shared with a thread, which does not move."""
    if not packing.is_module_state or not lock.acquire(blocking=False):
        raise CannotMove("it is or holds a lock")
    lock.release()
    return rebuild.lock, (type(lock) is not _LOCK,)


def reduce_thread_local(packing: Packing, local: Any) -> Any:
    """With the values of the thread that runs the cells."""
    # It keeps the arguments that it was made with, for each new thread, where only the collector sees them.
    attributes, held = vars(local), gc.get_referents(local)
    arguments = next((part for part in held if type(part) is tuple), ())
    named = (part for part in held if type(part) is dict and part is not attributes)
    options = next((part for part in named if part and all(type(key) is str for key in part)), {})
    made = rebuild.thread_local, (type(local), arguments, options)
    return *made, attributes, None, None, rebuild.update_attributes


def reduce_context_variable(packing: Packing, variable: Any) -> Any:
    def held_in(context: contextvars.Context) -> tuple[Any, ...]:
        try:
            return (context.run(variable.get),)
        except LookupError:
            return ()

    default, value = held_in(contextvars.Context()), held_in(contextvars.copy_context())
    return rebuild.context_variable, (variable.name, default), value or None, None, None, rebuild.fill_context_variable


def reduce_log_handler(packing: Packing, handler: logging.Handler) -> Any:
    attributes = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        # It opens its file again at the next record, and must not empty it then.
        attributes.pop("_builtin_open", None)
        attributes |= {"stream": None, "mode": "a"} if handler.stream else {}
    return rebuild.log_handler, (type(handler),), attributes, None, None, rebuild.fill_log_handler


def reduce_counter(packing: Packing, counter: Any) -> Any:
    """Libraries number things with these. Since Python 3.14 only their text tells where they stand."""
    arguments = repr(counter).partition("(")[2].removesuffix(")")
    return type(counter), ast.literal_eval(f"({arguments},)")


def reduce_finalizer(packing: Packing, finalizer: Any) -> Any:
    """The duty to clean up, as for a temporary folder, passes only to a process that replaces this one."""
    duty = finalizer.peek()
    if duty is None or not packing.peer.replaces:
        return _new, (type(finalizer),)
    state = (packing, id(finalizer), duty, finalizer.atexit)
    return _new, (type(finalizer),), state, None, None, rebuild.fill_finalizer


def reduce_process(packing: Packing, process: Any) -> Any:
    """One that watched the old process watches the new one. At any later time its id may be another's."""
    if not packing.peer.replaces:
        raise CannotMove("it is or holds the handle of a process")
    return type(process), () if process.pid == packing.peer.replaces else (process.pid,)


def reduce_data_loader(packing: Packing, loader: Any) -> Any:
    """Persistent workers stay behind, and the next pass starts new ones."""
    iterator = vars(loader).get("_iterator")
    if iterator is None:
        return NotImplemented
    return _new, (type(loader),), vars(loader) | {"_iterator": rebuild.WorkersToStart(iterator._base_seed)}
