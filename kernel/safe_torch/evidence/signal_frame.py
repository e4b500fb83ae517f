"""Reads what the system saved on a parked thread's stack when the signal came. x86-64 only."""

import contextlib
import os
import platform
import signal
import struct
from collections.abc import Iterator
from typing import NamedTuple

from safe_torch.base import parking, procfs
from safe_torch.base.incident import Fault

# A frame opens with the address of this code (mov $15, %rax; syscall), followed by a ucontext and a siginfo.
_RETURN_FROM_SIGNAL = bytes.fromhex("48c7c00f0000000f05")
_FRAME = struct.Struct("<Q QQ QixxxxQ 23Q 72x Q iii4xQ")
_MASK_OFFSET = 304
_SAVED_ORDER = "r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip flags segments error trap"
_DWARF_ORDER = "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip"
_SENT_BY_TKILL, _NOT_MAPPED, _SENT_BY_KERNEL = -6, 1, 128
_PAGE_FAULT, _WRITE, _FETCH = 14, 2, 16
_NULL_ZONE = 1 << 16
_GUARD_REACH = 1 << 16


class SignalFrame(NamedTuple):
    location: int
    signum: int
    code: int
    detail: int  # the faulting address, or the sender's pid and uid
    registers: dict[str, int]
    alternate_stack: range

    @property
    def dwarf_registers(self) -> list[int]:
        return [self.registers[name] for name in _DWARF_ORDER.split()]


def find(pid: int, thread_id: int, signum: int) -> SignalFrame | None:
    """The frame of the original signal. faulthandler raises it a second time, which leaves a frame of its own."""
    call = procfs.system_call(pid, thread_id) if platform.machine() == "x86_64" else None
    frame = next(_frames_above(pid, call.stack_pointer), None) if call else None
    while frame and (frame.code == _SENT_BY_TKILL or frame.registers["rsp"] in frame.alternate_stack):
        outer = next((f for f in _frames_above(pid, frame.registers["rsp"]) if f.signum == signum), None)
        if outer is None or outer.location <= frame.location:
            break
        frame = outer
    return frame


def _frames_above(pid: int, stack_pointer: int) -> Iterator[SignalFrame]:
    start = stack_pointer & ~7
    stack = procfs.memory(pid, start, 2048 + _FRAME.size)
    for offset in range(0, len(stack) - _FRAME.size, 8):
        restorer, flags, link, stack_start, _, stack_size, *rest = _FRAME.unpack_from(stack, offset)
        if restorer and flags < 8 and not link and procfs.memory(pid, restorer, 9) == _RETURN_FROM_SIGNAL:
            signum, _, code, detail = rest[-4:]
            registers = dict(zip(_SAVED_ORDER.split(), rest, strict=False))
            yield SignalFrame(
                start + offset, signum, code, detail, registers, range(stack_start, stack_start + stack_size)
            )


def block_on_return(pid: int, frame: SignalFrame) -> None:
    """A fault that recurs while its signal is blocked kills the process, whatever handler it has."""
    procfs.write_memory(pid, frame.location + _MASK_OFFSET, struct.pack("Q", parking.bit(frame.signum)))


def describe(pid: int, frame: SignalFrame, maps: procfs.Maps) -> Fault:
    fault = Fault(code=frame.code)
    if frame.code <= 0:
        fault.sender = "self" if frame.detail & 0xFFFFFFFF == pid else "other"
        return fault
    fault.instruction = procfs.memory(pid, frame.registers["rip"], 15).hex()
    if frame.signum not in (signal.SIGSEGV, signal.SIGBUS):
        return fault
    if frame.code == _SENT_BY_KERNEL:  # no page was involved, and the address reads as 0
        fault.region = "wild"
        return fault
    fault.address = frame.detail
    if frame.registers["trap"] == _PAGE_FAULT:
        error = frame.registers["error"]
        fault.access = "execute" if error & _FETCH else "write" if error & _WRITE else "read"
    _place_address(fault, frame.detail, frame.registers["rsp"], maps)
    return fault


def _place_address(fault: Fault, address: int, stack_pointer: int, maps: procfs.Maps) -> None:
    mapping = maps.at(address)
    stack = maps.at(stack_pointer - 256)
    # From glibc 2.42 a thread's guard pages are only marked inside its stack's mapping, and fault as if unmapped.
    is_marked_guard = fault.code == _NOT_MAPPED and mapping is not None and not mapping.path.startswith("/")
    stack_is_spent = stack is None or stack.permissions.startswith("--") or is_marked_guard
    if address < _NULL_ZONE:
        fault.region = "null"
    elif maps.mappings and stack_is_spent and -_GUARD_REACH < address - stack_pointer < 16 * _GUARD_REACH:
        fault.region = "stack_guard"
    elif mapping is None:
        fault.region = "unmapped" if maps.mappings else ""
    elif not mapping.path.startswith("/"):
        fault.region, fault.permissions = "anonymous", mapping.permissions
    else:
        fault.region, fault.permissions, fault.path = "file", mapping.permissions, mapping.path
        fault.file_offset = mapping.offset + address - mapping.start
        with contextlib.suppress(OSError):
            fault.file_size = os.stat(mapping.path).st_size
        with contextlib.suppress(OSError):
            filesystem = os.statvfs(os.path.dirname(mapping.path))
            fault.filesystem_free = filesystem.f_bavail * filesystem.f_frsize
