"""The autosaves on disk: a folder for each notebook, and in it a file for each lineage of kernels.

A file is spent once a later kernel has loaded it and has saved its own. A notebook keeps its last spent one, since the
load may be undone. Room is made by removing spent files, and then the oldest. But a notebook's newest unspent file of
another lineage is never removed until it is a month old.
"""

import contextlib
import glob
import hashlib
import os
import re
import shlex
import time
from collections.abc import Collection
from typing import NamedTuple

from safe_torch.base.words import duration_in_words, plain

_SUFFIX, _SPENT = ".state", ".loaded.state"
_PROTECTED_SECONDS = 30 * 86400


def moment_in_words(moment: float) -> str:
    age = duration_in_words(max(time.time() - moment, 0)) if time.time() - moment < 2 * 86400 else ""
    return time.strftime("on %Y-%m-%d at %H:%M", time.localtime(moment)) + (f" ({age} ago)" if age else "")


class _File(NamedTuple):
    time: float
    path: str
    size: int


class Autosaves:
    def __init__(self, root: str, notebook: str, lineage: str, limit: int) -> None:
        name = re.sub(r"[^\w-]+", "_", os.path.basename(notebook.rstrip("/")), flags=re.ASCII)[:40]
        self.folder = os.path.join(root, f"{name}-{hashlib.sha256(os.fsencode(notebook)).hexdigest()[:16]}")
        self._root, self._limit, self._own = root, limit, os.path.join(self.folder, lineage + _SUFFIX)

    def own_path(self) -> str:
        for folder in (os.path.dirname(self._root), self._root, self.folder):
            os.makedirs(folder, 0o700, exist_ok=True)
        return self._own

    def newest_to_load(self) -> str:
        """An earlier kernel's work comes before this kernel's own."""
        files = [*_files_in(self.folder, but=""), *reversed(self._unspent_in(self.folder))]
        return files[-1].path if files else ""

    def offer_in_words(self) -> str:
        if not (files := self._unspent_in(self.folder)):
            return ""
        lines = [f"Safe Torch: `%safe load` brings back the variables autosaved {moment_in_words(files[0].time)}."]
        if files[1:]:
            command = plain(f"%safe load {shlex.quote(files[1].path)}")
            lines.append(f"Those saved before, {moment_in_words(files[1].time)}, were never loaded either: {command}")
        return "\n".join(lines)

    def room(self, loaded: Collection[str]) -> int:
        """For this lineage's next file."""
        return self._limit - sum(file.size for file in self._protected() if file.path not in loaded)

    def tidy(self, loaded: Collection[str]) -> None:
        """After this lineage's file has been written."""
        from safe_torch.worker.saving.state_file import remove_abandoned_drafts

        for file in self._unspent_in(self.folder):
            if file.path in loaded:
                with contextlib.suppress(FileNotFoundError):  # Another kernel may be tidying too.
                    os.rename(file.path, file.path.removesuffix(_SUFFIX) + _SPENT)
        for folder in self._folders():
            remove_abandoned_drafts(folder)
        kept = {self._own, *(file.path for file in self._protected())}
        files = [file for folder in self._folders() for file in _files_in(folder, but="")]
        size = sum(file.size for file in files)
        spent = [file for file in _files_in(self.folder, but="") if file.path.endswith(_SPENT)]
        for file in sorted(files, key=lambda file: (not file.path.endswith(_SPENT), file.time)):
            if file.path not in kept and (size > self._limit or file in spent[:-1]):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.path)
                size -= file.size

    def _folders(self) -> list[str]:
        return glob.glob(f"{glob.escape(self._root)}/*")

    def _unspent_in(self, folder: str) -> list[_File]:
        """Of other lineages, newest first."""
        return [file for file in reversed(_files_in(folder, but=self._own)) if not file.path.endswith(_SPENT)]

    def _protected(self) -> list[_File]:
        newest = (file for folder in self._folders() for file in self._unspent_in(folder)[:1])
        return [file for file in newest if time.time() - file.time < _PROTECTED_SECONDS]


def _files_in(folder: str, but: str) -> list[_File]:
    """Oldest first."""
    files = []
    for path in glob.glob(f"{glob.escape(folder)}/*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            files.append(_File(status.st_mtime, path, status.st_size))
    return sorted(file for file in files if file.path != but)
