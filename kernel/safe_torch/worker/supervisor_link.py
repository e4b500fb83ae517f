"""What ties this process to the supervisor. A promoted snapshot is tied afresh."""

import os

from safe_torch.base import linux
from safe_torch.protocol.handles import RELAY_IDENTITY
from safe_torch.protocol.link import LinkToSupervisor
from safe_torch.protocol.messages import SessionInfo
from safe_torch.worker.kernel.output import OutputWriter

# A thousandth of the memory. It only has to break the tie with a snapshot of the same size, and more would have a
# healthy kernel killed in place of a greedy neighbour.
_OOM_PREFERENCE = 1


class SupervisorLink:
    link: LinkToSupervisor
    session_info: SessionInfo
    identity: bytes  # of the supervisor's sockets to this worker

    def __init__(self, writer: OutputWriter) -> None:
        self.writer = writer
        self.supervisor = os.getppid()
        self.base_oom_score = linux.oom_score_adjustment()

    def tie(self, link: LinkToSupervisor, session_info: SessionInfo, journal: int) -> None:
        self.link, self.session_info = link, session_info
        self.identity = RELAY_IDENTITY + str(session_info.generation).encode()
        self.writer.take_over(journal)
        linux.die_with_parent()
        linux.allow_tracing_by(self.supervisor)
        linux.set_oom_score_adjustment(self.base_oom_score + _OOM_PREFERENCE)
