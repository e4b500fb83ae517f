"""When a part of the protection fails, the rest works, and the report says what is missing."""

import ctypes
import json
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from driver import SEGFAULT, Notebook, eventually, hiding_signal_masks, is_alive, kernel_environment

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86-64 system call numbers")
PTRACE, PROCESS_VM_READV = 101, 310


def denying(*calls):
    """A seccomp filter for the kernel alone, like a container's."""

    def install():
        load_number, jump_if_equal, give, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50001
        program = [(load_number, 0, 0, 0)]
        for call in calls:
            program += [(jump_if_equal, 0, 1, call), (give, 0, 0, refuse)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in [*program, (give, 0, 0, allow)]))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == 0
        assert prctl(22, 2, struct.pack("HP", len(program) + 1, ctypes.addressof(code))) == 0

    return {"preexec_fn": install}


@on_x86
@pytest.mark.parametrize("calls", [[PTRACE], [PTRACE, PROCESS_VM_READV]], ids=["ptrace", "ptrace and readv"])
def test_ptrace_denied(open_notebook, calls):
    nb = open_notebook(launch=denying(*calls))
    nb.ok("x = 1")
    report = nb.crash().report
    for text in ("SIGSEGV", "Cell In[2], line 1", "strlen", "a null pointer", "ptrace is not permitted"):
        assert text in report
    assert nb.value("x") == "1"


@pytest.mark.parametrize(
    ("body", "expected"), [("import os; os.abort()", "SIGABRT"), ("import signal; signal.pause()", "more than 3 s")]
)
def test_the_unwinder_fails(open_notebook, tmp_path, body, expected):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/sitecustomize.py").write_text(
        f"import sys\nif 'safe_torch.evidence.unwinder' in sys.orig_argv and 'attach' in sys.orig_argv[-1]:\n    {body}"
    )
    nb = open_notebook(env={"PYTHONPATH": str(tmp_path / "broken")}, unwind_seconds=3)
    nb.ok("x = 1")
    report = nb.crash().report
    assert "the unwinder failed" in report and expected in report
    assert "Cell In[2], line 1" in report and "a null pointer" in report
    assert nb.value("x") == "1"
    assert eventually(lambda: len(nb.family()) == 3)


def test_where_signal_masks_are_hidden_a_crash_is_not_parked(open_notebook, tmp_path):
    nb = open_notebook(env=hiding_signal_masks(tmp_path))
    nb.ok("x = 1")
    report = nb.crash().shown
    for text in ("SIGSEGV", "Cell In[2], line 1", "this system cannot show a crashed thread"):
        assert text in report
    assert nb.value("x") == "1"
    assert nb.run("import ctypes; ctypes.CDLL(None).exit(3)").ename == "NativeExit"
    child = "import multiprocessing, os; p = multiprocessing.get_context('fork').Process(target=os.abort)"
    assert nb.value(f"{child}; p.start(); p.join(); p.exitcode") == "-6"


def test_without_proc(open_notebook):
    nb = open_notebook(use_proc=False)
    nb.ok("x = 1")
    cell = nb.crash("print('before')")
    for text in ("before", "SIGSEGV", "Cell In[2], line 2", "need Linux's /proc", "all variables were lost"):
        assert text in cell.shown
    assert nb.run("x").ename == "NameError"
    assert "status 4" in nb.run("import ctypes; ctypes.CDLL(None).exit(4)").report
    assert "Not protected" in nb.ok("%safe status").shown


def test_as_an_ordinary_user():
    if os.geteuid():
        pytest.skip("every other test already runs as an ordinary user")
    setpriv = shutil.which("setpriv")
    if not setpriv:
        pytest.skip("setpriv is not installed")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        # The one capability lets that user read this Python, wherever it is installed.
        drop = ["--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=+dac_read_search"]
        argv = [setpriv, *drop, "--ambient-caps=+dac_read_search", sys.executable, "-m", "safe_torch"]
        spec = folder / "kernels/ordinary/kernel.json"
        spec.parent.mkdir(parents=True)
        spec.write_text(json.dumps({"argv": [*argv, "-f", "{connection_file}"], "display_name": "", "language": ""}))
        nb = Notebook(folder, kernel="ordinary", env={"HOME": name})
        try:
            assert nb.value("import os; x = 1; os.geteuid()") == "65534"
            report = nb.crash().report
            assert "strlen" in report and "Missing" not in report
            assert nb.value("x") == "1"
        finally:
            nb.close()


def test_an_unwritable_report_dir(open_notebook, tmp_path):
    (tmp_path / "file").touch()
    nb = open_notebook(report_dir=tmp_path / "file/reports")
    report = nb.crash().report
    assert "SIGSEGV" in report and "could not be saved" in report


def test_a_very_long_temp_path(open_notebook, tmp_path):
    deep = tmp_path / ("t" * 200)
    deep.mkdir()
    nb = open_notebook(env={"TMPDIR": str(deep)})
    nb.ok("x = 1")
    nb.crash()
    assert nb.value("x") == "1"


@pytest.mark.parametrize(
    ("startup", "expected"),
    [(SEGFAULT, "SIGSEGV"), ("import os; os.write(2, b'no licence'); os._exit(5)", "no licence")],
)
def test_a_worker_that_dies_at_start_up(open_notebook, tmp_path, startup, expected):
    script = tmp_path / "ipython/profile_default/startup/boom.py"
    script.parent.mkdir(parents=True)
    script.write_text(f"with open('starts', 'a') as starts: starts.write('.')\n{startup}")
    nb = open_notebook()
    first, second = nb.send("1"), nb.send("2")
    assert expected in nb.wait(first).report and "while Python was starting" in first.report
    assert nb.wait(second).reply["status"] == "aborted"
    assert nb.ask("complete_request", {"code": "", "cursor_pos": 0})["status"] == "error"
    assert (tmp_path / "starts").read_text() == ".."
    script.unlink()
    assert nb.value("6 * 7") == "42"


def test_bad_messages_are_ignored(nb):
    session, socket = nb.client.session, nb.client.shell_channel.socket
    forged = session.serialize(session.msg("execute_request", {"code": "forged = 1"}))
    forged[1] = b"0" * 64
    repeated = session.serialize(session.msg("execute_request", {"code": "n = globals().get('n', 0) + 1"}))
    signed = [[b"<IDS|MSG>", session.sign(parts), *parts] for parts in ([b"{}"] * 4, [b"[", b"1", b"2", b"\xff"])]
    for frames in ([b"junk"], [b"<IDS|MSG>"], forged, repeated, repeated, *signed):
        socket.send_multipart(frames)
    nb.request("execute_request", {"no": "code"})
    nb.request("unheard_of_request")
    assert nb.value("'forged' in dir(), n") == "(False, 1)"
    nb.crash()
    assert nb.value("n") == "1"


def test_bad_settings_are_named_and_the_kernel_runs(open_notebook, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/safe_torch_config.json").write_text('{"SafeTorch": {"snapshots": false, "stal_seconds": 1}}')
    nb = open_notebook(memory_limit="plenty")
    shown = nb.ok("%safe status").shown
    assert "memory_limit='plenty'" in shown and "Did you mean stall_seconds?" in shown and "turned off" in shown
    assert "bad setting" not in nb.ok("1").shown


def test_the_worker_listens_on_nothing_that_others_can_reach(open_notebook, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    nb = open_notebook(env={"TMPDIR": str(scratch)})
    nb.crash()
    worker = nb.worker()
    assert not worker.net_connections("inet")
    addresses = {connection.laddr for connection in worker.net_connections("unix")} - {""}
    assert addresses and not any(address.startswith("@") or os.path.exists(address) for address in addresses)


@pytest.mark.parametrize("end", ["shutdown", "kill", "kill while parked"])
def test_nothing_outlives_the_kernel(open_notebook, tmp_path_factory, end):
    scratch = tmp_path_factory.mktemp("t")
    nb = open_notebook(env={"TMPDIR": str(scratch)})
    nb.ok("import subprocess; earlier = subprocess.Popen(['sleep', '600'])")
    nb.crash()
    nb.ok("later = subprocess.Popen(['sleep', '600'])")
    assert eventually(lambda: len(nb.family()) == 5)
    if end == "shutdown":
        nb.manager.shutdown_kernel()
    else:
        if end == "kill while parked":
            nb.wait_for_text(nb.send(f"print('go', flush=True); {SEGFAULT}"), "go")
            nb.family()
        nb.process.kill()
    assert eventually(lambda: not nb.family())
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("order", ["sorted", "reversed"])
def test_the_group_is_killed_in_whichever_order_descriptors_close(order):
    program = (
        "import os, subprocess; from safe_torch.base import linux\n"
        "linux.kill_group_when_we_end(); print(subprocess.Popen(['sleep', '30']).pid); input()\n"
        f"for number in {order}(range(3, 64)): os.closerange(number, number + 1)"
    )
    with psutil.Popen([sys.executable, "-u", "-c", program], stdin=-1, stdout=-1, start_new_session=True) as leader:
        child = psutil.Process(int(leader.stdout.readline()))
        leader.stdin.write(b"\n")
    assert eventually(lambda: not is_alive(child))


def test_the_kernel_ends_with_jupyter(tmp_path):
    start = f"import pathlib, driver; print(driver.Notebook(pathlib.Path({str(tmp_path)!r})).process.pid); input()"
    options = {"stdin": -1, "stdout": -1, "cwd": Path(__file__).parents[1]}
    with psutil.Popen([sys.executable, "-u", "-c", start], **options) as jupyter:
        supervisor = psutil.Process(int(jupyter.stdout.readline()))
        family = [supervisor, *supervisor.children(recursive=True)]
        jupyter.kill()
    assert eventually(lambda: not any(map(is_alive, family)))


def test_the_kernel_ends_if_jupyter_went_while_it_was_starting(tmp_path):
    command = f"JPY_PARENT_PID=$$ {sys.executable} -m safe_torch -f {tmp_path}/kernel.json >/dev/null & echo $!"
    jupyter = subprocess.run(command, shell=True, stdout=-1, env=kernel_environment(tmp_path), start_new_session=True)
    supervisor = psutil.Process(int(jupyter.stdout))
    try:
        if supervisor.ppid() != 1:
            pytest.skip("orphans here do not pass to init")
        assert eventually(lambda: not is_alive(supervisor))
    finally:
        if is_alive(supervisor):
            supervisor.terminate()
