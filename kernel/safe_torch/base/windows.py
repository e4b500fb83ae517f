"""The status codes with which Windows ends a process."""

from typing import NamedTuple

ACCESS_VIOLATION = 0xC0000005
HEAP_CORRUPTION = 0xC0000374
STACK_OVERFLOW = 0xC00000FD
FAIL_FAST = 0xC0000409
MISALIGNMENT = 0x80000002
NO_MEMORY = (0xC0000017, 0xC000012D)
BAD_DLL = (0xC0000135, 0xC0000138, 0xC0000139, 0xC0000142, 0xC000007B, 0xC06D007E, 0xC06D007F)


class Status(NamedTuple):
    words: str
    signal: str  # what POSIX raises for the same mistake


STATUSES = {
    ACCESS_VIOLATION: Status("access violation", "SIGSEGV"),
    STACK_OVERFLOW: Status("stack overflow", "SIGSEGV"),
    HEAP_CORRUPTION: Status("heap corruption", "SIGABRT"),
    FAIL_FAST: Status("fail-fast abort", "SIGABRT"),
    0x40000015: Status("abort", "SIGABRT"),
    0xE06D7363: Status("uncaught C++ exception", "SIGABRT"),
    MISALIGNMENT: Status("datatype misalignment", "SIGBUS"),
    0xC0000006: Status("page error", "SIGBUS"),
    0xC000001D: Status("illegal instruction", "SIGILL"),
    0xC0000094: Status("int divide by zero", "SIGFPE"),
    0xC0000095: Status("integer overflow", "SIGFPE"),
    0x80000003: Status("breakpoint", "SIGTRAP"),
    **dict.fromkeys(NO_MEMORY, Status("out of memory", "")),
    **dict.fromkeys(BAD_DLL, Status("a DLL failed to load", "")),
}
