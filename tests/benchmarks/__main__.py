"""Prints every figure in docs/performance.md, each beside the stock kernel's from the same run.

PYTHONPATH=tests python -m benchmarks [GROUP ...]
"""

import argparse
import os
import platform
import sys
import time
from importlib.metadata import version

from benchmarks import footprint, growth, healthy, isolated, large, long_cell, notebook, recovery, saving, threads

MODULES = (notebook, healthy, threads, recovery, isolated, large, saving, long_cell, growth, footprint)
GROUPS = {module.__name__.rpartition(".")[2]: module for module in MODULES}

parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(GROUPS)}")
chosen = parser.parse_args().groups or list(GROUPS)
if unknown := set(chosen) - set(GROUPS):
    parser.error(f"no such group: {', '.join(unknown)}")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package starts from compiled files
print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}", end=", ")
print(f"ipykernel {version('ipykernel')}, torch {version('torch')}\n")
print("| Measure | Baseline | Safe Torch | Ratio | Goal |\n|---|---|---|---|---|")
for group in chosen:
    started = time.monotonic()
    for row in GROUPS[group].rows():
        print(row, flush=True)
    print(f"({group} took {time.monotonic() - started:.0f} s)", file=sys.stderr)
