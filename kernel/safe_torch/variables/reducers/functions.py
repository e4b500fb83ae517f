"""Functions that cannot be imported, and so travel by value.

A function keeps the live globals of the notebook or of its module, where other picklers give it a frozen copy. Those
that shared a closure cell still share it.
"""

import builtins
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from safe_torch.variables import rebuild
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
    if isinstance(module, str) and packing.peer.was_surveyed(module):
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
    arguments = (function.__code__, home, function.__closure__)
    return rebuild.function, arguments, (attributes, used), None, None, rebuild.fill_function


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def reduce_cell(packing: Packing, cell: types.CellType) -> Any:
    """Filled afterwards, since a closure may contain its own function."""
    try:
        return rebuild.cell, (), (cell.cell_contents,), None, None, rebuild.fill_cell
    except ValueError:
        return rebuild.cell, ()


def reduce_cached_function(packing: Packing, cached: Any) -> Any:
    if _is_importable(packing, cached):
        return NotImplemented
    if cached.cache_info().currsize and not packing.peer.replaces:  # A live move sends them afterwards.
        packing.remarks.append(("Cached results were not kept, and will be worked out again: {}.", cached))
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return rebuild.cached_function, (cached.__wrapped__, cached.cache_parameters()), attributes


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
    return rebuild.exception, (kind, error.args), vars(error)
