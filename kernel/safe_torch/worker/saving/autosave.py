"""Saves the variables when the kernel has been idle, and tells the notebook's next kernel.

Invariant: a kernel writes only the file of its own lineage, which passes on with the variables through rollbacks and
moves. A kernel that starts without them has a new lineage, so it never replaces work that it has not loaded.

A rollback brings back this object as it was in the snapshot, timer and all. What was saved since is then unknown, so a
new process id counts as a change.
"""

import mmap
import os
import time
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from jupyter_core.paths import jupyter_data_dir

from safe_torch.base.errors import logged
from safe_torch.base.words import plain
from safe_torch.worker.snapshot.copies import NoCopy, Scene, ThrowawayCopy

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from safe_torch.worker.saving.autosaves import Autosaves
    from safe_torch.worker.services import Services

_LONGEST_SLEEP, _POLL_SECONDS = 5.0, 0.25


class Autosave:
    def __init__(self, services: "Services") -> None:
        """Before any cell could change the environment or the working folder."""
        self._services, self._seconds = services, services.settings.autosave_seconds
        self._root = os.path.abspath(os.path.join(jupyter_data_dir(), "safe-torch", "autosaves"))
        self._notebook = os.path.join(os.getcwd(), os.environ.get("JPY_SESSION_NAME", ""))
        self._loaded: list[str] = []
        if not self._seconds:
            return
        self._first_lineage = services.origins.lineage
        self._has_greeted = mmap.mmap(-1, 1)  # shared with the snapshots, so that a rollback does not forget it
        self._copy: ThrowawayCopy | None = None
        self._pid = 0
        self._is_busy = self._has_changed = False
        self._idle_since = time.monotonic()
        self._failure = self._failure_told = ""
        events = services.shell.events
        events.register("pre_execute", self._note_busy)
        events.register("post_execute", self._note_change)
        events.register("pre_run_cell", self._tell_the_user)
        events.register("post_run_cell", self._note_cell)
        self._look_again(min(self._seconds, _LONGEST_SLEEP))

    def file_to_load(self) -> str:
        files = self._files()
        if found := files.newest_to_load():
            return found
        hint = "" if self._seconds else " Autosave is off (SafeTorch.autosave_seconds)."
        raise UsageError(f"This notebook has no autosave.{hint} To load a file, use: %safe load FILE")

    def note_loaded(self, path: str) -> None:
        """It is spent only once this kernel's own autosave holds the variables."""
        self._loaded.append(path)

    def _files(self) -> "Autosaves":
        from safe_torch.worker.saving.autosaves import Autosaves

        # VS Code gives each of its sessions a new name.
        notebook = self._services.shell.user_ns.get("__vsc_ipynb_file__")
        notebook = notebook if type(notebook) is str else self._notebook
        return Autosaves(self._root, notebook, self._services.origins.lineage, self._services.settings.autosave_disk)

    def _note_busy(self) -> None:
        self._notice_a_new_process()
        self._is_busy = True

    def _note_change(self) -> None:
        """Also after widgets and a front end's own requests. They may never pause, so they do not end the idle time."""
        self._is_busy, self._has_changed = False, True

    def _note_cell(self, result: object) -> None:
        self._idle_since = time.monotonic()

    def _notice_a_new_process(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._idle_since = os.getpid(), time.monotonic()
            self._is_busy, self._has_changed = False, True
            if self._copy:
                self._copy.close()
                self._copy = None

    def _tell_the_user(self, info: Any) -> None:
        if not info.store_history:
            return
        with logged("looking for an autosave"):
            if not self._has_greeted[0] and self._services.origins.lineage == self._first_lineage:
                self._has_greeted[0] = 1
                if info.raw_cell.split()[:2] != ["%safe", "load"] and (offer := self._files().offer_in_words()):
                    print(offer)
        if self._failure and self._failure != self._failure_told:
            print(plain(f"Safe Torch could not autosave the variables: {self._failure}."))
        self._failure_told = self._failure

    def _look_again(self, seconds: float) -> None:
        self._services.loop.call_later(seconds, self._look)

    def _look(self) -> None:
        wait = min(self._seconds, _LONGEST_SLEEP)
        with logged("autosaving"):
            self._notice_a_new_process()
            if self._copy:
                self._collect(self._copy)
            elif self._has_changed and not self._is_busy:
                if (left := self._idle_since + self._seconds - time.monotonic()) > 0:
                    wait = min(wait, left)
                else:
                    self._start()
        self._look_again(_POLL_SECONDS if self._copy else wait)

    def _start(self) -> None:
        from safe_torch.examine import describe

        services, self._idle_since = self._services, time.monotonic()
        if not describe.keys_of(services.shell):  # as after `%reset`, when the last autosave is worth most
            self._has_changed = False
            return
        try:
            arguments = (self._files(), self._loaded, services.origins.cells, services.settings.recovery_seconds)
            self._copy = services.copies.start("latest", _save_in_copy, *arguments)
        except NoCopy as refusal:
            self._failure = str(refusal)
        else:
            self._has_changed = False

    def _collect(self, copy: ThrowawayCopy) -> None:
        try:
            if not copy.connection.poll(0):
                return
            self._failure = copy.connection.recv()
        except (EOFError, OSError):
            self._failure = "the process that was saving them ended"
        copy.close()
        self._copy, self._idle_since = None, time.monotonic()
        self._has_changed = self._has_changed or bool(self._failure)


def _save_in_copy(
    scene: Scene,
    connection: "Connection",
    files: "Autosaves",
    loaded: list[str],
    made_in: dict[str, int],
    timeout: float,
) -> None:
    """Answers why it failed, or with nothing."""
    from safe_torch.worker.saving.child import fork_a_copy
    from safe_torch.worker.saving.state_file import Refused
    from safe_torch.worker.saving.writing import FileWriter

    failure = ""
    try:
        writer = FileWriter(scene.shell, scene.gpu_copies, made_in, timeout, fork_a_copy, files.room(loaded))
        writer.write(files.own_path())
        files.tidy(loaded)
    except Refused as refusal:
        failure = str(refusal)
    except OSError as error:
        failure = f"{error.strerror} in {files.folder}"
    connection.send(failure)
