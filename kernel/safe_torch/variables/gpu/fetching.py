"""Reads what has no host copy from the old process, just before that ends.

The data goes into a file in memory, which the new process maps. So it is on the host once, however large it is.
"""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from safe_torch.variables.gpu.at_failure import write_index
from safe_torch.variables.gpu.checksums import CHUNK_BYTES, Checksummer, chunks_in
from safe_torch.variables.gpu.devices import bytes_of
from safe_torch.variables.gpu.host_copies import WALK_LIMIT, HostCopies, StorageRecord
from safe_torch.variables.gpu.inventory import take_inventory
from safe_torch.variables.memory import memory_of
from safe_torch.variables.reasons import CannotMove

_ALIGNMENT = 512
_lenders: list[HostCopies] = []


class Fetched(NamedTuple):
    key: int
    offset: int
    size: int
    # Empty if the process had been at rest since its snapshot, so that there is nothing to prove.
    checksums: tuple[int | None, ...]


def fetch_everything(
    copies: HostCopies, variables: Mapping[Any, Any], file: int, room: float, seconds: float
) -> list[Fetched]:
    """From a healthy process that waits to be replaced. No budget applies; raises CannotMove if it cannot be done."""
    if not copies.can_reach_the_device:
        return []
    with copies.devices.unobserved():
        inventory = take_inventory(variables, copies.devices, math.inf, math.inf)
        keys = (key for key in inventory.storages if not (key in inventory.on_the_host or copies.has_current_copy(key)))
        wanted = {key: inventory.storages[key] for key in keys}
        deadline = time.monotonic() + seconds
        if wanted and (copies.devices.is_recording() or not copies.wait_until_idle(inventory.streams, deadline)):
            raise CannotMove("the GPU is still busy")
        if inventory.size_of(wanted) > room:
            raise CannotMove("the GPU's tensors do not fit in the host's free memory")
        found = (_fetch(copies, storage, file, ()) for storage in wanted.values())
        return [fetched for fetched in found if fetched]


def fetch_unchanged(copies: HostCopies, file: int, room: float, seconds: float) -> list[Fetched]:
    """From a process whose cell has failed: what its checksums show to be as it was before."""
    records = copies.without_a_copy()
    if not (records and copies.can_reach_the_device) or copies.devices.is_recording():
        return []
    if not copies.wait_until_idle((), time.monotonic() + seconds):
        return []
    found = []
    with copies.devices.unobserved():
        for record in records.values():
            storage = sys.modules["torch"].UntypedStorage._new_with_weak_ptr(record.original.cdata)
            can_be_taken = storage is not None and storage.nbytes() == record.size <= room
            if can_be_taken and (fetched := _fetch(copies, storage, file, tuple(record.checksums))):
                found.append(fetched)
                room -= record.size
    return found


def fetch_at_failure(copies: HostCopies, variables: Mapping[Any, Any], file: int, room: float, seconds: float) -> None:
    """From a process whose cell has failed, for its copy: what the device holds now, the smallest variables first."""
    deadline, devices = time.monotonic() + seconds, copies.devices
    if not copies.can_reach_the_device or devices.is_recording():
        return
    places: dict[int, tuple[int, int] | None] = {}
    with devices.unobserved():
        inventory = take_inventory(variables, devices, WALK_LIMIT, seconds / 4)
        if not copies.wait_until_idle(inventory.streams, deadline):
            return
        by_size = sorted(
            (keys - inventory.on_the_host for keys in inventory.by_variable.values()), key=inventory.size_of
        )
        for key in dict.fromkeys(key for keys in by_size for key in keys):
            storage = inventory.storages[key]
            if time.monotonic() > deadline:
                break
            if copies.obstacle_to_reading(storage):
                continue
            if (known := copies.known_checksums(key)) and _still_has(storage, known):
                places[key] = None
            elif storage.nbytes() <= room and (fetched := _fetch(copies, storage, file, (), deadline)):
                places[key] = fetched.offset, fetched.size
                room -= fetched.size
    write_index(file, places)


def _fetch(
    copies: HostCopies, storage: Any, file: int, checksums: tuple[int | None, ...], deadline: float = math.inf
) -> Fetched | None:
    torch, size = sys.modules["torch"], storage.nbytes()
    offset = -(-os.fstat(file).st_size // _ALIGNMENT) * _ALIGNMENT
    try:
        if copies.obstacle_to_reading(storage) or not _still_has(storage, checksums):
            return None
        buffer = bytes_of(torch.UntypedStorage(min(size, CHUNK_BYTES), device="cpu"))
        for start in range(0, size, CHUNK_BYTES):
            if time.monotonic() > deadline:
                return None
            chunk = bytes_of(storage)[start : start + CHUNK_BYTES]
            copies.devices.download(chunk, buffer[: len(chunk)])
            if os.pwrite(file, memory_of(buffer.untyped_storage())[: len(chunk)], offset + start) < len(chunk):
                return None
        # Again, because the process's other threads still run.
        return Fetched(storage._cdata, offset, size, checksums) if _still_has(storage, checksums) else None
    except (OSError, RuntimeError):
        copies.devices.is_idle()  # It raises if this was more than one storage's trouble.
        return None


def _still_has(storage: Any, checksums: tuple[int | None, ...]) -> bool:
    checksummer = Checksummer()
    now: list[int | None] = []
    while checksums and len(now) < chunks_in(storage.nbytes()):
        now += checksummer.next_checksums(storage, len(now))
    return tuple(now) == checksums


def proven(fetched: Sequence[Fetched], copies: HostCopies) -> dict[int, Fetched]:
    """In the snapshot, by its own keys. Data is matched by its checksums, since it may come from a later process."""
    by_contents = {(each.size, each.checksums): each for each in fetched}
    found = {each.key: each for each in fetched if not each.checksums}
    for key, record in copies.without_a_copy().items():
        if key not in found and (same := by_contents.get((record.size, tuple(record.checksums)))):
            found[key] = same._replace(key=key)
    return found


def borrow_from_receiver(copies: HostCopies) -> None:
    """In a copy that sends variables to a living kernel, which may hold unchanged what was too large to copy."""
    asked: dict[int, _Borrowed] = {}  # one for each storage, so that views stay views
    copies.borrow = lambda record: asked.setdefault(id(record), _Borrowed(record))


@contextlib.contextmanager
def lending(copies: HostCopies) -> Iterator[None]:
    """In that kernel, while it loads them."""
    _lenders.append(copies)
    try:
        yield
    finally:
        _lenders.pop()


class _Borrowed:
    def __init__(self, record: StorageRecord) -> None:
        self._contents = record.size, tuple(record.checksums)

    def __reduce__(self) -> tuple[Any, ...]:
        return _lend, self._contents


def _lend(size: int, checksums: tuple[int | None, ...]) -> Any:
    """A storage on the host, read from one on the device that has these checksums."""
    torch, copies = sys.modules["torch"], _lenders[-1]
    with copies.devices.unobserved():
        for record in copies.records.values():
            if record.size == size and tuple(record.checksums) == checksums[: len(record.checksums)]:
                storage = torch.UntypedStorage._new_with_weak_ptr(record.original.cdata)
                if storage is not None and not copies.obstacle_to_reading(storage) and _still_has(storage, checksums):
                    host = torch.UntypedStorage(size, device="cpu")
                    copies.devices.download(bytes_of(storage), bytes_of(host))
                    return host
    raise CannotMove("it holds a GPU tensor that was too large to copy, and that this kernel no longer has")
