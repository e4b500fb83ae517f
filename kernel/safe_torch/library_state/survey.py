"""Describes what modules hold, in terms that another process can compare with its own."""

import builtins
import contextlib
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from safe_torch.base.objects import module_of
from safe_torch.library_state.cached_results import results_of
from safe_torch.library_state.labels import ATOMS, is_address, label_of, token_of
from safe_torch.library_state.machinery import globals_made_by_compilers, is_machinery
from safe_torch.library_state.shapes import (
    Form,
    Shape,
    builtin_base,
    can_be_patched,
    class_attributes,
    is_a_ctypes_type,
    shape_of,
)
from safe_torch.variables.origins import globals_of, is_the_kernels
from safe_torch.variables.reasons import CannotMove

# A slot is an attribute's name; a dictionary's key, in a tuple of one; the position among `members` of a key that is
# an object; or one of these, which no attribute can be called.
Slot = Hashable
MEMBERS = "<members>"
ORDER = "<order>"  # of a dictionary's keys, if none is an object
VALUE = "<value>"  # of a context variable, or cached by a function without arguments
BY_ADDRESS = "<entries by address>"
IN_CLOSURE = "<closure> "  # followed by the name of the variable

_NOT_STATE = frozenset(
    {
        *("__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__abstractmethods__", "_abc_impl"),
        *("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__", "__orig_bases__"),
        *("__firstlineno__", "__static_attributes__", "__spec__", "__loader__", "__builtins__", "__cached__"),
        *("__file__", "__path__", "__package__", "__warningregistry__", "__conditional_annotations__"),
    }
)
_COLLECTIONS = (Form.MAPPING, Form.SEQUENCE, Form.SET, Form.WEAK_MAPPING, Form.WEAK_SET)
_NOTHING: Any = types.MappingProxyType({})
_EMPTY: dict[Slot, Any] = {}
_TICK_EVERY = 2_000


class Description(NamedTuple):
    """In a survey, objects are given by their numbers."""

    label: Hashable
    atoms: dict[Slot, Hashable]
    children: dict[Slot, Any]
    members: list[Any] | tuple[()]


class Describer:
    def __init__(self, namespace: dict[str, Any], shallow: bool = False) -> None:
        """A shallow one runs no native object's code, for when that has crashed."""
        self._shallow = shallow
        self._fixed: dict[int, Hashable] = {
            id(scope): ("globals", str(scope.get("__name__")))
            for scope in map(globals_of, list(sys.modules.values()))
            if scope
        }
        for name, value in {"notebook": namespace, "modules": sys.modules, "path": sys.path}.items():
            self._fixed[id(value)] = name
        self._fixed[id(vars(builtins))] = "builtins"

    def describe(self, value: Any) -> Description:
        if id(value) in self._fixed:
            return Description(self._fixed[id(value)], _EMPTY, _EMPTY, ())
        shape = shape_of(type(value))
        if self._shallow and shape.form not in (Form.MODULE, Form.CLASS, Form.FUNCTION, Form.PLAIN, Form.MAPPING):
            return Description(shape.name, _EMPTY, _EMPTY, ())
        slots, members, order = contents_of(value, shape)
        if not slots and order is None:
            return Description(label_of(value), _EMPTY, _EMPTY, members)
        atoms, children = {}, {}
        for slot, item in slots.items():
            kind = type(item)
            if kind in ATOMS:
                atoms[slot] = token_of(item)
            elif kind is tuple and ATOMS.issuperset(map(type, item)):
                atoms[slot] = "tuple", *map(token_of, item)
            else:
                children[slot] = item
        if order is not None:
            atoms[MEMBERS] = order
        elif shape.form is Form.MAPPING and len(slots) > 1 and not members:
            atoms[ORDER] = tuple(slot for slot in slots if type(slot) is tuple)
        return Description(label_of(value), atoms, children, members)


Contents = tuple[Mapping[Slot, Any], list[Any] | tuple[()], Hashable]


def contents_of(value: Any, shape: Shape) -> Contents:
    """What is in each slot; the keys or members that are objects; and the rest of a collection's members."""
    form = shape.form
    if form is Form.OPAQUE:
        return _NOTHING, (), None
    if form is Form.FUNCTION:
        return _function_slots(value), (), None
    if form is Form.CLASS:
        is_closed = not can_be_patched(value) or is_a_ctypes_type(value) or is_the_kernels(module_of(value))
        return _NOTHING if is_closed else _definitions(class_attributes(value), module_of(value)), (), None
    if form is Form.MODULE:
        module = str(globals_of(value).get("__name__"))
        if is_the_kernels(module):
            return _NOTHING, (), None
        definitions = _definitions(globals_of(value), module)
        for name in globals_made_by_compilers() & definitions.keys():
            del definitions[name]
        return {**definitions, "__dict__": globals_of(value)}, (), None
    slots: dict[Slot, Any] = _state_in(shape.attributes(value)) if shape.attributes else {}
    for name, slot in shape.slots.items():
        with contextlib.suppress(AttributeError):
            slots[name] = slot.__get__(value)
    if form is Form.PLAIN:
        pass
    elif form is Form.MAPPING:
        return slots, _add_entries(slots, _entries_of(value)), None
    elif form is Form.WEAK_MAPPING:
        return slots, _add_entries(slots, list(value.items())), None
    elif form in (Form.SEQUENCE, Form.SET, Form.WEAK_SET):
        members = members_of(value)
        tokens = [token_of(member) if type(member) in ATOMS else ... for member in members]
        order = tuple(tokens) if form is Form.SEQUENCE else frozenset(tokens)
        return slots, [member for member in members if type(member) not in ATOMS], order
    elif form is Form.TUPLE:
        slots.update(enumerate(tuple.__iter__(value)))
    elif shape.wrapped:
        slots.update(enumerate(shape.wrapped(value)))
    else:
        slots.update((VALUE, held) for held in _value_in(value, form))
    return slots, (), None


def members_of(collection: Any) -> list[Any]:
    return list(builtin_base(collection).__iter__(collection))


def _entries_of(mapping: Any) -> list[tuple[Any, Any]]:
    """An OrderedDict keeps its order apart from that of the dictionary beneath it."""
    if builtin_base(mapping) is not dict and len(keys := members_of(mapping)) == dict.__len__(mapping):
        return [(key, dict.__getitem__(mapping, key)) for key in keys]
    return list(dict.items(mapping))


def _state_in(attributes: Mapping[Any, Any]) -> dict[Slot, Any]:
    return {name: item for name, item in attributes.items() if type(name) is str and name not in _NOT_STATE}


def _definitions(attributes: Mapping[Any, Any], module: str) -> dict[Slot, Any]:
    slots = _state_in(attributes)
    if is_machinery(module):
        return {name: item for name, item in slots.items() if shape_of(type(item)).form not in _COLLECTIONS}
    return slots


def _function_slots(function: types.FunctionType) -> Mapping[Slot, Any]:
    attributes, closure = function.__dict__, function.__closure__
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    if not (attributes or closure or defaults or keyword_defaults):
        return _NOTHING
    module = str(function.__globals__.get("__name__"))
    if is_the_kernels(module) or is_machinery(module):
        return _NOTHING
    slots = _state_in(attributes) if attributes else {}
    if defaults:
        slots["__defaults__"] = defaults
    if keyword_defaults:
        slots["__kwdefaults__"] = keyword_defaults
    for name, cell in zip(function.__code__.co_freevars, closure or (), strict=True):
        try:  # noqa: SIM105  (a context manager would double the cost)
            slots[IN_CLOSURE + name] = cell.cell_contents
        except ValueError:
            pass
    return slots


def _add_entries(slots: dict[Slot, Any], entries: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Returns the keys that are objects."""
    keys: list[Any] = []
    for key, item in entries:
        kind = type(key)
        if kind is str:
            slots[(key,)] = item
        elif any(type(part) is int and is_address(part) for part in (key if kind is tuple else (key,))):
            slots[BY_ADDRESS] = slots.get(BY_ADDRESS, 0) + 1
        elif kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, key))):
            slots[(key,)] = item
        else:
            slots[len(keys)] = item
            keys.append(key)
    return keys


def _value_in(holder: Any, form: Form) -> list[Any]:
    if form is Form.CONTEXT_VARIABLE:
        with contextlib.suppress(LookupError):
            return [holder.get()]
    return _only_result(holder) if form is Form.CACHED_FUNCTION else []


def _only_result(cached: Any) -> list[Any]:
    """A cached function without arguments is a way to write a singleton."""
    with contextlib.suppress(CannotMove):
        results = results_of(cached) if cached.cache_info().currsize == 1 else []
        return [result for arguments, options, result in results if not arguments and not options]
    return []


def starting_points(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Python lists a module after those that it imported, so whoever defines an object comes before its users."""
    modules = {name: module for name, module in sys.modules.copy().items() if module is not None}
    return {**{name: module for name, module in modules.items() if not is_the_kernels(name)}, **extra}


def survey(
    roots: Mapping[str, Any], describer: Describer, objects: list[Any], tick: Callable[[], None]
) -> tuple[dict[str, int], list[tuple[Any, ...]]]:
    """The roots' numbers and every description, as plain data. Fills `objects` with what it describes, by number."""
    numbers: dict[int, int] = {}

    def number_of(value: Any) -> int:
        number = numbers.get(id(value))
        if number is None:
            number = numbers[id(value)] = len(objects)
            objects.append(value)
        return number

    numbered_roots = {name: number_of(root) for name, root in roots.items()}
    descriptions: list[tuple[Any, ...]] = []
    for value in objects:  # It grows meanwhile.
        label, atoms, children, members = describer.describe(value)
        if children:
            children = {slot: number_of(child) for slot, child in children.items()}
        descriptions.append((label, atoms, children, members and list(map(number_of, members))))
        if not len(descriptions) % _TICK_EVERY:
            tick()
    return numbered_roots, descriptions
