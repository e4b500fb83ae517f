import subprocess
import sys

import pytest

from safe_torch.base import linux
from safe_torch.forking import calls

SCRIPT = """
import os, sys, threading
from safe_torch.forking.bare import bare_fork
os.register_at_fork(before=lambda: print("a hook ran"))
def copy_often():
    for _ in range(10):
        if (pid := bare_fork()) == 0:
            frames = sys._current_frames()
            os._exit(7 if frames[threading.main_thread().ident] and len(os.listdir("/proc/self/task")) == 1 else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
thread = threading.Thread(target=copy_often); thread.start()
while thread.is_alive(): pass
"""


def test_a_bare_copy_runs_beside_a_busy_thread_and_keeps_its_frames():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["7"] * 10, result.stderr


@pytest.mark.parametrize("machine", ["sparc64", "x86_64"])
def test_threads_that_cannot_be_listed_are_an_error_and_not_an_empty_list(monkeypatch, machine):
    monkeypatch.setattr(linux, "MACHINE", machine)
    monkeypatch.setitem(linux._CALLS, "x86_64", {"getdents64": 9999})
    with pytest.raises(OSError, match="getdents64"):
        calls.other_threads()
