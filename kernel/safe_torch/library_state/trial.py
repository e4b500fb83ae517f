"""Finds out whether loading the user's compiled code would act outside the process, without letting it.

Loading runs constructors, and a C++ `std::ofstream log("run.log")` empties its file there. No audit hook sees that,
and a sandbox that only denies the call would leave the code half started without our knowing. So a throwaway child
loads it first, under a seccomp filter that ends the child at the first such system call, before the call is made.
"""

import ctypes
import errno
import os
import resource
import signal
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from safe_torch.base import linux
from safe_torch.variables.reasons import CannotMove


class _Calls(NamedTuple):
    opening: dict[int, int]  # with the position of the flags among the arguments
    clone: int
    acting: tuple[int, ...]  # they remove, rename, cut or create files, run programs, connect, or send signals


_CALLS = {
    "x86_64": _Calls(
        {2: 1, 257: 2}, 56, (42, 57, 58, 59, 62, 76, *range(82, 89), 90, 258, 263, 264, 265, 266, 268, 316, 322, 437)
    ),
    "aarch64": _Calls({56: 2}, 220, (*range(34, 39), 45, 53, 129, 203, 221, 276, 281, 437)),
}
_CLONE3, _CLONE_THREAD = 435, 0x10000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_TRAP, _FAIL, _ALLOW = 0x30000, 0x50000, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2
_NO_FILTER = 1


def refuse_if_it_has_effects(load: Callable[[], object]) -> None:
    """Raises CannotMove. An error in `load` itself is left for the real call to raise."""
    child = os.fork()
    if not child:
        status = _NO_FILTER
        try:
            _confine()
            status = 0
            load()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGSYS:
        raise CannotMove("loading it writes files, runs programs or connects, so it was not loaded again")
    if status:
        raise CannotMove("it was not loaded again, since a trial could not show that to be harmless")


def _confine() -> None:
    linux.die_with_parent()
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for fatal in (signal.SIGSYS, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE):
        signal.signal(fatal, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    sys.stdout = sys.stderr = open(nowhere, "w")  # noqa: SIM115
    steps = _filter(_CALLS[os.uname().machine])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    linux.libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if linux.libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program):
        raise OSError(ctypes.get_errno(), "no seccomp filter")


def _filter(calls: _Calls) -> list[tuple[int, int, int, int]]:
    """Classic BPF. A step is an operation, how many steps to skip if true and if false, and an operand."""

    def by_flags(call: int, position: int, flags: int, if_set: int, if_not: int) -> list[tuple[int, int, int, int]]:
        test = [(_LOAD, 0, 0, 16 + 8 * position), (_IF_ANY_BIT, 0, 1, flags)]
        return [(_IF_EQUAL, 0, 4, call), *test, (_RETURN, 0, 0, if_set), (_RETURN, 0, 0, if_not)]

    steps = [(_LOAD, 0, 0, 0)]
    # The flags of clone3 lie in memory, which a filter cannot read. glibc falls back on clone.
    for call, verdict in {**dict.fromkeys(calls.acting, _TRAP), _CLONE3: _FAIL | errno.ENOSYS}.items():
        steps += [(_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, verdict)]
    for call, position in calls.opening.items():
        steps += by_flags(call, position, _WRITING, _TRAP, _ALLOW)
    return [*steps, *by_flags(calls.clone, 0, _CLONE_THREAD, _ALLOW, _TRAP), (_RETURN, 0, 0, _ALLOW)]
