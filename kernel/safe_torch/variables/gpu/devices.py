"""All that a move asks of an accelerator. Tests put a stand-in in its place."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from safe_torch.base import procfs
from safe_torch.base.objects import instances_of
from safe_torch.variables.origins import is_standard, is_the_kernels, library_of

_BACKENDS = ("torch.cuda", "torch.xpu", "torch.mtia")
_POINTER_IS_MAPPED = 13  # CU_POINTER_ATTRIBUTE_MAPPED, and HIP's attribute of the same name
_INVALID_VALUE = 1
_RELAXED_CAPTURE_MODE, _ATTACH_GLOBAL = 2, 1
_NEVER_CAPTURE = ("tornado", "tqdm", "traitlets", "zmq")  # their threads run in most kernels
MANAGED = "managed"  # memory that the host and the GPU share by paging, which torch takes for the host's
# Getters in torch._C that may ask the device, and whose setters are named alike.
_PREFERENCES = ("_get_blas_preferred_backend", "_get_linalg_preferred_backend")


class Devices:
    """torch's devices, by names such as "cuda:0". Only `upload` and `restore_state` may initialise one."""

    # A process that has one of these open has started a driver, through torch or through anything else.
    files: tuple[str, ...] = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")
    managed_files: tuple[str, ...] = ("/dev/nvidia-uvm",)  # managed memory is a map of one of these
    _maps = procfs.Maps("")

    def in_use(self) -> bool:
        """Touches no device, and is true in a copy too."""
        return bool(self._initialised_backends())

    def device_of(self, storage: Any) -> str | None:
        """None for the host. Reads metadata only, so it is safe in a copy."""
        device = storage.device
        if device.type != "cpu":
            return None if device.type == "meta" else str(device)
        return MANAGED if self._path_behind(storage).startswith(self.managed_files) else None

    def is_shared_with_copies(self, storage: Any) -> bool:
        """Pinned or shared memory of the host. A snapshot has no version of its own, so it needs a host copy too."""
        path = self._path_behind(storage) if storage.device.type == "cpu" else ""
        is_nameless = path.startswith("/dev/zero") or (path.startswith("/dev/shm/") and path.endswith(" (deleted)"))
        return is_nameless or path.startswith(self.files)

    def note_mappings(self) -> None:
        """In the live process. A copy no longer has the driver's, and goes by these."""
        self._maps = procfs.Maps.of(os.getpid())

    def _path_behind(self, storage: Any) -> str:
        mapping = self._maps.at(storage.data_ptr()) if self._maps.mappings else None
        return mapping.path if mapping and mapping.permissions[1::2] == "ws" else ""

    def is_recording(self) -> bool:
        """Any question about a stream would ruin a graph that is being captured, and a trace would keep our work."""
        backends = self._initialised_backends().values()
        is_capturing = any(getattr(backend, "is_current_stream_capturing", bool)() for backend in backends)
        if is_capturing or sys.modules["torch"]._C._get_tracing_state() is not None:
            return True
        # torch lists no captures, but whoever makes one holds its stream. Looking for those takes a while.
        return _another_thread_is_at_work() and any(map(self._is_capturing, instances_of(*self._stream_classes())))

    def _stream_classes(self) -> list[type]:
        return [sys.modules["torch"].cuda.Stream] if "cuda" in self._initialised_backends() else []

    def _is_capturing(self, stream: Any) -> bool:
        status = ctypes.c_int(0)
        if handle := stream.cuda_stream:  # The default stream cannot be captured.
            _driver("StreamIsCapturing")(ctypes.c_void_p(handle), ctypes.byref(status))
        return bool(status.value)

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
        answer = ctypes.c_uint64(0)
        address = ctypes.c_uint64(storage.data_ptr() + offset)
        status = _driver("PointerGetAttribute")(ctypes.byref(answer), _POINTER_IS_MAPPED, address)
        if status:
            if sys.modules["torch"].version.hip:  # which keeps an error for the next caller to find
                _driver("GetLastError")()
            return status != _INVALID_VALUE
        return bool(answer.value)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Keeps our operations from the user's tensor subclasses and modes, and from other threads' captures."""
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), self._ignoring_captures():
            yield

    @contextlib.contextmanager
    def _ignoring_captures(self) -> Iterator[None]:
        """By default, an allocation or a wait in any thread ruins a capture. A thread can exempt its own calls."""
        if "cuda" not in self._initialised_backends():
            yield
            return
        mode, exchange = ctypes.c_int(_RELAXED_CAPTURE_MODE), _driver("ThreadExchangeStreamCaptureMode")
        exchange(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange(ctypes.byref(mode))

    def download(self, source: Any, target: Any) -> None:
        target.copy_(source)

    def upload(self, storage: Any, device: str) -> Any:
        if device != MANAGED:
            return bytes_of(storage).to(device).untyped_storage()
        torch = sys.modules["torch"]
        managed = torch.frombuffer(self._allocate_managed(storage.nbytes()), dtype=torch.uint8)
        return managed.copy_(bytes_of(storage)).untyped_storage()

    def _allocate_managed(self, size: int) -> Any:
        """A buffer that frees its memory when it is dropped."""
        torch, address = sys.modules["torch"], ctypes.c_uint64(0)
        torch.cuda.synchronize()  # The driver needs a current context.
        if status := _cuda_driver("MemAllocManaged")(ctypes.byref(address), ctypes.c_size_t(size), _ATTACH_GLOBAL):
            raise RuntimeError(f"the driver gave no managed memory (error {status})")
        buffer = (ctypes.c_char * size).from_address(address.value)
        weakref.finalize(buffer, _free_managed, address, os.getpid()).atexit = False
        return buffer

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
                # Not every allocator has one. torch 2.8 and 2.9 leave the device that was asked about current.
                with contextlib.suppress(RuntimeError), backend.device(state["current"]):
                    state["shares"] = {index: share(index) for index in self._started(kind, backend)}
        return states

    def restore_state(self, states: dict[str, Any]) -> None:
        import torch

        for kind, state in states.items():
            backend = getattr(torch, kind)
            backend.set_device(state["current"])  # first, so that no other device is started by the way
            for index, random in enumerate(state["random"]):
                backend.set_rng_state(torch.tensor(list(random), dtype=torch.uint8, device="cpu"), index)
            for getter, value in state.get("preferences", {}).items():
                if getattr(torch._C, getter)() != value:
                    getattr(torch._C, getter.replace("_get_", "_set_"))(value)
            for index, share in state.get("shares", {}).items():
                if share < 1:
                    with backend.device(state["current"]):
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


def _another_thread_is_at_work() -> bool:
    """In code of the user's or of a library, where a capture could be under way."""
    others = sys._current_frames()
    del others[threading.get_ident()]  # This frame would hold itself, and with it its callers' tensors.
    for innermost in others.values():
        for frame, _ in traceback.walk_stack(innermost):
            module = str(frame.f_globals.get("__name__"))
            is_harmless = is_the_kernels(module) or is_standard(module) or library_of(module) in _NEVER_CAPTURE
            if module == "__main__" or not is_harmless:
                return True
    return False


@functools.cache
def _driver(name: str) -> Any:
    """A function of CUDA's driver, or its twin in HIP."""
    torch = sys.modules["torch"]
    return getattr(ctypes.CDLL(torch._C.__file__), f"hip{name}") if torch.version.hip else _cuda_driver(name)


def _cuda_driver(name: str) -> Any:
    return getattr(ctypes.CDLL("libcuda.so.1"), f"cu{name}")


def _free_managed(address: ctypes.c_uint64, owner: int) -> None:
    if os.getpid() == owner:
        _cuda_driver("MemFree_v2")(address)


def bytes_of(storage: Any) -> Any:
    """The whole storage as a flat tensor of bytes, with no link to autograd."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
