"""Reads a process that has failed, or must be ended, into an Incident. Its callers choose the steps and their order."""

import contextlib
from collections.abc import Iterable, Mapping

from safe_torch.base import linux, parking, procfs, secrets
from safe_torch.base.incident import Child, Incident, Thread, Value
from safe_torch.evidence import parked, stacks, waits
from safe_torch.evidence.endings import UNKNOWN_STATUS, signal_name
from safe_torch.evidence.logs.faulthandler import read_dump
from safe_torch.examine import locks, requests, unwinding
from safe_torch.examine.copying import CopyFailed, Copying
from safe_torch.examine.describer import Account
from safe_torch.examine.in_the_copy import Query
from safe_torch.examine.runner import Runner

GIL_SECONDS = 0.2  # for a healthy thread to hand the GIL over
_MOST_VALUES = 8

ProvenWaits = Mapping[tuple[int, int], waits.Wait]  # what each stuck (process, thread) waits for


class Examination:
    def __init__(
        self,
        runner: Runner,
        pid: int,
        incident: Incident,
        gil: waits.GilReader | None,
        proof: ProvenWaits,
        found: parked.Parked | None = None,
    ) -> None:
        """Notes at once what any later step would disturb."""
        self.runner, self.pid, self.incident, self._gil, self._proof = runner, pid, incident, gil, proof
        self.parked = found = found or parked.read(pid)
        self.waits = waits.of_process(pid, gil)
        self.gil_holder = holder[0] if gil and (holder := gil.holder(pid)) else None
        self.copying, self.account = Copying(runner, pid), Account()
        incident.libraries = procfs.Maps.of(pid).libraries
        if found:
            incident.kind = "exit" if found.signum == parking.EXIT else "crash"
            incident.signal = signal_name(found.signum) if incident.kind == "crash" else ""
            incident.fault = found.fault
        self._stuck = [*procfs.parked_threads(pid), *(thread for process, thread in proof if process == pid)]

    def blamed(self, working_thread: int) -> list[int]:
        """`working_thread` runs the cell or the call."""
        proven = sorted((n for process, n in self._proof if process == self.pid), key=lambda n: n != working_thread)
        return [self.parked.thread_id] if self.parked else proven or [working_thread]

    def can_reach(self, thread: int) -> bool:
        return not procfs.is_blocked(self.pid, thread, parking.REQUEST)

    async def make_copy(self, copier: int, taker: int, gil_seconds: float = GIL_SECONDS) -> None:
        """Raises CopyFailed. `taker` takes the GIL and `copier` clones. If they differ, the process is left stopped."""
        if not requests.is_heeded_by(self.pid):
            raise CopyFailed("copying a failed process needs glibc on x86-64 or aarch64, and executable memory")
        await self.copying.take_gil(self._gil, taker, [*self._stuck, *self.copying.registers], gil_seconds)
        await self.copying.copy(copier, and_stop=copier != taker)

    async def question_copy(self, threads: list[int], link: int | None = None) -> None:
        """Raises CopyFailed. It answers while the unwinder runs."""
        kind = self.incident.kind
        # Reading a mapped file that has just failed would only fail again.
        reads_contents = kind not in ("deadlock", "out_of_memory") and self.incident.signal != "SIGBUS"
        await self.copying.ask(Query(threads, reads_contents, measures_sizes=kind == "out_of_memory"), link)

    async def read_child(self, methods: tuple[unwinding.Method, ...], with_values: bool = True) -> None:
        """All the steps, for a process that has no thread to spare, and of which no copy is kept."""
        blamed = self.blamed(self.pid)
        with contextlib.closing(self.copying):
            if not self.parked and requests.is_heeded_by(self.pid):
                await self.copying.hold(blamed[0])
            if with_values:
                with contextlib.suppress(CopyFailed):
                    await self.make_copy(copier=blamed[0], taker=blamed[0])
                    await self.question_copy([*blamed, self.pid])
            await self.read_stacks(methods, blamed)
            await self.read_account()

    async def read_stacks(
        self, methods: tuple[unwinding.Method, ...], blamed: list[int], once_stopped: bool = False
    ) -> None:
        incident, pid, found = self.incident, self.pid, self.parked
        if incident.kind == "out_of_memory" or (incident.fault and incident.fault.region == "stack_guard"):
            # Attaching needs memory, and many seconds for 100,000 frames.
            methods = tuple(method for method in methods if method != "attach")
        registers = self.copying.registers | (found.registers if found else {})
        read = await unwinding.threads_of(self.runner, pid, methods, registers, once_stopped)
        incident.threads, incident.unwound_by = read.threads, read.method
        incident.gaps += read.gaps + (found.gaps if found else [])
        for child in {process for process, _ in self._proof} - {pid}:
            for thread in (await unwinding.threads_of(self.runner, child, ("passive",))).threads:
                thread.process = child
                incident.threads.append(thread)
            incident.child = Child(child, procfs.is_fork_of(child, pid))
        present = {(thread.process or pid, thread.id) for thread in incident.threads}
        culprits = dict.fromkeys([*((pid, thread) for thread in blamed), *(() if found else self._proof)])
        incident.threads += [Thread(n, process=None if p == pid else p) for p, n in culprits if (p, n) not in present]
        was_ended_by_us = incident.kind in ("forced_stop", "timeout")
        for thread in incident.threads:
            key = (thread.process or pid, thread.id)
            thread.culprit = key in culprits
            if self._gil and not thread.process:  # as things were before we took the GIL
                thread.holds_gil = thread.id == self.gil_holder
                before = self.waits.get(thread.id)
                if (before.kind != "gil" if before else self.gil_holder not in self._stuck) and key not in self._proof:
                    thread.frames = stacks.without_wait_for_gil(thread.frames)
            if wait := self.waits.get(thread.id) if was_ended_by_us else self._proof.get(key):
                wait.note_on(thread)

    async def read_account(self) -> None:
        """After the stacks. Where the unwinder found no Python frames, the copy's own stand in."""
        incident = self.incident
        account = self.account = await self.copying.account() or self.account
        secrets.learn(account.secrets)
        known = {thread.id: thread for thread in incident.threads if thread.process in (None, self.pid)}
        for number, frames in account.stacks.items():
            if number not in known:
                incident.threads.append(Thread(number, frames=frames))
            elif not any(frame.python for frame in known[number].frames):
                known[number].frames = stacks.merge(known[number].frames, [frames])
        scoped = [each.value for scope in account.scopes for each in scope.variables if each.value]
        for value in (*account.values, *scoped):
            if incident.kind not in ("forced_stop", "timeout"):  # it explains only work that never ends
                value.traits = [trait for trait in value.traits if trait != "unscaled"]
        incident.values = [value for value in account.values if _is_worth_showing(value, incident)][:_MOST_VALUES]
        incident.scopes, incident.locals_worth_keeping = account.scopes, account.locals_worth_keeping
        incident.in_loop, incident.looped_function = account.in_loop, account.looped_function

    def leave_python_to(self, thread: int, others: Iterable[int]) -> None:
        """For a stopped process that must run once more: the other Python threads stay still, and the GIL is free."""
        if not requests.is_heeded_by(self.pid):
            return
        self.copying.hold_for_good(set(others) - {thread, *procfs.parked_threads(self.pid)})
        if self._gil and (self._gil.holder(self.pid) or (0, 0))[0] != thread:
            procfs.write_memory(self.pid, self._gil.address + locks.GIL_STATE_AT, locks.free_gil())

    def let_exit(self) -> None:
        """Only so do we learn the status, and get what a Fortran runtime still holds in its buffers."""
        assert self.parked
        linux.signal_thread(self.pid, self.parked.thread_id, parking.WAKE)


def note_status(incident: Incident, status: int, dump: str) -> None:
    """Of a process that ended by itself. The status is negative for a signal."""
    if status == UNKNOWN_STATUS:
        incident.signal = incident.signal or read_dump(dump)[0]
    elif status >= 0:
        incident.kind, incident.exit_status = "exit", status
    elif incident.kind == "crash":
        incident.signal = incident.signal or signal_name(-status)


def note_dump(incident: Incident, dump: str) -> None:
    """faulthandler's stacks, for when nothing else gave a Python frame."""
    if any(frame.python for thread in incident.threads for frame in thread.frames):
        return
    culprit = incident.culprit
    for thread in read_dump(dump)[1]:
        thread.runs_cell = any(frame.function == "dispatch_shell" for frame in thread.frames)
        if thread.culprit and culprit:
            culprit.frames = stacks.merge(culprit.frames, [thread.frames])
        else:
            incident.threads.append(thread)


def why_no_stack(incident: Incident) -> str:
    if incident.signal == "SIGKILL":
        return "the stack, because SIGKILL ends a process at once"
    if not procfs.shows_signal_masks():
        return "native frames, because this system cannot show a crashed thread (see `safe-torch doctor`)"
    return "the stack, because the process ended without running Safe Torch's handler"


def _is_worth_showing(value: Value, incident: Incident) -> bool:
    """What the line does not name is shown only if something is odd about it."""
    if incident.kind in ("deadlock", "out_of_memory"):
        return not value.role and incident.kind == "deadlock"
    traits = set(value.traits) - ({"constant", "unscaled"} if value.role in ("earlier", "local") else set())
    return value.role in ("", "receiver") or bool(traits) or 0 in (value.shape or ()) or value.storage_too_small
