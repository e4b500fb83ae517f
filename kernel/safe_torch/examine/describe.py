"""Metadata of variables, read in a process that may be damaged: no contents, no repr, no user code."""

import contextlib
import itertools
import math
import re
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from safe_torch.base.incident import Value

_PYTHONS_OWN = re.compile(
    r"_+|_exit_code|__(builtins?|doc|name|package|loader|spec|session|file|annotations|warningregistry|vsc_\w+)__"
)
_ITERATION_LIMIT = re.compile(r"(n_)?(max_?iter(ations|s)?|iter_?max)")
_SAMPLE = 50


def variables_of(shell: Any) -> dict[str, Any]:
    """What the user defined, without IPython's own names and its cache of outputs. Only strings are names."""
    hidden, missing = shell.user_ns_hidden, object()
    return {
        str(name): value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and hidden.get(name, missing) is not value and not _PYTHONS_OWN.fullmatch(name)
    }


def keys_of(shell: Any) -> list[Any]:
    """The variables, and what was put into `globals()` under other keys."""
    return [*variables_of(shell), *(key for key in list(shell.user_ns) if not isinstance(key, str))]


def attributes_of(item: Any) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}


def is_a(item: Any, module: str, name: str) -> bool:
    """Without importing the module, and without isinstance, which consults a proxy's __class__."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and kind in type(item).__mro__


def describe(name: str, item: Any) -> Value | None:
    kind = type(item).__name__
    if is_a(item, "torch", "Tensor"):
        return _describe_tensor(name, item)
    if is_a(item, "torch.nn", "Module"):
        tensors = list(item.parameters())
        dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
        devices = sorted({str(tensor.device) for tensor in tensors})
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        value = Value(name, kind, is_module=True, dtype=", ".join(dtypes), device=", ".join(devices), size=size)
        value.traits = ["no_storage"] if "meta" in devices else []
        return value
    if is_a(item, "numpy", "ndarray"):
        read_only = not item.flags.writeable
        return Value(name, kind, dtype=item.dtype.name, shape=list(item.shape), size=item.nbytes, read_only=read_only)
    if is_a(item, "scipy.sparse", "sparray") or is_a(item, "scipy.sparse", "spmatrix"):
        return Value(name, kind, dtype=item.dtype.name, shape=[int(length) for length in item.shape])
    if any(is_a(item, library, table) for library in ("pandas", "polars") for table in ("DataFrame", "Series")):
        return Value(name, kind, shape=list(item.shape))
    return None


def has_no_iteration_limit(item: Any) -> bool:
    limits = (limit for name, limit in attributes_of(item).items() if _ITERATION_LIMIT.fullmatch(str(name)))
    return any(limit is None or (type(limit) in (int, float) and limit in (-1, math.inf)) for limit in limits)


def _describe_tensor(name: str, tensor: Any) -> Value:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        dtype = str(tensor.dtype).removeprefix("torch.")
        value = Value(name, type(tensor).__name__, dtype=dtype, shape=list(tensor.shape), device=str(tensor.device))
        if tensor.layout != torch.strided:
            value.type = f"{str(tensor.layout).removeprefix('torch.')} {value.type}"
        elif tensor.numel() and _has_no_storage(tensor):
            value.traits = ["no_storage"]
        elif tensor.numel():
            value.size = tensor.numel() * tensor.element_size()
            span = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
            needed = (tensor.storage_offset() + span + 1) * tensor.element_size()
            value.storage_too_small = tensor.untyped_storage().nbytes() < needed
    return value


def _has_no_storage(tensor: Any) -> bool:
    """As the tensors have that tracing, `vmap` and wrapper subclasses make. Storage resized to nothing is not that."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type == "meta" or (storage.nbytes() > 0 and not storage.data_ptr())
    except RuntimeError:  # it will not even show its storage
        return True


def pointing_into(variables: Mapping[str, Any], spans: Sequence[tuple[int, int]], seconds: float = 0.1) -> list[str]:
    """The variables that hold an array or a tensor whose data begins in one of these ranges of addresses."""
    deadline = time.monotonic() + seconds

    def points_there(item: Any, depth: int) -> bool:
        with contextlib.suppress(Exception):
            if is_a(item, "torch", "Tensor") or is_a(item, "numpy", "ndarray"):
                address = item.ctypes.data if is_a(item, "numpy", "ndarray") else item.data_ptr()
                return any(start <= address < end for start, end in spans)
            if is_a(item, "torch.nn", "Module"):
                return any(points_there(tensor, 0) for tensor in item.parameters())
            if depth and time.monotonic() < deadline:
                return any(points_there(part, depth - 1) for part in itertools.islice(_parts_of(item), _SAMPLE))
        return False

    return [name for name, item in variables.items() if points_there(item, 4)]


def _parts_of(item: Any) -> Collection[Any]:
    if is_a(item, "types", "ModuleType") or callable(item):
        return ()
    if type(item) in (list, tuple, set, frozenset) or is_a(item, "collections", "deque"):
        return item
    return dict.values(item) if is_a(item, "builtins", "dict") else attributes_of(item).values()


def largest(variables: Mapping[str, Any], seconds: float = 0.1) -> list[Value]:
    """The variables that hold most host memory. Big containers are estimated from a sample."""
    deadline, sized = time.monotonic() + seconds, []
    for name, item in variables.items():
        with contextlib.suppress(Exception):
            value = describe(name, item) or Value(name, type(item).__name__)
            value.size = _size_of(item, 3 if time.monotonic() < deadline else 0)
            sized.append(value)
    return sorted((value for value in sized if (value.size or 0) >= 1 << 20), key=lambda value: -(value.size or 0))[:5]


def _size_of(item: Any, depth: int) -> int:
    if is_a(item, "pandas", "DataFrame"):
        return int(item.memory_usage().sum())
    if is_a(item, "polars", "DataFrame"):
        return int(item.estimated_size())
    if is_a(item, "pandas", "Series"):
        return int(item.memory_usage())
    if value := describe("", item):
        return (value.size or 0) if value.device in ("", "cpu") and value.type != "memmap" else 0
    if type(item) in (bytes, bytearray, str, int, float):
        return sys.getsizeof(item)
    parts = _parts_of(item)
    sample = list(itertools.islice(parts, _SAMPLE if depth else 0))
    distinct = {id(part): part for part in sample}.values()
    held = sum(_size_of(part, depth - 1) for part in distinct)
    return 8 * len(parts) + (held * len(parts) // len(sample) if len(distinct) > 1 else held)
