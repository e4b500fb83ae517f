"""What a failure, and those before it, say against the snapshot: which threads to leave out, and when to give it up."""

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.protocol.messages import Blame
from safe_torch.supervisor.snapshots.snapshot import Snapshot

_MOST_DEATHS_IN_A_ROW = 3


class Suspicions:
    def __init__(self) -> None:
        self._heap_was_corrupt = False
        self._idle_deaths = self._count_at_death = 0
        self._clocks_at_death: dict[int, int | None] = {}

    @property
    def is_hopeless(self) -> bool:
        return self._idle_deaths > _MOST_DEATHS_IN_A_ROW

    def note_threads(self, pid: int, snapshot: Snapshot | None) -> None:
        """Before the failed worker is stopped, which wakes them all."""
        threads = snapshot.taken.thread_clocks if snapshot else ()
        self._clocks_at_death = {number: procfs.cpu_time(pid, number) for number in threads}

    def note_death(self, incident: Incident, next_count: int) -> None:
        """A timer that crashes is in the snapshot too, and would fire again after every rollback."""
        is_idle, has_run_a_cell = incident.activity == "idle", next_count != self._count_at_death
        self._count_at_death = next_count
        if has_run_a_cell or not is_idle or self.is_hopeless:
            self._idle_deaths = 0
        if is_idle:
            self._idle_deaths += 1

    def note_new_process(self) -> None:
        self._heap_was_corrupt = False

    def blame(self, snapshot: Snapshot, incident: Incident) -> Blame:
        culprit, was_idle = incident.culprit, incident.activity == "idle"
        if culprit and incident.kind in ("crash", "exit", "forced_stop"):
            snapshot.culprits += [thread.id for thread in incident.threads if thread.culprit]
        on_main_thread = culprit is not None and culprit.runs_cell and incident.fault is not None
        then, now = snapshot.taken.thread_clocks, self._clocks_at_death
        return Blame(
            snapshot.culprits,
            was_idle,
            suspects_background_work=was_idle and (on_main_thread or self._idle_deaths > 1),
            unmoved_threads=[number for number, used in then.items() if used is not None and used == now.get(number)],
            knows_what_ran=any(now.values()),
        )

    def reason_to_move(self, incident: Incident) -> str:
        from safe_torch.diagnosis import is_heap_corruption

        if is_heap_corruption(incident):
            if self._heap_was_corrupt:
                return "Heap corruption came back after a rollback, so the old heap cannot be trusted"
            self._heap_was_corrupt = True
        return ""
