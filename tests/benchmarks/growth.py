"""What must stay flat in a long session."""

from benchmarks.measuring import KERNELS, kernel, medians, plain_row, ratio_row, run, timed

CELLS, CRASHES = 2000, 40


def footprint(nb):
    """The worker's mappings, and its MiB."""
    worker = nb.worker()
    memory = worker.memory_info()
    return len(worker.memory_maps(grouped=False)), (memory.rss - memory.shared) / (1 << 20)


def rows():
    with kernel(KERNELS[1]) as new, kernel(KERNELS[1]) as old:
        for _ in range(CELLS // 100):
            run(old, *["x = 1"] * 100)
        times = medians((new, old), lambda nb: timed(run, nb, *["x = 1"] * 20) / 20, 7)
        yield ratio_row(f"A trivial cell in Run All after {CELLS:,} others, against a new kernel's", *times, 1.2)
    with kernel(KERNELS[1]) as nb:
        sizes = []
        for _ in range(2):
            for _ in range(CRASHES // 2):
                nb.crash()
            sizes.append(footprint(nb))
        mappings, mebibytes = ((later - earlier) / (CRASHES // 2) for earlier, later in zip(*sizes, strict=True))
        yield plain_row("Each rollback leaves behind", mappings, "mappings")
        yield plain_row("Each rollback leaves behind", mebibytes, "MiB")
