"""Names the files that changed while the failed cell ran, since a rollback leaves them newer than the variables.

Watching a cell's writes would cost every healthy one. So this looks afterwards, briefly, at the times of the files in
the working folder and in the places that the notebook names. That shows when a file changed, not who changed it.
"""

import asyncio
import re
from collections.abc import Sequence

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.base.linux import FILE_CLOCK_LAG
from safe_torch.base.words import listed
from safe_torch.protocol.questions import PathsInVariables
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.file_search import Search
from safe_torch.supervisor.snapshots.snapshot import Snapshot

_STRING = re.compile(r"""(['"])([^'"\n]{1,300})\1""")
_SECONDS_DURING_RECOVERY, _SECONDS_AFTER = 0.1, 0.03
_MOST_CHARACTERS = 100_000
_MOST_NAMED = 4


class WrittenFiles:
    """The search begins at once, and runs while the successor starts."""

    def __init__(self, worker: WorkerHandle, snapshot: Snapshot | None, notebook: Notebook, incident: Incident) -> None:
        self._search: Search | None = None
        if snapshot is None or (cell := notebook.last_begun) is None or incident.activity != "cell":
            return
        earlier = notebook.cells_after(snapshot.mark.last_cell)
        self._covers_earlier_cells = any(count != cell.number for count, _ in earlier)
        since = snapshot.taken.began
        if not self._covers_earlier_cells:  # the user may have edited files for hours after the snapshot
            since = max(since, cell.arrived - FILE_CLOCK_LAG)
        strings = _strings_in(notebook, first=str(cell.content.get("code", "")))
        folder = worker.files.folder or procfs.working_folder(snapshot.process.pid)
        self._search = Search(folder, since, worker.files.written or [])
        self._looking = asyncio.create_task(self._search.look(strings, _SECONDS_DURING_RECOVERY))

    async def sentences(self, successor: WorkerHandle) -> list[str]:
        if self._search is None:
            return []
        await self._looking
        if paths := await successor.process.ask(PathsInVariables(), 0.5):
            await self._search.look(paths, _SECONDS_AFTER)
        period = "since then" if self._covers_earlier_cells else "while the cell ran"
        return _sentences(f"Files that changed {period} stay as they are", self._search, successor.files_set_back)


async def changed_since(since: float, worker: WorkerHandle, notebook: Notebook, opening: str) -> list[str]:
    """For a rescue, whose worker is at hand."""
    search = Search(procfs.working_folder(worker.pid), since - FILE_CLOCK_LAG, [])
    paths = await worker.process.ask(PathsInVariables(), 0.5) or []
    await search.look([*paths, *_strings_in(notebook)], _SECONDS_DURING_RECOVERY)
    return _sentences(opening, search)


def _strings_in(notebook: Notebook, first: str = "") -> list[str]:
    sources = "\n".join([first, *(code for _, code in reversed(notebook.cells_after(None)))])
    return list(dict.fromkeys(match[2] for match in _STRING.finditer(sources[:_MOST_CHARACTERS])))


def _sentences(opening: str, search: Search, set_back: Sequence[str] = ()) -> list[str]:
    perhaps_more = "" if search.is_whole else ", and perhaps others"
    return [f"{opening}: {listed(names, _MOST_NAMED)}{perhaps_more}."] if (names := search.found(set_back)) else []
