"""Pairs the old process's objects with their counterparts in the new one, one to one.

Two objects can be paired if they lie in the same slot of paired holders and have the same label. That is not enough:
after `library.style = library.DARK`, the slot holds DARK here and LIGHT there, and pairing those would turn LIGHT into
DARK. So pairs that look alike are made first, and the others only from what is then left.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from safe_torch.library_state.shapes import Form, inherits_from_object, shape_of
from safe_torch.library_state.survey import MEMBERS, Describer, Description, Slot

_KNOWN_BY_NAME = (Form.MODULE, Form.CLASS, Form.FUNCTION)
_TICK_EVERY = 2_000


class Pair:
    __slots__ = ("fresh", "number", "old", "parent", "slot", "value")

    def __init__(
        self, value: Any, old: Description, number: int, fresh: Description, parent: "Pair | None", slot: Slot
    ) -> None:
        self.value, self.old = value, old
        self.number, self.fresh = number, fresh
        # Where it was first found.
        self.parent, self.slot = parent, slot


class Pairing:
    def __init__(self, describer: Describer, tick: Callable[[], None]) -> None:
        self.pairs: dict[int, Pair] = {}  # by the id of the old object
        self._describer = describer
        self.tick = tick
        self._descriptions: dict[int, tuple[Description, Any]] = {}
        self._fresh: list[Description] = []
        self._taken: set[int] = set()
        self._unprepared: deque[Any] = deque()
        self._unvisited: deque[Pair] = deque()
        self._collections: list[Pair] = []
        self._unlike: list[Pair] = []

    def prepare(self, roots: Mapping[str, Any], should_stop: Callable[[], bool]) -> None:
        """Describes objects ahead of need, while the new process is busy importing."""
        pending = self._unprepared
        if not self._descriptions:
            pending += roots.values()
        while pending and (len(self._descriptions) % _TICK_EVERY or not should_stop()):
            value = pending.popleft()
            if id(value) not in self._descriptions:
                description = self._described(value)
                if len(description.children) + len(description.members) < _TICK_EVERY:  # else it may be data
                    pending += description.children.values()
                    pending += description.members

    def pair_up(self, roots: Mapping[str, Any], fresh_roots: dict[str, int], fresh: list[Description]) -> None:
        self._fresh = fresh
        for name, root in roots.items():
            if name in fresh_roots and id(root) not in self.pairs and fresh_roots[name] not in self._taken:
                self._accept(self._candidate(root, fresh_roots[name], None, name))
        # One module at a time, so that an object counts as part of the first module that has it.
        for root in list(self._unvisited):
            self._unvisited = deque([root])
            self._visit_all()
        while self._collections or self._unlike:
            if self._collections:
                collections, self._collections = self._collections, []
                for collection in collections:
                    self._align_members(collection)
            else:
                unlike, self._unlike = self._unlike, []
                for candidate in unlike:
                    if self._is_free(candidate.value, candidate.number):
                        self._accept(candidate)
            self._visit_all()

    def number_of(self, value: Any) -> int | None:
        pair = self.pairs.get(id(value))
        return None if pair is None else pair.number

    def label_there(self, number: int) -> Hashable:
        return self._fresh[number][0]

    def is_unpaired_there(self, number: int) -> bool:
        return number not in self._taken

    def _described(self, value: Any) -> Description:
        known = self._descriptions.get(id(value))
        if known is None:
            known = self._descriptions[id(value)] = self._describer.describe(value), value
            if not len(self._descriptions) % _TICK_EVERY:
                self.tick()
        return known[0]

    def _candidate(self, value: Any, number: int, parent: Pair | None, slot: Slot) -> Pair:
        return Pair(value, self._described(value), number, Description._make(self._fresh[number]), parent, slot)

    def _is_free(self, value: Any, number: int) -> bool:
        return id(value) not in self.pairs and number not in self._taken

    def _accept(self, pair: Pair) -> None:
        self.pairs[id(pair.value)] = pair
        self._taken.add(pair.number)
        if pair.old.members or pair.fresh.members:
            self._collections.append(pair)
        if pair.old.children:
            self._unvisited.append(pair)

    def _offer(self, value: Any, number: int, parent: Pair, slot: Slot) -> None:
        candidate = self._candidate(value, number, parent, slot)
        old, fresh = candidate.old, candidate.fresh
        if old.label == fresh.label:
            if old.atoms == fresh.atoms or shape_of(type(value)).form in _KNOWN_BY_NAME:
                self._accept(candidate)
            else:
                self._unlike.append(candidate)

    def _visit_all(self) -> None:
        while self._unvisited:
            pair = self._unvisited.popleft()
            fresh_children, is_keyed_by_objects = pair.fresh.children, bool(pair.old.members)
            for slot, child in pair.old.children.items():
                number = fresh_children.get(slot)
                if number is None or id(child) in self.pairs or number in self._taken:
                    continue
                if not (is_keyed_by_objects and type(slot) is int):
                    self._offer(child, number, pair, slot)

    def _align_members(self, pair: Pair) -> None:
        """Members have no slot to be found by. Those not yet paired are matched by their looks, else in order."""
        is_sequence = shape_of(type(pair.value)).form is Form.SEQUENCE
        # Changing a key in place could change its hash, but a member that is hashed by identity is safe.
        for by_looks in (True, False):
            free: defaultdict[Hashable, deque[int]] = defaultdict(deque)
            for number in pair.fresh.members:
                if number not in self._taken:
                    free[_key(self._fresh[number], self._fresh.__getitem__, by_looks)].append(number)
            for member in pair.old.members if free else ():
                can_change = is_sequence or inherits_from_object(type(member), "__hash__")
                if id(member) not in self.pairs and (by_looks or can_change):
                    alike = free[_key(self._described(member), self._described, by_looks)]
                    if alike and self._is_free(member, number := alike.popleft()):
                        self._offer(member, number, pair, MEMBERS)
        positions = {number: position for position, number in enumerate(pair.fresh.members)}
        for position, key in enumerate(pair.old.members):
            if position in pair.old.children and (known := self.pairs.get(id(key))) and known.number in positions:
                child, number_there = pair.old.children[position], pair.fresh.children.get(positions[known.number])
                if number_there is not None and self._is_free(child, number_there):
                    self._offer(child, number_there, pair, position)


def _key(description: Description, describe: Callable[[Any], Description], by_looks: bool) -> Hashable:
    label, atoms, children, _ = description
    if not by_looks:
        return label
    parts = ((slot, describe(child)[0], frozenset(describe(child)[1].items())) for slot, child in children.items())
    return label, frozenset(atoms.items()), frozenset(parts)
