"""Stops other code from reaching the device while a copy of the process pickles its objects."""

import sys
from typing import Any

from safe_torch.variables.gpu.devices import Devices
from safe_torch.variables.reachable import storage_of
from safe_torch.variables.reasons import CannotMove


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
