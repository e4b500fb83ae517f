"""When the worker takes a snapshot.

Invariant: the supervisor learns of every snapshot and of every skipped one through the journal, in order with
the cells themselves. So it always knows which finished cells a snapshot lacks.
"""

import asyncio
import contextlib
import contextvars
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator

from safe_torch.base.collector import collector_paused
from safe_torch.base.errors import log_error
from safe_torch.forking.deferral import signal_handlers_deferred
from safe_torch.protocol import messages
from safe_torch.protocol.checkpoints import CheckpointSkipped, InsideCell
from safe_torch.worker.kernel import internals
from safe_torch.worker.kernel.app import WorkerApp
from safe_torch.worker.kernel.output import OutputWriter
from safe_torch.worker.kernel.rehearsal import rehearse
from safe_torch.worker.snapshot import dormant
from safe_torch.worker.snapshot.taking import NotNow, Taker

_DEARER_THAN_A_BLINK = 0.25  # seconds; cheaper snapshots are never skipped for their cost
_SETTLING_SECONDS = 0.25
_TYPING_SECONDS = 0.02  # a queued cell starts sooner than this
_SUBSHELL_TIMEOUT = 0.05
_LONGEST_RETRY = 3.0


class Schedule:
    def __init__(
        self,
        app: WorkerApp,
        loop: asyncio.AbstractEventLoop,
        writer: OutputWriter,
        settings: messages.WorkerSettings,
        taker: Taker,
        obey: Callable[[dormant.ReceivedOrder], None],
    ) -> None:
        self._app, self._loop, self._writer, self._settings = app, loop, writer, settings
        self._taker, self._obey = taker, obey
        self._enabled = False
        # In processor time, and the lesser of the last two, so that a loaded machine costs nobody their state.
        self._cost = self._last_cost = 0.0
        self._context = contextvars.copy_context()
        self._timer: asyncio.TimerHandle | None = None
        self._start_afresh()
        app.shell.events.register("pre_execute", self._note_change)  # cells and widget callbacks alike
        internals.after_signal_handlers(loop, self._note_change)

    def _start_afresh(self) -> None:
        self._gate = threading.Lock()  # held across the fork, so that no subshell starts a request meanwhile
        self._running = 0
        self._changed = False
        self._unsaved_seconds = 0.0
        self._retry_seconds = _SETTLING_SECONDS

    def begin(self) -> None:
        if not self._settings.use_proc:
            obstacle = "snapshots need Linux's /proc (SafeTorch.use_proc)"
        elif not self._settings.snapshots:
            obstacle = "snapshots are turned off (SafeTorch.snapshots)"
        elif missing := internals.unknown_layout(self._app):
            obstacle = f"this version of ipykernel or IPython is not one that Safe Torch knows (it has no {missing})"
        else:
            obstacle = ""
        if not obstacle and not self._enabled:
            internals.batch_history_writes(self._app.shell)
        self._enabled = not obstacle
        if obstacle:
            self._writer.write_event(messages.SnapshotsOff(obstacle))
        else:
            self._note_change()
            self._take_later(_SETTLING_SECONDS)

    def take_now(self) -> None:
        """In a worker whose state exists nowhere else."""
        if self._enabled:
            self.take()

    def replace_soon(self) -> None:
        """From any thread. A running cell is followed by a snapshot anyway."""
        if self._enabled:
            self._note_change()
            self._loop.call_soon_threadsafe(self._take_later, 0)

    def _note_change(self) -> None:
        self._changed = True

    @contextlib.contextmanager
    def request_running(self) -> Iterator[None]:
        started = time.monotonic()
        with self._gate:
            self._running += 1
        try:
            yield
        finally:
            with self._gate:
                self._running -= 1
                self._unsaved_seconds += time.monotonic() - started

    def before_cell(self) -> None:
        if self._enabled and (self._changed or self._taker.may_have_changed_in_background()):
            self._take_if_worthwhile()

    def after_request(self, was_cell: bool) -> None:
        if not self._enabled:
            return
        if threading.current_thread() is threading.main_thread():
            self._context = contextvars.copy_context()
        if was_cell and self._changed:
            self._take_if_worthwhile()
        elif self._changed:  # a dragged slider sends many messages; wait for the last
            self._loop.call_soon_threadsafe(self._take_later, _SETTLING_SECONDS)

    def _take_if_worthwhile(self) -> None:
        if self._cost > _DEARER_THAN_A_BLINK and self._unsaved_seconds < self._cost:
            self._skipped(f"a snapshot takes {self._cost:.1f} s, longer than the work that it would have saved")
        else:
            self.take()

    def _take_later(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = self._loop.call_later(seconds, self._take_if_changed, context=self._context)

    def _take_if_changed(self) -> None:
        if self._changed and not self._running:
            self.take()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _skipped(self, reason: str) -> str:
        self._writer.write_event(messages.SnapshotSkipped(reason))
        if self._enabled:
            self._changed = True
            self._take_later(self._retry_seconds)
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY)
        return reason

    def take(self, flush_files: bool = False) -> str:
        """Returns why no snapshot was taken, or "". After a promotion it returns a second time, in the new worker."""
        self._cancel_timer()
        started = time.thread_time()
        # Between cells ipykernel ignores SIGINT. A fork widens that gap, and Stop must still end a Run All.
        abort_queue = functools.partial(internals.abort_queued_cells, self._app.kernel)
        with signal_handlers_deferred({signal.SIGINT: abort_queue}):
            try:
                if flush_files:
                    self._taker.flush_files()
                has_taken_over = self._take(messages.AfterCell())
            except Exception as error:
                return self._skipped(_why_not(error))
        if has_taken_over:
            self.begin()
        else:
            cost = time.thread_time() - started
            self._cost, self._last_cost = min(cost, self._last_cost), cost
            self._changed, self._unsaved_seconds, self._retry_seconds = False, 0.0, _SETTLING_SECONDS
            self._timer = self._loop.call_later(_TYPING_SECONDS, rehearse, self._app.kernel)
        return ""

    def take_checkpoint(self, point: InsideCell) -> bool:
        """From inside the running cell. It returns a second time, with True, in a copy that has become the worker."""
        try:
            return self._enabled and self._take(point)
        except Exception as error:
            self._writer.write_event(CheckpointSkipped(_why_not(error)))
            return False

    def _take(self, point: messages.Point) -> bool:
        own_requests = 1 if isinstance(point, InsideCell) else 0
        deadline = time.monotonic() + _SUBSHELL_TIMEOUT
        while self._running > own_requests and time.monotonic() < deadline:  # most are brief widget messages
            time.sleep(0.001)
        # A finaliser could close a descriptor that has been noted, or need a thread that is paused.
        with collector_paused():
            with self._gate:
                if self._running > own_requests:
                    raise NotNow("a subshell was busy")
                received_order = self._taker.take(point)
            if received_order:
                self._start_afresh()
                self._running, self._changed = own_requests, True
                with dormant.ending_on_failure(received_order.link):
                    self._obey(received_order)
        return received_order is not None


def _why_not(error: Exception) -> str:
    if isinstance(error, NotNow):
        return str(error)
    log_error("taking a snapshot", error)
    return f"taking it failed ({type(error).__name__}: {error})"
