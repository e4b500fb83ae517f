"""How each type of object keeps its state, and how to read and write it without running the type's own code."""

import collections
import contextvars
import enum
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safe_torch.base.objects import module_of
from safe_torch.library_state.caches import table_for_this_move
from safe_torch.library_state.machinery import is_machinery
from safe_torch.variables.origins import is_the_kernels, library_of

_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
CACHED_FUNCTION = type(functools.cache(len))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_FOREIGN_FUNCTIONS = frozenset({"ctypes", "cffi", "_cffi_backend"})
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


class Form(enum.Enum):
    PLAIN = enum.auto()  # nothing but attributes
    MODULE = enum.auto()
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    CACHED_FUNCTION = enum.auto()
    CONTEXT_VARIABLE = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    WEAK_MAPPING = enum.auto()
    WEAK_SET = enum.auto()
    TUPLE = enum.auto()
    WRAPPER = enum.auto()  # fixed references to other objects, as a bound method has
    SCALAR = enum.auto()  # a subclass of a number or a string
    NATIVE = enum.auto()  # state that Python cannot see
    OPAQUE = enum.auto()  # each process has its own, whatever it holds


_FORMS: tuple[tuple[Any, Form], ...] = (
    (types.ModuleType, Form.MODULE),
    (type, Form.CLASS),
    (types.FunctionType, Form.FUNCTION),
    (CACHED_FUNCTION, Form.CACHED_FUNCTION),
    (contextvars.ContextVar, Form.CONTEXT_VARIABLE),
    (dict, Form.MAPPING),
    ((list, collections.deque), Form.SEQUENCE),
    ((set, frozenset), Form.SET),
    ((weakref.WeakKeyDictionary, weakref.WeakValueDictionary), Form.WEAK_MAPPING),
    (weakref.WeakSet, Form.WEAK_SET),
    (tuple, Form.TUPLE),
    ((int, float, complex, str, bytes), Form.SCALAR),
    ((types.SimpleNamespace, threading.local), Form.PLAIN),
    ((*_LOCKS, threading.Thread, threading.Condition, weakref.ref, *weakref.ProxyTypes), Form.OPAQUE),
    ((types.FrameType, types.CodeType, types.TracebackType, *_DESCRIPTORS), Form.OPAQUE),
)


def _name_and_owner(method: Any) -> tuple[Any, ...]:
    owner = method.__self__
    is_pybind_record = type(owner).__name__.startswith(("PyCapsule", "pybind11_detail"))
    is_function = owner is None or issubclass(type(owner), types.ModuleType) or is_pybind_record
    return (method.__module__, method.__name__) if is_function else (method.__name__, owner)


_WRAPPED: tuple[tuple[Any, Callable[[Any], tuple[Any, ...]]], ...] = (
    (types.MethodType, lambda method: (method.__func__, method.__self__)),
    (types.BuiltinMethodType, _name_and_owner),
    (staticmethod, lambda method: (vars(staticmethod)["__func__"].__get__(method),)),
    (classmethod, lambda method: (vars(classmethod)["__func__"].__get__(method),)),
    (property, lambda field: tuple(vars(property)[name].__get__(field) for name in ("fget", "fset", "fdel"))),
    (functools.partial, lambda partial: (partial.func, partial.args, partial.keywords)),
    (types.MappingProxyType, lambda proxy: tuple(gc.get_referents(proxy))),
)


@dataclass(frozen=True)
class Shape:
    name: str
    form: Form
    # The object's own `__dict__`, if its type gives it one.
    attributes: Callable[[Any], Any] | None
    slots: dict[str, Any]
    wrapped: Callable[[Any], tuple[Any, ...]] | None


_shapes: dict[int, tuple[Shape, type]] = table_for_this_move()


def shape_of(kind: type) -> Shape:
    known = _shapes.get(id(kind))  # A metaclass may have its own idea of equality.
    if known is None:
        known = _shapes[id(kind)] = _work_out(kind), kind
    return known[0]


def name_of(kind: type) -> str:
    return f"{module_of(kind)}.{type.__dict__['__qualname__'].__get__(kind)}"


def class_attributes(kind: type) -> types.MappingProxyType[str, Any]:
    return type.__dict__["__dict__"].__get__(kind)


def ancestors(kind: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(kind)


def inherits_from_object(kind: type, *methods: str) -> bool:
    return not any(method in class_attributes(base) for base in ancestors(kind)[:-1] for method in methods)


def is_a_ctypes_type(kind: type) -> bool:
    return module_of(type(kind)) == "_ctypes"


def can_be_patched(kind: type) -> bool:
    flags = type.__dict__["__flags__"].__get__(kind)
    return bool(flags & _HEAP_TYPE) and not flags & _IMMUTABLE_TYPE


def is_native(kind: type) -> bool:
    """Whether the class itself, ancestors aside, is compiled and gives its instances fields."""
    if type.__dict__["__basicsize__"].__get__(kind) == object.__basicsize__:
        return False
    return not can_be_patched(kind) or type(class_attributes(kind).get("__new__")) is types.BuiltinFunctionType


def is_native_function(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, types.BuiltinFunctionType):
        return True
    return shape_of(kind).form is Form.NATIVE and callable(value) and type(getattr(value, "__name__", None)) is str


def _work_out(kind: type) -> Shape:
    wrapped = next((read for base, read in _WRAPPED if issubclass(kind, base)), None)
    form = Form.WRAPPER if wrapped else _form_of(kind)
    attributes, slots = None, dict[str, Any]()
    if form not in (Form.CLASS, Form.WEAK_MAPPING, Form.WEAK_SET):
        for base in reversed(ancestors(kind)):
            own = class_attributes(base)
            if type(own.get("__dict__")) in _DESCRIPTORS:
                attributes = own["__dict__"].__get__
            if "__slots__" in own:
                slots |= {name: slot for name, slot in own.items() if type(slot) is types.MemberDescriptorType}
        if issubclass(kind, threading.local):
            attributes = _attributes_for_this_thread
    return Shape(sys.intern(name_of(kind)), form, attributes, slots, wrapped)


def _form_of(kind: type) -> Form:
    module = module_of(kind)
    form = next((form for bases, form in _FORMS if issubclass(kind, bases)), None)
    if form is None:
        form = Form.NATIVE if any(map(is_native, ancestors(kind))) else Form.PLAIN
    if form in (Form.PLAIN, Form.NATIVE) and module != "__main__":
        if is_the_kernels(module) or library_of(module) in _FOREIGN_FUNCTIONS:
            return Form.OPAQUE
        if form is Form.PLAIN and is_machinery(module) and not issubclass(kind, enum.Enum):
            return Form.OPAQUE
    return form


def _attributes_for_this_thread(local: threading.local) -> dict[str, Any]:
    return threading.local.__getattribute__(local, "__dict__")


def builtin_base(container: Any) -> Any:
    """The built-in type whose methods work on this container, bypassing those of a subclass."""
    kinds = (collections.OrderedDict, dict, list, collections.deque, set, frozenset, tuple)
    return next((base for base in kinds if issubclass(type(container), base)), type(container))
