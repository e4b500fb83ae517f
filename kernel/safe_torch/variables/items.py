"""Sends things one by one, so that one that fails costs only itself. An item is a call for the receiver to make.

Between items, the pickler's memo and the unpickler's list the same objects, and all of them arrived whole. One memo
serves every item, which is what keeps aliases. An item that fails on either side leaves half-built objects in it, so
both sides then cut their memo back to where that item began. What it shared with later items is simply sent again.
"""

import builtins
import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safe_torch.variables.packing import Packing
from safe_torch.variables.parcels import Outbox, Recipe
from safe_torch.variables.pickler import MovePickler
from safe_torch.variables.reasons import reason_for
from safe_torch.variables.steps import Step
from safe_torch.variables.wire import Packet, Wire

_REHEARSED_BYTES = 1 << 16

Call = tuple[Callable[..., object], tuple[Any, ...]]


@dataclass
class Verdict:
    reason: str = ""  # why it did not arrive
    missed_a_global: bool = False


class ItemSender:
    def __init__(self, wire: Wire, packing: Packing, shared: list[Any]) -> None:
        """The receiver starts its memo with its own version of each of the `shared` containers."""
        self._wire, self._packing = wire, packing
        self._pickler = MovePickler(packing, [*stand_ins(packing), *shared])
        self._shared = set(map(id, shared))
        self._rehearses = False

    def send(self, step: Step, call: Call) -> Verdict:
        self._wire.work_on(step)
        # Rewinding takes as long as the memo is large, so after one failure most others are found beforehand.
        if self._rehearses and (reason := rehearsal_failure(self._wire, self._packing, call)):
            return Verdict(reason)
        self._packing.remarks.clear()
        self._packing.finalizers.clear()
        self._wire.send_message(Packet.BEGIN, step)
        marker: list[None] = []
        reason = _pickling_failure(self._wire, self._pickler, (marker, call))
        self._wire.send_message(Packet.END, None)
        _, (loading_reason, missed_a_global) = self._wire.receive_message()
        if not (reason or loading_reason):
            return Verdict()
        known = self._pickler.known_before(marker)
        self._wire.send_message(Packet.REWIND, len(known))
        self._pickler, self._rehearses = MovePickler(self._packing, known), True
        return Verdict(reason or loading_reason, missed_a_global and not reason)

    def stop_sharing(self, container: Any) -> None:
        """From now on it is sent as a copy."""
        if id(container) in self._shared:
            self._shared.remove(id(container))
            memo = self._pickler.memo.copy()
            known = sorted(memo.values(), key=lambda entry: entry[0])
            self._pickler = MovePickler(self._packing, [object() if it is container else it for _, it in known])


def rehearsal_failure(wire: Wire, packing: Packing, value: Any) -> str:
    """Why the first part of it cannot be pickled, if so. Nothing is sent."""
    packing = dataclasses.replace(packing, outbox=_RehearsalOutbox(), remarks=[], finalizers=[])
    return _pickling_failure(wire, _RehearsalPickler(packing, stand_ins(packing)), value)


def _pickling_failure(wire: Wire, pickler: MovePickler, value: Any) -> str:
    try:
        pickler.dump(value)
    except _RehearsalOver:
        return ""
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A `__reduce__` may call `exit`, and a Rust panic is no Exception.
        wire.check()
        return reason_for(error, "pickling it")
    return ""


def stand_ins(packing: Packing) -> list[Any]:
    """Never sent: the receiver starts its memo with its own versions, in the same order."""
    own = [packing.outbox, packing.placement, packing.surveyed, packing.postponed]
    return [packing.namespace, *own, vars(builtins), sys.modules, sys.path]


class _RehearsalOver(BaseException):
    """Enough was pickled without trouble."""


class _RehearsalPickler(MovePickler):
    def persistent_id(self, value: Any) -> int | None:
        """In place of a memo that starts with the shared containers, which would take too long to fill."""
        return 0 if id(value) in self.packing.named_containers else self.packing.counterpart_of(value)


class _RehearsalOutbox(Outbox):
    def __init__(self) -> None:
        self._room = _REHEARSED_BYTES

    def write(self, data: Any) -> None:
        self._spend(memoryview(data).nbytes)

    def post(self, recipe: Recipe, contents: memoryview | None = None) -> None:
        self._spend(_REHEARSED_BYTES // 8)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room <= 0:
            raise _RehearsalOver
