"""Host copies of device tensors, kept up to date in the live process for its snapshots to use.

A round begins whenever the tensors may have changed, and may take several calls of `refresh` to finish. A copy is
handed out only if it matched the device in the last round in which the device could be read. Version counters cannot
tell what changed, as writes through `.data` and fused kernels bypass them, so every round compares checksums.
Storages that get no copy still get checksums, which later prove that the device holds what it held then.
"""

import contextlib
import math
import mmap
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from safe_torch.base import procfs
from safe_torch.base.linux import map_over
from safe_torch.base.words import listed, size_in_words
from safe_torch.protocol.steps import variable_name
from safe_torch.variables.gpu.at_failure import DataAtFailure
from safe_torch.variables.gpu.checksums import CHUNK_BYTES, Checksummer, chunks_in
from safe_torch.variables.gpu.devices import Devices, bytes_of, current_devices
from safe_torch.variables.gpu.inventory import Inventory, choose, take_inventory
from safe_torch.variables.memory import memory_at, memory_of
from safe_torch.variables.reasons import CannotMove, error_in_words

WALK_LIMIT = 100_000
_SHORTEST_WALK_SECONDS = 0.5
_POLL_SECONDS = 0.001
_ANOTHER_PROCESS = -1
_PRIVATE_MEMORY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_OVER_LIMIT = "over gpu_copy_limit"
_NO_ROOM = "too little host memory was free"
_OVER_TIME = "the copy was not finished"
_BUSY = "the GPU was still busy"


@dataclass
class StorageRecord:
    # A weak reference frees the device memory, yet keeps the storage's address from naming another storage.
    original: Any
    size: int
    round: int = -1
    # Of the device's chunks in that round, as far as they have been read; None where there was no room to work one out.
    checksums: list[int | None] = field(default_factory=list)
    earlier_checksums: list[int | None] = field(default_factory=list)
    has_changed: bool = False
    host: Any = None
    copied: list[int | None] = field(default_factory=list)  # the checksum of each chunk of `host`
    chunks_matched: int = 0
    date: str = ""  # of that round, as in "In[3]"
    address: int = 0  # for pinned or shared memory, in whose place a copy of the process puts `host`

    @property
    def is_checked(self) -> bool:
        return len(self.checksums) == chunks_in(self.size)

    @property
    def is_copied(self) -> bool:
        return self.host is not None and self.chunks_matched == chunks_in(self.size)


class HostCopies:
    def __init__(self, budget_bytes: int, budget_seconds: float, devices: Devices | None = None) -> None:
        self.budget_bytes = budget_bytes
        self.budget_seconds = budget_seconds
        self.devices = devices or current_devices()
        self.device_state: dict[str, Any] = {}
        self.records: dict[int, StorageRecord] = {}
        self.failure = ""  # why the device is dead
        self.is_finished = True  # whether more time would change nothing
        self.left_out: dict[str, str] = {}  # by variable, why some of its data has no current copy
        self.at_failure: DataAtFailure | None = None  # in the copy of a process that has failed
        self._reasons: dict[int, str] = {}
        # In a copy whose receiver may itself hold the same data: what to send for a storage that has only checksums.
        self.borrow: Callable[[StorageRecord], Any] | None = None
        self._has_entered_copy = False
        self._owner: int | None = None
        self._round = self._readable_round = 0

    @property
    def can_reach_the_device(self) -> bool:
        """A snapshot is made without torch's fork handler, so only the process id shows that this is a copy."""
        if self._owner is None and self.devices.in_use():
            self._owner = os.getpid()
        return self._owner == os.getpid()

    @property
    def is_in_use(self) -> bool:
        return self.can_reach_the_device or self._owner is not None

    def refresh(
        self,
        namespace: dict[Any, Any],
        names: Sequence[Hashable],
        cell: int | None,
        free_bytes: float = math.inf,
        seconds: float | None = None,
        resume: bool = False,
    ) -> None:
        """Never raises, never initialises a device, and returns in time. `resume` says that no code has run since.

        `cell` is the one that has just ended, or None for a checkpoint.
        """
        if not self.is_in_use:
            return
        if not resume:
            self._round += 1
        deadline = time.monotonic() + (self.budget_seconds if seconds is None else seconds)
        self.is_finished = False
        inventory = Inventory()
        try:
            if self.can_reach_the_device:
                self.devices.note_mappings()
            with sys.modules["torch"]._C.DisableTorchFunction():
                variables = {name: namespace.get(name) for name in names}
                walk_seconds = max((deadline - time.monotonic()) / 2, _SHORTEST_WALK_SECONDS)
                inventory = take_inventory(variables, self.devices, WALK_LIMIT, walk_seconds)
            if not self.can_reach_the_device:
                raise RuntimeError("this process is a copy of the one that started the GPU")
            with self.devices.unobserved():
                self._refresh(inventory, "the last checkpoint" if cell is None else f"In[{cell}]", free_bytes, deadline)
        except KeyboardInterrupt:
            pass
        except Exception as error:  # the device's, which `%safe status` shows
            self.failure, self.is_finished = error_in_words(error), True
        self._note_what_is_left_out(inventory)

    def note_failure(self) -> None:
        """In the copy of a failed process, before it becomes dormant. The failed cell may have started the GPU."""
        if self._owner is not None or self.devices.in_use():
            self._owner, self.at_failure = _ANOTHER_PROCESS, DataAtFailure()

    def enter_copy(self, beneath_other_modes: bool = False) -> None:
        """First thing in a copy of the process that will read the variables. It may be called again."""
        from safe_torch.variables.gpu import barrier

        if self.is_in_use:
            barrier.bar_the_device(self.devices, beneath_other_modes)
        if self._has_entered_copy:
            return
        self._has_entered_copy = True
        barrier.refuse_other_libraries_arrays()
        if not self.at_failure:  # in whose copy they are as the failure left them
            _make_private([each for key, each in self.records.items() if each.address and self.has_current_copy(key)])

    def dated_copy_of(self, storage: Any) -> tuple[Any, str | None]:
        """The host copy of a device storage, and what it dates from if it may be out of date."""
        key = storage._cdata
        if self.at_failure and (data := self.at_failure.data_of(key, storage.nbytes())) is not None:
            return data, None
        record = self.records.get(key)
        if self.borrow and record and self._is_only_checked(key) and record.size == storage.nbytes():
            return self.borrow(record), None
        if record is None or not self._is_usable(record) or record.size != storage.nbytes():
            unknown = "it could not be read at the failure" if self.at_failure else None
            why = "the GPU could not be read" if self.failure else self._reasons.get(key, unknown)
            raise CannotMove("it holds a GPU tensor with no current host copy" + (f" ({why})" if why else ""))
        is_current = self.at_failure.was_unchanged(key) if self.at_failure else record.round == self._round
        return record.host, None if is_current else record.date

    def without_a_copy(self) -> dict[int, StorageRecord]:
        """Those on the device whose present checksums are all known."""
        return {key: record for key, record in self.records.items() if self._is_only_checked(key)}

    def known_checksums(self, key: int) -> tuple[int | None, ...]:
        """Of this round, or none unless they are all known."""
        record = self.records.get(key)
        is_known = record and record.round == self._round and record.is_checked and None not in record.checksums
        return tuple(record.checksums) if record and is_known else ()

    def _is_only_checked(self, key: int) -> bool:
        if self.at_failure and not self.at_failure.was_unchanged(key):
            return False
        return bool(self.known_checksums(key)) and not (self.records[key].is_copied or self.records[key].address)

    def has_current_copy(self, key: int) -> bool:
        record = self.records.get(key)
        return record is not None and record.round == self._round and record.is_copied

    def summary(self) -> str:
        usable = [record for record in self.records.values() if self._is_usable(record)]
        parts = []
        if usable:
            size = size_in_words(sum(record.size for record in usable))
            parts.append(f"{size} copied to the host, as of {min(usable, key=lambda each: each.round).date}")
        if self.failure:
            parts.append(f"the GPU cannot be read ({self.failure})")
        else:
            for why in sorted(set(self.left_out.values())):
                names = [name for name, reason in self.left_out.items() if reason == why]
                parts.append(f"no copy of {listed(names)} ({why})")
        return f"GPU tensors: {'; '.join(parts)}." if parts else ""

    def wait_until_idle(self, streams: Sequence[Any], deadline: float) -> bool:
        while not self.devices.is_idle(streams):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _is_usable(self, record: StorageRecord) -> bool:
        return record.is_copied and record.round >= (self._readable_round if self.failure else self._round)

    def _note_what_is_left_out(self, inventory: Inventory) -> None:
        self.left_out = {variable_name(name): why for name, why in inventory.unreadable.items()}
        for name, keys in inventory.by_variable.items():
            if missing := [key for key in keys if not self.has_current_copy(key)]:
                self.left_out.setdefault(variable_name(name), self._reasons.get(missing[0], _OVER_TIME))

    def _refresh(self, inventory: Inventory, date: str, free_bytes: float, deadline: float) -> None:
        is_off = not (self.budget_bytes and self.budget_seconds)
        if self.devices.is_recording():
            self._reasons = dict.fromkeys(inventory.storages, _BUSY)
            return
        # A sticky error surfaces here, before any good copy is touched.
        is_idle = self.wait_until_idle(inventory.streams, 0 if is_off or not inventory.storages else deadline)
        self.failure, self._readable_round = "", self._round
        with contextlib.suppress(RuntimeError):  # That must not pass for a dead device.
            self.device_state = self.devices.read_state()
        if is_off or not is_idle:
            self._reasons = dict.fromkeys(inventory.storages, _OVER_LIMIT if is_off else _BUSY)
            self.is_finished = is_off or not inventory.storages
            return
        groups = self._plan(inventory, free_bytes)
        chosen = {key for group in groups for key in group}
        work = _Work(self.devices, deadline)
        watched = (key for key in self.records if key not in chosen)
        for group in (*groups, *({key} for key in watched)):
            for key in sorted(group):
                if not self._update(key, inventory.storages[key], key in chosen, work, date):
                    return
        self.is_finished = True

    def _plan(self, inventory: Inventory, free_bytes: float) -> list[set[int]]:
        """Half of the memory stays free: a copy is held twice while it changes under a snapshot, and in a move."""
        unreadable = {
            key: why for key, storage in inventory.storages.items() if (why := self.obstacle_to_reading(storage))
        }
        names = [
            name
            for name, keys in inventory.by_variable.items()
            if name not in inventory.unreadable and keys.isdisjoint(unreadable)
        ]
        held = sum(record.size for record in self.records.values() if record.host is not None)
        budget = int(min(self.budget_bytes, max(free_bytes + held, 0) / 2))
        groups = choose(inventory, names, budget, {key for key, record in self.records.items() if record.has_changed})
        chosen = {key for group in groups for key in group}
        self._reasons = dict.fromkeys(inventory.storages, _OVER_LIMIT if budget == self.budget_bytes else _NO_ROOM)
        self._reasons |= dict.fromkeys(chosen, _OVER_TIME)
        for keys in inventory.by_variable.values():
            for bad in keys & unreadable.keys():
                self._reasons |= dict.fromkeys(keys - chosen, unreadable[bad])
        wanted = {key for name in names for key in inventory.by_variable[name]}
        self.records = {key: self._record_for(inventory.storages[key], key in chosen) for key in wanted}
        for key in wanted & inventory.on_the_host:
            self.records[key].address = inventory.storages[key].data_ptr()
        return groups

    def obstacle_to_reading(self, storage: Any) -> str:
        try:
            size = storage.nbytes()
            offsets = (*range(0, size, CHUNK_BYTES // 4), size - 1) if size else ()
            return "" if all(self.devices.is_mapped(storage, at) for at in offsets) else "its memory is not mapped"
        except Exception as error:
            return error_in_words(error)

    def _record_for(self, storage: Any, gets_a_copy: bool) -> StorageRecord:
        record = self.records.get(storage._cdata)
        if record is None or record.size != storage.nbytes():
            original = sys.modules["torch"].multiprocessing.reductions.StorageWeakRef(storage)
            record = StorageRecord(original, storage.nbytes())
        if not gets_a_copy:
            record.host, record.chunks_matched = None, 0
        return record

    def _update(self, key: int, storage: Any, gets_a_copy: bool, work: "_Work", date: str) -> bool:
        """False if time ran out; the next call goes on from there."""
        record = self.records[key]
        if record.round != self._round:
            if work.is_late():
                return False
            record.earlier_checksums, record.checksums = record.checksums, []
            record.round, record.date, record.chunks_matched = self._round, date, 0
        try:
            return work.check(record, storage) and (not gets_a_copy or work.copy(record, storage))
        except Exception as error:
            record.host, record.round, self._reasons[key] = None, -1, error_in_words(error)
            self.devices.is_idle()  # It raises if this was more than one storage's trouble.
            return True


def _make_private(records: list[StorageRecord]) -> None:
    """Gives this process its own pages in the place of shared ones, with the data that the host copies have."""
    pages = [(record.address & -mmap.PAGESIZE, record.address + record.size, record) for record in records]
    done = 0
    for start, end, _ in sorted(pages, key=lambda each: each[0]):
        start, end = max(start, done), end + -end % mmap.PAGESIZE
        if start < end:  # The first and last pages may hold something else too.
            edges = {page: procfs.memory(os.getpid(), page, mmap.PAGESIZE) for page in (start, end - mmap.PAGESIZE)}
            if not map_over(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE_MEMORY, -1):
                raise MemoryError("there is no room for the pinned tensors")
            for page, data in edges.items():
                memory_at(page, len(data))[:] = data
            done = end
    for record in records:
        memory_at(record.address, record.size)[:] = memory_of(record.host)


class _Work:
    """Reads the device in small steps, until the deadline."""

    def __init__(self, devices: Devices, deadline: float) -> None:
        self._devices, self._deadline = devices, deadline
        self._checksummer = Checksummer()

    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def check(self, record: StorageRecord, storage: Any) -> bool:
        while not record.is_checked:
            if record.checksums and self.is_late():
                return False
            record.checksums += self._checksummer.next_checksums(storage, len(record.checksums))
        pairs = zip(record.checksums, record.earlier_checksums, strict=False)
        record.has_changed = record.has_changed or any(now != before for now, before in pairs)
        return True

    def copy(self, record: StorageRecord, storage: Any) -> bool:
        if record.host is None:
            # Never pinned: a snapshot shares pinned memory with the live process.
            record.host = sys.modules["torch"].UntypedStorage(record.size, device="cpu")
            record.copied = [None] * len(record.checksums)
        for index in range(record.chunks_matched, len(record.checksums)):
            checksum = record.checksums[index]
            if checksum is None or checksum != record.copied[index]:
                if self.is_late():
                    return False
                chunk = slice(index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES)
                record.copied[index] = None
                self._devices.download(bytes_of(storage)[chunk], bytes_of(record.host)[chunk])
                record.copied[index] = checksum
            record.chunks_matched = index + 1
        return True
