"""The old process's side: from the new process's survey to what is sent, and what is named."""

import ast
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from safe_torch.base.objects import module_of
from safe_torch.base.words import listed
from safe_torch.library_state import guards, judging
from safe_torch.library_state.changes import Change, changes_in, place_of
from safe_torch.library_state.code import parsed
from safe_torch.library_state.judging import Unit
from safe_torch.library_state.labels import label_of
from safe_torch.library_state.machinery import containers_in_machinery, is_machinery
from safe_torch.library_state.pairing import Pair, Pairing
from safe_torch.library_state.shapes import CACHED_FUNCTION, Form, is_native_function, shape_of
from safe_torch.library_state.survey import MEMBERS
from safe_torch.variables.origins import is_installed, library_of

_PICKLED_UNASKED = (dict, list, set, bytearray)
_MOST_PLACES = {True: 3, False: 50}  # by whether the library is installed


class Plan:
    def __init__(
        self,
        pairing: Pairing,
        surveyed: Collection[str],
        edited: list[str],
        cell_sources: list[str],
        users: Iterable[str],
    ) -> None:
        """`users` are the modules that the new process has created empty."""
        self._pairing = pairing
        self.named_containers = {
            id(value): (place, value)
            for place, value in containers_in_machinery()
            if place[0] in surveyed and pairing.number_of(value) is None
        }
        self._cell_sources = cell_sources
        self.paired: Collection[int] = pairing.pairs  # by id
        modules = filter(None, (pairing.pairs.get(id(sys.modules.get(name))) for name in users))
        self._users_modules = {id(module.value): (module, list[Change]()) for module in modules}
        # Each with its globals, which are not among the units.
        self.users_modules = self._users_modules.values()
        self._losses: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._companions: set[tuple[str, Any]] = set()  # globals that stay behind with another, by module and name
        self._displaced: dict[Any, int] = {}
        # The ids of holders and the slots in them whose values stay behind.
        self.left_behind: list[tuple[int, str]] = []
        self.units: list[Unit] = []
        self._sort(changes_in(pairing), edited)
        self._name_the_unreadable()

    def counterpart_of(self, value: Any) -> int | None:
        number = self._pairing.number_of(value)
        if number is None and self._displaced and _is_definition(value):
            return self._displaced.get(label_of(value))
        return number

    def shared_containers(self, but: set[int]) -> list[tuple[int | tuple[str, str], Any]]:
        """Pickle asks nobody about these, so they have to be in its memo from the start.

        Each comes with its counterpart's number, or its module and name.
        """
        found: dict[int, Any] = dict(self.named_containers)
        for pair in self._pairing.pairs.values():
            if type(pair.value) in _PICKLED_UNASKED:
                found[id(pair.value)] = pair.number, pair.value
        return [entry for identity, entry in found.items() if identity not in but]

    def users_cached_functions(self) -> dict[int, Any]:
        """By id, those that arrived early, without their results, because a library imported their module."""
        cached = (pair.value for pair in self._pairing.pairs.values() if type(pair.value) is CACHED_FUNCTION)
        return {id(each): each for each in cached if id(sys.modules.get(each.__module__)) in self._users_modules}

    def hold_back_the_unmovable(self, failure_of: Callable[[Unit], str]) -> None:
        """Before anything is sent, because a flag must not arrive without the thing that it stands for."""
        self._failure_of = failure_of
        parts = [part for unit in self.units if (part := self._movable_part(unit))]
        movable = [rest for part in parts if (rest := self._without_guards(part))]
        self.units = [
            unit for unit in movable if unit.changes[0].form is not Form.MODULE or _key(unit) not in self._companions
        ]

    def _obstacle_to(self, unit: Unit) -> str:
        has_address = any(map(judging.holds_an_address, unit.changes))
        return judging.HOLDS_AN_ADDRESS if has_address else self._failure_of(unit)

    def _movable_part(self, unit: Unit) -> Unit | None:
        if unit.is_batch or not (reason := self._obstacle_to(unit)):
            return unit
        stuck = [single.changes[0] for single in unit.one_by_one() if self._obstacle_to(single)]
        if any(map(judging.is_worth_naming, stuck)) or not stuck:
            self.give_up(unit, reason)
            module, path = unit.changes[0].place
            self._companions |= {(module, name) for name in guards.assigned_beside(module, path[0] if path else "")}
            return None
        # Only a pool, a cache or the like stays behind, and with it any flag that says that it is there.
        module, path = stuck[0].place
        flags = guards.assigned_beside(module, path[0] if path else "")
        self._companions |= {(module, name) for name in flags if vars(sys.modules[module]).get(name) is True}
        rest = [change for change in unit.changes if not any(change is each for each in stuck)]
        if type(unit.holder.value) in _PICKLED_UNASKED:
            self._stop_sharing(unit.holder)
        return Unit(unit.holder, rest) if rest else None

    def _without_guards(self, unit: Unit) -> Unit | None:
        """The library will run the guarded function again, and set again all that it sets."""
        set_again: set[Any] = set()
        for change in unit.changes:
            for code in self._guarded_by(change):
                set_again |= {change.slot, *guards.assigned_by(code, "STORE_ATTR")}
                self._companions |= {(change.module, name) for name in guards.assigned_by(code)}
                self.name_if_a_cell_called(change.module, code)
        if not set_again:
            return unit
        rest = [change for change in unit.changes if change.slot not in set_again]
        return Unit(unit.holder, rest) if rest else None

    def give_up(self, unit: Unit, reason: str) -> None:
        for change in unit.changes:
            if judging.is_worth_naming(change):
                place = place_of(unit.holder) if len(unit.changes) > 1 else change.place
                self.name(change.module, ".".join((place[0], *place[1])), reason)
            if change.form in (Form.MODULE, Form.CLASS, Form.PLAIN) and not change.replaces:
                self.left_behind.append((id(unit.holder.value), change.slot))
        self._stop_sharing(unit.holder)

    def name(self, module: str, place: str, reason: str) -> None:
        self._losses[library_of(module)].setdefault(place, reason)

    def name_if_a_cell_called(self, module: str, function: types.CodeType) -> None:
        name = function.co_name
        trees = (parsed(source) for source in self._cell_sources if name in source and not name.startswith("_"))
        callees = (node.func for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
        if any(name in (getattr(callee, "id", None), getattr(callee, "attr", None)) for callee in callees):
            self.name(module, f"{module}.{function.co_qualname}()", "it has to be called again")

    def losses(self) -> list[str]:
        phrases = []
        for library, places in self._losses.items():
            detailed = [f"{place}: {reason}" if place else reason for place, reason in places.items()]
            rest = listed([place for place in list(places)[1:] if place], _MOST_PLACES[is_installed(library)])
            phrases.append(f"state inside {library} ({detailed[0]}{f'; also {rest}' if rest else ''})")
        return phrases

    def _sort(self, changes: list[Change], edited: list[str]) -> None:
        # A new version of an installed library may have changed anywhere.
        outdated = {library_of(module) if is_installed(module) else module for module in edited}
        for module in sorted(outdated):
            self.name(module, module, "its code has changed on disk, and the new code is now in use")
        kept = []
        for change in changes:
            if id(change.holder.value) in self._users_modules:
                self._users_modules[id(change.holder.value)][1].append(change)
            elif outdated.isdisjoint((change.module, library_of(change.module))) and judging.is_state(change):
                kept.append(change)
                self._note_displaced(change)
                if change.slot == MEMBERS:
                    change.value = [member for member in change.value if self._can_be_a_member(member)]
            elif type(change.holder.value) in _PICKLED_UNASKED:
                self._stop_sharing(change.holder)
        self.units = judging.units_of(kept)

    def _can_be_a_member(self, member: Any) -> bool:
        return self._pairing.number_of(member) is not None or not judging.belongs_to_this_process(member)

    def _stop_sharing(self, holder: Pair) -> None:
        """Its counterpart lacks a change, so a variable that holds it must get a copy, or be named."""
        if shape_of(type(holder.value)).form in (Form.PLAIN, Form.MAPPING, Form.SEQUENCE, Form.SET):
            self._pairing.pairs.pop(id(holder.value), None)

    def _note_displaced(self, change: Change) -> None:
        """A patch usually calls what it replaced, which no longer has a name to be found by."""
        number = change.holder.fresh.children.get(change.slot) if isinstance(change.slot, str) else None
        if number is not None and self._pairing.is_unpaired_there(number):
            self._displaced[self._pairing.label_there(number)] = number

    def _guarded_by(self, change: Change) -> list[types.CodeType]:
        if change.value is not True or not change.path or not isinstance(change.slot, str):
            return []
        module = module_of(type(change.holder.value)) if change.form is Form.PLAIN else change.module
        return guards.guarded_functions(module if module in sys.modules else change.module, change.path[-1])

    def _name_the_unreadable(self) -> None:
        """A connection or an iterator that an import made is made again, but may have been used since."""
        for pair in self._pairing.pairs.values():
            shape = shape_of(type(pair.value))
            if shape.form is Form.NATIVE and pair.old.label == shape.name:
                module, path = place_of(pair)
                is_connection = hasattr(type(pair.value), "execute")
                was_imported = id(sys.modules.get(module)) not in self._users_modules
                if (is_connection or not is_installed(module)) and was_imported and not is_machinery(module):
                    self.name(module, ".".join((module, *path)), "it was made again by the import, and may differ")


def _key(unit: Unit) -> tuple[str, Any]:
    return unit.changes[0].module, unit.changes[0].slot


def _is_definition(value: Any) -> bool:
    form = shape_of(type(value)).form
    if form is Form.FUNCTION:
        # Closures made by one function all have the same label. The one that a decorator made has a name of its own.
        return value.__closure__ is None or "<locals>" not in value.__qualname__
    return form in (Form.CLASS, Form.CACHED_FUNCTION) or is_native_function(value)
