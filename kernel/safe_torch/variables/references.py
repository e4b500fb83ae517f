"""Objects whose point is what they refer to: a copy would look right and be cut off."""

import copyreg
import gc
import operator
import pickle
import sys
import weakref
from typing import Any

from safe_torch.library_state.shapes import inherits_from_object
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove


def counterpart(surveyed: list[Any], number: int) -> Any:
    return surveyed[number]


def reduce_counterpart(packing: Packing, wanted: Any) -> Any:
    return counterpart, (packing.surveyed, wanted.number)


def reduce_shared_attributes(value: Any) -> Any:
    """For an instance whose `__dict__` is held elsewhere too. Usual loading would give it one of its own."""
    kind = type(value)
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    if kind in copyreg.dispatch_table or not inherits_from_object(kind, *hooks):
        return NotImplemented
    make, arguments, state, members, entries = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if isinstance(state, tuple):  # It has slots too.
        return NotImplemented
    return make, arguments, vars(value), members, entries, _adopt_attributes


def _adopt_attributes(value: Any, attributes: dict[str, Any]) -> None:
    object.__setattr__(value, "__dict__", attributes)


def _stream(name: str) -> Any:
    return getattr(sys, name)


def reduce_output_stream(packing: Packing, stream: Any) -> Any:
    return _stream, (stream.name,)


def reduce_shell(packing: Packing, shell: Any) -> Any:
    return sys.modules["IPython"].get_ipython, ()


def reduce_dict_view(packing: Packing, view: Any) -> Any:
    method = type(view).__name__.rpartition("_")[2]
    return operator.call, (operator.methodcaller(method), gc.get_referents(view)[0])


def reduce_weak_reference(packing: Packing, reference: Any) -> Any:
    if type(reference) is not weakref.ref or reference.__callback__ is not None:
        raise CannotMove("it holds a weak reference with a callback")
    return _weak_reference, (reference(),)


def _weak_reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def reduce_weak_dictionary(packing: Packing, mapping: Any) -> Any:
    if type(mapping).__module__ != "weakref":
        return NotImplemented
    return type(mapping), (), None, None, iter(list(mapping.items()))
