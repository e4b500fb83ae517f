"""Labels, which are equal in two processes if one object could stand for the other.

A label holds what cannot be changed in place: an object's type, a function's name, all of a native value.
"""

import contextlib
import enum
import io
import itertools
import os
import re
import sys
import threading
import types
import zlib
from collections.abc import Hashable
from typing import Any

from safe_torch.base.objects import is_a
from safe_torch.base.procfs import Mapping, Maps
from safe_torch.library_state.caches import for_this_move
from safe_torch.library_state.shapes import (
    Form,
    ancestors,
    builtin_base,
    class_attributes,
    is_a_ctypes_type,
    is_native_function,
    name_of,
    shape_of,
)
from safe_torch.variables.gpu.barrier import is_another_librarys_device_array
from safe_torch.variables.memory import memory_of, plain_array, storage_of
from safe_torch.variables.origins import globals_of

ADDRESS = ("an address",)
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LONG_TEXT = 200
_LOWEST_ADDRESS = 1 << 40
_PRINTED_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")
_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__")
# They move as settings, after the variables, so their state must not keep them from being paired.
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
_NAMING_ATTRIBUTES = ("_name_", "__name__", "__module__")
_DEEPEST_PART, _MOST_PARTS = 40, 5_000
_WITH_PARTS = (Form.MAPPING, Form.SEQUENCE, Form.TUPLE, Form.PLAIN, Form.NATIVE)
_SCALARS = (int, float, complex, str, bytes)


class Unreadable(Exception):
    """A native object does not show what it holds."""


class _TooLarge(Exception):
    pass


def token_of(atom: Any) -> Hashable:
    kind = type(atom)
    if kind is str or kind is bytes:
        if len(atom) > _LONG_TEXT:
            return "text", len(atom), zlib.crc32(atom.encode(errors="surrogatepass") if kind is str else atom)
    elif kind is int:
        if atom >= _LOWEST_ADDRESS and is_address(atom):
            return ADDRESS
    elif kind is bool:
        return "truth", atom  # True equals 1
    elif kind is float or kind is complex:
        return "number", repr(atom)  # NaN equals nothing
    return atom


def is_address(number: int) -> bool:
    """A pointer or an `id`, which means nothing to another process."""
    return number >= _LOWEST_ADDRESS and mapping_at(number) is not None


def mapping_at(address: int) -> Mapping | None:
    return _maps().at(address)


@for_this_move
def _maps() -> Maps:
    return Maps.of(os.getpid())


def label_of(value: Any) -> Hashable:
    kind = type(value)
    if kind is types.FunctionType:
        code = value.__code__
        line = code.co_firstlineno if code.co_name == "<lambda>" else 0
        return str(value.__globals__.get("__name__")), code.co_qualname, line, value.__qualname__
    shape = shape_of(kind)
    form = shape.form
    if form is Form.CLASS and is_a_ctypes_type(value):
        return shape.name, value.__name__  # A pointer type names as its module whichever asked for it first.
    if form is Form.CLASS:
        return shape.name, name_of(value), len(ancestors(value))
    if form is Form.MODULE:
        return "module", str(shape.attributes(value).get("__name__")) if shape.attributes else ""
    if form is Form.TUPLE:
        return shape.name, *map(_token_or_label, tuple.__iter__(value))
    if shape.wrapped:
        return shape.name, *map(_token_or_label, shape.wrapped(value))
    if form is Form.CACHED_FUNCTION:
        return shape.name, _token_or_label(vars(value).get("__wrapped__"))
    if form is Form.CONTEXT_VARIABLE:
        return shape.name, value.name
    if form is Form.NATIVE:
        with contextlib.suppress(Unreadable):
            return shape.name, _Reading().native(value)
    if kind is threading.Event:
        return shape.name, value.is_set()
    if shape.attributes and (form is Form.OPAQUE or issubclass(kind, enum.Enum)):
        names = map(shape.attributes(value).get, _NAMING_ATTRIBUTES)
        return shape.name, *(name for name in names if type(name) is str)
    if form is Form.SCALAR:
        return shape.name, next(base.__repr__(value) for base in _SCALARS if issubclass(kind, base))
    return shape.name


def _token_or_label(value: Any) -> Hashable:
    return token_of(value) if type(value) in ATOMS else label_of(value)


class _Reading:
    """Spells out what one native object holds. It gives up on one that is too large, rather than see only a part."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # which also keeps temporary objects, and so their ids, from being reused

    def native(self, value: Any) -> Hashable:
        try:
            return self._native(value, depth=0)
        except Exception as error:  # the object's own code
            raise Unreadable from error

    def _native(self, value: Any, depth: int) -> Hashable:
        for module, name in _GLOBAL_GENERATORS:
            if value is globals_of(sys.modules.get(module)).get(name):
                return name
        if is_native_function(value):
            return str(getattr(value, "__qualname__", None) or value.__name__)
        if is_a(value, "numpy", "ndarray"):
            return self._array(plain_array(value), depth)
        if is_a(value, "torch", "Tensor"):
            return _tensor_value(value)
        if type(value) is itertools.count:
            return repr(value)
        if type(value) is types.GeneratorType:
            frame = value.gi_frame
            return value.__qualname__, frame and (frame.f_lasti, self._part(dict(frame.f_locals), depth))
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            return value.closed or value.writable() or value.tell()
        if is_a(value, "sqlite3", "Connection"):
            schema = value.execute("select * from sqlite_master").fetchall()
            return value.total_changes, zlib.crc32(repr(schema).encode())
        if is_another_librarys_device_array(value):  # No copy of a process may call the GPU's driver.
            raise Unreadable
        defined = {name for base in ancestors(type(value))[:-1] for name in class_attributes(base)}
        if not defined.isdisjoint(_PICKLING_HOOKS):
            reduced = None
            with contextlib.suppress(Exception):  # A library's object need not be picklable.
                reduced = value.__reduce_ex__(2)
            if reduced is not None:
                return self._part(reduced, depth)
        if "__repr__" not in defined or "__next__" in defined:
            raise Unreadable
        return token_of(_PRINTED_ADDRESS.sub("", repr(value)))

    def _part(self, value: Any, depth: int) -> Hashable:
        kind, depth = type(value), depth + 1
        if kind in ATOMS:
            return token_of(value)
        if depth > _DEEPEST_PART or len(self._seen) > _MOST_PARTS:
            raise _TooLarge
        shape = shape_of(kind)
        if kind is not tuple and (id(value) in self._seen or shape.form not in _WITH_PARTS):
            return name_of(value) if issubclass(kind, type) else shape.name
        self._seen[id(value)] = value
        if shape.form is Form.MAPPING:
            return tuple((self._part(key, depth), self._part(item, depth)) for key, item in dict.items(value))
        if shape.form in (Form.TUPLE, Form.SEQUENCE):
            return tuple(self._part(item, depth) for item in builtin_base(value).__iter__(value))
        if shape.form is Form.PLAIN:
            attributes = dict(shape.attributes(value)) if shape.attributes else {}
            return shape.name, self._part({n: each for n, each in attributes.items() if "cache" not in n}, depth)
        try:
            return self._native(value, depth)
        except _TooLarge:
            raise
        except Exception:  # the part's own code
            return shape.name

    def _array(self, array: Any, depth: int) -> Hashable:
        if array.dtype.hasobject:
            return array.shape, self._part(array.ravel().tolist(), depth)
        contents = memory_of(array) if array.flags.forc else array.tobytes()
        return array.shape, array.strides, array.dtype.str, zlib.crc32(contents)


def _tensor_value(tensor: Any) -> Hashable:
    with sys.modules["torch"]._C.DisableTorchFunction():
        storage = storage_of(tensor)
        if storage is None or storage.device.type != "cpu":
            # Never read here. It differs from any other, so the old process's tensor is sent.
            return "elsewhere", id(tensor) if tensor.device.type != "meta" else 0
        gradient = _tensor_value(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), str(tensor.dtype)
        return layout, tensor.requires_grad, gradient, zlib.crc32(memory_of(storage))
