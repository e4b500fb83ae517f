"""Asks a failed worker about the data on its failing line, and its successor about data that is no longer safe."""

import asyncio
import os
import re
import signal
import time
from collections.abc import Mapping

from safe_torch.base import linux, procfs
from safe_torch.base.incident import Incident, Value
from safe_torch.base.words import listed
from safe_torch.evidence import parked
from safe_torch.evidence.waits import Wait
from safe_torch.protocol.questions import ContentsOfValues, PointingInto, ValuesOnLine
from safe_torch.supervisor.processes.worker_handle import WorkerHandle

_ANSWER_SECONDS = 0.25
_READING_SECONDS = 0.3
_MOST_VALUES = 8
_NUMPY_WARNING = re.compile(r"RuntimeWarning: ((?:invalid value|divide by zero|overflow) encountered in [\w ]{1,40})")


def numpy_warnings(printed: str) -> list[str]:
    return list(dict.fromkeys(_NUMPY_WARNING.findall(printed)))[-3:]


async def until_stopped(worker: WorkerHandle) -> None:
    worker.process.signal(signal.SIGSTOP)
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline and not parked.is_stopped(worker.pid):
        await asyncio.sleep(0.001)


async def values_on_line(
    worker: WorkerHandle, incident: Incident, cell_thread: int, waits: Mapping[int, Wait | None]
) -> list[Value]:
    """Of a stopped worker whose stacks have been read. It runs again meanwhile, so this is brief."""
    stuck = [thread.id for thread in incident.threads if thread.culprit]
    question = ValuesOnLine([*stuck, cell_thread])
    if incident.kind == "forced_stop":
        worker.process.signal(signal.SIGCONT)
        if (values := await worker.process.ask(question, _ANSWER_SECONDS)) is not None:
            return await _with_contents(worker, incident, values)
    holder = worker.gil.holder(worker.pid) if worker.gil else None
    if holder and holder[0] in stuck and not await _free_the_gil(worker, incident, holder[0], waits):
        return []
    worker.process.signal(signal.SIGCONT)
    return await _with_contents(worker, incident, await worker.process.ask(question, _ANSWER_SECONDS) or [])


async def _free_the_gil(
    worker: WorkerHandle, incident: Incident, holder: int, waits: Mapping[int, Wait | None]
) -> bool:
    """Nothing can answer while the failing thread holds the GIL. Once parked it never runs again, so it can lose it.

    That is not done if the user's other threads would then run on beside a half-finished call, or on a damaged heap.
    Nor for an exit, whose handlers have yet to run.
    """
    from safe_torch.diagnosis import is_heap_corruption

    others = {thread.id for thread in incident.threads if any(frame.python for frame in thread.frames)}
    others -= {holder, *worker.kernel_threads}
    if any((wait := waits.get(thread)) is None or wait.kind == "gil" for thread in others):
        return False
    if incident.kind not in ("crash", "forced_stop") or is_heap_corruption(incident) or not worker.gil:
        return False
    if incident.kind == "forced_stop":
        linux.signal_thread(worker.pid, holder, signal.SIGABRT)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline and holder not in procfs.parked_threads(worker.pid):
            await asyncio.sleep(0.002)
        is_parked = holder in procfs.parked_threads(worker.pid)
        await until_stopped(worker)
        if not is_parked or (worker.gil.holder(worker.pid) or (0, 0))[0] != holder:
            return False
    return worker.gil.take_from_holder(worker.pid)


async def _with_contents(worker: WorkerHandle, incident: Incident, values: list[Value]) -> list[Value]:
    if incident.kind == "deadlock":
        return [value for value in values if not value.role]
    # Reading a mapped file that has just failed would only fail again.
    if any(value.shape or value.is_module for value in values) and incident.signal != "SIGBUS":
        found = await worker.process.ask(ContentsOfValues(_READING_SECONDS), _READING_SECONDS + _ANSWER_SECONDS) or []
        for value, traits in zip(values, found, strict=False):
            value.traits += [trait for trait in traits if trait != "unscaled" or incident.kind == "forced_stop"]
    return [value for value in values if _is_worth_showing(value)][:_MOST_VALUES]


def _is_worth_showing(value: Value) -> bool:
    """What the line does not name is shown only if something is odd about it."""
    if value.role == "earlier":
        return bool(set(value.traits) - {"constant", "unscaled"}) or 0 in (value.shape or ()) or value.storage_too_small
    return value.role != "argument" or bool(value.traits) or 0 in (value.shape or ()) or value.storage_too_small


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
