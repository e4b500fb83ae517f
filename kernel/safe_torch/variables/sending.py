"""Sends a namespace, and the state around it, out of a disposable copy of a process. `wire` gives the order."""

import contextlib
import functools
import gc
import marshal
import pickle
import socket
import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safe_torch.base.words import listed
from safe_torch.library_state import changes, modules
from safe_torch.library_state.called_setters import native_setters, restore
from safe_torch.library_state.edited import edited_modules
from safe_torch.library_state.judging import Unit
from safe_torch.library_state.native_state import LIBRARIES_WITH_SETTINGS
from safe_torch.library_state.native_state.process import cell_sources
from safe_torch.library_state.native_state.setting import When
from safe_torch.library_state.pairing import Pairing
from safe_torch.library_state.plan import Plan
from safe_torch.library_state.survey import Describer, starting_points
from safe_torch.variables import receiving
from safe_torch.variables.gpu.barrier import bar_the_device
from safe_torch.variables.gpu.fetching import Fetched, proven
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.host import Host
from safe_torch.variables.items import Call, ItemSender, Verdict, rehearsal_failure, stand_ins
from safe_torch.variables.packing import Packing
from safe_torch.variables.parcels import Outbox
from safe_torch.variables.reachable import holders, reachable
from safe_torch.variables.reasons import reason_for
from safe_torch.variables.regions import Regions
from safe_torch.variables.steps import BETWEEN_STEPS, SURVEY, Step, variable_name
from safe_torch.variables.wire import Packet, Wire

_RECURSION_LIMIT = 10_000
_SOCKET_BUFFER_BYTES = 4 << 20


@dataclass
class Departure:
    """For the old process, whose objects have the same ids as this copy's."""

    lost: dict[str, str] = field(default_factory=dict)  # by variable, why
    finalizers_moved: list[int] = field(default_factory=list)
    attributes_left: list[tuple[int, str]] = field(default_factory=list)


def dump(
    sink: socket.socket,
    host: Host,
    names: Sequence[Hashable],
    copies: HostCopies,
    progress: Callable[[Step, int], None],
    skipped: Mapping[Step, str] | None = None,
    fetched: Sequence[Fetched] = (),
) -> Departure:
    """The receiver must be running at the same time. Raises EOFError or OSError if it leaves.

    `barred` gives the steps that crashed or hung an earlier attempt, with the reason.
    """
    # This process is about to end, and finalizers must not act on what the original still uses.
    gc.disable()
    sink.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
    with contextlib.closing(Wire(sink, progress)) as wire:
        return _Sender(wire, host, names, copies, skipped or {}).send_all(fetched)


@dataclass
class _Item:
    step: Step
    call: Call
    on_failure: Callable[[str], None]


class _Sender:
    def __init__(
        self, wire: Wire, host: Host, names: Sequence[Hashable], copies: HostCopies, skipped: Mapping[Step, str]
    ) -> None:
        self._wire, self._host, self._copies, self._skipped = wire, host, copies, skipped
        self._names = [name for name in names if name in host.namespace]
        self._departure = Departure()
        self._lost_settings: dict[str, str] = {}
        self._remarks: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._sources = ["".join(entry[2]) for entry in cell_sources().values()]

    def send_all(self, fetched: Sequence[Fetched]) -> Departure:
        wire = self._wire
        skipped_imports = {step.name: why for step, why in self._skipped.items() if step.kind == "import"}
        imports = modules.imported_modules(), modules.handmade_modules(), skipped_imports
        wire.send_message(Packet.IMPORTS, (self._pickled_settings(When.BEFORE_IMPORTS), *imports))
        early = self._pickled_settings(When.BEFORE_VARIABLES)
        late = self._settings(When.AFTER_VARIABLES) | self._settings(When.AFTER_THE_OLD_PROCESS)
        setters = self._setter_items()
        self._make_way_for_pickling()
        surveyed = self._compare_modules(early)
        self._packing = packing = Packing(
            self._host.namespace,
            Outbox(wire),
            Regions(lambda: reachable(self._host.namespace, self._names, tick=wire.tick)),
            self._copies,
            proven(fetched, self._copies),
            wire.tick,
            self._plan.counterpart_of,
            surveyed.__contains__,
            named_containers=self._plan.named_containers.keys(),
            old_pid=self._host.pid,
        )
        packing.is_module_state = True
        self._plan.hold_back_the_unmovable(self._obstacle_to)
        shared = self._plan.shared_containers(but=set(map(id, stand_ins(packing))))
        wire.send_message(Packet.SHARED, [place for place, _ in shared])
        self._items = ItemSender(wire, packing, [container for _, container in shared])
        self._send_in_turns(self._in_order(setters))
        self._send_in_turns([self._setting_item(name, value) for name, value in late.items()])
        wire.work_on(BETWEEN_STEPS)
        others = [*self._plan.losses(), *(f"{name} ({why})" for name, why in self._lost_settings.items())]
        wire.send_message(Packet.DONE, (self._departure.lost, others, self._notes(), self._copies.device_state))
        self._departure.attributes_left = self._plan.left_behind
        return self._departure

    def _make_way_for_pickling(self) -> None:
        """Only once the settings have been read, since it changes some."""
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
        warnings.simplefilter("ignore")
        if torch := sys.modules.get("torch"):
            torch.set_default_device(None)
        if self._copies.is_in_use:
            bar_the_device(self._copies.devices)

    def _settings(self, when: When) -> dict[str, Any]:
        values = {}
        for name, setting in self._host.settings.items():
            if setting.when is when and setting.module in sys.modules:
                with self._naming_a_failure(name):
                    self._wire.work_on(step := Step("setting", name))
                    if step in self._skipped:
                        self._lost_settings[name] = self._skipped[step]
                    elif (value := setting.current()) is not None:
                        values[name] = value
        return values

    def _pickled_settings(self, when: When) -> dict[str, bytes]:
        pickled = {}
        for name, value in self._settings(when).items():
            with self._naming_a_failure(name):
                pickled[name] = pickle.dumps(value)
        return pickled

    @contextlib.contextmanager
    def _naming_a_failure(self, setting: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._wire.check()
            self._lost_settings[setting] = reason_for(error, "reading it")

    def _compare_modules(self, settings: dict[str, bytes]) -> set[str]:
        """Returns the modules that both sides have."""
        wire, is_shallow = self._wire, SURVEY in self._skipped
        wire.work_on(SURVEY)
        roots = starting_points(self._host.registries())
        pairing = Pairing(Describer(self._host.namespace, is_shallow), wire.tick)
        edited = edited_modules(roots, self._host.started)
        pairing.prepare(roots, should_stop=wire.has_input)
        _, failed_imports = wire.receive_message()
        wire.send_message(Packet.SETTINGS, (settings, is_shallow))
        pairing.prepare(roots, should_stop=wire.has_input)
        fresh_roots, descriptions = marshal.loads(wire.receive_bytes(wire.receive_header()[1]))
        pairing.pair_up(roots, fresh_roots, descriptions)
        self._plan = Plan(pairing, fresh_roots, edited, self._sources)
        for library, why in failed_imports.items():
            self._plan.name(library, "", why)
        if is_shallow:
            self._lost_settings["some state inside modules"] = self._skipped[SURVEY]
        return set(fresh_roots)

    def _obstacle_to(self, unit: Unit) -> str:
        self._wire.work_on(step := Step("state", unit.library))
        return self._skipped.get(step) or rehearsal_failure(self._wire, self._packing, self._state_item(unit).call)

    def _state_item(self, unit: Unit) -> _Item:
        def give_up(reason: str) -> None:
            if unit.is_batch:
                self._send_in_turns([self._state_item(single) for single in unit.one_by_one()])
            else:
                self._plan.give_up(unit, reason)
                self._items.stop_sharing(unit.holder.value)

        edits = [(change.slot, change.value) for change in unit.changes]
        call = changes.write, (changes.Counterpart(unit.holder.number), edits)
        return _Item(Step("state", unit.library), call, give_up)

    def _setter_items(self) -> list[_Item]:
        items = []
        for setter in native_setters(self._sources, self._host.namespace, LIBRARIES_WITH_SETTINGS):
            name = f"the effect of {setter.words}"
            with self._naming_a_failure(name):
                self._wire.work_on(step := Step("setting", name))
                value = None if step in self._skipped else setter.current_value(self._host.namespace)
                items.append(
                    _Item(
                        step, (restore, (setter, self._host.namespace, value)), self._loses(self._lost_settings, name)
                    )
                )
        return items

    def _variable_item(self, key: Hashable) -> _Item:
        namespace, name = self._host.namespace, variable_name(key)
        call = receiving.bind, (namespace, key, namespace[key])
        return _Item(Step("variable", name), call, self._loses(self._departure.lost, name))

    def _in_order(self, setters: list[_Item]) -> list[_Item]:
        """Loading may run code that uses the modules. Making a class may register it, as the changes do too."""
        modules_first, classes, others = [], [], []
        for key in self._names:
            kind, item = type(self._host.namespace[key]), self._variable_item(key)
            if issubclass(kind, types.ModuleType):
                modules_first.append(item)
            elif issubclass(kind, type):
                classes.append(item)
            else:
                others.append(item)
        return [*modules_first, *classes, *map(self._state_item, self._plan.units), *setters, *others]

    @staticmethod
    def _loses(losses: dict[str, str], name: str) -> Callable[[str], None]:
        return functools.partial(losses.__setitem__, name)

    def _setting_item(self, name: str, value: Any) -> _Item:
        call = receiving.LateSetting, (name, value)
        return _Item(Step("setting", name), call, self._loses(self._lost_settings, name))

    def _send_in_turns(self, pending: list[_Item]) -> None:
        """Loading may run the notebook's code, which may use any global. So an item that missed one goes again."""
        while pending:
            verdicts = [(item, self._send(item)) for item in pending]
            again = [item for item, verdict in verdicts if verdict.missed_a_global]
            is_stuck = len(again) == len(pending)
            for item, verdict in verdicts:
                if verdict.missed_a_global and is_stuck:
                    item.on_failure(verdict.reason)
            pending = [] if is_stuck else again

    def _send(self, item: _Item) -> Verdict:
        self._packing.is_module_state = item.step.kind != "variable"
        reason = self._skipped.get(item.step)
        verdict = Verdict(reason) if reason else self._items.send(item.step, item.call)
        if not verdict.reason:
            self._departure.finalizers_moved += map(id, self._packing.finalizers)
            holder = item.step.name if item.step.kind == "variable" else f"state inside {item.step.name}"
            for sentence, subject in self._packing.remarks:
                self._remarks[sentence].append((holder, subject))
        elif not verdict.missed_a_global:
            item.on_failure(verdict.reason)
        return verdict

    def _notes(self) -> list[str]:
        moved = [key for key in self._names if variable_name(key) not in self._departure.lost]
        notes = []
        for sentence, remarks in self._remarks.items():
            # An object is pickled once, but the remark holds for every variable that shares it.
            sharers = holders(self._host.namespace, moved, [value for _, value in remarks], self._wire.tick)
            names = list(dict.fromkeys([*map(variable_name, sharers), *(name for name, _ in remarks)]))
            notes.append(sentence.format(listed(names, most=50)))
        return notes
