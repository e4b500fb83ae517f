"""The notebooks that we ship do what their text says."""

import re
import shutil

import nbformat
import pytest

from driver import ROOT, eventually, require


def code_cells(name):
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    return {cell.id: cell for cell in notebook.cells if cell.cell_type == "code"}


def execute(nb, cell):
    """A cell that batch runs skip is one that waits for the user."""
    tags = cell.metadata.get("tags", [])
    if cell.source == "%debug":
        return nb.converse(cell.source, "p label", "q")
    result = run_and_force(nb, cell.source) if "skip-execution" in tags else nb.run(cell.source, 120)
    assert (result.reply["status"] == "error") == ("raises-exception" in tags), f"{cell.id}:\n{result.shown}"
    return result


def run_and_force(nb, code):
    worker = nb.worker()
    before = worker.cpu_times().user
    result = nb.send(code)
    assert eventually(lambda: worker.cpu_times().user > before + 1, 60), "it never got stuck"
    nb.manager.interrupt_kernel()
    nb.wait_for_text(result, "Press Stop again")
    nb.manager.interrupt_kernel()
    return nb.wait(result)


def assert_shows(result, *patterns):
    for pattern in patterns:
        assert re.search(pattern, result.shown), f"{pattern!r} is not in:\n{result.shown}"


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_saved_clean_and_names_our_kernel(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "safe-torch"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_tour(nb):
    ran = {name: execute(nb, cell) for name, cell in code_cells("tour.ipynb").items()}
    assert_shows(ran["crash"], "NativeCrash", r"Cell In\[2\], line 1", "libtorch_cpu", "check_invariants", "i = 431")
    assert_shows(ran["debug"], "1000000000000")
    assert_shows(ran["the-rest"], "431 rescued, 999 in all")
    assert_shows(ran["undone"], "999")
    assert "after In[1]" in ran["crash"].state and "Not restored" not in ran["crash"].state
    assert_shows(ran["carry-on"], "30 steps so far")
    assert_shows(ran["status"], "Protected")
    assert_shows(ran["bug-report"], "### NativeCrash", "Versions")
    assert "%safe rescue" in ran["long"].state and "epoch = 40" in ran["long"].state
    assert_shows(ran["rescue"], "go on from epoch = 40")
    assert_shows(ran["resume"], "from epoch 40", "40 steps so far")
    assert_shows(ran["deadlock"], "Deadlock", "forked after OpenMP")
    assert_shows(ran["stop"], "ForcedStop", "infinity")
    assert_shows(ran["killed"], "SIGKILL")
    assert "log.txt" in ran["half-done"].state
    assert_shows(ran["aftermath"], "variable says: before", "file says: during", "50 steps so far")


def test_the_pytorch_failures(open_notebook):
    require(shutil.which("cc"), "a C compiler")
    nb = open_notebook(manager={"shutdown_wait_time": 90})  # on a busy machine, torch is slow to reach its exit
    cells = code_cells("pytorch_failures.ipynb")
    after_restart = cells.pop("after-restart")
    ran = {name: execute(nb, cell) for name, cell in cells.items()}
    assert_shows(ran["invalid-free"], "NativeCrash", r"free\(\): invalid pointer", "line 3", "Heap corruption")
    assert_shows(ran["openmp-hang"], "Deadlock", "OpenMP barrier", "spawn")
    assert_shows(ran["crash-after-fork"], "SIGSEGV", "in a DataLoader worker", "libtorch_cpu", "untouched")
    assert_shows(ran["loader-error"], "NativeExit", "status 127", "THFloatTensor_fill")
    assert_shows(ran["heap-corruption"], "Heap corruption", "earlier cell", "in a fresh process")
    assert_shows(ran["survivors"], "unchanged: True")

    nb.manager.restart_kernel()
    nb.await_kernel()
    saved = nb.saved_reports()[-1]
    assert saved["kind"] == "exit_hang" and "pthread_cond_destroy" in str(saved["threads"])
    assert_shows(execute(nb, after_restart), "previous kernel hung at exit", "condition variable is being destroyed")
    assert "hung at exit" not in nb.ok("pass").shown
