"""Starts one confined rerun, watches its time and memory, and leaves nothing of it running.

There are three places to start one, and none suits every failure:

- A fork of the failed process has the very objects, with their strides, mappings and handles. But it keeps the locks
  and any damage of the failed call, and has lost its threads, so a hang there proves nothing.
- A fork of the kernel is healthy, and must run the cell from its start.
- A fresh process can have another environment, and has only what a script can give it.
"""

import builtins
import contextlib
import ctypes
import faulthandler
import functools
import gc
import io
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from safe_torch.base import linux, parking, procfs
from safe_torch.evidence.memory_limits import Limit
from safe_torch.examine import faults
from safe_torch.forking import interpreter
from safe_torch.forking.child import fork_with_threads
from safe_torch.rerun import confinement
from safe_torch.rerun.experiments import programs
from safe_torch.rerun.experiments.detaching import detach
from safe_torch.rerun.experiments.failure import Cannot, FailedFrames
from safe_torch.rerun.experiments.outcomes import Ending, RerunOutcome, read_outcome
from safe_torch.rerun.experiments.programs import Program

# It gets the scene, a folder that it may write to, and a function that sends an answer.
Task = Callable[[FailedFrames, Path, Callable[[Any], None]], None]

ANSWER = "_safe_torch_answer"

_OUTPUT, _ANSWERS = ".output", ".answers"
_ANSWER_SECONDS = 20  # for a fork, or for a killed process to end
_IDLE_SECONDS = 3
_OUTPUT_READ = 1 << 18
_FASTEST_GROWTH = 4 << 30  # bytes a second
_HEADROOM = 256 << 20  # we must act before the supervisor does, which would stop the kernel


def serve(scene: FailedFrames, connection: Connection) -> NoReturn:
    """In a copy of the failed process, which runs no code of the user's itself. It ends with the connection."""
    for thread in interpreter.python_threads():  # they are gone, and a fork hook such as IPython's would join one
        if thread.ident != threading.get_ident():
            interpreter.declare_ended(thread)
    files = (each for each in gc.get_objects() if type(each) is io.FileIO and not each.closed)
    writable = {file.fileno() for file in files if file.writable()}  # the copy has them read-only
    while True:
        task, scratch, is_confined = connection.recv()
        pid = _fork(scratch, is_confined, functools.partial(_do, task, scene, scratch), writable)
        connection.send(pid)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _do(task: Task, scene: Any, scratch: Path) -> None:
    with open(scratch / _ANSWERS, "wb", buffering=0) as answers:
        task(scene, scratch, lambda answer: pickle.dump(answer, answers))


def _answers_in(scratch: Path) -> Iterator[Any]:
    cut_off = (FileNotFoundError, EOFError, pickle.UnpicklingError)
    with contextlib.suppress(*cut_off), open(scratch / _ANSWERS, "rb") as file:
        while True:
            yield pickle.load(file)


def _prepare(scratch: Path, is_confined: bool, writable: Set[int]) -> None:
    """In the new process, while it has one thread. If any of this fails, the user's code is not reached."""
    try:
        os.setpgid(0, 0)
        faulthandler.disable()
        faults.allow_exit()
        for signum in (*parking.FATAL, signal.SIGALRM):
            linux.libc.signal(signum, ctypes.c_void_p(signal.SIG_DFL))
        detach(writable)
        output = os.open(scratch / _OUTPUT, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="replace")  # noqa: SIM115
        sys.stdin, builtins.input = open(os.devnull), _no_input  # noqa: SIM115
        _be_expendable(0)
        if is_confined:
            confinement.confine(str(scratch))
        linux.die_with_parent()
    except BaseException:
        with open(scratch / _OUTPUT, "a") as file:
            traceback.print_exc(file=file)
        os._exit(1)


def _be_expendable(pid: int) -> None:
    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    Path(f"/proc/{pid or 'self'}/oom_score_adj").write_text("1000")


def _no_input(*_: object) -> NoReturn:
    raise EOFError("a rerun has no keyboard")


def _fork(scratch: Path, is_confined: bool, work: Callable[[], None], writable: Set[int] = frozenset()) -> int:
    random_state = random.getstate()  # a fork hook seeds it anew
    if pid := fork_with_threads(functools.partial(_prepare, scratch, is_confined, writable)):
        return pid
    try:
        random.setstate(random_state)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        with faults.alternate_stack():
            work()
        os._exit(0)
    except BaseException:  # the user's code may raise anything
        traceback.print_exc()
    finally:
        os._exit(1)


def _execute(program: Program, scope: dict[str, Any], seed: int) -> None:
    # Forks have one layout of memory. A change that passes only by its luck there must not pass every time.
    _kept = ballast(seed) if seed else []
    programs.execute(program, scope)


def ballast(seed: int) -> list[bytearray]:
    """Blocks of all sizes."""
    sizes = random.Random(seed)
    return [bytearray(sizes.randrange(1 << power)) for power in range(5, 22)]


def _execute_at(level: int, program: Program, seed: int, scene: FailedFrames, *_: object) -> None:
    _execute(program, scene.scope(level), seed)


@dataclass
class Reruns:
    failed_copy: Connection  # to `serve`
    namespace: dict[str, Any]  # the kernel's
    folder: Path  # ours, and removed afterwards
    limits: Sequence[Limit]
    is_confined: bool = True
    tick: Callable[[], None] = lambda: None
    _memory_due: float = field(default=0.0, init=False)

    def ask(self, task: Task, seconds: float) -> tuple[list[Any], RerunOutcome]:
        """The answers that the task gave before it ended, however it did. What it wrote stays in `folder`."""
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        outcome = self._in_copy(task, scratch, seconds, None)
        return list(_answers_in(scratch)), outcome

    def ask_kernel(self, program: Program, seconds: float) -> list[Any]:
        """What the program gave to the built-in function named by `ANSWER`."""

        def task(_: object, __: Path, answer: Callable[[Any], None]) -> None:
            setattr(builtins, ANSWER, answer)
            programs.execute(program, self.namespace)

        with self._scratch() as scratch:
            pid = _fork(scratch, self.is_confined, functools.partial(_do, task, None, scratch))
            self._watch(pid, functools.partial(_status_of, pid), scratch, seconds, program)
            return list(_answers_in(scratch))

    def at_failure(self, level: int, program: Program, seconds: float, seed: int = 0) -> RerunOutcome:
        with self._scratch() as scratch:
            return self._in_copy(functools.partial(_execute_at, level, program, seed), scratch, seconds, program)

    def in_kernel(self, program: Program, seconds: float, seed: int = 0) -> RerunOutcome:
        with self._scratch() as scratch:
            pid = _fork(scratch, self.is_confined, functools.partial(_execute, program, self.namespace, seed))
            return self._watch(pid, functools.partial(_status_of, pid), scratch, seconds, program)

    def fresh(
        self, program: Program, seconds: float, environment: Mapping[str, str], beside: Path | None = None
    ) -> RerunOutcome:
        """With `beside`, it runs in a copy of that folder, and not in the notebook's."""
        with self._scratch() as scratch:
            if beside:
                shutil.copytree(beside, scratch, dirs_exist_ok=True)
            (scratch / programs.MAIN_FILE).write_text(program.text, encoding="utf-8")
            command = [sys.executable, "-X", "faulthandler", str(scratch / programs.MAIN_FILE)]
            if self.is_confined:
                command = [sys.executable, "-P", "-m", confinement.__name__, str(scratch), *command]
            with open(scratch / _OUTPUT, "ab") as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=scratch if beside else None,
                    env={**environment, **program.environment},
                    process_group=0,
                )
            with contextlib.suppress(ProcessLookupError, PermissionError):
                _be_expendable(process.pid)
            return self._watch(
                process.pid, lambda wait: process.wait() if wait else process.poll(), scratch, seconds, program
            )

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)

    def _in_copy(self, task: Task, scratch: Path, seconds: float, program: Program | None) -> RerunOutcome:
        def status_of(wait: bool) -> int | None:
            return self._receive() if wait or self.failed_copy.poll() else None

        try:
            self.failed_copy.send((task, scratch, self.is_confined))
            pid = self._receive()
            return self._watch(pid, status_of, scratch, seconds, program, _Idleness(pid).is_long)
        except (EOFError, ConnectionError):
            raise Cannot("the copy of the failed process has ended, as it does when memory runs short") from None

    def _receive(self) -> int:
        if not self.failed_copy.poll(_ANSWER_SECONDS):
            raise Cannot("the copy of the failed process does not answer")
        return self.failed_copy.recv()

    def _watch(
        self,
        pid: int,
        status_of: Callable[[bool], int | None],
        scratch: Path,
        seconds: float,
        program: Program | None,
        is_stuck: Callable[[], bool] = bool,
    ) -> RerunOutcome:
        """`status_of(wait)` is None while the process runs."""
        started, status = time.monotonic(), None
        cut_short: Ending | None = None
        try:
            while not cut_short and (status := status_of(False)) is None:
                taken = time.monotonic() - started
                cut_short = (
                    "memory" if self._is_short_of_memory() else "timeout" if taken > seconds or is_stuck() else None
                )
                self.tick()
                time.sleep(min(0.002 + taken / 10, 0.01))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            if status is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # it may not have made its group yet
                status = status_of(True)
        if cut_short:
            return RerunOutcome(cut_short, time.monotonic() - started)
        return read_outcome(status or 0, _tail(scratch / _OUTPUT), time.monotonic() - started, program)

    def _is_short_of_memory(self) -> bool:
        if time.monotonic() < self._memory_due:
            return False
        rooms = (each.size - each.margin - min(each.size // 8, _HEADROOM) - each.used() for each in self.limits)
        room = min(rooms, default=_FASTEST_GROWTH)
        self._memory_due = time.monotonic() + min(room / _FASTEST_GROWTH, 0.5)
        return room <= 0


@dataclass
class _Idleness:
    """A fork of the failed process that does nothing at all most likely waits for a lock of the failed call."""

    pid: int
    _ticks: int = -1
    _since: float = 0.0

    def is_long(self) -> bool:
        status, now = procfs.stat(self.pid), time.monotonic()
        if status is None or status.cpu_ticks != self._ticks or status.state != "S" or procfs.children(self.pid):
            self._ticks, self._since = status.cpu_ticks if status else -1, now
        return now > self._since + _IDLE_SECONDS


def _status_of(pid: int, wait: bool) -> int | None:
    ended, status = os.waitpid(pid, 0 if wait else os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - _OUTPUT_READ, 0))
        return file.read().decode(errors="replace")
    return ""


def first_environment() -> dict[str, str]:
    """As it was when the kernel started, before any cell changed it."""
    return dict(entry.partition("=")[::2] for entry in procfs.read("/proc/self/environ").split("\0") if entry)
