"""`%safe why` and `%safe repro`, in real kernels, on real crashes."""

import ast
import os
import shutil
import socket
import subprocess
import sys

import pytest

from driver import SEGFAULT, Notebook, eventually, is_alive
from safe_torch.rerun import confinement

pytestmark = pytest.mark.skipif(bool(confinement.obstacle()), reason="this system cannot confine a process")

SOURCE = """
#include <stdlib.h>
#include <stdio.h>
int total(int *rows, int count) { int sum = 0; while (count--) sum += rows[count] == 7 ? *(int *) 0 : 1; return sum; }
int mean(double *x, int count) { while (count--) if (x[count] != x[count]) return *(int *) 0; return 0; }
void stop(int code) { if (code) { fputs("STOP: bad mode\\n", stderr); exit(0); } }
"""


@pytest.fixture(scope="module")
def nb(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("why"))
    notebook.load_native(SOURCE)
    notebook.ok("import os, numpy as np\ndef total(a): return lib.total(a.ctypes, len(a))")
    notebook.ok("def stop(code=0): lib.stop(code)")
    yield notebook
    assert not list(notebook.reports.glob("errors-*"))
    notebook.close()


def why(nb, cell, options=""):
    assert nb.run(cell).reply["status"] == "error"
    return nb.ok(f"%safe why {options}", 150).text("stream")


def repro(nb, cell, name):
    assert nb.run(cell).reply["status"] == "error"
    return nb.ok(f"%safe repro {name}", 150).text("stream"), nb.folder / name


def cures(answer):
    return answer.partition("Cured by")[2].partition("Still fails")[0]


def test_with_no_failure_and_with_bad_arguments_the_answer_is_clear(nb):
    assert "cannot run" in nb.ok("%safe why").shown
    assert "'soon' is not a number of minutes" in nb.run("%safe why --minutes soon").shown
    assert "Use: %safe repro [--minutes N] [--unconfined] FOLDER" in nb.run("%safe repro").shown


def test_the_bad_row_is_found_and_its_cure_can_be_pasted(nb):
    nb.ok("rows = np.ones(5000, 'i4'); rows[4321] = 7; diary = 'private note'")
    answer = why(nb, "total(rows)")
    assert "fails on row 4321 alone, and passes without" in answer and "may change your results" in answer
    assert "garbage collector" in answer.partition("Still fails")[2]
    pasted = "\n".join(line[2:] for line in cures(answer).splitlines() if line.startswith("      "))
    assert nb.value(f"def cured(a):\n{pasted}\ncured(rows), int(rows[4321])") == "(4999, 7)"
    assert "row 4321" in nb.ok("%safe report --markdown").shown

    said = nb.ok("%safe repro bug", 150).text("stream")
    assert "fails alike" in said and "row 4321" in said and "libvictim.so" in said
    moved = shutil.move(nb.folder / "bug", nb.folder / "elsewhere")
    script = (moved / "repro.py").read_text()
    assert "np.array([7], dtype='int32')" in script and "private" not in script and "safe_torch" not in script
    assert "numpy==" in (moved / "versions.txt").read_text()
    assert subprocess.run([sys.executable, "repro.py"], cwd=moved).returncode == -11
    assert "overwrites nothing" in nb.run("%safe repro elsewhere").shown and (moved / "repro.py").read_text() == script


def test_an_input_that_is_an_expression_is_changed_under_a_timing_magic(nb):
    nb.ok("table = {'x': np.array([1.0, np.nan])}")
    nb.ok("call = lambda x: lib.mean(x.ctypes, len(x))")
    answer = why(nb, "%%time\nfor _ in range(2):\n    call(table['x'] * 2)")
    assert "call(np.nan_to_num(table['x'] * 2, posinf=0, neginf=0))" in cures(answer)


def test_a_native_exit_is_cured_by_leaving_out_an_option_that_was_given_earlier(nb):
    answer = why(nb, "import functools\nrun = functools.partial(lambda code=0: lib.stop(code), code=3)\nrun()")
    assert "functools.partial(lambda code=0: lib.stop(code))" in cures(answer)


def test_a_failure_that_has_gone_gets_no_cure(nb):
    nb.ok("def once(): os.path.exists('flag') or ctypes.string_at(0)")
    nb.run("once()")
    (nb.folder / "flag").touch()
    answer = nb.ok("%safe why", 150).text("stream")
    assert "did not fail again" in answer and "race" in answer and "Cured by" not in answer
    said = nb.ok("%safe repro gone", 150).text("stream")
    assert "did not fail again" in said and "fails alike" not in said


def test_a_failure_by_chance_gets_no_cure(nb):
    nb.ok("def toss(a=0, b=0, c=0): os.urandom(1)[0] < 128 and ctypes.string_at(0)")
    nb.run("while True: toss()")
    answer = nb.ok("%safe why", 150).text("stream")
    assert "now and then" in answer or "Still fails" in answer
    assert "Cured by" not in answer


def test_reruns_reach_no_file_no_open_handle_and_no_server(nb):
    with socket.create_server(("127.0.0.1", 0)) as server:
        nb.ok(f"""
import contextlib, socket
log = open('log', 'w', buffering=1)
def export():
    log.write('line\\n')
    with contextlib.suppress(OSError): print('row', file=open('out.csv', 'a'), flush=True)
    with contextlib.suppress(OSError): socket.create_connection({server.getsockname()}).close()
    {SEGFAULT}""")
        nb.run("export()")
        server.accept()[0].close()
        before = [(nb.folder / name).read_text() for name in ("log", "out.csv")]
        answer = nb.ok("%safe why", 150).text("stream")
        assert "the call round it: failed in" in answer, answer
        assert [(nb.folder / name).read_text() for name in ("log", "out.csv")] == before
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_where_nothing_confines_it_refuses_and_names_the_flag(nb):
    nb.ok("from safe_torch.rerun import confinement as c; real, c._landlock_version = c._landlock_version, int")
    try:
        refusal = why(nb, "stop(code=1)")
        assert "no Landlock" in refusal and "--unconfined" in refusal and "fails alike" not in refusal
        assert "fails alike" in nb.ok("%safe why --unconfined", 150).shown
    finally:
        nb.ok("c._landlock_version = real")


def test_a_script_holds_no_secret(nb):
    token = "hf_" + "aB3" * 12
    nb.ok(f"os.environ['HF_TOKEN'] = {token!r}; options = {{'password': 'hunter22', 'url': 'x/{token}'}}")
    said, folder = repro(nb, "ctypes.string_at(len(options) - 2)", "masked")
    kept = b"".join(path.read_bytes() for path in folder.iterdir())
    assert "fails alike" in said and "Secrets" in said and token.encode() not in kept and b"hunter22" not in kept
    ast.parse((folder / "repro.py").read_text())


def test_what_saving_loses_is_made_again_by_the_notebooks_own_statements(nb):
    nb.ok("import mmap; unrelated = 'private note'")
    nb.ok("page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ); view = np.frombuffer(page, 'u1')[1:]")
    nb.ok("address = view.ctypes.data")
    said, folder = repro(nb, "ctypes.memset(address + 0, 0, 1 if view.base is not None else 0)", "sliced")
    assert "fails alike" in said and "private" not in (folder / "repro.py").read_text()
    assert subprocess.run([sys.executable, "repro.py"], cwd=folder).returncode == -11


def test_a_wait_that_stop_ended_is_worked_out_and_stop_gives_what_there_is(nb):
    nb.ok("import time; fetch = lambda wait=False: time.sleep(999 * wait)")
    stuck = nb.send_and_await_sleep("print('go'); fetch(wait=True)")
    nb.manager.interrupt_kernel()
    assert nb.wait(stuck).ename == "KeyboardInterrupt"
    assert "`wait` left out" in cures(nb.ok("%safe why --minutes 0.4", 150).text("stream"))

    worker = nb.worker()
    asked = nb.wait_for_text(nb.send("%safe why --minutes 20"), "the control")
    reruns = eventually(worker.children)
    nb.manager.interrupt_kernel()
    assert nb.wait(asked).reply["status"] == "ok" and "it was stopped" in asked.shown and not asked.displays_left
    assert not any(map(is_alive, reruns))


def test_a_failure_that_left_no_copy_is_rerun_from_its_report(nb):
    nb.ok("def risky(x): np.isnan(x).any() and os.kill(os.getpid(), 9)")
    answer = why(nb, "batch = np.array([1, np.nan, 2])\nrisky(batch)")
    assert "batch = np.nan_to_num(batch" in cures(answer) and "row 1 alone" in answer


def test_a_rerun_stays_under_the_memory_limit(open_notebook):
    nb = open_notebook(memory_limit="500M")
    nb.ok("""
import ctypes, os, time
def grow():
    os.path.exists('flag') or ctypes.string_at(0)
    return [(os.urandom(1) * 2**22, time.sleep(0.01)) for _ in range(200)]""")
    nb.run("grow()")
    (nb.folder / "flag").touch()
    pid = nb.value("os.getpid()")
    assert "stopped near the memory limit" in nb.ok("%safe why --minutes 0.5", 150).shown
    assert nb.value("os.getpid()") == pid and os.path.exists(f"/proc/{pid}")
