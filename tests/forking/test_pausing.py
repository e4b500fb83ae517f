"""What pausing may cost, with no kernel."""

import os
import re
import subprocess
import sys
import types

import pytest

from safe_torch.forking import fork, pausing
from safe_torch.forking.census import Census

MANY_SLEEPERS = """
import os, threading
from safe_torch.forking import fork, gil, pausing
from safe_torch.forking.census import Census
pausing._ATTEMPT_SECONDS = 0  # as if each batch took all of an attempt's time
woken, done, signalled = threading.Event(), [], []
threads = [threading.Thread(target=lambda: done.append(woken.wait())) for _ in range(150)]
[thread.start() for thread in threads]
send, forker = pausing.Pauser._send, fork.best_forker(gil.locate())
pausing.Pauser._send = lambda *arguments: signalled.append(1) or send(*arguments)
def pause(plumbing, users):
    with forker.others_still(plumbing, users) as still: return len(still.paused)
for _ in range(20):
    signalled.clear()
    try: print(fork.when_still(Census(lambda thread: False), pause))
    except fork.NeverStill: print("late")
woken.set(); [thread.join() for thread in threads]; print(len(signalled), sum(done))
"""


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="threads are kept on x86-64")
def test_attempts_that_run_out_of_time_keep_their_sleepers_which_are_then_left_alone():
    result = subprocess.run([sys.executable, "-c", MANY_SLEEPERS], capture_output=True, text=True, timeout=120)
    assert re.fullmatch(r"(late\n)+(150\n)+0 150\n", result.stdout), result.stdout + result.stderr


def test_slow_attempts_are_given_up_and_that_is_said(monkeypatch):
    attempts = []

    def attempt(plumbing, users):
        attempts.append(1)
        raise pausing.NotStill

    monkeypatch.setattr(fork, "time", types.SimpleNamespace(monotonic=lambda: len(attempts), sleep=id))
    with pytest.raises(fork.NeverStill, match="in time"):
        fork.when_still(Census(lambda thread: False), attempt)
    assert len(attempts) == 3
