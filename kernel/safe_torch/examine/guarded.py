"""Watches a child that has called `faults.arm_guarded`, for its parent. Every call blocks, and needs no event loop."""

import contextlib
import functools
import linecache
import os
import signal
import sys
import time

from safe_torch.base import linux, parking, procfs
from safe_torch.base.incident import Frame, Incident
from safe_torch.evidence import waits
from safe_torch.examine import examination, unwinding
from safe_torch.examine.examination import Examination
from safe_torch.examine.runner import Runner, finish
from safe_torch.forking import gil

_EQUAL_SAMPLES, _SECONDS_OF_PROOF = 3, 1.0
_SECONDS_FOR_A_SIGNAL = 3.0  # for a wait that Stop, or another signal, may be meant to end
_EXIT_SECONDS = 2.0


class Watch:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._proof: dict[int, waits.Wait] = {}
        self._wakeups: list[int] = []
        self._samples, self._first_seen = 0, 0.0

    @functools.cached_property
    def _gil(self) -> waits.GilReader | None:
        """The child runs the same Python, though perhaps at another address."""
        ours = gil.locate()
        address = procfs.Maps.of(self.pid).counterpart(ours.address) if ours else None
        return waits.GilReader(address, ours.thread_id_offset) if ours and address else None

    def look(self) -> bool:
        """Whether it is parked, or provably deadlocked. A proof takes several calls, a second or more apart in all."""
        if procfs.parked_threads(self.pid):
            return True
        for pid in procfs.children(self.pid):  # a native fork() inherits our exit handler
            for thread, signum in procfs.parked_threads(pid).items():
                if signum == parking.EXIT and not linux.is_watched_by_parent(pid):
                    linux.signal_thread(pid, thread, parking.WAKE)
        proof, seconds = waits.endless(self.pid, self._gil), _SECONDS_OF_PROOF
        still = [thread for thread, wait in proof.items() if wait.kind != "gil"]
        if not proof and (proof := self._nobody_can_wake_it()):
            still, seconds = procfs.thread_ids(self.pid), _SECONDS_FOR_A_SIGNAL
        wakeups = [procfs.wakeups(self.pid, thread) for thread in still]
        if not proof or (proof, wakeups) != (self._proof, self._wakeups):
            self._proof, self._wakeups, self._samples, self._first_seen = proof, wakeups, 0, time.monotonic()
        self._samples += 1
        return self._samples >= _EQUAL_SAMPLES and time.monotonic() - self._first_seen >= seconds

    def _nobody_can_wake_it(self) -> dict[int, waits.Wait]:
        """Every thread waits for another, as on a Python lock, and no alarm or child is due."""
        found = waits.of_process(self.pid, self._gil)
        if not (own := found.get(self.pid)) or not all(
            each and each.is_private and not each.timed for each in found.values()
        ):
            return {}
        expected = [signal.SIGALRM, *([signal.SIGCHLD] if procfs.children(self.pid) else [])]
        return {} if any(procfs.is_caught(self.pid, signum) for signum in expected) else {self.pid: own}

    def examine(self, dump: str = "", timeout: float | None = None, with_values: bool = True) -> Incident:
        """After `look` said so, or with the `timeout` that has run out. The caller then kills and reaps it."""
        incident = Incident("deadlock" if timeout is None else "timeout", activity="call")
        proof = {(self.pid, thread): wait for thread, wait in self._proof.items()} if timeout is None else {}
        runner = Runner()
        steps = Examination(runner, self.pid, incident, self._gil, proof)
        incident.timeout = timeout if incident.kind == "timeout" else None
        try:
            finish(steps.read_child(("attach", "passive", "native"), with_values))
        finally:
            with contextlib.suppress(ChildProcessError):
                if steps.copying.pid:
                    os.waitpid(steps.copying.pid, 0)
        if steps.parked:
            incident.last_words = steps.parked.abort_message.splitlines()
        if incident.kind == "exit":
            steps.let_exit()
            finish(runner.until(lambda: self._exit_status() is not None, _EXIT_SECONDS))
            incident.exit_status = self._exit_status()
        return self._finish(incident, dump)

    def ended(self, wait_status: int, dump: str = "") -> Incident:
        """For a child that died without parking."""
        incident = Incident("crash", activity="call")
        examination.note_status(incident, os.waitstatus_to_exitcode(wait_status), dump)
        incident.gaps.append(examination.why_no_stack(incident))
        return self._finish(incident, dump)

    def _finish(self, incident: Incident, dump: str) -> Incident:
        examination.note_dump(incident, dump)
        for thread in incident.threads:
            thread.runs_cell = thread.id == self.pid
        unwinding.annotate(incident.threads, _place_frames)
        return incident

    def _exit_status(self) -> int | None:
        """Without reaping it."""
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return ended.si_status if ended and ended.si_code == os.CLD_EXITED else None
        return None


def _place_frames(frames: list[Frame]) -> None:
    """By this process's own records of its cells, or of its script."""
    shell = sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None
    cells = getattr(getattr(shell, "compile", None), "_filename_map", {})
    script = None if shell else getattr(sys.modules.get("__main__"), "__file__", None)
    for frame in frames:
        if frame.python and frame.line and (frame.file in cells or frame.file == script):
            frame.cell, frame.in_script = cells.get(frame.file), frame.file == script
            frame.source = linecache.getline(frame.file, frame.line).rstrip()[:500]
