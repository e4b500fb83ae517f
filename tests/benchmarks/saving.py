"""`%safe save` and `%safe load` against torch and dill, and a move of many small variables against dill.

SAVED_GIB sets the size, which is 4 by default and needs three times as much free memory and disk.
"""

import os
import statistics

import psutil

from benchmarks.large import tensors
from benchmarks.measuring import GIB, KERNELS, kernel, medians, ratio_row, timed

WAYS = {
    "torch": (KERNELS[0], "torch.save(tensors, 'saved')", "tensors = torch.load('saved')"),
    "dill": (KERNELS[0], "dill.dump_module('saved')", "dill.load_module('saved')"),
    "ours": (KERNELS[1], "%safe save saved", "%safe load saved"),
}
SMALL = {"numbers": "n", "lists": "[n, str(n)]", "arrays": "numpy.full(3, n)"}


def save_and_load(way, gibibytes):
    """Into a new file, and then from the page cache into a new kernel that has imported torch."""
    name, save, load = WAYS[way]
    with kernel(name, "import dill", tensors(gibibytes)) as nb:
        saving = timed(nb.ok, save, 600)
        nb.manager.restart_kernel(now=True)
        nb.await_kernel()
        nb.ok("import dill, torch", 600)
        os.sync()
        loading = timed(nb.ok, load, 600)
        assert nb.value("len(tensors), tensors[-1][-1].item()") == "(16, 1.0)"
    return saving, loading


def move_small_variables(name, value):
    imports = "import numpy; " * ("numpy" in value)
    with kernel(name, f"{imports}globals().update((f'v{{n}}', {value}) for n in range(100_000))") as nb:

        def with_dill():
            nb.ok("import dill; dill.dump_module('session.pkl')", 600)
            nb.manager.restart_kernel(now=True)
            nb.await_kernel()
            nb.ok("import dill; dill.load_module('session.pkl')", 600)

        move = with_dill if name == KERNELS[0] else lambda: nb.ok("%safe refresh", 600)
        nb.ask("kernel_info_request")  # answered once the last cell's snapshot has been taken
        return timed(lambda: (move(), nb.ok("v99999")))


def small_rows():
    for kind, value in SMALL.items():
        seconds = medians(KERNELS, lambda name, value=value: move_small_variables(name, value), 3)
        yield ratio_row(f"Moving 100,000 small {kind}, against dill", *seconds, 2)


def large_rows(size):
    if psutil.virtual_memory().available < 3 * size * GIB:
        yield f"| Saving {size:g} GiB: skipped, too little free memory | | | | |"
        return
    samples = {way: [] for way in WAYS}
    for way in ("dill", *("torch", "ours") * 3):  # dill is slow, and there is no goal against it
        samples[way].append(save_and_load(way, size))
    for index, doing in enumerate(("Saving", "Loading")):
        seconds = {way: statistics.median(each[index] for each in samples[way]) for way in WAYS}
        yield ratio_row(f"{doing} {size:g} GiB of tensors, against torch", seconds["torch"], seconds["ours"], 1.3)
        yield ratio_row(f"{doing} {size:g} GiB of tensors, against dill", seconds["dill"], seconds["ours"])


def rows():
    yield from small_rows()
    yield from large_rows(float(os.environ.get("SAVED_GIB", 4)))
