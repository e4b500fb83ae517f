"""What a hang waits for"""

import re

from safe_torch.base import frames
from safe_torch.base.incident import Frame
from safe_torch.base.words import listed
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families.forks import TAKES_A_LOCK
from safe_torch.diagnosis.rules import HANGS, UNPROVEN_HANGS, Rank, Verdict, rule

_LOCK_FILES = r"(?i)file_?(lock|baton)|lock_?file|portalocker|fasteners/"
_WORKERS = (
    r"multiprocessing/(pool|connection|queues|popen_\w+)\.py|utils/data/dataloader\.py|futures/process\.py|joblib/"
)
_NETWORK = r"(^|/)(socket|ssl|http/client)\.py|urllib3/|httpcore/|grpc/|botocore/"


def innermost_python(clues: Clues, most: int) -> list[Frame]:
    return [frame for frame in clues.stack if frame.python][:most]


@rule("lock-file", UNPROVEN_HANGS)
def lock_file(clues: Clues) -> Verdict | None:
    """A thread waits in `flock`, or polls for a lock file."""
    thread = clues.culprit
    frame = clues.find(library=_LOCK_FILES, among=innermost_python(clues, 3))
    if not (frame or thread.lock_file or thread.wait_kind == "file_lock"):
        return None
    name = f"the lock file {thread.lock_file}" if thread.lock_file else "a lock file"
    evidence = [f"it waits in {frames.describe(frame)}" if frame else f"it waits for {name}"]
    if thread.lock_holders or thread.wait_kind == "file_lock":
        # The system frees such a lock when its holder ends, so deleting the file would only let two holders in.
        holders = listed([str(pid) for pid in thread.lock_holders or () if pid > 0])
        cause = f"It waits for {name}, which {f'process {holders}' if holders else 'another process'} holds."
        advice = "Let the holder finish, or end it. If that is this very process, release the other handle first."
        return Verdict("likely", cause, advice, evidence)
    advice = "If no other process, on any machine, is doing the same job, delete the file."
    if frame and "baton" in frame.file and not thread.lock_file:
        advice += " It is `lock`, in the build folder under ~/.cache/torch_extensions."
    elif thread.lock_holders is None:
        advice += " `lslocks` shows a holder."
    cause = f"It waits for {name}. Another process is at work, or one that was killed left it behind, stale."
    return Verdict("likely", cause, advice, evidence)


@rule("own-mutex", (*UNPROVEN_HANGS, "deadlock"))
def own_mutex(clues: Clues) -> Verdict | None:
    """A thread waits for a native mutex that it holds itself."""
    thread = next((t for t in clues.incident.threads if t.wait_kind == "mutex" and t.wait_target == t.id), None)
    if not thread or not thread.culprit:
        return None
    what = "a deadlock" if clues.incident.kind == "deadlock" else "probably a deadlock"
    stop = " Another thread could yet release it, so to end this, press Stop twice."
    return Verdict(
        "likely",
        f"The thread waits for a mutex that it holds itself, {what}: the library was entered again from its own "
        "callback, lazy input or finalizer, or an earlier call left it locked.",
        "Do not call the library from inside its callbacks. Materialise a lazy result first, or use a second "
        f"connection or handle.{clues.worded(stop, '') if clues.incident.kind == 'stall' else ''}",
        [f"thread {thread.id} waits for its own mutex"],
    )


@rule("lock-taken-again", UNPROVEN_HANGS)
def lock_taken_again(clues: Clues) -> Verdict | None:
    """A function waits for a Python lock while an outer call of the same function is still running."""
    python = innermost_python(clues, 100)
    takes_lock = python and (TAKES_A_LOCK.search(python[0].source.strip()) or clues.culprit.wait_kind == "lock")
    if not takes_lock or not is_waiting(clues) or clues.owner or clues.culprit.wait_is_timed:
        return None
    inner = python[0]
    if inner.plumbing or not any((outer.file, outer.function) == (inner.file, inner.function) for outer in python[1:]):
        return None
    return Verdict(
        "possible",
        f"`{inner.function}` was entered again while it was still running, so it may be waiting for its own lock: "
        "a deadlock.",
        "Use `threading.RLock`, or keep callbacks, signal handlers and `__del__` from calling it.",
        [f"{frames.describe(inner)} is on the stack twice"],
    )


@rule("gil-starved-thread", UNPROVEN_HANGS)
def gil_starved_thread(clues: Clues) -> Verdict | None:
    """A library's call does not return, and one of that library's other threads is waiting for the GIL."""
    if not clues.owner or not (clues.culprit.holds_gil or clues.from_log) or clues.find("take_gil", among=clues.native):
        return None
    for thread in clues.incident.threads:
        native = frames.innermost_native(thread.frames)
        wants_gil = thread.wait_kind == "gil" or clues.find("take_gil", among=native[:8])
        is_its_own = any(clues.owner in (frames.package_of(frame), frames.file_name(frame.library)) for frame in native)
        if (
            thread is not clues.culprit
            and wants_gil
            and is_its_own
            and clues.find("PyGILState_Ensure|PyEval_AcquireThread", among=native)
        ):
            return Verdict(
                "possible",
                f"{clues.owner} seems to hold the GIL while it waits for one of its threads, and that thread needs the "
                "GIL to call Python: a deadlock.",
                f"Limit it to one thread, or give it no Python object to call back. Otherwise {clues.last_resort}",
                [f"thread {thread.id} waits for the GIL"],
            )
    return None


@rule("nobody-to-wake-it", UNPROVEN_HANGS)
def nobody_to_wake_it(clues: Clues) -> Verdict | None:
    """The cell waits for a Python lock, queue or event with no timeout, and no other thread or child is running."""
    thread = clues.culprit
    if thread.wait_kind != "lock" or thread.wait_is_timed or clues.incident.helpers != 0 or clues.owner:
        return None
    return Verdict(
        "possible",  # a signal handler or a widget's callback could still do it
        "It waits for a lock, a queue or an event, and no other thread or child process is left to release it. "
        "It may hold that lock itself.",
        "Check that the thread that should answer was started and has not died. "
        "To take a lock twice, use `threading.RLock`. Pass a `timeout`.",
        ["no other thread or child process is running"],
    )


@rule("waits-for-workers", UNPROVEN_HANGS, Rank.SYMPTOM)
def waits_for_workers(clues: Clues) -> Verdict | None:
    """The main process waits for a result from worker processes."""
    frame = clues.find(library=_WORKERS, among=innermost_python(clues, 5))
    if not frame or not is_waiting(clues) or clues.find("^_bootstrap$", r"multiprocessing/process\.py"):
        return None
    return Verdict(
        "possible",
        "It waits for a worker process, which may be slow, dead, or stuck on a lock that it inherited in a fork.",
        "Run the same work without workers (`num_workers=0`, `n_jobs=1`). If that finishes, start them with spawn.",
        [f"it waits in {frames.describe(frame)}"],
    )


@rule("waits-for-network", UNPROVEN_HANGS, Rank.SYMPTOM)
def waits_for_network(clues: Clues) -> Verdict | None:
    """A wait on a socket."""
    frame = clues.find(library=_NETWORK, among=innermost_python(clues, 2))
    if not frame and clues.culprit.wait_kind != "socket":
        return None
    return Verdict(
        "possible",
        "It waits for the other end of a connection, which may be slow, blocked by a firewall, or gone.",
        "Pass a `timeout`, and check the address and any proxy from this machine.",
        [f"it waits in {frames.describe(frame)}" if frame else "it waits for a socket"],
    )


def is_waiting(clues: Clues) -> bool:
    """Not computing. A log does not say, so there the innermost frame's name decides."""
    if clues.culprit.waits_for or not clues.from_log:
        return bool(clues.culprit.waits_for)
    names = " ".join(frames.bare_name(frame) for frame in [frame for frame in clues.stack[:6] if frame.function][:2])
    names += "".join(frame.source for frame in clues.stack[:1])
    return bool(
        re.search(r"wait|acquire|lock|futex|poll|select|sleep|join|recv|read|\bget\b|result|synchronize", names, re.I)
    )


@rule("unexplained-wait", HANGS, Rank.FALLBACK)
def unexplained_wait(clues: Clues) -> Verdict | None:
    """A wait that no other rule fits."""
    thread = clues.culprit
    if not is_waiting(clues):
        return None
    inside = f", inside {clues.package or clues.owner}" if clues.package or clues.owner else ""
    advice = (
        "See what the other threads and processes are doing. Running with one thread and no workers often shows why."
    )
    if thread.wait_kind == "child":
        advice = "Run that command in a terminal: it may be waiting for input. Pass `stdin=DEVNULL` and a `timeout`."
    elif thread.wait_kind == "lock" and not clues.owner:
        advice = "Check that the thread that should answer is alive, and that this one does not hold that lock already."
    elif thread.wait_kind in ("other", "sleep"):
        advice = "Check on whatever should answer, and pass a `timeout` if the call takes one."
    return Verdict(
        "possible",
        f"It waits for {thread.waits_for or 'something'}{inside}. Whether that will ever come is unknown.",
        advice,
        [f"it waits in {frames.describe(clues.stack[0])}"] if clues.stack else [thread.waits_for],
    )
