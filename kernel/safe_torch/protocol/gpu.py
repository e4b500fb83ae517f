"""Messages about data on a GPU."""

import msgspec

from safe_torch.protocol.tagged import AnsweredWith

FILE_AT_FAILURE = "safe-torch-gpu-at-failure"  # a file in memory, which the copy of a failed worker makes


class GpuCopies(msgspec.Struct, frozen=True):
    """What a snapshot has of the tensors on a GPU."""

    summary: str
    left_out: list[str]  # variables of which some data has no current host copy
    is_finished: bool  # more time would have copied no more
    failure: str  # why the device is dead
    can_be_fetched: bool  # it has checksums of data that has no copy
    device_files: list[str]


class GpuFetch(msgspec.Struct, frozen=True):
    # For each storage: its key, its offset and size in the file, and the checksums that it was found to have.
    storages: list[tuple[int, int, int, tuple[int | None, ...]]]
    obstacle: str = ""


class FetchFromGpu(AnsweredWith[GpuFetch], frozen=True):
    """With a file to write to. From a worker that is not healthy, only what is provably as it was in the snapshot."""

    is_healthy: bool
    room: int
    seconds: float  # to wait for a busy device
    is_for_its_copy: bool = False  # all as it is now, for the copy of the failed worker
