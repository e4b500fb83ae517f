"""A parent examines its child with no kernel and no event loop."""

import contextlib
import ctypes
import os
import platform
import shutil
import signal
import subprocess
import threading
import warnings
from pathlib import Path

import psutil
import pytest

from driver import eventually
from safe_torch.base.words import plain
from safe_torch.examine import faults, locks, requests
from safe_torch.examine.guarded import Watch
from safe_torch.report import json_format, text

pytestmark = pytest.mark.skipif(platform.machine() not in requests.CODE, reason="no failed process is copied here")
libc = ctypes.CDLL(None)


@contextlib.contextmanager
def child(fail):
    def work(items):
        for number, item in enumerate(items):
            if number == 2:
                fail(item)

    faults.prepare()
    before = set(psutil.Process().children())
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # pytest has one due
            faults.arm_guarded(os.open(os.devnull, os.O_WRONLY))
            work(["a", "b", "culprit"])
        finally:
            os._exit(0)
    try:
        yield Watch(pid)
    finally:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    assert set(psutil.Process().children()) <= before


def free_twice(_):
    """Large enough that glibc aborts with its arena locked, which it takes only once there has been a thread."""
    threading.Thread(target=threading.Event().wait).start()
    libc.malloc.restype = ctypes.c_void_p
    block, _guard = (ctypes.c_void_p(libc.malloc(50_000)) for _ in range(2))
    libc.free(block), libc.free(block)


def relock(_):
    mutex = ctypes.create_string_buffer(48)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (lambda _: ctypes.string_at(0), "segmentation fault"),
        (free_twice, "double free"),
        (lambda _: libc.exit(3), "exited with status 3"),
        (relock, "a mutex that it holds itself"),
        (lambda _: threading.Event().wait(), "waits for a lock"),
    ],
    ids=["crash", "heap", "exit", "deadlock", "nobody to wake it"],
)
def test_a_failure_is_noticed_and_described(fail, expected):
    with child(fail) as watch:
        assert eventually(watch.look)
        incident = watch.examine()
    report = "\n".join(map(plain, text.render(incident, with_values=True)))
    assert expected in report and "In work: number = 2, item = 'culprit'" in report
    assert "'culprit'" not in json_format.to_json(incident) + "".join(text.render(incident))


def test_a_child_that_ran_out_of_time_is_held_where_it_is():
    heard, told = os.pipe()
    with child(lambda _: (os.write(told, b"!"), ctypes.PyDLL(None).sleep(600))) as watch:
        os.read(heard, 1)
        assert eventually(lambda: psutil.Process(watch.pid).status() == "sleeping") and not watch.look()
        report = "\n".join(map(plain, text.render(watch.examine(timeout=1), with_values=True)))
    os.close(heard), os.close(told)
    assert "Timeout: the call was ended after 1 s" in report and "sleep" in report and "'culprit'" in report


def test_a_child_that_was_killed_has_only_its_status():
    with child(lambda _: os.kill(os.getpid(), signal.SIGKILL)) as watch:
        incident = watch.ended(os.waitpid(watch.pid, 0)[1])
    assert incident.signal == "SIGKILL" and "at once" in incident.gaps[0]


def test_the_locks_of_glibc_are_found():
    main, next_at = locks.ring_of_arenas()
    ring = [main]
    while (following := ctypes.c_uint64.from_address(ring[-1] + next_at).value) != main and len(ring) < 999:
        ring.append(following)
    assert following == main and len(locks.of_the_loader()) in (2, 3)


@pytest.mark.parametrize("machine", requests.CODE)
def test_the_machine_code_is_that_of_its_source(tmp_path, machine):
    prefix = "" if machine == platform.machine() else f"{machine}-linux-gnu-"
    if prefix and not shutil.which(f"{prefix}as"):
        pytest.skip("`make test-vm` checks it in that guest")
    source = Path(requests.__file__).with_name(f"requests_{machine}.s")
    subprocess.run([f"{prefix}as", source, "-o", tmp_path / "o"], check=True)
    subprocess.run([f"{prefix}objcopy", "-O", "binary", "-j", ".text", tmp_path / "o", tmp_path / "code"], check=True)
    assert (tmp_path / "code").read_bytes() == requests.CODE[machine]
