"""Prints the report, and the answers of `%safe why` and `%safe repro`, for the failures in `reports.toml`.

PYTHONPATH=tests python tests/why/measure.py [CASE...]
"""

import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from driver import Notebook


def measure(case, folder):
    notebook = Notebook(folder)
    try:
        notebook.ok(case["setup"], 240)
        failure = notebook.run(case["cell"], 240)
        print("Cause" + failure.report.partition("Cause")[2].partition("State:")[0])
        for command in ("why", "repro bug"):
            started = time.monotonic()
            print(
                notebook.run(f"%safe {command}", 150).text("stream", "error"), f"[{time.monotonic() - started:.0f} s]"
            )
        if (folder / "bug").exists():
            script = subprocess.run([sys.executable, "repro.py"], cwd=folder / "bug", capture_output=True, timeout=120)
            print("Run apart from Safe Torch, the script ended with", script.returncode)
    finally:
        notebook.close()


if __name__ == "__main__":
    cases = tomllib.loads(Path(__file__).with_name("reports.toml").read_text())
    for name in sys.argv[1:] or cases:
        print(f"\n===== {name} ({cases[name]['report']})", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            measure(cases[name], Path(folder))
