"""Stop: first an ordinary KeyboardInterrupt, and force only at a press that comes after the offer to.

Jupyter signals the whole process group, so the worker gets each SIGINT by itself. We only count them.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from safe_torch.base.incident import Incident, State
from safe_torch.base.settings import SafeTorch
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.stop_offer import StopOffer
from safe_torch.supervisor.lifecycle import Alarm, Lifecycle
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import Hook, Tasks

_OFFER_SECONDS = 2.0
# Long enough for a KeyboardInterrupt to work after all, and for the shutdown that follows an interrupt to arrive.
_LAST_CHANCE_SECONDS = 0.5


@dataclass
class StopButton:
    settings: SafeTorch
    lifecycle: Lifecycle
    ledger: Ledger
    make_offer: Callable[[Request, State, bool], StopOffer]
    store: SnapshotStore
    tasks: Tasks
    pump: Callable[[], None]
    is_debugging: Callable[[], bool]
    where_it_is: Callable[[WorkerHandle, Request, bool], Awaitable[Incident]]
    on_failure: Callable[[Alarm], None]
    on_press: Hook[[]] = field(default_factory=Hook)

    def __post_init__(self) -> None:
        self._pressed_for: Request | None = None
        self._offer: StopOffer | None = None
        self._offering: asyncio.Task[None] | None = None
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._press)

    def is_asking(self) -> bool:
        return self._offer is not None

    def cell_arrived(self) -> None:
        if self._offer:
            self._offer.show()

    def press_by_message(self) -> None:
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGINT)
            return
        if (worker := self.lifecycle.worker) and _group_of(worker) == os.getpgrp():
            worker.process.signal(signal.SIGINT)
        self._press()

    def _press(self) -> None:
        self.on_press()
        worker, request = self.lifecycle.serving_worker, self.ledger.awaited()
        if worker and _group_of(worker) == worker.pid:  # user code called setpgrp(), so Jupyter's signal missed it
            os.killpg(worker.pid, signal.SIGINT)
        if request is None or worker is None:
            return
        if request is not self._pressed_for:
            self._forget()
            self._pressed_for = request
            request.on_end.append(lambda: self._forget() if self._pressed_for is request else None)
            self._offering = self.tasks.start(self._offer_force(worker, request))
            if self.settings.force_stop_seconds:
                self.tasks.start(self._force(request, self.settings.force_stop_seconds))
        elif self._offer and self._offer.may_be_taken:
            self.tasks.start(self._force(request, _LAST_CHANCE_SECONDS))
        elif self._offer:
            self._offer.show()  # its client may have connected again
        elif self._offering and self._offering.done():  # it failed
            self._offering = self.tasks.start(self._offer_force(worker, request))

    def _forget(self) -> None:
        offer, self._pressed_for, self._offer = self._offer, None, None
        if offer:
            offer.withdraw()

    def _is_still_stuck(self, request: Request) -> bool:
        if request is not self._pressed_for:
            return False
        if request.awaits_input or self.is_debugging() or not self.lifecycle.serving_worker:
            self._forget()
        return request is self._pressed_for

    async def _offer_force(self, worker: WorkerHandle, request: Request) -> None:
        await asyncio.sleep(_OFFER_SECONDS)
        if not self._is_still_stuck(request):
            return
        snapshot = self.store.current
        cost = self.store.state_of(snapshot) if snapshot else State("lost")
        offer = self.make_offer(request, cost, self.store.checkpoint is not None)
        offer.show()
        self._offer = offer
        for at_once in (True, False) if self.settings.use_proc else ():
            incident = await self.where_it_is(worker, request, at_once)
            if offer is not self._offer:
                return
            if incident.threads:
                offer.show(incident)

    async def _force(self, request: Request, delay: float) -> None:
        await asyncio.sleep(delay)
        self.pump()
        if self._is_still_stuck(request):
            self._forget()
            self.on_failure(Alarm("forced_stop"))


def _group_of(worker: WorkerHandle) -> int | None:
    with contextlib.suppress(ProcessLookupError):
        return None if worker.process.exited.done() else os.getpgid(worker.pid)
    return None
