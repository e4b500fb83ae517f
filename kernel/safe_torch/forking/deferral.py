"""Keeps Python's signal handlers, and the exceptions that they raise, out of the work round a fork."""

import _signal  # type: ignore[import-not-found]  # the public module turns every number into an enum, slowly
import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping

from safe_torch.base.linux import libc_holding_gil

_ACTION_BYTES = 152


@contextlib.contextmanager
def signal_handlers_deferred(instead: Mapping[int, Callable[[], None]] | None = None) -> Iterator[None]:
    """Each runs afterwards, or what `instead` has for its signal does. None runs in a fork's child."""
    instead, arrived, pid = instead or {}, list[int](), os.getpid()
    handlers = {number: _signal.getsignal(number) for number in range(1, signal.NSIG)}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler) or number in instead}
    # A native library may have put its own handler in front of Python's, and setting Python's removes it.
    actions = {number: ctypes.create_string_buffer(_ACTION_BYTES) for number in handlers}
    for number, action in actions.items():
        libc_holding_gil.sigaction(number, None, action)
        _signal.signal(number, lambda signum, _: arrived.append(signum))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, _signal.SIG_IGN if handler is None else handler)
            libc_holding_gil.sigaction(number, actions[number], None)
        for number in arrived if os.getpid() == pid else ():
            if number in instead:
                instead[number]()
            else:
                handlers[number](number, sys._getframe())
