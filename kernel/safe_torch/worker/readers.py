"""What a snapshot's copy does if it is not to become the worker: it sends the variables, or does a job."""

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from safe_torch.base.errors import logged
from safe_torch.base.linux import die_with_parent, signals_blocked
from safe_torch.base.words import listed
from safe_torch.protocol import moves
from safe_torch.worker import fixups
from safe_torch.worker.checkpoint.checkpoints import Checkpoints
from safe_torch.worker.kernel.origins import Origins
from safe_torch.worker.snapshot import copies
from safe_torch.worker.snapshot.dormant import ReceivedOrder, ending_on_failure
from safe_torch.worker.snapshot.gpu import GpuKeeper
from safe_torch.worker.snapshot.taking import Taker


@dataclass
class Readers:
    shell: Any
    origins: Origins
    gpu: GpuKeeper
    taker: Taker
    checkpoints: Checkpoints

    def keep_failed_copy(self, link: int, frames: list[FrameType]) -> NoReturn:
        """In the copy of a failed worker, on a thread that is not its main one."""
        try:
            with logged("keeping a copy of the failed process"), signals_blocked():
                self.gpu.copies.note_failure()
                received_order = self.taker.stay_dormant(link)
                with ending_on_failure(received_order.link):
                    self.obey(received_order, frames)
        finally:
            os._exit(1)

    def obey(self, received_order: ReceivedOrder, failed_frames: list[FrameType] | None = None) -> None:
        """It returns only in a checkpoint, which has to leave its cell before its variables can move."""
        from safe_torch.forking.reviving import Revival
        from safe_torch.worker.descriptors import restoring
        from safe_torch.worker.snapshot import move

        fork_state, link, order, (descriptor,) = received_order
        revival = Revival(self.taker.forker, fork_state.threads, fork_state.uses_gpu)
        is_checkpoint = failed_frames is None and self.checkpoints.is_in_cell
        send = order if isinstance(order, moves.Send) else None
        die_with_parent()
        notes = restoring.for_a_sender(fork_state.descriptors, send.files_at_exit if send else None)
        context = fixups.RestoreContext.of(fork_state.descriptors, revival, [])
        fixups.apply(fork_state.for_fixups, context, for_a_move=True)
        revival.for_a_move()
        self.gpu.copies.enter_copy(beneath_other_modes=send is not None and is_checkpoint)
        if send is None:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())] if is_checkpoint else failed_frames
            copies.do_job(descriptor, self.shell, frames or [], self.gpu.copies)
        sender = move.Sender(
            link, descriptor, send, self.shell, self.origins, self.gpu.copies, fork_state, revival.lost, notes
        )
        if not is_checkpoint:
            self._send_at_once(sender.send, has_failed=failed_frames is not None)
        self.checkpoints.after_leaving = lambda: sender.send(self.checkpoints.leaving_notes)
        sender.send_unless_the_cell_must_end_first()

    def _send_at_once(self, send: Callable[[list[str]], NoReturn], has_failed: bool) -> NoReturn:
        """A failed cell never ends its `with` blocks, and what they had set must not move as if it were for good."""
        if not (has_failed and (surroundings := self.checkpoints.surroundings)):
            send([])
        set_back = surroundings.restore(skipped_clean_up=True)
        notes = [f"Set back to how it was before the statement: {listed(set_back)}."] if set_back else []
        surroundings.context.run(send, notes)
