"""Looks at Python objects, and walks through what they hold, without running any of their code.

An attribute look-up, `isinstance`, `==` and iteration can each run the user's code, which may be slow, have effects or
crash. So references come only from the garbage collector and from the built-in types' own methods. Nothing is imported.
"""

import gc
import math
import sys
import time
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain, compress, islice
from typing import Any, NamedTuple

_ATOMS = frozenset(map(id, (int, float, complex, bool, str, type(None))))
_LEAD_EVERYWHERE = (types.ModuleType, types.FrameType, types.CodeType, types.TracebackType)
_KERNEL_PACKAGES = frozenset({"IPython", "ipykernel", "asyncio", "logging", "safe_torch", "tornado", "zmq"})
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)
_TURN = 256  # references

_Reader = Callable[[Any], Iterable[Any]]


def is_a(item: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may not be imported. A proxy's `__class__` is not believed."""
    kind = attributes_of(sys.modules.get(module)).get(name)
    return issubclass(type(kind), type) and type.__subclasscheck__(kind, type(item))  # type: ignore[arg-type]


def attributes_of(item: object) -> Mapping[str, Any]:
    """Its `__dict__`, if it has one. A module that loads itself on first use is not woken."""
    if type(item) is types.ModuleType:
        return vars(item)
    for kind in type.__dict__["__mro__"].__get__(type(item)):
        slot = type.__dict__["__dict__"].__get__(kind).get("__dict__")
        if type(slot) is types.GetSetDescriptorType or type(slot) is types.MemberDescriptorType:
            try:
                return slot.__get__(item)
            except (AttributeError, TypeError):
                break
    return {}


def module_of(kind: type) -> str:
    try:
        module = type.__dict__["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def is_machinery(item: object) -> bool:
    """A generator, or part of the kernel, of an event loop or of logging: what it holds is not a variable's data."""
    return type(item) is types.GeneratorType or module_of(type(item)).partition(".")[0] in _KERNEL_PACKAGES


def parts_of(item: object) -> Iterable[Any]:
    """What it refers to directly, lazily for a large container. Attributes count as direct."""
    return _reader_for(item)(item)


class Found(NamedTuple):
    root: Any  # the key in `roots`
    item: Any
    depth: int  # 0 for the root's own value, 1 for an attribute or element of it


def walk(
    roots: Mapping[Any, Any],
    *,
    limit: float = math.inf,
    seconds: float = math.inf,
    depth: float = math.inf,
    separately: bool = False,
    skip: Iterable[object] = (),
    closed_kinds: Callable[[Any], bool] = is_machinery,
    closed: Collection[int] = (),
    on_reference: Callable[[Any, Any], None] | None = None,
    tick: Callable[[], None] | None = None,
) -> Iterator[Found]:
    """Yields the roots' values, however late it is, and then what they hold, nearest first, except numbers and strings.

    Roots take turns, and so do containers, so that a huge one does not use up `limit`, which counts references. Each
    object is yielded once; `separately`, once for each root that reaches it, and each root has the whole limit.

    What is in `skip` is never yielded. An object is yielded but not entered if its id is in `closed`, or if
    `closed_kinds` said so of the first object of its class. Modules, frames and libraries' classes are never entered.
    `on_reference(holder, part)` hears of every reference, also to an object that has been seen.
    """
    deadline = time.monotonic() + seconds
    readers: dict[int, _Reader] = {}

    def enter(item: Any, level: int, queue: deque[tuple[Any, int, Iterator[Any]]]) -> None:
        if (reader := readers.get(id(type(item)))) is None:
            reader = readers[id(type(item))] = _nothing if closed_kinds(item) else _reader_for(item)
        if reader is not _nothing and level < depth and id(item) not in closed:
            queue.append((item, level + 1, iter(reader(item))))

    # Objects are kept beside their ids, which could otherwise be used again.
    shared = _Progress({id(item): item for item in (sys.modules, *skip)}, limit)
    turns: deque[tuple[Any, _Progress, deque[tuple[Any, int, Iterator[Any]]]]] = deque()
    for root, value in list(roots.items()):
        progress = _Progress(dict(shared.seen), limit) if separately else shared
        if id(type(value)) not in _ATOMS and id(value) not in progress.seen:
            progress.seen[id(value)] = value
            turns.append((root, progress, deque()))
            yield Found(root, value, 0)
            enter(value, 0, turns[-1][2])
    while turns and time.monotonic() < deadline:
        root, progress, queue = turn = turns.popleft()
        if tick:
            tick()
        seen, turn_left = progress.seen, int(min(_TURN, progress.left))
        while queue and turn_left > 0:
            holder, level, parts = entry = queue.popleft()
            try:
                batch = list(islice(parts, turn_left))
            except RuntimeError:  # Another thread resized the container.
                continue
            if len(batch) == turn_left:
                queue.append(entry)
            turn_left -= len(batch) or 1
            progress.left -= len(batch)
            for part in batch:
                if id(type(part)) in _ATOMS:
                    continue
                if on_reference:
                    on_reference(holder, part)
                if id(part) not in seen:
                    seen[id(part)] = part
                    yield Found(root, part, level)
                    enter(part, level, queue)
        if queue and progress.left >= 1:
            turns.append(turn)


class _Progress:
    def __init__(self, seen: dict[int, Any], left: float) -> None:
        self.seen, self.left = seen, left


class Ancestry:
    """Who refers to whom, by id. Pass `note` as a walk's `on_reference`."""

    def __init__(self) -> None:
        self._parents: defaultdict[int, list[int]] = defaultdict(list)

    def note(self, holder: Any, part: Any) -> None:
        self._parents[id(part)].append(id(holder))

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

    def holdings(self, roots: Mapping[Any, Any], identities: Collection[int]) -> dict[Hashable, set[int]]:
        """Which of these objects each root reaches, for the roots that reach any."""
        relevant, downwards = self.above(identities), Ancestry()
        for child in relevant:
            for parent in self._parents.get(child, ()):
                downwards._parents[parent].append(child)
        return {
            root: downwards.above([id(value)]).intersection(identities)
            for root, value in roots.items()
            if id(value) in relevant
        }


def holders(roots: Mapping[Any, Any], held: Iterable[object], **options: Any) -> list[Any]:
    """The keys of the roots through which any of these objects is reached. The options are those of `walk`."""
    ancestry = Ancestry()
    deque(walk(roots, on_reference=ancestry.note, **options), maxlen=0)
    found = ancestry.above(map(id, held))
    return [root for root, value in roots.items() if id(value) in found]


def with_subclasses(*bases: type) -> list[Any]:
    classes = list(bases)
    for each in classes:  # It grows meanwhile.
        classes += type.__subclasses__(each)
    return classes


def instances_of(*bases: type) -> list[Any]:
    """Everywhere in the process. For a class that is defined in Python, since only its instances refer to it."""
    classes = with_subclasses(*bases)
    identities = set(map(id, classes))
    return [item for item in gc.get_referrers(*classes) if id(type(item)) in identities]


def of_types(kinds: Iterable[type], generations: Iterable[int | None] = (None,)) -> list[Any]:
    """Of exactly these, built-in ones too, in those generations of the collector or in all.

    Its lazy steps make one native call. So no thread runs while we hold every object, which would raise
    SystemError in one that is inside `tuple(...)`.
    """
    listed: list[Any] = []
    fill: Iterator[Any] = filter(None, map(listed.extend, map(gc.get_objects, generations)))
    select = compress(listed, map(set(map(id, kinds)).__contains__, map(id, map(type, listed))))
    return list(chain(fill, select, iter(listed.clear, None)))


def _reader_for(item: Any) -> _Reader:
    kind = type(item)
    if issubclass(kind, _LEAD_EVERYWHERE) or kind is bytes:
        return _nothing
    if kind is dict:
        return _entries
    if kind is list or kind is tuple or kind is set or kind is frozenset or kind is deque:
        return iter
    if kind is types.FunctionType:
        return lambda function: (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
    if issubclass(kind, type):
        return lambda cls: gc.get_referents(cls) if module_of(cls) == "__main__" else ()
    if issubclass(kind, _CONTAINERS):
        return _parts_of_container_subclass
    if is_a(item, "torch", "Tensor"):
        return _parts_of_tensor
    if is_a(item, "numpy", "ndarray"):
        return _parts_of_array
    return _parts_of_instance if type.__dict__["__dictoffset__"].__get__(kind) else gc.get_referents


def _nothing(_: Any) -> Iterable[Any]:
    return ()


def _entries(mapping: dict[Any, Any]) -> Iterable[Any]:
    return chain(dict.values(mapping), dict.keys(mapping))


def _parts_of_instance(item: Any) -> Iterable[Any]:
    """The collector lists either the attributes, or a class and a `__dict__`. Asking for that would create one."""
    parts = gc.get_referents(item)
    own = [part for part in parts if type(part) is dict] if len(parts) <= 3 else ()
    return chain(parts, own[0].values()) if own else parts


def _parts_of_container_subclass(item: Any) -> Iterable[Any]:
    base = next(base for base in _CONTAINERS if issubclass(type(item), base))
    if base.__len__(item) <= _TURN:
        return gc.get_referents(item)
    return chain(attributes_of(item).values(), [type(item)], _entries(item) if base is dict else base.__iter__(item))


def _parts_of_array(array: Any) -> Iterable[Any]:
    """Objects are read from the array that owns the memory. Over a file or a buffer they would be wild pointers."""
    ndarray = sys.modules["numpy"].ndarray
    owner = array
    while issubclass(type(base := ndarray.base.__get__(owner)), ndarray):
        owner = base
    plain = owner if type(owner) is ndarray else ndarray.view(owner, ndarray)
    has_objects = plain.dtype.kind == "O" and ndarray.flags.__get__(owner).owndata
    return chain(gc.get_referents(array), plain.flat if has_objects else ())


def _parts_of_tensor(tensor: Any) -> Iterable[Any]:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        has_grad = torch.Tensor.is_leaf.__get__(tensor) or torch.Tensor.retains_grad.__get__(tensor)
        return [*gc.get_referents(tensor), torch.Tensor.grad.__get__(tensor) if has_grad else None]
