"""pandas and polars.

pandas frames that shared memory still share it on arrival. Their own pickling forgets who shares with whom, so a write
to one frame would then show in the other.

polars data goes one slice of one column at a time. Operations on a whole frame may wait for polars' thread pool, which
a fork does not have. Slices of a series do not, and they keep the serialised copy small.
"""

import threading
import time
from concurrent.futures import Future, wait
from typing import Any

from safe_torch.variables import rebuild
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove

_SLICE_BYTES = 16 << 20
_WATCH_SECONDS = 1.0
_IDLE_CPU_SECONDS = 0.002


def reduce_pandas_sharers(packing: Packing, sharers: Any) -> Any:
    """Arrives empty; each frame and index signs up again."""
    return type(sharers), ()


def reduce_pandas_frame(packing: Packing, frame: Any) -> Any:
    make, arguments, state, *_ = frame.__reduce_ex__(2)
    sharers = [getattr(block, "refs", None) for block in frame._mgr.blocks]
    return make, arguments, (state, sharers), None, None, rebuild.fill_pandas_frame


def reduce_pandas_index(packing: Packing, index: Any) -> Any:
    make, arguments, *_ = index.__reduce__()
    return make, arguments, vars(index).get("_references"), None, None, rebuild.fill_pandas_index


def reduce_polars_frame(packing: Packing, frame: Any) -> Any:
    if not frame.width:
        return NotImplemented
    arguments = (type(frame), frame.get_columns())
    return rebuild.polars_frame, arguments, _attributes(frame, "_df"), None, None, rebuild.update_attributes


def reduce_polars_series(packing: Packing, series: Any) -> Any:
    rows = max(1, len(series) * _SLICE_BYTES // max(series.estimated_size(), _SLICE_BYTES))
    # A slice that spans two chunks is joined by the pool.
    chunks = series.get_chunks() if series.n_chunks() > 1 else [series]
    slices = [chunk.slice(start, rows) for chunk in chunks for start in range(0, max(len(chunk), 1), rows)]
    numbers = [packing.outbox.post("polars", (rebuild.polars_slice, (part.__getstate__(),))) for part in slices]
    arguments = (type(series), packing, numbers, len(chunks) == 1)
    return rebuild.polars_series, arguments, _attributes(series, "_s"), None, None, rebuild.update_attributes


def reduce_polars_lazy_frame(packing: Packing, frame: Any) -> Any:
    """A plan cannot be taken apart, and one over much in-memory data waits for the pool. Give up once it idles."""
    reduced: Future[Any] = Future()

    def reduce() -> None:
        try:
            reduced.set_result(frame.__reduce_ex__(2))
        except BaseException as error:
            reduced.set_exception(error)

    threading.Thread(target=reduce, daemon=True).start()
    while True:
        cpu_before = time.process_time()
        if wait([reduced], _WATCH_SECONDS).done:
            return reduced.result()
        if time.process_time() - cpu_before < _IDLE_CPU_SECONDS:
            raise CannotMove("it holds a polars LazyFrame that could not be saved without polars' threads")
        packing.tick()


def _attributes(value: Any, native: str) -> dict[str, Any] | None:
    return {name: attribute for name, attribute in vars(value).items() if name != native} or None
