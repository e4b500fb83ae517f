"""Stops other code from reaching the device while a copy of the process pickles its objects."""

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_torch.base.objects import attributes_of, is_a, with_subclasses
from safe_torch.variables.gpu.devices import Devices
from safe_torch.variables.memory import storage_of
from safe_torch.variables.reasons import CannotMove

# Pickling any of these reads the device. By module and class: its library's name, and whether one lies on the host.
_OTHER_ARRAYS: dict[tuple[str, str], tuple[str, Callable[[Any], bool]]] = {
    ("cupy", "ndarray"): ("CuPy", lambda _: False),
    ("jax._src.array", "ArrayImpl"): ("JAX", lambda it: all(each.platform == "cpu" for each in it.sharding.device_set)),
    ("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase"): ("Numba", lambda _: False),
    ("pycuda.gpuarray", "GPUArray"): ("PyCUDA", lambda _: False),
    ("tensorflow.python.framework.ops", "EagerTensor"): ("TensorFlow", lambda it: "CPU" in it.backing_device),
    ("cudf", "DataFrame"): ("cuDF", lambda _: False),
    ("cudf", "Series"): ("cuDF", lambda _: False),
}


def is_another_librarys_device_array(value: Any) -> bool:
    """In a copy of the process, nothing may pickle or print one."""
    return any(is_a(value, *names) and not is_on_host(value) for names, (_, is_on_host) in _OTHER_ARRAYS.items())


def refuse_other_libraries_arrays() -> None:
    """For good, and for every pickler, since an object may pickle its parts by itself."""
    for (module, name), (library, is_on_host) in _OTHER_ARRAYS.items():
        base = attributes_of(sys.modules.get(module)).get(name)
        for kind in with_subclasses(base) if isinstance(base, type) else ():
            copyreg.pickle(kind, functools.partial(_reduce_only_on_the_host, library, is_on_host))


def _reduce_only_on_the_host(library: str, is_on_host: Callable[[Any], bool], array: Any) -> Any:
    if not is_on_host(array):
        raise CannotMove(f"it holds a {library} array on the GPU, which a snapshot cannot read")
    return array.__reduce_ex__(4)


def bar_the_device(devices: Devices, beneath_other_modes: bool = False) -> None:
    """For good. torch would not object by itself, because no fork handler has told it that this is a copy."""
    torch = sys.modules["torch"]

    def is_on_device(argument: Any) -> bool:
        if isinstance(argument, torch.device):
            return argument.type not in ("cpu", "meta")
        return (storage := storage_of(argument)) is not None and devices.device_of(storage) is not None

    class Barrier(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[name-defined, misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which would import it

        def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            reads_data = not getattr(operation, "is_view", False)
            if reads_data and any(map(is_on_device, torch.utils._pytree.tree_leaves((arguments, options)))):
                raise CannotMove("pickling it would use the GPU, which a snapshot cannot")
            return operation(*arguments, **(options or {}))

    # A mode that is about to be left takes whichever is on top with it.
    count = torch._C._len_torch_dispatch_stack() if beneath_other_modes else 0
    others = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    for mode in (Barrier(), *reversed(others)):
        torch._C._push_on_torch_dispatch_stack(mode)
