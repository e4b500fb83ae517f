"""A search, bounded in time, for the files that changed since some moment."""

import asyncio
import contextlib
import heapq
import os
import re
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator

from safe_torch.base import procfs
from safe_torch.protocol.files import OpenFile, open_for_writing

_NOT_THE_USERS = re.compile(
    r"^\.|^__pycache__$|^history\.sqlite|^report-\d{8}T|\.(ipynb|lock)$|-(wal|shm|journal)$"
    r"|^_.*\.(set-aside|restored|from-byte)[-\d]*$"  # which a recovery made, and names itself
)
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/memfd:")
_MOST_ENTRIES = 5000  # of one folder, so that a huge one leaves time for the others
_GRACE_SECONDS = 0.05


class Search:
    def __init__(self, folder: str, since: float, open_files: list[OpenFile]) -> None:
        self._folder, self._since, self._until = folder, since, time.time()
        self._found = {file.path: file.changed for file in open_files if file.changed >= since and _is_users(file.path)}
        self._were_open = set(self._found)
        self._visited: set[str] = set()
        self.is_whole = True

    async def look(self, places: Iterable[str], seconds: float) -> None:
        """On a thread that nothing waits for long: a network file system may never answer."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def run() -> None:
            try:
                self._look(places, time.monotonic() + seconds)
            finally:
                with contextlib.suppress(RuntimeError):  # the kernel has shut down
                    loop.call_soon_threadsafe(done.set)

        threading.Thread(target=run, daemon=True).start()
        try:
            await asyncio.wait_for(done.wait(), seconds + _GRACE_SECONDS)
        except TimeoutError:
            self.is_whole = False

    def found(self, leaving_out: Collection[str] = ()) -> list[str]:
        """The latest first, and relative to the working folder."""
        servers_logs = {procfs.descriptor_target(os.getpid(), number) for number in (1, 2)}  # we inherit them
        unwanted = {*servers_logs, *leaving_out}
        found = {path: changed for path, changed in dict(self._found).items() if path not in unwanted}
        return [path.removeprefix(self._folder + "/") for path in sorted(found, key=lambda path: -found[path])]

    def _look(self, places: Iterable[str], deadline: float) -> None:
        # Folders that have just changed come first, and then the shallow ones.
        folders = [(False, 0, self._folder)]
        halfway = (time.monotonic() + deadline) / 2
        for place in places:
            if time.monotonic() > halfway:
                self.is_whole = False
                break
            with contextlib.suppress(OSError, ValueError):
                fixed, *template = re.split(r"[{%]", place, maxsplit=1)
                path = os.path.join(self._folder, os.path.expanduser(os.path.dirname(fixed) if template else fixed))
                if (path := os.path.normpath(path)).strip("/") and not (path + "/").startswith(_SYSTEM):
                    self._note(path, os.stat(path), 1, folders)
        while folders and time.monotonic() < deadline:
            _, depth, folder = heapq.heappop(folders)
            if folder not in self._visited:
                self._visited.add(folder)
                self._list(folder, depth, folders, deadline)
        if any(folder not in self._visited for _, _, folder in folders):
            self.is_whole = False
        if self._found.keys() - self._were_open:
            for path in _written_by_others(deadline + _GRACE_SECONDS / 2):
                if path not in self._were_open:
                    self._found.pop(path, None)

    def _list(self, folder: str, depth: int, folders: list[tuple[bool, int, str]], deadline: float) -> None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for count, entry in enumerate(entries):
                if count >= _MOST_ENTRIES or time.monotonic() > deadline:
                    self.is_whole = False
                    break
                if not _NOT_THE_USERS.search(entry.name):
                    with contextlib.suppress(OSError):
                        self._note(entry.path, entry.stat(follow_symlinks=False), depth + 1, folders)

    def _note(self, path: str, status: os.stat_result, depth: int, folders: list[tuple[bool, int, str]]) -> None:
        if stat.S_ISDIR(status.st_mode):
            if not status.st_mode & stat.S_ISVTX:  # one such as /tmp is everybody's
                heapq.heappush(folders, (status.st_ctime < self._since, depth, path))
        elif stat.S_ISREG(status.st_mode) and self._since <= status.st_ctime <= self._until:
            self._found[path] = status.st_ctime


def _is_users(path: str) -> bool:
    is_hidden = "/." in path or _NOT_THE_USERS.search(os.path.basename(path))
    return not (is_hidden or path.startswith(_SYSTEM) or path.endswith(" (deleted)"))


def _written_by_others(deadline: float) -> Iterator[str]:
    """The files that processes outside the kernel have open for writing. Such a file is theirs."""
    ours = set(procfs.descendants(os.getpid()))
    return (path for pid, _, path in open_for_writing(deadline) if pid not in ours)
