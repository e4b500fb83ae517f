"""The fresh process's end of a live move."""

import contextlib
import socket
from collections.abc import Hashable
from typing import Any

from safe_torch.live_move.conversation import Conversation, Round, RoundResult, Summary
from safe_torch.live_move.host import Host
from safe_torch.live_move.library_stage import LibraryReceiver
from safe_torch.protocol.steps import BETWEEN_STEPS, Report, Step, StepReporter
from safe_torch.variables.gpu.devices import Devices, current_devices
from safe_torch.variables.gpu.placement import Placement
from safe_torch.variables.load import Loader, put_on_devices, ready_to_load
from safe_torch.variables.reasons import reason_for
from safe_torch.variables.unpacking import CleanUp, Unpacking


def receive(
    stream: socket.socket, host: Host, progress: Report, devices: Devices | None = None, fetched_file: int | None = None
) -> "Arrival":
    """Raises EOFError if the sender leaves early."""
    with contextlib.closing(Conversation(stream, StepReporter(progress))) as conversation, ready_to_load():
        arrival = Arrival(conversation, host, devices or current_devices(), fetched_file)
        try:
            arrival.receive()
        except ConnectionError as error:
            raise EOFError("the other process left before the move was complete") from error
    return arrival


class Arrival:
    """It lists the losses of both ends."""

    def __init__(self, conversation: Conversation, host: Host, devices: Devices, fetched_file: int | None) -> None:
        self.moved: list[Hashable] = []
        self._conversation, self._namespace, self._devices = conversation, host.namespace, devices
        self._libraries = LibraryReceiver(conversation, host)
        self._unpacking = Unpacking(host.namespace, conversation.progress, Placement(devices, fetched_file))
        self._summary = Summary({}, [], [], {})

    @property
    def lost(self) -> dict[str, str]:
        """By variable, why."""
        return self._summary.lost

    @property
    def lost_otherwise(self) -> list[str]:
        """Settings and state, each with why in brackets."""
        return [*self._libraries.losses, *self._summary.lost_otherwise]

    @property
    def notes(self) -> list[str]:
        return self._summary.notes

    def receive(self) -> None:
        conversation, unpacking = self._conversation, self._unpacking
        conversation.work_on(BETWEEN_STEPS)
        with contextlib.closing(self._libraries):
            unpacking.counterparts, shared = self._libraries.prepare()
            loader = Loader(conversation.reader, unpacking, self._take, shared)
            while isinstance(message := self._next_message(), Round):
                loader.load_items()
                clean_ups = [each.old_id for each in unpacking.for_later if isinstance(each, CleanUp)]
                conversation.send(RoundResult(loader.take_failures(message.is_final), clean_ups))
        self._summary, unpacking.counterparts = message, ()
        unpacking.buffers.clear()

    def finish(self) -> None:
        """Call it once the old process has gone, and with it its hold on the GPU and on what finalizers remove."""
        if state := self._summary.device_state:
            try:
                self._devices.restore_state(state)
            except Exception as error:  # torch's
                reason = reason_for(error, "restoring it")
                self._summary.lost_otherwise.append(f"the GPU's settings and random state ({reason})")
        self.notes.extend(put_on_devices(self._unpacking, {key: self._namespace.get(key) for key in self.moved}))
        for each in self._unpacking.for_later:
            if isinstance(each, CleanUp):
                each.take_up()
        self._unpacking.for_later.clear()
        self._libraries.finish()

    def _next_message(self) -> Round | Summary:
        expected: tuple[type[Round | Summary], ...] = (Round, Summary)
        return self._conversation.receive(*expected)

    def _take(self, step: Step, key: Any, value: Any) -> None:
        if step.kind == "variable":
            self._namespace[key] = value
            self.moved.append(key)
        else:
            function, arguments = value
            self._libraries.take(function(*arguments))
