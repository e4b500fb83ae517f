"""Reads what the system saved on a parked thread's stack when the signal came."""

import contextlib
import os
import signal
import struct
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from safe_torch.base import parking, procfs
from safe_torch.base.incident import Fault
from safe_torch.base.linux import MACHINE

_SENT_BY_TKILL, _NOT_MAPPED, _SENT_BY_KERNEL = -6, 1, 128
_SEARCHED_BYTES = 2048  # between a handler's frame and the system call in which it waits
_NULL_ZONE = 1 << 16
_GUARD_REACH = 1 << 16


# On x86-64 a frame opens with the address of this code (mov $15, %rax; syscall), followed by a ucontext and a siginfo.
_RETURN_FROM_SIGNAL = bytes.fromhex("48c7c00f0000000f05")
_X86_FRAME = struct.Struct("<Q QQ QixxxxQ 23Q 72x Q iii4xQ")
_SAVED_ORDER = "r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip flags segments error trap"
_DWARF_ORDER = "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip"
_PAGE_FAULT, _WRITE, _FETCH = 14, 2, 16

# On aarch64 it is a siginfo and a ucontext. That ends in tagged records: the vectors, and then the cause of any fault.
_ARM_FRAME = struct.Struct("<i4xi4xQ104x QQ Q8xQ 136x 8x33Q16x Q520x QQ")
_VECTORS_TAG, _SYNDROME_TAG = 528 << 32 | 0x46508001, 16 << 32 | 0x45535201
_FETCH_CLASSES, _DATA_CLASS, _WRITE_BIT, _CACHE_UPKEEP_BIT = (0x20, 0x22), 0x24, 1 << 6, 1 << 8

Access = Literal["", "read", "write", "execute"]


class SignalFrame(NamedTuple):
    location: int
    signum: int
    code: int
    detail: int  # the faulting address, or the sender's pid and uid
    access: Access
    dwarf_registers: list[int]  # by DWARF's numbers, and last the program counter
    alternate_stack: range

    @property
    def stack_pointer(self) -> int:
        return self.dwarf_registers[LAYOUTS[MACHINE].stack_pointer]

    @property
    def program_counter(self) -> int:
        return self.dwarf_registers[-1]


def _x86_frame(pid: int, location: int, words: tuple[int, ...]) -> SignalFrame | None:
    restorer, flags, link, stack_start, _, stack_size, *saved, signum, _, code, detail = words
    if not restorer or flags >= 8 or link or procfs.memory(pid, restorer, 9) != _RETURN_FROM_SIGNAL:
        return None
    named = dict(zip(_SAVED_ORDER.split(), saved, strict=False))
    access: Access = ""
    if named["trap"] == _PAGE_FAULT:
        access = "execute" if named["error"] & _FETCH else "write" if named["error"] & _WRITE else "read"
    registers = [named[name] for name in _DWARF_ORDER.split()]
    return SignalFrame(location, signum, code, detail, access, registers, range(stack_start, stack_start + stack_size))


def _arm_frame(pid: int, location: int, words: tuple[int, ...]) -> SignalFrame | None:
    signum, code, detail, flags, link, stack_start, stack_size, *registers, first_tag, second_tag, syndrome = words
    if flags or link or first_tag != _VECTORS_TAG:
        return None
    kind = syndrome >> 26 & 0x3F if second_tag == _SYNDROME_TAG else None
    is_write = syndrome & (_WRITE_BIT | _CACHE_UPKEEP_BIT) == _WRITE_BIT
    access: Access = "execute" if kind in _FETCH_CLASSES else ""
    if kind == _DATA_CLASS:
        access = "write" if is_write else "read"
    return SignalFrame(location, signum, code, detail, access, registers, range(stack_start, stack_start + stack_size))


class Layout(NamedTuple):
    frame: struct.Struct
    decode: Callable[[int, int, tuple[int, ...]], SignalFrame | None]  # None for words that are no frame
    mask_at: int
    # DWARF's numbers. Where there is no link register, a call leaves its return address on the stack.
    frame_pointer: int
    stack_pointer: int
    link: int | None


LAYOUTS = {
    "x86_64": Layout(_X86_FRAME, _x86_frame, mask_at=304, frame_pointer=6, stack_pointer=7, link=None),
    "aarch64": Layout(_ARM_FRAME, _arm_frame, mask_at=168, frame_pointer=29, stack_pointer=31, link=30),
}


def find(pid: int, thread_id: int, signum: int) -> SignalFrame | None:
    """The frame of the original signal. faulthandler raises it a second time, which leaves a frame of its own."""
    call = procfs.system_call(pid, thread_id) if MACHINE in LAYOUTS else None
    frame = next(_frames_above(pid, call.stack_pointer), None) if call else None
    while frame and (frame.code == _SENT_BY_TKILL or frame.stack_pointer in frame.alternate_stack):
        outer = next((f for f in _frames_above(pid, frame.stack_pointer) if f.signum == signum), None)
        if outer is None or outer.location <= frame.location:
            break
        frame = outer
    return frame


def _frames_above(pid: int, stack_pointer: int) -> Iterator[SignalFrame]:
    layout, start = LAYOUTS[MACHINE], stack_pointer & ~7
    stack = procfs.memory(pid, start, _SEARCHED_BYTES + layout.frame.size)
    for offset in range(0, len(stack) - layout.frame.size, 8):
        if frame := layout.decode(pid, start + offset, layout.frame.unpack_from(stack, offset)):
            yield frame


def block_on_return(pid: int, frame: SignalFrame) -> None:
    """A fault that recurs while its signal is blocked kills the process, whatever handler it has."""
    procfs.write_memory(pid, frame.location + LAYOUTS[MACHINE].mask_at, struct.pack("Q", parking.bit(frame.signum)))


def describe(pid: int, frame: SignalFrame, maps: procfs.Maps) -> Fault:
    fault = Fault(code=frame.code)
    if frame.code <= 0:
        fault.sender = "self" if frame.detail & 0xFFFFFFFF == pid else "other"
        return fault
    fault.instruction = procfs.memory(pid, frame.program_counter, 15).hex()
    if frame.signum not in (signal.SIGSEGV, signal.SIGBUS):
        return fault
    if frame.code == _SENT_BY_KERNEL:  # no page was involved, and the address reads as 0
        fault.region = "wild"
        return fault
    fault.address, fault.access = frame.detail, frame.access
    _place_address(fault, frame.detail, frame.stack_pointer, maps)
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
