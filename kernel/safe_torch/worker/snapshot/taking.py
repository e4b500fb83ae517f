"""Takes one snapshot, and hands it to the supervisor."""

import asyncio
import ctypes
import itertools
import os
import select
import struct
import threading
import time
from collections.abc import Callable

from safe_torch.base import left_out
from safe_torch.base.linux import libc_holding_gil
from safe_torch.examine import describe
from safe_torch.forking import calls, fork, gil, native_threads
from safe_torch.forking.bare import bare_fork
from safe_torch.forking.census import Census
from safe_torch.forking.pausing import NotStill
from safe_torch.protocol import messages
from safe_torch.protocol.checkpoints import InsideCell, Progress
from safe_torch.protocol.link import descriptor_pair
from safe_torch.worker import fixups
from safe_torch.worker.descriptors import descriptors
from safe_torch.worker.kernel import internals
from safe_torch.worker.kernel.app import WorkerApp
from safe_torch.worker.snapshot import dormant
from safe_torch.worker.snapshot.gpu import GpuKeeper
from safe_torch.worker.supervisor_link import SupervisorLink

_LETTING_GO_MILLISECONDS = 10_000
_A_MOMENT = 0.02


class NotNow(Exception):
    """Its text says why no snapshot could be taken."""


class Taker:
    forker: fork.Forker
    read_progress: Callable[[], Progress]

    def __init__(
        self,
        app: WorkerApp,
        loop: asyncio.AbstractEventLoop,
        supervisor_link: SupervisorLink,
        streams: descriptors.StandardStreams,
        lasting_descriptors: set[int],
        gpu: GpuKeeper,
    ) -> None:
        self._app, self._loop, self._supervisor_link, self._streams = app, loop, supervisor_link, streams
        self._lasting_descriptors, self._gpu = lasting_descriptors, gpu
        self._numbers, self._census = itertools.count(), Census(internals.is_kernel_thread)
        self._loop_has_work, self._taken_at = False, 0.0
        self._clocks: dict[int, int | None] = {}
        self._expects_gaps = False  # in the memory of the next copy

    def may_have_changed_in_background(self) -> bool:
        if self._loop_has_work:
            return True
        is_fresh = time.monotonic() - self._taken_at < _A_MOMENT  # as in Run All
        return not is_fresh and self._clocks != {number: calls.cpu_time(number) for number in self._census.take()[0]}

    def take(self, point: messages.Point) -> dormant.ReceivedOrder | None:
        """It returns a second time, with an order, in each copy of the snapshot."""
        thread_state = ctypes.c_void_p(gil.this_thread_state())
        ctypes.pythonapi.PyThreadState_EnterTracing(thread_state)  # a debugger's callbacks would need other threads
        try:
            return self._take(point)
        finally:
            ctypes.pythonapi.PyThreadState_LeaveTracing(thread_state)

    def _take(self, point: messages.Point) -> dormant.ReceivedOrder | None:
        shell, supervisor_link, started = self._app.shell, self._supervisor_link, time.monotonic()
        variables = list(describe.variables_of(shell, internals.namespace_without_history(shell)))
        gpu = self._gpu.before_snapshot(between_cells=isinstance(point, messages.AfterCell))
        supervisor_link.writer.write_event(messages.SnapshotStarted())
        snapshot_id = f"{supervisor_link.session_info.generation}.{next(self._numbers)}"
        # Outermost, because waiting for it lets other threads run, and its files come and go while it writes.
        with fork.ONE_AT_A_TIME, internals.history_at_rest(shell):
            users_at_survey = set(self._census.take()[0])
            fork_state = self._remember()
            if self._expects_gaps or isinstance(point, InsideCell):
                self._find_gaps(fork_state)
            if isinstance(point, InsideCell):
                fork_state.name, fork_state.read_progress = b"checkpoint", self.read_progress
            numbers = [entry.number for entry in fork_state.descriptors]
            self._loop_has_work = internals.has_background_work(self._loop, numbers)
            if received_order := self._fork_when_still(fork_state, snapshot_id, users_at_survey):
                return received_order
        users = self._census.users
        self._clocks = {number: self.forker.resting_clock(number) for number in users}
        missing, self._taken_at = fork_state.threads.missing, time.monotonic()
        taken = messages.SnapshotTaken(
            snapshot_id,
            point,
            time.monotonic() - started,
            variables,
            began=time.time() - (time.monotonic() - started),
            thread_clocks=self._clocks,
            threads=[thread.name for thread in users.values()],
            lost_threads=[users[number].name for number in missing & users.keys()],
            why_threads_are_lost=self.forker.obstacle,
            unforkable=native_threads.owners(missing - users.keys(), ran_fork_handlers=bool(self.forker.obstacle)),
            uses_gpu=fork_state.uses_gpu,
            gpu=gpu,
        )
        supervisor_link.writer.write_event(taken)
        return None

    def stay_dormant(self, own_end: int) -> dormant.ReceivedOrder:
        """In the bare copy of a failed worker. It returns, with an order, in each copy of that."""
        # Not the sockets that come and go: asking zmq for those in another process can spin for ever.
        fork_state = self._remember(self._app.socket_descriptors | {own_end})
        fork_state.name = dormant.FAILED_COPY
        self._find_gaps(fork_state)
        fork_state.threads.plumbing = {
            each.native_id or 0 for each in threading.enumerate() if internals.is_kernel_thread(each)
        }
        return dormant.wait_for_order(
            self._supervisor_link, lambda: bare_fork(as_sibling=True) == 0, self._streams, fork_state, own_end
        )

    def flush_files(self) -> None:
        from safe_torch.worker.descriptors import restoring

        restoring.flush_files(self._remember().descriptors)

    def _remember(self, plumbing: set[int] | None = None) -> dormant.ForkState:
        plumbing = plumbing or self._app.socket_descriptors | internals.changing_descriptors(self._app)
        kept = (
            self._lasting_descriptors | plumbing | {self._supervisor_link.link.fileno()} | fixups.descriptors_to_keep()
        )
        numbers = calls.open_descriptors()
        users = descriptors.survey(numbers, kept, self._streams)
        uses_gpu = self._gpu.is_in_use([entry.path for entry in users])
        devices = self._gpu.device_prefixes if uses_gpu else ()
        return dormant.ForkState(users, numbers, kept, plumbing, fixups.remember(), uses_gpu, devices)

    def _find_gaps(self, fork_state: dormant.ForkState) -> None:
        fork_state.gaps = left_out.gaps_in_a_copy_of(self._supervisor_link.writer.owner)
        self._expects_gaps = bool(fork_state.gaps or self.forker.obstacle)  # a plain fork's copy cannot be measured

    def _fork_when_still(
        self, fork_state: dormant.ForkState, snapshot_id: str, users_at_survey: set[int]
    ) -> dormant.ReceivedOrder | None:
        def attempt(kernels: set[int], users: set[int]) -> dormant.ReceivedOrder | None:
            fork_state.is_survey_stale |= users != users_at_survey
            try:
                return self._fork(fork_state, snapshot_id, kernels | self._app.socket_threads, users)
            except NotStill:
                fork_state.is_survey_stale |= bool(users)  # the next attempt cannot tell which ran before this one
                raise

        try:
            return fork.when_still(self._census, attempt)
        except fork.NeverStill as obstacle:
            raise NotNow(str(obstacle)) from None

    def _fork(
        self, fork_state: dormant.ForkState, snapshot_id: str, kernels: set[int], users: set[int]
    ) -> dormant.ReceivedOrder | None:
        supervisors_end, snapshots_end = ends = list(descriptor_pair())
        try:
            with self.forker.others_still(kernels, users) as still:
                fork_state.threads = still
                # The kernel's own threads open some too, as when a debugger attaches.
                has_others = calls.open_descriptors() != fork_state.numbers.union(ends)
                fork_state.is_survey_stale |= has_others or bool(still.disturbed)
                if self.forker.fork(still):
                    ends.clear()
                    os.close(supervisors_end)
                    return dormant.wait_for_order(
                        self._supervisor_link, self.forker.fork_alone, self._streams, fork_state, snapshots_end
                    )
                is_known = fork_state.gaps is not None or _is_our_size(self.forker.newest_copy)
                libc_holding_gil.close(ends.pop())
                if self._could_be_noticed(fork_state):
                    polled = ctypes.create_string_buffer(struct.pack("ihh", supervisors_end, select.POLLIN, 0))
                    libc_holding_gil.poll(polled, 1, _LETTING_GO_MILLISECONDS)
            if not is_known:
                self._find_gaps(fork_state)
                raise NotStill  # so once more; this copy ends as its link closes
            self._supervisor_link.link.send(messages.SnapshotLink(snapshot_id), [supervisors_end])
        finally:
            for end in ends:
                os.close(end)
        return None

    def _could_be_noticed(self, fork_state: dormant.ForkState) -> bool:
        """Whether the snapshot holds, or may hold, something that it must let go of before anything here goes on."""
        history = str(self._app.shell.history_manager.hist_file)
        return fork_state.is_survey_stale or any(
            entry.is_noticeable and entry.path != history for entry in fork_state.descriptors
        )


def _is_our_size(copy: int) -> bool:
    """Just after the fork, a cheap proof that it left no gap. Not from a deep stack, where any call may map memory."""
    theirs, ours = (calls.read_start(path).split()[:1] for path in (b"/proc/%d/statm" % copy, b"/proc/self/statm"))
    return theirs == ours != []
