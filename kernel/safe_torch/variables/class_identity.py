"""Tells whether a class that arrives by value is one that this process already has.

Otherwise `isinstance(result, Point)` would be false for a `Point` that was made in a child. A name does not tell,
since a cell may have defined it anew. A class is the same if it has the same mark, which a fork inherits and a save
carries, or if all that it defines is equal.
"""

import contextlib
import enum
import os
import types
import weakref
from typing import Any

from safe_torch.base.objects import module_of

_ATOMS = (bool, int, float, complex, str, bytes, type(None), type(...))
# What Python and its decorators put into a class. It follows from the rest of the definition.
_BOOKKEEPING = frozenset({"_abc", "dataclasses", "enum", "typing"})
_DEEPEST = 8

_marks: dict[int, bytes] = {}
_marked: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()


def mark(kind: type, proposed: bytes = b"") -> bytes:
    """Returns its mark, which it gets now if it has none."""
    known = _marks.get(id(kind), b"")
    if _marked.get(known) is not kind:
        known = _marks[id(kind)] = proposed if proposed and proposed not in _marked else os.urandom(16)
        _marked[known] = kind
    return known


def fingerprint(kind: type) -> bytes:
    """Equal for equal definitions, wherever they stand. Empty if it holds something that cannot be compared."""
    import hashlib

    with contextlib.suppress(_Incomparable):
        own = {name: part for name, part in vars(kind).items() if _is_definition(name, part)}
        return hashlib.sha256(ascii(_outline(dict(sorted(own.items())), _DEEPEST)).encode()).digest()[:16]
    return b""


def alike(module: str, name: str, bases: tuple[type, ...]) -> list[type]:
    """Every living class with that name and those very bases, oldest first."""
    siblings: list[type] = type.__subclasses__(bases[0])
    return [kind for kind in siblings if (kind.__qualname__, module_of(kind), kind.__bases__) == (name, module, bases)]


def same_among(kinds: list[type], its_mark: bytes, its_fingerprint: bytes, namespace: dict[Any, Any]) -> type | None:
    """The marked one; else an equal one, and of those the one that has the name now."""
    same = [kind for kind in kinds if its_fingerprint and fingerprint(kind) == its_fingerprint]
    current = [kind for kind in same if kind is namespace.get(kind.__qualname__)]
    marked = [_marked[its_mark]] if its_mark in _marked else []
    return next(iter([*marked, *current, *reversed(same)]), None)


class _Incomparable(Exception):
    pass


def _is_definition(name: str, part: Any) -> bool:
    is_special = name.startswith("_") and name.endswith("_")
    is_method = type(part) in (types.FunctionType, classmethod, staticmethod, property)
    return is_method or not is_special or name in ("__slots__", "__match_args__")


def _outline(part: Any, depth: int) -> Any:
    kind = type(part)
    if kind in _ATOMS:
        return hex(part) if kind is int else part  # `repr` refuses a very long integer
    if not depth:
        raise _Incomparable
    if issubclass(kind, type):
        return module_of(part), part.__qualname__
    if kind in (set, frozenset):
        return sorted(ascii(_outline(each, depth - 1)) for each in part)
    return kind.__name__, [_outline(each, depth - 1) for each in _parts_of(part)]


def _parts_of(part: Any) -> Any:
    kind = type(part)
    if kind in (tuple, list):
        return part
    if kind is dict:
        return [*part, *part.values()]
    if kind is types.FunctionType:
        cells = dict(zip(part.__code__.co_freevars, part.__closure__ or (), strict=True))
        cells.pop("__classdict__", None)
        try:
            held = [cell.cell_contents for cell in cells.values()]
        except ValueError:
            raise _Incomparable from None
        return [part.__code__, part.__defaults__, part.__kwdefaults__, *held]
    if kind is types.CodeType:
        return [part.co_code, part.co_exceptiontable, *part.co_names, *part.co_varnames, *part.co_consts]
    if kind in (classmethod, staticmethod):
        return [part.__func__]
    if kind is property:
        return [part.fget, part.fset, part.fdel]
    if issubclass(kind, enum.Enum):
        return [part._name_, part._value_]
    if kind is types.BuiltinFunctionType and issubclass(type(part.__self__), type | types.ModuleType):
        return [part.__qualname__]
    if module_of(kind) in _BOOKKEEPING or kind.__name__ in ("member_descriptor", "_tuplegetter", "GenericAlias"):
        return []
    raise _Incomparable
