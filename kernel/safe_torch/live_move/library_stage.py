"""The stage that only a live move has: the imports, the settings, and the state inside modules.

sender                 receiver
Imports           ->
                  <-   Imported
Settings          ->
                  <-   Survey
Shared            ->
"""

import contextlib
import functools
import marshal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safe_torch.library_state import caches, changes, modules
from safe_torch.library_state.called_setters import native_setters, restore
from safe_torch.library_state.edited import edited_modules
from safe_torch.library_state.judging import Unit
from safe_torch.library_state.native_state import LIBRARIES_WITH_SETTINGS
from safe_torch.library_state.native_state.process import cell_sources
from safe_torch.library_state.native_state.setting import When
from safe_torch.library_state.pairing import Pairing
from safe_torch.library_state.plan import Plan
from safe_torch.library_state.survey import Describer, starting_points, survey
from safe_torch.live_move.conversation import Conversation, Item
from safe_torch.variables import rebuild
from safe_torch.variables.host import Host
from safe_torch.variables.origins import globals_of
from safe_torch.variables.packing import Packing, Peer, stand_ins
from safe_torch.variables.reasons import reason_for
from safe_torch.variables.save import Saver
from safe_torch.variables.steps import BETWEEN_STEPS, SURVEY, Step
from safe_torch.variables.stream import dumps, loads


class Imports(NamedTuple):
    settings: dict[str, bytes]  # on which imports depend
    imported: list[modules.Import]
    handmade: list[str]
    skipped: dict[str, str]


class Imported(NamedTuple):
    failures: dict[str, str]


class Settings(NamedTuple):
    settings: dict[str, bytes]
    is_shallow: bool  # of the survey that is wanted


class Survey(NamedTuple):
    marshalled: bytes


class Shared(NamedTuple):
    places: list[int | tuple[str, str]]  # a number in the survey, or a module and a name


class LateSetting(NamedTuple):
    name: str
    value: Any


class LibrarySender:
    """Its public methods are called in the order in which they stand."""

    def __init__(self, conversation: Conversation, host: Host) -> None:
        caches.clear()
        self._conversation, self._host, self._skipped = conversation, host, conversation.progress.skip
        self._lost_settings: dict[str, str] = {}
        self._sources = ["".join(entry[2]) for entry in cell_sources().values()]

    def read_settings(self) -> None:
        """Before the process is made ready to pickle, which changes some."""
        skipped_imports = {step.name: why for step, why in self._skipped.items() if step.kind == "import"}
        imports = modules.imported_modules(), modules.handmade_modules(), skipped_imports
        self._conversation.send(Imports(self._pickled_settings(When.BEFORE_IMPORTS), *imports))
        self._early = self._pickled_settings(When.BEFORE_VARIABLES)
        self._late = self._settings(When.AFTER_VARIABLES) | self._settings(When.AFTER_THE_OLD_PROCESS)
        self._setters = self._setter_items()

    def compare_modules(self) -> Peer:
        conversation, is_shallow = self._conversation, SURVEY in self._skipped
        conversation.work_on(SURVEY)
        roots = starting_points(self._host.registries())
        pairing = Pairing(Describer(self._host.namespace, is_shallow), conversation.tick)
        edited = edited_modules(roots, self._host.started)
        pairing.prepare(roots, should_stop=conversation.has_input)
        failed_imports = conversation.receive(Imported).failures
        conversation.send(Settings(self._early, is_shallow))
        pairing.prepare(roots, should_stop=conversation.has_input)
        fresh_roots, descriptions = marshal.loads(conversation.receive(Survey).marshalled)
        pairing.pair_up(roots, fresh_roots, descriptions)
        self._plan = plan = Plan(pairing, fresh_roots, edited, self._sources)
        for library, why in failed_imports.items():
            plan.name(library, "", why)
        if is_shallow:
            self._lost_settings["some state inside modules"] = self._skipped[SURVEY]
        return Peer(_reduce, plan.counterpart_of, fresh_roots.__contains__, plan.named_containers, self._host.pid)

    def share_containers(self, saver: Saver) -> None:
        self._saver = saver
        self._plan.hold_back_the_unmovable(self._obstacle_to)
        shared = self._plan.shared_containers(but=set(map(id, stand_ins(self._host.namespace, None))))
        self._conversation.send(Shared([place for place, _ in shared]))
        saver.share([container for _, container in shared])

    def items_before_variables(self) -> list[Item]:
        """They follow the modules and the classes among the variables."""
        return [*map(self._state_item, self._plan.units), *self._setters]

    def items_after_variables(self) -> list[Item]:
        return [
            Item(Step("setting", name), (LateSetting, (name, value)), self._loses(name))
            for name, value in self._late.items()
        ]

    def losses(self) -> list[str]:
        return [*self._plan.losses(), *(f"{name} ({why})" for name, why in self._lost_settings.items())]

    def attributes_left(self) -> list[tuple[int, str]]:
        return self._plan.left_behind

    def _settings(self, when: When) -> dict[str, Any]:
        values = {}
        for name, setting in self._host.settings.items():
            if setting.when is when and setting.module in sys.modules:
                self._conversation.work_on(step := Step("setting", name))
                with self._naming_a_failure(name):
                    if step in self._skipped:
                        self._lost_settings[name] = self._skipped[step]
                    elif (value := setting.current()) is not None:
                        values[name] = value
        return values

    def _pickled_settings(self, when: When) -> dict[str, bytes]:
        pickled = {}
        for name, value in self._settings(when).items():
            with self._naming_a_failure(name):
                pickled[name] = dumps(value)
        return pickled

    @contextlib.contextmanager
    def _naming_a_failure(self, setting: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lost_settings[setting] = reason_for(error, "reading it")

    def _loses(self, setting: str) -> Callable[[str], None]:
        return functools.partial(self._lost_settings.__setitem__, setting)

    def _obstacle_to(self, unit: Unit) -> str:
        self._conversation.work_on(step := Step("state", unit.library))
        return self._skipped.get(step) or self._saver.rehearse(self._state_item(unit).call, is_module_state=True)

    def _state_item(self, unit: Unit) -> Item:
        def give_up(reason: str) -> list[Item]:
            if unit.is_batch:
                return [self._state_item(single) for single in unit.one_by_one()]
            self._plan.give_up(unit, reason)
            self._saver.stop_sharing(unit.holder.value)
            return []

        edits = [(change.slot, change.value) for change in unit.changes]
        call = changes.write, (changes.Counterpart(unit.holder.number), edits)
        return Item(Step("state", unit.library), call, give_up)

    def _setter_items(self) -> list[Item]:
        items = []
        for setter in native_setters(self._sources, self._host.namespace, LIBRARIES_WITH_SETTINGS):
            name = f"the effect of {setter.words}"
            self._conversation.work_on(step := Step("setting", name))
            with self._naming_a_failure(name):
                value = None if step in self._skipped else setter.current_value(self._host.namespace)
                items.append(Item(step, (restore, (setter, self._host.namespace, value)), self._loses(name)))
        return items


def _reduce(packing: Packing, value: Any) -> Any:
    if type(value) is changes.Counterpart:
        return rebuild.counterpart, (packing, value.number)
    if issubclass(type(value), type(sys)) and packing.peer.counterpart_of(value) is None:
        return modules.reduce_module(packing, value)
    return NotImplemented


class LibraryReceiver:
    def __init__(self, conversation: Conversation, host: Host) -> None:
        self._conversation, self._host = conversation, host
        self._postponed: list[tuple[str, Callable[[], object]]] = []
        self.losses: list[str] = []  # each with why in brackets

    def prepare(self) -> tuple[list[Any], list[Any]]:
        """Returns the objects of its survey, by number, and the containers that the two ends share."""
        caches.clear()
        conversation = self._conversation
        imports = conversation.receive(Imports)
        self._restore(imports.settings)
        failed_imports = modules.import_all(imports.imported, imports.skipped, self._work_on)
        modules.create_handmade(imports.handmade)
        conversation.work_on(BETWEEN_STEPS)
        conversation.send(Imported(failed_imports))
        settings = conversation.receive(Settings)
        self._restore(settings.settings)
        surveyed = self._send_survey(settings.is_shallow)
        places = conversation.receive(Shared).places
        return surveyed, [surveyed[place] if isinstance(place, int) else _global(*place) for place in places]

    def take(self, result: object) -> None:
        """What an item's call returned."""
        if isinstance(result, LateSetting):
            setting = self._host.settings[result.name]
            if setting.when is When.AFTER_THE_OLD_PROCESS:
                self._postponed.append((result.name, functools.partial(setting.restore, result.value)))
            else:
                setting.restore(result.value)

    def close(self) -> None:
        """The conversation is over, however it ended."""
        modules.lift_bars()
        caches.clear()

    def finish(self) -> None:
        """The old process has gone."""
        while self._postponed:
            self._attempt(*self._postponed.pop(0))

    def _work_on(self, step: Step) -> None:
        self._conversation.work_on(step)
        self._conversation.tick()

    def _attempt(self, what: str, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.losses.append(f"{what} ({reason_for(error, 'restoring it')})")

    def _restore(self, settings: dict[str, bytes]) -> None:
        for name, pickled in settings.items():
            self._conversation.work_on(Step("setting", name))
            self._attempt(name, functools.partial(self._restore_one, name, pickled))

    def _restore_one(self, name: str, pickled: bytes) -> None:
        self._host.settings[name].restore(loads(pickled))

    def _send_survey(self, is_shallow: bool) -> list[Any]:
        self._conversation.work_on(SURVEY)
        objects: list[Any] = []
        describer = Describer(self._host.namespace, is_shallow)
        described = survey(starting_points(self._host.registries()), describer, objects, self._conversation.tick)
        self._conversation.send(Survey(marshal.dumps(described)))
        self._conversation.work_on(BETWEEN_STEPS)
        return objects


def _global(module: str, name: str) -> Any:
    return globals_of(sys.modules[module]).get(name)
