"""System calls on bare descriptors. A socket object is no use for these: making one can change the blocking mode."""

import ctypes
import os
import socket

_libc = ctypes.PyDLL(None, use_errno=True)
_LONGEST_ANSWER = 128


def call(name: str, *arguments: object) -> int:
    """Raises OSError, as the wrappers in `os` do."""
    if (result := getattr(_libc, name)(*arguments)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _answer_of(name: str, *arguments: int) -> bytes:
    answer, size = ctypes.create_string_buffer(_LONGEST_ANSWER), ctypes.c_uint(_LONGEST_ANSWER)
    try:
        call(name, *arguments, answer, ctypes.byref(size))
    except OSError:
        return b""
    return answer.raw[: size.value]


def option(number: int, level: int, name: int) -> bytes:
    """Empty for one that this kind of socket lacks."""
    return _answer_of("getsockopt", number, level, name)


def own_address(number: int) -> bytes:
    return _answer_of("getsockname", number)


def peer_address(number: int) -> bytes:
    """Empty for a socket that is not connected."""
    return _answer_of("getpeername", number)


def peek_socket(number: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    count = call("recv", number, data, ctypes.c_size_t(size), int(socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return data.raw[:count]


def path_of(number: int) -> str:
    """Opens the same file afresh, even one that has been renamed or deleted."""
    return f"/proc/self/fd/{number}"
