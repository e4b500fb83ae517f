"""A throwaway child for pickling or loading, so that a variable that crashes or hangs it costs only itself."""

import contextlib
import ctypes
import fcntl
import gc
import multiprocessing.connection
import os
import resource
import signal
import stat
import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from safe_torch.base import left_out, linux, parking, procfs
from safe_torch.base.errors import log_error
from safe_torch.base.words import signal_in_words
from safe_torch.forking import native_threads
from safe_torch.forking.bare import bare_fork
from safe_torch.forking.child import fork_with_threads
from safe_torch.protocol.steps import BETWEEN_STEPS, Report, Step
from safe_torch.variables.reasons import error_in_words

MOST_ATTEMPTS = 20
_LONGER_FOR_AN_IMPORT = 8
_POLL_SECONDS = 0.02


Fork = Callable[[Callable[[], None]], int]  # given what the child must do first, while it has one thread


def fork_the_worker(prepare: Callable[[], None]) -> int:
    gaps = left_out.gaps_in_a_copy_of(os.getpid())

    def close_gaps_and_prepare() -> None:
        left_out.close_gaps(gaps)
        prepare()

    with warnings.catch_warnings(action="ignore"):  # Some libraries warn of any fork.
        return fork_with_threads(close_gaps_and_prepare)


def fork_a_copy(prepare: Callable[[], None]) -> int:
    """Of a snapshot, which has no other Python thread. Python's fork hooks would wait for those."""
    runtimes = native_threads.pool_runtimes()
    if (pid := bare_fork()) == 0:
        try:
            prepare()
            native_threads.forget_pools(runtimes)
        except BaseException as error:
            log_error("preparing to autosave", error)
            os._exit(1)
    return pid


class ChildFailed(Exception):
    """Its text can follow "failed: "."""

    def __init__(self, step: Step, reason: str) -> None:
        super().__init__(reason)
        self.step = step


class _Progress(NamedTuple):
    step: Step
    size: int


class _Question(NamedTuple):
    question: Any


class _Result(NamedTuple):
    value: Any
    error: BaseException | None = None


class Parent:
    """As the job sees it."""

    def __init__(self, connection: multiprocessing.connection.Connection) -> None:
        self.connection = connection

    def report(self, step: Step, size: int) -> None:
        self.connection.send(_Progress(step, size))

    def ask(self, question: Any) -> None:
        """The answer comes on the connection, in whatever form the two have agreed."""
        self.connection.send(_Question(question))


@dataclass
class GuardedChild:
    timeout: float  # with no progress
    report: Report
    kept: Collection[int]  # the descriptors that the job uses
    fork: Fork
    # Some other work while waiting. It says whether there was any.
    meanwhile: Callable[[], bool] = lambda: False
    answer: Callable[[Any, multiprocessing.connection.Connection], None] = lambda question, connection: None

    def run(self, job: Callable[[Parent], Any], prepare: Callable[[], None] = lambda: None) -> Any:
        """Returns what the job does. Raises its OSError, or ChildFailed. `prepare` runs while there is one thread."""
        ours, theirs = multiprocessing.connection.Pipe()
        with ours:
            with theirs:

                def begin() -> None:
                    _detach({*self.kept, theirs.fileno()})
                    prepare()

                if (pid := self.fork(begin)) == 0:
                    _do(job, theirs)
            self.step = BETWEEN_STEPS
            try:
                return self._follow(pid, ours)
            except (EOFError, ConnectionError):
                pass
            finally:
                ending = _end(pid)
        raise ChildFailed(self.step, ending)

    def _follow(self, pid: int, connection: multiprocessing.connection.Connection) -> Any:
        heard = time.monotonic()
        while True:
            if connection.poll(0) or connection.poll(0 if self.meanwhile() else _POLL_SECONDS):
                match connection.recv():
                    case _Result(value, error):
                        if error:
                            raise error
                        return value
                    case _Question(question):
                        self.answer(question, connection)
                    case _Progress(step, size):
                        self.step = step
                        self.report(step, size)
                heard = time.monotonic()
            timeout = self.timeout * (_LONGER_FOR_AN_IMPORT if self.step.kind == "import" else 1)
            if time.monotonic() - heard > timeout and not _waits_for_a_disk(pid):
                raise ChildFailed(self.step, f"it hung for {timeout:g} s (SafeTorch.recovery_seconds)")


def _waits_for_a_disk(pid: int) -> bool:
    status = procfs.stat(pid)
    return status is not None and status.state == "D"


def _end(pid: int) -> str:
    """Returns how it had ended, if it had by itself."""
    with contextlib.suppress(ProcessLookupError, ChildProcessError):  # A handler of the user's may have reaped it.
        os.kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code >= 0:
            return f"it exited with status {code}"
        with contextlib.suppress(ValueError):
            return signal_in_words(signal.Signals(-code).name)
    return "its process ended"


def _detach(kept: Collection[int]) -> None:
    """Nothing that it does may reach the parent's files, their positions or its connections, or make a report."""
    gc.disable()  # A finalizer would act on what the parent still uses.
    linux.die_with_parent()
    linux.mark_as_watched()
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    for signum in parking.FATAL:
        linux.libc.signal(signum, ctypes.c_void_p(signal.SIG_DFL))
    linux.libc.signal(signal.SIGINT, ctypes.c_void_p(signal.SIG_IGN))  # Stop is for the parent to act on.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in procfs.own_descriptors() - {*kept, nothing}:
        with contextlib.suppress(OSError):
            mode = os.fstat(number).st_mode
            if stat.S_ISREG(mode) and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
                own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)
            elif stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFSOCK, stat.S_IFIFO) or os.isatty(number):
                os.dup2(nothing, number)


def _do(job: Callable[[Parent], Any], connection: multiprocessing.connection.Connection) -> NoReturn:
    try:
        os.set_blocking(connection.fileno(), True)
        try:
            result = _Result(job(Parent(connection)))
        except OSError as error:
            result = _Result(None, OSError(error.errno, error.strerror))
        except Exception as error:
            log_error("saving or loading in a child", error)
            result = _Result(None, ChildFailed(BETWEEN_STEPS, error_in_words(error)))
        connection.send(result)
    finally:
        os._exit(0)
