"""The healthy worker's part in a refresh, a rescue or an undo: once the cell has ended, it waits to be replaced."""

import contextlib
import os
import queue
import threading
from typing import Any, NoReturn

from IPython.core.error import UsageError

from safe_torch.base import procfs
from safe_torch.base.errors import logged
from safe_torch.protocol import messages, moves
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.worker.kernel import internals, magic
from safe_torch.worker.snapshot.schedule import Schedule
from safe_torch.worker.supervisor_link import SupervisorLink


class SwitchRequests:
    def __init__(
        self, shell: Any, supervisor_link: SupervisorLink, snapshots: Schedule, gpu_copies: HostCopies, use_proc: bool
    ) -> None:
        self._shell, self._supervisor_link, self._snapshots = shell, supervisor_link, snapshots
        self._gpu_copies, self._use_proc = gpu_copies, use_proc
        self.verdicts: queue.SimpleQueue[messages.Stay | messages.CloseFiles | moves.Leave] = queue.SimpleQueue()
        self.requested: messages.Action | None = None

    def request(self, action: messages.Action) -> None:
        if not self._use_proc:
            raise UsageError(f"%safe {action} needs Linux's /proc (SafeTorch.use_proc).")
        if threading.current_thread() is not threading.main_thread():
            raise UsageError(f"%safe {action} works only in the main shell, not in a subshell or a thread.")
        # A refresh keeps what the rest of its cell does, unless a dead GPU makes it go back.
        if action != "refresh" or self._gpu_copies.failure:
            before, after = magic.statements_round_magic() or (1, 1)
            if after or (before and action == "undo"):
                raise UsageError(
                    f"%safe {action} needs a cell of its own: it takes effect when its cell ends, so other code there "
                    "would run on the old variables. Nothing was changed."
                )
        self.requested = action
        self._supervisor_link.writer.write_event(messages.SwitchRequested())

    def make_way(self) -> None:
        """Returns only if the switch has failed, or in a promoted copy of the snapshot that a refresh takes."""
        from safe_torch.worker.snapshot import move

        assert self.requested
        action, self.requested, self.verdicts = self.requested, None, queue.SimpleQueue()
        identity, why_no_snapshot = self._supervisor_link.identity, ""
        self._shell.history_manager.writeout_cache()  # before the successor adds the same cells
        if action == "refresh":
            why_no_snapshot = self._snapshots.take(flush_files=True)
        if identity != self._supervisor_link.identity:
            return
        others = (each for each in threading.enumerate() if each is not threading.main_thread())
        threads = [each.name for each in others if not (internals.is_kernel_thread(each) or move.is_a_helper(each))]
        self._supervisor_link.writer.write_event(
            messages.SwitchReady(action, why_no_snapshot, move.pool_workers(), threads)
        )
        if isinstance(verdict := self.verdicts.get(), moves.Leave):
            move.leave(self._shell, verdict)
        if isinstance(verdict, messages.CloseFiles):
            _close_files_and_end(verdict.besides)
        self._snapshots.after_request(was_cell=True)


def _close_files_and_end(besides: list[tuple[int, int]]) -> NoReturn:
    """What healthy cells wrote must reach the disk, and an archive is unreadable until it is closed."""
    from safe_torch.worker.descriptors.changed import layers

    with logged("closing the old worker's files"):
        files = (number for number in procfs.own_descriptors() if os.path.isfile(f"/proc/self/fd/{number}"))
        numbers = [number for number in files if procfs.inode_of(number) not in besides]
        writers = layers.Layers().on(numbers)
        with contextlib.suppress(OSError):
            layers.flush([], numbers)  # C's streams
        for writer in writers:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # refused after a rollback, or in use
                writer.close()
    os._exit(0)
