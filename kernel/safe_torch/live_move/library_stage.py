"""The stage that only a live move has: the imports, the settings, and the state inside modules.

sender                 receiver
Imports           ->
                  <-   Wanted, for each of the user's modules that a library imports
Globals           ->
                  <-   Imported
EarlySettings     ->
                  <-   Survey
Shared            ->
"""

import contextlib
import functools
import io
import marshal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safe_torch.base.words import listed
from safe_torch.library_state import cached_results, caches, called_setters, changes, code, modules, native_libraries
from safe_torch.library_state.by_value import ByValueReducer, CallOnLoad
from safe_torch.library_state.judging import Unit, dotted, sees_the_cells_thread
from safe_torch.library_state.native_state import LIBRARIES_WITH_SETTINGS
from safe_torch.library_state.native_state.process import cell_sources
from safe_torch.library_state.native_state.setting import When
from safe_torch.library_state.pairing import Pairing
from safe_torch.library_state.plan import Plan
from safe_torch.library_state.survey import Describer, starting_points, survey
from safe_torch.library_state.user_globals import UserGlobals
from safe_torch.live_move.conversation import Call, Conversation, Item
from safe_torch.live_move.host import Host
from safe_torch.protocol.steps import BETWEEN_STEPS, SURVEY, Step, StepReporter
from safe_torch.variables import origins
from safe_torch.variables.load import load
from safe_torch.variables.origins import globals_of
from safe_torch.variables.packing import Peer, stand_ins
from safe_torch.variables.reasons import reason_for
from safe_torch.variables.save import Saver
from safe_torch.variables.stream import Writer, dumps, loads


class Imports(NamedTuple):
    settings: dict[str, bytes]  # on which imports depend
    listing: modules.Listing
    skipped: dict[str, str]


class Wanted(NamedTuple):
    module: str


class Globals(NamedTuple):
    saved: bytes


class Imported(NamedTuple):
    failures: dict[str, str]
    already_there: list[str]  # those of the user's modules that every process starts with


class EarlySettings(NamedTuple):
    settings: dict[str, bytes]
    is_shallow: bool  # of the survey that is wanted


class Survey(NamedTuple):
    marshalled: bytes


class Shared(NamedTuple):
    places: list[int | tuple[str, str]]  # a number in the survey, or a module and a name
    interned: list[str]


class LateSetting(NamedTuple):
    name: str
    value: Any


class LibrarySender:
    """Its public methods are called in the order in which they stand."""

    def __init__(self, conversation: Conversation, host: Host) -> None:
        caches.clear()
        origins.forget()
        self._conversation, self._host, self._skipped = conversation, host, conversation.progress.skip
        self._lost_settings: dict[str, str] = {}
        self._cells = [*host.start_up_code(), *("".join(entry[2]) for entry in cell_sources().values())]
        self._listing = modules.listing()
        if not sees_the_cells_thread():
            what = "the cell's thread's own state, such as torch's gradient mode and context variables"
            self._lost_settings[what] = "it cannot be read at a failure"

    def read_settings(self) -> None:
        """Before the process is made ready to pickle, which changes some."""
        skipped_imports = {step.name: why for step, why in self._skipped.items() if step.kind == "import"}
        self._conversation.send(Imports(self._pickled_settings(When.BEFORE_IMPORTS), self._listing, skipped_imports))
        self._early = self._pickled_settings(When.BEFORE_VARIABLES)
        self._late = self._settings(When.AFTER_VARIABLES) | self._settings(When.AFTER_THE_OLD_PROCESS)
        self._setters = self._setter_items()

    def compare_modules(self) -> Peer:
        conversation, is_shallow, users = self._conversation, SURVEY in self._skipped, self._listing.users
        conversation.work_on(SURVEY)
        roots = starting_points(self._host.registries())
        pairing = Pairing(Describer(self._host.namespace, is_shallow), conversation.tick)
        edited = code.edited_modules(roots.keys() - users.keys(), self._host.started)
        pairing.prepare(roots, should_stop=conversation.has_input)
        imported = self._serve_imports()
        conversation.send(EarlySettings(self._early, is_shallow))
        pairing.prepare(roots, should_stop=conversation.has_input)
        fresh_roots, descriptions = marshal.loads(conversation.receive(Survey).marshalled)
        pairing.pair_up(roots, fresh_roots, descriptions)
        self._users = dict.fromkeys(name for name in users if name not in imported.already_there)
        self._plan = plan = Plan(pairing, fresh_roots, edited, self._cells, self._users)
        for module in self._listing.compiled:
            if module not in imported.failures and not modules.is_generated(module):
                plan.name(module, module, native_libraries.STARTS_AFRESH)
        for module, why in imported.failures.items():
            plan.name(module, module if "." in module else "", why)
        if is_shallow:
            self._lost_settings["some state inside modules"] = self._skipped[SURVEY]
        self._reducer = ByValueReducer(self._users)
        has_arrived = {*fresh_roots, *self._users}.__contains__
        return Peer(self._reducer, plan.counterpart_of, has_arrived, plan.named_containers, self._host.pid)

    def share_containers(self, saver: Saver) -> None:
        self._saver = saver
        self._globals = UserGlobals(self._plan, self._reducer, self._users, self._rehearse, self._host.pid)
        self._users_units = self._globals.units()
        self._plan.hold_back_the_unmovable(lambda unit: self._rehearse(unit.library, _call_for(unit)))
        shared = self._plan.shared_containers(but=set(map(id, stand_ins(self._host.namespace, None))))
        interned = self._globals.interned_strings()
        self._conversation.send(Shared([place for place, _ in shared], interned))
        saver.share([*(container for _, container in shared), *interned])

    def items_before_variables(self) -> list[Item]:
        """They follow the modules and the classes among the variables."""
        stand_ins = [name for name in self._users if not self._listing.users[name].is_module]
        return [
            *map(self._global_item, self._users_units),
            *(self._item(f"the module {name}", (modules.put, (name, sys.modules[name]))) for name in stand_ins),
            *map(self._state_item, self._plan.units),
            *self._setters,
        ]

    def items_after_variables(self) -> list[Item]:
        calls: dict[str, Call] = {name: (LateSetting, (name, value)) for name, value in self._late.items()}
        sources = [*self._cells, *map(code.source_of, self._users)]
        if files := native_libraries.loaded_by_the_user(self._reducer.native_libraries, sources):
            calls["native libraries"] = native_libraries.refuse_the_changed, (files,)
        items = [self._item(name, call) for name, call in (calls | dict(self._host.extras())).items()]
        # Last, since a key may be any object, and must be whole before it can be hashed.
        for cached in {**self._plan.users_cached_functions(), **self._reducer.cached_functions}.values():
            name = f"the results that {getattr(cached, '__qualname__', 'a function')} had cached"
            with self._naming_a_failure(name):
                if results := cached_results.results_of(cached):
                    self._globals.refuse_addresses(results)
                    items.append(self._item(name, (cached_results.fill, (cached, results))))
        return items

    def losses(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, why in self._lost_settings.items():
            names.setdefault(why, []).append(name)
        return [*self._plan.losses(), *(f"{listed(names[why], 50)} ({why})" for why in names)]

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

    def _item(self, name: str, call: Call) -> Item:
        return Item(Step("setting", name), call, functools.partial(self._lost_settings.__setitem__, name))

    def _serve_imports(self) -> Imported:
        expected: tuple[type[Wanted | Imported], ...] = (Wanted, Imported)
        while isinstance(message := self._conversation.receive(*expected), Wanted):
            self._conversation.send(Globals(self._saved_globals(message.module)))
        return message

    def _saved_globals(self, module: str) -> bytes:
        """Those that can do without the survey, which then finds what is missing or differs."""
        scope, sink = globals_of(sys.modules[module]), io.BytesIO()
        peer = Peer(ByValueReducer([module], ignores_hooks=True), was_surveyed=module.__eq__)
        saver = Saver(
            Writer(sink, StepReporter(lambda *_: self._conversation.tick())), scope, self._host.namespace, peer, None
        )
        for name, value in list(scope.items()) if SURVEY not in self._skipped else ():
            if name not in modules.MADE_BY_THE_IMPORT and not (type(value) is int and value == self._host.pid):
                saver.put(Step("state", module), None, CallOnLoad(changes.write, sys.modules[module], [(name, value)]))
        saver.finish()
        return sink.getvalue()

    def _rehearse(self, step_name: str, value: Any) -> str:
        self._conversation.work_on(step := Step("state", step_name))
        return self._skipped.get(step) or self._saver.rehearse(value, is_module_state=True)

    def _global_item(self, unit: Unit) -> Item:
        """Each is a step of its own, so that one that crashes does not cost the module."""
        step = Step("state", dotted(unit.changes[0]) if len(unit.changes) == 1 else unit.library)
        return Item(step, _call_for(unit), lambda why: map(self._global_item, self._globals.instead_of(unit, why)))

    def _state_item(self, unit: Unit) -> Item:
        def give_up(reason: str) -> list[Item]:
            if unit.is_batch:
                return [self._state_item(single) for single in unit.one_by_one()]
            self._plan.give_up(unit, reason)
            self._saver.stop_sharing(unit.holder.value)
            return []

        return Item(Step("state", unit.library), _call_for(unit), give_up)

    def _setter_items(self) -> list[Item]:
        users, items = self._listing.users, []
        sources = [called_setters.SourceText(text, self._host.namespace) for text in self._cells]
        sources += (called_setters.SourceText(code.source_of(name), globals_of(sys.modules[name])) for name in users)
        self._conversation.work_on(BETWEEN_STEPS)
        setters = called_setters.native_setters(sources, {*LIBRARIES_WITH_SETTINGS, *users}, self._conversation.tick)
        for setter, may_have_run in setters.items():
            self._conversation.work_on(step := Step("setting", name := f"the effect of {setter.words}"))
            lose = functools.partial((self._lost_settings if may_have_run else {}).__setitem__, name)
            try:
                if step in self._skipped:
                    lose(self._skipped[step])
                elif setter.is_native():
                    items.append(Item(step, (called_setters.restore, (setter, loads(dumps(setter.read())))), lose))
            except Exception as error:  # the library's own
                lose(reason_for(error, "reading it"))
        return items


def _call_for(unit: Unit) -> Call:
    return changes.write, (changes.Counterpart(unit.holder.number), [(each.slot, each.value) for each in unit.changes])


class LibraryReceiver:
    def __init__(self, conversation: Conversation, host: Host) -> None:
        self._conversation, self._host = conversation, host
        self._postponed: list[tuple[str, Callable[[], object]]] = []
        self._exits = contextlib.ExitStack()
        self.losses: list[str] = []  # each with why in brackets

    def prepare(self) -> tuple[list[Any], list[Any]]:
        """Returns the objects of its survey, by number, and the containers that the two ends share."""
        caches.clear()
        conversation = self._conversation
        imports = conversation.receive(Imports)
        self._restore(imports.settings)
        importer = modules.Importer(imports.listing, imports.skipped, self._fill, self._work_on)
        self._exits.enter_context(importer.guarding())
        importer.import_all()
        origins.forget()
        conversation.work_on(BETWEEN_STEPS)
        conversation.send(Imported(importer.failures, importer.already_here))
        settings = conversation.receive(EarlySettings)
        self._restore(settings.settings)
        surveyed = self._send_survey(settings.is_shallow)
        places, interned = conversation.receive(Shared)
        containers = (surveyed[place] if isinstance(place, int) else _global(*place) for place in places)
        return surveyed, [*containers, *map(sys.intern, interned)]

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
        self._exits.close()
        caches.clear()

    def finish(self) -> None:
        """The old process has gone."""
        while self._postponed:
            self._attempt(*self._postponed.pop(0))

    def _fill(self, name: str) -> None:
        self._conversation.send(Wanted(name))
        load(io.BytesIO(self._conversation.receive(Globals).saved), self._host.namespace)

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
