"""Memory and other limits"""

import re

from safe_torch.base import patterns, windows
from safe_torch.base.incident import Certainty, Memory
from safe_torch.base.words import size_in_words
from safe_torch.diagnosis.clues import FINAL_LINES, Clues
from safe_torch.diagnosis.importing import being_imported, typed_imports
from safe_torch.diagnosis.rules import DEATHS, Rank, Verdict, rule

_USE_LESS = "Work on less data at a time, use smaller dtypes, or free large objects that you no longer need."
_SMALL, _ABSURD = 2**20, 2**48
_LIMIT_SIGNALS = {"SIGXCPU": ("CPU time", "ulimit -t"), "SIGXFSZ": ("file size", "ulimit -f")}


def _in_use(memory: Memory) -> str:
    if memory.used is None:
        return ""
    limit = f" of {size_in_words(memory.limit)}" if memory.limit else ""
    return f" Memory last seen in use: {size_in_words(memory.used)}{limit}."


def _allocation_message(clues: Clues) -> re.Match[str] | None:
    # With RUST_BACKTRACE set, a long backtrace follows the message.
    traced = clues.find("alloc_error|rust_oom") or clues.said("RUST_BACKTRACE=full", within=2)
    return clues.said(patterns.FAILED_ALLOCATION, None if traced else FINAL_LINES) if clues.gave_up else None


def _size_asked(message: re.Match[str]) -> int | None:
    size = re.search(r"(\d{1,20}) bytes", message.string)
    return int(size[1]) if size else None


def _address_space(clues: Clues) -> int | None:
    return (clues.incident.memory or Memory()).address_space_limit


@rule("failed-allocation", DEATHS)
def failed_allocation(clues: Clues) -> Verdict | None:
    """The process ends after Rust, C++ or a runtime library says that an allocation failed."""
    message = _allocation_message(clues)
    if not message or small_allocation(clues):
        return None
    size, cap = _size_asked(message), _address_space(clues)
    request = f"A memory allocation{'' if size is None else f' of {size_in_words(size)}'} failed"
    advice = "Check that the size is intended, and work on less data at a time. `ulimit -v` shows a limit."
    # The message proves that it failed. Only the size can prove why.
    certainty: Certainty = "likely"
    if size is not None and size >= _ABSURD:
        request = f"A memory allocation of {size:,} bytes failed"
        certainty, reason = "certain", "no machine has that much, so the size itself is wrong"
        advice = "Look for a negative or overflowed size among the arguments, or a damaged file that gave one."
    elif cap:
        certainty = "certain" if size is not None and size >= cap else "likely"
        reason = f"the process's address space is limited to {size_in_words(cap)}"
    elif size is None and (being_imported(clues) or typed_imports(clues)):
        certainty, reason = "possible", "in an import, that is more often a clash of libraries than a limit on memory"
        advice = "Change the order of the imports, or import that package alone in a fresh process."
    elif size is None:
        reason = "memory or a limit ran out, or else bad input or a clash of libraries gave a wrong size"
    else:
        reason = "it is more than the machine or a limit allows"
    return Verdict(certainty, f"{request}, and the library gave up: {reason}.", advice, [message[0]])


@rule("small-allocation", DEATHS, Rank.FACTOR)
def small_allocation(clues: Clues) -> Verdict | None:
    """The allocation that failed was under 1 MiB, and no limit on the address space is known."""
    message = _allocation_message(clues)
    size = _size_asked(message) if message else None
    if not message or size is None or size >= _SMALL or _address_space(clues):
        return None
    return Verdict(
        "possible",
        f"An allocation of only {size_in_words(size)} failed. The system seldom refuses so little: the allocator may "
        "not work on this machine, or a limit on address space or mappings may have been reached.",
        "Read what was printed just before, and upgrade that package. Check `ulimit -v` and `vm.max_map_count`.",
        [message[0]],
    )


@rule("failed-thread-creation", DEATHS)
def failed_thread_creation(clues: Clues) -> Verdict | None:
    """The process ends after a runtime library says that it cannot start a thread."""
    message = clues.gave_up and clues.said(patterns.FAILED_THREAD)
    if not message:
        return None
    if "not permitted" in message.string:
        cause = "A library could not start a thread: the system forbade it, as a container's seccomp filter can."
        return Verdict("likely", cause, "Upgrade the container runtime, or use an older base image.", [message[0]])
    return Verdict(
        "likely",
        "A library could not start a thread: a limit on processes was reached, or there was no room for its stack.",
        "Lower OMP_NUM_THREADS or RAYON_NUM_THREADS, and check OMP_STACKSIZE, `ulimit -u`, "
        "`ulimit -v` and the container's pids limit.",
        [message[0]],
    )


@rule("out-of-memory-kill")
def out_of_memory_kill(clues: Clues) -> Verdict | None:
    """SIGKILL while the system's count of out-of-memory kills rose, or a log that records such a kill."""
    memory = clues.incident.memory or Memory()
    message = clues.from_log and clues.said(f"{patterns.OOM_KILL}|{patterns.OVER_MEMORY_BUDGET}")
    if clues.incident.signal not in ("SIGKILL", "") or not (message or (memory.oom_kills and clues.incident.signal)):
        return None
    return Verdict(
        # The counter is shared with other processes, one of which may have been the victim.
        "certain" if message else "likely",
        f"The system, the job or the container ran out of memory, and the process was killed.{_in_use(memory)}",
        _USE_LESS + clues.worded("", " Or ask for more: Slurm's `--mem`, or the container's memory limit."),
        [message[0] if message else f"the count of out-of-memory kills rose by {memory.oom_kills}"],
    )


@rule("large-allocation")
def large_allocation(clues: Clues) -> Verdict | None:
    """A log's allocator notes a huge request, and the process is then killed or vanishes."""
    message = clues.from_log and clues.said(patterns.LARGE_ALLOCATION)
    if not message or clues.incident.signal not in ("", "SIGKILL") or out_of_memory_kill(clues):
        return None
    size = int(message["bytes"] or message["size"])
    return Verdict(
        "likely" if size >= 2 * 2**30 else "possible",
        f"It ran out of memory and was killed: just before, it asked for {size_in_words(size)} in one piece.",
        f"{_USE_LESS} Or use a machine with more RAM.",
        [message[0]],
    )


@rule("commit-limit", DEATHS)
def commit_limit(clues: Clues) -> Verdict | None:
    """Windows says that it has no memory left to commit."""
    message = clues.said(patterns.PAGING_FILE)
    if not message and clues.incident.windows_status not in windows.NO_MEMORY:
        return None
    return Verdict(
        "certain",
        "Windows ran out of memory to commit: RAM and the paging file together are too small.",
        "Use fewer worker processes, each of which loads its own libraries, or enlarge the paging file.",
        [message[0] if message else "the exit status"],
    )


@rule("java-memory", DEATHS)
def java_memory(clues: Clues) -> Verdict | None:
    """The JVM says that it is out of memory."""
    message = clues.gave_up and clues.said(patterns.JVM_MEMORY, within=12)
    if not message or failed_thread_creation(clues):
        return None
    if "OutOfMemoryError" in message[0]:
        cause, advice = "The JVM ran out of memory of its own.", "Raise `-Xmx` (in Spark, `spark.driver.memory`)."
    else:
        cause, advice = "The system had no more memory to give the JVM.", "Lower `-Xmx` and `-Xms`, or free memory."
    return Verdict("certain", cause, f"{advice} {_USE_LESS}", [message[0]])


@rule("killed")
def killed(clues: Clues) -> Verdict | None:
    """SIGKILL with no record of an out-of-memory kill."""
    memory = clues.incident.memory or Memory()
    if clues.incident.signal != "SIGKILL" or out_of_memory_kill(clues) or large_allocation(clues):
        return None
    if clues.said(f"{patterns.TIME_LIMIT}|{patterns.CODE_SIGNATURE}"):
        return None
    if memory.oom_kills == 0:
        return Verdict(
            "likely",
            "Something sent SIGKILL, and the sender is unknown. "
            f"The system's out-of-memory counter did not rise.{_in_use(memory)}",
            "Look for a job scheduler, a memory watchdog such as earlyoom, or a `kill -9` from a person or a script.",
            ["SIGKILL", "the count of out-of-memory kills is unchanged"],
        )
    return Verdict(
        "possible",
        f"It may have been killed for using too much memory, but SIGKILL does not say who sent it.{_in_use(memory)}",
        "Look for an out-of-memory record in `dmesg` or in the scheduler's log. If there is one, use less at a time.",
        ["SIGKILL"],
    )


@rule("memory-limit", ("out_of_memory",))
def memory_limit(clues: Clues) -> Verdict | None:
    """The kernel stopped a cell that came close to the memory limit."""
    memory = clues.incident.memory or Memory()
    limit = f" of {size_in_words(memory.limit)}" if memory.limit else ""
    more = " Or raise `SafeTorch.memory_limit`." if memory.limit_source == "setting" else ""
    return Verdict("certain", f"Memory use reached the limit{limit}, or nearly.", _USE_LESS + more, ["it was stopped"])


@rule("resource-limit")
def resource_limit(clues: Clues) -> Verdict | None:
    """The signal that enforces a limit on CPU time or file size."""
    if clues.incident.signal not in _LIMIT_SIGNALS:
        return None
    what, command = _LIMIT_SIGNALS[clues.incident.signal]
    return Verdict(
        "likely",
        f"The process reached its limit on {what}.",
        f"`{command}` shows the limit. Raise it, or split the work.",
        [clues.incident.signal],
    )
