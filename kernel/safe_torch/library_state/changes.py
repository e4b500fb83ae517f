"""What differs between paired objects, and how the new process makes the same change to its own."""

import collections
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from safe_torch.base.objects import module_of
from safe_torch.library_state import cached_results
from safe_torch.library_state.pairing import Pair, Pairing
from safe_torch.library_state.shapes import Form, ancestors, builtin_base, class_attributes, shape_of
from safe_torch.library_state.survey import (
    BY_ADDRESS,
    IN_CLOSURE,
    MEMBERS,
    ORDER,
    VALUE,
    Slot,
    contents_of,
    members_of,
)
from safe_torch.variables.origins import globals_of

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__")


class Gone:
    """The value of a slot that was emptied."""


@dataclass(frozen=True)
class Counterpart:
    """An object of the new process that the old one does not have, by its number in the survey."""

    number: int


@dataclass
class Change:
    holder: Pair
    # An attribute's name, a key in a tuple of one, MEMBERS, ORDER, VALUE or BY_ADDRESS.
    slot: Any
    value: Any
    # Whether the new process has something other than None there.
    replaces: bool

    @property
    def form(self) -> Form:
        return shape_of(type(self.holder.value)).form

    @cached_property
    def place(self) -> tuple[str, tuple[str, ...]]:
        return place_of(self.holder, self.slot)

    @property
    def module(self) -> str:
        return self.place[0]

    @property
    def path(self) -> tuple[str, ...]:
        return self.place[1]


def place_of(holder: Pair, slot: Slot = MEMBERS) -> tuple[str, tuple[str, ...]]:
    """The module that a slot belongs to, and the names that lead from there. Keys are data, and are left out."""
    slots = [slot]
    while holder.parent is not None:
        value, form = holder.value, shape_of(type(holder.value)).form
        if form is Form.CLASS and _is_global(value):
            return module_of(value), _names([*slots, value.__name__])
        if form is Form.MODULE:
            return str(globals_of(value).get("__name__")), _names(slots)
        slots.append(holder.slot)
        holder = holder.parent
    return str(holder.slot), _names(slots)


def _is_global(kind: type) -> bool:
    return globals_of(sys.modules.get(module_of(kind))).get(kind.__name__) is kind


def _names(slots: list[Slot]) -> tuple[str, ...]:
    names = (slot.removeprefix(IN_CLOSURE) for slot in reversed(slots) if isinstance(slot, str))
    return tuple(name for name in names if not name.startswith("<"))


def changes_in(pairing: Pairing) -> list[Change]:
    """A changed object that cannot be written to, such as a tuple, is no longer paired: its holder gets a new one."""
    while True:
        changes = [change for pair in pairing.pairs.values() for change in _changes_of(pair, pairing)]
        read_only = {id(change.holder.value) for change in changes if not _can_be_written(change)}
        if not read_only:
            return changes
        for identity in read_only:
            del pairing.pairs[identity]


def _can_be_written(change: Change) -> bool:
    return type(change.slot) is not int and not issubclass(type(change.holder.value), frozenset)


def _changes_of(pair: Pair, pairing: Pairing) -> Iterator[Change]:
    old, fresh = pair.old, pair.fresh
    pairing.tick()
    if old.atoms == fresh.atoms and len(old.children) == len(fresh.children):
        if not (old.children or old.members or fresh.members):
            return
        numbers = {slot: pairing.number_of(child) for slot, child in old.children.items()}
        if numbers == fresh.children and list(map(pairing.number_of, old.members)) == list(fresh.members):
            return
    shape = shape_of(type(pair.value))
    values, keys, _ = contents_of(pair.value, shape)
    key_numbers = list(map(pairing.number_of, keys))
    here = {**old.atoms, **{slot: _child(pairing.number_of(child)) for slot, child in old.children.items()}}
    there = {**fresh.atoms, **{slot: _child(number) for slot, number in fresh.children.items()}}
    order_here, order_there = here.pop(ORDER, ()), there.pop(ORDER, ())
    if MEMBERS in here:
        arrange: Any = list if shape.form is Form.SEQUENCE else collections.Counter
        if here.pop(MEMBERS) != there.pop(MEMBERS, None) or arrange(key_numbers) != arrange(fresh.members):
            yield Change(pair, MEMBERS, members_of(pair.value), bool(fresh.members or fresh.atoms[MEMBERS]))
    elif shape.form in (Form.MAPPING, Form.WEAK_MAPPING):
        entries_there = {number: there.pop(position) for position, number in enumerate(fresh.members)}
        for position, (key, number) in enumerate(zip(keys, key_numbers, strict=True)):
            entry_there = Gone if number is None else entries_there.pop(number, Gone)
            if here.pop(position, Gone) != entry_there:
                yield Change(pair, (key,), values[position], entry_there not in (Gone, None))
        for number in entries_there:
            yield Change(pair, (Counterpart(number),), Gone, True)
    for slot, value in values.items():
        if slot in here and here[slot] != there.get(slot, Gone):
            yield Change(pair, slot, value, there.get(slot) is not None)
    for slot in there:
        if slot not in here and slot != BY_ADDRESS:
            yield Change(pair, slot, Gone, True)
    if _needs_reordering(order_here, order_there):
        yield Change(pair, ORDER, [key for (key,) in cast(Any, order_here)], True)


def _needs_reordering(here: Any, there: Any) -> bool:
    """The entries that the new process lacks are added at the end."""
    wanted = set(here)
    kept = tuple(key for key in there if key in wanted)
    return bool(kept != here[: len(kept)])


def _child(number: int | None) -> tuple[str, int | None]:
    return "object", number


def write(holder: Any, edits: list[tuple[Any, Any]]) -> None:
    """In the new process. It bypasses the holder's own setters, whose effects are among the changes too."""
    for slot, value in edits:
        if type(slot) is tuple:
            _write_entry(holder, slot[0], value)
        elif slot == MEMBERS:
            _write_members(holder, value)
        elif slot == ORDER:
            _reorder(holder, value)
        elif slot == VALUE:
            _write_value(holder, value)
        elif slot.startswith(IN_CLOSURE):
            _write_cell(holder.__closure__[holder.__code__.co_freevars.index(slot.removeprefix(IN_CLOSURE))], value)
        else:
            _write_attribute(holder, slot, value)


def _write_cell(cell: types.CellType, value: Any) -> None:
    if value is Gone:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _write_entry(mapping: Any, key: Any, value: Any) -> None:
    base = builtin_base(mapping)
    if value is not Gone:
        base.__setitem__(mapping, key, value)
    elif base.__contains__(mapping, key):
        base.__delitem__(mapping, key)


def _reorder(mapping: Any, keys: list[Any]) -> None:
    base = builtin_base(mapping)
    for key in keys:
        if base.__contains__(mapping, key):
            value = base.__getitem__(mapping, key)
            base.__delitem__(mapping, key)
            base.__setitem__(mapping, key, value)


def _write_members(collection: Any, members: list[Any]) -> None:
    base = builtin_base(collection)
    base.clear(collection)
    (base.extend if hasattr(base, "extend") else base.update)(collection, members)


def _write_value(holder: Any, value: Any) -> None:
    if shape_of(type(holder)).form is Form.CACHED_FUNCTION:
        cached_results.fill(holder, [] if value is Gone else [((), {}, value)])
    elif value is not Gone:
        holder.set(value)


def _write_attribute(holder: Any, name: str, value: Any) -> None:
    shape = shape_of(type(holder))
    if shape.form is Form.CLASS:
        if value is Gone:
            native_method(type(holder), "__delattr__")(holder, name)
        else:
            native_method(type(holder), "__setattr__")(holder, name, value)
    elif name in ("__class__", "__dict__"):
        native_method(type(holder), "__setattr__")(holder, name, value)
    elif shape.form is Form.FUNCTION and name in _FUNCTION_FIELDS:
        setattr(holder, name, None if value is Gone else value)
    elif name in shape.slots and value is Gone:
        shape.slots[name].__delete__(holder)
    elif name in shape.slots:
        shape.slots[name].__set__(holder, value)
    elif shape.attributes:
        _write_entry(shape.attributes(holder), name, value)


def native_method(kind: type, name: str) -> Any:
    """The one that the class has from compiled code, whatever Python code overrides it."""
    found = (class_attributes(base).get(name) for base in ancestors(kind))
    return next(each for each in found if type(each) in (types.WrapperDescriptorType, types.BuiltinFunctionType))
