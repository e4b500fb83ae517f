"""Loads a checked file into the worker.

Loading runs code, and a crash in the worker would cost the whole load. So a throwaway child goes first, to find the
variables and imports that must be skipped.
"""

import contextlib
import io
import os
import tempfile
from typing import Any, NoReturn

from safe_torch.protocol.steps import BETWEEN_STEPS, Report, Step
from safe_torch.rerun import confinement
from safe_torch.variables.gpu.devices import Devices
from safe_torch.variables.load import Losses, load
from safe_torch.worker.saving.child import MOST_ATTEMPTS, ChildFailed, GuardedChild, Parent, fork_the_worker
from safe_torch.worker.saving.state_file import Refused, Saved

_LARGEST_REHEARSED = 1 << 16


def steps_to_skip(saved: Saved, namespace: dict[Any, Any], timeout: float, report: Report) -> dict[Step, str]:
    """The first try leaves large arrays empty and may change no file, so it is quick and does nothing twice.

    Either could be what makes it fail. So only an ordinary try can have something skipped.
    """
    child, skip = GuardedChild(timeout, report, [saved.fileno()], fork_the_worker), dict[Step, str]()
    replaced: dict[Any, Any] = {}  # kept alive in the child, where their finalizers must not run

    def rehearse(parent: Parent, source: Any) -> None:
        replaced.update(namespace)
        load(source, namespace, skip=skip, progress=parent.report, reuse_classes=False, devices=_NoDevices())

    with contextlib.suppress(ChildFailed), tempfile.TemporaryDirectory(prefix="safe-torch-") as scratch:
        child.run(lambda parent: rehearse(parent, _Skimming(saved.stream())), lambda: _confine(scratch))
        return {}
    for _ in range(MOST_ATTEMPTS):
        try:
            child.run(lambda parent: rehearse(parent, saved.stream()))
        except ChildFailed as failure:
            if failure.step == BETWEEN_STEPS or failure.step in skip:
                raise Refused(f"loading it failed: {failure}") from None
            skip[failure.step] = f"{'importing' if failure.step.kind == 'import' else 'loading'} it failed: {failure}"
        else:
            return skip
    raise Refused(f"more than {MOST_ATTEMPTS} of its variables crashed or hung the load")


def load_into(
    namespace: dict[Any, Any], saved: Saved, skip: dict[Step, str], report: Report, devices: Devices
) -> tuple[Losses, list[Any]]:
    """Also returns the keys that had another value. If it raises, as on Stop, every variable is as it was."""
    before = dict(namespace)
    try:
        with saved.stream() as source:
            losses = load(source, namespace, skip=skip, progress=report, reuse_classes=False, devices=devices)
    except BaseException:
        for key in namespace.keys() - before.keys():
            del namespace[key]
        namespace.update(before)
        raise
    return losses, [key for key in losses.loaded if key in before and before[key] is not namespace.get(key)]


def _confine(scratch: str) -> None:
    if not confinement.obstacle():
        confinement.confine(scratch)


class _NoDevices(Devices):
    def upload(self, storage: Any, device: str) -> NoReturn:
        raise RuntimeError("a rehearsal starts no GPU")


class _Skimming:
    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self.read = file, file.read

    def readinto(self, target: memoryview) -> int:
        if len(target) <= _LARGEST_REHEARSED:
            return self._file.readinto(target)
        self._file.seek(len(target), os.SEEK_CUR)
        return len(target)
