"""Memory and processor time that the kernel takes for itself."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import KERNELS, kernel, plain_row, ratio_row, run, timed

THREADS = "import threading\nfor _ in range({}): threading.Thread(target=threading.Event().wait, daemon=True).start()"
WATCHED_SECONDS = 10
CLASS_SIZE = 20


def supervisor_cpu(nb):
    with open(f"/proc/{nb.process.pid}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9


def watching(nb, code):
    """In percent of one core."""
    cell = nb.send(code)
    time.sleep(1)
    before = supervisor_cpu(nb)
    time.sleep(WATCHED_SECONDS)
    used = supervisor_cpu(nb) - before
    nb.wait(cell)
    return 100 * used / WATCHED_SECONDS


def a_class(name, **settings):
    """Seconds until all have run a cell, seconds for 20 more each, and their memory with shared pages counted once."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CLASS_SIZE) as pool:
        notebooks = []
        kernels = [kernel(name, "1", **settings) for _ in range(CLASS_SIZE)]
        start = timed(lambda: notebooks.extend(pool.map(stack.enter_context, kernels)))
        cells = timed(lambda: list(pool.map(lambda nb: [run(nb, "x = 1") for _ in range(20)], notebooks)))
        time.sleep(1)
        return start, cells, sum(process.memory_full_info().pss for nb in notebooks for process in nb.processes()) / 1e6


def rows():
    with kernel(KERNELS[1], "for i in range(100_000): print(i)") as nb:
        nb.crash()
        yield plain_row("Supervisor memory, after a flood and a crash", nb.process.memory_info().rss / 1e6, "MB", 50)
    busy = f"import time; end = time.time() + {WATCHED_SECONDS + 1.5}\nwhile time.time() < end: pass"
    for threads, goal in ((20, 1), (500, None)):
        with kernel(KERNELS[1], THREADS.format(threads)) as nb:
            for state, code in (("idle", "pass"), ("busy", busy)):
                yield plain_row(f"Watching {threads} threads, {state}", watching(nb, code), "% of a core", goal)
    starts, cells, memories = zip(*map(a_class, KERNELS), strict=True)
    yield ratio_row(f"{CLASS_SIZE} kernels starting at once", *starts)
    yield ratio_row(f"{CLASS_SIZE} kernels running 20 trivial cells each", *cells)
    yield ratio_row(f"{CLASS_SIZE} kernels' memory", *memories, 1.5, unit="MB")
    without_undo = a_class(KERNELS[1], undo_memory=0)[2]
    yield ratio_row("The same with `undo_memory=0`", memories[0], without_undo, unit="MB")
