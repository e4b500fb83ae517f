"""Finds where a running cell is, and who could release it."""

from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.base.incident import Child, Incident, Thread
from safe_torch.evidence import waits
from safe_torch.supervisor.front.ledger import Request
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.reporting.inspector import Inspector

_MOST_CHILDREN = 2


class Locator:
    def __init__(self, inspector: Inspector, pump: Callable[[], None]) -> None:
        self._inspector, self._pump = inspector, pump

    async def where_it_is(self, worker: WorkerHandle, request: Request) -> Incident:
        """The cell's stack and those of the children that it may be waiting for, read without their noticing."""
        self._pump()  # word of the cell's file may still be in the journal
        cell_thread = worker.thread_of(request.subshell)
        incident = Incident(
            "stall", activity="cell", cell=request.count, libraries=procfs.Maps.of(worker.pid).libraries
        )
        all_waits = waits.of_process(worker.pid, worker.gil)
        own = all_waits.get(cell_thread)
        involved = {cell_thread, own.target if own else None}
        for thread in await self._inspector.look_at(worker.pid):
            thread.culprit = thread.id in involved
            if wait := all_waits.get(thread.id):
                wait.note_on(thread)
            incident.threads.append(thread)
        incident.helpers = helpers_of(worker, incident.threads, cell_thread)
        for child, wait in _children_of_interest(worker, own)[:_MOST_CHILDREN]:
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
