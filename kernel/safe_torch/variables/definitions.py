"""Functions and classes that cannot be imported, and so travel by value.

cloudpickle gives a function a frozen copy of its globals and closure, and drops its file name. Here a function keeps
the live globals of the notebook or of its module, and functions that shared a closure cell still share it.
"""

import builtins
import contextlib
import enum
import functools
import importlib
import marshal
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from safe_torch.variables.packing import Packing

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__type_params__",
    "__dict__",
)


def _is_importable(packing: Packing, value: Any) -> bool:
    module = getattr(value, "__module__", None)
    if isinstance(module, str) and packing.was_surveyed(module):
        return False  # It has no counterpart, so its name leads to something else there, as that of a patch does.
    found = sys.modules.get(module) if isinstance(module, str) and module != "__main__" else None
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


def reduce_function(packing: Packing, function: types.FunctionType) -> Any:
    if _is_importable(packing, function):
        return NotImplemented
    scope = function.__globals__
    home: dict[str, Any] | str
    used = {}
    if scope is packing.namespace:
        home = scope
    elif getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope:
        home = scope["__name__"]
    else:
        # Globals from `exec` or `%run` may hold anything, so only what the code mentions is taken.
        _, home = packing.private_globals.setdefault(id(scope), (scope, {"__builtins__": vars(builtins)}))
        used = {name: scope[name] for name in ("__name__", *_names_in(function.__code__)) if name in scope}
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES if hasattr(function, name)}
    # Since Python 3.14 annotations are worked out on first use, which fails if one names something undefined.
    lazy = getattr(function, "__annotate__", None)
    attributes |= {"__annotate__": lazy} if lazy else {"__annotations__": function.__annotations__}
    return _function, (function.__code__, home, function.__closure__), (attributes, used), None, None, _set_function


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _function(code: types.CodeType, home: dict[str, Any] | str, closure: Any) -> types.FunctionType:
    scope = vars(importlib.import_module(home)) if isinstance(home, str) else home
    return types.FunctionType(code, scope, closure=closure)


def _set_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, used = state
    function.__globals__.update(used)
    for name, value in attributes.items():
        setattr(function, name, value)


def reduce_code(packing: Packing, code: types.CodeType) -> Any:
    return marshal.loads, (marshal.dumps(code),)


def reduce_cell(packing: Packing, cell: types.CellType) -> Any:
    """Filled afterwards, since a closure may contain its own function."""
    try:
        return _cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _cell, ()


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def reduce_cached_function(packing: Packing, cached: Any) -> Any:
    if _is_importable(packing, cached):
        return NotImplemented
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached_function, (cached.__wrapped__, cached.cache_parameters()), attributes


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def reduce_cached_property(packing: Packing, cached: Any) -> Any:
    """Python 3.11 keeps a lock in each one."""
    return type(cached), (cached.func,), {name: value for name, value in vars(cached).items() if name != "lock"}


def reduce_new_type(packing: Packing, new_type: Any) -> Any:
    if _is_importable(packing, new_type):
        return NotImplemented
    return typing.NewType, (new_type.__qualname__, new_type.__supertype__), vars(new_type)


def reduce_exception(packing: Packing, error: BaseException) -> Any:
    """Usual pickling calls `__init__` with the message, which one written in Python rarely expects."""
    kind = type(error)
    if kind.__reduce__ is not BaseException.__reduce__ or not isinstance(kind.__init__, types.FunctionType):
        return NotImplemented
    return _exception, (kind, error.args), vars(error)


def _exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def import_public_home(kind: type) -> None:
    """A class may give as its home a module that is loaded lazily, as `numpy.rec` is. It is importable all the same."""
    module = str(kind.__module__)
    if module not in sys.modules and module.partition(".")[0] in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def complete_class(kind: type, reduced: Any) -> Any:
    """Adds what cloudpickle leaves out of a class that it sends by value."""
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    make, arguments, state, _, _, set_state = reduced
    if issubclass(kind, enum.Enum):
        members = dict(kind.__members__)
        bases, name, qualified_name, _, *rest = arguments
        arguments = (bases, name, qualified_name, {key: member.value for key, member in members.items()}, *rest)
        for key in members:
            state[0].pop(key, None)
        attributes = {key: dict(vars(member)) for key, member in members.items()}
        return make, arguments, (set_state, state, attributes), None, None, _set_enum
    body = arguments[3]
    body["__qualname__"] = kind.__qualname__
    # A NamedTuple declares its own slots.
    if "__slots__" in vars(kind) and not issubclass(kind, tuple):
        body["__slots__"] = vars(kind)["__slots__"]
    return reduced


def _set_enum(kind: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_state, class_state, attributes = state
    set_state(kind, class_state)
    for name, values in attributes.items():
        vars(kind[name]).update(values)
