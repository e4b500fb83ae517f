"""Puts tensors back on their devices. Until then they live on the host, as the old process may still hold the GPU."""

import mmap
import sys
from typing import Any

from safe_torch.variables.gpu.devices import Devices


class Placement:
    def __init__(self, devices: Devices, fetched_file: int | None) -> None:
        self._devices = devices
        self._fetched_file = fetched_file
        self._fetched_data: mmap.mmap | None = None
        self.waiting: list[tuple[Any, str]] = []

    def add(self, tensor: Any, device: str) -> None:
        self.waiting.append((tensor, device))

    def fetched_storage(self, offset: int, size: int) -> Any:
        import torch

        if not size:
            return torch.UntypedStorage(0, device="cpu")
        if self._fetched_data is None:
            assert self._fetched_file is not None
            self._fetched_data = mmap.mmap(self._fetched_file, 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(self._fetched_data, dtype=torch.uint8, count=size, offset=offset).untyped_storage()

    def forget(self) -> None:
        self.waiting.clear()
        self._fetched_data = None

    def move_all(self) -> None:
        """Moves nothing unless everything could be uploaded: half a model on the GPU is of no use."""
        if not self.waiting:
            return
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction(), torch.no_grad():
            uploaded: dict[int, Any] = {}
            moves = []
            for tensor, device in self.waiting:
                storage = tensor.untyped_storage()
                if storage._cdata not in uploaded:
                    uploaded[storage._cdata] = self._devices.upload(storage, device)
                with torch.inference_mode(tensor.is_inference()):
                    moves.append((tensor, _same_view_of(uploaded[storage._cdata], tensor)))
            for tensor, moved in moves:
                # The Python object stays the same, and with it every alias and optimizer link.
                tensor.data = moved


def _same_view_of(storage: Any, tensor: Any) -> Any:
    torch = sys.modules["torch"]
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view
