"""Park a thread that crashes or calls exit(), so that an examiner can read the process as it was.

Invariant: nothing but libc and faulthandler runs after a fault, for the heap and the interpreter may be broken.
faulthandler goes first: its dump wakes the examiner. It then passes the signal to the handler that it
replaced, which is libc's own `pause`.
"""

import ctypes
import faulthandler
import functools
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from safe_torch.base import linux, parking
from safe_torch.base.linux import address_of, libc
from safe_torch.examine import in_the_copy, requests

_SIGINFO, _ON_STACK, _RESTART, _NESTS, _RESET = 4, 0x08000000, 0x10000000, 0x40000000, 0x80000000
_STACK_DISABLED = 2
_STACK_BYTES = 1 << 17  # room for nested signal frames with the widest vector registers

_our_handlers: set[int | None] = set()
_guarded = False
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


def prepare() -> None:
    """The slow part of arming, which a parent can do once for all its forks."""
    requests.handler(in_the_copy.begin)


def arm_worker(alarm: int) -> None:
    _arm_fatal_signals(alarm, libc.pause, 0)
    _give_thread_a_stack()
    _arm_exit(alarm)


def arm_guarded(alarm: int) -> None:
    """For a child whose parent examines it. It must end by `os._exit`, or call `allow_exit` first."""
    global _guarded
    linux.allow_tracing_by(os.getppid())
    with _foreign_handlers_kept():
        _arm_fatal_signals(alarm, libc.pause, 0)
    _give_thread_a_stack()
    _arm_exit(alarm)
    _guarded = True
    _disarm_forks()


@functools.cache
def _disarm_forks() -> None:
    """Nobody would release a guarded child's own children, unless a supervisor's hook has armed them for itself."""

    def disarm() -> None:
        if _guarded:
            with _foreign_handlers_kept():
                faulthandler.disable()
                for signum in parking.FATAL:
                    libc.signal(signum, None)
            allow_exit()

    os.register_at_fork(after_in_child=disarm)


def _arm_exit(alarm: int) -> None:
    faulthandler.unregister(parking.EXIT)
    # `sleep`, because a native fork() inherits this and may outlive the examiner.
    _install(parking.EXIT, libc.sleep, _SIGINFO, parking.mask_for(parking.EXIT))
    faulthandler.register(parking.EXIT, alarm, chain=True)
    _ask_for_siginfo(parking.EXIT)
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(parking.EXIT), None)


def arm_child(alarm: int) -> None:
    """A child waits a few seconds at most, and then dies of its true signal."""
    global _guarded
    with _foreign_handlers_kept():
        _arm_fatal_signals(alarm, libc.sleep, _RESET)
    allow_exit()
    _guarded = False


@contextmanager
def _foreign_handlers_kept() -> Iterator[None]:
    """A JVM, say, needs its own handler to live."""
    foreign = {signum: action for signum in parking.FATAL if _is_foreign(action := _action_of(signum))}
    yield
    for signum, action in foreign.items():
        libc.sigaction(signum, ctypes.byref(action), None)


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
    libc.pthread_setspecific(_stack_key(), ctypes.c_void_p(_give_thread_a_stack()))
    try:
        yield
    finally:
        libc.sigaltstack(ctypes.byref(_Stack(None, _STACK_DISABLED, 0)), None)


@functools.cache
def _stack_key() -> ctypes.c_ulong:
    """libc frees its value as a thread ends, even one that a rollback ends without returning from Python."""
    key = ctypes.c_ulong()
    libc.pthread_key_create(ctypes.byref(key), libc.free)
    return key


def _give_thread_a_stack() -> int:
    start = _malloc(_STACK_BYTES)
    if start:
        libc.sigaltstack(ctypes.byref(_Stack(start, 0, _STACK_BYTES)), None)
    return start


def _arm_fatal_signals(alarm: int, wait: object, flags: int) -> None:
    faulthandler.disable()
    _install(parking.WAKE, libc.getpid, _RESTART)
    if handler := requests.handler(in_the_copy.begin):
        _install(parking.REQUEST, handler, _SIGINFO | _RESTART | _NESTS)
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
