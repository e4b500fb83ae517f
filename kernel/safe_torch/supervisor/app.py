"""Builds the parts and joins them. This is the only module that knows them all."""

import asyncio
import contextlib
import functools
import logging
import os
import sys
import time

import zmq

from safe_torch.base import errors, secrets
from safe_torch.base.settings import load_settings
from safe_torch.report.parts import ERROR_NAMES
from safe_torch.supervisor.front.answers import Answers
from safe_torch.supervisor.front.debug_session import DebugSession
from safe_torch.supervisor.front.intake import Intake
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.front.ports import Connection, Ports
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.front.screen import Screen
from safe_torch.supervisor.front.stop_offer import StopOffer
from safe_torch.supervisor.lifecycle import Alarm, Lifecycle
from safe_torch.supervisor.processes.process import Reaper
from safe_torch.supervisor.processes.spawning import Spawned, Spawner
from safe_torch.supervisor.recovery.after_failure import Recovery
from safe_torch.supervisor.recovery.examination import Examiner
from safe_torch.supervisor.recovery.exit_watch import ExitWatch
from safe_torch.supervisor.recovery.gpu_fetch import GpuFetcher
from safe_torch.supervisor.recovery.lending import Lender
from safe_torch.supervisor.recovery.move import Move
from safe_torch.supervisor.recovery.offer import RescueOffer
from safe_torch.supervisor.recovery.on_request import RequestedSwitches
from safe_torch.supervisor.recovery.orphans import Orphans
from safe_torch.supervisor.recovery.routes import Routes
from safe_torch.supervisor.recovery.shutdown import Shutdown
from safe_torch.supervisor.recovery.switch import Switch
from safe_torch.supervisor.recovery.workers import Workers
from safe_torch.supervisor.reporting.inspector import Inspector
from safe_torch.supervisor.reporting.notes import Notes
from safe_torch.supervisor.reporting.reporter import Reporter
from safe_torch.supervisor.reporting.status import Status
from safe_torch.supervisor.snapshots.sizes import UndoSizes
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.snapshots.timeline import Timeline
from safe_torch.supervisor.tasks import Hook, Tasks
from safe_torch.supervisor.watch.checkpoint_clock import CheckpointClock
from safe_torch.supervisor.watch.child_watch import ChildWatch
from safe_torch.supervisor.watch.crash_watch import CrashWatch
from safe_torch.supervisor.watch.gpu_watch import GpuWatch
from safe_torch.supervisor.watch.hang_watch import HangWatch
from safe_torch.supervisor.watch.locator import Locator
from safe_torch.supervisor.watch.memory_guard import MemoryGuard
from safe_torch.supervisor.watch.rewrites import Rewrites
from safe_torch.supervisor.watch.snapshot_watch import SnapshotWatch
from safe_torch.supervisor.watch.stalls import StallWatch
from safe_torch.supervisor.watch.stop_button import StopButton
from safe_torch.supervisor.worker_events import WorkerEvents


def serve(arguments: list[str], spawner: Spawner, first_worker: Spawned) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(secrets.MaskingFormatter("[Safe Torch] %(levelname)s | %(message)s"))
    logging.basicConfig(handlers=[handler])

    async def run() -> int:
        try:
            connection = Connection.from_arguments(arguments)
            ports = Ports(connection)
        except (OSError, ValueError, zmq.ZMQError) as error:
            print(f"safe-torch: cannot use the connection file: {error}", file=sys.stderr)
            return 1
        with contextlib.closing(ports):
            return await Supervisor(arguments, connection, ports, spawner, first_worker).run()

    return asyncio.run(run())


class Supervisor:
    def __init__(
        self, arguments: list[str], connection: Connection, ports: Ports, spawner: Spawner, first_worker: Spawned
    ) -> None:
        self.settings, problems = load_settings(arguments)
        name = errors.PATTERN.replace("*", f"{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}")
        self.error_log = os.path.join(os.path.abspath(os.path.expanduser(self.settings.report_dir)), name)
        errors.log_to(self.error_log)
        self.lifecycle, self.reaper, self.timeline = Lifecycle(), Reaper(), Timeline()
        self.store = SnapshotStore(
            self.reaper, self.timeline, self.settings.recovery_seconds, self.settings.undo_memory
        )
        self.on_failure: Hook[[Alarm]] = Hook()
        self._build_front(connection, ports, spawner)
        self._build_reporting(problems)
        self._build_watches(spawner)
        self._build_recovery(connection, spawner, first_worker)
        self._join()

    async def run(self) -> int:
        self.switch.start()
        self.tasks.start(self.shutdown.watch_jupyter())
        self.tasks.keep_watch("crashes", self.crash_watch.look)
        if self.settings.use_proc:
            self.tasks.keep_watch("hangs", self.hang_watch.look)
            self.tasks.keep_watch("memory", self.memory_guard.look)
            self.tasks.keep_watch("snapshots", self.snapshot_watch.look)
        if self.settings.use_proc and self.settings.checkpoint_seconds:
            self.tasks.keep_watch("checkpoints", self.checkpoint_clock.look)
        return await self.shutdown.finished()

    def _build_front(self, connection: Connection, ports: Ports, spawner: Spawner) -> None:
        self.publisher = Publisher(connection.session, ports)
        self.ledger = Ledger(connection.session.sign)
        self.notebook = Notebook(self.timeline)
        self.screen = Screen(self.publisher, self.ledger, ports.presence.is_connected)
        self.notices = Notices(self.publisher, self.ledger, self.screen)
        self.tasks = Tasks(self.notices.say)
        self.relay = Relay(spawner.pipes, self.ledger, self.publisher, self.lifecycle)
        self.answers = Answers(
            self.ledger, self.publisher, self.notices, self.screen, self.notebook, self.relay.on_cell_began
        )
        self.intake = Intake(self.ledger, self.publisher, self.answers, self.lifecycle)
        self.debug_session = DebugSession(
            connection.session, self.publisher, self.notices, self.settings.recovery_seconds
        )
        ports.listen(self.intake.take)

    def _build_reporting(self, problems: list[str]) -> None:
        self.inspector = Inspector(self.reaper, self.notebook, self.settings)
        self.reporter = Reporter(self.settings, self.notices)
        self.reporter.warn_of_settings(problems)
        self.notes = Notes(self.ledger, self.notices, self.reporter)

    def _build_watches(self, spawner: Spawner) -> None:
        settings, lifecycle, ledger, notices = self.settings, self.lifecycle, self.ledger, self.notices
        store, tasks, pump, fail = self.store, self.tasks, self.relay.pump, self.on_failure
        locate, is_debugging = Locator(self.inspector, pump).where_it_is, self.debug_session.is_paused
        children = ChildWatch(lifecycle, ledger, self.relay, self.reaper, self.inspector, self.reporter, notices, tasks)
        self.crash_watch = CrashWatch(spawner.pipes, lifecycle, tasks, settings.use_proc, pump, children.sweep, fail)
        make_offer = functools.partial(StopOffer, screen=self.screen, ledger=ledger)
        self.stop_button = StopButton(
            settings, lifecycle, ledger, make_offer, store, tasks, pump, is_debugging, locate, fail
        )
        excuses = (is_debugging, self.stop_button.is_asking)
        stalls = StallWatch(settings.stall_seconds, self.publisher, notices, self.reporter, locate, excuses)
        self.hang_watch = HangWatch(lifecycle, ledger, stalls, fail)
        self.memory_guard = MemoryGuard(settings, lifecycle, ledger, store, notices, fail)
        self.snapshot_watch = SnapshotWatch(lifecycle, store, settings.recovery_seconds, pump, fail)
        self.checkpoint_clock = CheckpointClock(
            settings.checkpoint_seconds,
            lifecycle,
            ledger,
            self.timeline,
            store,
            self.memory_guard.has_room_for,
            is_debugging,
            is_interval_chosen="checkpoint_seconds" in settings.chosen,
        )
        self.child_watch = children

    def _build_recovery(self, connection: Connection, spawner: Spawner, first_worker: Spawned) -> None:
        settings, lifecycle, ledger, notebook = self.settings, self.lifecycle, self.ledger, self.notebook
        store, relay, guard = self.store, self.relay, self.memory_guard
        workers = Workers(
            settings, connection, spawner, self.reaper, notebook, self.timeline, store, self.error_log, first_worker
        )
        timeout, orphans = settings.recovery_seconds, Orphans(self.reaper, settings.use_proc)
        fetcher, take_dump = GpuFetcher(timeout, store, guard.room_beside_a_copy_of), self.crash_watch.take_dump
        examiner = Examiner(
            settings.use_proc, ledger, relay, notebook, self.inspector, guard, take_dump, fetcher.from_parked
        )
        self.move = Move(
            timeout, ledger, relay, self.notices, store, workers, orphans, fetcher, guard.no_room_for_a_copy_of
        )
        routes, answers = Routes(store, workers, self.move, orphans), self.answers
        self.offer = RescueOffer(store, self.timeline, notebook, self.notices, self._why_no_checkpoint)
        self.lender = Lender(store, self.offer, self.tasks, relay.pump)
        self.recovery = Recovery(routes, examiner, notebook, self.offer, self.reporter, answers)
        self.on_request = RequestedSwitches(routes, self.timeline, notebook, self.offer, answers)
        self.switch = Switch(
            lifecycle, self.tasks, relay, answers, routes, self.debug_session.replay, self.recovery.report_failed_start
        )
        workers.on_copy_wanted.add(self.lender.lend)
        exit_watch = ExitWatch(settings.use_proc, self.inspector, self.reporter, examiner.examine)
        self.shutdown = Shutdown(
            lifecycle, ledger, self.reaper, relay, answers, store, workers, exit_watch, self.switch.abandon
        )

    def _why_no_checkpoint(self) -> str:
        interval = self.settings.checkpoint_seconds
        if not self.store.is_on:
            return self.store.why_none
        if not interval:
            return "checkpoints are turned off (SafeTorch.checkpoint_seconds)"
        young = f"the cell had run for less than {interval:g} s (SafeTorch.checkpoint_seconds)"
        return self.checkpoint_clock.why_none or young

    def _recover(self, failure: Alarm) -> None:
        self.switch.from_failed_worker(ERROR_NAMES[failure.kind], functools.partial(self.recovery.run, failure))

    def _join(self) -> None:
        relay, intake = self.relay, self.intake
        status = Status(
            self.store,
            self.notices,
            self.error_log,
            self.offer.status,
            self.checkpoint_clock.status,
            self.memory_guard.status,
            self.reporter.status,
        )
        events = WorkerEvents(
            self.notebook,
            self.ledger,
            relay,
            self.store,
            self.notes,
            status,
            self.switch,
            self.on_request,
            self.shutdown,
            self.checkpoint_clock,
        )
        intake.on_interrupt.add(self.stop_button.press_by_message)
        intake.on_cell_arrived.add(self.stop_button.cell_arrived)
        intake.on_typed.add(self.screen.typed)
        self.publisher.on_publishing.add(self.screen.note)
        intake.on_shutdown.add(self.shutdown.requested)
        intake.on_worker_needed.add(self.switch.start)
        relay.on_event.add(events.handle, GpuWatch(self.notices).note_event)
        relay.on_cell_began.add(
            self.notebook.cell_began,
            lambda _: relay.native.tail.clear(),
            lambda _: relay.printed.clear(),
            lambda _: self.memory_guard.cell_began(),
            lambda _: self.checkpoint_clock.cell_began(),
            self.child_watch.cell_began,
            self.reporter.mention_unseen,
            self.screen.cell_began,
            self.notices.catch_up,
        )
        relay.on_exception.add(lambda request, error: self.notes.explain_exception(request, error, relay.native.tail))
        relay.on_reply.add(self.notebook.note_reply)
        relay.on_reply_to_us.add(self.debug_session.note_reply)
        relay.on_finished.add(self.notebook.note_finished, self.debug_session.note_request, self.screen.finished)
        relay.on_debug_event.add(self.debug_session.note_event)
        relay.on_comm_output.add(self.timeline.comm_used)
        relay.on_native_text.add(self.crash_watch.note_native_text)
        self.store.on_loss.add(self.snapshot_watch.note_loss, self.offer.note_loss, self.checkpoint_clock.note_loss)
        rewrites = Rewrites(self.lifecycle, self.ledger, self.store, self.tasks, self.memory_guard.has_room_for)
        sizes = UndoSizes(self.store, self.tasks, self.settings.undo_memory, self.memory_guard.family)
        self.store.on_added.add(
            self.checkpoint_clock.note_snapshot, self.offer.note_snapshot, rewrites.compare, sizes.note_snapshot
        )
        self.notebook.on_cell_raised.add(self.offer.cell_raised)
        self.notebook.on_cell_over.add(self.store.apply_retention)
        relay.on_exception.add(lambda *_: self.offer.note_exception())
        self.stop_button.on_press.add(self.move.cancel)
        self.on_failure.add(self._recover)
        self.switch.on_serving.add(lambda _: intake.send_waiting(), self.crash_watch.follow)
