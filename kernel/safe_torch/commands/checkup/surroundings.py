"""Checks that need no kernel: shared memory, the settings, and which kernelspec Jupyter will start."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safe_torch.base import errors
from safe_torch.base.words import counted, size_in_words
from safe_torch.commands import default_kernel, kernelspecs, locations
from safe_torch.commands.checkup.check import Check

_ROOMY_SHARED_MEMORY = 512 << 20  # a container gets 64 MiB by default, which a few batches of images fill
_UNLIMITED = 1 << 60  # gVisor gives such a size to a tmpfs with no limit, where Linux gives zero
_SERVERS_PYTHON = ("python", "python3", f"python3.{sys.version_info.minor}")  # as jupyter_client replaces them
_INSTALL = "Run `safe-torch install` with --sys-prefix, --user, or --prefix and the server's environment."


def shared_memory(folder: str = "/dev/shm") -> Check:
    remedy = "Enlarge it: `docker run --shm-size=2g`, or on Kubernetes an emptyDir with `medium: Memory`."
    try:
        usage = shutil.disk_usage(folder)
    except OSError as error:
        return Check("warn", "Shared memory", f"{folder}: {error.strerror}.", "Mount a tmpfs there.")
    if not 0 < usage.total < _UNLIMITED:
        return Check("ok", "Shared memory", f"{folder} has no limit.")
    found = f"{folder} has {size_in_words(usage.free)} free of {size_in_words(usage.total)}."
    if usage.free < _ROOMY_SHARED_MEMORY:
        return Check("warn", "Shared memory", f"{found} DataLoader workers fail when it fills.", remedy)
    return Check("ok", "Shared memory", found)


def settings(problems: list[str]) -> list[Check]:
    bad = [Check("warn", "Settings", problem, "Correct or remove it in that file.") for problem in problems]
    return bad or [Check("ok", "Settings", "All are valid.")]


def report_folder(setting: str) -> Check:
    folder = Path(os.path.abspath(os.path.expanduser(setting)))
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))  # so as to create nothing
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        found = f"They cannot be saved in {folder}: {error.strerror}. Cells still show them."
        return Check("warn", "Reports", found, "Set SafeTorch.report_dir to a folder that you can write to.")
    return Check("ok", "Reports", f"They are saved in {folder}")


def error_logs(report_dir: str) -> list[Check]:
    logs = sorted(Path(os.path.expanduser(report_dir)).glob(errors.PATTERN), key=os.path.getmtime)
    if not logs:
        return []
    found = f"Safe Torch met errors of its own in {counted(len(logs), 'earlier kernel')}. The latest log is {logs[-1]}"
    return [Check("warn", "Own errors", found, "Send it with a bug report: it holds no data of yours. Then delete it.")]


def kernels() -> Iterator[Check]:
    """As a server in this environment sees them."""
    visible = kernelspecs.visible(locations.data_folders())
    ours = {name: folder for name, folder in visible.items() if kernelspecs.starts_safe_torch(folder)}
    if not ours:
        yield Check("warn", "Kernelspec", "A server in this environment would not list Safe Torch.", _INSTALL)
    yield from (_kernelspec(name, folder) for name, folder in ours.items())

    choice = default_kernel.in_force(locations.config_folders())
    name, origin = (choice.name, f" (set in {choice.file})") if choice else (kernelspecs.STOCK_NAME, "")
    if name is None:
        yield Check("ok", "Default kernel", f"It is computed when the server starts{origin}.")
    elif name.lower() in ours:
        yield Check("ok", "Default kernel", f"{name}{origin}, which is Safe Torch.")
    elif name.lower() in visible or name == kernelspecs.STOCK_NAME:
        yield Check("ok", "Default kernel", f"{name}{origin}, not Safe Torch. `install --default` changes that.")
    else:
        yield Check("warn", "Default kernel", f"{name}{origin} is not installed.", "Install it, or remove the setting.")


def _kernelspec(name: str, folder: Path) -> Check:
    python = str(kernelspecs.read(folder)["argv"][0])
    found = f"{name} in {folder} runs"
    if python in _SERVERS_PYTHON:
        found += f" `{python}`, which means the server's Python: {sys.executable} for a server in this environment."
        return Check("ok", "Kernelspec", f"{found} For any other server, use `safe-torch install`.")
    if _is_this_python(Path(python)):
        return Check("ok", "Kernelspec", f"{found} this Python, {python}")
    if _has_safe_torch(python):
        return Check("warn", "Kernelspec", f"{found} another Python.", f"Check it: `{python} -m safe_torch doctor`.")
    return Check("warn", "Kernelspec", f"{found} {python}, which is gone or lacks Safe Torch.", _INSTALL)


def _is_this_python(python: Path) -> bool:
    """`python` and `python3` in one environment are the same; another environment's link to the same file is not."""
    return python.parent == Path(sys.executable).parent and python.exists() and python.samefile(sys.executable)


def _has_safe_torch(python: str) -> bool:
    try:
        subprocess.run([python, "-c", "import safe_torch"], capture_output=True, cwd="/", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return True
