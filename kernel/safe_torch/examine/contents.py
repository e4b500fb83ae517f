"""Facts about what arrays hold, found in a disposable copy of the process.

Reading an array can crash or hang, for a bad array may be why we are here. So a forked copy does it, under a time
limit, and tells only facts: no value leaves it.
"""

import contextlib
import faulthandler
import json
import math
import os
import resource
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from safe_torch.base import linux, parking
from safe_torch.base.incident import Trait
from safe_torch.examine.describe import is_a
from safe_torch.examine.inputs import Input

_MOST_ELEMENTS = 1 << 23  # of each input; a larger one is read only so far
_UNIT_SCALE = 1000


def traits_of(inputs: Sequence[Input], seconds: float) -> list[list[Trait]]:
    """In order, as far as the copy got. Only for a process that is to be killed: a fork runs every fork handler."""
    read_end, write_end = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        pid = os.fork()
    if pid == 0:
        try:
            _become_disposable(seconds)
            for value, item in inputs:
                has_data = not value.storage_too_small and "no_storage" not in value.traits
                os.write(write_end, json.dumps(_traits(item) if has_data else []).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(write_end)
    with open(read_end) as answers:
        found = [json.loads(line) for line in answers]
    os.waitpid(pid, 0)
    return found


def _become_disposable(seconds: float) -> None:
    """It dies without a word, a report or a core file."""
    linux.die_with_parent()
    faulthandler.disable()
    for signum in (*parking.FATAL, signal.SIGALRM):
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warnings.simplefilter("ignore")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads were left behind


def _traits(item: Any) -> list[Trait]:
    found: list[Trait] = []
    room = _MOST_ELEMENTS
    with contextlib.suppress(Exception):  # a dtype or a layout with no order
        for whole in _arrays_in(item):
            count = math.prod(whole.shape)
            if room <= 0 or count == 0:
                continue
            part = whole if count <= room else whole[: max(len(whole) * room // count, 1)]
            room -= count
            is_one_table = count == math.prod(getattr(item, "shape", [0]))  # not a layer, or a sparse matrix's entries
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
    """Real numbers in this process's memory. The copy must never touch a GPU."""
    if is_a(item, "torch.nn", "Module"):
        for parameter in item.parameters():
            yield from _arrays_in(parameter)
    elif is_a(item, "torch", "Tensor"):
        if item.device.type == "cpu":
            yield item.detach()._values() if item.is_sparse else item.detach()
    elif is_a(item, "pandas", "DataFrame") or is_a(item, "pandas", "Series"):
        table = item.to_frame() if item.ndim == 1 else item
        table = table.iloc[: _MOST_ELEMENTS // max(table.shape[1], 1) // 4]  # converting costs more than reading
        yield from _arrays_in(table.select_dtypes("number").to_numpy())
    elif is_a(item, "numpy", "ndarray"):
        if item.dtype.kind in "fiu":
            yield item
    elif hasattr(type(item), "nnz"):
        yield from _arrays_in(item.data)
