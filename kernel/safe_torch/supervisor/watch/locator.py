"""Finds where a running cell is, and who could release it."""

from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.base.incident import Child, Incident, Thread
from safe_torch.evidence import waits
from safe_torch.supervisor.front.ledger import Request
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.reporting.inspector import Inspector

_MOST_CHILDREN = 2
_AGENT_SECONDS = 0.5
# The innermost Python function of a pool's thread that has nothing to do, or of a progress bar's monitor.
_IDLE = (
    ("concurrent/futures/thread.py", "_worker"),
    ("multiprocessing/pool.py", "worker"),
    ("multiprocessing/pool.py", "_handle_"),
    ("multiprocessing/queues.py", "_feed"),
    ("tqdm/_monitor.py", "run"),
)
_WAYS_TO_WAIT = ("/threading.py", "/queue.py", "/selectors.py", "/multiprocessing/connection.py")


class Locator:
    def __init__(self, inspector: Inspector, pump: Callable[[], None]) -> None:
        self._inspector, self._pump = inspector, pump

    async def where_it_is(self, worker: WorkerHandle, request: Request, at_once: bool = False) -> Incident:
        """The cell's stack and those of the children that it may be waiting for, read without their noticing.

        `at_once` gives Python's frames alone, which need no unwinder. They also stand in if the unwinder fails.
        """
        self._pump()  # word of the cell's file may still be in the journal
        cell_thread = worker.thread_of(request.subshell)
        incident = Incident(
            "stall", activity="cell", cell=request.count, libraries=procfs.Maps.of(worker.pid).libraries
        )
        all_waits = waits.of_process(worker.pid, worker.gil)
        own = all_waits.get(cell_thread)
        involved = {cell_thread}
        wait = own
        while wait and wait.target and wait.target not in involved:
            involved.add(wait.target)
            wait = all_waits.get(wait.target)
        threads = [] if at_once else await self._inspector.look_at(worker.pid)
        for thread in threads or await self._inspector.python_stacks(worker, _AGENT_SECONDS):
            thread.culprit = thread.id in involved
            if wait := all_waits.get(thread.id):
                wait.note_on(thread)
            incident.threads.append(thread)
        incident.helpers = helpers_of(worker, incident.threads, cell_thread)
        for child, wait in [] if at_once else _children_of_interest(worker, own)[:_MOST_CHILDREN]:
            for thread in await self._inspector.look_at(child):
                if thread.id == child:
                    thread.process, thread.culprit = child, True
                    if wait:
                        wait.note_on(thread)
                    thread.name = status.name if (status := procfs.stat(child)) else ""
                    incident.threads.append(thread)
                    incident.child = incident.child or Child(
                        child, procfs.is_fork_of(child, worker.pid), parent_threads=len(worker.users_threads())
                    )
        self._inspector.annotate(incident.threads, worker, cell_thread)
        return incident


def helpers_of(worker: WorkerHandle, threads: list[Thread], cell_thread: int) -> int | None:
    """How many threads and processes could release a Python lock. A library's native threads do not."""
    in_python = {thread.id for thread in threads if not thread.process and any(f.python for f in thread.frames)}
    if not in_python:
        return None
    subshells = {number for number in in_python if worker.thread_names.get(number, "").startswith("subshell-")}
    children = [pid for pid in procfs.descendants(worker.pid) if not procfs.is_helper(pid)]
    return len(((in_python - worker.kernel_threads) | subshells) - {cell_thread}) + len(children)


def awaited_threads(worker: WorkerHandle, incident: Incident, joined: int | None) -> list[Thread]:
    """Those that a cell which waits for a Python lock, a future or a queue may be waiting for, the likeliest first.

    Such a lock has no owner. So unless the cell is joining one, they are all those blocked in mid-task.
    """
    others = [each for each in incident.threads if each.waits_for and not (each.culprit or each.process)]
    if joined:
        return [each for each in others if each.id == joined]
    cell = incident.culprit
    if cell is None or not (cell.wait_kind == "lock" or incident.place is None):  # with no place, it is awaiting
        return []
    busy = [each for each in others if each.id not in worker.kernel_threads and _is_at_work(each)]
    return sorted(busy, key=lambda each: (not any(frame.cell is not None for frame in each.frames), -each.id))


def _is_at_work(thread: Thread) -> bool:
    frame = next((each for each in thread.frames if each.python and not each.file.endswith(_WAYS_TO_WAIT)), None)
    return frame is not None and not any(
        frame.file.endswith(file) and frame.function.rpartition(".")[2].startswith(function) for file, function in _IDLE
    )


def _children_of_interest(worker: WorkerHandle, own: waits.Wait | None) -> list[tuple[int, waits.Wait | None]]:
    if own is None or own.kind in ("mutex", "join", "gil"):
        return []
    if own.kind == "child" and own.target:
        pids = [*reversed(procfs.descendants(own.target)), own.target]
    else:
        pids = [pid for pid in reversed(procfs.descendants(worker.pid)) if not procfs.is_helper(pid)]
    found = [
        (pid, waits.of_thread(pid, pid, procfs.thread_ids(pid), None)) for pid in pids[:32] if procfs.is_alive(pid)
    ]
    return sorted(found, key=lambda each: not _is_telling(each[1]))


def _is_telling(wait: waits.Wait | None) -> bool:
    """An idle worker waits on a queue; one that holds the others up waits on something else."""
    return wait is not None and wait.kind in ("mutex", "orphaned_mutex", "sleep", "openmp", "barrier", "full_pipe")
