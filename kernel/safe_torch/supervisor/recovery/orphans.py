"""The child processes of a worker that is gone. They are the supervisor's now."""

import os
from collections.abc import Callable, Collection

from safe_torch.base import procfs
from safe_torch.base.incident import Kind
from safe_torch.protocol.files import Children
from safe_torch.supervisor.processes.process import Reaper, end_all, is_in_our_group
from safe_torch.supervisor.processes.snapshot_store import Snapshot

_HOLDS_THE_GPU = ", and keeps GPU memory until it ends"


class Orphans:
    def __init__(self, reaper: Reaper, use_proc: bool) -> None:
        self._reaper, self._use_proc = reaper, use_proc
        self._mentioned: set[int] = set()

    async def end_those_after(self, snapshot: Snapshot, kind: Kind, successor: int = 0) -> None:
        """A job in a group of its own was meant to run on. But a cell that we had to end may have been stuck on it."""
        was_ended_by_us = kind not in ("crash", "exit")
        newer = set(filter(snapshot.is_older_than, self._all(successor)))
        await self._end(lambda pid: pid in newer and (was_ended_by_us or is_in_our_group(pid)))

    async def end_as_a_restart_would(self) -> None:
        await self._end(is_in_our_group)

    async def settle(self, children: Children, device_files: Collection[str] = (), successor: int = 0) -> list[str]:
        """Ends pool workers. Any other may be doing healthy work, so it runs on; returns words for each."""
        await self._end(set(children.to_end).__contains__, grace=0)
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


def _has_open(child: int, files: Collection[str]) -> bool:
    """It or any process below it."""
    return any(not procfs.open_files(pid).isdisjoint(files) for pid in (child, *procfs.descendants(child)))
