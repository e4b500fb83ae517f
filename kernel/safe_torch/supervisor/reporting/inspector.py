"""Reads the stacks of the kernel's processes, and gives their frames cells and their threads names."""

import asyncio
import signal
from typing import Any

from safe_torch.base.incident import Thread
from safe_torch.base.settings import SafeTorch
from safe_torch.examine import unwinding
from safe_torch.examine.runner import Launched, Runner
from safe_torch.protocol.questions import PythonStacks
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.processes.process import Reaper, send_signal
from safe_torch.supervisor.processes.spawning import spawn
from safe_torch.supervisor.processes.worker_handle import WorkerHandle


class Inspector(Runner):
    def __init__(self, reaper: Reaper, notebook: Notebook, settings: SafeTorch) -> None:
        self.reaper, self._notebook, self._settings = reaper, notebook, settings
        self.unwind_seconds = settings.unwind_seconds

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def start(self, module: str, *arguments: str, **options: Any) -> Launched:
        pid = spawn(module, *arguments, **options)
        exited = self.reaper.watch(pid)

        async def wait(seconds: float) -> int | None:
            return exited.result() if (await asyncio.wait([exited], timeout=seconds))[0] else None

        return Launched(wait, lambda: None if exited.done() else send_signal(pid, signal.SIGKILL))

    async def look_at(self, pid: int) -> list[Thread]:
        """For a process that may be healthy: it cannot notice. Only Python's frames, if the rest is slow."""
        return (await unwinding.threads_of(self, pid, ("passive",))).threads if self._settings.use_proc else []

    async def python_stacks(self, worker: WorkerHandle, seconds: float) -> list[Thread]:
        """From the worker itself, with no unwinder. None come while native code holds the GIL."""
        return await worker.process.ask(PythonStacks(), seconds) or []

    def annotate(self, threads: list[Thread], worker: WorkerHandle | None = None, cell_thread: int = 0) -> None:
        unwinding.annotate(threads, self._notebook.place_frames)
        for thread in threads:
            if worker and thread.process is None:
                thread.name = worker.thread_names.get(thread.id, "")
                thread.runs_cell = thread.runs_cell or thread.id == cell_thread
