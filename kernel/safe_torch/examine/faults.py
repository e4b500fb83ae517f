"""Park a thread that crashes or calls exit(), so that the supervisor can read the process as it was.

Invariant: nothing but libc and faulthandler runs after a fault, for the heap and the interpreter may be broken.
faulthandler goes first: its dump wakes the supervisor. It then passes the signal to the handler that it
replaced, which is libc's own `pause`.
"""

import ctypes
import faulthandler
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from safe_torch.base import parking
from safe_torch.base.linux import address_of, libc

_SIGINFO, _ON_STACK, _RESTART, _RESET = 4, 0x08000000, 0x10000000, 0x80000000
_STACK_DISABLED = 2
_STACK_BYTES = 1 << 17  # room for nested signal frames with the widest vector registers

_our_handlers: set[int | None] = set()
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", libc))


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


class _Stack(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


def arm_worker(alarm: int) -> None:
    _arm_fatal_signals(alarm, libc.pause, 0)
    _give_thread_a_stack()
    # `sleep`, because a native fork() inherits this and may outlive the supervisor.
    _install(parking.EXIT, libc.sleep, _SIGINFO, parking.mask_for(parking.EXIT))
    faulthandler.register(parking.EXIT, alarm, chain=True)
    _ask_for_siginfo(parking.EXIT)
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(parking.EXIT), None)


def arm_child(alarm: int) -> None:
    """A child waits a few seconds at most, and then dies of its true signal."""
    foreign = {signum: action for signum in parking.FATAL if _is_foreign(action := _action_of(signum))}
    _arm_fatal_signals(alarm, libc.sleep, _RESET)
    for signum, action in foreign.items():  # a JVM, say, needs its own handler to live
        libc.sigaction(signum, ctypes.byref(action), None)
    allow_exit()


def allow_exit() -> None:
    faulthandler.unregister(parking.EXIT)
    _install(parking.EXIT, libc.getpid, _RESTART)  # not SIG_IGN, which exec would pass on


@contextmanager
def handlers_kept() -> Iterator[None]:
    actions = {signum: _action_of(signum) for signum in parking.FATAL}
    yield
    for signum, action in actions.items():
        libc.sigaction(signum, ctypes.byref(action), None)


@contextmanager
def alternate_stack() -> Iterator[None]:
    """Without one, a thread that overflows its stack has nowhere to run a handler."""
    start = _give_thread_a_stack()
    try:
        yield
    finally:
        libc.sigaltstack(ctypes.byref(_Stack(None, _STACK_DISABLED, 0)), None)
        libc.free(ctypes.c_void_p(start))


def _give_thread_a_stack() -> int:
    start = _malloc(_STACK_BYTES)
    if start:
        libc.sigaltstack(ctypes.byref(_Stack(start, 0, _STACK_BYTES)), None)
    return start


def _arm_fatal_signals(alarm: int, wait: object, flags: int) -> None:
    faulthandler.disable()
    _install(parking.WAKE, libc.getpid, _RESTART)
    for signum in parking.FATAL:
        _install(signum, wait, _SIGINFO | _ON_STACK | flags, parking.mask_for(signum))
    faulthandler.enable(alarm, all_threads=True)
    for signum in parking.FATAL:
        _ask_for_siginfo(signum)
    _our_handlers.update((address_of(wait), _action_of(signal.SIGSEGV).handler))


def _is_foreign(action: _Action) -> bool:
    # Before the first arming, only faulthandler (PYTHONFAULTHANDLER) can be there.
    return bool(_our_handlers) and action.handler is not None and action.handler not in _our_handlers


def _install(signum: int, handler: object, flags: int, mask: int = 0) -> None:
    action = _Action(handler=address_of(handler), flags=flags)
    action.mask[0] = mask
    libc.sigaction(signum, ctypes.byref(action), None)


def _action_of(signum: int) -> _Action:
    action = _Action()
    libc.sigaction(signum, None, ctypes.byref(action))
    return action


def _ask_for_siginfo(signum: int) -> None:
    """The system writes the fault's address to the stack only for handlers that ask for it."""
    action = _action_of(signum)
    action.flags |= _SIGINFO
    libc.sigaction(signum, ctypes.byref(action), None)
