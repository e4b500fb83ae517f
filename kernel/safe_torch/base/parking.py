"""How a thread that waits in our fault handler is recognised from outside.

The handler runs under a signal mask that no other code uses: everything but WAKE, REQUEST and one marker that tells
which signal is being handled. /proc shows the mask to anyone, so this works where ptrace and /proc/PID/mem are denied.
"""

import signal

WAKE = 16  # SIGSTKFLT, which nothing sends
REQUEST = 56  # see examine/requests.py
EXIT = 57  # raised from an exit handler, so that a native exit() leaves a stack too
FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)

_MARKERS = {signum: 58 + index for index, signum in enumerate((*FATAL, EXIT))}
_UNBLOCKABLE = (signal.SIGKILL, signal.SIGSTOP)


def bit(signum: int) -> int:
    return 1 << (signum - 1)


def mask_for(signum: int) -> int:
    return (1 << 64) - 1 - sum(map(bit, (*_UNBLOCKABLE, WAKE, REQUEST, _MARKERS[signum])))


# The part of every such mask that /proc/PID/stat shows.
SHORT_MASK = mask_for(EXIT) & 0x7FFFFFFF


def signal_for(mask: int) -> int | None:
    return next((signum for signum in _MARKERS if mask_for(signum) == mask), None)
