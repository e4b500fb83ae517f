"""Objects that are tied to the old process, but of which the new one can have an equal."""

import ast
import contextvars
import copyreg
import gc
import logging
import sys
import threading
import weakref
from typing import Any

from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove

_new = copyreg.__newobj__  # type: ignore[attr-defined]
_LOCK = type(threading.Lock())


def reduce_lock(packing: Packing, lock: Any) -> Any:
    """A library's lock guards its own data. A variable's may be shared with a thread, which does not move."""
    if not packing.is_module_state or not lock.acquire(blocking=False):
        raise CannotMove("it is or holds a lock")
    lock.release()
    return _lock, (type(lock) is not _LOCK,)


def _lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def reduce_thread_local(packing: Packing, local: Any) -> Any:
    """With the values of the thread that runs the cells."""
    # It keeps the arguments that it was made with, for each new thread, where only the collector sees them.
    attributes, held = vars(local), gc.get_referents(local)
    arguments = next((part for part in held if type(part) is tuple), ())
    named = (part for part in held if type(part) is dict and part is not attributes)
    options = next((part for part in named if part and all(type(key) is str for key in part)), {})
    return _thread_local, (type(local), arguments, options), attributes, None, None, _set_attributes


def _thread_local(kind: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return threading.local.__new__(kind, *arguments, **options)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def reduce_context_variable(packing: Packing, variable: Any) -> Any:
    def held_in(context: contextvars.Context) -> tuple[Any, ...]:
        try:
            return (context.run(variable.get),)
        except LookupError:
            return ()

    default, value = held_in(contextvars.Context()), held_in(contextvars.copy_context())
    return _context_variable, (variable.name, default), value or None, None, None, _set_context_variable


def _context_variable(name: str, default: tuple[Any, ...]) -> Any:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)


def _set_context_variable(variable: Any, value: tuple[Any]) -> None:
    variable.set(*value)


def reduce_log_handler(packing: Packing, handler: logging.Handler) -> Any:
    attributes = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        # It opens its file again at the next record, and must not empty it then.
        attributes.pop("_builtin_open", None)
        attributes |= {"stream": None, "mode": "a"} if handler.stream else {}
    return _log_handler, (type(handler),), attributes, None, None, _set_log_handler


def _log_handler(kind: Any) -> logging.Handler:
    handler = kind.__new__(kind)
    logging.Handler.__init__(handler)
    return handler


def _set_log_handler(handler: Any, attributes: dict[str, Any]) -> None:
    vars(handler).update(attributes)
    if isinstance(handler, logging.FileHandler):
        vars(handler)["_builtin_open"] = open


def reduce_finalizer(packing: Packing, finalizer: Any) -> Any:
    """The duty to clean up, as for a temporary folder, moves with the object."""
    duty = finalizer.peek()
    if duty is None:
        return _new, (type(finalizer),)
    packing.finalizers.append(finalizer)
    return _new, (type(finalizer),), (packing.postponed, duty, finalizer.atexit), None, None, _arm_later


def _arm_later(finalizer: Any, state: tuple[list[Any], Any, bool]) -> None:
    """Not before the move is certain: until then the old process owns what it would remove."""
    postponed, (owner, function, arguments, options), at_exit = state

    def arm() -> None:
        weakref.finalize.__init__(finalizer, owner, function, *arguments, **options)
        finalizer.atexit = at_exit

    postponed.append(("an object's clean-up", arm))


def reduce_counter(packing: Packing, counter: Any) -> Any:
    """Libraries number things with these. Since Python 3.14 only their text tells where they stand."""
    arguments = repr(counter).partition("(")[2].removesuffix(")")
    return type(counter), ast.literal_eval(f"({arguments},)")


def reduce_process(packing: Packing, process: Any) -> Any:
    """One that watched the old process watches the new one."""
    return type(process), () if process.pid == packing.old_pid else (process.pid,)


def reduce_data_loader(packing: Packing, loader: Any) -> Any:
    """Persistent workers stay behind, and the next pass starts new ones."""
    iterator = vars(loader).get("_iterator")
    if iterator is not None and not isinstance(iterator, _WorkersToStart):
        packing.kept_alive.append(iterator)  # Its finalizer would stop the old process's workers.
        vars(loader)["_iterator"] = _WorkersToStart(iterator._base_seed)
    return NotImplemented


class _WorkersToStart:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def _reset(self, loader: Any) -> None:
        """A new iterator draws a seed that a persistent one would not, which would shift every later random number."""
        own, loader.generator = loader.generator, sys.modules["torch"].Generator().manual_seed(self._seed)
        try:
            loader._iterator = loader._get_iterator()
        finally:
            loader.generator = own
