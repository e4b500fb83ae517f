"""Loads a namespace, and the state around it, into a fresh process. `wire` gives the order."""

import builtins
import contextlib
import functools
import marshal
import pickle
import socket
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from safe_torch.base.collector import collector_paused
from safe_torch.base.words import listed
from safe_torch.library_state import modules
from safe_torch.library_state.native_state.setting import When
from safe_torch.library_state.survey import Describer, starting_points, survey
from safe_torch.variables.gpu.devices import Devices, current_devices
from safe_torch.variables.gpu.placement import Placement
from safe_torch.variables.host import Host
from safe_torch.variables.origins import globals_of
from safe_torch.variables.parcels import Inbox
from safe_torch.variables.reachable import holders
from safe_torch.variables.reasons import error_in_words, reason_for
from safe_torch.variables.steps import BETWEEN_STEPS, SURVEY, Step, variable_name
from safe_torch.variables.wire import Packet, Wire

_REMEMBER_ONE = pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP


class LoadFailed(Exception):
    """The move cannot go on in this process, but may succeed in another without the step that was under way."""


@dataclass
class LateSetting:
    name: str
    value: Any


@dataclass
class _Bound:
    key: Hashable


def bind(namespace: dict[Any, Any], key: Hashable, value: Any) -> _Bound:
    namespace[key] = value
    return _Bound(key)


class Arrival:
    def __init__(self, namespace: dict[Any, Any], devices: Devices, fetched_file: int | None) -> None:
        self.moved: list[Hashable] = []
        self.lost: dict[str, str] = {}  # by variable, why
        self.lost_otherwise: list[str] = []  # settings and state, each with why in brackets
        self.notes: list[str] = []
        self.placement = Placement(devices, fetched_file)
        self.device_state: dict[str, Any] = {}
        self.postponed: list[tuple[str, Callable[[], object]]] = []
        self._namespace = namespace
        self._devices = devices

    def finish(self) -> None:
        """Call it once the old process has gone, and with it its hold on the GPU."""
        if self.device_state:
            self.attempt("the GPU's settings and random state", lambda: self._devices.restore_state(self.device_state))
        try:
            self.placement.move_all()
        except Exception as error:
            keys = holders(self._namespace, self.moved, [tensor for tensor, _ in self.placement.waiting])
            where = f" in {listed(list(map(variable_name, keys)), most=50)}" if keys else ""
            self.notes.append(f"The GPU tensors{where} stay on the CPU ({error_in_words(error)}).")
        self.placement.forget()
        while self.postponed:
            self.attempt(*self.postponed.pop(0))

    def attempt(self, what: str, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.lost_otherwise.append(f"{what} ({reason_for(error, 'restoring it')})")


def load(
    source: socket.socket,
    host: Host,
    progress: Callable[[Step, int], None],
    devices: Devices | None = None,
    fetched_file: int | None = None,
) -> Arrival:
    """Raises EOFError if the sender leaves early. The arrival lists the losses of both sides."""
    arrival = Arrival(host.namespace, devices or current_devices(), fetched_file)
    # Everything that is loaded stays alive, so collections would only cost time.
    with contextlib.closing(Wire(source, progress)) as wire, collector_paused(), _warnings_hidden():
        try:
            _Receiver(wire, host, arrival).receive_all()
        except ConnectionError as error:
            raise EOFError("the other process left before the move was complete") from error
        finally:
            modules.lift_bars()
    return arrival


class _Receiver:
    def __init__(self, wire: Wire, host: Host, arrival: Arrival) -> None:
        self._wire, self._host, self._arrival = wire, host, arrival
        self._inbox = Inbox(wire)

    def receive_all(self) -> None:
        wire, arrival = self._wire, self._arrival
        wire.work_on(BETWEEN_STEPS)
        settings, imports, handmade, skipped = wire.receive_message()[1]
        self._restore(settings)
        failed_imports = modules.import_all(imports, skipped, wire.work_on)
        modules.create_handmade(handmade)
        wire.work_on(BETWEEN_STEPS)
        wire.send_message(Packet.IMPORTED, failed_imports)
        settings, is_shallow = wire.receive_message()[1]
        self._restore(settings)
        surveyed = self._send_survey(is_shallow)
        shared = [surveyed[place] if type(place) is int else _global(*place) for place in wire.receive_message()[1]]
        own = [self._inbox, arrival.placement, surveyed, arrival.postponed]
        stand_ins = [self._host.namespace, *own, vars(builtins), sys.modules, sys.path]
        self._unpickler = _Unpickler(self._inbox, [*stand_ins, *shared])
        packet, message = wire.receive_message()
        while packet is Packet.BEGIN:
            self._load_item(message)
            packet, message = wire.receive_message()
        wire.work_on(BETWEEN_STEPS)
        arrival.lost, lost_otherwise, arrival.notes, arrival.device_state = message
        arrival.lost_otherwise += lost_otherwise

    def _restore(self, settings: dict[str, bytes]) -> None:
        for name, pickled in settings.items():
            self._wire.work_on(Step("setting", name))
            self._arrival.attempt(name, functools.partial(self._restore_one, name, pickled))

    def _restore_one(self, name: str, pickled: bytes) -> None:
        self._host.settings[name].restore(pickle.loads(pickled))

    def _send_survey(self, is_shallow: bool) -> list[Any]:
        self._wire.work_on(SURVEY)
        objects: list[Any] = []
        describer = Describer(self._host.namespace, is_shallow)
        described = survey(starting_points(self._host.registries()), describer, objects, self._wire.tick)
        self._wire.send_packet(Packet.SURVEY, memoryview(marshal.dumps(described)))
        self._wire.flush()
        self._wire.work_on(BETWEEN_STEPS)
        return objects

    def _load_item(self, step: Step) -> None:
        self._wire.work_on(step)
        waiting, postponed = self._arrival.placement.waiting, self._arrival.postponed
        waiting_before, postponed_before = len(waiting), len(postponed)
        reason, missed_a_global = "", False
        try:
            _marker, (function, arguments) = self._unpickler.load()
            self._take(function(*arguments))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._wire.check()
            reason, missed_a_global = reason_for(error, "loading it"), isinstance(error, NameError)
        self._inbox.finish_item()
        self._wire.send_message(Packet.VERDICT, (reason, missed_a_global))
        if reason:
            del waiting[waiting_before:], postponed[postponed_before:]
            self._rewind(reason)

    def _take(self, result: object) -> None:
        if isinstance(result, _Bound):
            self._arrival.moved.append(result.key)
        elif isinstance(result, LateSetting):
            setting = self._host.settings[result.name]
            if setting.when is When.AFTER_THE_OLD_PROCESS:
                self._arrival.postponed.append((result.name, functools.partial(setting.restore, result.value)))
            else:
                setting.restore(result.value)

    def _rewind(self, reason: str) -> None:
        _, length = self._wire.receive_message()
        try:
            memo = self._unpickler.memo.copy()
            self._unpickler = _Unpickler(self._inbox, [memo[index] for index in range(length)])
        except MemoryError as error:
            raise LoadFailed(reason) from error


def _global(module: str, name: str) -> Any:
    return globals_of(sys.modules[module]).get(name)


class _Unpickler(pickle.Unpickler):
    """Starts out as if it had already loaded the objects in `known`, in that order.

    Assigning to `memo` would not do: the C unpickler then numbers new entries from zero. So it loads a made-up pickle
    that memoizes each object.
    """

    memo: Any

    def __init__(self, inbox: Inbox, known: list[Any]) -> None:
        body = _REMEMBER_ONE * len(known) + pickle.NONE + pickle.STOP
        inbox.put_first(pickle.PROTO + b"\x05" + pickle.FRAME + len(body).to_bytes(8, "little") + body)
        self._known = iter(known)
        super().__init__(inbox)
        self.load()

    def persistent_load(self, _: Any) -> Any:
        return next(self._known)


@contextlib.contextmanager
def _warnings_hidden() -> Iterator[None]:
    """The user has seen them before. `catch_warnings` would also discard the filters that imports install."""
    show = warnings.showwarning
    warnings.showwarning = hidden = lambda *arguments, **options: None
    try:
        yield
    finally:
        if warnings.showwarning is hidden:
            warnings.showwarning = show
