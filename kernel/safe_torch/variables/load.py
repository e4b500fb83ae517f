"""Loads what `save` wrote, item by item, so that one that fails costs only itself.

One unpickler serves every item until the first fails. From then on `salvage` does the work.
"""

import contextlib
import io
import pickle
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from safe_torch.base import objects
from safe_torch.base.collector import collector_paused
from safe_torch.base.words import listed
from safe_torch.protocol.steps import BETWEEN_STEPS, MANY, WALK, Kind, Report, Skip, Step, StepReporter, variable_name
from safe_torch.variables import rebuild
from safe_torch.variables.gpu.devices import Devices, current_devices
from safe_torch.variables.gpu.placement import Placement
from safe_torch.variables.memory import memory_of
from safe_torch.variables.packing import stand_ins
from safe_torch.variables.reasons import error_in_words, reason_for
from safe_torch.variables.salvage import Salvage, framed
from safe_torch.variables.stream import RECIPE_SIZE, Reader, Record, Source, loads, to_text
from safe_torch.variables.unpacking import OnDevice, Unpacking

_REMEMBER_ONE = pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP
_IN_A_BATCH = Step("variable")
_STRINGS = (pickle.BINUNICODE, pickle.BINUNICODE8)

Take = Callable[[Step, Any, Any], None]  # given an item's step, key and value


@dataclass
class Losses:
    loaded: list[Hashable] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # by variable, why it was not saved or could not be loaded
    notes: list[str] = field(default_factory=list)  # of what came back changed
    libraries: list[str] = field(default_factory=list)  # that the variables need


class CutShort(EOFError):
    """The stream ended early. `step` is what the saver was doing, as far as the stream shows."""

    def __init__(self, step: Step) -> None:
        super().__init__("the variables ended early")
        self.step = step


def load(
    source: Source,
    namespace: dict[Any, Any],
    *,
    into: dict[Any, Any] | None = None,
    skip: Skip | None = None,
    progress: Report | None = None,
    reuse_classes: bool = True,
    from_fork: bool = False,
    devices: Devices | None = None,
) -> Losses:
    """Binds each variable `into` a dictionary, by default `namespace`, which the notebook's functions get as globals.

    It runs code that the stream names, as any pickle does. With `reuse_classes`, a class that is here already stands
    for the same one in the stream, unless that is itself a variable. `from_fork` says that the saver was forked from
    this process, which has run nothing since, so that an address tells which class is the same.
    """
    target, losses = namespace if into is None else into, Losses()

    def bind(step: Step, key: Any, value: Any) -> None:
        if step.kind == "variable":  # Any other item has done its work by being loaded.
            target[key] = value
            losses.loaded.append(key)

    reader = Reader(source, StepReporter(progress, skip))
    placement = Placement(devices or current_devices(), None)
    unpacking = Unpacking(namespace, reader.progress, placement, reuse_classes, from_fork)
    loader = Loader(reader, unpacking, bind)
    with ready_to_load():
        losses.notes = loader.load_items()
    losses.lost = {failure.step.name: failure.reason for failure in loader.take_failures(is_final=True)}
    losses.libraries = sorted(unpacking.libraries)
    losses.notes += put_on_devices(unpacking, {key: target.get(key) for key in losses.loaded})
    return losses


@contextlib.contextmanager
def ready_to_load() -> Iterator[None]:
    """The user has seen the warnings before. `catch_warnings` would also discard the filters that imports install."""
    show = warnings.showwarning
    warnings.showwarning = hidden = lambda *arguments, **options: None
    try:
        with collector_paused():  # Everything that is loaded stays alive, so collections would only cost time.
            yield
    finally:
        if warnings.showwarning is hidden:
            warnings.showwarning = show


def put_on_devices(unpacking: Unpacking, loaded: dict[Any, Any]) -> list[str]:
    """Returns a note if the tensors have to stay on the host."""
    tensors = [each for each in unpacking.for_later if isinstance(each, OnDevice)]
    try:
        for tensor, device in tensors:
            unpacking.placement.add(tensor, device)
        unpacking.placement.move_all()
    except Exception as error:  # torch's, for a device that is missing or full
        keys = objects.holders(loaded, [tensor for tensor, _ in tensors], skip=[unpacking.namespace])
        where = f" in {listed(list(map(variable_name, keys)), most=50)}" if keys else ""
        return [f"The GPU tensors{where} stay on the CPU ({error_in_words(error)})."]
    finally:
        unpacking.placement.forget()
    return []


class FailedItem(NamedTuple):
    number: int  # of the item
    step: Step
    reason: str


class Loader:
    def __init__(self, reader: Reader, unpacking: Unpacking, take: Take, shared: Sequence[Any] = ()) -> None:
        """`shared` is this process's own version of what the saver was told to share."""
        self._reader, self._progress, self._unpacking, self._take = reader, reader.progress, unpacking, take
        self._known = [*stand_ins(unpacking.namespace, unpacking), *shared]
        self._feed = _Feed(self._progress)
        self._unpickler = _Unpickler(self._feed, unpacking)
        self._unpickler.remember(self._feed, self._known)
        self._for_later = unpacking.for_later
        self._last_item: object = None
        self._salvage: Salvage | None = None
        self._items = self._buffers = 0
        self._saver_step, self._saver_says_steps = BETWEEN_STEPS, True
        self._failures: list[FailedItem] = []
        # Loading may run the notebook's code, which may miss a global that comes later. With each, its memo index.
        self._waiting: list[tuple[FailedItem, int]] = []

    def load_items(self) -> list[str]:
        """Up to the next DONE. Returns the saver's notes."""
        try:
            while (header := self._reader.header())[0] != Record.DONE:
                if header[0] == Record.MANY:
                    self._saver_step, self._saver_says_steps = MANY, False
                else:
                    self._next_item(*header)
            notes = to_text(self._reader.read(header[1]))
        except (EOFError, ConnectionError, TimeoutError) as error:
            raise CutShort(WALK if self._reader.is_saver_walking else self._saver_step) from error
        self._retry_waiting()
        self._progress.work_on(BETWEEN_STEPS)
        return notes.split("\n") if notes else []

    def take_failures(self, is_final: bool) -> list[FailedItem]:
        """Those since the last call. Until the final one, an item that misses a global may yet succeed."""
        failures, self._failures = self._failures, []
        if is_final:
            failures += (failure for failure, _ in self._waiting)
            self._waiting = []
        return sorted(failures)

    def _next_item(self, record: int, size: int) -> None:
        if record != Record.BEGIN:
            raise pickle.UnpicklingError("these are not saved variables")
        kind, _, name = to_text(self._reader.read(size)).partition(" ")
        step, number, first_buffer = Step(cast(Kind, kind), name), self._items, self._buffers
        self._items += 1
        if self._saver_says_steps:
            self._saver_step = step
        self._progress.work_on(step)
        reason = self._read_item()
        if self._saver_says_steps:
            self._saver_step = BETWEEN_STEPS
        if reason:
            self._failures.append(FailedItem(number, step, reason))
        elif not self._load_item(number, step):
            return  # Later items may need its buffers.
        for buffer in range(first_buffer, self._buffers):
            del self._unpacking.buffers[buffer]

    def _read_item(self) -> str:
        """Leaves its pickle in the feed. Returns why it was not saved, if so."""
        reader, data = self._reader, io.BytesIO()
        while True:
            record, size = reader.header()
            if record == Record.PICKLE:
                data.write(reader.read(size))
            elif record == Record.END:
                self._feed.start(data)
                return ""
            elif record == Record.FAILED:
                return to_text(reader.read(size))
            else:
                read = self._read_buffer if record == Record.BUFFER else self._read_large
                self._unpacking.buffers[self._buffers] = read(size)
                self._buffers += 1

    def _read_buffer(self, size: int) -> Any:
        (recipe_size,) = RECIPE_SIZE.unpack(self._reader.read(RECIPE_SIZE.size))
        library, _, recipe = self._reader.read(recipe_size).partition(b" ")
        size -= RECIPE_SIZE.size + recipe_size
        try:
            self._unpacking.import_module(library.decode())
            make, arguments = loads(recipe)
            buffer = make(*arguments)
            target = memory_of(buffer) if size else memoryview(b"")
            if len(target) != size:
                raise ValueError(f"{size} bytes were saved for a buffer that has {len(target)} here")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            self._reader.pass_over(size)
            return error
        self._reader.read_into(target)
        return buffer

    def _read_large(self, size: int) -> Any:
        opcode = self._reader.read(1)
        if opcode == pickle.BYTEARRAY8:
            self._reader.read_into(memoryview(array := bytearray(size - 1)))
            return array
        data = self._reader.read(size - 1)
        return to_text(data) if opcode in _STRINGS else data

    def _load_item(self, number: int, step: Step) -> bool:
        """Whether its pickle has loaded."""
        skipped = step != MANY and self._progress.skip.get(step)
        if self._salvage is None and not skipped:
            later = len(self._unpacking.for_later)
            try:
                item = self._unpickler.load()
                self._deliver(step, *item)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # A `__setstate__` may call `exit`.
                del self._unpacking.for_later[later:]
                self._note_failure(number, step, self._salvaging().add(self._feed.whole()), error)
                return False
            self._last_item = item
            return True
        index = self._salvaging().add(self._feed.whole())
        if skipped:
            self._failures.append(FailedItem(number, step, skipped))
        return not skipped and self._salvage_item(number, step, index)

    def _deliver(self, step: Step, key: Any, value: Any) -> None:
        if step != MANY:
            self._take(step, key, value)
        else:
            for name, each in value.items():
                self._take(_IN_A_BATCH, name, each)

    def _salvaging(self) -> Salvage:
        if self._salvage is None:
            memo = self._unpickler.memo.copy()
            length = len(memo)
            while length > len(self._known) and memo[length - 1] is not self._last_item:
                length -= 1
            self._salvage = Salvage([memo[index] for index in range(length)], self._run, self._progress.tick)
            del self._unpickler
        return self._salvage

    def _salvage_item(self, number: int, step: Step, index: int) -> bool:
        try:
            self._deliver(step, *self._salvaging().get(index))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._note_failure(number, step, index, error)
            return False
        return True

    def _run(self, program: bytes) -> dict[int, Any]:
        """Loads a pickle that `salvage` has made, and returns its memo. One may be loaded in the middle of another."""
        unpacking, kept = self._unpacking, self._unpacking.for_later
        unpickler = _Unpickler(io.BytesIO(program), unpacking, self._salvaging().get)
        unpacking.for_later = []
        try:
            unpickler.load()
            self._for_later += unpacking.for_later
        finally:
            unpacking.for_later = kept
        return unpickler.memo.copy()

    def _note_failure(self, number: int, step: Step, index: int, error: BaseException) -> None:
        if step == MANY:  # Only a want of memory does this, and the names in the batch are not known.
            raise error
        failure = FailedItem(number, step, reason_for(error, "loading it"))
        if isinstance(error, NameError):
            self._waiting.append((failure, index))
        else:
            self._failures.append(failure)

    def _retry_waiting(self) -> None:
        while waiting := self._waiting:
            self._waiting = []
            for (number, step, _), index in waiting:
                self._progress.work_on(step)
                self._salvage_item(number, step, index)
            if len(self._waiting) == len(waiting):
                return


class _Feed:
    """The unpickler's file, which holds one pickle at a time. A long one is seen to go on as its frames are read."""

    def __init__(self, progress: StepReporter) -> None:
        self._progress, self._data = progress, io.BytesIO()

    def start(self, data: io.BytesIO) -> None:
        data.seek(0)
        self._data = data

    def whole(self) -> bytes:
        return self._data.getvalue()

    def read(self, size: int) -> bytes:
        if size > 1024:
            self._progress.tick()
        return self._data.read(size)

    def readinto(self, target: Any) -> int:
        return self._data.readinto(target)

    def readline(self) -> bytes:
        return self._data.readline()


class _Unpickler(pickle.Unpickler):
    memo: Any

    def __init__(self, file: Any, unpacking: Unpacking, salvaged: Callable[[int], Any] | None = None) -> None:
        super().__init__(file)
        self._unpacking, self._salvaged = unpacking, salvaged

    def remember(self, feed: _Feed, known: list[Any]) -> None:
        """Starts out as if it had already loaded these, in that order.

        Assigning to `memo` would not do: the C unpickler then numbers new entries from zero. So it loads a made-up
        pickle that memoizes each object.
        """
        self._known = iter(known)
        feed.start(io.BytesIO(framed(_REMEMBER_ONE * len(known))))
        self.load()

    def persistent_load(self, number: int | None) -> Any:
        if number is None:
            return next(self._known)
        if number < 0 and self._salvaged:
            return self._salvaged(~number)
        return rebuild.buffer(self._unpacking, number)

    def find_class(self, module: str, name: str) -> Any:
        self._unpacking.import_module(module)
        return super().find_class(module, name)
