"""Checks of the system and the environment, for what is known to weaken Safe Torch or to be harmed by it."""

import os
import platform
import subprocess
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from safe_torch.base import procfs
from safe_torch.base.settings import SafeTorch
from safe_torch.commands.checkup.check import Check

SUPPORTED = {"ipykernel": ">=6.29.0,<8", "ipython": ">=8.30.0", "jupyter_client": ">=8.6.0"}  # as in setup.cfg


def checks(settings: SafeTorch) -> Iterator[Check]:
    names = [f"{platform.system()} {platform.release()}", platform.machine(), " ".join(platform.libc_ver()).strip()]
    found = ", ".join(filter(None, names)) + "."
    if settings.use_proc and not procfs.shows_signal_masks():
        found += (
            " It hides signal masks, as gVisor does, so a crashed process cannot be held and read. A report has the"
            " signal, the Python stack and the last words. Crashed children get none."
        )
        yield Check("warn", "System", found)
    else:
        yield Check("ok", "System", found)
    yield _jupyter()
    yield from _ipykernel_pins()
    if "SLURM_JOB_ID" in os.environ:
        yield _slurm()


def _jupyter() -> Check:
    installed = {name: metadata.version(name) for name in SUPPORTED}
    found = ", ".join(f"{name} {version}" for name, version in installed.items()) + "."
    unfit = [name for name, wanted in SUPPORTED.items() if not SpecifierSet(wanted).contains(installed[name], True)]
    if unfit:
        needs = ", ".join(name + SUPPORTED[name] for name in unfit)
        return Check("warn", "Jupyter", f"{found} Safe Torch supports {needs}.", "Install a version in that range.")
    lack = " This ipykernel has no subshells." if installed["ipykernel"].startswith("6.") else ""
    return Check("ok", "Jupyter", f"{found} All are supported.{lack}")


def _ipykernel_pins() -> Iterator[Check]:
    """Installing Safe Torch upgrades an ipykernel below 6.29, which Colab's and Kaggle's own kernels need."""
    installed = metadata.version("ipykernel")
    for package in metadata.distributions():
        for line in package.requires or ():
            try:
                needed = Requirement(line)
            except InvalidRequirement:
                continue
            applies = needed.name == "ipykernel" and (not needed.marker or needed.marker.evaluate({"extra": ""}))
            if applies and not needed.specifier.contains(installed, prereleases=True):
                found = f"{package.name} needs ipykernel{needed.specifier}, and this environment has {installed}."
                yield Check("warn", "Environment", found, "Give Safe Torch an environment of its own.")


def _slurm() -> Check:
    remedy = "Ask for UsePss in JobAcctGatherParams, or for twice the memory, or set SafeTorch.snapshots=False."
    try:
        shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return Check(
            "warn", "Slurm", "Its settings cannot be read. OverMemoryKill would count a snapshot twice.", remedy
        )
    options = "".join(line for line in shown.stdout.lower().splitlines() if line.startswith("jobacctgatherparams"))
    if "overmemorykill" in options and "usepss" not in options:
        return Check("warn", "Slurm", "OverMemoryKill counts a snapshot twice, and may end the job early.", remedy)
    return Check("ok", "Slurm", "It does not end a job for the memory that a snapshot shares.")
