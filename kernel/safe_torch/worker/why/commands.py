"""The kernel's side of `%safe why` and `%safe repro`: their arguments, the copy of the failure, and the progress."""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Self

from IPython.core.error import UsageError
from IPython.display import DisplayHandle

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.base.words import duration_in_words, plain
from safe_torch.evidence import memory
from safe_torch.evidence.memory_limits import find_limits
from safe_torch.rerun import confinement
from safe_torch.rerun.experiments import answer, failure, reruns, statements
from safe_torch.rerun.experiments.failure import Cannot, FailedCode
from safe_torch.rerun.experiments.inquiry import Inquiry
from safe_torch.rerun.experiments.reruns import Reruns
from safe_torch.rerun.repro.fresh import FreshSetups
from safe_torch.rerun.repro.reproducer import ScriptSearch
from safe_torch.worker.services import Services
from safe_torch.worker.snapshot.copies import NoCopy, Scene, ThrowawayCopy

_READING_SECONDS = 20
_SPARE_SECONDS = 3  # to end the last rerun and answer in


def why(services: Services, arguments: list[str]) -> None:
    options = _Options("why").parse_args(arguments)
    try:
        with _Progress() as progress, _reruns(services, options.unconfined, progress) as (failed, runner):
            inquiry = Inquiry(failed, runner, progress.left_of(options.minutes), progress.say)
            findings = inquiry.run(FreshSetups(inquiry, runner))
    except Cannot as reason:
        print(f"`%safe why` cannot run: {reason}.")
    except KeyboardInterrupt:
        print("Stopped before anything was rerun.")
    else:
        print("\n".join(answer.lines_of(findings)))
        if failed.incident.time:  # else there is no report of it
            services.add_to_report(answer.lines_of(findings, with_values=False))


def repro(services: Services, arguments: list[str]) -> None:
    parser = _Options("repro")
    parser.add_argument("folder", metavar="FOLDER")
    options = parser.parse_args(arguments)
    folder = Path(options.folder).expanduser()
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists already, and `%safe repro` overwrites nothing. Name a new folder.")
        with _Progress() as progress, _reruns(services, options.unconfined, progress) as (failed, runner):
            search = ScriptSearch(failed, runner, progress.left_of(options.minutes), progress.say)
            lines = search.publish(search.best(), folder)
    except Cannot as reason:
        print(plain(f"A script cannot be written: {reason}."))
    except KeyboardInterrupt:
        print("Stopped before a script was found.")
    except OSError as error:
        raise UsageError(f"`%safe repro` cannot write {error.filename or folder}: {error.strerror}.") from None
    else:
        print("\n".join(lines))


class _Options(argparse.ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(f"%safe {command}".replace("%", "%%"), add_help=False, allow_abbrev=False)
        self.add_argument("--minutes", type=_minutes, default=2, metavar="N")
        self.add_argument("--unconfined", action="store_true")

    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split()[1:]).replace("%%", "%")
        raise UsageError(f"{message[:1].upper()}{message[1:]}. Use: {usage}")


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.1 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of minutes, 0.1 or more")


class _Progress:
    """One line that changes, and is gone at the end. As output, it also tells the supervisor that the cell is well.

    Stop takes effect at the next tick. At any other moment it could lose track of a rerun that had just started.
    """

    def __init__(self) -> None:
        self._started, self._shown_at = time.monotonic(), -math.inf
        self._doing, self._display = "", DisplayHandle()
        self._is_stopped, self._on_main_thread = False, threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        if self._on_main_thread:
            self._handler = signal.signal(signal.SIGINT, lambda *_: setattr(self, "_is_stopped", True))
        return self

    def left_of(self, minutes: float) -> float:
        return self._started + 60 * minutes - _SPARE_SECONDS - time.monotonic()

    def say(self, doing: str) -> None:
        self._doing = plain(doing, 150)
        self.tick()

    def tick(self) -> None:
        if self._is_stopped:
            raise KeyboardInterrupt
        if (now := time.monotonic()) > self._shown_at + 0.5:
            show = self._display.display if self._shown_at < 0 else self._display.update
            line = f"[{duration_in_words(now - self._started)}] {self._doing}. Stop ends the search.\n"
            show({"text/plain": line}, raw=True)
            self._shown_at = now

    def __exit__(self, *_: object) -> None:
        if self._on_main_thread:
            signal.signal(signal.SIGINT, self._handler)
        if self._shown_at > 0:
            self._display.update({"text/plain": ""}, raw=True)


@contextlib.contextmanager
def _reruns(services: Services, is_unconfined: bool, progress: _Progress) -> Iterator[tuple[FailedCode, Reruns]]:
    with contextlib.ExitStack() as stack:
        copy, found = _last_failure(services, stack)
        if not is_unconfined and (obstacle := confinement.obstacle()):
            raise Cannot(
                f"a rerun could change your files or use the network, since {obstacle}. Add --unconfined to run anyway"
            )
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="safe-torch-", ignore_cleanup_errors=True))
        settings, supervisor = services.settings, os.getppid()
        groups = memory.cgroups(Path(settings.proc_self))
        limits = find_limits(settings.memory_limit, groups, lambda: [supervisor, *procfs.descendants(supervisor)])
        yield (
            found,
            Reruns(copy.connection, services.shell.user_ns, Path(folder), limits, not is_unconfined, progress.tick),
        )


def _last_failure(services: Services, stack: contextlib.ExitStack) -> tuple[ThrowawayCopy, FailedCode]:
    """From a copy of the failed process. The kernel's own stands in if that is of no use, or if Stop came later."""
    stopped, copy = _stopped_cell(services.shell), None
    try:
        copy = stack.enter_context(services.copies.start("failure", _serve, None))
        incident = copy.incident
    except NoCopy as reason:
        incident = reason.incident
        if incident is None and stopped is None:
            raise Cannot(str(reason).rstrip(".")) from None
    is_stop = stopped is not None and stopped > ((incident and incident.cell) or 0)
    if copy and not is_stop and (found := _failure_in(copy)):
        return copy, found
    try:
        copy = stack.enter_context(services.copies.start("latest", _serve, None if is_stop else incident))
    except NoCopy as reason:
        raise Cannot(str(reason).rstrip(".")) from None
    if found := _failure_in(copy):
        return copy, found
    raise Cannot("the copy of the kernel does not answer")


def _failure_in(copy: ThrowawayCopy) -> FailedCode | None:
    try:
        found = copy.connection.recv() if copy.connection.poll(_READING_SECONDS) else None
    except (EOFError, ConnectionError):
        return None
    if isinstance(found, str):
        raise Cannot(found)
    return found


def _stopped_cell(shell: Any) -> int | None:
    """The number of the cell that Stop ended, if that was the last error."""
    error = getattr(sys, "last_value", None)
    frames = traceback.walk_tb(error.__traceback__) if isinstance(error, KeyboardInterrupt) else ()
    names = (shell.compile.format_code_name(frame.f_code.co_filename) for frame, _ in frames)
    return next((int(name[1].strip("In[]")) for name in names if name), None)


def _serve(scene: Scene, connection: Connection, report: Incident | None) -> None:
    """In the copy."""
    # The history holds a cell that was rolled back as it was typed.
    namespace, typed = scene.shell.user_ns, scene.shell.history_manager.input_hist_parsed
    cells = [
        cell if statements.parsed(cell).body else scene.shell.input_transformer_manager.transform_cell(cell)
        for cell in typed
    ]
    try:
        if scene.incident:
            read = failure.read_scene(scene.incident, scene.frames, namespace, cells)
        elif report:
            read = failure.read_report(report, namespace, cells)
        else:
            read = failure.read_interrupted(vars(sys)["last_value"], namespace, cells)
    except Cannot as reason:
        connection.send(str(reason))
    else:
        reruns.ballast(1)  # if the heap is broken, the copy had better die of it now
        connection.send(read.failure)
        reruns.serve(read, connection)
