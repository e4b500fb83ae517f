"""The child processes of a worker that is gone. They are the supervisor's now."""

import os
from collections.abc import Callable, Collection

from safe_torch.base import procfs
from safe_torch.base.incident import Kind
from safe_torch.evidence import waits
from safe_torch.protocol.files import Children
from safe_torch.supervisor.processes.process import Reaper, end_all, is_in_our_group
from safe_torch.supervisor.snapshots.snapshot import Snapshot

_HOLDS_THE_GPU = ", and keeps GPU memory until it ends"


class Orphans:
    def __init__(self, reaper: Reaper, use_proc: bool) -> None:
        self._reaper, self._use_proc = reaper, use_proc
        self._mentioned: set[int] = set()
        self._spared: set[int] = set()

    async def end_those_after(self, snapshot: Snapshot, kind: Kind) -> None:
        """A job in a group of its own was meant to run on. But a cell that we had to end may have been stuck on it."""
        was_ended_by_us = kind not in ("crash", "exit")
        newer = set(filter(snapshot.is_older_than, self._all()))
        await self._end(lambda pid: pid in newer and (was_ended_by_us or is_in_our_group(pid)))

    async def end_as_a_restart_would(self) -> None:
        await self._end(is_in_our_group)

    def spare_the_busy(self, pool_workers: list[int]) -> list[int]:
        """Of a healthy worker that is about to make way: one in the middle of a job runs on. Returns the others."""
        self._spared = set(filter(_is_busy, pool_workers))
        return [pid for pid in pool_workers if pid not in self._spared]

    async def reap(
        self, children: Children, idle_workers: Collection[int], device_files: Collection[str] = (), successor: int = 0
    ) -> list[str]:
        """Ends pool workers. Any other may be doing healthy work, so it runs on; returns words for each."""
        await self._end(({*children.to_end, *idle_workers} - self._spared).__contains__, grace=0)
        known = self._mentioned | set(children.accounted_for)
        self._mentioned = set(self._all(successor))
        holders = {pid for pid in self._mentioned if device_files and _has_open(pid, device_files)}
        return [
            f"child process {pid} ({status.name}; it runs on by itself{_HOLDS_THE_GPU if pid in holders else ''})"
            for pid in (self._mentioned - known) | holders
            if not procfs.is_helper(pid) and (status := procfs.stat(pid)) and not status.is_exiting
        ]

    async def _end(self, is_doomed: Callable[[int], bool], grace: float = 0.3) -> None:
        doomed = list(filter(is_doomed, self._all()))
        await end_all([*doomed, *(pid for child in doomed for pid in procfs.descendants(child))], grace)

    def _all(self, successor: int = 0) -> list[int]:
        """What is younger than the new worker is its first snapshot, which has yet to report in."""
        found = [pid for pid in procfs.children(os.getpid()) if pid not in self._reaper.ours] if self._use_proc else []
        return [pid for pid in found if not procfs.is_younger(pid, than=successor)]


def _is_busy(pid: int) -> bool:
    wait = waits.of_thread(pid, pid, procfs.thread_ids(pid), None)
    return wait is None or wait.kind in ("sleep", "child", "socket")


def _has_open(child: int, files: Collection[str]) -> bool:
    """It or any process below it."""
    return any(not procfs.open_files(pid).isdisjoint(files) for pid in (child, *procfs.descendants(child)))
