"""What code commonly sets for a while and then sets back, noted before each statement of a cell.

A rescue skips the user's own clean-up, whose work this may have been. No `with` or `try` outlasts its statement, so
how things stood before the statement is how that clean-up would have left them.
"""

import contextvars
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from safe_torch.base.errors import logged

_STREAMS = ("stdin", "stdout", "stderr")
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


class TorchModes(NamedTuple):
    gradients: bool = True
    inference: bool = False
    autocast: bool = False
    dispatch_modes: int = 0
    function_modes: int = 0
    default_device: Any = None


class Surroundings:
    def __init__(self) -> None:
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._folder = _working_folder()
        self._modes = _torch_modes()
        self.context = contextvars.copy_context()

    def context_changes(self) -> dict[contextvars.ContextVar[Any], object]:
        now = contextvars.copy_context().items()
        return {key: value for key, value in now if key not in self.context or self.context[key] is not value}

    def restore(self, skipped_clean_up: bool) -> list[str]:
        """Returns what had changed. With no clean-up skipped, a stream or a folder was meant to last."""
        changed: list[str] = []
        if _torch_modes() != self._modes:
            with logged("resetting torch's modes"):
                changed.extend(_restore_torch(sys.modules["torch"], self._modes))
        if not skipped_clean_up:
            return changed
        for name, stream in zip(_STREAMS, self._streams, strict=True):
            if (present := getattr(sys, name)) is not stream:
                keep_for_ever(present)  # it may be a file, which closing would write to
                setattr(sys, name, stream)
                changed.append(f"sys.{name}")
        if _working_folder() != self._folder and os.path.isdir(self._folder):
            os.chdir(self._folder)
            changed.append("the working folder")
        return changed


def keep_for_ever(value: object) -> None:
    """Not even the interpreter's exit will finalize it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""


def _torch_modes() -> TorchModes:
    try:
        torch = sys.modules["torch"]
        native, device = torch._C, getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return TorchModes(
            native.is_grad_enabled(),
            native.is_inference_mode_enabled(),
            native._is_any_autocast_enabled(),
            sum(not _is_ours(native._get_dispatch_stack_at(at)) for at in range(native._len_torch_dispatch_stack())),
            native._len_torch_function_stack() - (device is not None),
            device and device.device,
        )
    except (KeyError, AttributeError):  # it has not been imported, or only in part
        return TorchModes()


def _is_ours(mode: object) -> bool:
    """The one that keeps a copy from the GPU."""
    return type(mode).__module__.startswith("safe_torch.")


def _restore_torch(torch: Any, before: TorchModes) -> Iterator[str]:
    native = torch._C
    while _torch_modes().function_modes > before.function_modes:
        native._pop_torch_function_stack()
        yield "torch's function modes"
    while _torch_modes().dispatch_modes > before.dispatch_modes:
        mode = native._get_dispatch_stack_at(native._len_torch_dispatch_stack() - 1)
        if _is_ours(mode):
            break
        torch.utils._python_dispatch.TorchDispatchMode.__exit__(mode, None, None, None)
        yield "torch's dispatch modes"
    if _torch_modes().default_device != before.default_device:
        torch.set_default_device(before.default_device)
        yield "torch's default device"
    if _torch_modes().inference != before.inference:
        keep_for_ever(guard := native._InferenceMode(before.inference))  # it has no setter
        guard.__enter__()
        yield "torch's inference mode"
    if _torch_modes().gradients != before.gradients:
        native._set_grad_enabled(before.gradients)
        yield "torch's gradient mode"
    if _torch_modes().autocast and not before.autocast:
        for device in _AUTOCAST_DEVICES:
            torch.set_autocast_enabled(device, False)
        # While it seems to be nested, later blocks would keep casts of weights that have since changed.
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > 0:
            pass
        torch.clear_autocast_cache()
        yield "torch's autocast"
