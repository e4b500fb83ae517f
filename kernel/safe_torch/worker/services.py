"""What the parts behind `%safe` have to work with."""

import asyncio
from dataclasses import dataclass
from typing import Any

from safe_torch.protocol.messages import AddToReport, WorkerSettings
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.worker.kernel.origins import Origins
from safe_torch.worker.kernel.output import OutputWriter
from safe_torch.worker.snapshot.copies import Copies


@dataclass(frozen=True)
class Services:
    shell: Any
    loop: asyncio.AbstractEventLoop
    writer: OutputWriter
    settings: WorkerSettings
    origins: Origins
    gpu_copies: HostCopies
    copies: Copies

    def add_to_report(self, lines: list[str]) -> None:
        """To the last report's Markdown, in place of what was added before."""
        self.writer.write_event(AddToReport(lines))
