"""The life of a snapshot.

Invariant: a snapshot never changes. To recover, the supervisor has it fork a copy, and gives the copy one order:
become the worker, send the variables to a fresh process, or do a job. A copy that fails therefore costs nothing.
"""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safe_torch.base import left_out
from safe_torch.base.linux import libc_holding_gil, set_oom_score_adjustment
from safe_torch.forking import calls
from safe_torch.forking.pausing import PausedThreads
from safe_torch.protocol import messages
from safe_torch.protocol.checkpoints import Progress
from safe_torch.protocol.link import LinkToSupervisor
from safe_torch.worker.descriptors import descriptors, letting_go
from safe_torch.worker.supervisor_link import SupervisorLink

FAILED_COPY = b"failed copy"
_FORK_ATTEMPTS, _MICROSECONDS_BETWEEN_ATTEMPTS = 20, 100_000


@dataclass
class ForkState:
    """What the worker noted just before the fork."""

    descriptors: list[descriptors.Descriptor]
    numbers: set[int]  # of all that were open then
    kept: set[int]  # the descriptors that are the kernel's
    plumbing: set[int]  # those of them that a new worker makes afresh
    for_fixups: dict[str, Any]
    uses_gpu: bool
    device_prefixes: tuple[str, ...]  # of the GPU in use
    is_survey_stale: bool = False  # another thread may have opened, used or closed a descriptor since
    gaps: list[range] | None = None  # in the copy's memory, if they were looked for
    name: bytes = b"snapshot"  # as `top` shows it
    read_progress: Callable[[], Progress] = Progress
    threads: PausedThreads = field(default_factory=PausedThreads)
    worker: int = field(default_factory=os.getpid)


class ReceivedOrder(NamedTuple):
    fork_state: ForkState
    link: LinkToSupervisor
    order: messages.Order
    descriptors: list[int]


def wait_for_order(
    supervisor_link: SupervisorLink,
    fork_alone: Callable[[], bool],
    streams: descriptors.StandardStreams,
    fork_state: ForkState,
    own_end: int,
) -> ReceivedOrder:
    """Returns only in a copy that has been given an order."""
    left_out.close_gaps(fork_state.gaps or [])
    link, own_name = LinkToSupervisor(own_end), _rename_process(fork_state.name)
    with ending_on_failure(link):
        letting_go.unmap_devices(fork_state.device_prefixes)
        numbers = calls.open_descriptors() - {own_end}
        if not _survey_holds(fork_state, numbers):
            fork_state.descriptors = descriptors.survey(numbers, fork_state.kept, streams, fork_state.worker)
        letting_go.let_go(fork_state.descriptors)
        supervisor_link.link.close()
        link.send(messages.Dormant(os.getpid(), fork_state.read_progress()))
        set_oom_score_adjustment(1000 if fork_state.name == FAILED_COPY else supervisor_link.base_oom_score)
    while True:
        with ending_on_failure(link):
            order, received = link.receive()
            if not isinstance(order, messages.Copy):
                _rename_process(own_name)
                return ReceivedOrder(fork_state, link, order, received)
            copys_link = LinkToSupervisor(received[0])
            if _fork_a_copy(fork_alone, copys_link):
                link.close()
                link = copys_link
                link.send(messages.Dormant(os.getpid()))
            else:
                copys_link.close()


def _survey_holds(fork_state: ForkState, numbers: set[int]) -> bool:
    """The worker cannot see a number that was used anew, nor what a thread that it could not pause has opened."""
    if fork_state.is_survey_stale or not numbers <= fork_state.numbers:
        return False
    return all(entry.is_still_open for entry in fork_state.descriptors)


def _rename_process(name: bytes) -> bytes:
    """From any thread. Returns the name that it had."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "r+b", buffering=0) as file:
        before = file.read().rstrip(b"\n")
        file.write(name)
        return before
    return name


def _fork_a_copy(fork_alone: Callable[[], bool], copys_link: LinkToSupervisor) -> bool:
    """True in the copy. A refusal may pass, as when the failed cell's processes are still ending."""
    for _ in range(_FORK_ATTEMPTS):
        try:
            return fork_alone()
        except OSError as error:
            refusal = str(error)
        libc_holding_gil.usleep(_MICROSECONDS_BETWEEN_ATTEMPTS)
    with contextlib.suppress(OSError):
        copys_link.send(messages.Failed(refusal))
    return False


@contextlib.contextmanager
def ending_on_failure(link: LinkToSupervisor) -> Iterator[None]:
    """Nothing may unwind into the worker's code, which would flush its buffers and run its exit handlers."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            link.send(messages.Failed(traceback.format_exception_only(error)[-1].strip()))
        os._exit(1)
