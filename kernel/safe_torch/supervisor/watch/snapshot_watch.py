"""Has the worker replace a snapshot that was lost, and gives up on a worker that never finishes taking one."""

import asyncio
import time
from collections.abc import Callable

from safe_torch.protocol.messages import ReplaceSnapshot
from safe_torch.supervisor.lifecycle import Alarm, Lifecycle
from safe_torch.supervisor.snapshots.snapshot import Snapshot, Use
from safe_torch.supervisor.snapshots.store import SnapshotStore

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 4.0  # whatever took the last one may take the next


class SnapshotWatch:
    def __init__(
        self,
        lifecycle: Lifecycle,
        store: SnapshotStore,
        timeout: float,
        pump: Callable[[], None],
        on_failure: Callable[[Alarm], None],
    ) -> None:
        self._lifecycle, self._store, self._timeout = lifecycle, store, timeout
        self._pump, self._on_failure = pump, on_failure
        self._delay, self._last_loss = _FIRST_DELAY, 0.0

    async def look(self) -> float:
        self._pump()  # the worker does not wake us when it begins a snapshot
        worker, held = self._lifecycle.serving_worker, (self._store.current, self._store.checkpoint)
        allowed = 2 * self._timeout + 10 * max((each.taken.seconds for each in held if each), default=0)
        if worker and worker.forking_since is not None and time.monotonic() - worker.forking_since > allowed:
            self._on_failure(Alarm("deadlock", snapshot_timeout=int(allowed)))
        return 1.0

    def note_loss(self, snapshot: Snapshot, _reason: str) -> None:
        if snapshot.use is not Use.ROLLBACK:
            return
        is_repeat = time.monotonic() - self._last_loss < 2 * _LONGEST_DELAY
        self._delay = min(2 * self._delay, _LONGEST_DELAY) if is_repeat else _FIRST_DELAY
        self._last_loss = time.monotonic()
        asyncio.get_running_loop().call_later(self._delay, self._ask)

    def _ask(self) -> None:
        if worker := self._lifecycle.serving_worker:  # a new worker takes one by itself
            worker.process.send(ReplaceSnapshot())
