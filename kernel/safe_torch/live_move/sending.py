"""The old process's end of a live move. It runs in a throwaway copy of that process."""

import contextlib
import socket
import sys
import types
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from safe_torch.base.collector import pause_for_good
from safe_torch.live_move.conversation import Conversation, Item, Round, RoundResult, Summary
from safe_torch.live_move.host import Host
from safe_torch.live_move.library_stage import LibrarySender
from safe_torch.protocol.steps import Report, Skip, StepReporter
from safe_torch.variables.gpu.fetching import Fetched, proven
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.origins import globals_made_by_compilers, globals_of_the_users_modules
from safe_torch.variables.save import Saver, in_loading_order, ready_to_pickle

_SOCKET_BUFFER_BYTES = 4 << 20
_CODE = (types.ModuleType, type)  # these go first, since loading the rest may use them


@dataclass
class SendResult:
    """For the old process, whose objects have the same ids as this copy's."""

    lost: dict[str, str]  # by variable, why
    finalizers_moved: list[int]
    attributes_left: list[tuple[int, str]]


def send(
    stream: socket.socket,
    host: Host,
    keys: Sequence[Hashable],
    copies: HostCopies,
    progress: Report,
    skip: Skip | None = None,
    fetched: Sequence[Fetched] = (),
) -> SendResult:
    """The receiver must be running at the same time. Raises EOFError or OSError if it leaves."""
    pause_for_good()  # Finalizers must not act on what the original process still uses.
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
    with contextlib.closing(Conversation(stream, StepReporter(progress, skip))) as conversation:
        libraries = LibrarySender(conversation, host)
        namespace, not_variables = host.namespace, globals_made_by_compilers()
        values = {key: namespace[key] for key in keys if key in namespace and key not in not_variables}
        code = {key: value for key, value in values.items() if issubclass(type(value), _CODE)}
        libraries.read_settings()
        if torch := sys.modules.get("torch"):
            torch.set_default_device(None)
        with ready_to_pickle(copies):
            peer = libraries.compare_modules()
            saver = Saver(conversation.writer, values, host.namespace, peer, copies, globals_of_the_users_modules)
            saver.packing.fetched = proven(fetched, copies)
            libraries.share_containers(saver)
            rounds = _Rounds(conversation, saver)
            rounds.send(in_loading_order(code), libraries.items_before_variables(), is_final=False)
            rounds.send([key for key in values if key not in code], [], is_final=True)
            rounds.send([], libraries.items_after_variables(), is_final=True)
            conversation.send(Summary(rounds.lost, libraries.losses(), saver.notes(rounds.lost), copies.device_state))
    return SendResult(rounds.lost, rounds.clean_ups, libraries.attributes_left())


class _Rounds:
    def __init__(self, conversation: Conversation, saver: Saver) -> None:
        self.lost: dict[str, str] = {}
        self.clean_ups: list[int] = []
        self._conversation, self._saver = conversation, saver
        self._items: dict[int, Item] = {}  # by number in the stream

    def send(self, keys: list[Hashable], items: list[Item], is_final: bool) -> None:
        conversation, saver = self._conversation, self._saver
        conversation.send(Round(is_final))
        saver.put_variables(keys)
        for item in items:
            self._items[saver.items] = item
            saver.put(item.step, None, item.call)
        saver.finish()
        failures, self.clean_ups = conversation.receive(RoundResult)
        instead: list[Item] = []
        for number, step, reason in failures:
            if number in self._items:
                instead += self._items[number].on_failure(reason) or ()
            else:
                self.lost[step.name] = reason
        if instead:
            self.send([], instead, is_final)
