"""Every death becomes a decoded error, and the kernel goes on."""

import stat
import subprocess
import sys

import nbformat
import pytest

from driver import BAD_FREE, SEGFAULT, eventually, kernel_environment

VICTIMS = r"""
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <fcntl.h>
#include <unistd.h>
int read_null(void) { return *(int *volatile)0; }
int write_wild(void) { *(volatile int *)0x4141414141414141 = 1; }
int call_null(void) { int (*volatile target)(void) = 0; return target() + 1; }
int call_data(void) { int (*volatile target)(void) = malloc(64); return target() + 1; }
int divide(void) { volatile int one = 1, zero = 0; return one / zero; }
int trap(void) { __builtin_trap(); }
int give_up(void) { fputs("matrix is not square\n", stderr); abort(); }
int recurse(void) { volatile char pad[200]; return recurse() + pad[0]; }
int leave(void) { printf("bad input"); exit(3); }
int read_truncated(void) {
    int file = open("data.bin", O_RDWR | O_CREAT, 0600);
    return *(volatile char *)mmap(0, 4096, PROT_READ, MAP_SHARED, file, 0);
}
static void *start(void *function) { ((int (*)(void))function)(); }
int in_thread(void) { pthread_t thread; pthread_create(&thread, 0, start, read_null); pthread_join(thread, 0); }
"""


@pytest.fixture(scope="module")
def victim(veteran):
    veteran.load_native(VICTIMS)
    return veteran


@pytest.mark.parametrize(
    ("function", "ename", "expected"),
    [
        ("read_null", "NativeCrash", ["segmentation fault (SIGSEGV)", "read from 0x0, a null pointer"]),
        ("write_wild", "NativeCrash", ["SIGSEGV", "wild address"]),
        ("call_null", "NativeCrash", ["jumped to 0x0", "call_null\n"]),
        ("call_data", "NativeCrash", ["jumped to 0x", "call_data\n", "invalid address"]),
        ("divide", "NativeCrash", ["SIGFPE"]),
        ("trap", "NativeCrash", ["SIGILL"]),
        ("give_up", "NativeCrash", ["SIGABRT", "matrix is not square"]),
        ("recurse", "NativeCrash", ["stack overflow", "more frames"]),
        ("read_truncated", "NativeCrash", ["SIGBUS", "data.bin"]),
        ("in_thread", "NativeCrash", ["read_null"]),
        ("leave", "NativeExit", ["status 3", "bad input"]),
    ],
)
def test_a_death_is_decoded(victim, function, ename, expected):
    cell = victim.run(f"kept = 0\nlib.{function}()")
    assert cell.ename == ename
    for text in [f"Cell In[{cell.reply['execution_count']}], line 2", "libvictim.so", function, *expected]:
        assert text in cell.report
    assert "Missing" not in cell.report and "_PyEval" not in cell.report and "ipykernel" not in cell.report
    assert cell.reply["traceback"] == cell.of_kind("error")[0]["content"]["traceback"]
    assert len(cell.report.splitlines()) <= 40
    assert victim.value("6 * 7") == "42"


def test_a_return_to_a_bad_address_is_given_no_false_caller(nb):
    nb.load_native('void innocent(void) {}\nvoid smash(void) { asm("push %0; push $0; ret" : : "r"(innocent + 1)); }')
    report = nb.run("lib.smash()").report
    assert "jumped to 0x0" in report and "innocent" not in report


def test_torch_frames_are_named_with_their_package(nb):
    pytest.importorskip("torch")
    nb.ok("import torch")
    report = nb.run("torch.sparse_coo_tensor([[10**12]], [1.], (4,)).to_dense()").report
    assert "in torch 2." in report and "libtorch_cpu.so" in report and "at::native::add_dense_sparse" in report


def test_an_uncaught_cpp_exception_is_demangled(nb):
    source = '#include <stdexcept>\nnamespace io { void load() { throw std::range_error("row 7"); } }\n'
    nb.load_native(source + 'extern "C" void run() { io::load(); }', language="cpp")
    report = nb.run("lib.run()").report
    assert "io::load()" in report and "row 7" in report


def test_a_stack_overflow_in_a_python_thread_has_a_stack(nb):
    nb.load_native(VICTIMS)
    report = nb.run(
        "import threading\nt = threading.Thread(target=lib.recurse, name='deep'); t.start(); t.join()"
    ).report
    assert "stack overflow" in report and '"deep"' in report and "recurse" in report


@pytest.mark.parametrize(
    ("code", "expected"), [("os.kill(os.getpid(), 9)", "killed (SIGKILL)"), ("os._exit(7)", "status 7")]
)
def test_a_death_without_a_stack_still_has_a_line(nb, code, expected):
    report = nb.run(f"import os\n{code}\nlater = 1").report
    assert expected in report and "Cell In[1], line 2" in report and "Missing: the stack" in report


def test_glibcs_last_words_are_found_when_stderr_is_redirected(nb):
    report = nb.run(f"import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n{BAD_FREE}").report
    assert "free(): invalid pointer" in report


@pytest.mark.parametrize(
    ("code", "place"),
    [
        (f"\n\nx = 1\n{SEGFAULT}", "Cell In[2], line 4"),
        (f"%%time\nx = 1\n{SEGFAULT}", "Cell In[2], line 3"),
        (f"%%capture\n\nx = 1\n{SEGFAULT}", "Cell In[2], line 4"),
        ("x = 1\nfail()", "Cell In[1], line 2, in fail"),
        (f"import asyncio\nawait asyncio.sleep(0)\n{SEGFAULT}", "Cell In[2], line 3"),
    ],
    ids=["blank lines", "cell magic", "capture", "earlier cell", "await"],
)
def test_the_line_is_the_one_that_the_editor_shows(nb, code, place):
    nb.ok(f"def fail():\n    {SEGFAULT}")
    assert place in nb.run(code).report


def test_different_lines_that_crash_in_libc_are_not_called_one_failure(nb):
    nb.crash()
    assert "same failure" not in nb.run("ctypes = __import__('ctypes'); ctypes.string_at(8)").shown
    assert "same failure" in nb.crash().shown


def test_output_before_a_crash_arrives_once_and_in_order(nb):
    cell = nb.crash("import os; print('a'); os.write(1, b'b\\n'); display('c'); print('d', end='')")
    assert cell.text("stream", "display_data").startswith("a\nb\n'c'd")
    assert len(cell.of_kind("execute_input")) == 1


def test_run_all_stops_and_counting_goes_on(nb):
    crashing = nb.send(f"input(); {SEGFAULT}")
    queued, completion = nb.send("ran = 1"), nb.request("complete_request", {"code": "zi", "cursor_pos": 2})
    assert nb.wait_until(lambda: crashing.prompt is not None)
    nb.client.input("")
    assert nb.wait(queued).reply["status"] == "aborted"
    assert nb.wait(completion).reply["matches"] == ["zip"]
    after = nb.ok("assert 'ran' not in dir(); In[1][:7]")
    assert (after.reply["execution_count"], after.text("execute_result")) == (2, "'input()'")


def test_queued_cells_run_once_when_errors_do_not_stop_them(nb):
    nb.ok("n = 0")
    cells = [nb.send(code, stop_on_error=False) for code in ("n += 1", SEGFAULT, "n += 10", SEGFAULT, "n")]
    assert nb.wait(cells[-1]).text("execute_result") == "11"


def test_the_front_end_sees_one_unbroken_kernel(nb):
    nb.crash()
    nb.ok("1")
    assert len({message["header"]["session"] for message in nb.iopub}) == 1
    assert {message["content"].get("execution_state") for message in nb.iopub} <= {"busy", "idle", None}


def test_a_crash_between_cells_is_shown_once_in_the_next(nb):
    nb.ok(
        "import ctypes, os, threading; os.mkfifo('go'); x = 1\n"
        "threading.Thread(target=lambda: (open('go').read(), ctypes.string_at(0))).start()"
    )
    nb.snapshot()
    (nb.folder / "go").write_text("")
    assert eventually(nb.saved_reports)
    cell = nb.ok("x")
    assert "between cells" in cell.shown and "SIGSEGV" in cell.shown and cell.text("execute_result") == "1"
    assert "SIGSEGV" not in nb.ok("x").shown


def test_a_timer_that_crashes_does_not_crash_every_rollback(nb):
    nb.ok("import asyncio, ctypes; x = 1; asyncio.get_running_loop().call_later(0.5, ctypes.string_at, 0)")
    assert eventually(nb.saved_reports)
    assert "asyncio tasks and timers" in nb.ok("await asyncio.sleep(1)").shown
    assert (nb.value("x"), len(nb.saved_reports())) == ("1", 1)


def test_a_crash_during_completion_is_answered(nb):
    nb.ok(f"class Bad:\n    def __dir__(self): {SEGFAULT}\nbad = Bad()\n%config Completer.use_jedi = False")
    assert nb.ask("complete_request", {"code": "bad.", "cursor_pos": 4})["matches"] == []
    assert "tab completion" in nb.ok("1").shown


def test_a_crash_in_a_widget_callback(nb):
    comm_id = nb.ok(
        f"import ipywidgets\ndef clicked(_): {SEGFAULT}\n"
        "button = ipywidgets.Button(); button.on_click(clicked); print(button.model_id, end='')"
    ).text("stream")
    subshell = nb.ask("create_subshell_request", channel="control")["subshell_id"]
    data = {"method": "custom", "content": {"event": "click"}}
    click = nb.request("comm_msg", {"comm_id": comm_id, "data": data}, subshell_id=subshell)
    assert nb.wait_until(lambda: click.idle)
    shown = nb.ok("1").shown
    assert "widget's callback" in shown and "Cell In[1], line 2" in shown
    assert len(nb.saved_reports()) == 1


def test_a_crash_during_input_releases_the_front_end(nb):
    worker = nb.worker().pid
    cell = nb.send("input()")
    assert nb.wait_until(lambda: cell.prompt is not None)
    next(process for process in nb.family() if process.pid == worker).kill()
    assert nb.wait(cell).ename == "NativeCrash" and cell.of_kind("shutdown_reply")
    assert not nb.crash().of_kind("shutdown_reply")


def test_a_crash_is_caught_after_user_code_turns_faulthandler_off(nb):
    assert "SIGSEGV" in nb.crash("import faulthandler; faulthandler.disable()").report


def test_report_files_are_private_bounded_and_hold_no_values(open_notebook):
    nb = open_notebook(max_reports=2, env={"API_TOKEN": "hunter2"})
    nb.ok("secret = 'swordfish'")
    for _ in range(3):
        nb.crash("len(secret)")
    paths = list(nb.reports.iterdir())
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o600]
    assert not any(word in path.read_text() for path in paths for word in ("hunter2", "swordfish"))
    assert [report["cell"] for report in nb.saved_reports()] == [3, 4]


def test_the_programs_text_stays_text(nb):
    cell = nb.crash(r"import os; os.write(2, b'error <img src=x> \x1b]0;title\x07 \xff\x00\n')")
    html = cell.of_kind("display_data")[-1]["content"]["data"]["text/html"]
    assert "<img" not in html and "&lt;img" in html
    assert "<img src=x>" in cell.report and not set("\x1b\x07\x00") & set(cell.report)


@pytest.mark.parametrize("tool", ["nbconvert", "papermill"])
def test_batch_tools_fail_with_the_report(tool, tmp_path):
    pytest.importorskip(tool)
    cells = [nbformat.v4.new_code_cell(code) for code in (SEGFAULT, "open('ran', 'w')")]
    spec = {"name": "safe-torch", "display_name": "Safe Torch", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), tmp_path / "in.ipynb")
    arguments = ["--to=notebook", "--execute", "in.ipynb"] if tool == "nbconvert" else ["in.ipynb", "out.ipynb"]
    command = [sys.executable, "-m", tool, *arguments]
    run = subprocess.run(command, cwd=tmp_path, env=kernel_environment(tmp_path), capture_output=True, text=True)
    assert run.returncode and "segmentation fault (SIGSEGV)" in run.stderr and "Cell In[1], line 1" in run.stderr
    assert not (tmp_path / "ran").exists()
