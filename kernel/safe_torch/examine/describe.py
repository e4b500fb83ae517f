"""Metadata of variables, read in a process that may be damaged: no contents, no repr, no user code."""

import contextlib
import itertools
import math
import pathlib
import re
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from safe_torch.base import objects
from safe_torch.base.incident import Value
from safe_torch.base.objects import attributes_of, is_a

_PYTHONS_OWN = re.compile(
    r"_+|_exit_code|__(builtins?|doc|name|package|loader|spec|session|file|annotations|warningregistry|vsc_\w+)__"
)
_ITERATION_LIMIT = re.compile(r"(n_)?(max_?iter(ations|s)?|iter_?max)")
_SAMPLE = 50
_MOST_VARIABLES, _MOST_PARTS, _MOST_PATHS, _LONGEST_PATH = 2000, 200, 200, 300
_TABLES = tuple(itertools.product(("pandas", "polars"), ("DataFrame", "Series")))


class Described(NamedTuple):
    value: Value
    item: Any


def variables_of(shell: Any, among: dict[Any, Any] | None = None) -> dict[str, Any]:
    """What the user defined, without IPython's own names and its cache of outputs. Only strings are names."""
    hidden, missing = shell.user_ns_hidden, object()
    return {
        str(name): value
        for name, value in (dict(shell.user_ns) if among is None else among).items()
        if isinstance(name, str) and hidden.get(name, missing) is not value and not _PYTHONS_OWN.fullmatch(name)
    }


def keys_of(shell: Any) -> list[Any]:
    """The variables, and what was put into `globals()` under other keys."""
    return [*variables_of(shell), *(key for key in list(shell.user_ns) if not isinstance(key, str))]


def type_name(item: Any) -> str:
    return str(type.__dict__["__name__"].__get__(type(item)))


def as_plain_array(item: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    return item if type(item) is ndarray else ndarray.view(item, ndarray)


def as_plain_tensor(item: Any) -> Any:
    """None for a subclass that takes part in dispatch, since any operation on it runs its code."""
    torch = sys.modules["torch"]
    return None if torch._C._dispatch_keys(item).has(torch._C.DispatchKey.Python) else torch.Tensor.detach(item)


def plain_tensors() -> contextlib.AbstractContextManager[Any]:
    """While it lasts, no subclass's `__torch_function__` runs."""
    native = attributes_of(sys.modules.get("torch._C"))
    return native.get("DisableTorchFunction", contextlib.nullcontext)()


def is_sparse_matrix(item: Any) -> bool:
    return is_a(item, "scipy.sparse", "sparray") or is_a(item, "scipy.sparse", "spmatrix")


def parameters_of(module: Any) -> Iterator[Any]:
    """Without `parameters()`, which a model may override."""
    modules, seen = [module], {id(module), id(None)}
    for each in modules:  # it grows meanwhile
        own = attributes_of(each)
        for part in (part for table in ("_parameters", "_modules") for part in own.get(table, {}).values()):
            if id(part) not in seen:
                seen.add(id(part))
                if is_a(part, "torch", "Tensor"):
                    yield part
                else:
                    modules.append(part)


def describe(name: str, item: Any) -> Value | None:
    """Of an array, a table or a module. None for anything else."""
    try:
        with plain_tensors():
            return _describe(Value(name, type_name(item)), item)
    except Exception:  # the library's own refusal, as of a lazy or a half-made object
        return None


def _describe(value: Value, item: Any) -> Value | None:
    if is_a(item, "torch", "Tensor"):
        _describe_tensor(value, item)
    elif is_a(item, "torch.nn", "Module"):
        tensors = list(parameters_of(item))
        devices = sorted({str(tensor.device) for tensor in tensors})
        value.dtype = ", ".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}))
        value.is_module, value.device = True, ", ".join(devices)
        value.size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        value.traits = ["no_storage"] if "meta" in devices else []
    elif is_a(item, "numpy", "ndarray"):
        array = as_plain_array(item)
        value.dtype, value.shape, value.size = array.dtype.name, list(array.shape), array.nbytes
        value.read_only = not array.flags.writeable
        # NumPy asks less of a complex number's address than torch and vector instructions do.
        is_off = array.dtype.kind in "fiuc" and array.size and _address_of(array) % min(array.itemsize, 16)
        value.traits = ["misaligned"] if is_off or not array.flags.aligned else []
    elif is_sparse_matrix(item):
        value.dtype, value.shape = item.dtype.name, [int(length) for length in item.shape]
    elif table := next((getattr(sys.modules[each[0]], each[1]) for each in _TABLES if is_a(item, *each)), None):
        value.shape = list(table.shape.fget(item))
    else:
        return None
    return value


def _address_of(item: Any) -> int:
    if is_a(item, "numpy", "ndarray"):
        return int(as_plain_array(item).__array_interface__["data"][0])
    with plain_tensors(), contextlib.suppress(RuntimeError):  # it has no storage
        return int(sys.modules["torch"].Tensor.data_ptr(item))
    return 0


def has_no_iteration_limit(item: Any) -> bool:
    limits = (
        limit
        for name, limit in attributes_of(item).items()
        if _ITERATION_LIMIT.fullmatch(name if type(name) is str else "")
    )
    return any(limit is None or (type(limit) in (int, float) and limit in (-1, math.inf)) for limit in limits)


def _describe_tensor(value: Value, tensor: Any) -> None:
    value.dtype = str(tensor.dtype).removeprefix("torch.")
    value.shape, value.device = [int(length) for length in tensor.shape], str(tensor.device)
    if tensor.layout != sys.modules["torch"].strided:
        value.type = f"{str(tensor.layout).removeprefix('torch.')} {value.type}"
    elif tensor.numel() and _has_no_storage(tensor):
        value.traits = ["no_storage"]
    elif tensor.numel():
        value.size = tensor.numel() * tensor.element_size()
        span = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (tensor.storage_offset() + span + 1) * tensor.element_size()
        value.storage_too_small = tensor.untyped_storage().nbytes() < needed
        value.traits = ["misaligned"] if _address_of(tensor) % tensor.element_size() else []


def _has_no_storage(tensor: Any) -> bool:
    """As the tensors have that tracing, `vmap` and wrapper subclasses make. Storage resized to nothing is not that."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type == "meta" or (storage.nbytes() > 0 and not storage.data_ptr())
    except RuntimeError:  # it will not even show its storage
        return True


def pointing_into(variables: Mapping[str, Any], spans: Sequence[tuple[int, int]], seconds: float = 0.1) -> list[str]:
    """The variables that hold an array or a tensor whose data begins in one of these ranges of addresses."""
    found = objects.walk(variables, seconds=seconds, depth=8, limit=20_000, separately=True)
    arrays = (each for each in found if is_a(each.item, "torch", "Tensor") or is_a(each.item, "numpy", "ndarray"))
    holders = {name for name, item, _ in arrays if any(start <= _address_of(item) < end for start, end in spans)}
    return [name for name in variables if name in holders]


def paths_in(variables: Mapping[str, Any]) -> list[str]:
    """Where a cell may have written: the paths in variables, and in those that hold settings. The newest first."""
    values = list(variables.values())[: -_MOST_VARIABLES - 1 : -1]
    for value in values[:]:
        settings = value if type(value) is dict else attributes_of(value)
        if type(settings) is dict and len(settings) <= _MOST_PARTS:
            values += settings.values()
    texts = (str(value) for value in values if type(value) in (str, pathlib.PosixPath))
    return list(
        itertools.islice(
            dict.fromkeys(text for text in texts if len(text) <= _LONGEST_PATH and "/" in text), _MOST_PATHS
        )
    )


def largest(variables: Mapping[str, Any], local_variables: Mapping[str, Any], seconds: float = 0.1) -> list[Value]:
    """Those that hold most host memory. Big containers are estimated from a sample."""
    deadline, sized = time.monotonic() + seconds, []
    for name, item in {**variables, **local_variables}.items():
        value = describe(name, item) or Value(name, type_name(item))
        value.size = _size_of(item, 3 if time.monotonic() < deadline else 0)
        value.role = "local" if name in local_variables else ""
        sized.append(value)
    return sorted((value for value in sized if (value.size or 0) >= 1 << 20), key=lambda value: -(value.size or 0))[:5]


def _size_of(item: Any, depth: int) -> int:
    if value := describe("", item):
        if is_a(item, "pandas", "DataFrame") or is_a(item, "pandas", "Series"):
            return int(sys.modules["pandas"].DataFrame(item).memory_usage().sum())
        if is_a(item, "polars", "DataFrame"):
            return int(sys.modules["polars"].DataFrame.estimated_size(item))
        return (value.size or 0) if value.device in ("", "cpu") and value.type != "memmap" else 0
    if any(type(item) is kind for kind in (bytes, bytearray, str, int, float)):
        return sys.getsizeof(item)
    if objects.is_machinery(item) or callable(item):
        return 0
    container = container_type(item)
    parts = dict.values(item) if container is dict else objects.parts_of(item)
    sample = list(itertools.islice(parts, _SAMPLE if depth else 0))
    count: int = container.__len__(item) if container else len(sample)
    distinct = {id(part): part for part in sample}.values()
    held = sum(_size_of(part, depth - 1) for part in distinct)
    return 8 * count + (held * max(count, len(sample)) // len(sample) if len(distinct) > 1 else held)


def container_type(item: Any) -> Any:
    """The built-in one that it is, or derives from."""
    return next((kind for kind in (list, tuple, dict, set, frozenset, deque) if issubclass(type(item), kind)), None)
