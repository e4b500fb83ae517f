"""torch tensors, storages and optimizers. Only metadata is read from a device tensor: its data is a host copy."""

import copyreg
import sys
from typing import Any

from safe_torch.variables import rebuild
from safe_torch.variables.gpu.devices import Devices, bytes_of
from safe_torch.variables.memory import storage_of, window
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.reducers.mapped_files import file_mapping_at
from safe_torch.variables.regions import is_in_shared_memory

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_NO_LONGER_SHARED = "Tensors in shared memory are in new shared memory, which no other process has yet: {}."
_DETACHED = "Tensors computed from others kept their values but not their autograd graph: {}."


def reduce_tensor(packing: Packing, tensor: Any) -> Any:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        links = {"grad": tensor.grad} if tensor.is_leaf or tensor.retains_grad else {}
        if tensor.is_leaf:
            links |= {name: getattr(tensor, name, None) for name in _HOOKS}
        else:
            packing.remarks.append((_DETACHED, tensor))
        links = {name: link for name, link in links.items() if link is not None}
        storage = storage_of(tensor)
        if storage is None or not _is_ordinary(tensor):
            return _reduce_unusual(tensor, links)
        _check_fits(tensor, storage)
        device = packing.devices.device_of(storage)
        if device is not None:
            storage = _data_on_the_host(packing, tensor, storage)
        elif not storage.filename and is_in_shared_memory(storage):
            packing.remarks.append((_NO_LONGER_SHARED, tensor))
        geometry = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        flags = (tensor.is_conj(), tensor.is_neg(), tensor.requires_grad and tensor.is_leaf, tensor.is_inference())
        state = (torch._utils._get_obj_state(tensor), links, packing, device)
        return rebuild.tensor, (type(tensor), storage, *geometry, *flags), state, None, None, rebuild.fill_tensor


def _data_on_the_host(packing: Packing, tensor: Any, storage: Any) -> Any:
    if packing.copies is None:
        return packing.worked_out.setdefault(("device", storage._cdata), DeviceData(storage))
    fetched = packing.fetched.get(storage._cdata)
    if fetched is not None and fetched.size == storage.nbytes():
        return fetched
    copy, as_of = packing.copies.dated_copy_of(storage)
    if as_of is not None:
        note = f"The GPU could no longer be read, so the GPU data in {{}} is as of {as_of}."
        packing.remarks.append((note, tensor))
    return copy


class DeviceData:
    """Stands for a device storage, which is read when its turn comes, so that only one is on the host at a time."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage


def reduce_device_data(packing: Packing, wanted: DeviceData) -> Any:
    data = packing.read_device(wanted.storage) if packing.read_device else download(packing.devices, wanted.storage)
    return packing.as_buffer("torch", (rebuild.new_storage, (len(data),)), data)


def download(devices: Devices, storage: Any) -> memoryview:
    copy = rebuild.new_storage(storage.nbytes())
    with devices.unobserved():
        devices.download(bytes_of(storage), bytes_of(copy))
    return memoryview(window(copy, 0, storage.nbytes())).cast("B") if storage.nbytes() else memoryview(b"")


def reduce_fetched(packing: Packing, fetched: Any) -> Any:
    return rebuild.fetched_storage, (packing, fetched.offset, fetched.size)


def _is_ordinary(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    pickles_as_usual = type(tensor).__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return pickles_as_usual and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _check_fits(tensor: Any, storage: Any) -> None:
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and (last + 1) * tensor.element_size() > storage.nbytes():
        raise CannotMove("it holds a tensor whose storage is too small for its shape")


def _reduce_unusual(tensor: Any, links: dict[str, Any]) -> Any:
    """torch takes these apart into dense tensors and storages, which come back here."""
    if tensor.device.type not in ("cpu", "meta"):
        raise CannotMove("it holds a kind of GPU tensor that has no host copy (sparse, quantized or a subclass)")
    if tensor.is_quantized:
        _check_fits(tensor, tensor.untyped_storage())
    is_inference = tensor.is_inference()
    if not tensor.is_leaf:
        tensor = tensor.detach()
    elif tensor.requires_grad:
        links["requires_grad"] = True
    with sys.modules["torch"].no_grad():
        make, arguments, *rest = tensor.__reduce_ex__(2)
    if is_inference:
        make, arguments = rebuild.inference_tensor, (make, arguments)
    return (make, arguments, *rest) if rest else (make, arguments, links, None, None, rebuild.set_attributes)


def reduce_storage(packing: Packing, storage: Any) -> Any:
    if storage.device.type != "cpu" or packing.devices.device_of(storage):
        raise CannotMove("it holds a bare GPU storage")
    if not storage.nbytes():
        return rebuild.new_storage, (0,)
    if storage.filename and (mapping := file_mapping_at(storage.data_ptr())):
        return rebuild.mapped_storage, (mapping.path, storage.nbytes())
    memory, start = packing.regions.locate(storage)
    return rebuild.storage_within, (memory, storage.data_ptr() - start, storage.nbytes())


def reduce_typed_storage(packing: Packing, storage: Any) -> Any:
    return rebuild.typed_storage, (storage._untyped_storage, storage.dtype)


def reduce_generator(packing: Packing, generator: Any) -> Any:
    if generator.device.type != "cpu":
        raise CannotMove("it holds a GPU random generator")
    return NotImplemented


def reduce_gradient_scaler(packing: Packing, scaler: Any) -> Any:
    """Its own pickling reads the device, and refuses between `step` and `update`."""
    attributes = dict(vars(scaler))
    if under_way := attributes.get("_per_optimizer_states"):  # They are filed under the optimizers' ids.
        attributes["_per_optimizer_states"] = type(under_way)(under_way.default_factory)
        if any(state["stage"].name == "UNSCALED" for state in under_way.values()):
            packing.remarks.append(("Gradients that were already unscaled must be computed again for {}.", scaler))
    return copyreg.__newobj__, (type(scaler),), attributes  # type: ignore[attr-defined]


def reduce_optimizer(packing: Packing, optimizer: Any) -> Any:
    """torch keeps three attributes only, dropping hooks, a scheduler's link, and what LBFGS and subclasses add."""
    if type(optimizer).__getstate__ is not sys.modules["torch"].optim.Optimizer.__getstate__:
        return NotImplemented
    return copyreg.__newobj__, (type(optimizer),), vars(optimizer)  # type: ignore[attr-defined]
