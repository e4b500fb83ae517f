"""`%safe status`."""

import os
from collections.abc import Callable

from safe_torch.base.words import counted, listed, plain, size_in_words
from safe_torch.report import parts
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.snapshots.snapshot import Use
from safe_torch.supervisor.snapshots.store import SnapshotStore


class Status:
    def __init__(
        self, store: SnapshotStore, notices: Notices, error_log: str, *more_lines: Callable[[], list[str]]
    ) -> None:
        self._store, self._notices, self._error_log = store, notices, error_log
        self._sources = [self._protection, self._undo, *more_lines, self._own_errors]

    def _own_errors(self) -> list[str]:
        return (
            [f"Safe Torch has met errors of its own: see {self._error_log}"] if os.path.exists(self._error_log) else []
        )

    def show(self) -> None:
        self._notices.show([plain(line) for source in self._sources for line in source()])

    def _protection(self) -> list[str]:
        snapshot = self._store.newest
        if snapshot is None:
            return [f"Not protected: a crash would lose the variables, because {self._store.why_none}."]
        state, taken = self._store.state_of(snapshot), snapshot.taken
        as_of = f"In[{state.as_of}]" if state.as_of else "the start of the session"
        lines = [f"Protected: {counted(state.variables, 'variable')}, as of {as_of}."]
        if gap := parts.state_in_words(state)[1:]:
            lines.append(f"If it crashed now: {' '.join(gap)}")
        held = snapshot.own_memory
        lines.append(f"Cost: the last snapshot took {taken.seconds * 1000:.0f} ms, and holds {held} of its own.")
        if taken.why_threads_are_lost:
            lines.append(f"Threads would not come back after a crash: {taken.why_threads_are_lost}.")
        elif taken.lost_threads:
            lines.append(f"Threads that could not be paused, and would not come back: {listed(taken.lost_threads, 3)}.")
        if obstacle := snapshot.why_it_cannot_be_promoted:
            lines.append(f"Recovery would move the variables to a fresh process. {obstacle}.")
        if taken.gpu and taken.gpu.summary:
            lines.append(taken.gpu.summary)
        for older in self._store.kept_for(Use.GPU_COPIES) if taken.gpu and taken.gpu.left_out else ():
            if cell := older.mark.last_cell:
                lines.append(f"To keep GPU data, a move may go back to In[{cell}], whose copies are whole.")
        return lines

    def _undo(self) -> list[str]:
        if not (kept := self._store.kept_for(Use.UNDO)):
            return []
        held = size_in_words(sum(each.size or 0 for each in kept))
        return [f"Undo: {counted(len(kept), 'earlier state')} kept, in {held} so far."]
