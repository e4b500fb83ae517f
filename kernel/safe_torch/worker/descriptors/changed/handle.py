"""One open file as the snapshot had it, as the old worker left it, and as it is now."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, NoReturn

from safe_torch.base import procfs
from safe_torch.base.linux import memory_file
from safe_torch.base.objects import is_a
from safe_torch.protocol.files import OpenFilesAtExit
from safe_torch.worker.descriptors import calls
from safe_torch.worker.descriptors.changed import layers
from safe_torch.worker.descriptors.descriptors import SAMPLE_BYTES, Descriptor
from safe_torch.worker.descriptors.relatives import Relatives

CHANGED = "changed after the snapshot"
SET_ASIDE = "set-aside"


def beside(path: str, label: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f"_{name}.{label}")


@dataclass
class Restoration:
    """Why the descriptors are being restored, and what there is to say or do afterwards."""

    occasion: Literal["failure", "rescue", "undo", "move"]  # a copy that only sends the variables repairs nothing
    files_at_exit: OpenFilesAtExit
    relatives: Relatives = field(default_factory=Relatives)
    notes: list[str] = field(default_factory=list)
    files_set_back: list[str] = field(default_factory=list)
    once_alone: list[Callable[[], object]] = field(default_factory=list)  # for when the present worker has ended


class Handle:
    def __init__(self, copies: list[Descriptor], restoration: Restoration, index: layers.Layers) -> None:
        self.restoration, files_at_exit = restoration, restoration.files_at_exit
        self.copies, self.entry, self._index = copies, copies[0], index
        self.number, self.numbers = self.entry.number, [copy.number for copy in copies]
        self.now, self.path_now = os.fstat(self.number), procfs.descriptor_target(os.getpid(), self.number)
        files = files_at_exit.open_files
        left = [file for file in files or () if file.number in self.numbers and file.inode == self.entry.inode]
        self.was_closed = files is not None and not left
        self.last_offset = left[0].offset if left else None  # unknown if the worker was killed outright
        # By its exit handlers, say, or by the worker that served between its failure and a rescue.
        self.was_touched_since = self.now.st_mtime > files_at_exit.time or any(f.size != self.now.st_size for f in left)

    @property
    def was_deleted(self) -> bool:
        return self.entry.status.st_nlink > 0 and self.now.st_nlink == 0

    @property
    def was_written(self) -> bool:
        return (self.now.st_size, self.now.st_mtime_ns) != (self.entry.size, self.entry.status.st_mtime_ns)

    @property
    def was_set_aside(self) -> bool:
        """By an earlier rollback, which put another file in its place."""
        return self.path_now.startswith(beside(self.entry.path, SET_ASIDE))

    @property
    def has_changed(self) -> bool:
        return self.was_written or self.was_deleted or self.was_set_aside

    @property
    def growth(self) -> int:
        return self.now.st_size - self.entry.size

    @property
    def appends(self) -> bool:
        return bool(self.entry.flags & os.O_APPEND)

    @property
    def was_at_end(self) -> bool:
        return self.appends or self.entry.offset == self.entry.size

    @functools.cached_property
    def layers(self) -> list[Any]:
        return self._index.on(self.numbers)

    def layer(self, module: str, name: str) -> Any:
        return next((layer for layer in self.layers if is_a(layer, module, name)), None)

    def has_its_sample(self) -> bool:
        """Whether what was the file's end is still in its place."""
        size = min(self.entry.size, SAMPLE_BYTES)
        return self.growth >= 0 and self.read(self.entry.size - size, size) == self.entry.sample

    def is_held_by_present_worker(self) -> bool:
        worker = self.restoration.relatives.present_worker
        return bool(worker) and procfs.descriptor_target(worker, self.number) == self.entry.path

    def reopen_as(self, file: int) -> None:
        self.entry.reopen_as(file)
        for copy in self.copies[1:]:
            copy.become(self.number)

    def for_reading(self) -> BinaryIO:
        return open(calls.path_of(self.number), "rb")

    def read(self, offset: int, size: int) -> bytes:
        with self.for_reading() as file:
            return os.pread(file.fileno(), size, offset)

    @contextlib.contextmanager
    def diverted(self) -> Iterator[int]:
        """Meanwhile all that is written goes to a scratch file, at the same offset."""
        real, scratch = os.dup(self.number), memory_file("diverted")
        try:
            os.lseek(scratch, os.lseek(real, 0, os.SEEK_CUR), os.SEEK_SET)
            self._become(scratch)
            yield scratch
        finally:
            self._become(real)
            os.close(real)
            os.close(scratch)

    def divert_for_good(self) -> None:
        """For an owner that insists on writing as it closes."""
        scratch = memory_file("diverted")
        self._become(scratch)
        os.close(scratch)

    def take_buffered(self) -> bytes:
        """Empties the buffers, whose owners then believe that these bytes were written."""
        start = os.lseek(self.number, 0, os.SEEK_CUR)
        with self.diverted() as scratch:
            layers.flush(self.layers, self.numbers)
            with open(scratch, "rb", closefd=False) as file:
                file.seek(start)
                return file.read()

    def write(self, data: bytes) -> None:
        with open(calls.path_of(self.number), "ab") as file:
            file.write(data)

    def go_to_end(self, unwritten: bytes) -> None:
        """With bytes that were taken from its buffers. An undo writes nothing, so there they go back into one."""
        buffer = self.layer("io", "BufferedWriter") or self.layer("io", "BufferedRandom")
        stay_buffered = buffer and self.restoration.occasion == "undo"
        if not stay_buffered:
            self.write(unwritten)
        os.lseek(self.number, 0, os.SEEK_END)
        for layer in self.layers:
            if type(layer).__module__ == "_io":
                with contextlib.suppress(io.UnsupportedOperation):  # a standard stream, which began as a pipe
                    layer.seek(0, os.SEEK_END)
        if stay_buffered:
            buffer.write(unwritten)

    def refuse(self, why: str, access: int = os.O_RDONLY) -> None:
        """Any write fails from now on. What can be read still can be."""
        name, offset = self.entry.short_path, os.lseek(self.number, 0, os.SEEK_CUR)
        with contextlib.suppress(OSError):
            offset += len(self.take_buffered())
        try:
            harmless = os.open(calls.path_of(self.number), access)
            if access == os.O_RDONLY:
                os.lseek(harmless, offset, os.SEEK_SET)
        except OSError:
            harmless = os.open(calls.path_of(self.number), os.O_PATH)
        self._become(harmless)
        os.close(harmless)
        self.call_lost(why)

        def fail(*_: object, **__: object) -> NoReturn:
            raise OSError(f"{name} {why}, so this handle may not write to it; open the file again")

        self.entry.owners += self.layers
        for layer in self.layers:
            with contextlib.suppress(AttributeError):
                layer.write = layer.writelines = fail  # a buffer would accept the bytes, and fail only later
        if not self.entry.reads and (raw := self.layer("io", "FileIO")):
            with contextlib.suppress(OSError):
                raw.close()  # for those who had looked `write` up before, as a csv writer has

    def call_lost(self, why: str) -> None:
        for copy in self.copies:
            copy.refusal = why

    def forget(self) -> None:
        """Its owner has opened the file again, and taken its own locks."""
        for copy in self.copies:
            copy.is_dispensable = True

    def _become(self, other: int) -> None:
        for copy in self.copies:
            copy.become(other)
