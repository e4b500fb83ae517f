"""Checkpoints in a loop of several minutes that keeps rewriting 1 GiB."""

import ast
import itertools

from benchmarks.large import REWRITE, tensors
from benchmarks.measuring import KERNELS, kernel, plain_row, ratio_row

SECONDS, GIBIBYTES = 240, 1
STOCK_SECONDS = 40  # it takes no checkpoints, so one stretch of its loop is like another
# The machine's own speed drifts by more than 2% in minutes, so each kernel is also measured against its own usual pass.
LOOP = f"""
import os, statistics, time
from safe_torch.base.procfs import children, read
passes, checkpoints, began = [], {{}}, time.monotonic()
while (started := time.monotonic()) < began + SECONDS:
    {REWRITE}
    passes.append(time.monotonic() - started)
    for pid in children(os.getppid()):
        if read(f"/proc/{{pid}}/comm") == "checkpoint\\n":
            checkpoints.setdefault(pid, time.monotonic() - began)
usual = statistics.median(passes)
"""
RESULTS = "statistics.mean(passes), sum(t - usual for t in passes[1:] if t > 3 * usual), [*checkpoints.values()]"


def measure(name, seconds):
    with kernel(name, tensors(GIBIBYTES), f"SECONDS = {seconds}", LOOP) as nb:
        mean, lost, times = ast.literal_eval(nb.value(RESULTS))
        return mean, 100 * lost / seconds, times


def rows():
    (stock, stock_lost, _), (ours, lost, times) = map(measure, KERNELS, (STOCK_SECONDS, SECONDS))
    assert times, "no checkpoint was taken, so there is nothing to measure"
    gaps = [later - earlier for earlier, later in itertools.pairwise([0, *times, SECONDS])]
    yield ratio_row(f"A {SECONDS // 60} min loop that rewrites {GIBIBYTES} GiB, each pass", stock, ours)
    yield plain_row("Of that loop, time lost in slow passes beyond the stock kernel's", lost - stock_lost, "%", 2)
    yield plain_row("Checkpoints in that loop", len(times), "taken")
    yield plain_row("The longest time in that loop without one", max(gaps), "s", 180)
