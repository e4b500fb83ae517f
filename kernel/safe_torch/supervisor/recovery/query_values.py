"""What NumPy said of the failing cell's data, and what the next worker says of data that is no longer safe."""

import os
import re

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.base.words import listed
from safe_torch.protocol.questions import PointingInto
from safe_torch.supervisor.processes.worker_handle import WorkerHandle

_NUMPY_WARNING = re.compile(r"RuntimeWarning: ((?:invalid value|divide by zero|overflow) encountered in [\w ]{1,40})")


def numpy_warnings(printed: str) -> list[str]:
    return list(dict.fromkeys(_NUMPY_WARNING.findall(printed)))[-3:]


async def warnings_of_short_files(successor: WorkerHandle, incident: Incident) -> list[str]:
    """A rollback restores a mapping, but not the file behind it."""
    fault = incident.fault
    if not fault or fault.region != "file" or fault.file_size is None or incident.signal != "SIGBUS":
        return []
    last_page = -(-fault.file_size // procfs.PAGE_BYTES) * procfs.PAGE_BYTES
    mappings = [mapping for mapping in procfs.Maps.of(successor.pid).mappings if mapping.path == fault.path]
    spans = [(each.start, each.end) for each in mappings if each.offset + each.end - each.start > last_page]
    if not spans:
        return []
    names = await successor.process.ask(PointingInto(spans), 1)
    holders = f"Data in {listed(names)}" if names else "Some data"
    return [
        f"{holders} is still mapped from {os.path.basename(fault.path)}, which was cut short: "
        "touching it will crash again or give wrong values, so delete it."
    ]
