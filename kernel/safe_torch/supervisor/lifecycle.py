"""The supervisor's phases, as a table with no I/O, and the worker that it listens to.

Rules:
- Requests reach a worker only while SERVING. In any other phase they wait in the ledger.
- A worker's death counts only while SERVING. While STARTING or RECOVERING, whoever awaits that worker handles it.
- BROKEN has no worker. One is started only when a cell asks for it, so there is no restart storm.
- CLOSING is final. Work that was under way may still report in, and changes nothing.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from safe_torch.base.incident import Kind
from safe_torch.evidence.waits import Wait
from safe_torch.supervisor.processes.worker_handle import WorkerHandle


class Phase(Enum):
    STARTING = auto()
    SERVING = auto()
    RECOVERING = auto()
    BROKEN = auto()
    CLOSING = auto()


class Trigger(Enum):
    WORKER_READY = auto()
    GAVE_UP = auto()
    FRESH_WORKER_NEEDED = auto()
    REPLACEMENT_BEGUN = auto()
    CLOSE = auto()


TRANSITIONS = {
    (Phase.STARTING, Trigger.WORKER_READY): Phase.SERVING,
    (Phase.RECOVERING, Trigger.WORKER_READY): Phase.SERVING,
    (Phase.SERVING, Trigger.REPLACEMENT_BEGUN): Phase.RECOVERING,
    (Phase.STARTING, Trigger.FRESH_WORKER_NEEDED): Phase.STARTING,
    (Phase.RECOVERING, Trigger.FRESH_WORKER_NEEDED): Phase.STARTING,
    (Phase.BROKEN, Trigger.FRESH_WORKER_NEEDED): Phase.STARTING,
    **{(phase, Trigger.GAVE_UP): Phase.BROKEN for phase in Phase},
    **{(phase, Trigger.CLOSE): Phase.CLOSING for phase in Phase},
    **{(Phase.CLOSING, trigger): Phase.CLOSING for trigger in Trigger},
}


class IllegalTransition(RuntimeError):
    pass


@dataclass(frozen=True)
class Alarm:
    """A watch's word that the worker has died, or must."""

    kind: Kind
    waits: dict[tuple[int, int], Wait] = field(default_factory=dict)  # what each stuck (process, thread) waits for
    snapshot_timeout: int | None = None  # seconds, when all that is known is that a snapshot took longer


class Lifecycle:
    def __init__(self) -> None:
        self.phase = Phase.STARTING
        self.worker: WorkerHandle | None = None

    @property
    def serving_worker(self) -> WorkerHandle | None:
        return self.worker if self.phase is Phase.SERVING else None

    def advance(self, trigger: Trigger) -> None:
        try:
            self.phase = TRANSITIONS[self.phase, trigger]
        except KeyError:
            raise IllegalTransition(f"{trigger.name} cannot happen while {self.phase.name}") from None
