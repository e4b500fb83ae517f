"""The two ends of a move, as the supervisor drives them. `live_move` does the moving itself."""

import multiprocessing.process
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from safe_torch.examine import describe
from safe_torch.live_move import receiving, sending
from safe_torch.live_move.leaving import close_what_stays
from safe_torch.protocol import moves
from safe_torch.protocol.files import Children
from safe_torch.protocol.link import LinkToSupervisor
from safe_torch.protocol.steps import WALK, Step, variable_name
from safe_torch.variables.gpu.fetching import Fetched
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.save import is_plain
from safe_torch.worker.kernel import internals
from safe_torch.worker.kernel.origins import Origins
from safe_torch.worker.kernel.shell_state import host_for, start_up_variables
from safe_torch.worker.losses import losses
from safe_torch.worker.snapshot.dormant import ForkState, ending_on_failure

_LEAVING_THE_CELL = Step("setting", "leaving the cell")
_HELPER_THREADS = ("concurrent.futures", "joblib", "multiprocessing", "tqdm")
_EXECUTORS = ("concurrent.futures.process", "joblib.externals.loky.process_executor")


@dataclass
class Sender:
    """In a snapshot's copy."""

    link: LinkToSupervisor
    descriptor: int
    order: moves.Send
    shell: Any
    origins: Origins
    copies: HostCopies
    fork_state: ForkState
    lost_threads: list[threading.Thread]
    notes: list[str]

    def __post_init__(self) -> None:
        self._skipped = dict(self.order.skipped)

    def send_unless_the_cell_must_end_first(self) -> None:
        """In a checkpoint, `no_grad` and the like are still in force, and would move as if they were for good."""
        if _LEAVING_THE_CELL not in self._skipped:
            _progress_to(self.link)(_LEAVING_THE_CELL, 0)
            return
        self.send(["The cell's `with` blocks could not be closed, so what they had set is still in force."])

    def send(self, notes: Sequence[str] = ()) -> NoReturn:
        with ending_on_failure(self.link):
            if WALK not in self._skipped:
                _progress_to(self.link)(WALK, 0)
                variables = describe.variables_of(self.shell)
                suspects = {name: value for name, value in variables.items() if not is_plain(value)}
                self.notes += losses.memory_notes(suspects, self.order.is_current)
            host = host_for(self.shell, self.origins, self.fork_state.for_fixups.get("Interval timers"))
            keys = [*describe.keys_of(self.shell), *start_up_variables(self.shell)]
            fetched = [Fetched(*storage) for storage in self.order.fetched.storages]
            try:
                with _stream_on(self.descriptor) as stream:
                    progress = _progress_to(self.link)
                    departure = sending.send(stream, host, keys, self.copies, progress, self._skipped, fetched)
            except (EOFError, ConnectionError):  # It runs ahead of the receiver, so its own step is not to blame.
                self.link.send(moves.OtherEndLeft())
                self.link.receive()
                raise
            sent = moves.Sent(
                moved=[name for name in map(variable_name, keys) if name not in departure.lost],
                left=moves.LeftBehind(departure.finalizers_moved, departure.attributes_left),
                made_in=self.origins.cells,
                cell_numbers=internals.cell_numbers(self.shell),
                threads=[thread.name for thread in self.lost_threads if not is_a_helper(thread)],
                children=Children(to_end=pool_workers()),
                notes=[*self.notes, *notes],
                lineage=self.origins.lineage,
            )
            self.link.send(sent)
        os._exit(0)


def receive(link: LinkToSupervisor, shell: Any, origins: Origins) -> None:
    """In a fresh worker, before it takes requests. If anything goes wrong the supervisor ends it."""
    _, (descriptor, *fetched_file) = link.expect(moves.Receive)
    try:
        with _stream_on(descriptor) as stream, shell.builtin_trap:  # imports look for `get_ipython`, as in a cell
            arrival = receiving.receive(
                stream, host_for(shell, origins), _progress_to(link), fetched_file=next(iter(fetched_file), None)
            )
    except EOFError:
        link.send(moves.OtherEndLeft())
    else:
        link.send(moves.Received())
    order = link.expect(moves.FinishMove).message
    origins.inherit(order.made_in, order.lineage)
    internals.cell_numbers(shell).update(order.cell_numbers)
    arrival.finish()
    for file in fetched_file:
        os.close(file)
    link.send(moves.MoveFinished(len(arrival.moved), arrival.lost, arrival.lost_otherwise, arrival.notes))


def leave(shell: Any, order: moves.Leave) -> NoReturn:
    """In the old worker, after a refresh."""
    try:
        internals.forget_outputs(shell)
        close_what_stays(shell.user_ns, set(order.moved), set(order.left.finalizers_moved), order.left.attributes)
    finally:
        os._exit(0)


def pool_workers() -> list[int]:
    """They would wait for work for ever, and hold on to a GPU that they had inherited."""
    daemons = [process.pid for process in vars(multiprocessing.process)["_children"] if process.daemon]
    managers = (each for name in _EXECUTORS for each in getattr(sys.modules.get(name), "_threads_wakeups", ()))
    return daemons + [pid for manager in managers for pid in manager.processes]


def is_a_helper(thread: threading.Thread) -> bool:
    """A pool's worker or a progress bar's monitor, which is started again when it is needed."""
    runs = getattr(thread, "_target", None) or type(thread)
    return str(getattr(runs, "__module__", "")).startswith(_HELPER_THREADS)


def _stream_on(descriptor: int) -> socket.socket:
    stream = socket.socket(fileno=descriptor)
    stream.settimeout(None)
    return stream


def _progress_to(link: LinkToSupervisor) -> Callable[[Step, int], None]:
    return lambda step, size: link.send(moves.MoveProgress(step, size))
