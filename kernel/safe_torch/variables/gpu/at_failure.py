"""What the device held when a cell failed, for the copy of the failed process, which cannot read it.

The copy comes first, and makes a file in memory. The supervisor hands that to the failed process to fill. The index is
written last, so a process that is too damaged to finish leaves nothing that the copy would believe.
"""

import functools
import json
import os
import struct
import sys
from typing import Any

from safe_torch.base.linux import memory_file
from safe_torch.protocol.gpu import FILE_AT_FAILURE
from safe_torch.variables.memory import memory_of

_END, _MARK = struct.Struct("Q16s"), b"safe-torch-index"  # the index's length, and a mark


def write_index(file: int, places: dict[int, tuple[int, int] | None]) -> None:
    """For each storage its offset and size in the file, or None if it still has its last checksums."""
    index = json.dumps(list(places.items())).encode()
    os.pwrite(file, index + _END.pack(len(index), _MARK), os.fstat(file).st_size)


class DataAtFailure:
    def __init__(self) -> None:
        self._path = f"/proc/self/fd/{memory_file(FILE_AT_FAILURE)}"
        self._read: dict[int, Any] = {}

    def was_unchanged(self, key: int) -> bool:
        return key in self._places and self._places[key] is None

    def data_of(self, key: int, size: int) -> Any:
        """A storage on the host, or None."""
        if (place := self._places.get(key)) and place[1] == size and key not in self._read:
            storage = sys.modules["torch"].UntypedStorage(size, device="cpu")
            with open(self._path, "rb") as file:
                file.seek(place[0])
                file.readinto(memory_of(storage))
            self._read[key] = storage
        return self._read.get(key)

    @functools.cached_property
    def _places(self) -> dict[int, list[int] | None]:
        with open(self._path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _END.size, 0))
            length, mark = _END.unpack(file.read().ljust(_END.size))
            if mark != _MARK:
                return {}
            file.seek(-_END.size - length, os.SEEK_END)
            return dict(json.loads(file.read(length)))
