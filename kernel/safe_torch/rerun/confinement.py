"""Keeps a throwaway process from changing files and from opening connections. Nothing here can be lifted again.

Invariant: the process has one thread when it is confined, so every later thread and child is bound too.

No one mechanism is enough. Landlock denies writes, but not a change of mode, owner or times, nor, in its early
versions, truncation or any socket; seccomp denies those. Neither takes back what is already open or mapped, which a
forked process must give up by itself. Those two enforce. The private view only lets a rerun that writes a file get
as far as its failure, and many containers forbid it.
"""

import contextlib
import ctypes
import errno
import glob
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from safe_torch.base import linux
from safe_torch.base.linux import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_UNIX_SOCKETS_SINCE = 9
# By the version of Landlock that brought them: writing, removing and making; moving; truncating; reaching a socket.
_RIGHTS = {1: _WRITE_FILE | 0x1FF0, 2: 1 << 13, 3: _TRUNCATE, _UNIX_SOCKETS_SINCE: 1 << 16}
_SCOPES_SINCE, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 3
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/nvidia*", "/dev/kfd", "/dev/dri/render*", "/dev/dxg")

_PR_GET_SECCOMP, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 21, 22, 38, 2
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ANSWER = 0x7FFF0000, 0x50000
_OTHER_ABI = 0x40000000
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)

_NEW_NAMESPACES, _BIND = 0x10000000 | 0x20000, 0x1000
_VIEW_SIZE = "512m"  # what a rerun writes is held in memory


class _Calls(NamedTuple):
    """One processor's numbers for system calls."""

    architecture: int
    metadata: tuple[int, ...]  # the chmod, chown, utime and xattr families
    new_group: tuple[int, ...]
    opens: dict[int, int]  # and which argument holds the flags
    truncate: int
    ioctl: int
    socket: int
    socket_pair: int


_NEWER_METADATA = (452, 463, 466, 469)
_UNFILTERABLE = (425, 437)  # io_uring_setup and openat2 keep their arguments in memory
_CALLS = {
    "x86_64": _Calls(
        0xC000003E,
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280),
        (109, 112),
        {2: 1, 257: 2},
        *(76, 16, 41, 53),
    ),
    "aarch64": _Calls(0xC00000B7, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88), (154, 157), {56: 2}, 45, 29, 198, 199),
}


def obstacle() -> str:
    """Why this system cannot confine a process, or "" if it can."""
    if not linux.IS_LINUX:
        return "only Linux can confine a process"
    if os.uname().machine not in _CALLS:
        return f"we have no filter for the system calls of {os.uname().machine}"
    if _landlock_version() < 1:
        return "this system has no Landlock, which needs Linux 5.13 and a container that allows it"
    if libc.prctl(_PR_GET_SECCOMP, 0, 0, 0, 0) < 0:
        return "this system has no seccomp"
    return ""


def confine(scratch: str) -> None:
    """From now on only `scratch` can really be written to. Raises OSError if that could not be enforced."""
    writable = [scratch, *_make_private_view(scratch)]
    if tempfile.gettempdir() not in writable:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
    version = _landlock_version()
    _checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _deny_writes(writable, version)
    _filter_calls(_CALLS[os.uname().machine], version)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"could not confine the rerun: {os.strerror(ctypes.get_errno())}")
    return result


def _call(number: int, *arguments: int | bytes | None) -> int:
    return libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)))


def _landlock_version() -> int:
    return _call(_CREATE_RULESET, None, 0, 1)


def _deny_writes(writable: list[str], version: int) -> None:
    rights = sum(right for since, right in _RIGHTS.items() if version >= since)
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= _SCOPES_SINCE else 0
    rules = _checked(_call(_CREATE_RULESET, struct.pack("3Q", rights, 0, scopes), 24, 0))
    devices = {path: rights & (_WRITE_FILE | _TRUNCATE) for pattern in _DEVICES for path in glob.glob(pattern)}
    for path, allowed in (dict.fromkeys(writable, rights) | devices).items():
        place = os.open(path, os.O_PATH)
        _checked(_call(_ADD_RULE, rules, 1, struct.pack("=Qi", allowed, place), 0))
        os.close(place)
    _checked(_call(_RESTRICT_SELF, rules, 0))
    os.close(rules)


def _filter_calls(calls: _Calls, version: int) -> None:
    code = b"".join(struct.pack("HBBI", *step) for step in _filter(calls, version))
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    _checked(libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER), program, ctypes.c_ulong(0), ctypes.c_ulong(0)))


_Step = tuple[int, int, int, int]  # the operation, how far to jump if true and if false, and the operand


def _filter(calls: _Calls, version: int) -> Iterator[_Step]:
    absent, denied = _ANSWER | errno.ENOSYS, _ANSWER | errno.EACCES
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, calls.architecture), (_RETURN, 0, 0, absent)]
    yield from [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _OTHER_ABI), (_RETURN, 0, 0, absent)]
    # These seem to work, so that copying a file does. What stays in our process group can be ended with it.
    for number in (*calls.metadata, *_NEWER_METADATA, *calls.new_group):
        yield from _rule(number, _ANSWER)
    for number in _UNFILTERABLE:
        yield from _rule(number, absent)
    for request in _SET_FILE_FLAGS:
        yield from _rule(calls.ioctl, denied, 1, request)
    if version < 3:
        yield from _rule(calls.truncate, denied)
        for number, flags in calls.opens.items():
            for access in (os.O_RDONLY, os.O_ACCMODE):
                yield from _rule(number, denied, flags, os.O_TRUNC | access, mask=os.O_TRUNC | os.O_ACCMODE)
    if version >= _UNIX_SOCKETS_SINCE:  # Landlock then keeps them among the rerun's own processes
        yield from _rule(calls.socket, _ALLOW, 0, socket.AF_UNIX)
    else:
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # such a pair can send to any address
            yield from _rule(calls.socket_pair, denied, 1, kind, mask=0xF)
    yield from _rule(calls.socket, denied)
    yield _RETURN, 0, 0, _ALLOW


def _rule(number: int, answer: int, argument: int | None = None, value: int = 0, mask: int = 0xFFFFFFFF) -> list[_Step]:
    """Answers that call, or only if that argument has that value."""
    test = [] if argument is None else [(_LOAD, 0, 0, 16 + 8 * argument), (_AND, 0, 0, mask), (_IF_EQUAL, 0, 1, value)]
    return [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, len(test) + 1, number), *test, (_RETURN, 0, 0, answer)]


def _make_private_view(scratch: str) -> list[str]:
    """Lays an overlay over the folders that programs write to. Returns those whose changes now only we can see."""
    here, user, group = os.getcwd(), os.geteuid(), os.getegid()
    folders = sorted({os.path.realpath(each) for each in (here, os.path.expanduser("~"), tempfile.gettempdir())})
    if libc.unshare(_NEW_NAMESPACES) < 0:
        return []
    try:
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    except PermissionError:  # AppArmor grants the namespace, but no rights in it
        return []
    store = os.path.join(scratch, ".view")
    os.makedirs(store, exist_ok=True)
    if not _mount("tmpfs", store, options=f"size={_VIEW_SIZE}"):
        return []
    real_scratch, layers = os.open(scratch, os.O_PATH), os.open(store, os.O_PATH)
    private: list[str] = []
    for number, folder in enumerate((*folders, "/dev/shm")):
        upper, work = (f"/proc/self/fd/{layers}/{name}{number}" for name in ("upper", "work"))
        os.mkdir(upper)
        os.mkdir(work)
        with contextlib.suppress(FileNotFoundError):
            lower = os.open(folder, os.O_PATH)
            is_covered = any(os.path.commonpath([folder, other]) == other for other in private)
            options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},userxattr"
            if folder != "/" and not is_covered and _mount("overlay", folder, options=options):
                private.append(folder)
            os.close(lower)
    _mount(f"/proc/self/fd/{real_scratch}", scratch, _BIND)
    os.close(real_scratch)
    os.close(layers)
    os.chdir(here)
    return private


def _mount(source: str, target: str, flags: int = 0, options: str = "") -> bool:
    kind = os.fsencode(source)
    return libc.mount(kind, os.fsencode(target), kind, ctypes.c_ulong(flags), options.encode()) == 0


if __name__ == "__main__":  # SCRATCH COMMAND...
    linux.die_with_parent()
    confine(sys.argv[1])
    os.execv(sys.argv[2], sys.argv[2:])
