"""A kernel that never crashes must not notice its snapshots."""

import pytest

from driver import reserved_port

AT_SNAPSHOT = "fixups.descriptors_to_keep = lambda: os.kill(os.getpid(), signal.SIGINT) or set()"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            "import socket; s = socket.create_server(('127.0.0.1', 0)); address = s.getsockname()",
            "s.close(); socket.create_server(address).close()",
        ),
        (
            "import subprocess as sp; p = sp.Popen('cat', stdin=sp.PIPE, stdout=sp.PIPE)",
            "assert p.communicate(b'x')[0] == b'x'",
        ),
        (
            "import fcntl; f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX)",
            "f.close(); fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
        ),
        (
            "import os, subprocess; f = open('run', 'w'); f.write('#!/bin/true'); os.chmod('run', 0o700)",
            "f.close(); subprocess.run('./run', check=True)",
        ),
        (
            "import fcntl, mmap; f = open('lock', 'w+b', 0); f.write(b'x'); fcntl.flock(f, fcntl.LOCK_EX)\n"
            "m = mmap.mmap(f.fileno(), 1)",
            "m.close(); f.close(); fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
        ),
        (
            "import os; r, w = os.pipe(); saved = os.dup(1); os.dup2(w, 1); os.close(w)",
            "os.dup2(saved, 1); os.set_blocking(r, False); assert os.read(r, 1) == b''",
        ),
        ("import os", "try: os.wait(); assert False\nexcept ChildProcessError: pass"),
        ("import signal; seen = []; signal.signal(signal.SIGCHLD, signal.SIG_IGN);", "assert not seen"),
        (
            "import warnings; warnings.simplefilter('error'); n = len(warnings.filters)",
            "assert len(warnings.filters) == n",
        ),
        ("import os, warnings; os.register_at_fork(before=lambda: warnings.warn('forked'))", "pass"),
    ],
    ids=["port", "pipe", "lock", "executable", "mapped", "fd 1", "wait", "SIGCHLD ignored", "warnings", "fork hook"],
)
def test_a_snapshot_holds_nothing_and_says_nothing(nb, first, second):
    cells = [nb.send(first), nb.send(second), nb.send("%safe status")]  # back to back, as in Run All
    assert "as of In[2]" in nb.wait(cells[-1]).shown, cells[1].shown
    assert not [message for message in nb.iopub if message["msg_type"] == "stream"]


def in_a_thread_just_before_the_fork(code):
    """The snapshot has surveyed the descriptors by then."""
    return (
        "import threading; from safe_torch.worker import fixups\ngo, remember = threading.Event(), fixups.remember\n"
        f"thread = threading.Thread(target=lambda: go.wait() and exec({code!r}, globals())); thread.start()\n"
        "fixups.remember = lambda: go.set() or thread.join() or remember()"
    )


@pytest.mark.parametrize("first", ["pass", "old.close()"], ids=["new number", "number used anew"])
def test_a_port_that_was_opened_just_before_the_fork_is_not_held(nb, first):
    with reserved_port() as holder:
        nb.ok(f"import socket; address = {holder.getsockname()}; old = open('data', 'w')")
        nb.ok(in_a_thread_just_before_the_fork(f"{first}; s = socket.create_server(address)"))
        nb.ok("s.getsockname()")
        nb.ok("s.close(); socket.create_server(address).close()")


def test_a_file_that_was_read_just_before_the_fork_goes_on_from_there(nb):
    (nb.folder / "data").write_text("ab")
    nb.ok("f = open('data', 'rb', 0)\n" + in_a_thread_just_before_the_fork("first = f.read(1)"))
    nb.crash()
    assert nb.value("first + f.read()") == "b'ab'"


def test_a_busy_blas_thread_never_freezes_the_kernel(nb):
    nb.ok(
        "import numpy as np, threading\na = np.ones((400, 400)); n = 0\n"
        "def work():\n    while True: a @ a\nthreading.Thread(target=work, daemon=True).start()"
    )
    for _ in range(40):
        assert nb.ok("n += 1").shown == ""
    state = nb.crash().state
    kept = int(nb.value("n"))
    assert kept == 40 or f"In[{kept + 2}]" in state.partition("The effects of")[2]


def test_a_thread_busy_in_python_is_no_obstacle(nb):
    nb.ok("import threading; n = 0; threading.Thread(target=exec, args=['while True: pass', {}], daemon=True).start()")
    assert "were lost" not in nb.crash().state and nb.value("n") == "0"


def test_a_freeze_inside_the_fork_is_ended_by_the_watchdog(open_notebook):
    nb = open_notebook(recovery_seconds=1.5)
    nb.ok("x = 1")
    nb.ok("get_ipython().history_manager.db_output_cache_lock.acquire();")
    first, second = nb.send("x"), nb.send("x")
    assert "had not finished taking a snapshot after 3 s" in nb.wait(first).shown and "never" not in first.shown
    assert "In[2] were lost" in first.state
    assert first.reply["status"] == "error" and nb.wait(second).reply["status"] == "aborted"  # they may need In[2]
    assert nb.value("x") == "1"


def test_stop_during_a_snapshot_still_ends_run_all(nb):
    nb.ok("import os, signal")
    hook = nb.send("input(); from safe_torch.worker import fixups\n" + AT_SNAPSHOT)
    queued = nb.send("1")
    assert nb.wait_until(lambda: hook.prompt is not None)
    nb.client.input("")
    assert nb.wait(queued).reply["status"] == "aborted"


def test_no_snapshot_is_kept_that_would_hold_a_lock(nb):
    nb.ok(
        "import fcntl, mmap; f = open('lock', 'w+b', 0); f.write(b'x'); fcntl.flock(f, fcntl.LOCK_EX)\n"
        "m = mmap.mmap(f.fileno(), 1, access=mmap.ACCESS_COPY)"
    )
    assert "would keep" in nb.crash().state


def test_stop_reaches_a_cell_that_left_the_process_group(nb):
    nb.ok("import os, signal; os.setpgrp()")
    cell = nb.wait_for_text(nb.send("print('go', flush=True)\nwhile True: pass"), "go")
    nb.manager.interrupt_kernel()
    assert nb.wait(cell).ename == "KeyboardInterrupt"


def test_a_cell_that_fits_the_limit_is_not_stopped_for_the_snapshots_share(open_notebook):
    nb = open_notebook(memory_limit="600M")
    nb.ok("import time, numpy as np; a = np.ones(40 << 17)")
    nb.ok("a += 1; parts = []\nfor _ in range(45): parts.append(np.ones(10 << 17)); time.sleep(0.02)\ntime.sleep(0.3)")
