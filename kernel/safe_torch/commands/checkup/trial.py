"""Starts a kernel with this Python and the user's settings, crashes it, and records what happened."""

import os
import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from safe_torch.base.incident import Incident
from safe_torch.evidence import waits
from safe_torch.report.json_format import from_json

FAULT_ADDRESS = 0x18  # not zero, which is also what a wild address reads as
_TIMEOUT_SECONDS = 60
_PAUSE_SECONDS = 0.6  # where a snapshot is dear, the kernel takes it only once it is left idle
# One thread joins a native one, and another echoes.
_START_THREADS = """
import queue, threading
libc, sleeper = ctypes.CDLL(None), ctypes.c_ulong()
libc.pthread_create(ctypes.byref(sleeper), None, libc.pause, None)
threading.Thread(target=libc.pthread_join, args=[sleeper, None], daemon=True).start()
asked, answered = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: answered.put(asked.get()), daemon=True).start()
print(os.getpid())
"""
# libc parses a regular expression by recursion.
_OVERFLOW_A_THREAD = """
threading.stack_size(1 << 18)
parser = threading.Thread(target=libc.regcomp, args=[ctypes.create_string_buffer(256), b"(" * 100_000, 1])
parser.start(); parser.join()
"""


@dataclass
class Trial:
    started: bool = False
    waits_are_readable: bool = False
    error_name: str = ""
    incident: Incident | None = None
    rolled_back: bool = False
    joins_are_readable: bool = False
    overflow: Incident | None = None  # the second crash, with threads running
    thread_came_back: bool = False
    breakdown: str = ""  # why the trial ended early


class _ThisPython(KernelManager):
    """Independent of the installed kernelspecs, which may be what is broken."""

    @property
    def kernel_spec(self) -> KernelSpec:
        return KernelSpec(argv=[sys.executable, "-m", "safe_torch", "-f", "{connection_file}"], language="python")


def run_trial() -> Trial:
    trial = Trial()
    trial.breakdown = in_a_kernel(lambda client, reports: _crash_and_look(client, reports, trial)) or trial.breakdown
    return trial


def in_a_kernel(work: Callable[[BlockingKernelClient, Path], None]) -> str:
    """The work is given a client and the folder of reports. Returns why it ended early, or ""."""
    with tempfile.TemporaryDirectory(prefix="safe-torch-doctor-") as name, tempfile.TemporaryFile() as log:
        folder = Path(name)
        manager = _ThisPython(ip="127.0.0.1", connection_file=str(folder / "connection.json"))
        try:
            manager.start_kernel(
                extra_arguments=[f"--SafeTorch.report_dir={folder / 'reports'}"],
                env=os.environ | {"IPYTHONDIR": str(folder / "ipython")},
                cwd=name,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            client = manager.client()
            client.start_channels()
            try:
                client.wait_for_ready(_TIMEOUT_SECONDS)
                work(client, folder / "reports")
            finally:
                client.stop_channels()
        except (OSError, RuntimeError, ValueError) as error:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
            return ". Its last words: ".join([str(error), *last_words])
        finally:
            if manager.has_kernel:
                manager.shutdown_kernel()
    return ""


def _crash_and_look(client: BlockingKernelClient, reports: Path, trial: Trial) -> None:
    error_name, worker = execute(client, "import ctypes, os; kept = ['before']; print(os.getpid())")
    if error_name:  # the supervisor answers even when its worker cannot start
        incident = _latest_report(reports)
        trial.breakdown = ": ".join([error_name, *(incident.last_words[-1:] if incident else [])])
        return
    trial.started = True
    trial.waits_are_readable = any(waits.of_process(int(worker)).values())
    time.sleep(_PAUSE_SECONDS)
    trial.error_name, _ = execute(client, f"kept.append('during'); ctypes.string_at({FAULT_ADDRESS})")
    trial.incident = _latest_report(reports)
    trial.rolled_back = execute(client, "print(kept)")[1].strip() == "['before']"
    if trial.rolled_back:
        _crash_with_threads(client, reports, trial)


def _crash_with_threads(client: BlockingKernelClient, reports: Path, trial: Trial) -> None:
    """These depend on glibc's layout of a thread, which changes between its releases."""
    worker = int(execute(client, _START_THREADS)[1])
    time.sleep(_PAUSE_SECONDS)
    deadline = time.monotonic() + 2
    while trial.waits_are_readable and not trial.joins_are_readable and time.monotonic() < deadline:
        trial.joins_are_readable = any(wait and wait.kind == "join" for wait in waits.of_process(worker).values())
        time.sleep(0.01)
    if execute(client, _OVERFLOW_A_THREAD)[0] == "NativeCrash":
        trial.overflow = _latest_report(reports)
        trial.thread_came_back = execute(client, "asked.put('yes'); print(answered.get(timeout=3))")[1] == "yes\n"


def _latest_report(folder: Path) -> Incident | None:
    path = max(folder.glob("*.json"), default=None)
    return from_json(path.read_text()) if path else None


def execute(client: BlockingKernelClient, code: str) -> tuple[str, str]:
    """The cell's error name, and what it printed."""
    request, deadline = client.execute(code, stop_on_error=False), time.monotonic() + _TIMEOUT_SECONDS
    error_name = text = ""
    while True:
        message = _next_output(client, deadline)
        content = message["content"] if message["parent_header"].get("msg_id") == request else {}
        if content.get("execution_state") == "idle":
            return error_name, text
        error_name = content.get("ename", error_name)
        if content.get("name") == "stdout":
            text += content["text"]


def _next_output(client: BlockingKernelClient, deadline: float) -> dict[str, Any]:
    while time.monotonic() < deadline:
        try:
            return client.get_iopub_msg(timeout=0.2)
        except queue.Empty:
            if not client.is_alive():
                raise RuntimeError("The kernel died") from None
    raise RuntimeError(f"The kernel gave no answer in {_TIMEOUT_SECONDS} s")
