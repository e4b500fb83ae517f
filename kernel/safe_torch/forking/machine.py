"""What pausing and reviving threads relies on in the system and in glibc. All of it is checked before it is used.

Only x86-64 will do. On aarch64 an interrupted call's result takes the place of its first argument, so the signal frame
no longer tells which descriptor or word a timed wait was for, and making it again could wait for the wrong one.

No call here releases the GIL.
"""

import ctypes
import mmap
import os
import platform
import signal
import struct
import threading
from collections.abc import Callable

from safe_torch.base import procfs
from safe_torch.base.linux import address_of, robust_list_of
from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.forking import stubs

# glibc's own, for setuid(). Libraries that block "all" signals cannot block this one.
PAUSE_SIGNAL = 33

_SIGACTION, _CLONE, _PRCTL, _ARCH_PRCTL, _FUTEX = 13, 56, 157, 158, 202
_SET_TID_ADDRESS, _SET_ROBUST_LIST, _QUEUE_SIGNAL = 218, 273, 297
_GET_TID_ADDRESS, _SHADOW_STACK_STATUS = 40, 0x5005
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129
_HANDLER_FLAGS = 0x4 | 0x04000000 | 0x08000000 | 0x10000000  # SA_ SIGINFO, RESTORER, ONSTACK, RESTART
_AS_CHILD, _CLONE_PARENT = signal.SIGCHLD | 0x01000000, 0x8000  # CLONE_CHILD_SETTID
_AS_THREAD = 0x003D0F00  # the flags of pthread_create
_DESCRIPTOR_HEADER, _DESCRIPTOR_BYTES = 704, 1024
_ROBUST_LIST_BYTES = 24

_syscall = ctypes.PYFUNCTYPE(*[ctypes.c_long] * 8)(("syscall", libc))


class Unsupported(Exception):
    """Its text says why threads cannot be kept here."""


def call(number: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> int:
    return _syscall(number, a, b, c, d, 0, 0)


class Machine:
    def __init__(self) -> None:
        """One for the process, after some other thread has started: only then does glibc handle its signal."""
        if platform.machine() != "x86_64" or not hasattr(libc, "gnu_get_libc_version"):
            raise Unsupported("keeping threads needs glibc on x86-64")
        if not procfs.read(f"/proc/self/task/{os.getpid()}/syscall"):
            raise Unsupported("this system does not show what threads wait for")
        if _word_from(lambda out: call(_ARCH_PRCTL, _SHADOW_STACK_STATUS, out)):
            raise Unsupported("shadow stacks are on")
        self._clone = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_long] * 7)(("clone", libc))
        self._find_descriptor_layout()
        self._stubs = map_page()
        write_code(self._stubs, stubs.CODE)
        self._action, self._signal = (ctypes.c_int64 * 4)(), (ctypes.c_int64 * 16)(PAUSE_SIGNAL)
        self._signal[1] = stubs.SIGNAL_CODE & 0xFFFFFFFF
        self._timeout = (ctypes.c_int64 * 2)()
        self.claim_signal()
        # Code that may hold a lock which a fork's child needs before it can revive the holder.
        maps = procfs.Maps.of(os.getpid())
        self.interpreter = _span(maps, ctypes.pythonapi.PyEval_SaveThread)
        self.runtime = [_span(maps, getattr(libc, name)) for name in ("malloc", "clone", "__tls_get_addr")]

    def _find_descriptor_layout(self) -> None:
        """Each offset is found in this thread's descriptor, by what the system says of it."""
        own = threading.get_ident()
        rest = ctypes.string_at(own + _DESCRIPTOR_HEADER, _DESCRIPTOR_BYTES - _DESCRIPTOR_HEADER)
        self._id_at = _DESCRIPTOR_HEADER + rest.find(struct.pack("i", threading.get_native_id()))
        self._robust_list_at = robust_list_of(0) - own
        cleared = _word_from(lambda out: call(_PRCTL, _GET_TID_ADDRESS, out))
        if not cleared and _glibc_version() < (2, 43):  # later ones have another word for pthread_join to wait on
            cleared = own + self._id_at
        self._cleared_at = cleared - own
        offsets = (self._id_at, self._robust_list_at, self._cleared_at)
        if not all(_DESCRIPTOR_HEADER <= offset < 4096 for offset in offsets):
            raise Unsupported("this glibc lays its threads out in a way that Safe Torch does not know")
        self._rseq_at = self._rseq_size = 0
        if hasattr(libc, "__rseq_size") and (size := ctypes.c_uint.in_dll(libc, "__rseq_size").value):
            self._rseq_at, self._rseq_size = ctypes.c_long.in_dll(libc, "__rseq_offset").value, max(size, 32)

    def claim_signal(self) -> None:
        """Our handler passes the signal on to the one that it replaces, unless we sent it."""
        action, ours = self._action, self._stubs + stubs.PAUSE_AT
        call(_SIGACTION, PAUSE_SIGNAL, 0, ctypes.addressof(action), 8)
        if action[0] == ours:
            return
        if action[0] in (0, 1) or not action[2]:
            raise Unsupported("glibc has no handler for its own signal")
        write_code(self._stubs, struct.pack("q", action[0]))
        action[0], action[1], action[3] = ours, _HANDLER_FLAGS, -1
        call(_SIGACTION, PAUSE_SIGNAL, ctypes.addressof(action), 0, 8)

    def send(self, thread_id: int, request: stubs.PauseRequest) -> bool:
        self._signal[3] = ctypes.addressof(request)
        return call(_QUEUE_SIGNAL, os.getpid(), thread_id, PAUSE_SIGNAL, ctypes.addressof(self._signal)) == 0

    def await_pause(self, request: stubs.PauseRequest, seconds: float) -> None:
        self._timeout[1] = int(seconds * 1e9)
        state = ctypes.addressof(request) + stubs.PauseRequest.state.offset
        call(_FUTEX, state, _FUTEX_WAIT, stubs.SENT, ctypes.addressof(self._timeout))

    def release(self, request: stubs.PauseRequest) -> None:
        request.gate = 0
        call(_FUTEX, ctypes.addressof(request), _FUTEX_WAKE, 1)

    def is_glibcs(self, thread_id: int, descriptor: int) -> bool:
        """A thread made by a bare clone() has no descriptor of its own."""
        return robust_list_of(thread_id) == descriptor + self._robust_list_at

    def fork(self, as_sibling: bool = True) -> int:
        """With nobody's fork handlers. Zero in the new process. A sibling is a child of our own parent."""
        own = threading.get_ident()
        pid = call(_CLONE, _AS_CHILD | (_CLONE_PARENT if as_sibling else 0), 0, 0, own + self._id_at)
        if pid == 0:
            call(_SET_TID_ADDRESS, own + self._cleared_at)
            call(_SET_ROBUST_LIST, own + self._robust_list_at, _ROBUST_LIST_BYTES)
        elif pid < 0:
            raise OSError("the system refused to fork")
        return pid

    def start_thread(self, descriptor: int, frame: int) -> int:
        """It returns from the signal frame. Call this with all signals blocked."""
        top = (frame - 256) & ~15  # below the frame, the stack is unused
        revival = stubs.StartRecord.from_address(top)
        revival.robust_list, revival.frame = descriptor + self._robust_list_at, frame
        revival.rseq, revival.rseq_size = descriptor + self._rseq_at, self._rseq_size
        start, id_at, cleared = self._stubs + stubs.REVIVE_AT, descriptor + self._id_at, descriptor + self._cleared_at
        thread_id = self._clone(start, top, _AS_THREAD, top, id_at, descriptor, cleared)
        if thread_id < 0:
            raise OSError("the system refused to start a thread")
        return thread_id

    def end_thread(self, descriptor: int, frame: int) -> int:
        """Starts a thread that is not wanted, only to leave by `pthread_exit`. Call this with all signals blocked.

        That is the one way to give glibc back its stack, its malloc arena and its thread-local data. The unwinder finds
        no caller above the clone, so none of the thread's old frames runs.
        """
        libc.pthread_detach(ctypes.c_void_p(descriptor))  # it does nothing to one that is detached already
        id_at, cleared = descriptor + self._id_at, descriptor + self._cleared_at
        return self._clone(
            address_of(libc.pthread_exit), (frame - 256) & ~15, _AS_THREAD, 0, id_at, descriptor, cleared
        )

    def mark_as_ended(self, descriptor: int) -> None:
        """As the system does when a thread exits, so that pthread_join returns."""
        ctypes.c_int.from_address(descriptor + self._cleared_at).value = 0


def map_page() -> int:
    map_memory = ctypes.PYFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", libc))
    page: int = map_memory(0, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if page == -1:
        raise Unsupported("no memory could be mapped")
    return page


def write_code(page: int, code: bytes) -> None:
    libc.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memmove(page, code, len(code))
    if libc.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        raise Unsupported("a security policy forbids executable memory")


def _word_from(fill: Callable[[int], object]) -> int:
    word = ctypes.c_long()
    fill(ctypes.addressof(word))
    return word.value


def _span(maps: procfs.Maps, function: object) -> range:
    mapping = maps.at(address_of(function))
    return range(mapping.start, mapping.end) if mapping else range(0)


def _glibc_version() -> tuple[int, ...]:
    return tuple(map(int, platform.libc_ver()[1].split(".")[:2]))
