"""Looks at a running cell once a second: ends a proven deadlock, and explains a stall."""

import time
from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.lifecycle import Alarm, Lifecycle
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.watch import deadlocks
from safe_torch.supervisor.watch.stalls import StallWatch

_SHARE_OF_A_CORE = 0.004
_EQUAL_SAMPLES = 3


class HangWatch:
    def __init__(
        self, lifecycle: Lifecycle, ledger: Ledger, stalls: StallWatch, on_failure: Callable[[Alarm], None]
    ) -> None:
        self._lifecycle, self._ledger, self._stalls, self._on_failure = lifecycle, ledger, stalls, on_failure
        self._request: Request | None = None
        self._proofs: list[deadlocks.Proof] = []

    async def look(self) -> float:
        worker, request = self._lifecycle.serving_worker, self._ledger.awaited()
        if not (worker and request):
            return 1.0
        started = time.thread_time()
        children = procfs.descendants(worker.pid)
        pause = min(max(1.0, 3 * (time.thread_time() - started) / _SHARE_OF_A_CORE), 10.0)
        await self._look_at(worker, request, children)
        return pause

    async def _look_at(self, worker: WorkerHandle, request: Request, children: list[int]) -> None:
        if request is not self._request:
            self._request, self._proofs = request, []
        proof = await deadlocks.find(worker, worker.thread_of(request.subshell), children)
        self._proofs = [*(earlier for earlier in self._proofs if earlier == proof), proof] if proof else []
        if worker is not self._lifecycle.serving_worker:
            return
        if proof and len(self._proofs) >= _EQUAL_SAMPLES:
            self._on_failure(Alarm("deadlock", proof.chain))
        elif request.is_cell and request.started:
            await self._stalls.sample(worker, request, children)
