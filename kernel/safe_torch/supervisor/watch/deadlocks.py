"""The proofs that may end a cell unasked. Anything short of proof is a stall, and is only told.

Each proof starts from the cell's own thread: threads that deadlock beside a healthy cell do not end it.
"""

import dataclasses
import functools
from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.evidence import waits
from safe_torch.evidence.waits import Wait
from safe_torch.protocol.questions import JoinedThread, NeededWorkers
from safe_torch.supervisor.processes.worker_handle import WorkerHandle

_MOST_THREADS = 64

Chain = dict[tuple[int, int], Wait]


@dataclasses.dataclass(frozen=True)
class Proof:
    """One sample is not read in one instant. Equal samples, wake-ups included, show that nothing moved between."""

    chain: Chain
    wakeups: dict[tuple[int, int], int]


async def find(worker: WorkerHandle, cell_thread: int, children: list[int]) -> Proof | None:
    pid, threads = worker.pid, procfs.thread_ids(worker.pid)

    @functools.cache
    def wait_of(thread: int) -> Wait | None:
        # A thread that waits for the GIL wakes every few milliseconds, so it can be caught running.
        return waits.of_thread(pid, thread, threads, worker.gil) or waits.of_thread(pid, thread, threads, worker.gil)

    own = wait_of(cell_thread)
    if own is None:
        return None
    cycle = waits.chain_into_cycle(cell_thread, wait_of)
    if not cycle and worker.gil and (holder := worker.gil.holder(pid)):
        cycle = waits.chain_into_cycle(holder[0], wait_of)  # no Python will ever run again
    cycle = cycle or _into_own_mutex(worker, cell_thread, wait_of)
    may_be_joining = not cycle and own.kind == "lock" and not own.timed  # Thread.join is a lock with no owner
    if may_be_joining and any(waits.chain_into_cycle(thread, wait_of) for thread in threads[:_MOST_THREADS]):
        joined = await worker.process.ask(JoinedThread(cell_thread), 0.5)
        if joined and (rest := waits.chain_into_cycle(joined, wait_of)):
            cycle = {cell_thread: Wait("join", f"thread {joined} to end", False, joined), **rest}
    chain = {(pid, thread): wait for thread, wait in cycle.items()}
    if not chain and not own.timed:
        chain = await _through_child(worker, cell_thread, own, children)
    if not chain:
        return None
    still = [key for key, wait in chain.items() if wait.kind != "gil"]
    if any(wait.target == thread for thread, wait in cycle.items()):  # its proof rests on the others too
        still += [(pid, other) for other in worker.users_threads() if (wait := wait_of(other)) and wait.kind != "gil"]
    return Proof(chain, {key: procfs.wakeups(*key) for key in still})


def _into_own_mutex(worker: WorkerHandle, start: int, wait_of: Callable[[int], Wait | None]) -> dict[int, Wait]:
    """A thread that relocks its own mutex may be using it as a semaphore, which another thread will release. So this
    is proof only while all the others are in endless waits too, which nothing outside the process can end."""
    chain: dict[int, Wait] = {}
    thread = start
    while thread not in chain:
        wait = wait_of(thread)
        if not (wait and wait.kind in ("mutex", "join", "gil") and wait.target and not wait.timed):
            return {}
        chain[thread], thread = wait, wait.target
    for other in {worker.pid, *worker.users_threads()} - chain.keys():
        wait = wait_of(other)
        if not (wait and wait.is_private and not wait.timed) or (wait.kind == "gil" and wait.target not in chain):
            return {}
    return chain


async def _through_child(worker: WorkerHandle, cell_thread: int, own: Wait, children: list[int]) -> Chain:
    """A forked child that waits in an OpenMP barrier with no other thread: nothing can release it."""
    found = {child: waits.of_thread(child, child, procfs.thread_ids(child), None) for child in children[:_MOST_THREADS]}
    stuck = {child: wait for child, wait in found.items() if wait and wait.kind == "openmp"}
    if not stuck:
        return {}
    needed = [own.target] if own.kind == "child" else await worker.process.ask(NeededWorkers(cell_thread), 0.5)
    child = next((child for child in needed or () if child in stuck), None)
    if child is None:
        return {}
    words = own.words if own.kind == "child" else f"a result from child process {child}"
    return {(worker.pid, cell_thread): dataclasses.replace(own, words=words), (child, child): stuck[child]}
