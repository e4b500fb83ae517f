"""Starts the threads that a snapshot paused again, in a copy of it, and accounts for those that it does not."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable

from safe_torch.base.linux import signals_blocked
from safe_torch.base.words import listed
from safe_torch.forking import calls, gil, interpreter, lock_queues
from safe_torch.forking.fork import Forker, ThreadKeepingForker
from safe_torch.forking.pausing import Paused, PausedThreads
from safe_torch.protocol.messages import Blame
from safe_torch.worker.kernel.internals import is_kernel_thread


class Revival:
    def __init__(self, forker: Forker, still: PausedThreads, uses_gpu: bool) -> None:
        self._forker, self._still = forker, still
        main, innermost = threading.main_thread(), sys._current_frames()
        python = [thread for thread in interpreter.python_threads() if thread is not main]
        self._kernels = [thread for thread in python if is_kernel_thread(thread)]
        self._users = {thread.native_id or 0: thread for thread in python if thread not in self._kernels}
        self.stacks = {thread: interpreter.stack_of(thread, innermost) for thread in self._users.values()}
        self._states = interpreter.states_by_thread(forker.gil) if forker.gil else {}
        kernel_ids = {thread.native_id for thread in self._kernels}
        self._wanted = {n: each for n, each in still.paused.items() if each.registers and n not in kernel_ids}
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
        self._keep(lambda n, each: n not in self._states and (each.call.word is not None or not each.call.is_wait))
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
        for thread in (*self._kernels, *self.lost):
            interpreter.declare_ended(thread)

    def bury_the_lost(self) -> None:
        """Once the kernel's new threads run."""
        main = gil.this_thread_state()
        interpreter.unlist({state for n, state in self._states.items() if n not in self._new_ids and state != main})
        if isinstance(self._forker, ThreadKeepingForker):
            for number in self._still.paused.keys() - self._new_ids.keys():
                self._forker.machine.mark_as_ended(self._still.paused[number].descriptor)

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
        for paused in threads.values():
            ctypes.memmove(paused.frame, paused.registers, len(paused.registers))
        # Nothing in here may let go of the GIL: that would wait for waiters which do not exist yet.
        with gil.switch_interval(gil.NO_DEMANDS_SECONDS), signals_blocked():
            if any(paused.wants_gil for paused in threads.values()):
                forker.gil.recall_waiters(self._still.gil_waiters)
            for number, paused in threads.items():
                self._new_ids[number] = forker.machine.start_thread(paused.descriptor, paused.frame)
            self._renumber(self._new_ids)
        for number, paused in threads.items():
            _restore_traits(self._new_ids[number], paused)

    def _renumber(self, new_ids: dict[int, int]) -> None:
        if self._forker.gil:
            interpreter.renumber(self._forker.gil, self._states, new_ids)


def _restore_traits(thread_id: int, paused: Paused) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(thread_id, paused.traits.processors)
        with open(f"/proc/self/task/{thread_id}/comm", "wb", buffering=0) as file:
            file.write(paused.traits.name)
        os.setpriority(os.PRIO_PROCESS, thread_id, paused.traits.niceness)
