"""Saves variables one by one, so that one that fails costs only itself.

Invariant: between items, the pickler's memo lists only objects that were written whole, in the order in which the
loader will meet them. An item that fails leaves others in it, so the memo is cut back to where that item began. What
the item shared with later ones is then simply written again.
"""

import contextlib
import dataclasses
import dis
import sys
import time
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from safe_torch.base import objects
from safe_torch.base.collector import collector_paused
from safe_torch.base.words import listed
from safe_torch.protocol.steps import BETWEEN_STEPS, MANY, WALK, Report, Skip, Step, StepReporter, variable_name
from safe_torch.variables import origins
from safe_torch.variables.gpu.devices import Devices, current_devices
from safe_torch.variables.packing import Packing, Peer, stand_ins
from safe_torch.variables.pickler import VariablePickler
from safe_torch.variables.reasons import reason_for
from safe_torch.variables.regions import Regions, may_hold_memory
from safe_torch.variables.stream import Outbox, Recipe, Record, Sink, Writer, to_bytes

if TYPE_CHECKING:
    from safe_torch.variables.gpu.host_copies import HostCopies

_RECURSION_LIMIT = 10_000
_BATCH, _LARGEST_PLAIN = 1000, 100
_ATOMS = frozenset(map(id, (bool, bytes, float, int, str, type(None))))
_NO_WALK = "A damaged variable hid who shares memory, so arrays and tensors made from one another may now be apart."
_REHEARSED_BYTES = 1 << 16
_CHEAP_MEMO_BYTES = 1 << 20  # of pickles
_FREE_REHEARSAL_SECONDS = 0.1


@dataclass
class Manifest:
    saved: list[str]
    lost: dict[str, str]  # by variable, why
    notes: list[str]  # of what will come back changed


def save(
    values: Mapping[Any, Any],
    sink: Sink,
    *,
    namespace: dict[Any, Any] | None = None,
    skip: Skip | None = None,
    progress: Report | None = None,
    with_globals: bool = False,
    copies: "HostCopies | None" = None,
    devices: Devices | None = None,
    read_device: Callable[[Any], bytes | memoryview] | None = None,
    peer: Peer | None = None,
) -> Manifest:
    """Writes the values, with the links among them. It raises only what the sink or `progress` raises.

    Pickling runs the values' own code, so do it in a process that may be lost. Functions whose globals are `namespace`
    get those of the loader; `with_globals` saves the globals that they use as well. A snapshot cannot read a GPU: given
    the `copies` of its tensors, it is kept from ever trying. Without them the data comes from `read_device`, or else
    straight from the device.
    """
    namespace = vars(sys.modules["__main__"]) if namespace is None else namespace
    values = dict(values)
    with ready_to_pickle(copies):
        saver = Saver(Writer(sink, StepReporter(progress, skip)), values, namespace, peer or Peer(), copies)
        saver.packing.devices, saver.packing.read_device = devices or saver.packing.devices, read_device
        pending, looked_at = in_loading_order(values), 0
        while pending:
            saver.put_variables(pending)
            used = _globals_used_by(_code_of(saver.packing.functions[looked_at:])) if with_globals else {}
            looked_at = len(saver.packing.functions)
            added = {name: namespace[name] for name in used if name in namespace and name not in values}
            values |= added
            pending = in_loading_order(added)
        for name in _submodules_used_by(_code_of(saver.packing.functions), values.values()) if with_globals else ():
            saver.put(Step("import", name), None, sys.modules[name])
        notes = saver.notes()
        saver.finish(notes)
    return Manifest([name for name in map(variable_name, values) if name not in saver.lost], saver.lost, notes)


def in_loading_order(values: Mapping[Any, Any]) -> list[Hashable]:
    """Loading may run code that uses the modules, and then the classes."""

    def rank(key: Hashable) -> int:
        kind = type(values[key])
        return 0 if issubclass(kind, types.ModuleType) else 1 if issubclass(kind, type) else 2

    return sorted(values, key=rank)


@contextlib.contextmanager
def ready_to_pickle(copies: "HostCopies | None") -> Iterator[None]:
    origins.forget()
    if copies:
        copies.enter_copy()
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        # In a copy of a process, a finalizer would act on what the original still uses.
        with collector_paused(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)


class Saver:
    def __init__(
        self,
        writer: Writer,
        values: Mapping[Any, Any],
        namespace: dict[Any, Any],
        peer: Peer,
        copies: "HostCopies | None",
        other_values: Callable[[], Mapping[Any, Any]] = dict,
    ) -> None:
        """`other_values` gives what further items will hold, since that may share memory with the variables."""
        self.items = 0
        self._other_values = other_values
        self.lost: dict[str, str] = {}
        self._writer, self._progress, self._values = writer, writer.progress, values
        regions = Regions(self._everything)
        devices = copies.devices if copies else current_devices()
        self.packing = Packing(namespace, Outbox(writer), regions, self._progress.tick, peer, devices, copies)
        self.packing.class_variables = {id(value) for value in values.values() if issubclass(type(value), type)}
        self._has_missed_the_walk = False
        self._remarks: defaultdict[str, list[tuple[Step, Any]]] = defaultdict(list)
        self._rehearsal_seconds = _FREE_REHEARSAL_SECONDS
        self.share([])

    def share(self, containers: Sequence[Any]) -> None:
        """Before any item. The loader starts with its own version of each, in the same order."""
        self._start_from([*stand_ins(self.packing.namespace, self.packing), *containers])
        self._shared = set(map(id, containers))

    def stop_sharing(self, container: Any) -> None:
        """From now on it is sent as a copy."""
        if id(container) in self._shared:
            self._shared.remove(id(container))
            self._start_from([object() if each is container else each for each in self._known()])

    def put_variables(self, keys: Iterable[Hashable]) -> None:
        """Once there are very many, plain ones go in batches. Those run no code, so none can spoil the others."""
        batch: dict[Hashable, Any] = {}
        for key in keys:
            value = self._values[key]
            joins = self._progress.step is MANY and type(key) is str and is_plain(value)
            if batch and (not joins or len(batch) == _BATCH):
                self._put_batch(batch)
                batch = {}
            if joins:
                batch[key] = value
            elif reason := self.put(Step("variable", name := variable_name(key)), key, value):
                self.lost[name] = reason
        if batch:
            self._put_batch(batch)

    def _put_batch(self, batch: dict[Hashable, Any]) -> None:
        if reason := self.put(MANY, None, batch):
            raise MemoryError(reason)

    def put(self, step: Step, key: Any, value: Any) -> str:
        """Writes one item. Returns why it could not be pickled, if so."""
        writer, packing = self._writer, self.packing
        self.items += 1
        is_news = self._progress.work_on(step)
        if is_news and self._progress.step is MANY:
            writer.write(Record.MANY)
        writer.write(Record.BEGIN, to_bytes(f"{step.kind} {step.name}"))
        if is_news:
            writer.flush()
        packing.is_module_state = step.kind not in ("variable", "many")
        packing.remarks.clear()
        item = (key, value)
        if reason := self._progress.skip.get(step) or self._early_failure(item) or self._pickle(item):
            writer.write(Record.FAILED, to_bytes(reason))
            return reason
        writer.write(Record.END)
        for sentence, subject in packing.remarks:
            self._remarks[sentence].append((step, subject))
        return ""

    def rehearse(self, value: Any, is_module_state: bool) -> str:
        """Why the first part of it cannot be pickled, if so. Nothing is written."""
        packing = dataclasses.replace(self.packing, outbox=_RehearsalOutbox(), remarks=[], functions=[])
        packing.is_module_state = is_module_state
        return self._failure_of(_RehearsalPickler(packing, stand_ins(packing.namespace, packing)), value)

    def notes(self, not_loaded: Collection[str] = ()) -> list[str]:
        lost = {*self.lost, *not_loaded}
        kept = {key: value for key, value in self._values.items() if self._remarks and variable_name(key) not in lost}
        notes = []
        for sentence, remarks in self._remarks.items():
            # An object is pickled once, but the remark holds for every variable that shares it.
            sharers = self._walking(objects.holders, kept, [subject for _, subject in remarks])
            first = (step.name if step.kind == "variable" else f"state inside {step.name}" for step, _ in remarks)
            if names := [name for name in dict.fromkeys([*map(variable_name, sharers), *first]) if name not in lost]:
                notes.append(sentence.format(listed(names, most=50)))
        if self._has_missed_the_walk:
            notes.append(_NO_WALK)
        return notes

    def finish(self, notes: Sequence[str] = ()) -> None:
        self._progress.work_on(BETWEEN_STEPS)
        self._writer.write(Record.DONE, to_bytes("\n".join(notes)))
        self._writer.flush()

    def _everything(self) -> list[Any]:
        self._has_missed_the_walk = WALK in self._progress.skip
        return self._walking(_holders_of_memory, {**self._other_values(), **self._values})

    def _walking(self, walk: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        """As a step of its own, or the variable under way would be blamed for another."""
        if WALK in self._progress.skip:
            return []
        before = self._progress.step
        self._progress.work_on(WALK)
        self._writer.write(Record.WALKING, b"1")
        self._writer.flush()
        found = walk(*arguments, skip=[self.packing.namespace], tick=self._progress.tick)
        self._writer.write(Record.WALKING)
        self._progress.go_back_to(before)
        return found

    def _early_failure(self, item: Any) -> str:
        """Cutting back a large memo is slow, so rehearsals may take about as long as that has taken so far."""
        if self.packing.outbox.pickled_bytes < _CHEAP_MEMO_BYTES or self._rehearsal_seconds <= 0:
            return ""
        started = time.monotonic()
        reason = self.rehearse(item, self.packing.is_module_state)
        self._rehearsal_seconds -= time.monotonic() - started
        return reason

    def _pickle(self, item: tuple[Any, Any]) -> str:
        reason = self._failure_of(self._pickler, item)
        if reason:
            started = time.monotonic()
            self.packing.outbox.abandon_item()
            self._start_from(self._known())
            self._rehearsal_seconds += time.monotonic() - started
        else:
            self._last_known = item
        return reason

    def _failure_of(self, pickler: VariablePickler, value: Any) -> str:
        reason = ""
        try:
            pickler.dump(value)
        except _RehearsalOver:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A `__reduce__` may call `exit`, and a Rust panic is no Exception.
            reason = reason_for(error, "pickling it")
        self._writer.check()
        return reason

    def _known(self) -> list[Any]:
        return self._pickler.known_up_to(self._last_known)

    def _start_from(self, known: list[Any]) -> None:
        self._pickler, self._last_known = VariablePickler(self.packing, known), known[-1]


def _holders_of_memory(roots: Mapping[Any, Any], **options: Any) -> list[Any]:
    return [found.item for found in objects.walk(roots, **options) if may_hold_memory(found.item)]


def is_plain(value: Any) -> bool:
    """A number or a string, or a short list, tuple or dictionary of those."""
    kind = type(value)
    if kind is list or kind is tuple or kind is dict:
        parts = (*value, *value.values()) if kind is dict and len(value) <= _LARGEST_PLAIN else value
        return len(value) <= _LARGEST_PLAIN and _ATOMS.issuperset(map(id, map(type, parts)))
    return id(kind) in _ATOMS


def _code_of(functions: Iterable[types.FunctionType]) -> list[types.CodeType]:
    codes = [function.__code__ for function in functions]
    for code in codes:  # It grows meanwhile.
        codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return codes


def _submodules_used_by(codes: list[types.CodeType], values: Iterable[Any]) -> list[str]:
    """A function that says `PIL.Image` has only `PIL` for a global."""
    words = sorted({name for code in codes for name in code.co_names})
    modules = (objects.attributes_of(value) for value in values if issubclass(type(value), types.ModuleType))
    names = [str(module.get("__name__")) for module in modules]
    packages = len(names)
    for package in names:  # It grows meanwhile.
        names += (name for word in words if sys.modules.get(name := f"{package}.{word}") and name not in names)
    return names[packages:]


def _globals_used_by(codes: list[types.CodeType]) -> dict[str, None]:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


class _RehearsalOver(BaseException):
    """Enough was pickled without trouble."""


class _RehearsalPickler(VariablePickler):
    def persistent_id(self, value: Any) -> int | None:
        """In place of a memo that starts with the shared containers, which would take too long to fill."""
        peer = self.packing.peer
        return 0 if id(value) in peer.named_containers else peer.counterpart_of(value)


class _RehearsalOutbox(Outbox):
    def __init__(self) -> None:
        self._room = _REHEARSED_BYTES

    def write(self, data: Any) -> None:
        self._spend(memoryview(data).nbytes)

    def post(self, library: str, recipe: Recipe, contents: bytes | memoryview = b"") -> int:
        self._spend(_REHEARSED_BYTES // 8)
        return 0

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room <= 0:
            raise _RehearsalOver
