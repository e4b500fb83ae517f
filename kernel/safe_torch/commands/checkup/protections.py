"""What the trial crash proves about each protection, and how to mend one that is missing."""

import platform
from collections.abc import Iterator
from pathlib import Path

from safe_torch.base import procfs
from safe_torch.base.incident import Incident
from safe_torch.base.settings import SafeTorch
from safe_torch.base.words import size_in_words
from safe_torch.commands.checkup.check import Check
from safe_torch.commands.checkup.trial import FAULT_ADDRESS, Trial
from safe_torch.evidence import memory
from safe_torch.evidence.memory_limits import find_limits
from safe_torch.evidence.signal_frame import LAYOUTS

_REINSTALL = "Run `python -m pip check` with this Python, and reinstall what it names."
_NEEDS_PROC = "This needs Linux with /proc mounted, and SafeTorch.use_proc left on."
_NEEDS_REAL_LINUX = "This needs a runtime that shows a process as Linux does: runc, or a virtual machine."
_ALLOW_PTRACE = (
    "Let a process trace its descendants: kernel.yama.ptrace_scope at 0 or 1, "
    "and a seccomp profile that allows ptrace and process_vm_readv."
)


def checks(trial: Trial, settings: SafeTorch) -> Iterator[Check]:
    if not trial.started:
        yield Check("FAIL", "Start-up", f"The kernel did not start. {trial.breakdown}", _REINSTALL)
        return
    if trial.error_name != "NativeCrash" or not trial.incident:
        outcome = trial.breakdown or f"The cell ended with {trial.error_name or 'no error'}"
        yield Check("FAIL", "Catching", f"A segmentation fault left no report. {outcome}", _REINSTALL)
        return
    yield Check("ok", "Catching", "A segmentation fault became a NativeCrash error with a report.")
    yield _rollback(trial, trial.incident, settings)
    remedy = _ALLOW_PTRACE if settings.use_proc else _NEEDS_PROC
    if settings.use_proc and not procfs.shows_signal_masks():
        remedy = _NEEDS_REAL_LINUX
    yield _fault_address(trial.incident, remedy)
    yield _native_stacks(trial, trial.incident, remedy)
    yield _deadlocks(trial, settings, remedy)
    if trial.rolled_back:
        yield _stack_overflow(trial.overflow, remedy)
        yield _threads(trial)
    yield _memory_limit(settings)


def _deadlocks(trial: Trial, settings: SafeTorch, remedy: str) -> Check:
    if not (trial.waits_are_readable and settings.use_proc):
        return Check("warn", "Deadlocks", "Waits cannot be read, so only the Stop button ends a deadlock.", remedy)
    if trial.rolled_back and not trial.joins_are_readable:
        return Check(
            "warn", "Deadlocks", "Only the Stop button ends one through pthread_join, which is not recognised."
        )
    return Check("ok", "Deadlocks", "What each thread waits for can be read from /proc.")


def _stack_overflow(incident: Incident | None, remedy: str) -> Check:
    if incident is None:
        return Check("warn", "Stack overflow", "This was not tested: the trial did not overflow a thread's stack.")
    if incident.fault and incident.fault.region == "stack_guard":
        return Check("ok", "Stack overflow", "One in a thread was caught and recognised.")
    found = "One in a thread was caught, but not recognised by its address."
    return Check("warn", "Stack overflow", found, "" if incident.fault or platform.machine() not in LAYOUTS else remedy)


def _threads(trial: Trial) -> Check:
    if trial.thread_came_back:
        return Check("ok", "Threads", "A thread that was waiting before a crash went on working after it.")
    if trial.overflow is None:
        return Check("warn", "Threads", f"This was not tested. {trial.breakdown}".strip())
    found = "They do not come back after a crash; the report names those that were lost."
    return Check("warn", "Threads", found, "Keeping them needs glibc on x86-64 Linux. `%safe status` gives the reason.")


def _rollback(trial: Trial, incident: Incident, settings: SafeTorch) -> Check:
    if trial.rolled_back:
        return Check("ok", "Rollback", "A variable came back as it was before the crashing cell.")
    reasons = [trial.breakdown, *(incident.state.notes if incident.state else [])]
    if not settings.use_proc:
        remedy = _NEEDS_PROC
    elif not settings.snapshots:
        remedy = "Remove SafeTorch.snapshots=False from the settings."
    else:
        remedy = "A snapshot is a fork: check the limits on processes (`ulimit -u`, the container's) and on memory."
    return Check("FAIL", "Rollback", " ".join(["The variables did not come back.", *filter(None, reasons)]), remedy)


def _fault_address(incident: Incident, remedy: str) -> Check:
    if incident.fault and incident.fault.address == FAULT_ADDRESS:
        return Check("ok", "Fault address", "The report names the address that was read.")
    if platform.machine() not in LAYOUTS:
        return Check(
            "warn", "Fault address", f"It is decoded on x86-64 and aarch64 only, and this is {platform.machine()}."
        )
    return Check("warn", "Fault address", "The report does not name the address that was read.", remedy)


def _native_stacks(trial: Trial, incident: Incident, remedy: str) -> Check:
    has_frames = sum(bool(frame.library) for frame in incident.stack) > 1  # the signal frame alone gives one
    gaps = [gap.replace(" (see `safe-torch doctor`)", "") for gap in incident.gaps]
    if has_frames and incident.unwound_by == "attach":
        return Check("ok", "Native stacks", "The report has native frames, read with ptrace.")
    found = "Native frames are read through /proc instead." if has_frames else "The report has no native stack."
    if remedy == _ALLOW_PTRACE and trial.waits_are_readable and incident.unwound_by != "passive":
        remedy = "Reinstall pystack, or raise SafeTorch.unwind_seconds if the unwinder ran out of time."
    return Check("warn", "Native stacks", " ".join([found, *(f"Missing: {gap}." for gap in gaps)]), remedy)


def _memory_limit(settings: SafeTorch) -> Check:
    limits = find_limits(settings.memory_limit, memory.cgroups(Path(settings.proc_self)), list)
    if not (limits and settings.use_proc):
        return Check("warn", "Memory limit", "Memory is not watched.", "" if settings.use_proc else _NEEDS_PROC)
    limit = limits[0]
    found = f"{size_in_words(limit.size)} ({limit.words})."
    if limit.source == "advice":
        return Check("warn", "Memory limit", f"{found} Nearing it only warns.", "Set SafeTorch.memory_limit to match.")
    if limit.source == "machine":
        return Check("ok", "Memory limit", f"{found} With no limit set, a cell is warned but not stopped.")
    return Check("ok", "Memory limit", f"{found} A cell is stopped just short of it.")
