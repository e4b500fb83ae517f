"""From a snapshot to a new worker. A rollback, a refresh, a rescue and an undo are each one call of `switch_to`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from safe_torch.base.incident import State
from safe_torch.base.words import listed
from safe_torch.protocol.messages import Blame, CloseFiles, Occasion
from safe_torch.supervisor.processes.process import why_it_failed
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.move import Move
from safe_torch.supervisor.recovery.orphans import Orphans
from safe_torch.supervisor.recovery.workers import Workers
from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import Hook


class Route(Enum):
    PROMOTE = "Rolling back"
    MOVE = "Moving to a fresh process"


class Outcome(NamedTuple):
    worker: WorkerHandle | None  # None means that a fresh one is needed; the report need not wait for it
    state: State


class Circumstances(NamedTuple):
    occasion: Occasion = "failure"
    blame: Blame = Blame()
    old: WorkerHandle | None = None  # a healthy worker, which is ended only once its successor is ready
    idle_workers: Sequence[int] = ()  # of its pools, which nothing would end otherwise


class SwitchFailed(Exception):
    def __init__(self, reasons: dict[Route, str]) -> None:
        super().__init__("; ".join(reasons.values()))
        self.sentences = _sentences(reasons)


@dataclass
class Routes:
    store: SnapshotStore
    workers: Workers
    move: Move
    orphans: Orphans

    def __post_init__(self) -> None:
        self.on_new_process: Hook[[]] = Hook()  # the next worker shares no memory with the last

    async def switch_to(self, snapshot: Snapshot, routes: Sequence[Route], how: Circumstances) -> Outcome:
        """By the first route that works. If none does, the old worker is as it was, unless it has ended."""
        failures: dict[Route, str] = {}
        for route in routes:
            try:
                if route is Route.PROMOTE:
                    outcome = await self._promote(snapshot, how)
                else:
                    outcome = await self._move(snapshot, how, can_be_cancelled=not failures)
            except Exception as error:
                failures[route] = why_it_failed(error)
                await self.workers.end_all_but(how.old)
            else:
                outcome.state.notes += _sentences(failures)
                return outcome
        raise SwitchFailed(failures)

    async def roll_back(self, blame: Blame | None = None, reason_to_move: str = "") -> Outcome:
        """With no worker left: by any route, else from an older snapshot, or else to no state at all."""
        snapshot = await self.store.wait_for_pending()
        if snapshot is None:
            return await self._give_up(f"They could not be kept because {self.store.why_none}.")
        reason_to_move = reason_to_move or snapshot.why_it_cannot_be_promoted
        routes = (Route.MOVE, Route.PROMOTE) if reason_to_move else (Route.PROMOTE, Route.MOVE)
        try:
            worker, state = await self.switch_to(snapshot, routes, Circumstances(blame=blame or Blame()))
        except SwitchFailed as failure:
            if snapshot.parent:  # one that was kept for undo is better than nothing
                self.store.drop(snapshot, f"it could not be used ({failure})")
                return await self.roll_back(blame, reason_to_move)
            return await self._give_up(*failure.sentences)
        if reason_to_move and state.outcome == "restored":
            state.notes.append(f"{reason_to_move}, so expect trouble until %safe refresh or a restart.")
        elif reason_to_move:
            state.notes.append(f"{reason_to_move}.")
        return Outcome(worker, state)

    def forget_state(self) -> None:
        self.store.start_afresh()
        self.on_new_process()

    async def _give_up(self, *notes: str) -> Outcome:
        await self.orphans.end_as_a_restart_would()
        self.forget_state()
        return Outcome(None, State("lost", notes=list(notes)))

    async def _promote(self, snapshot: Snapshot, how: Circumstances) -> Outcome:
        state = self._state_of(snapshot, how)
        worker, ready = await self.workers.promote(snapshot, how.blame, how.occasion, how.old)
        if how.old:
            worker.files.look(worker.pid)
            inherited = CloseFiles([each.inode for each in worker.files.written or ()])
            await how.old.see_off(inherited if how.occasion == "rescue" else None, self.move.timeout)
        state.not_restored += ready.not_restored + await self.orphans.reap(
            ready.children, how.idle_workers, successor=worker.pid
        )
        state.notes += ready.notes
        self.store.switched_to(snapshot, has_moved=False)
        return Outcome(worker, state)

    async def _move(self, snapshot: Snapshot, how: Circumstances, can_be_cancelled: bool) -> Outcome:
        source, note = self._with_most_gpu_data(snapshot, how)
        state = self._state_of(source, how)
        state.notes += note
        worker = await self.move.run(source, state, how.old, how.idle_workers, can_be_cancelled)
        self.store.switched_to(source, has_moved=True)
        self.on_new_process()
        return Outcome(worker, state)

    def _state_of(self, snapshot: Snapshot, how: Circumstances) -> State:
        """A rescue and an undo lose cells on purpose, and have their own words for that."""
        if how.occasion == "failure":
            return self.store.state_of(snapshot)
        return State("restored", snapshot.mark.last_cell, len(snapshot.taken.variables))

    def _with_most_gpu_data(self, snapshot: Snapshot, how: Circumstances) -> tuple[Snapshot, list[str]]:
        """An older one is chosen only if that saves a variable which the device can no longer give."""
        gpu = snapshot.taken.gpu
        if gpu is None or snapshot is not self.store.current or (how.old and not gpu.failure):
            return snapshot, []
        for older in self.store.kept_for(Use.GPU_COPIES):
            whole = set(older.taken.variables) - set(older.taken.gpu.left_out if older.taken.gpu else ())
            if saved := [name for name in gpu.left_out if name in whole]:
                why = "the GPU failed" if gpu.failure else "there was no time to finish the next copies"
                return older, [
                    f"That is the last snapshot with whole copies of the GPU's data ({listed(saved, 3)}): {why}."
                ]
        return snapshot, []


def _sentences(failures: dict[Route, str]) -> list[str]:
    return [f"{route.value} failed: {reason}." for route, reason in failures.items()]
