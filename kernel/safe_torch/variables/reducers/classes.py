"""Classes that cannot be imported, and so travel by value; the parts that they are made of; and compiled code."""

import abc
import contextlib
import enum
import importlib
import importlib.util
import linecache
import marshal
import sys
import types
from typing import Any

from safe_torch.base.objects import module_of
from safe_torch.variables import class_identity, rebuild
from safe_torch.variables.packing import Packing

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_BUILTIN_TYPES = {id(kind): name for name, kind in vars(types).items() if type(kind) is type}
_MADE_WITH_THE_CLASS = frozenset({"__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__annotations_cache__"})
_MADE_WITH_THE_MEMBERS = ("_generate_next_value_", "_member_names_", "_member_map_", "_value2member_map_")


def reduce_class(packing: Packing, kind: Any) -> Any:
    """Made empty and filled afterwards, since its methods refer to it."""
    if id(kind) in _BUILTIN_TYPES:
        return rebuild.builtin_type, (_BUILTIN_TYPES[id(kind)],)
    if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE or _is_importable(kind):
        return NotImplemented
    own = vars(kind)
    body = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    attributes = {name: part for name, part in own.items() if name not in _MADE_WITH_THE_CLASS and not _is_slot(part)}
    if "__annotate_func__" in own or "__annotations_cache__" in own:
        attributes["__annotations__"] = _annotations_of(kind)
    if isinstance(own.get("__dict__"), property):
        body["__dict__"] = own["__dict__"]
    if "__slots__" in own and not issubclass(kind, tuple):  # A NamedTuple declares its own.
        body["__slots__"] = own["__slots__"]
    metaclass = type(kind)
    if module_of(metaclass) == "_ctypes":  # It has no name to be found by, and follows from the bases.
        metaclass, body = type, body | {name: own[name] for name in ("_type_", "_length_") if name in own}
    members = dict(kind.__members__) if issubclass(kind, enum.Enum) else {}
    if issubclass(kind, enum.Enum):
        body |= {name: member._value_ for name, member in members.items()}
        attributes = {
            name: part for name, part in attributes.items() if name not in (*members, *_MADE_WITH_THE_MEMBERS)
        }
    virtual = [each() for each in abc._get_dump(kind)[0]] if "_abc_impl" in own else []  # type: ignore[attr-defined]
    is_variable = id(kind) in packing.class_variables
    identity = class_identity.mark(kind), class_identity.fingerprint(kind), id(kind), kind.__bases__, is_variable
    arguments = (packing, identity, metaclass, kind.__name__, own.get("__orig_bases__", kind.__bases__), body)
    state = (packing, attributes, virtual, {name: dict(vars(member)) for name, member in members.items()})
    return rebuild.empty_class, arguments, state, None, None, rebuild.fill_class


def _is_importable(kind: type) -> bool:
    module = module_of(kind)
    if module == "__main__":
        return False
    # A class may give as its home a module that is loaded lazily, as `numpy.rec` is.
    if module not in sys.modules and module.partition(".")[0] in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in kind.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is kind


def _is_slot(part: Any) -> bool:
    """Making the class makes these again, as it does the fields of a ctypes structure."""
    return type(part) is types.MemberDescriptorType or type(part).__name__ == "CField"


def _annotations_of(kind: type) -> dict[str, Any]:
    """Since Python 3.14 they are worked out on first use, which fails if one names something undefined."""
    try:
        return kind.__annotations__
    except Exception:  # They are the user's expressions.
        annotationlib = importlib.import_module("annotationlib")
        return annotationlib.get_annotations(kind, format=annotationlib.Format.STRING)


def reduce_code(packing: Packing, code: types.CodeType) -> Any:
    entry: Any = linecache.cache.get(code.co_filename, ())
    lines = entry[2] if entry[1:2] == (None,) else None  # Source that exists in memory only has no modification time.
    version = "{}.{}".format(*sys.version_info)
    return rebuild.code, (importlib.util.MAGIC_NUMBER, version, marshal.dumps(code), lines)


def reduce_method(packing: Packing, method: types.MethodType) -> Any:
    """By name where that finds the same function, so that a library's method is not sent as code."""
    function, owner = method.__func__, method.__self__
    kind, name = owner if isinstance(owner, type) else type(owner), getattr(function, "__name__", "")
    defined = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if type(defined) is classmethod and defined.__func__ is function and owner is kind and _is_importable(kind):
        return getattr, (owner, name)
    return types.MethodType, (function, owner)


def reduce_method_wrapper(packing: Packing, wrapper: Any) -> Any:
    if type(wrapper).__module__ not in ("builtins", "abc"):
        return NotImplemented
    return type(wrapper), (wrapper.__func__,)


def reduce_property(packing: Packing, field: Any) -> Any:
    if type(field).__module__ not in ("builtins", "abc"):
        return NotImplemented
    return type(field), (field.fget, field.fset, field.fdel, field.__doc__)


def reduce_descriptor(packing: Packing, descriptor: types.GetSetDescriptorType) -> Any:
    return getattr, (descriptor.__objclass__, descriptor.__name__)


def reduce_abstract_cache(packing: Packing, cache: Any) -> Any:
    """Since Python 3.14 the annotations of a method hold its class's dictionary, and this with it."""
    return type(None), ()


def reduce_type_variable(packing: Packing, variable: Any) -> Any:
    module = str(variable.__module__)
    is_named = getattr(sys.modules.get(module), variable.__name__, None) is variable
    if is_named and module != "__main__":
        return NotImplemented
    options = {name: getattr(variable, f"__{name}__") for name in ("bound", "covariant", "contravariant")}
    return rebuild.type_variable, (variable.__name__, variable.__constraints__, options)
