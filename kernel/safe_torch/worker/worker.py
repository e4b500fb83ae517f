"""A real ipykernel, and what joins it to the supervisor. This is the only module that knows all the worker's parts."""

import asyncio
import atexit
import contextlib
import faulthandler
import os
import selectors
import threading
from typing import Any

import msgspec

from safe_torch.base import errors, procfs, secrets
from safe_torch.examine import children, faults
from safe_torch.forking import gil
from safe_torch.forking.fork import best_forker
from safe_torch.protocol import messages, moves
from safe_torch.protocol.checkpoints import SeekCheckpoint
from safe_torch.protocol.files import Children
from safe_torch.protocol.handles import RELAY_IDENTITY, Handles
from safe_torch.protocol.link import LinkToSupervisor
from safe_torch.worker import post_mortem, saving, why
from safe_torch.worker.agent import Agent, Instruction
from safe_torch.worker.checkpoint.checkpoints import Checkpoints
from safe_torch.worker.descriptors.descriptors import StandardStreams
from safe_torch.worker.kernel import internals, magic, output, shell_hooks
from safe_torch.worker.kernel.app import WorkerApp
from safe_torch.worker.kernel.origins import Origins
from safe_torch.worker.readers import Readers
from safe_torch.worker.services import Services
from safe_torch.worker.snapshot import copies
from safe_torch.worker.snapshot.dormant import ReceivedOrder, ending_on_failure
from safe_torch.worker.snapshot.gpu import GpuKeeper
from safe_torch.worker.snapshot.schedule import Schedule
from safe_torch.worker.snapshot.taking import Taker
from safe_torch.worker.supervisor_link import SupervisorLink
from safe_torch.worker.switching import SwitchRequests


class Worker:
    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._writer = writer = output.OutputWriter(handles)
        output.JournalStream.writer = output.JournalPublisher.writer = output.RelayedSession.writer = writer
        self._supervisor_link = SupervisorLink(writer)
        # A fork shares epoll's state with the snapshot; poll has none.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._streams = StandardStreams([0, 1, 2, *writer.stream_descriptors.values()])

    def run(self) -> None:
        lasting_descriptors = procfs.own_descriptors() - {self._handles.link}
        link = LinkToSupervisor(self._handles.link)
        order, (journal,) = link.expect(messages.Start)
        self._settings = settings = order.settings
        errors.log_to(order.error_log)
        self._supervisor_link.tie(link, order.session_info, journal)
        secrets.watch_environment(lambda values: self._writer.write_event(messages.SecretsSet(values)))
        asyncio.set_event_loop(self._loop)
        output.unbuffer_native_output()
        internals.pin_cell_folder(order.cell_folder)
        self._arm()
        self._app = app = WorkerApp.for_order(order, link, self._handles.terminal)
        self._origins = Origins(app.shell)
        self._gpu = GpuKeeper(app.shell, self._loop, settings)
        self._taker = Taker(app, self._loop, self._supervisor_link, self._streams, lasting_descriptors, self._gpu)
        self._snapshots = Schedule(app, self._loop, self._writer, settings, self._taker, self._obey)
        self._gpu.on_finished = self._snapshots.replace_soon
        self._checkpoints = Checkpoints(app.shell, self._loop, self._writer, self._snapshots.take_checkpoint)
        self._taker.read_progress = self._checkpoints.progress
        self._readers = Readers(app.shell, self._origins, self._gpu, self._taker, self._checkpoints)
        self._switch = SwitchRequests(
            app.shell, self._supervisor_link, self._snapshots, self._gpu.copies, settings.use_proc
        )
        shell_hooks.install(app.shell, self._writer, self._checkpoints.before_statement)
        self._install_magic()
        internals.adapt(app.kernel, self._dispatch)
        if order.awaits_move:
            from safe_torch.worker.snapshot import move

            move.receive(link, app.shell, self._origins)
        self._loop.call_soon(self._finish_starting, order.awaits_move)
        app.start()
        self._leave()

    def _install_magic(self) -> None:
        shell, tell, request = self._app.shell, self._writer.write_event, self._switch.request
        throwaways = copies.Copies(self._supervisor_link)
        services = Services(
            shell, self._loop, self._writer, self._settings, self._origins, self._gpu.copies, throwaways
        )
        subcommands = [
            magic.with_flags(
                "status", "What is protected and kept, and the last failure.", lambda: tell(messages.ShowStatus())
            ),
            magic.with_flags(
                "report",
                "The last report again, or as a bug report to paste.",
                lambda markdown: tell(messages.ShowReport(markdown)),
                "--markdown",
            ),
            post_mortem.install(services, request, lambda: self._checkpoints.rescued_frames),
            magic.with_flags(
                "undo", "Put the variables back as they were before the last cell.", lambda: request("undo")
            ),
            magic.with_flags("refresh", "When this cell ends, move to a fresh process.", lambda: request("refresh")),
            *why.subcommands(services),
            *saving.subcommands(services),
        ]
        magic.install(shell, subcommands, lambda: tell(messages.VariablesChanged()))

    def _finish_starting(self, has_variables: bool) -> None:
        self._open_for_requests()
        self._gil = gil.locate() if self._settings.use_proc else None
        self._taker.forker = best_forker(self._gil)
        self._snapshots.begin()
        self._say_ready(messages.Ready(self._gil), has_new_state=has_variables)

    def _say_ready(self, ready: messages.Ready, has_new_state: bool) -> None:
        """State that no snapshot holds gets one first, so that a death just afterwards cannot lose it."""
        identity = self._supervisor_link.identity
        if has_new_state:
            self._snapshots.take_now()
        if identity == self._supervisor_link.identity:  # else this is a copy of that snapshot, which has said so
            self._supervisor_link.link.send(msgspec.structs.replace(ready, debugs_failures=self._app.shell.call_pdb))

    def _open_for_requests(self) -> None:
        session_info = self._supervisor_link.session_info
        internals.record_missed_cells(self._app.shell, session_info.missed_cells, session_info.next_count)
        internals.create_subshells(self._app, session_info.subshells)
        internals.wake_on_signals(self._loop)
        Agent(
            self._supervisor_link.link,
            self._app.shell,
            self._take_order,
            self._gpu.fetch,
            self._readers.keep_failed_copy,
        ).start()

    def _take_order(self, order: Instruction) -> None:
        """On the agent's thread."""
        match order:
            case messages.Stay() | messages.CloseFiles() | moves.Leave():
                self._switch.verdicts.put(order)
            case messages.ReplaceSnapshot():
                self._snapshots.replace_soon()
            case SeekCheckpoint():
                self._checkpoints.seek(order)

    def _obey(self, received_order: ReceivedOrder) -> None:
        """In a snapshot's copy. It returns only if the copy has become the worker, or has a cell to leave."""
        from safe_torch.forking.reviving import Revival
        from safe_torch.worker.snapshot.promotion import promote

        fork_state, link, order, (descriptor,) = received_order
        if not isinstance(order, messages.Promote):
            self._readers.obey(received_order)
            return
        revival = Revival(self._taker.forker, fork_state.threads, fork_state.uses_gpu)
        self._switch.requested = None
        self._supervisor_link.tie(link, order.session_info, descriptor)
        self._app.link, self._app.socket_folder = link, order.session_info.socket_folder
        is_rescue = self._checkpoints.is_in_cell
        context = promote(
            self._app, self._loop, self._streams, fork_state, revival, order, self._open_for_requests, is_rescue
        )
        for thread in revival.revived:
            self._writer.write_event(messages.ThreadStarted(thread.native_id or 0, thread.name, is_kernel=False))
        ends = Children(sorted(context.children_to_end), sorted(context.children_named))
        self._ready = messages.Ready(self._gil, context.not_restored, context.notes, ends, context.files_set_back)
        if not is_rescue:
            self._say_ready(self._ready, has_new_state=False)

    async def _finish_rescue(self) -> None:
        """The checkpoint's cell has been left. Only now is this process fit to replace the present kernel."""
        session_info = self._supervisor_link.session_info
        with ending_on_failure(self._supervisor_link.link):
            await self._checkpoints.finish_leaving()
            internals.record_missed_cells(self._app.shell, session_info.missed_cells, session_info.next_count)
            notes = [
                *self._checkpoints.leaving_notes,
                *post_mortem.locals_in_words(self._checkpoints.rescued_frames),
                *self._ready.notes,
            ]
        self._say_ready(msgspec.structs.replace(self._ready, notes=notes), has_new_state=True)

    def _arm(self) -> None:
        if self._settings.use_proc and procfs.shows_signal_masks():
            faults.arm_worker(self._handles.alarm)
            supervisor, alarm = self._supervisor_link.supervisor, self._handles.child_alarm
            children.reach_spawned(supervisor, alarm)
            os.register_at_fork(after_in_child=lambda: children.arm_forked(supervisor, alarm))
        else:
            faulthandler.enable(self._handles.alarm)
            os.register_at_fork(after_in_child=faulthandler.disable)
        if self._settings.use_proc:
            self._watch_new_threads()

    def _watch_new_threads(self) -> None:
        thread_class: Any = threading.Thread
        bootstrap = thread_class._bootstrap_inner

        def bootstrap_watched(thread: threading.Thread) -> None:
            is_kernel = internals.is_kernel_thread(thread)
            self._writer.write_event(messages.ThreadStarted(threading.get_native_id(), thread.name, is_kernel))
            with faults.alternate_stack():
                bootstrap(thread)

        thread_class._bootstrap_inner = bootstrap_watched

    async def _dispatch(
        self, dispatch: internals.Dispatch, frames: list[Any], /, subshell_id: str | None = None, **options: Any
    ) -> None:
        if len(frames) == 1:  # ipykernel's note to itself
            return await dispatch(frames, subshell_id, **options)
        on_main_thread = subshell_id is None and not options.get("concurrent")
        header = next((frame.bytes for frame in frames[:8] if frame.bytes.startswith(b"{")), b"")
        is_cell = b'"execute_request"' in header
        if on_main_thread and is_cell and not self._is_stale(frames):
            self._snapshots.before_cell()
        if self._is_stale(frames):
            return None
        if options.get("concurrent"):
            self._writer.write_event(messages.CommTaken(header.decode(errors="replace")))
        watching = self._checkpoints.cell_running() if is_cell and on_main_thread else contextlib.nullcontext()
        with self._snapshots.request_running(), watching:
            await dispatch(frames, subshell_id, **options)
        if os.getpid() != self._writer.owner:  # the cell forked, and its child ran on to the end
            os._exit(0)
        if is_cell:
            self._origins.note_cell()
        if on_main_thread and self._checkpoints.departure:
            await self._finish_rescue()
        elif on_main_thread and self._switch.requested:
            self._switch.make_way()
        else:
            self._snapshots.after_request(is_cell and on_main_thread)
        return None

    def _is_stale(self, frames: list[Any]) -> bool:
        """The fork copied requests that were waiting. The supervisor has answered or will resend them."""
        sender = frames[0].bytes
        return sender.startswith(RELAY_IDENTITY) and sender != self._supervisor_link.identity

    def _leave(self) -> None:
        self._writer.write_event(messages.Leaving())
        if self._settings.use_proc:
            atexit.register(faults.allow_exit)
