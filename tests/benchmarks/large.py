"""What grows with the data: copy-on-write, and a move. Needs about 13 GiB of free memory."""

import operator
import re
import time

import psutil

from benchmarks.measuring import GIB, KERNELS, kernel, medians, plain_row, ratio_row, run, timed

REWRITE = "for tensor in tensors: tensor += 1"


def tensors(gibibytes):
    return f"import torch; tensors = [torch.ones({int(gibibytes * GIB) // 4 // 16}) for _ in range(16)]"


def arrays(gibibytes):
    return f"import numpy; tensors = [numpy.ones({int(gibibytes * GIB) // 8 // 16}) for _ in range(16)]"


def copying(data, copy):
    """The least that keeping the old values can cost: fresh memory, filled once."""
    with kernel(KERNELS[0], data) as nb:
        return after_a_pause(nb, f"copies = [each.{copy}() for each in tensors]")


def first_pass(data):
    """Its seconds, the milliseconds that the snapshot before it took, and the GiB that only that snapshot then has."""
    with kernel(KERNELS[1], data) as nb:
        fork = float(re.search(r"took (\d+) ms", nb.ok("%safe status").shown)[1])
        worker = nb.worker()
        time.sleep(2)
        snapshots = [each for each in nb.processes() if each.name() == "snapshot"]
        started, cell = time.perf_counter(), nb.send(f"{REWRITE}\ninput()")
        nb.wait_until(lambda: cell.prompt is not None, 600)
        seconds = time.perf_counter() - started
        extra = sum(each.memory_full_info().pss for each in (worker, *snapshots)) - worker.memory_info().rss
        nb.client.input("")
        nb.wait(cell)
    return seconds, fork, extra / GIB


def first_pass_row(name, data, copy, rounds):
    """In turns, since the price of fresh pages varies threefold from one minute to the next."""
    ways = (lambda: copying(data, copy), lambda: first_pass(data)[0])
    return ratio_row(f"A first in-place pass over {name}, against a copy", *medians(ways, operator.call, rounds), 1.5)


def after_a_pause(nb, code):
    time.sleep(2)
    return timed(run, nb, code)


def rewriting_again(name):
    with kernel(name, tensors(1), REWRITE) as nb:
        return medians([nb], lambda nb: timed(run, nb, REWRITE), 5, pause=2)[0]


def with_dill(gibibytes):
    with kernel(KERNELS[0], tensors(gibibytes)) as nb:

        def move():
            nb.ok("import dill; dill.dump_module('session.pkl')", 600)
            nb.manager.restart_kernel(now=True)
            nb.await_kernel()
            nb.ok("import dill; dill.load_module('session.pkl'); tensors[-1].sum()", 600)

        return timed(move)


def with_refresh(gibibytes):
    with kernel(KERNELS[1], tensors(gibibytes)) as nb:
        return timed(lambda: (nb.ok("%safe refresh", 600), nb.ok("tensors[-1].sum()")))


def rows():
    yield ratio_row("The same in-place pass over 1 GiB, again after 2 s", *map(rewriting_again, KERNELS), 3)
    for size in (0.4, 4):
        if psutil.virtual_memory().available < 3.2 * size * GIB:
            yield f"| {size} GiB: skipped, too little free memory | | | | |"
            continue
        _, fork, extra = first_pass(tensors(size))
        yield first_pass_row(f"{size} GiB of tensors", tensors(size), "clone", 5 if size < 1 else 2)
        if size < 1:  # numpy asks for huge pages, and works on one thread
            yield first_pass_row(f"{size} GiB of arrays", arrays(size), "copy", 5)
        yield plain_row(f"Taking a snapshot of {size} GiB", fork, "ms")
        yield plain_row(f"Extra memory while rewriting {size} GiB", extra, "GiB")
        moves = medians((with_dill, with_refresh), lambda way, size=size: way(size), 3 if size < 1 else 1)
        yield ratio_row(f"Moving {size} GiB, against dill", *moves, 1)
