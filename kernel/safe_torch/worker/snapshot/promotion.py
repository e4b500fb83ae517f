"""Turns a copy of the snapshot into a whole kernel again."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from safe_torch.base.errors import logged
from safe_torch.examine import describe
from safe_torch.forking.reviving import Revival
from safe_torch.protocol.messages import Promote
from safe_torch.worker import fixups
from safe_torch.worker.descriptors import descriptors, restoring
from safe_torch.worker.descriptors.changed.handle import Restoration
from safe_torch.worker.descriptors.relatives import Relatives, process_descriptor
from safe_torch.worker.kernel import internals
from safe_torch.worker.kernel.app import WorkerApp
from safe_torch.worker.losses import losses
from safe_torch.worker.snapshot.dormant import ForkState


def promote(
    app: WorkerApp,
    loop: asyncio.AbstractEventLoop,
    streams: descriptors.StandardStreams,
    fork_state: ForkState,
    revival: Revival,
    order: Promote,
    open_for_requests: Callable[[], None],
    is_rescue: bool,
) -> fixups.RestoreContext:
    asyncio.set_event_loop(loop)  # asyncio forgets its loop in a forked process
    asyncio._set_running_loop(None)
    asyncio._set_running_loop(loop)

    revival.leave_out_the_guilty(order.blame)
    context = fixups.RestoreContext.of(fork_state.descriptors, revival, order.touched_comms)
    context.is_rescue = is_rescue
    restoration = Restoration(order.occasion, order.files_at_exit, Relatives(order.present_worker))
    restoring.for_a_worker(fork_state.descriptors, restoration)
    context.notes, context.files_set_back = restoration.notes, restoration.files_set_back
    if streams.restore(fork_state.descriptors):
        context.not_restored.append("the redirection of a standard stream into a pipe")
    if order.blame.suspects_background_work and internals.cancel_background_work(loop):
        context.not_restored.append("asyncio tasks and timers (cancelled, as one may have caused this)")
    fixups.apply(fork_state.for_fixups, context)
    revival.leave_out(context.threads_replaced)
    context.threads = revival.lost
    fixups.forget_waiters(context.threads, revival.stacks)
    hubs = [loop, app.kernel, app.shell.user_ns]
    losses.name_all(describe.variables_of(app.shell), context, hubs)

    internals.retire_plumbing(app)
    for number in fork_state.plumbing:
        with contextlib.suppress(OSError):
            os.close(number)
    internals.replace_plumbing(app)
    revival.start()
    internals.start_plumbing(app)
    internals.resume_history(app.shell, order.session_info.missed_cells)
    open_for_requests()

    revival.bury_the_lost()
    fixups.finish(context)
    context.not_restored[:0] = revival.losses(context.threads_replaced)
    context.notes += revival.repeats(order.blame)
    _forget_dead_descriptors(loop, [entry.number for entry in context.descriptors if entry.is_still_dead])
    if restoration.once_alone:
        _when_it_has_ended(order.present_worker, loop, restoration.once_alone)
    return context


def _when_it_has_ended(worker: int, loop: asyncio.AbstractEventLoop, steps: list[Callable[[], object]]) -> None:
    """The supervisor ends it before it sends us a cell, so the loop gets to these steps first."""

    def run_steps() -> None:
        for step in steps:
            with logged("taking over the old worker's files"), contextlib.suppress(OSError):
                step()

    def on_end() -> None:
        loop.remove_reader(process)
        os.close(process)
        run_steps()

    try:
        process = process_descriptor(worker)
    except OSError:  # it has ended already
        run_steps()
    else:
        loop.add_reader(process, on_end)


def _forget_dead_descriptors(loop: asyncio.AbstractEventLoop, numbers: list[int]) -> None:
    """After one pass of the loop, in which connections see that they are closed. Otherwise it would spin on them."""

    def forget() -> None:
        for number in numbers:
            with contextlib.suppress(RuntimeError, OSError):
                loop.remove_reader(number)
                loop.remove_writer(number)

    if numbers:
        loop.call_soon(loop.call_soon, forget)
