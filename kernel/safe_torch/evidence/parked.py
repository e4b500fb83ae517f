"""What a process that waits in our fault handler tells us without an unwinder."""

import ctypes
import signal
from dataclasses import dataclass, field

from safe_torch.base import parking, procfs
from safe_torch.base.incident import Fault
from safe_torch.base.linux import MACHINE, libc
from safe_torch.evidence import signal_frame


@dataclass
class Parked:
    thread_id: int
    signum: int
    frame: signal_frame.SignalFrame | None = None
    fault: Fault | None = None
    registers: dict[int, list[int]] = field(default_factory=dict)  # of every parked thread
    abort_message: str = ""
    gaps: list[str] = field(default_factory=list)


def read(pid: int) -> Parked | None:
    threads = procfs.parked_threads(pid)
    if not threads:
        return None
    # OpenMP threads fault together; the oldest is the one with the Python frames. A crash outranks an exit.
    first = min(threads, key=lambda number: (threads[number] == parking.EXIT, number != pid, number))
    parked, maps = Parked(first, threads[first]), procfs.Maps.of(pid)
    frames = {number: frame for number, signum in threads.items() if (frame := signal_frame.find(pid, number, signum))}
    parked.registers = {number: frame.dwarf_registers for number, frame in frames.items()}
    parked.frame = frames.get(first)
    if parked.signum == parking.EXIT:
        return parked
    if parked.frame:
        parked.fault = signal_frame.describe(pid, parked.frame, maps)
    elif MACHINE not in signal_frame.LAYOUTS:
        parked.gaps.append(f"the faulting address, which is not yet decoded on {MACHINE}")
    else:
        parked.gaps.append("the faulting address, because the process's memory could not be read")
    if parked.signum == signal.SIGABRT:
        parked.abort_message = _abort_message(pid, maps)
    return parked


def is_stopped(pid: int) -> bool:
    statuses = (procfs.stat(pid, number) for number in procfs.thread_ids(pid))
    return all(status is None or status.state in "TtZX" for status in statuses)


def _abort_message(pid: int, maps: procfs.Maps) -> str:
    """glibc keeps its last words, which reach no pipe if stderr was redirected. We share its libc, so its layout."""
    if not hasattr(libc, "__abort_msg"):
        return ""
    pointer = maps.counterpart(ctypes.addressof(ctypes.c_void_p.in_dll(libc, "__abort_msg")))
    record = next(iter(procfs.words(pid, pointer, 1)), 0) if pointer else 0
    return procfs.memory(pid, record + 4, 1000).partition(b"\0")[0].decode(errors="replace").strip() if record else ""
