"""How a live move sends what the user's code defined, so that none of that code runs again.

Usual pickling makes a class by calling its metaclass, which repeats what the class statement did: it registers the
class again, or writes a file, or fails for want of the class's body. Here a class is made by native code alone and
then given the attributes that it had. What its statement did elsewhere arrives with the state of the libraries.
"""

import _abc  # type: ignore[import-not-found]
import abc
import contextlib
import copyreg
import ctypes
import enum
import io
import operator
import os
import struct
import sys
import types
import typing
from _ctypes import CFuncPtr
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from safe_torch.base.objects import module_of
from safe_torch.library_state import modules, native_libraries
from safe_torch.library_state.changes import Counterpart, Gone, native_method, write
from safe_torch.library_state.labels import ATOMS
from safe_torch.library_state.shapes import (
    CACHED_FUNCTION,
    Form,
    ancestors,
    can_be_patched,
    class_attributes,
    inherits_from_object,
    is_a_ctypes_type,
    is_native,
    shape_of,
)
from safe_torch.library_state.survey import MEMBERS
from safe_torch.variables import rebuild
from safe_torch.variables.origins import globals_of, is_the_kernels
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove

_MADE_WITH_THE_CLASS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CTYPES_LAYOUT = ("_type_", "_argtypes_", "_restype_")
_OF_EACH_CTYPES_METACLASS = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._Pointer, ctypes.c_int, CFuncPtr)
_PICKLING_HOOKS = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"})
# Loading calls these on an instance that has no attributes yet, which they seldom expect.
_UPSETS_LOADING = frozenset({"__new__", "__getattr__", "__getattribute__", "__setattr__", "__setitem__", "append"})
_CONTAINERS = (dict, list, set, OrderedDict, defaultdict)
_PLAIN_BASES = (object, abc.ABC, typing.Generic, *_CONTAINERS, tuple, int, float, str, bytes)
_TYPE_PARAMETERS = ("TypeVar", "ParamSpec", "TypeVarTuple", "TypeAliasType")

_Reduce = Callable[[Packing, Any], Any]


class CallOnLoad:
    """Pickles as the result of a call, which is made as soon as its arguments have loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class MetInRehearsal(NamedTuple):
    """What a trial pickling has met of the user's modules. It leaves out the attributes of classes."""

    ignores_hooks: bool
    classes: list[type]
    with_hooks: list[Any]  # instances whose class has a `__reduce__`


class ByValueReducer:
    """Asked first about every object. `users` names the modules whose definitions travel by value."""

    def __init__(self, users: Collection[str], ignores_hooks: bool = False) -> None:
        self._users, self._ignores_hooks = users, ignores_hooks
        self._by_type: dict[int, tuple[_Reduce | None, type]] = {}
        self._tokens: dict[int, tuple[list[type], type]] = {}
        # What to send in place of an object, by its id, and of a class's attribute, by the class's id and the name.
        self.substitutes: dict[int, CallOnLoad] = {}
        self.attribute_substitutes: dict[tuple[int, str], Any] = {}
        self.cached_functions: dict[int, Any] = {}  # those that were sent, by id
        self.native_libraries: set[str] = set()  # the files of those that were sent
        self.without_hooks: dict[int, Any] = {}  # by id, instances that are sent as they are, whatever they ask for
        self._rehearsal: MetInRehearsal | None = None

    @contextlib.contextmanager
    def rehearsing(self, ignore_hooks: bool) -> Iterator[MetInRehearsal]:
        self._rehearsal = rehearsal = MetInRehearsal(ignore_hooks, [], [])
        try:
            yield rehearsal
        finally:
            self._rehearsal = None

    def __call__(self, packing: Packing, value: Any) -> Any:
        if substitute := self.substitutes.get(id(value)):
            return substitute.__reduce__()
        kind = type(value)
        reduce, _ = self._by_type.get(id(kind)) or self._by_type.setdefault(id(kind), (self._choose(kind), kind))
        if reduce is None or packing.peer.counterpart_of(value) is not None:
            return NotImplemented
        return reduce(packing, value)

    def _choose(self, kind: type) -> _Reduce | None:
        by_base: dict[Any, _Reduce] = {
            type: self._reduce_class,
            Counterpart: lambda packing, wanted: (rebuild.counterpart, (packing, wanted.number)),
            types.ModuleType: lambda _, module: modules.reduce_module(module),
            types.CodeType: lambda *_: NotImplemented if self._rehearsal is None else (int, ()),
            CACHED_FUNCTION: self._note_cached_function,
            property: _reduce_descriptor,
            classmethod: _reduce_descriptor,
            staticmethod: _reduce_descriptor,
            contextlib._GeneratorContextManager: _reduce_unused_context,
            struct.Struct: lambda _, layout: (type(layout), (layout.format,)),
            io.TextIOWrapper: _reduce_file,
            io.BufferedReader: _reduce_file,
            ctypes.CDLL: self._reduce_native,
            CFuncPtr: self._reduce_native,
        }
        if reduce := next((reduce for base, reduce in by_base.items() if type.__subclasscheck__(base, kind)), None):
            return reduce
        if kind in copyreg.dispatch_table:
            return None
        if module_of(kind) in ("typing", "typing_extensions") and kind.__name__ in _TYPE_PARAMETERS:
            return self._reduce_type_parameter
        if issubclass(kind, enum.Enum):
            return _reduce_as_it_is if self._travels_by_value(kind) else None
        foreign = [base for base in ancestors(kind) if not self._is_the_users(module_of(base))]
        own = {name for base in ancestors(kind) if base not in foreign for name in class_attributes(base)}
        if all(base in _PLAIN_BASES for base in foreign):
            calls_init = "__init__" in own and issubclass(kind, set | OrderedDict | defaultdict)
            if (own & _UPSETS_LOADING or calls_init) and not own & _PICKLING_HOOKS:
                return _reduce_as_it_is
            if own & {"__reduce__", "__reduce_ex__"} and module_of(kind) in self._users:
                return self._reduce_despite_its_hook
        if shape_of(kind).form is not Form.PLAIN:
            return None
        if not inherits_from_object(kind, "__reduce__"):
            return self._reduce_unless_by_name
        # Pickle would call its `__new__` with no arguments, which that of `partialmethod`, for one, refuses.
        needs_arguments = type(kind.__new__) is types.FunctionType and kind.__new__.__code__.co_argcount > 1
        is_plain = inherits_from_object(kind, *_PICKLING_HOOKS, "__getnewargs__", "__getnewargs_ex__")
        return _reduce_as_it_is if needs_arguments and is_plain else None

    def _is_the_users(self, module: object) -> bool:
        return type(module) is str and (module == "__main__" or module in self._users)

    def _travels_by_value(self, kind: type) -> bool:
        if not can_be_patched(kind) or is_native(kind):
            return False
        found: Any = sys.modules.get(module := module_of(kind))
        if self._is_the_users(module) or "<locals>" in kind.__qualname__:
            return True
        if found is None:
            return module.partition(".")[0] not in sys.modules  # else it is loaded lazily, as `numpy.rec` is
        for name in kind.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is not kind

    def _reduce_class(self, packing: Packing, kind: Any) -> Any:
        if example := next((each for each in _OF_EACH_CTYPES_METACLASS if type(each) is kind), None):
            return type, (example,)  # They have no names to be found by.
        if is_a_ctypes_type(kind) and (derived := _reduce_derived_ctypes_type(kind)):
            return derived
        if not self._travels_by_value(kind):
            return NotImplemented
        attributes = {
            name: substitute
            for name, value in attributes_to_send(kind).items()
            if (substitute := self.attribute_substitutes.get((id(kind), name), value)) is not Gone
        }
        is_layout = {"__slots__", *(_CTYPES_LAYOUT if is_a_ctypes_type(kind) else ())}.__contains__
        body = {name: value for name, value in attributes.items() if type(value) in ATOMS or is_layout(name)}
        # A base that lists its subclasses leads back to this class, so pickle may ask twice for it to be made.
        token, _ = self._tokens.setdefault(id(kind), ([], kind))
        making = token, type(kind), kind.__name__, kind.__bases__, body | {"__qualname__": kind.__qualname__}
        if self._rehearsal and module_of(kind) in self._users:
            self._rehearsal.classes.append(kind)
            return _make_class, making
        # An attribute may be an instance of the class, which cannot be loaded or hashed before the methods are there.
        rest = [name for name in attributes if name not in body]
        rest.sort(key=lambda name: (name != "__parameters__", not _is_a_method(attributes[name])))
        return (
            _make_class,
            making,
            [CallOnLoad(_set_on_class, kind, name, attributes[name]) for name in rest],
            *_NO_MORE,
        )

    def _note_cached_function(self, packing: Packing, cached: Any) -> Any:
        if self._rehearsal is None and not (is_the_kernels(home := str(cached.__module__)) and home != "__main__"):
            self.cached_functions[id(cached)] = cached
        return NotImplemented

    def _reduce_native(self, packing: Packing, value: Any) -> Any:
        """A variable that holds a library is named instead, and its cell can be run again."""
        if not packing.is_module_state:
            return NotImplemented
        file, reduced = native_libraries.reduce(value)
        self.native_libraries.add(file or "")
        return reduced

    def _reduce_type_parameter(self, packing: Packing, parameter: Any) -> Any:
        """They pickle by name, which leads nowhere until they have arrived."""
        is_named = globals_of(sys.modules.get(parameter.__module__)).get(parameter.__name__) is parameter
        if is_named and not self._is_the_users(parameter.__module__):
            return NotImplemented
        kind, arguments, options = type(parameter), [parameter.__name__], {}
        if kind.__name__ == "TypeAliasType":
            arguments.append(parameter.__value__)
            options["type_params"] = parameter.__type_params__
        elif kind.__name__ != "TypeVarTuple":
            arguments += getattr(parameter, "__constraints__", ())
            names = ("bound", "covariant", "contravariant", "infer_variance")
            options = {name: value for name in names if (value := getattr(parameter, f"__{name}__", None))}
        if kind.__name__ != "TypeAliasType" and sys.version_info >= (3, 13) and parameter.has_default():
            options["default"] = parameter.__default__
        return _call_from, (parameter.__module__, kind, arguments, options)

    def _reduce_despite_its_hook(self, packing: Packing, value: Any) -> Any:
        """A `__reduce__` counts on the import: it looks the object up in a table, or calls its constructor again."""
        if self._rehearsal and self._rehearsal.ignores_hooks:
            self._rehearsal.with_hooks.append(value)
        elif not self._ignores_hooks and id(value) not in self.without_hooks:
            return self._reduce_unless_by_name(packing, value)
        return _reduce_as_it_is(packing, value)

    def _reduce_unless_by_name(self, packing: Packing, value: Any) -> Any:
        """A sentinel or a decorated function may ask to be found as a global of its module."""
        if self._is_the_users(globals_of(value).get("__module__") or module_of(type(value))):
            with contextlib.suppress(Exception):  # Its class's own failure is raised again when it is pickled.
                if type(value.__reduce__()) is str:
                    return _reduce_as_it_is(packing, value)
        return NotImplemented


def attributes_to_send(kind: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in class_attributes(kind).items()
        if name not in ("_abc_impl", "__slotnames__") and type(name) is str
        if not (type(value) in _MADE_WITH_THE_CLASS and value.__objclass__ is kind)
        if type(value).__name__ != "CField" and not (name.startswith("__ctype_") and is_a_ctypes_type(kind))
    }


def _is_a_method(value: Any) -> bool:
    return type(value) in (types.FunctionType, classmethod, staticmethod, property)


def _ignore(*arguments: Any, **options: Any) -> None:
    pass


_NO_MORE = None, None, _ignore  # the end of a reduced tuple whose state has done its work by being loaded


def _make_class(token: list[type], metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    if not token:
        with _subclass_hooks_silenced(bases):
            kind = native_method(metaclass, "__new__")(metaclass, name, bases, body)
            native_method(metaclass, "__init__")(kind, name, bases, body)
        if issubclass(metaclass, abc.ABCMeta):
            _abc._abc_init(kind)
        token.append(kind)
    return token[0]


@contextlib.contextmanager
def _subclass_hooks_silenced(bases: tuple[type, ...]) -> Iterator[None]:
    """`type.__new__` itself calls `__init_subclass__`."""
    owners = {id(each): each for base in bases for each in ancestors(base) if can_be_patched(each)}.values()
    hooks = [(each, hook) for each in owners if (hook := class_attributes(each).get("__init_subclass__"))]
    for owner, _ in hooks:
        _set_on_class(owner, "__init_subclass__", _ignore)
    try:
        yield
    finally:
        for owner, hook in hooks:
            _set_on_class(owner, "__init_subclass__", hook)


def _set_on_class(kind: type, name: str, value: Any) -> None:
    if class_attributes(kind).get(name, Gone) is not value:
        native_method(type(kind), "__setattr__")(kind, name, value)


def _reduce_derived_ctypes_type(kind: Any) -> Any:
    """ctypes makes one pointer or array type for each element type, and tells them apart by identity."""
    if kind.__bases__ == (ctypes._Pointer,) and kind is ctypes.POINTER(kind._type_):
        return ctypes.POINTER, (kind._type_,)
    if kind.__bases__ == (ctypes.Array,) and kind is kind._type_ * kind._length_:
        return operator.mul, (kind._type_, kind._length_)
    return None


def _reduce_as_it_is(packing: Packing, instance: Any) -> Any:
    """Runs none of its class's code, here or there. That suits an enum's member too."""
    kind, shape = type(instance), shape_of(type(instance))
    base: Any = next(base for base in ancestors(kind) if is_native(base) or base is object)
    edits: list[tuple[Any, Any]] = [("__dict__", shape.attributes(instance))] if shape.attributes else []
    for name, slot in shape.slots.items():
        with contextlib.suppress(AttributeError):
            edits.append((name, slot.__get__(instance)))
    arguments = (instance.default_factory,) if base is defaultdict else ()
    if issubclass(base, dict):
        edits += [((key,), value) for key, value in base.items(instance)]
    elif base in _CONTAINERS:
        edits.append((MEMBERS, list(base.__iter__(instance))))
    elif base is not object:
        arguments = base.__getnewargs__(instance) if hasattr(base, "__getnewargs__") else base.__reduce__(instance)[1]
    return _make_instance, (base, kind, arguments), edits, None, None, write


def _reduce_descriptor(packing: Packing, descriptor: Any) -> Any:
    """For a subclass, such as the many called `classproperty`."""
    kind, shape = type(descriptor), shape_of(type(descriptor))
    if module_of(kind) in ("builtins", "abc") or not shape.wrapped:
        return NotImplemented
    edits = [("__dict__", shape.attributes(descriptor))] if shape.attributes else []
    return _make_descriptor, (kind, shape.wrapped(descriptor)), edits, None, None, write


def _make_descriptor(kind: type, functions: tuple[Any, ...]) -> Any:
    descriptor = native_method(kind, "__new__")(kind)
    native_method(kind, "__init__")(descriptor, *functions)
    return descriptor


def _reduce_unused_context(packing: Packing, context: Any) -> Any:
    """One that serves as a decorator holds a generator that it never starts."""
    return (type(context), (context.func, context.args, context.kwds)) if "args" in vars(context) else NotImplemented


def _make_instance(base: Any, kind: type, arguments: tuple[Any, ...]) -> Any:
    instance = base.__new__(kind, *arguments)
    if base is defaultdict:
        base.__init__(instance, *arguments)
    return instance


def _call_from(module: str, function: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    """A type parameter takes the module of its caller for its own."""
    return eval("function(*arguments, **options)", {"__name__": module}, locals())


def _reduce_file(packing: Packing, file: Any) -> Any:
    """A file that a module keeps open goes on. A binary writer is left for the old process to finish."""
    if not packing.is_module_state or type(file) not in (io.TextIOWrapper, io.BufferedReader):
        return NotImplemented
    is_text = type(file) is io.TextIOWrapper
    options = {"encoding": file.encoding, "errors": file.errors} if is_text else {}
    if file.closed:  # as `with open(...) as file:` leaves behind
        return _closed_file, (getattr(file, "name", None), "r" if is_text else "rb")
    if type(getattr(file.buffer if is_text else file, "raw", None)) is not io.FileIO:
        return NotImplemented
    path = os.readlink(f"/proc/self/fd/{file.fileno()}")
    if not os.path.isfile(path) or (file.readable() and file.writable()):
        return NotImplemented
    if file.writable():
        return _open_again, (path, file.name, "a", None, options | {"buffering": 1 if file.line_buffering else -1})
    try:
        return _open_again, (path, file.name, "r" if is_text else "rb", file.tell(), options)
    except OSError:
        raise CannotMove("it is or holds a file that is being iterated over") from None


def _open_again(path: str, name: Any, mode: str, position: int | None, options: dict[str, Any]) -> Any:
    file: Any = open(path, mode, **options)  # noqa: SIM115
    getattr(file, "buffer", file).raw.name = name if type(name) is not int else file.fileno()
    if position is not None:
        file.seek(position)
    return file


def _closed_file(name: Any, mode: str) -> Any:
    with _open_again(os.devnull, name, mode, None, {}) as file:
        return file
