"""`isolated` in a cell, under our kernel and the stock one."""

import os
import re
import subprocess
import sys

import nbformat
import psutil
import pytest

from driver import ROOT, Notebook, kernel_environment


@pytest.fixture(scope="module", params=["safe-torch", "python3"])
def either(request, tmp_path_factory):
    nb = Notebook(tmp_path_factory.mktemp("isolated"), kernel=request.param)
    nb.ok("import ctypes, os, sys, time; from safe_torch import Failure, isolated")
    yield nb
    nb.close()


def test_text_shows_while_the_call_runs_and_one_stop_ends_it(either):
    cell = either.send("isolated(lambda: print(os.getpid(), 'go') or ctypes.PyDLL(None).sleep(999))()")
    child = int(either.wait_for_text(cell, "go").shown.split()[0])
    either.manager.interrupt_kernel()
    assert either.wait(cell).ename == "KeyboardInterrupt" and not psutil.pid_exists(child)


@pytest.mark.parametrize("fresh", [False, True])
def test_prints_displays_and_widgets_arrive_in_order(either, fresh):
    pytest.importorskip("ipywidgets")
    either.ok(
        "def show():\n    import ipywidgets\n    print('one'); display('two', display_id=True).update('three')\n"
        "    bar = ipywidgets.IntProgress(); display(bar); bar.value = 41; print('four', file=sys.stderr)"
    )
    cell = either.ok(f"print('zero'); isolated(show, fresh={fresh})(); sys.stderr.flush(); display('five')")
    assert re.findall(r"zero|one|two|three|IntProgress|four|five", cell.shown) == [
        *("zero", "one", "two", "three", "IntProgress", "four", "five")
    ]
    (view,) = (data for each in cell.of_kind("display_data") if len(data := each["content"]["data"]) > 1)
    model = view["application/vnd.jupyter.widget-view+json"]["model_id"]
    said = [each["content"] for each in cell.of_kind("comm_open", "comm_msg") if each["content"]["comm_id"] == model]
    assert said[0]["target_name"] == "jupyter.widget" and said[-1]["data"]["state"] == {"value": 41}


def test_capture_holds_the_calls_output(either):
    assert not either.ok("%%capture held\nisolated(lambda: print('text') or display('rich'))()").shown
    assert either.value("held.stdout, len(held.outputs)") == "('text\\n', 1)"


def test_an_uncaught_failure_is_shown_once_as_a_report_and_undoes_nothing(either):
    either.ok("def bad(width):\n    ctypes.string_at(0)")
    cell = either.run("kept = 1\nfor width in [64]: isolated(bad)(width)")
    assert cell.ename == "Failure" and cell.shown.count("NativeCrash") == 1 and "Traceback" not in cell.shown
    assert all(word in cell.report for word in ("Cell In[", "ctypes.string_at(0)", "width = 64", "Cause"))
    assert either.value("kept") == "1" and not either.saved_reports()


def test_an_exception_shows_the_cells_lines_and_input_is_refused(either):
    either.ok("def look_up(key):\n    return {}[key]")
    cell = either.run("isolated(look_up)('a')")
    assert cell.ename == "KeyError" and "{}[key]" in cell.report
    assert either.run("isolated(lambda: input())()").ename == "EOFError"


def test_a_thread_calls_while_snapshots_are_taken(nb):
    nb.ok("import threading, safe_torch; results = []; call = safe_torch.isolated(abs)")
    nb.ok("thread = threading.Thread(target=lambda: results.extend(map(call, range(-25, 0)))); thread.start()")
    while nb.value("thread.is_alive()") == "True":
        pass
    nb.crash()
    assert nb.value("results == list(range(25, 0, -1)), call(-1)") == "(True, 1)"
    nb.ok("@safe_torch.isolated\ndef double(x): return 2 * x"), nb.ok("%safe refresh")
    assert nb.value("double(call(-2))") == "4"


def test_a_call_that_fills_the_memory_limit_costs_only_itself(open_notebook):
    nb = open_notebook(memory_limit="400M")
    nb.ok("import safe_torch, time\ndef grow(): return [time.sleep(0.02) or b'x' * 2**24 for _ in range(60)]")
    cell = nb.run("kept = 1; safe_torch.isolated(grow)()")
    assert cell.ename == "Failure" and "killed to stay within" in cell.shown and nb.value("kept") == "1"


def test_the_manuals_examples_run_under_papermill(tmp_path):
    pytest.importorskip("papermill")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)
    before = """
import ctypes, pathlib
configs, paths = [8, 16, 32], [pathlib.Path(name) for name in ("a.png", "bad.png", "c.png")]
def train(config): return ctypes.string_at(0) if config == 16 else 1 / config
def read_image(path): return ctypes.string_at(0) if path.stem == "bad" else path.stem
"""
    after = "assert (results, list(failed), images) == ({8: 1 / 8, 32: 1 / 32}, [16], ['a', 'c'])"
    cells = [nbformat.v4.new_code_cell(source) for source in (before, *examples[:2], after)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "sweep.ipynb")
    command = [sys.executable, "-m", "papermill", "-k", "safe-torch", "-l", "python", "sweep.ipynb", "out.ipynb"]
    result = subprocess.run(command, cwd=tmp_path, env=kernel_environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == os.EX_OK, result.stderr
    assert "skipping bad.png: NativeCrash" in (tmp_path / "out.ipynb").read_text()
