"""Holds every other thread still, with its registers saved, for as long as a fork takes.

Invariants:
- A paused thread goes on by itself within a bounded time, whatever becomes of the pausing one.
- It never notices: a system call that our signal cuts short is made again, with the time that it had left.
- We never let go of the GIL. Handing it to a paused thread that had asked for it would leave us both waiting.

A thread that has not run since its last pause is still in the same wait with the same registers. It is left alone.
So many idle threads are dear only once: they are paused last, and an attempt that fails keeps those that it has done.
"""

import contextlib
import ctypes
import math
import os
import sys
import time
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from safe_torch.base.linux import libc_holding_gil as libc
from safe_torch.forking import calls, stubs, timeouts
from safe_torch.forking.calls import Call
from safe_torch.forking.gil import Gil, switch_interval
from safe_torch.forking.machine import Machine

_TICK_SECONDS, _FEWEST_TICKS = 0.025, 4
_SECONDS_PER_THREAD = 0.002  # added to a tick, for each that is to be paused: their waking must not starve us
# A paused thread goes on by itself after this long without word from us: we may be stuck on something that it holds.
_GATHERING_TIMEOUT, _FORK_TIMEOUT, _EDITING_TIMEOUT = 0.1, 1.0, 10.0
# How long a thread that is not paused waits before it demands the GIL. It is also how long we wait to get it back.
_GATHERING_INTERVAL, _FORK_INTERVAL = 0.05, 1.0
_RESTING_SECONDS = 0.08  # for a thread to leave a call or code in which it cannot be paused
_ANSWER_SECONDS = 0.5  # for a thread to get a processor, on a loaded machine
_FURTHER_CHANCES = 4  # for a thread that was paused the last time, or is new
_RETURN_SECONDS = 0.002  # for a thread to be back in its wait
_SLEEPERS_RETURN_SECONDS = 0.2  # if we miss that, it has to be paused again the next time
_BATCH = 32  # sleepers that are woken at once
_ATTEMPT_SECONDS = 2.0  # no batch begins after this
_LOOKS_AT_A_RUNNER = 2  # before it is paused in mid-stride
_BACK_AT_WORK = 5_000_000  # nanoseconds of its time, after which it is not just on its way back to sleep
_LEFT_OUR_HANDLER = 200_000  # nanoseconds of its time, after which a running thread surely has
_SYSCALL, _MOVE_TO_EAX, _EINTR = b"\x0f\x05", 0xB8, -4
_VECTORS_SIZE_AT, _LEGACY_VECTORS_BYTES = 468, 512


class NotStill(Exception):
    """Something moved that had to be still. Let go of the GIL, and try again."""

    def __init__(self, thread: int | None = None) -> None:
        self.thread = thread


class OutOfTime(NotStill):
    """There are too many threads for the processors. The sleepers that were paused need not be the next time."""


class Traits(NamedTuple):
    """What the system keeps for each thread, and a new one would take from its creator."""

    name: bytes
    processors: set[int]
    niceness: int


@dataclass
class Paused:
    descriptor: int
    frame: int
    registers: bytes  # the whole signal frame, as a revived thread is to return from it
    call: Call
    wants_gil: bool
    traits: Traits
    cpu_time: int | None
    idle_until: float = 0.0  # until then, only another thread can end its wait

    @property
    def is_idle(self) -> bool:
        return self.idle_until == math.inf

    @property
    def may_serve_a_pool(self) -> bool:
        """It spins, computes or waits for another thread. One that waits for a file or a socket serves the outside."""
        return self.call.word is not None or not self.call.is_wait


@dataclass
class PausedThreads:
    """The other threads at one instant."""

    paused: dict[int, Paused] = field(default_factory=dict)
    missing: set[int] = field(default_factory=set)  # they could not be paused
    disturbed: set[int] = field(default_factory=set)  # the user's, that ran since the last time or run on now
    gil_waiters: bytes = b""  # in a fork's child: the record of who waited for the GIL
    plumbing: Set[int] = frozenset()
    pid: int = field(default_factory=os.getpid)


class Pauser:
    def __init__(self, machine: Machine, gil: Gil) -> None:
        self._machine, self._gil = machine, gil
        self._requests: dict[
            int, stubs.PauseRequest
        ] = {}  # a thread may answer late, so each lasts as long as its thread
        self._last: dict[int, Paused] = {}
        self._asleep: dict[int, Paused] = {}  # seen to be back in their waits, with these clocks
        self._deaf: dict[int, int | None] = {}  # the clock of each thread that could not be paused last time
        self._missing_before, self._chances_given = set[int](), 0
        self.fork_seconds = 0.0  # how long the last one took
        self.resting_clocks: dict[int, int | None] = {}

    @contextlib.contextmanager
    def all_still(self, plumbing: Set[int]) -> Iterator[PausedThreads]:
        """`plumbing` are the program's own threads, which are never revived."""
        self._machine.claim_signal()
        self._plumbing, self._held = plumbing, dict[int, stubs.PauseRequest]()
        everyone = calls.other_threads()
        self._forget_all_but(everyone)
        still, pid = PausedThreads(plumbing=plumbing), os.getpid()
        try:
            self._asleep = {number: each for number, each in self._asleep.items() if _is_asleep(number, each)}
            still.paused = dict(self._asleep)
            with switch_interval(_GATHERING_INTERVAL):
                self._pause_in_turn(everyone - self._asleep.keys(), still)
            self._hold_for(_FORK_TIMEOUT + 4 * self.fork_seconds)
            self._switches = self._gil.switches()
            still.disturbed = (self._held.keys() | still.missing) - plumbing
            with switch_interval(_FORK_INTERVAL):
                self.check(still)
                yield still
        finally:
            if os.getpid() == pid:
                self._release(still)
            else:  # a fork's child, in which none of these threads exists
                self._forget_all_but(set())

    def _pause_in_turn(self, threads: set[int], still: PausedThreads) -> None:
        deadline = time.monotonic() + _ATTEMPT_SECONDS
        is_many = len(threads) > _BATCH
        self._tick = _TICK_SECONDS + is_many * len(threads) * _SECONDS_PER_THREAD
        sleepers = [number for number in threads - self._plumbing if self._seems_idle(number)] if is_many else []
        self._pause(threads.difference(sleepers), still)
        for start in range(0, len(sleepers), _BATCH):
            if time.monotonic() > deadline and start:
                raise OutOfTime
            self._hold_for(_GATHERING_TIMEOUT)
            self._pause(set(sleepers[start : start + _BATCH]), still)
        self._insist_on(still.missing)

    def _seems_idle(self, number: int) -> bool:
        call = calls.of_thread(number)
        return call is not None and call.number in (calls.FUTEX, calls.CLOCK_NANOSLEEP) and not self._is_about_gil(call)

    def _insist_on(self, missing: set[int]) -> None:
        """Losing a thread is dear, and on a loaded machine it may only have been short of a processor."""
        if (newly_missing := missing - self._missing_before) and self._chances_given < _FURTHER_CHANCES:
            self._chances_given += 1
            for number in newly_missing:
                self._deaf.pop(number, None)
            raise NotStill(min(newly_missing))
        self._missing_before, self._chances_given = set(missing), 0

    def _forget_all_but(self, living: set[int]) -> None:
        for table in (self._requests, self._last, self._asleep, self._deaf, self.resting_clocks):
            for ended in table.keys() - living:
                del table[ended]
        timeouts.forget_all_but(living)

    def check(self, still: PausedThreads) -> None:
        """That nothing has moved, and that no thread has come or gone."""
        count = (ctypes.c_int64 * 18)()  # a struct stat, in which this folder has a link for each thread and two more
        libc.syscall(ctypes.c_long(4), b"/proc/self/task", count)
        if (
            self._gil.switches() != self._switches
            or any(request.state != stubs.PAUSED for request in self._held.values())
            or not all(_is_asleep(number, each, margin=0) for number, each in self._asleep.items())
            or (count[2] - 3 != len(still.paused) + len(still.missing))
        ):
            raise NotStill

    def _pause(self, waiting: set[int], still: PausedThreads) -> None:
        started, looks = time.monotonic(), 0
        while waiting:
            is_late = looks > 4 * _LOOKS_AT_A_RUNNER and time.monotonic() - started > _RESTING_SECONDS
            sent = {}
            for number in list(waiting):
                call = calls.of_thread(number)
                if call is None:
                    waiting.remove(number)
                elif self._can_be_paused(number, call, looks):
                    sent[number] = self._send(number, call)
                elif is_late or self._is_as_deaf_as_before(number):
                    self._give_up_on(number, still)
                    waiting.remove(number)
            deadline = time.monotonic() + _ANSWER_SECONDS
            for number, call in sent.items():
                if not self._answers(number, deadline):
                    if calls.of_thread(number):
                        self._give_up_on(number, still)
                    waiting.remove(number)
                elif paused := self._examine(number, call, is_late):
                    still.paused[number] = self._last[number] = paused
                    self._held[number].timeout = self._ticks(_GATHERING_TIMEOUT)
                    waiting.remove(number)
                else:
                    self._machine.release(self._held.pop(number))
                    if is_late:
                        self._give_up_on(number, still)
                        waiting.remove(number)
            looks += 1
            if waiting:
                libc.usleep(50)
                self._hold_for(_GATHERING_TIMEOUT)

    def _hold_for(self, seconds: float) -> None:
        ticks = self._ticks(seconds)
        for request in self._held.values():
            request.timeout = ticks

    def _ticks(self, seconds: float) -> int:
        return max(math.ceil(seconds / self._tick), _FEWEST_TICKS)

    def _can_be_paused(self, number: int, call: Call, looks: int) -> bool:
        request = self._requests.get(number)
        if request is not None and request.state != stubs.GONE_ON:
            return False
        if call is calls.RUNNING or call.number == calls.YIELD:
            last = self._last.get(number)
            ran_on = last is None or (calls.cpu_time(number) or 0) - (last.cpu_time or 0) > _LEFT_OUR_HANDLER
            return number not in self._plumbing and looks >= _LOOKS_AT_A_RUNNER and ran_on
        if self._is_about_gil(call):
            if number in self._plumbing:
                raise NotStill
            # When its wait runs out it demands the GIL, and that must not coincide with its pause.
            return call.arguments[0] in self._gil.condition and (call.deadline() or 0) > time.monotonic() + 0.001
        return call.is_wait

    def _is_about_gil(self, call: Call) -> bool:
        return call.word is not None and call.word in self._gil.memory

    def _is_as_deaf_as_before(self, number: int) -> bool:
        return number in self._deaf and self._deaf[number] == calls.cpu_time(number)

    def _give_up_on(self, number: int, still: PausedThreads) -> None:
        if number in self._plumbing:
            raise NotStill
        self._deaf[number] = calls.cpu_time(number)
        still.missing.add(number)

    def _send(self, number: int, call: Call) -> Call:
        request = self._held[number] = self._requests.setdefault(number, stubs.PauseRequest())
        request.gate, request.state, request.timeout = 1, stubs.SENT, self._ticks(_GATHERING_TIMEOUT)
        request.tick_seconds, request.tick_nanoseconds = divmod(round(self._tick * 1e9), 10**9)
        request.again = call.again()
        request.stack_pointer, request.program_counter = call.stack_pointer, call.program_counter
        if not self._machine.send(number, request):
            request.state = stubs.GONE_ON
        return call

    def _answers(self, number: int, deadline: float) -> bool:
        request = self._held[number]
        while request.state == stubs.SENT and time.monotonic() < deadline and calls.cpu_time(number) is not None:
            self._machine.await_pause(request, 0.01)
            if request.state == stubs.SENT:
                self._hold_for(_GATHERING_TIMEOUT)
        if request.state == stubs.PAUSED:
            return True
        if request.state != stubs.SENT:
            raise NotStill
        self._machine.release(self._held.pop(number))
        return False

    def _examine(self, number: int, seen: Call, is_late: bool) -> Paused | None:
        """None if the signal found it where a fork's child could not do without it."""
        request = self._held[number]
        request.timeout = self._ticks(_EDITING_TIMEOUT)  # its frame must not go while we edit it
        clock = calls.cpu_time(number)  # a system call, and so a memory barrier too
        if request.state != stubs.PAUSED:
            raise NotStill
        frame = stubs.SavedRegisters.from_address(request.frame)
        call, is_in_call = self._call_at(number, frame, seen)
        if not self._machine.is_glibcs(number, request.descriptor):
            return None
        if self._is_about_gil(call):
            if number in self._plumbing:
                raise NotStill
            if call.arguments[0] not in self._gil.condition:
                return None
        elif not (call.is_wait or call.number == calls.YIELD):
            in_runtime = any(frame.rip in code for code in self._machine.runtime)
            # One that stays in libc for long is copying memory, and not inside malloc.
            if number in self._plumbing or frame.rip in self._machine.interpreter or (in_runtime and not is_late):
                return None
        users = None if number in self._plumbing else request.descriptor
        is_in_call = is_in_call and timeouts.keep_on_time(number, users, call.number, frame)
        registers = b"" if number in self._plumbing else _copy_of(request.frame, call if is_in_call else None)
        wants_gil = self._is_about_gil(call)
        idle_until = call.deadline() if is_in_call and not wants_gil else None
        traits = self._traits_of(number)
        return Paused(request.descriptor, request.frame, registers, call, wants_gil, traits, clock, idle_until or 0.0)

    def _traits_of(self, number: int) -> Traits:
        last = self._last.get(number)
        if last and number in self._plumbing:
            return last.traits
        name = last.traits.name if last else calls.read_keeping_gil(number, b"comm").rstrip()
        return Traits(name, os.sched_getaffinity(number), os.getpriority(os.PRIO_PROCESS, number))

    def _code_at(self, frame: stubs.SavedRegisters, offset: int, size: int) -> bytes:
        """Zeros where it would reach into a page that may not be mapped."""
        start = frame.rip + offset
        is_in_page = start >> 12 == (start + size - 1) >> 12 == frame.rip >> 12
        if is_in_page or any(frame.rip in code for code in self._machine.runtime):
            return ctypes.string_at(start, size)
        return bytes(size)

    def _call_at(self, number: int, frame: stubs.SavedRegisters, seen: Call) -> tuple[Call, bool]:
        """The call that the thread is in or has just left, and whether it is in it. The frame has no word of its
        number, and the thread may have moved on to another since we looked."""
        arguments = tuple(each % 2**64 for each in (frame.rdi, frame.rsi, frame.rdx, frame.r10, frame.r8, frame.r9))
        is_in_call = self._code_at(frame, 0, 2) == _SYSCALL
        if not (is_in_call or self._code_at(frame, -2, 2) == _SYSCALL):
            return calls.RUNNING, False
        after = frame.rip + 2 if is_in_call else frame.rip
        known = (seen, self._last[number].call) if number in self._last else (seen,)
        numbers = [each.number for each in known if (each.stack_pointer, each.program_counter) == (frame.rsp, after)]
        if is_in_call:
            numbers.insert(0, frame.rax)
        if (setup := self._code_at(frame, after - frame.rip - 7, 5))[0] == _MOVE_TO_EAX:
            numbers.append(int.from_bytes(setup[1:], "little"))
        call = Call(next((each for each in numbers if each != calls.RESTART), -1), arguments, frame.rsp, after)
        if is_in_call and call.number < 0:
            call = call._replace(number=calls.RESTART)
        if not is_in_call and frame.rax == _EINTR and call.is_wait:
            frame.rax, frame.rip, is_in_call = call.again(), frame.rip - 2, True
        return call, is_in_call

    def _release(self, still: PausedThreads) -> None:
        """Sleepers first: while no other thread runs, nothing can wake one between its return and our look at it."""
        held = {number: still.paused[number] for number in self._held if number in still.paused}
        sleepers = {number: each for number, each in held.items() if _would_sleep_on(each) and each.registers}
        try:
            if sleepers:
                self._put_back(sleepers)
        finally:
            for request in self._held.values():
                self._machine.release(request)
        others = {number: each for number, each in held.items() if each.registers and number not in sleepers}
        self.resting_clocks.update(dict.fromkeys(others))
        python_threads = sys._current_frames().keys() if others else set()
        python = {number: each for number, each in others.items() if each.descriptor in python_threads}
        if all(each.call.is_wait and not each.wants_gil for each in python.values()):  # else they are at work anyway
            self._await_return(python, _RETURN_SECONDS + len(python) * 1e-4)

    def _put_back(self, sleepers: dict[int, Paused]) -> None:
        self._hold_for(_FORK_TIMEOUT)
        free = {number: calls.cpu_time(number) for number in calls.other_threads() - self._held.keys()}
        switches, were_held = self._gil.switches(), all(each.state == stubs.PAUSED for each in self._held.values())
        for number in sleepers:
            self._machine.release(self._held.pop(number))
        self._await_return(sleepers, _SLEEPERS_RETURN_SECONDS + len(sleepers) * _SECONDS_PER_THREAD)
        if (
            were_held
            and self._gil.switches() == switches
            and all(request.state == stubs.PAUSED for request in self._held.values())
            and all(calls.cpu_time(number) == clock for number, clock in free.items())
            and all(map(_would_sleep_on, sleepers.values()))
        ):
            for number, each in sleepers.items():
                each.cpu_time = self.resting_clocks[number]
                if each.cpu_time is not None:
                    self._asleep[number] = each

    def _await_return(self, threads: dict[int, Paused], seconds: float) -> None:
        """Notes the clock of each that is seen to be back in its wait."""
        deadline = time.monotonic() + seconds
        for number, each in threads.items():
            self.resting_clocks[number] = None
            while True:
                has_left = self._requests[number].state == stubs.GONE_ON  # first, or we may see our own gate
                if not (call := calls.of_thread(number)):
                    break
                if has_left and call.is_wait:
                    if call[2:] == each.call[2:]:
                        self.resting_clocks[number] = calls.cpu_time(number)
                    break
                if time.monotonic() > deadline or (has_left and _has_run_on(number, each)):
                    break
                libc.usleep(20)  # on a loaded machine, a yield would cost a whole turn


def _has_run_on(number: int, thread: Paused) -> bool:
    return (calls.cpu_time(number) or 0) - (thread.cpu_time or 0) > _BACK_AT_WORK


def _would_sleep_on(thread: Paused, margin: float = 1.0) -> bool:
    call = thread.call
    if thread.idle_until < time.monotonic() + margin:
        return False
    return call.word is None or ctypes.c_uint32.from_address(call.word).value == call.arguments[2] & 0xFFFFFFFF


def _is_asleep(number: int, thread: Paused, margin: float = 1.0) -> bool:
    """One that has been woken may not have run yet, but the word that it waits on has changed."""
    return calls.cpu_time(number) == thread.cpu_time and _would_sleep_on(thread, margin)


def _copy_of(address: int, call: Call | None) -> bytes:
    vectors = stubs.SavedRegisters.from_address(address).vectors
    size = max(ctypes.c_uint32.from_address(vectors + _VECTORS_SIZE_AT).value, _LEGACY_VECTORS_BYTES)
    registers = bytearray(ctypes.string_at(address, vectors + size - address))
    if call:  # a new thread has no interrupted call to resume, so it makes the call afresh
        stubs.SavedRegisters.from_buffer(registers).rax = call.number
    return bytes(registers)
