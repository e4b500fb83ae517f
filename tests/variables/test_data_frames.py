"""Data frames leave a fork in which their library's threads no longer exist."""

import importlib.util

import pytest

from variables.moving import Move


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


@needs("polars")
def test_polars_data_arrives_after_the_thread_pool_was_used(tmp_path):
    cell = """
    import polars as pl, threading
    def build(rows):
        k = pl.col("k")
        part = pl.select(k=pl.int_range(rows) % 7).with_columns(
            text=k.cast(pl.String), kind=k.cast(pl.String).cast(pl.Categorical), pair=pl.concat_list(k, k),
            record=pl.struct(k), level=k.cast(pl.String).cast(pl.Enum(list("0123456"))),
            when=k.cast(pl.Datetime("ms", "UTC")), gaps=pl.when(k > 3).then(k),
        )
        return pl.concat([part, part], rechunk=False)
    frame = build(400_000); alias = frame; frame.group_by("k").len()
    long = pl.int_range(5_000_000, eager=True).alias("n")
    two_chunks = build(10_000)
    no_rows, no_columns, lazy = frame.clear(), pl.DataFrame(), build(5).rechunk().lazy()
    lazy_over_much = frame.lazy()
    class WaitsForThePool(pl.LazyFrame):  # as some releases do, over much data
        def __getstate__(self): threading.Event().wait()
    waiting = WaitsForThePool()
    objects = pl.Series([object()], dtype=pl.Object)
    """
    with Move(cell, tmp_path) as move:
        assert move.lost.keys() == {"objects", "waiting"} and "threads" in move.lost["waiting"]
        assert move.value("lazy_over_much.collect().equals(frame)")
        assert move.value("frame is alias and frame.equals(build(400_000)) and frame.schema == build(1).schema")
        assert move.value("long.name, long.n_chunks(), long.equals(pl.int_range(5_000_000, eager=True))") == (
            "n",
            1,
            True,
        )
        assert move.value("two_chunks.equals(build(10_000)), two_chunks.n_chunks()") == (True, 2)
        assert move.value("no_rows.shape, no_columns.shape, lazy.collect().shape") == ((0, 8), (0, 0), (10, 8))


@needs("pandas")
def test_pandas_objects_that_share_memory_still_copy_on_write(tmp_path):
    cell = """
    import os; os.environ["PANDAS_COPY_ON_WRITE"] = "1"
    import pandas as pd
    def build():
        when = pd.date_range("2020", periods=2, tz="UTC")
        return pd.DataFrame({"a": [1, 2], "b": [0.5, None], "c": ["x", "y"], "d": when, "e": pd.Categorical([1, 1])})
    frame = build(); column = frame["a"]; head = frame[:1]; grouped = frame.set_index(["c", "d"])
    numbers = pd.Series([1, 2]); index = pd.Index(numbers); days = pd.date_range("2020", periods=2)
    """
    with Move(cell, tmp_path) as move:
        assert (move.lost, move.notes) == ({}, [])
        assert move.value("column.iloc[0] = 9; head.iloc[0, 1] = 9.0; frame.equals(build())")
        assert move.value("numbers.iloc[0] = 9; index.tolist(), days.freqstr") == ([1, 2], "D")
        assert move.value("grouped.equals(build().set_index(['c', 'd']))")
