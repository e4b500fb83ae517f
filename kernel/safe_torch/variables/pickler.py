"""Chooses how each object is pickled."""

import pickle
import types
from typing import Any

from safe_torch.variables import rebuild
from safe_torch.variables.packing import Packing, Reducer
from safe_torch.variables.reducers import reducer_for
from safe_torch.variables.reducers.references import library_objects_of
from safe_torch.variables.stream import PROTOCOL


class VariablePickler(pickle.Pickler):
    """Starts out as if it had already pickled the objects in `known`, in that order."""

    memo: Any

    def __init__(self, packing: Packing, known: list[Any]) -> None:
        super().__init__(packing.outbox, PROTOCOL)
        self.memo = {id(value): (index, value) for index, value in enumerate(known)}
        self.packing = packing
        # By the id of a class: the class, its reducer, and its instances that travel by name.
        self._kinds: dict[int, tuple[type, Reducer | None, dict[int, str]]] = packing.worked_out.setdefault("kinds", {})

    def known_up_to(self, last: object) -> list[Any]:
        """The objects that have been pickled, in order, ending with this one."""
        memo: dict[int, Any] = self.memo.copy()
        known = [None] * (memo[id(last)][0] + 1)
        for index, value in memo.values():
            if index < len(known):
                known[index] = value
        return known

    def reducer_override(self, value: Any) -> Any:
        packing, kind = self.packing, type(value)
        packing.tick()
        if (reduced := packing.peer.reduce(packing, value)) is not NotImplemented:
            return reduced
        if (number := packing.peer.counterpart_of(value)) is not None:
            return rebuild.counterpart, (packing, number)
        if id(kind) not in self._kinds:
            self._kinds[id(kind)] = kind, reducer_for(kind), library_objects_of(packing, kind)
        _, reducer, named = self._kinds[id(kind)]
        if id(value) in named:
            return rebuild.library_object, (kind, kind.__module__, named[id(value)])
        if kind is types.FunctionType and value.__globals__ is packing.namespace:
            packing.functions.append(value)
        return reducer(packing, value) if reducer else NotImplemented
