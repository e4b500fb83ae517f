"""The switches that a cell asks for: refresh, rescue and undo. Each picks a snapshot and has its words."""

import time
from dataclasses import dataclass

from safe_torch.base.incident import State
from safe_torch.base.words import cells_in_words, listed, plain
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.protocol.messages import Blame, SwitchReady
from safe_torch.report import parts, text
from safe_torch.supervisor.front.answers import Answers
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.offer import RescueOffer
from safe_torch.supervisor.recovery.routes import Circumstances, Route, Routes, SwitchFailed
from safe_torch.supervisor.recovery.switch import SwitchProgress
from safe_torch.supervisor.recovery.written_files import changed_since
from safe_torch.supervisor.snapshots.snapshot import Snapshot
from safe_torch.supervisor.snapshots.timeline import Timeline

_UNCHANGED = "The kernel and its variables are as they were."


class _Declined(Exception):
    """Its text is all that the cell shows."""


@dataclass
class RequestedSwitches:
    routes: Routes
    timeline: Timeline
    notebook: Notebook
    offer: RescueOffer
    answers: Answers

    def __post_init__(self) -> None:
        self._store = self.routes.store

    async def run(self, request: SwitchReady, old: WorkerHandle, progress: SwitchProgress) -> None:
        await self._store.wait_for_pending()
        self._request, self._old, self._progress = request, old, progress
        actions = {
            "refresh": self._refresh,
            "rescue": self._rescue,
            "rescue --at-crash": self._rescue,
            "undo": self._undo,
        }
        action = actions[request.action]
        if request.action == "refresh" and self.offer.has_the_last_whole_gpu_copies:
            action = self._rescue
        try:
            lines = await action()
        except _Declined as refusal:
            lines = [plain(str(refusal))]
        except SwitchFailed as failure:
            lines = await self._after_failure(failure)
        assert progress.outcome
        has_new_worker = progress.outcome.worker is not old
        if not has_new_worker and not self._store.is_on:
            self._store.drop(self._store.current, self._store.why_none)
        self.answers.after_withheld_cell(lines, has_new_worker)

    async def _after_failure(self, failure: SwitchFailed) -> list[str]:
        name = self._request.action.split()[0]
        if not self._old.process.exited.done():
            opening = "Nothing was moved" if name == "refresh" else f"The {name} failed"
            return [plain(f"{opening}: {failure}. {_UNCHANGED}")]
        await self.routes.workers.end_all_but()  # the old one had already made way
        _, state = self._progress.outcome = await self.routes.roll_back()
        return [plain(f"The {'move' if name == 'refresh' else name} failed: {failure}."), *text.state_lines(state)]

    async def _refresh(self) -> list[str]:
        store, snapshot = self._store, self._store.current
        obstacle = self._request.why_no_snapshot or store.why_behind or ("" if snapshot else store.why_none)
        if snapshot and not obstacle and store.state_of(snapshot).lost_cells:
            obstacle = "the snapshot lacks the latest cells"
        if obstacle or snapshot is None:
            raise _Declined(f"Nothing was moved: {obstacle}. {_UNCHANGED}")
        _, state = self._progress.outcome = await self.routes.switch_to(
            snapshot, [Route.MOVE], Circumstances(old=self._old)
        )
        return text.state_lines(state)

    async def _rescue(self) -> list[str]:
        snapshot = self.offer.for_a_rescue(at_crash=self._request.action == "rescue --at-crash")
        if isinstance(snapshot, str):
            raise _Declined(f"Nothing was rescued: {snapshot}.")
        self._refuse_if_a_subshell_is_busy()
        began = time.time() - (time.monotonic() - snapshot.time) if snapshot.kind == "failure" else snapshot.taken.began
        newer = await changed_since(began, self._old, self.notebook, "Files that changed after that are not set back")
        rescued = snapshot.cell.count if snapshot.cell else None
        discarded = [count for count in self.timeline.undoable_since(snapshot.mark) if count != rescued]
        state = await self._go_back(snapshot, Circumstances("rescue", Blame(snapshot.culprits), self._old))
        sentences, next_steps = self.offer.use_up(snapshot, has_frames=state.outcome == "restored")
        if discarded:
            sentences.append(f"The effects of {cells_in_words(discarded)}, which ran since, were discarded.")
        return _state_lines(sentences, state, newer) + next_steps

    async def _undo(self) -> list[str]:
        cell, snapshot = self.timeline.now.undoable_cell, self._store.before_last_cell()
        if cell is None:
            raise _Declined("There is no cell to undo.")
        if isinstance(snapshot, str):
            raise _Declined(f"In[{cell}] cannot be undone: {snapshot}.")
        if (gpu := snapshot.taken.gpu) and gpu.left_out:
            raise _Declined(
                f"In[{cell}] cannot be undone: there was no copy of the GPU's data in {listed(gpu.left_out)}."
            )
        self._refuse_if_a_subshell_is_busy()
        changed = await changed_since(
            snapshot.taken.began, self._old, self.notebook, "Files that changed stay as they are"
        )
        self._old.files.look(self._old.pid)
        self._store.note_files_at_exit(OpenFilesAtExit(self._old.files.written, time.time()))
        state = await self._go_back(
            snapshot, Circumstances("undo", old=self._old), ends_old_first=not self._store.is_behind
        )
        sentences = [f"In[{cell}] is undone: your variables are as they were before it.", *self.offer.note_undo(cell)]
        return _state_lines(sentences, state, changed)

    async def _go_back(self, snapshot: Snapshot, how: Circumstances, ends_old_first: bool = False) -> State:
        """Ending the old worker first frees its locks and ports, as a crash would."""
        how = how._replace(idle_workers=self.routes.orphans.spare_the_busy(self._request.pool_workers))
        reason_to_move = snapshot.why_it_cannot_be_promoted
        if ends_old_first and not reason_to_move:
            await self._old.end()
            how = how._replace(old=None)
        route = Route.MOVE if reason_to_move else Route.PROMOTE
        _, state = self._progress.outcome = await self.routes.switch_to(snapshot, [route], how)
        if reason_to_move and snapshot.kind != "failure":
            state.notes.insert(0, f"{reason_to_move}, so the variables have moved.")
        running = set(snapshot.taken.threads) if route is Route.PROMOTE else set()
        if ended := [f'"{name}"' for name in self._request.threads if name not in running]:
            state.notes.append(f"Threads that have ended with the old process: {listed(ended, 3)}.")
        return state

    def _refuse_if_a_subshell_is_busy(self) -> None:
        if self.answers.has_cell_in_a_subshell():
            name = self._request.action.split()[0]
            raise _Declined(f"Nothing was changed: a cell is running in a subshell, and the {name} would end it.")


def _state_lines(sentences: list[str], state: State, files: list[str]) -> list[str]:
    state.notes += files
    return text.labelled_state([*map(plain, sentences), *parts.state_in_words(state)[1:]])
