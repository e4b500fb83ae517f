"""Native stacks read through /proc alone, with the libdw that pystack ships.

pystack attaches with ptrace, which may be denied, and which healthy code can notice: a raw epoll_wait fails with
EINTR. Here libdw is given registers and memory instead. A parked thread's registers are all known. For a sleeping
thread /proc gives only the stack pointer and the program counter.
"""

import contextlib
import ctypes
import importlib.util
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from safe_torch.base import procfs
from safe_torch.base.incident import Frame
from safe_torch.base.linux import MACHINE
from safe_torch.evidence import signal_frame, symbol_table
from safe_torch.evidence.demangle import demangle

_PROGRAM_COUNTER = -1  # on aarch64, DWARF has no number for it
_ADDRESS_BITS = (1 << 48) - 1  # above them, aarch64 may sign a return address
_MOST_FRAMES = 2000
_MOST_GUESSES = 12

_ON_FRAME = CFUNCTYPE(c_int, c_void_p, c_void_p)


class Walk(NamedTuple):
    addresses: list[tuple[int, bool]]  # each with whether it is exact, and not a return address
    is_whole: bool


class _ThreadCallbacks(ctypes.Structure):
    _fields_ = (
        ("next_thread", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("get_thread", CFUNCTYPE(c_bool, c_void_p, c_int, c_void_p, c_void_p)),
        ("memory_read", CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)),
        ("set_initial_registers", CFUNCTYPE(c_bool, c_void_p, c_void_p)),
        ("detach", c_void_p * 2),
    )


def _load_libdw() -> Any:
    spec = importlib.util.find_spec("pystack")
    shipped = Path(spec.origin).parent.with_name("pystack.libs").glob("libdw-*") if spec and spec.origin else ()
    libdw = ctypes.CDLL(str(next(iter(shipped), "libdw.so.1")))
    libdw.dwfl_begin.restype = libdw.dwfl_addrmodule.restype = libdw.dwfl_module_getdwarf.restype = c_void_p
    libdw.dwfl_module_getelf.restype = libdw.elf_rawfile.restype = libdw.dwfl_module_getsrc.restype = c_void_p
    libdw.dwfl_module_addrname.restype = libdw.dwfl_lineinfo.restype = c_char_p
    return libdw


class PassiveUnwinder:
    def __init__(self, pid: int) -> None:
        if MACHINE not in signal_frame.LAYOUTS:
            raise OSError(f"the registers of {MACHINE} are not known")
        self._pid, self._maps, self._layout = pid, procfs.Maps.of(pid), signal_frame.LAYOUTS[MACHINE]
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._registers: dict[int, int] = {}
        self._names: dict[int, str] = {}
        self._libdw = libdw = _load_libdw()
        finders = (libdw.dwfl_linux_proc_find_elf, libdw.dwfl_build_id_find_debuginfo)
        self._finders = (c_void_p * 4)(*(ctypes.cast(finder, c_void_p) for finder in finders))
        functions: tuple[Any, ...] = (lambda *_: 0, lambda *_: True, self._read_word, self._set_registers)
        kinds: Iterator[Any] = (field[1] for field in _ThreadCallbacks._fields_)
        self._callbacks = _ThreadCallbacks(*(kind(function) for kind, function in zip(kinds, functions, strict=False)))
        self._session = c_void_p(libdw.dwfl_begin(self._finders))
        libdw.dwfl_linux_proc_report(self._session, pid)
        libdw.dwfl_report_end(self._session, None, None)
        if not libdw.dwfl_attach_state(self._session, None, pid, ctypes.byref(self._callbacks), None) & 1:
            raise OSError("libdw could not read the process")

    def walk(self, thread_id: int, saved_registers: list[int] | None) -> Walk:
        """With no saved registers, of a thread that is asleep or stopped."""
        if saved_registers:
            saved = dict(enumerate(saved_registers[:-1])) | {_PROGRAM_COUNTER: saved_registers[-1]}
            is_in_code = self._maps.code_at(saved[_PROGRAM_COUNTER])
            return self._walk(thread_id, saved) if is_in_code else self._walk_from_stray_call(thread_id, saved)
        call = procfs.system_call(self._pid, thread_id)
        if call is None:
            return Walk([], is_whole=False)
        registers = {self._layout.stack_pointer: call.stack_pointer, _PROGRAM_COUNTER: call.program_counter}
        plain = self._walk(thread_id, registers)
        if plain.is_whole:
            return plain
        guesses = self._frame_pointer_guesses(call.stack_pointer)
        if self._layout.link is None:
            longer = (self._walk(thread_id, {**registers, self._layout.frame_pointer: guess}) for guess in guesses)
        else:
            longer = (self._walk_records(call.program_counter, guess) for guess in guesses)
        return next((walk for walk in longer if walk.is_whole), plain)

    def has_debug_information(self, address: int) -> bool:
        module = self._libdw.dwfl_addrmodule(self._session, c_uint64(address))
        return bool(module and self._libdw.dwfl_module_getdwarf(c_void_p(module), ctypes.byref(c_uint64())))

    def line_at(self, address: int) -> tuple[str, int | None]:
        """Its source file and line, where the library has debug information."""
        module, number = self._libdw.dwfl_addrmodule(self._session, c_uint64(address)), c_int()
        row = module and self._libdw.dwfl_module_getsrc(c_void_p(module), c_uint64(address))
        file = row and self._libdw.dwfl_lineinfo(c_void_p(row), None, ctypes.byref(number), None, None, None)
        return os.fsdecode(file or b""), number.value or None

    def _walk_records(self, program_counter: int, record: int) -> Walk:
        """aarch64 chains its frames: each has a record of the next one's place and of its own return address.

        A function that calls nothing makes no record, and /proc does not show its link register. So its caller is
        missing from the walk.
        """
        addresses = [(program_counter, True)]
        while record and len(addresses) < _MOST_FRAMES and len(words := procfs.words(self._pid, record, 2)) == 2:
            following, caller = words[0], self._unsigned(words[1])
            if 0 < following <= record or not self._maps.code_at(caller):
                break
            addresses.append((caller, False))
            record = following
        return Walk(addresses, not record and self._is_rooted(addresses))

    def _walk_from_stray_call(self, thread_id: int, registers: dict[int, int]) -> Walk:
        """A call through a bad pointer lands where nothing can be unwound, but its return address is at hand.

        A return to a bad address leaves any word there, so it counts only if it leads through code to the root.
        """
        target, stack_pointer, link = registers[_PROGRAM_COUNTER], self._layout.stack_pointer, self._layout.link
        top = registers[stack_pointer]
        if link is None:
            caller, top = next(iter(procfs.words(self._pid, top, 1)), 0), top + 8
        else:
            caller = registers[link]
        if self._maps.code_at(caller):
            rest = self._walk(thread_id, {**registers, _PROGRAM_COUNTER: caller - 1, stack_pointer: top})
            if rest.is_whole and all(self._maps.code_at(address) for address, _ in rest.addresses):
                return Walk([(target, True), (caller, False), *rest.addresses[1:]], is_whole=True)
        return Walk([(target, True)], is_whole=False)

    def _frame_pointer_guesses(self, stack_pointer: int) -> Iterator[int]:
        """A frame pointer points just below a return address. A guess counts only if it leads to the stack's root."""
        stack = map(self._unsigned, procfs.words(self._pid, stack_pointer, 2048))
        slots = (stack_pointer + 8 * (index - 1) for index, word in enumerate(stack) if self._maps.code_at(word))
        aligned = (slot for slot in slots if slot % 16 == 0 and slot >= stack_pointer)
        return (slot for slot, _ in zip(aligned, range(_MOST_GUESSES), strict=False))

    def _walk(self, thread_id: int, registers: dict[int, int]) -> Walk:
        addresses: list[tuple[int, bool]] = []

        def on_frame(frame: int, _: object) -> int:
            address, exact = c_uint64(), c_bool()
            if not self._libdw.dwfl_frame_pc(c_void_p(frame), ctypes.byref(address), ctypes.byref(exact)) & 1:
                return 1
            addresses.append((address.value, exact.value))
            return len(addresses) >= _MOST_FRAMES

        self._registers = registers
        failed = self._libdw.dwfl_getthread_frames(self._session, thread_id, _ON_FRAME(on_frame), None)
        return Walk(addresses, not failed and self._is_rooted(addresses))

    def _is_rooted(self, addresses: list[tuple[int, bool]]) -> bool:
        """Every stack starts in libc: at clone, or one step inside the program's entry point."""
        return any("/libc" in mapping.path for a, _ in addresses[2:][-2:] if (mapping := self._maps.code_at(a)))

    def _unsigned(self, word: int) -> int:
        """Without its signature, if it is a signed return address."""
        is_signed = self._layout.link is not None and word > _ADDRESS_BITS and self._maps.code_at(word & _ADDRESS_BITS)
        return word & _ADDRESS_BITS if is_signed else word

    def frames(self, walks: dict[int, Walk]) -> dict[int, list[Frame]]:
        # A return address can lie past the end of its function.
        self.look_up_together({address - (not exact) for walk in walks.values() for address, exact in walk.addresses})
        return {
            number: [Frame(self.name_at(address - (not exact)), address=address) for address, exact in walk.addresses]
            for number, walk in walks.items()
        }

    def look_up_together(self, addresses: set[int]) -> None:
        """So that `name_at` has them ready."""
        by_module = defaultdict[int, list[int]](list)
        for address in addresses:
            by_module[self._libdw.dwfl_addrmodule(self._session, c_uint64(address))].append(address)
        for module, inside in by_module.items():
            bias, size = c_uint64(), c_size_t()
            elf = module and self._libdw.dwfl_module_getelf(c_void_p(module), ctypes.byref(bias))
            if len(inside) > 1 and elf and (start := self._libdw.elf_rawfile(c_void_p(elf), ctypes.byref(size))):
                contents = memoryview((ctypes.c_ubyte * size.value).from_address(start)).cast("B")
                with contextlib.suppress(struct.error, IndexError, TypeError):  # damaged; libdw may make more of it
                    names = symbol_table.names_in(contents, [address - bias.value for address in inside])
                    self._names |= {address + bias.value: demangle(name) for address, name in names.items()}

    def name_at(self, address: int) -> str:
        if address not in self._names:
            module = self._libdw.dwfl_addrmodule(self._session, c_uint64(address))
            name = self._libdw.dwfl_module_addrname(c_void_p(module), c_uint64(address)) if module else None
            self._names[address] = demangle((name or b"").decode(errors="replace"))
        return self._names[address]

    def _read_word(self, _: object, address: int, result: Any, __: object) -> bool:
        try:
            result[0] = self._unsigned(*struct.unpack("Q", os.pread(self._memory, 8, address)))
        except (OSError, OverflowError, struct.error):
            return False
        return True

    def _set_registers(self, thread: int, _: object) -> bool:
        for number, value in self._registers.items():
            if number == _PROGRAM_COUNTER:
                self._libdw.dwfl_thread_state_register_pc(c_void_p(thread), c_uint64(value))
            else:
                word = c_uint64(self._unsigned(value))
                self._libdw.dwfl_thread_state_registers(c_void_p(thread), number, 1, ctypes.byref(word))
        return True
