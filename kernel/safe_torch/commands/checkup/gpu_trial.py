"""On a machine with a GPU: breaks it in a real kernel, crashes that kernel, and sees whether a tensor comes back."""

import importlib.util
import os
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient

from safe_torch.commands.checkup.check import Check
from safe_torch.commands.checkup.trial import execute, in_a_kernel

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_FAILURES = {
    "a crash": ["kept += 1; ctypes.string_at(0)"],
    "a device-side assert": ["kept += 1; kept[torch.tensor([99]).cuda()].tolist()", "%safe refresh"],
}
_ADVICE = "Check SafeTorch.gpu_copy_limit and the free memory of host and GPU. Until then, save models to disk."


def has_a_gpu() -> bool:
    return any(map(os.path.exists, _DRIVERS)) and importlib.util.find_spec("torch") is not None


def checks() -> list[Check]:
    found: list[Check] = []

    def try_each_failure(client: BlockingKernelClient, _: Path) -> None:
        if execute(client, "import ctypes, torch; kept = torch.arange(3).cuda()")[0]:
            found.append(Check("warn", "GPU", "There is a GPU driver, but torch cannot use it, so nothing was tried."))
            return
        for failure, cells in _FAILURES.items():
            for cell in cells:
                execute(client, cell)
            if execute(client, "print(kept.is_cuda, kept.tolist())")[1].strip() != "True [0, 1, 2]":
                found.append(Check("warn", "GPU", f"A tensor did not return to the GPU after {failure}.", _ADVICE))
                return
        found.append(Check("ok", "GPU", f"A tensor returned to the GPU after {' and after '.join(_FAILURES)}."))

    if has_a_gpu() and (breakdown := in_a_kernel(try_each_failure)):
        found.append(Check("warn", "GPU", f"The trial ended early. {breakdown}", _ADVICE))
    return found
