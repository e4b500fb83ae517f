"""Runs the unwinder, and dresses its stacks with cells, packages and thread names."""

import asyncio
import json
import os
import signal
import subprocess
from typing import IO, Literal, NamedTuple

import msgspec

from safe_torch.base.incident import Thread
from safe_torch.base.linux import memory_file
from safe_torch.base.settings import SafeTorch
from safe_torch.evidence import packages, stacks
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.processes.process import ProcessFailed, Reaper, send_signal, status_in_words
from safe_torch.supervisor.processes.spawning import spawn
from safe_torch.supervisor.processes.worker_handle import WorkerHandle

Method = Literal["attach", "passive", "native"]


class Stacks(NamedTuple):
    threads: list[Thread]
    gaps: list[str]
    method: Method | Literal[""]


class _PtraceDenied(ProcessFailed):
    pass


class Inspector:
    def __init__(self, reaper: Reaper, notebook: Notebook, settings: SafeTorch) -> None:
        self._reaper, self._notebook, self._settings = reaper, notebook, settings

    async def threads_of(
        self, pid: int, methods: tuple[Method, ...], registers: dict[int, list[int]] | None = None
    ) -> Stacks:
        """From the first method that works, and what is missing if that was not the first."""
        problems: list[Exception] = []
        for method in methods:
            if method == "passive" and problems and not isinstance(problems[-1], _PtraceDenied):
                continue  # it needs pystack too, and pystack is what failed
            try:
                used, threads = await self._unwind(pid, method, registers or {})
            except (ProcessFailed, OSError, ValueError) as failure:
                problems.append(failure)
            else:
                lacking = "Python frames of other threads" if method == "native" else "source lines of native frames"
                gaps = [f"{lacking}, because the unwinder failed: {problem}" for problem in problems[:1]]
                return Stacks(threads, gaps, used)
        return Stacks([], [f"native frames, because the unwinder failed: {problems[0]}"], "")

    async def look_at(self, pid: int) -> list[Thread]:
        """For a process that may be healthy: it cannot notice."""
        return (await self.threads_of(pid, ("passive",))).threads if self._settings.use_proc else []

    async def _unwind(self, pid: int, method: Method, registers: dict[int, list[int]]) -> tuple[Method, list[Thread]]:
        request = json.dumps({"pid": pid, "method": method, "registers": registers})
        environment = {**os.environ, "DEBUGINFOD_URLS": ""}  # no downloads while the user waits
        with _scratch_file() as output, _scratch_file() as errors:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors, "cwd": "/"}
            unwinder = spawn("safe_torch.evidence.unwinder", request, env=environment, **options)
            exited = self._reaper.watch(unwinder)
            try:
                await asyncio.wait([exited], timeout=self._settings.unwind_seconds)
            finally:
                if not exited.done():
                    send_signal(unwinder, signal.SIGKILL)
            if not exited.done():
                raise ProcessFailed(f"it took more than {self._settings.unwind_seconds:g} s")
            output.seek(0)
            errors.seek(0)
            if exited.result():
                raise _failure(errors.read().decode(errors="replace"), exited.result())
            return msgspec.convert(json.load(output), tuple[Method, list[Thread]])

    def annotate(self, threads: list[Thread], worker: WorkerHandle | None = None, cell_thread: int = 0) -> None:
        frames = [frame for thread in threads for frame in thread.frames]
        for thread in threads:
            self._notebook.place_frames(thread.frames)
            stacks.mark_plumbing(thread.frames)
            if worker and thread.process is None:
                thread.name = worker.thread_names.get(thread.id, "")
                thread.runs_cell = thread.runs_cell or thread.id == cell_thread
        files = {id(frame): frame.file if frame.python else frame.library for frame in frames if not frame.plumbing}
        owners = packages.owners(files.values())
        for frame in frames:
            frame.package = owners.get(files.get(id(frame), ""), "")


def _scratch_file() -> IO[bytes]:
    return open(memory_file("unwinder"), "w+b")


def _failure(errors: str, status: int) -> ProcessFailed:
    if "Operation not permitted" in errors or "Permission denied" in errors:
        return _PtraceDenied("ptrace is not permitted here (see `safe-torch doctor`)")
    if status < 0 or not errors.strip():
        return ProcessFailed(status_in_words(status))
    return ProcessFailed(errors.strip().splitlines()[-1][:160])
