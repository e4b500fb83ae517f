"""Hangs"""

import re

from safe_torch.base import frames, patterns
from safe_torch.base.incident import WaitKind
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families.forks import OPENMP_WAIT, fork_inherited_lock, fork_openmp_hang
from safe_torch.diagnosis.families.waits import own_mutex
from safe_torch.diagnosis.rules import DEATHS, HANGS, UNPROVEN_HANGS, Rank, Verdict, rule

_ITERATIVE_LAPACK = r"(?i)(^|_)[sdcz](gesdd|gesvd|gelsd|gelss|bdsqr|bdsdc|lasdq|lasq\d|geev|hseqr|gebal|steqr)(_|64|$)"


def _waits(clues: Clues, *kinds: WaitKind) -> list[str]:
    """Those of the threads that are part of the hang: of these kinds, or else all."""
    stuck = [thread for thread in clues.incident.threads if thread.culprit and thread.wait_kind]
    return [f"thread {each.id} waits for {each.waits_for}" for each in stuck if not kinds or each.wait_kind in kinds]


@rule("gil-deadlock", ("deadlock",))
def gil_deadlock(clues: Clues) -> Verdict | None:
    """A wait cycle in which one thread needs the GIL."""
    waits = _waits(clues)
    if not _waits(clues, "gil"):
        return None
    return Verdict(
        "certain",
        "Native code holds the GIL while it waits for another thread, and that thread needs the GIL to go on.",
        "Release the GIL around the call (`ctypes.CDLL`, not `PyDLL`; pybind11's `gil_scoped_release`; "
        "Cython's `with nogil`), or pass no Python callback.",
        waits,
    )


@rule("mutex-deadlock", ("deadlock",))
def mutex_deadlock(clues: Clues) -> Verdict | None:
    """A wait cycle through native mutexes."""
    waits = _waits(clues)
    mutexes = len(_waits(clues, "mutex"))
    if not mutexes or gil_deadlock(clues) or own_mutex(clues):
        return None
    if mutexes > 1:
        cause = "Each of these threads holds a mutex that another needs: they took the locks in different orders."
    else:
        cause = "A thread needs a mutex whose holder is itself waiting, and can never release it."
    advice = f"Call the library from one thread only, if it allows that. Or {clues.last_resort}"
    return Verdict("certain", cause, advice, waits)


@rule("condition-variable-destroyed", HANGS)
def condition_variable_destroyed(clues: Clues) -> Verdict | None:
    """A thread is stuck in `pthread_cond_destroy`."""
    frame = clues.find("pthread_cond_destroy", among=clues.native[:5])
    if not frame:
        return None
    return Verdict(
        "likely",
        "A condition variable is being destroyed while another thread still waits on it. "
        "Since glibc 2.25 that blocks until the waiter leaves.",
        f"The library must stop its threads before it tears down: {clues.last_resort}",
        [f"it waits in {frames.describe(frame)}"],
    )


@rule("missing-rank", UNPROVEN_HANGS)
def missing_rank(clues: Clues) -> Verdict | None:
    """A wait in `init_process_group`, in one of c10d's stores, or in a collective."""
    if frame := clues.find(r"^init_process_group$|c10d::\w*Store::"):
        return Verdict(
            "likely",
            "torch.distributed is waiting for the other ranks. One may not be running, or may use another address.",
            "Start all `world_size` processes, as `torchrun` does, or use `world_size=1`. "
            "Pass a short `timeout` to `init_process_group` to fail early.",
            [f"it waits in {frames.describe(frame)}"],
        )
    in_python = clues.find(r"^(barrier|all_\w+|broadcast\w*|reduce\w*|gather\w*|recv)$", "distributed_c10d.py")
    if frame := in_python or clues.find(r"c10d::.*Work\w*::(wait|synchronize)|^p?nccl|^P?MPI_"):
        return Verdict(
            "possible",
            "A collective operation is waiting for another rank, which may be slow, dead, or in another collective.",
            "Check that every rank makes the same calls in the same order. TORCH_DISTRIBUTED_DEBUG=DETAIL helps.",
            [f"it waits in {frames.describe(frame)}"],
        )
    return None


@rule("abandoned-mutex", (*UNPROVEN_HANGS, "exit_hang"))
def abandoned_mutex(clues: Clues) -> Verdict | None:
    """A thread waits for a mutex whose holder no longer exists."""
    waits = _waits(clues, "orphaned_mutex")
    if not waits or fork_inherited_lock(clues):
        return None
    return Verdict(
        "likely",
        "It waits for a mutex whose holder is gone: that thread ended without unlocking, or was left behind by a fork.",
        f"If this is a child process, start it with spawn. Otherwise {clues.last_resort}",
        waits,
    )


@rule("full-pipe", UNPROVEN_HANGS)
def full_pipe(clues: Clues) -> Verdict | None:
    """A thread or a child process waits for room in a pipe."""
    writer = next((thread for thread in clues.incident.threads if thread.wait_kind == "full_pipe"), None)
    if not writer:
        return None
    return Verdict(
        "possible",
        "A pipe is full, and its writer cannot go on until something reads from the other end.",
        "With `subprocess`, call `communicate()`, not `wait()`. Empty a `multiprocessing.Queue` before `join()`.",
        [f"thread {writer.id} waits for {writer.waits_for}"],
    )


@rule("openmp-barrier", ("stall",), Rank.SYMPTOM)
def openmp_barrier(clues: Clues) -> Verdict | None:
    """A stalled thread waits in an OpenMP barrier, and no fork is known."""
    frame = clues.find(OPENMP_WAIT, among=clues.native)
    if not frame or fork_openmp_hang(clues):
        return None
    return Verdict(
        "possible",
        "It is waiting for OpenMP's other threads. They may only be slow, or they may be gone, as after a fork.",
        "If it never ends, try again with OMP_NUM_THREADS=1 set before the libraries load.",
        [f"it waits in {frames.describe(frame)}"],
    )


@rule("lapack-non-finite", (*UNPROVEN_HANGS, *DEATHS))
def lapack_non_finite(clues: Clues) -> Verdict | None:
    """A long stay in LAPACK's SVD or eigenvalue iterations, or an exit after its scaling routine rejects a value."""
    advice = "Check the input with `np.isfinite(a).all()`. `scipy.linalg` makes that check by default."
    if clues.incident.kind in DEATHS:
        message = clues.gave_up and clues.said(patterns.BAD_LAPACK_ARGUMENT)
        cause = "LAPACK was given a matrix that holds NaN or infinity."
        return Verdict("likely", cause, advice, [message[0]]) if message else None
    frame = clues.find(_ITERATIVE_LAPACK, among=clues.native)
    if not frame:
        return None
    if value := clues.with_trait("nan", "infinite"):
        cause = f"`{value.name}` holds infinity or NaN, on which LAPACK can loop for ever."
        return Verdict("likely", cause, advice, [f"it was running {frames.describe(frame)}"])
    return Verdict(
        "possible",
        "LAPACK can loop for ever on a matrix that holds infinity or NaN. A large matrix may simply be slow.",
        advice,
        [f"it was running {frames.describe(frame)}"],
    )


@rule("slow-exit", ("slow_exit",))
def slow_exit(clues: Clues) -> Verdict | None:
    """The process was ended on its way out, while it was working or waiting for something that might have come."""
    return Verdict(
        "certain",
        "Jupyter allows a kernel a few seconds to exit, and this one needed more. What it was doing was cut short.",
        "Do slow clean-up before exiting, or raise `KernelManager.shutdown_wait_time` in the server's settings.",
        [f"it was in {frames.describe(frame)}" for frame in clues.stack[:1]] or ["it had not finished exiting"],
    )


@rule("exit-handler-hang", ("exit_hang",), Rank.SYMPTOM)
def exit_handler_hang(clues: Clues) -> Verdict | None:
    """The process is stuck while exiting, in clean-up code or waiting for a thread."""
    if frame := clues.find("^_shutdown$", r"threading\.py"):
        return Verdict(
            "likely",
            "Python was waiting at exit for a thread that is not a daemon and had not finished.",
            "Stop the thread before exiting, or create it with `daemon=True`.",
            [f"it waits in {frames.describe(frame)}"],
        )
    if not clues.native or not re.search(r"lock|wait|join|futex", " ".join(map(frames.bare_name, clues.native[:5]))):
        return None
    return Verdict(
        "likely",
        "Clean-up code that runs at exit is waiting for a lock or a thread that is no longer going to answer.",
        f"Close or shut down that library's objects before exiting. If it goes on, {clues.last_resort}",
        [f"it waits in {frames.describe(clues.native[0])}"],
    )
