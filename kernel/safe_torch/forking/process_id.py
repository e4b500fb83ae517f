"""Keeps a native pool from noticing that its process id has changed.

numexpr, for one, stores the id when it starts its threads. Seeing another, it concludes that they are gone, and starts
a second pool beside the revived one: the two then spoil each other's results. The stored id cannot be patched, because
the same number turns up by chance. So that library's own `getpid` goes on giving the id that it knows.

Only in the process in which its threads were revived: in a true fork it sees the change, as it must.
"""

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from safe_torch.base.linux import address_of
from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.forking import machine, native_threads, stubs
from safe_torch.forking.libraries import Library

# Their first argument is an id, and the old one may be that of a live process. It is turned back into the true one.
_TAKE_AN_ID = ("kill", "tgkill", "sigqueue", "sched_getaffinity", "sched_setaffinity", "getpgid", "getsid", "prlimit")
# A library that calls none of these can do little with an id but compare it.
_REACH_OUTSIDE = ("open", "open64", "openat", "fopen", "fopen64", "mkdir", "shm_open", "socket", "fork")


@dataclass
class _Redirection:
    links: dict[str, list[int]]
    page: int = 0
    true_id: int = 0
    known_id: int = 0


_redirected: dict[Library, _Redirection] = {}


def hide_change(descriptors: Iterable[int], old_id: int) -> None:
    """From the owners of these threads, which are about to be revived."""
    for library in set(filter(None, map(native_threads.owner_of, descriptors))):
        hide_change_from(library, old_id)


def hide_change_from(library: Library, old_id: int) -> None:
    if library not in _redirected:
        if not (links := links_to_redirect(library, old_id)):
            return
        _redirected[library] = _Redirection(links, machine.map_page())
    redirection = _redirected[library]
    if redirection.true_id != old_id:  # otherwise it was given an even earlier one
        redirection.known_id = old_id
    redirection.true_id = os.getpid()
    _install(redirection)


@functools.lru_cache(maxsize=64)
def links_to_redirect(library: Library, pid: int) -> dict[str, list[int]]:
    """None for a library that may want its id for something else, such as a file's name, and has not stored it."""
    if not library.links_to("getpid") or (any(map(library.links_to, _REACH_OUTSIDE)) and not library.has_stored(pid)):
        return {}
    return {name: links for name in ("getpid", *_TAKE_AN_ID) if (links := library.links_to(name))}


def _install(redirection: _Redirection) -> None:
    code = b""
    for name, links in redirection.links.items():
        entry = redirection.page + len(code) + (stubs.GIVE_ID_AT if name == "getpid" else stubs.TAKE_ID_AT)
        facts = struct.pack("iiQ", redirection.true_id, redirection.known_id, address_of(getattr(libc, name)))
        code += facts + stubs.CODE[stubs.IDS_AT + len(facts) :]
        for link in links:
            libc.mprotect(ctypes.c_void_p(link & -mmap.PAGESIZE), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
            ctypes.c_uint64.from_address(link).value = entry
    machine.write_code(redirection.page, code)
