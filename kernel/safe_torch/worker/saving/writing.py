"""Writes a shell's variables to a file: in the worker for `%safe save`, and in a snapshot's copy for autosave."""

import contextlib
import errno
import math
import platform
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, BinaryIO, NamedTuple

from safe_torch.base import objects
from safe_torch.base.words import size_in_words
from safe_torch.examine import describe
from safe_torch.protocol.steps import BETWEEN_STEPS, Report, Step
from safe_torch.variables.gpu.barrier import bar_the_device, refuse_other_libraries_arrays
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.memory import storage_of
from safe_torch.variables.origins import globals_made_by_compilers, is_installed, is_standard, is_the_kernels
from safe_torch.variables.reasons import CannotMove, error_in_words
from safe_torch.variables.reducers.tensors import download
from safe_torch.variables.save import Manifest, save
from safe_torch.worker.saving.child import MOST_ATTEMPTS, ChildFailed, Fork, GuardedChild, Parent
from safe_torch.worker.saving.state_file import Contents, Draft, Refused

_MOST_OVERFLOWS = 3
_TOO_LARGE = "it did not fit in SafeTorch.autosave_disk"


class Written(NamedTuple):
    manifest: Manifest
    size: int


@dataclass
class FileWriter:
    shell: Any
    copies: HostCopies
    made_in: dict[str, int]
    timeout: float
    fork: Fork
    room: float = math.inf  # in bytes

    def write(self, path: str, report: Report = lambda step, size: None) -> Written:
        """Raises Refused or OSError, and then whatever was at `path` is as it was."""
        namespace, compiled = self.shell.user_ns, globals_made_by_compilers()
        self._values = {
            key: namespace[key] for key in describe.keys_of(self.shell) if key in namespace and key not in compiled
        }
        self._device = _DeviceReader(self.copies, self._values) if self._can_read_the_device() else None
        started = time.time()
        with contextlib.closing(Draft(path)) as draft:
            manifest, versions = self._attempt_until_it_works(draft, report)
            made_in = {name: self.made_in[name] for name in manifest.lost if self.made_in.get(name)}
            return Written(
                manifest, draft.finish(Contents(started, versions, len(manifest.saved), made_in, manifest.lost))
            )

    def _can_read_the_device(self) -> bool:
        return self.copies.can_reach_the_device and not self.copies.failure

    def _attempt_until_it_works(self, draft: Draft, report: Report) -> tuple[Manifest, dict[str, str]]:
        child, skip = (
            GuardedChild(self.timeout, report, [draft.descriptor], self.fork, draft.catch_up),
            dict[Step, str](),
        )
        if self._device:
            child.answer = self._device.answer
        for _ in range(MOST_ATTEMPTS):
            draft.start_afresh()
            try:
                return child.run(lambda parent: self._pickle(parent, draft.descriptor, skip))
            except ChildFailed as failure:
                if failure.step == BETWEEN_STEPS or failure.step in skip:
                    raise Refused(f"writing it failed: {failure}") from None
                skip[failure.step] = f"pickling it failed: {failure}"
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
                if child.step in (BETWEEN_STEPS, *skip) or list(skip.values()).count(_TOO_LARGE) >= _MOST_OVERFLOWS:
                    left = size_in_words(max(self.room, 0))
                    raise Refused(f"the variables need more than the {left} left of SafeTorch.autosave_disk") from None
                skip[child.step] = _TOO_LARGE
        raise Refused(f"more than {MOST_ATTEMPTS} variables crashed or hung the save")

    def _pickle(self, parent: Parent, descriptor: int, skip: dict[Step, str]) -> tuple[Manifest, dict[str, str]]:
        """In the child."""
        options: dict[str, Any] = self._device.options(parent) if self._device else {"copies": self.copies}
        if torch := sys.modules.get("torch"):
            torch.set_default_device(None)
        with open(descriptor, "wb", 1 << 16, closefd=False) as file:
            sink = _Limited(file, self.room)
            manifest = save(
                self._values, sink, namespace=self.shell.user_ns, skip=skip, progress=parent.report, **options
            )
        return manifest, versions_of(name for name in list(sys.modules) if "." not in name)


def versions_of(libraries: Iterable[str]) -> dict[str, str]:
    """With Python's own. A library that has not been imported, or that gives no version, is left out."""
    import importlib.metadata

    versions = {"Python": platform.python_version()}
    for name in libraries:
        if name in sys.modules and not (name.startswith("_") or is_standard(name) or is_the_kernels(name)):
            version = objects.attributes_of(sys.modules[name]).get("__version__")
            if issubclass(type(version), str):
                versions[name] = "".join(version)  # type: ignore[arg-type]
            elif is_installed(name):
                with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                    versions[name] = str(importlib.metadata.version(name))
    return versions


class _Limited:
    def __init__(self, file: BinaryIO, room: float) -> None:
        self._file, self._room, self.flush = file, room, file.flush

    def write(self, data: Any) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise OSError(errno.EMSGSIZE, _TOO_LARGE)
        self._file.write(data)


class _DeviceReader:
    """A child cannot read a GPU, so it asks the worker for one storage at a time. No `gpu_copy_limit` applies."""

    def __init__(self, copies: HostCopies, values: dict[Any, Any]) -> None:
        self._devices, self._storages = copies.devices, {}
        streams = []
        for found in objects.walk(values):
            if objects.is_a(found.item, "torch", "Stream") and found.item.device.type != "cpu":
                streams.append(found.item)
            with contextlib.suppress(RuntimeError):  # It is named when its own turn comes.
                if (storage := storage_of(found.item)) is not None and self._devices.device_of(storage):
                    self._storages[storage._cdata] = storage
        with contextlib.suppress(RuntimeError):  # a dead device, which each read will meet too
            copies.wait_until_idle(streams, math.inf)

    def answer(self, key: int, connection: Connection) -> None:
        try:
            if key not in self._storages:
                raise CannotMove("it is hidden inside a native object")
            data = download(self._devices, self._storages[key])
        except Exception as error:  # torch's
            connection.send(error_in_words(error))
        else:
            connection.send("")
            connection.send_bytes(data)

    def options(self, parent: Parent) -> dict[str, Any]:
        """In the child, for `save`."""

        def ask_for(storage: Any) -> bytes:
            parent.ask(storage._cdata)
            if failure := parent.connection.recv():
                raise CannotMove(f"it holds a GPU tensor that could not be read ({failure})")
            return parent.connection.recv_bytes()

        bar_the_device(self._devices)
        refuse_other_libraries_arrays()
        return {"devices": self._devices, "read_device": ask_for}
