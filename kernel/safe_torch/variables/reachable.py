"""Walks what variables hold, without running any of the user's code.

References come from the garbage collector and from built-in types, never from attribute look-ups. The walk stops at
modules, library classes and the kernel's own objects, through which everything could be reached.
"""

import gc
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from safe_torch.variables.memory import is_a, plain_array
from safe_torch.variables.memory import storage_of as storage_of
from safe_torch.variables.origins import module_of

_ATOMS = frozenset(map(id, (int, float, complex, bool, str, type(None))))
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType, types.GeneratorType, types.TracebackType)
_KERNEL_PACKAGES = frozenset({"IPython", "ipykernel", "asyncio", "logging", "safe_torch", "tornado", "zmq"})
_TURN = 256

Children = Callable[[Any], Iterable[Any]]


def reachable(
    namespace: dict[Any, Any],
    names: Sequence[Hashable],
    limit: float = float("inf"),
    on_reference: Callable[[Any, Any], None] | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Iterator[Any]:
    """Yields each object once. Containers take turns, so a huge one does not use up the limit on references."""
    seen: dict[int, Any] = {id(namespace): namespace, id(sys.modules): sys.modules}
    readers: dict[int, Children] = {}
    queue: deque[tuple[Any, Iterator[Any]]] = deque((None, iter([namespace.get(name)])) for name in names)
    while queue and limit > 0:
        tick()
        parent, children = queue.popleft()
        try:
            batch = list(islice(children, _TURN))
        except RuntimeError:  # Another thread resized the container.
            continue
        limit -= len(batch)
        if len(batch) == _TURN:
            queue.append((parent, children))
        for child in batch:
            kind = id(type(child))
            if kind in _ATOMS:
                continue
            if on_reference is not None:
                on_reference(parent, child)
            if id(child) not in seen:
                seen[id(child)] = child
                if kind not in readers:
                    readers[kind] = _reader_for(child)
                queue.append((child, iter(readers[kind](child))))
                yield child


class Ancestry:
    """Who refers to whom, by id, as a walk found it."""

    def __init__(self) -> None:
        self._parents: defaultdict[int, list[int]] = defaultdict(list)

    def note(self, parent: Any, child: Any) -> None:
        if parent is not None:
            self._parents[id(child)].append(id(parent))

    def above(self, identities: Iterable[int]) -> set[int]:
        """These objects, and all from which they can be reached."""
        pending = list(identities)
        found = set(pending)
        while pending:
            for parent in self._parents.get(pending.pop(), ()):
                if parent not in found:
                    found.add(parent)
                    pending.append(parent)
        return found

    def holdings(
        self, namespace: dict[Any, Any], names: Sequence[Hashable], identities: Collection[int]
    ) -> dict[Hashable, set[int]]:
        """Which of these objects each variable reaches, for the variables that reach any."""
        relevant, downwards = self.above(identities), Ancestry()
        for child in relevant:
            for parent in self._parents.get(child, ()):
                downwards._parents[parent].append(child)
        roots = {name: id(namespace.get(name)) for name in names}
        return {
            name: downwards.above([root]).intersection(identities) for name, root in roots.items() if root in relevant
        }


def holders(
    namespace: dict[Any, Any], names: Sequence[Hashable], held: Iterable[Any], tick: Callable[[], None] = lambda: None
) -> list[Hashable]:
    """The variables through which any of these objects is reached."""
    ancestry = Ancestry()
    deque(reachable(namespace, names, on_reference=ancestry.note, tick=tick), maxlen=0)
    found = ancestry.above(map(id, held))
    return [name for name in names if id(namespace.get(name)) in found]


def _reader_for(value: Any) -> Children:
    kind = type(value)
    if issubclass(kind, _OPAQUE) or module_of(kind).partition(".")[0] in _KERNEL_PACKAGES:
        return lambda _: ()
    if kind is dict:
        return lambda mapping: chain(mapping.values(), mapping)
    if kind is list or kind is tuple or kind is set:
        return iter
    if kind is types.FunctionType:
        return lambda function: (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
    if issubclass(kind, type):
        return lambda cls: gc.get_referents(cls) if module_of(cls) == "__main__" else ()
    if is_a(value, "torch", "Tensor"):
        return _tensor_children
    if is_a(value, "numpy", "ndarray"):
        return _array_children
    return gc.get_referents


def _array_children(array: Any) -> Iterable[Any]:
    elements = plain_array(array)
    return chain(gc.get_referents(array), elements.flat if elements.dtype.kind == "O" else ())


def _tensor_children(tensor: Any) -> Iterable[Any]:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        has_grad = torch.Tensor.is_leaf.__get__(tensor) or torch.Tensor.retains_grad.__get__(tensor)
        return [*gc.get_referents(tensor), torch.Tensor.grad.__get__(tensor) if has_grad else None]
