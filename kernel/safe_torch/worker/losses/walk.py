"""A bounded walk through what each variable holds. References come from the collector, so no user code runs."""

import gc
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from safe_torch.examine.describe import is_a

_ATOMS = frozenset(map(id, (float, complex, bool, str, bytes, type(None))))
# Through these everything could be reached.
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, types.TracebackType)
_MOST_PARTS = 200
_TURN = 50


class Find(NamedTuple):
    variable: str
    item: Any
    depth: int  # 0 for the variable's own value, 1 for an attribute or element of it


def walk(variables: Mapping[str, Any], ends_here: Callable[[Any], bool], most: int, seconds: float) -> Iterator[Find]:
    """Up to `most` objects for each variable. They take turns, and every one gets its first, however late it is."""
    deadline = time.monotonic() + seconds
    walks = deque((islice(_walk(name, value, ends_here), most), True) for name, value in variables.items())
    while walks:
        finds, is_first_turn = walks.popleft()
        is_late = time.monotonic() > deadline
        if is_late and not is_first_turn:
            return
        turn = list(islice(finds, 1 if is_late else _TURN))
        yield from turn
        if len(turn) == _TURN:
            walks.append((finds, False))


def _walk(name: str, value: Any, ends_here: Callable[[Any], bool]) -> Iterator[Find]:
    seen, queue = {id(value): value}, deque([Find(name, value, 0)])
    while queue:
        yield (find := queue.popleft())
        if ends_here(find.item):
            continue
        for part in _parts_of(find.item):
            is_near_enough = find.depth == 0 or type(part) is not int  # a number may be a descriptor's
            if is_near_enough and id(type(part)) not in _ATOMS and id(part) not in seen:
                seen[id(part)] = part
                queue.append(Find(name, part, find.depth + 1))


def _parts_of(item: Any) -> Iterable[Any]:
    kind = type(item)
    if issubclass(kind, _OPAQUE):
        return ()
    if kind is types.FunctionType:
        return item.__closure__ or ()
    if issubclass(kind, dict) and (kind is dict or len(dict.keys(item)) > _MOST_PARTS):
        return list(islice(dict.values(item), _MOST_PARTS))
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            return list(islice(container.__iter__(item), _MOST_PARTS))
    if is_a(item, "torch", "Tensor"):
        return ()
    parts = gc.get_referents(item)[:_MOST_PARTS]
    if kind.__dictoffset__ and (own := [part for part in parts if type(part) is dict]) and len(parts) <= 3:
        parts += islice(own[0].values(), _MOST_PARTS)  # its attributes are one step away, with a __dict__ or without
    return parts
