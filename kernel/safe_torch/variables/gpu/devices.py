"""All that a move asks of an accelerator. Tests put a stand-in in its place."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_BACKENDS = ("torch.cuda", "torch.xpu", "torch.mtia")
_POINTER_IS_MAPPED = 13  # CU_POINTER_ATTRIBUTE_MAPPED, and HIP's attribute of the same name
_INVALID_VALUE = 1
# Getters in torch._C that may ask the device, and whose setters are named alike.
_PREFERENCES = ("_get_blas_preferred_backend", "_get_linalg_preferred_backend")


class Devices:
    """torch's devices, by names such as "cuda:0". Only `upload` and `restore_state` may initialise one."""

    # A process that has one of these open has started a driver, through torch or through anything else.
    files: tuple[str, ...] = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")

    def in_use(self) -> bool:
        """Touches no device, and is true in a copy too."""
        return bool(self._initialised_backends())

    def device_of(self, storage: Any) -> str | None:
        """None for the host. Reads metadata only, so it is safe in a copy."""
        device = storage.device
        return None if device.type in ("cpu", "meta") else str(device)

    def is_recording(self) -> bool:
        """Any question about a stream would ruin a graph that is being captured, and a trace would keep our work."""
        backends = self._initialised_backends().values()
        is_capturing = any(getattr(backend, "is_current_stream_capturing", bool)() for backend in backends)
        return is_capturing or sys.modules["torch"]._C._get_tracing_state() is not None

    def is_idle(self, streams: Iterable[Any] = ()) -> bool:
        """Never waits, as `synchronize` would for a kernel that does not end. Raises if the device is dead."""
        own = []
        for kind, backend in self._initialised_backends().items():
            for index in self._started(kind, backend):
                own += [
                    backend.current_stream(index),
                    getattr(backend, "default_stream", backend.current_stream)(index),
                ]
        return all([stream.query() for stream in (*own, *streams)])  # noqa: C419  (each one may raise)

    def is_mapped(self, storage: Any, offset: int) -> bool:
        """Memory can be taken from under a live tensor, and a kernel that read it would kill the device."""
        if storage.device.type != "cuda":
            return True
        ask, forget_error = _pointer_functions()
        answer = ctypes.c_uint64(0)
        status = ask(ctypes.byref(answer), _POINTER_IS_MAPPED, ctypes.c_uint64(storage.data_ptr() + offset))
        if status:
            forget_error()
            return status != _INVALID_VALUE
        return bool(answer.value)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Keeps our operations from the user's tensor subclasses and modes."""
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield

    def download(self, source: Any, target: Any) -> None:
        target.copy_(source)

    def upload(self, storage: Any, device: str) -> Any:
        return bytes_of(storage).to(device).untyped_storage()

    def read_state(self) -> dict[str, Any]:
        """What only the live process can ask for, by backend."""
        torch, states = sys.modules["torch"], {}
        for kind, backend in self._initialised_backends().items():
            state = states[kind] = {
                "current": backend.current_device(),
                "random": [bytes(backend.get_rng_state(index).tolist()) for index in range(backend.device_count())],
            }
            if kind == "cuda":
                state["preferences"] = {getter: getattr(torch._C, getter)() for getter in _PREFERENCES}
            if share := getattr(backend, "get_per_process_memory_fraction", None):
                with contextlib.suppress(RuntimeError):  # Not every allocator has one.
                    state["shares"] = {index: share(index) for index in self._started(kind, backend)}
        return states

    def restore_state(self, states: dict[str, Any]) -> None:
        import torch

        for kind, state in states.items():
            backend = getattr(torch, kind)
            backend.set_device(state["current"])
            for index, random in enumerate(state["random"]):
                backend.set_rng_state(torch.tensor(list(random), dtype=torch.uint8, device="cpu"), index)
            for getter, value in state.get("preferences", {}).items():
                if getattr(torch._C, getter)() != value:
                    getattr(torch._C, getter.replace("_get_", "_set_"))(value)
            for index, share in state.get("shares", {}).items():
                if share < 1:
                    backend.set_per_process_memory_fraction(share, index)

    def _started(self, kind: str, backend: Any) -> list[int]:
        """Asking any other GPU would start it, which takes memory from whoever uses it."""
        if kind != "cuda":
            return [backend.current_device()]
        return list(filter(sys.modules["torch"]._C._cuda_hasPrimaryContext, range(backend.device_count())))

    def _initialised_backends(self) -> dict[str, Any]:
        names = list(_BACKENDS)
        if plug_in := getattr(sys.modules.get("torch._C"), "_get_privateuse1_backend_name", None):
            names.append(f"torch.{plug_in()}")
        return {name.removeprefix("torch."): sys.modules[name] for name in names if _has_started(sys.modules.get(name))}


def current_devices() -> Devices:
    return DEVICES


DEVICES = Devices()


def _has_started(backend: Any) -> bool:
    return bool(getattr(backend, "_initialized", False) or getattr(backend, "is_initialized", bool)())


@functools.cache
def _pointer_functions() -> tuple[Any, Any]:
    """HIP keeps an error for the next caller to find. CUDA's driver does not."""
    torch = sys.modules["torch"]
    if torch.version.hip:
        runtime = ctypes.CDLL(torch._C.__file__)
        return runtime.hipPointerGetAttribute, runtime.hipGetLastError
    return ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute, int


def bytes_of(storage: Any) -> Any:
    """The whole storage as a flat tensor of bytes, with no link to autograd."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
