"""polars data, one slice of one column at a time.

Operations on a whole frame may wait for polars' thread pool, which a fork does not have. Slices of a series do not,
and they keep the serialised copy small.
"""

import threading
import time
from concurrent.futures import Future, wait
from typing import Any

from safe_torch.variables.packing import Packing
from safe_torch.variables.parcels import Inbox
from safe_torch.variables.reasons import CannotMove

_SLICE_BYTES = 16 << 20
_WATCH_SECONDS = 1.0
_IDLE_CPU_SECONDS = 0.002


def reduce_frame(packing: Packing, frame: Any) -> Any:
    if not frame.width:
        return NotImplemented
    return _frame, (type(frame), frame.get_columns()), _attributes(frame, "_df"), None, None, _set_attributes


def reduce_series(packing: Packing, series: Any) -> Any:
    rows = max(1, len(series) * _SLICE_BYTES // max(series.estimated_size(), _SLICE_BYTES))
    # A slice that spans two chunks is joined by the pool.
    chunks = series.get_chunks() if series.n_chunks() > 1 else [series]
    slices = [chunk.slice(start, rows) for chunk in chunks for start in range(0, max(len(chunk), 1), rows)]
    for part in slices:
        packing.outbox.post((_slice, (part.__getstate__(),)))
    arguments = (type(series), packing.outbox, len(slices), len(chunks) == 1)
    return _series, arguments, _attributes(series, "_s"), None, None, _set_attributes


def reduce_lazy_frame(packing: Packing, frame: Any) -> Any:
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


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _slice(state: bytes) -> Any:
    series = __import__("polars").Series()
    series.__setstate__(state)
    return series


def _series(kind: Any, inbox: Inbox, slices: int, contiguous: bool) -> Any:
    whole = inbox.take()
    for _ in range(slices - 1):
        whole.append(inbox.take())
    series = kind.__new__(kind)
    series._s = (whole.rechunk() if contiguous else whole)._s
    return series


def _frame(kind: Any, columns: list[Any]) -> Any:
    frame = kind.__new__(kind)
    frame._df = __import__("polars").DataFrame({column.name: column for column in columns})._df
    return frame
