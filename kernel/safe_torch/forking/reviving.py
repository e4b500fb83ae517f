"""Starts the threads that a snapshot paused again, in a copy of it, and accounts for those that it does not."""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from safe_torch.base.linux import signals_blocked
from safe_torch.base.words import listed
from safe_torch.forking import calls, gil, interpreter, lock_queues, process_id
from safe_torch.forking.fork import Forker, ThreadKeepingForker
from safe_torch.forking.machine import Machine
from safe_torch.forking.pausing import Paused, PausedThreads
from safe_torch.protocol.messages import Blame

_ENDING_SECONDS = 0.5


class Revival:
    def __init__(self, forker: Forker, still: PausedThreads, uses_gpu: bool) -> None:
        self._forker, self._still = forker, still
        main, innermost = threading.main_thread(), sys._current_frames()
        python = [thread for thread in interpreter.python_threads() if thread is not main]
        self._plumbing = [thread for thread in python if thread.native_id in still.plumbing]
        self._users = {thread.native_id or 0: thread for thread in python if thread not in self._plumbing}
        self.stacks = {thread: interpreter.stack_of(thread, innermost) for thread in self._users.values()}
        self._states = interpreter.states_by_thread(forker.gil) if forker.gil else {}
        self._wanted = {n: each for n, each in still.paused.items() if each.registers and n not in still.plumbing}
        if uses_gpu:  # the driver's threads would talk to a device that is no longer theirs
            self._keep(lambda n, each: n in self._states or each.is_idle or not each.call.is_wait)
        self._reasons = dict.fromkeys(still.missing, forker.obstacle or "it could not be paused")
        self._new_ids: dict[int, int] = {}
        self._renumber({main.native_id or 0: os.getpid()})
        vars(main)["_native_id"] = os.getpid()

    @property
    def lost(self) -> list[threading.Thread]:
        """The user's Python threads that will not run again."""
        return [thread for n, thread in self._users.items() if n not in self._wanted and n not in self._new_ids]

    @property
    def has_lost_native_threads(self) -> bool:
        return bool(self._still.missing - self._users.keys())

    @property
    def revived(self) -> list[threading.Thread]:
        return [thread for number, thread in self._users.items() if number in self._new_ids]

    def for_a_move(self) -> None:
        """Only the native pools that pickling may need. Any other thread would do its work a second time."""
        self._keep(lambda n, each: n not in self._states and each.may_serve_a_pool)
        self._start_wanted()

    def leave_out_the_guilty(self, blame: Blame) -> None:
        """A pool's worker that failed in a job which the rollback undid is innocent, and its pool needs it."""
        for number, paused in list(self._wanted.items()):
            thread = self._users.get(number)
            if number in blame.culprits and not self._is_pool_worker(thread, paused, blame.was_idle):
                self._reasons[number] = "it caused the failure"
            elif blame.suspects_background_work and thread and not paused.is_idle:
                self._reasons[number] = "it may have caused the failure"
        self._keep(lambda number, _: number not in self._reasons)

    def leave_out(self, threads: Iterable[threading.Thread | None]) -> None:
        """Those that fixups replace."""
        numbers = {thread.native_id for thread in threads if thread}
        self._keep(lambda number, _: number not in numbers)

    def start(self) -> None:
        """All at once, while no other Python thread exists: one that takes the GIL may need the rest to go on."""
        waiters = {number: each for number, each in self._still.paused.items() if each.wants_gil}
        # The GIL's record of its waiters is one whole, so all come back or none does. One that is to be left out then
        # ends at its next bytecode.
        if waiters.keys() & self._wanted.keys():
            for number in waiters.keys() - self._wanted.keys():
                ident = ctypes.c_ulong(waiters[number].descriptor)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
            self._wanted = waiters | self._wanted
        self._start_wanted()
        for thread in (*self._plumbing, *self.lost):
            interpreter.declare_ended(thread)

    def bury_the_lost(self) -> None:
        """Once new plumbing threads run."""
        main = gil.this_thread_state()
        interpreter.unlist({state for n, state in self._states.items() if n not in self._new_ids and state != main})
        if not isinstance(self._forker, ThreadKeepingForker):
            return
        machine, deadline = self._forker.machine, time.monotonic() + _ENDING_SECONDS
        # One by one and youngest first, so that each successor of a plumbing thread inherits the same malloc arena.
        for number in sorted(self._still.paused.keys() - self._new_ids.keys(), reverse=True):
            paused = self._still.paused[number]
            if paused.registers:  # the user's: its destructors must not run
                machine.mark_as_ended(paused.descriptor)
                continue
            with signals_blocked():
                ending = machine.end_thread(paused.descriptor, paused.frame)
            while ending > 0 and calls.cpu_time(ending) is not None and time.monotonic() < deadline:
                time.sleep(0.0001)

    def losses(self, replaced: Iterable[threading.Thread | None]) -> list[str]:
        names = {number: thread.name for number, thread in self._users.items()}
        unnamed = {thread.native_id for thread in replaced if thread}
        if self._forker.obstacle:  # native pools restart by themselves after a plain fork, or else the kernel moves
            unnamed |= self._still.missing - names.keys()
        return [
            f'thread "{names[number]}" ({reason})' if number in names else f"a native library's thread ({reason})"
            for number, reason in self._reasons.items()
            if number not in unnamed
        ]

    def repeats(self, blame: Blame) -> list[str]:
        """A sentence on the user's threads that have been set back."""
        silent = {*blame.unmoved_threads, *self._reasons}
        names = [
            f'"{thread.name}"'
            for number, thread in self._users.items()
            if number in self._new_ids and number not in silent and self._runs_users_code(thread)
        ]
        if not names:
            return []
        ran = "ran" if blame.knows_what_ran else "may have run"
        if len(names) == 1:
            return [f"Thread {names[0]} {ran} after that; it goes on from the earlier point, and may repeat that work."]
        threads = f"Threads {listed(names, 3)}"
        return [f"{threads} {ran} after that; they go on from the earlier point, and may repeat that work."]

    def _is_pool_worker(self, thread: threading.Thread | None, paused: Paused, was_idle: bool) -> bool:
        if thread and not isinstance(thread, vars(threading)["_DummyThread"]):
            return paused.is_idle and not self._runs_users_code(thread)
        waits_for_work = paused.call.number in (calls.FUTEX, calls.YIELD, calls.RUNNING.number)
        return paused.is_idle or (waits_for_work and not was_idle)

    def _runs_users_code(self, thread: threading.Thread) -> bool:
        return any(map(interpreter.is_users_code, self.stacks[thread]))

    def _keep(self, is_wanted: Callable[[int, Paused], bool]) -> None:
        unwanted = [number for number, each in self._wanted.items() if not is_wanted(number, each)]
        lock_queues.remove([self._wanted.pop(number) for number in unwanted])

    def _start_wanted(self) -> None:
        if not isinstance(forker := self._forker, ThreadKeepingForker):
            return
        threads, self._wanted = self._wanted, {}
        native = (each.descriptor for number, each in threads.items() if number not in self._users)
        process_id.hide_change(native, self._still.pid)
        # Nothing in here may let go of the GIL: that would wait for waiters which do not exist yet.
        with gil.switch_interval(gil.NO_DEMANDS_SECONDS), signals_blocked():
            if any(paused.wants_gil for paused in threads.values()):
                forker.gil.recall_waiters(self._still.gil_waiters)
            self._new_ids |= start_threads(forker.machine, threads)
            self._renumber(self._new_ids)
        restore_traits(threads, self._new_ids)

    def _renumber(self, new_ids: dict[int, int]) -> None:
        if self._forker.gil:
            interpreter.renumber(self._forker.gil, self._states, new_ids)


def start_threads(machine: Machine, threads: Mapping[int, Paused]) -> dict[int, int]:
    """The new id of each. Call it with all signals blocked. It keeps the GIL, as memmove would not."""
    for paused in threads.values():
        memoryview((ctypes.c_char * len(paused.registers)).from_address(paused.frame)).cast("B")[:] = paused.registers
    return {number: machine.start_thread(paused.descriptor, paused.frame) for number, paused in threads.items()}


def restore_traits(threads: Mapping[int, Paused], new_ids: Mapping[int, int]) -> None:
    for number, paused in threads.items():
        with contextlib.suppress(OSError):
            os.sched_setaffinity(new_ids[number], paused.traits.processors)
            with open(f"/proc/self/task/{new_ids[number]}/comm", "wb", buffering=0) as file:
                file.write(paused.traits.name)
            os.setpriority(os.PRIO_PROCESS, new_ids[number], paused.traits.niceness)
