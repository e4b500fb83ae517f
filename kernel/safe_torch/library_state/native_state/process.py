"""Settings of the process, and of Python's own library."""

import atexit
import importlib
import inspect
import linecache
import logging
import os
import signal
import sys
import types
from typing import Any

from safe_torch.base import collector
from safe_torch.base.words import listed
from safe_torch.library_state.judging import belongs_to_this_process
from safe_torch.library_state.native_state.setting import Setting, When, unless_equal
from safe_torch.library_state.shapes import class_attributes
from safe_torch.variables.origins import is_installed, is_the_kernels
from safe_torch.variables.reasons import CannotMove

_SIZES_OF_RANDOM_STATES = (8, 32, 64, 128, 256)  # by the kind that a state's first word gives


def cell_sources() -> dict[str, Any]:
    """Source that exists in memory only has no modification time."""
    return {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,)}


def _set_environment(_: Any, environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def _path(_: Any) -> list[str]:
    return [os.fspath(entry) for entry in sys.path if isinstance(entry, str | os.PathLike)]


def _set_path(_: Any, path: list[str]) -> None:
    sys.path[:] = path
    importlib.invalidate_caches()


def _umask(_: Any) -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _limits(resource: Any) -> dict[int, tuple[int, int]]:
    kinds = (kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_"))
    return {kind: resource.getrlimit(kind) for kind in kinds}


def _set_limits(resource: Any, limits: dict[int, tuple[int, int]]) -> None:
    for kind, limit in limits.items():
        if resource.getrlimit(kind) != limit:
            resource.setrlimit(kind, limit)


def _priority(_: Any) -> int:
    return os.getpriority(os.PRIO_PROCESS, 0)


def _create_loggers(_: Any, names: list[str]) -> None:
    """Once they exist on both sides, the survey finds their levels and handlers."""
    for name in names:
        logging.getLogger(name)


def _logger_names(_: Any) -> list[str]:
    return [name for name, logger in logging.root.manager.loggerDict.items() if isinstance(logger, logging.Logger)]


def _warning_filters(warnings: Any) -> tuple[list[Any], Any]:
    return list(warnings.filters), warnings.showwarning


def _set_warning_filters(warnings: Any, state: tuple[list[Any], Any]) -> None:
    warnings.resetwarnings()  # It also makes Python forget what the former filters decided.
    warnings.filters[:], warnings.showwarning = state


def _signal_handlers(_: Any) -> dict[int, Any] | None:
    """Stop's signal is the kernel's, and an event loop's handlers go with the loop."""
    handlers = {number: signal.getsignal(number) for number in signal.Signals if number != signal.SIGINT}
    return {
        number: handler
        for number, handler in handlers.items()
        if handler == signal.SIG_IGN or (callable(handler) and _is_the_users(handler))
    }


def _set_signal_handlers(_: Any, handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _is_the_users(function: Any) -> bool:
    module = str(getattr(getattr(function, "func", function), "__module__", ""))
    is_library = is_the_kernels(module) or belongs_to_this_process(function) or is_installed(module)
    return module == "__main__" or not is_library


def exit_handlers() -> list[Any]:
    """Python does not list them, but `unregister` shows each to what it is looking for."""
    handlers: list[Any] = []

    class Collector:
        __hash__ = object.__hash__

        def __eq__(self, handler: object) -> bool:
            handlers.append(handler)
            return False

    collector: Any = Collector()
    atexit.unregister(collector)
    return handlers


def _the_users_exit_handlers() -> dict[bool, list[Any]]:
    """By whether they can be registered again. Python does not show what arguments a handler was registered with."""
    found: dict[bool, list[Any]] = {True: [], False: []}
    for handler in filter(_is_the_users, exit_handlers()):
        is_function = type(getattr(handler, "__func__", handler)) is types.FunctionType
        found[is_function and not inspect.signature(handler).parameters].append(handler)
    return found


def _register_exit_handlers(_: Any, handlers: list[Any]) -> None:
    for handler in handlers:
        atexit.register(handler)


def _refuse_exit_handlers(_: Any) -> None:
    if handlers := _the_users_exit_handlers()[False]:
        raise CannotMove(
            f"register {listed([getattr(each, '__name__', type(each).__name__) for each in handlers])} again"
        )


def _libcs_random_state(ctypes: Any) -> tuple[bytes, bytes] | None:
    """Of `rand` and `random`, and of `drand48`. glibc hands over a state only in exchange for another."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        return None
    libc.initstate.restype = libc.seed48.restype = ctypes.c_void_p
    state = libc.initstate(1, scratch := ctypes.create_string_buffer(8), ctypes.c_size_t(len(scratch)))
    size = _SIZES_OF_RANDOM_STATES[ctypes.c_int32.from_address(state).value % len(_SIZES_OF_RANDOM_STATES)]
    states = ctypes.string_at(state, size), ctypes.string_at(libc.seed48(bytes(6)), 6)
    libc.setstate(ctypes.c_void_p(state))
    libc.seed48(states[1])
    return states


def _set_libcs_random_state(ctypes: Any, states: tuple[bytes, bytes]) -> None:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    state = libc.malloc(ctypes.c_size_t(len(states[0])))  # libc goes on using it
    libc.setstate(ctypes.c_void_p(ctypes.memmove(state, states[0], len(states[0]))))
    libc.seed48(states[1])


def _virtual_subclasses(native: Any) -> list[tuple[Any, type]]:
    """What `register` has told abstract classes about the user's own, and the user's own about any."""
    pending, found = [object], dict[int, Any]()
    while pending:
        subclasses = [kind for kind in type.__subclasses__(pending.pop()) if id(kind) not in found]
        found |= {id(kind): kind for kind in subclasses}
        pending += subclasses
    bases = (kind for kind in found.values() if "_abc_impl" in class_attributes(kind))
    pairs = ((base, reference()) for base in bases for reference in native._get_dump(base)[0])
    return [(base, kind) for base, kind in pairs if kind is not None and (_is_the_users(kind) or _is_the_users(base))]


def _register_virtual_subclasses(_: Any, pairs: list[tuple[Any, type]]) -> None:
    for base, kind in pairs:
        base.register(kind)


SETTINGS = (
    Setting("the working folder", "os", lambda _: os.getcwd(), lambda _, path: os.chdir(path), When.BEFORE_IMPORTS),
    Setting("the environment", "os", lambda _: dict(os.environ), _set_environment, When.BEFORE_IMPORTS),
    Setting("sys.path", "sys", _path, _set_path, When.BEFORE_IMPORTS),
    Setting("the umask", "os", _umask, lambda _, mask: os.umask(mask), When.BEFORE_IMPORTS),
    Setting("the resource limits", "resource", _limits, _set_limits, When.BEFORE_IMPORTS),
    Setting(
        "the processors in use",
        "os",
        lambda _: os.sched_getaffinity(0),
        lambda _, processors: os.sched_setaffinity(0, processors),
        When.BEFORE_IMPORTS,
    ),
    Setting(
        "the process's priority",
        "os",
        _priority,
        unless_equal(_priority, lambda _, priority: os.setpriority(os.PRIO_PROCESS, 0, priority)),
        When.BEFORE_IMPORTS,
    ),
    Setting(
        "the source of earlier cells",
        "linecache",
        lambda _: cell_sources(),
        lambda _, sources: linecache.cache.update(sources),
        When.BEFORE_IMPORTS,
    ),
    Setting("the time zone", "time", lambda time: time.tzname, lambda time, _: time.tzset(), When.BEFORE_IMPORTS),
    Setting(
        "the locale",
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
    ),
    Setting("the recursion limit", "sys", lambda _: sys.getrecursionlimit(), lambda _, n: sys.setrecursionlimit(n)),
    Setting(
        "the limit on an integer's digits",
        "sys",
        lambda _: sys.get_int_max_str_digits(),
        lambda _, digits: sys.set_int_max_str_digits(digits),
    ),
    Setting("csv's field limit", "csv", lambda csv: csv.field_size_limit(), lambda csv, n: csv.field_size_limit(n)),
    Setting(
        "decimal's context",
        "decimal",
        lambda decimal: decimal.getcontext(),
        lambda decimal, context: decimal.setcontext(context),
    ),
    Setting(
        "multiprocessing's start method",
        "multiprocessing",
        lambda multiprocessing: multiprocessing.get_start_method(allow_none=True),
        lambda multiprocessing, method: multiprocessing.set_start_method(method, force=True),
    ),
    Setting("the loggers", "logging", _logger_names, _create_loggers),
    Setting("exit handlers with arguments", "atexit", _refuse_exit_handlers),
    Setting(
        "exit handlers",
        "atexit",
        lambda _: _the_users_exit_handlers()[True],
        _register_exit_handlers,
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting("libc's random state", "ctypes", _libcs_random_state, _set_libcs_random_state, When.AFTER_THE_OLD_PROCESS),
    Setting(
        "the garbage collector's switch",
        "gc",
        lambda _: collector.is_on_but_for_pauses(),
        lambda gc, is_on: is_on or gc.disable(),
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting("virtual subclasses", "_abc", _virtual_subclasses, _register_virtual_subclasses, When.AFTER_VARIABLES),
    Setting("signal handlers", "signal", _signal_handlers, _set_signal_handlers, When.AFTER_VARIABLES),
    Setting(
        "Python's random state",
        "random",
        lambda random: random.getstate(),
        lambda random, state: random.setstate(state),
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting("the warning filters", "warnings", _warning_filters, _set_warning_filters, When.AFTER_THE_OLD_PROCESS),
)
