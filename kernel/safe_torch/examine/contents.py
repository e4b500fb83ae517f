"""Facts about what arrays hold, and never a value. Only for a throwaway process: reading one can crash or hang."""

import contextlib
import math
import signal
import sys
from collections.abc import Iterator
from typing import Any

from safe_torch.base.incident import Trait, Value
from safe_torch.base.linux import libc_holding_gil
from safe_torch.base.objects import attributes_of, is_a
from safe_torch.examine import describe

_MOST_ELEMENTS = 1 << 23  # of each input; a larger one is read only so far
_UNIT_SCALE = 1000


def prepare(cpu_seconds: float, seconds: float) -> None:
    """The process ends when either has passed."""
    libc_holding_gil.signal(signal.SIGPROF, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    # torch.set_num_threads would wait for pools whose threads are gone. Asking first stops torch undoing our choice.
    if (count_threads := attributes_of(sys.modules.get("torch")).get("get_num_threads")) and count_threads() > 1:
        with contextlib.suppress(AttributeError):  # a build without OpenMP
            libc_holding_gil.omp_set_num_threads(1)


def traits_of(value: Value, item: Any) -> list[Trait]:
    if value.storage_too_small or "no_storage" in value.traits:
        return []
    try:
        with describe.plain_tensors():
            return _traits(item, math.prod(value.shape or [0]))
    except Exception:  # the library's own refusal, as of a dtype or a layout with no order
        return []


def _traits(item: Any, elements: int) -> list[Trait]:
    found: list[Trait] = []
    room = _MOST_ELEMENTS
    for whole in _arrays_in(item):
        count = math.prod(whole.shape)
        if room <= 0 or count == 0:
            continue
        part = whole if count <= room else whole[: max(len(whole) * room // count, 1)]
        room -= count
        is_one_table = count == elements  # not a layer, or a sparse matrix's entries
        lowest, highest = float(part.min()), float(part.max())  # either is NaN if any element is
        if math.isnan(lowest):
            found.append("nan")
        elif math.isinf(lowest) or math.isinf(highest):
            found.append("infinite")
        elif is_one_table and part is whole and _has_equal_rows(whole, lowest == highest):
            found.append("constant")
        elif is_one_table and whole.ndim == 2 and max(-lowest, highest) > _UNIT_SCALE:
            found.append("unscaled")
    return list(dict.fromkeys(found))


def _has_equal_rows(array: Any, all_equal: bool) -> bool:
    if array.ndim == 0 or len(array) < 2:
        return False
    return all_equal or (array.ndim == 2 and bool((array[1] == array[0]).all() and (array == array[0]).all()))


def _arrays_in(item: Any) -> Iterator[Any]:
    """Real numbers in this process's memory, as the library's own classes. A copy must never touch a GPU."""
    if is_a(item, "torch.nn", "Module"):
        for parameter in describe.parameters_of(item):
            yield from _arrays_in(parameter)
    elif is_a(item, "torch", "Tensor"):
        if (tensor := describe.as_plain_tensor(item)) is not None and tensor.device.type == "cpu":
            yield tensor._values() if tensor.is_sparse else tensor
    elif is_a(item, "pandas", "DataFrame") or is_a(item, "pandas", "Series"):
        table = sys.modules["pandas"].DataFrame(item)
        table = table.iloc[: _MOST_ELEMENTS // max(table.shape[1], 1) // 4]  # converting costs more than reading
        yield from _arrays_in(table.select_dtypes("number").to_numpy())
    elif is_a(item, "numpy", "ndarray"):
        if (array := describe.as_plain_array(item)).dtype.kind in "fiu" and not is_a(item, "numpy.ma", "MaskedArray"):
            yield array
    elif describe.is_sparse_matrix(item):
        yield from _arrays_in(attributes_of(item).get("data"))
