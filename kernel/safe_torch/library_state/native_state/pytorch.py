"""torch's native switches. Reading them touches no device; those that would are in `gpu.devices`."""

import contextlib
import inspect
import sys
from typing import Any

from safe_torch.base.words import listed
from safe_torch.library_state.native_state.setting import Setting, When, unless_equal
from safe_torch.variables.reasons import CannotMove

# Getters in torch._C, whose setters are named alike. Versions differ, so any may be missing.
_SWITCHES = (
    "_get_float32_matmul_precision",
    "_get_autograd_fallback_mode",
    "_get_cpu_allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_bf16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_accumulation",
    "_get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cudnn_allow_tf32",
    "_get_cudnn_benchmark",
    "_get_cudnn_deterministic",
    "_get_cudnn_enabled",
    "_get_deterministic_fill_uninitialized_memory",
    "_get_math_sdp_allow_fp16_bf16_reduction",
    "_get_miopen_immediate",
    "_get_mkldnn_deterministic",
    "_get_mkldnn_enabled",
    "_get_nnpack_enabled",
    "_get_qengine",
    "_get_warnAlways",
    "get_num_interop_threads",
    "get_num_threads",
    "is_autocast_cache_enabled",
)
_SETTERS_NAMED_OTHERWISE = {
    "_get_cudnn_sdp_enabled": "_set_sdp_use_cudnn",
    "_get_flash_sdp_enabled": "_set_sdp_use_flash",
    "_get_math_sdp_enabled": "_set_sdp_use_math",
    "_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient",
    "_check_sparse_tensor_invariants": "_set_check_sparse_tensor_invariants",
    "_is_multithreading_enabled": "_set_multithreading_enabled",
    "is_autocast_cache_enabled": "set_autocast_cache_enabled",
}
_PRECISIONS = (
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
)
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")


def _switches(torch: Any) -> dict[str, Any]:
    values = {}
    for getter in (*_SWITCHES, *_SETTERS_NAMED_OTHERWISE):
        # The older precision getters raise once the newer setters have been used.
        with contextlib.suppress(AttributeError, RuntimeError):
            values[getter] = getattr(torch._C, getter)()
    return values


def _set_switches(torch: Any, values: dict[str, Any]) -> None:
    for getter, value in values.items():
        if getattr(torch._C, getter)() != value:
            setter = getattr(torch._C, _SETTERS_NAMED_OTHERWISE.get(getter, getter.replace("get_", "set_", 1)))
            setter(*value) if isinstance(value, tuple) else setter(value)


def _precisions(torch: Any) -> dict[tuple[str, str], str] | None:
    getter = getattr(torch._C, "_get_fp32_precision_getter", None)
    return getter and {place: getter(*place) for place in _PRECISIONS}


def _set_precisions(torch: Any, values: dict[tuple[str, str], str]) -> None:
    for place, value in values.items():
        if torch._C._get_fp32_precision_getter(*place) != value:
            torch._C._set_fp32_precision_setter(*place, value)


def _determinism(torch: Any) -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _autocast(torch: Any) -> dict[str, tuple[bool, Any]]:
    return {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES}


def _set_autocast(torch: Any, states: dict[str, tuple[bool, Any]]) -> None:
    for kind, (is_enabled, dtype) in states.items():
        torch.set_autocast_enabled(kind, is_enabled)
        torch.set_autocast_dtype(kind, dtype)


def _flushes_denormals(_: Any) -> bool:
    """torch has no getter, but the processor's mode shows in any arithmetic."""
    return sys.float_info.min / 2 == 0


def _default_device(torch: Any) -> str | None:
    """`get_default_device` would make a tensor there."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


def _seed_for_later(torch: Any) -> int | None:
    """Until CUDA starts, `manual_seed` only leaves it a note."""
    note = None if torch.cuda._initialized else torch.cuda._lazy_seed_tracker.manual_seed_all_cb
    return note and inspect.getclosurevars(note[0]).nonlocals["seed"]


def _refuse_modes(torch: Any) -> None:
    function_modes = torch.overrides._get_current_function_mode_stack()
    if torch.is_inference_mode_enabled() or any(type(mode).__name__ != "DeviceContext" for mode in function_modes):
        raise CannotMove("one was entered and never left")


def _refuse_missing_operators(library: Any, defined: set[str]) -> None:
    if missing := defined - library._defs:
        raise CannotMove(f"define {listed(sorted(missing), 5)} again")


def _refuse_process_group(distributed: Any) -> None:
    if distributed.is_available() and distributed.is_initialized():
        raise CannotMove("call init_process_group again")


SETTINGS = (
    Setting("torch's switches", "torch", _switches, _set_switches),
    Setting("torch's float32 precision", "torch", _precisions, _set_precisions),
    Setting(
        "torch's default dtype",
        "torch",
        lambda torch: torch.get_default_dtype(),
        lambda torch, dtype: torch.set_default_dtype(dtype),
    ),
    Setting(
        "torch's determinism",
        "torch",
        _determinism,
        lambda torch, mode: torch._C._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
    Setting(
        "torch's anomaly detection",
        "torch",
        lambda torch: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda torch, mode: torch.set_anomaly_enabled(*mode),
    ),
    Setting(
        "torch's flushing of denormals",
        "torch",
        _flushes_denormals,
        unless_equal(_flushes_denormals, lambda torch, mode: torch.set_flush_denormal(mode)),
    ),
    Setting("torch's inference or function mode", "torch", _refuse_modes),
    Setting("torch.distributed's process group", "torch.distributed", _refuse_process_group),
    Setting(
        "torch's custom operators",
        "torch.library",
        lambda library: set(library._defs),
        _refuse_missing_operators,
        When.AFTER_VARIABLES,
    ),
    Setting("torch's autocast", "torch", _autocast, _set_autocast, When.AFTER_THE_OLD_PROCESS),
    Setting(
        "torch's gradient mode",
        "torch",
        lambda torch: torch.is_grad_enabled(),
        lambda torch, mode: torch.set_grad_enabled(mode),
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting(
        "torch's random state",
        "torch",
        lambda torch: torch.get_rng_state(),
        lambda torch, state: torch.set_rng_state(state),
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting(
        "torch's seed for CUDA",
        "torch",
        _seed_for_later,
        lambda torch, seed: torch.cuda.manual_seed_all(seed),
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting(
        "torch's default device",
        "torch",
        _default_device,
        lambda torch, device: torch.set_default_device(device),
        When.AFTER_THE_OLD_PROCESS,
    ),
)
