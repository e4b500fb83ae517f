"""The status codes with which Windows ends a process."""

from typing import NamedTuple

ACCESS_VIOLATION = 0xC0000005
HEAP_CORRUPTION = 0xC0000374
STACK_OVERFLOW = 0xC00000FD
FAIL_FAST = 0xC0000409
MISALIGNMENT = 0x80000002
NO_MEMORY = (0xC0000017, 0xC000012D)
BAD_DLL = (0xC0000135, 0xC0000138, 0xC0000139, 0xC0000142, 0xC000007B, 0xC06D007E, 0xC06D007F)


class NtStatus(NamedTuple):
    words: str
    signal: str  # what POSIX raises for the same mistake


STATUSES = {
    ACCESS_VIOLATION: NtStatus("access violation", "SIGSEGV"),
    STACK_OVERFLOW: NtStatus("stack overflow", "SIGSEGV"),
    HEAP_CORRUPTION: NtStatus("heap corruption", "SIGABRT"),
    FAIL_FAST: NtStatus("fail-fast abort", "SIGABRT"),
    0x40000015: NtStatus("abort", "SIGABRT"),
    0xE06D7363: NtStatus("uncaught C++ exception", "SIGABRT"),
    MISALIGNMENT: NtStatus("datatype misalignment", "SIGBUS"),
    0xC0000006: NtStatus("page error", "SIGBUS"),
    0xC000001D: NtStatus("illegal instruction", "SIGILL"),
    0xC0000094: NtStatus("int divide by zero", "SIGFPE"),
    0xC0000095: NtStatus("integer overflow", "SIGFPE"),
    0x80000003: NtStatus("breakpoint", "SIGTRAP"),
    **dict.fromkeys(NO_MEMORY, NtStatus("out of memory", "")),
    **dict.fromkeys(BAD_DLL, NtStatus("a DLL failed to load", "")),
}
