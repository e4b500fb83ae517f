"""Runs the unwinder, and says which package each frame of its stacks belongs to."""

import json
import os
import subprocess
from collections.abc import Callable
from typing import IO, Literal, NamedTuple

import msgspec

from safe_torch.base.incident import Frame, Thread
from safe_torch.base.linux import memory_file
from safe_torch.evidence import packages, stacks
from safe_torch.evidence.endings import status_in_words
from safe_torch.examine.runner import Runner

Method = Literal["attach", "passive", "native"]
Registers = dict[int, list[int]]

_ENVIRONMENT = {
    "DEBUGINFOD_URLS": "",  # no downloads while the user waits
    # pystack copies whole mappings, again and again. Reusing its buffers saves a third of its time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


class Stacks(NamedTuple):
    threads: list[Thread]
    gaps: list[str]
    method: Method | Literal[""]


class _Job(NamedTuple):
    pid: int
    method: Method
    registers: Registers
    once_stopped: bool  # it starts up at once, but reads the process only when that has stopped


class _Failed(Exception):
    def __init__(self, why: str, threads: list[Thread] | None = None) -> None:
        super().__init__(why)
        self.threads = threads or []  # Python's frames, if it got that far


class _PtraceDenied(_Failed):
    pass


async def threads_of(
    runner: Runner,
    pid: int,
    methods: tuple[Method, ...],
    registers: Registers | None = None,
    once_stopped: bool = False,
) -> Stacks:
    """From the first method that works, and what is missing if that was not the first."""
    problems: list[_Failed] = []
    for method in methods:
        if method == "passive" and problems and not isinstance(problems[-1], _PtraceDenied):
            continue  # it needs pystack too, and pystack is what failed
        try:
            used, threads = await _unwind(runner, _Job(pid, method, registers or {}, once_stopped))
        except (_Failed, OSError, ValueError) as failure:
            problems.append(failure if isinstance(failure, _Failed) else _Failed(str(failure)))
        else:
            lacking = "Python frames of other threads" if method == "native" else "source lines of native frames"
            gaps = [f"{lacking}, because the unwinder failed: {problem}" for problem in problems[:1]]
            return Stacks(threads, gaps, used)
    partial = next(filter(None, (problem.threads for problem in problems)), [])
    return Stacks(partial, [f"native frames, because the unwinder failed: {problems[0]}"], "")


def annotate(threads: list[Thread], place_frames: Callable[[list[Frame]], None]) -> None:
    """`place_frames` gives the frames of one stack their cells and lines."""
    for thread in threads:
        place_frames(thread.frames)
        stacks.mark_plumbing(thread.frames)
    frames = [frame for thread in threads for frame in thread.frames if not frame.plumbing]
    owners = packages.owners(frame.file if frame.python else frame.library for frame in frames)
    for frame in frames:
        frame.package = owners.get(frame.file if frame.python else frame.library, "")


async def _unwind(runner: Runner, job: _Job) -> tuple[Method, list[Thread]]:
    request = json.dumps(job._asdict())
    with _scratch_file() as output, _scratch_file() as errors:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors, "cwd": "/"}
        unwinder = runner.start("safe_torch.evidence.unwinder", request, env=os.environ | _ENVIRONMENT, **options)
        try:
            status = await unwinder.wait(runner.unwind_seconds)
        finally:
            unwinder.kill()
        output.seek(0)
        errors.seek(0)
        *answers, _ = output.read().split(b"\n")
        last = msgspec.convert(json.loads(answers[-1]), tuple[Method | None, list[Thread]]) if answers else (None, [])
        used, threads = last
        if used:
            return used, threads
        if status is None:
            raise _Failed(f"it took more than {runner.unwind_seconds:g} s", threads)
        text = errors.read().decode(errors="replace").strip()
        if "Operation not permitted" in text or "Permission denied" in text:
            raise _PtraceDenied("ptrace is not permitted here (see `safe-torch doctor`)", threads)
        raise _Failed(text.splitlines()[-1][:160] if text and status >= 0 else status_in_words(status), threads)


def _scratch_file() -> IO[bytes]:
    return open(memory_file("unwinder"), "w+b")
