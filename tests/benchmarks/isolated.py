"""What an isolated call costs, against a process pool made for one call."""

from benchmarks.measuring import KERNELS, kernel, medians, ratio_row, run, timed

SETUP = """
import multiprocessing, torch, safe_torch
from concurrent.futures import ProcessPoolExecutor
x = torch.ones(600, 600); x @ x
def job(): return 1
def in_a_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool: return pool.submit(job).result()
in_isolation = safe_torch.isolated(job)
in_a_pool(), in_isolation()
"""
CALLS = 20


def rows():
    for name in KERNELS:
        with kernel(name, SETUP) as nb:
            cells = [f"for _ in range({CALLS}): {call}()" for call in ("in_a_pool", "in_isolation")]
            pool, ours = medians(cells, lambda cell: timed(run, nb, cell) / CALLS, 7)
            yield ratio_row(f"`isolated` in {name}, against a forked pool of one, torch loaded", pool, ours, 1.5)
