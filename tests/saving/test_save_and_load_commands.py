"""`%safe save` and `%safe load`, through real kernels."""

import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

from driver import Notebook, eventually

WORK = """
import ctypes, inspect, os, signal, xml.dom.minidom, numpy as np
array = np.zeros(100_000); view = array[:2]; scale = 2
class Net:
    def forward(self, x): return x * scale
model = Net(); models = [model]
class Reduces:
    def __init__(self, how): self.how = how
    def __reduce__(self): return self.how()
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saving")
    pair = [Notebook(folder, recovery_seconds=2) for _ in range(2)]
    yield pair
    for nb in pair:
        nb.close()


@pytest.fixture
def first(kernels):
    kernels[0].ok("%reset -f")
    return kernels[0]


@pytest.fixture
def second(kernels):
    kernels[1].ok("%reset -f")
    return kernels[1]


def refusal(nb, code):
    cell = nb.run(code)
    assert cell.ename == "UsageError", cell.shown
    return cell.shown


def drafts(nb):
    return list(nb.folder.glob(".*partial"))


def test_work_comes_back_with_its_links_and_what_was_left_out_is_named(first, second):
    first.ok(WORK)
    made = first.ok("rows = (n for n in range(9))").reply["execution_count"]
    left_out = f"rows (from In[{made}]): it is or holds a generator"
    shown = first.ok("same_cell = 1; late = (n for n in ())\n%safe save 'my work.state'").shown
    assert left_out in shown and f"late (from In[{made + 1}])" in shown and "inside libraries" in shown
    assert stat.S_IMODE((first.folder / "my work.state").stat().st_mode) == 0o600 and not drafts(first)
    second.ok("mine = 1; scale = 7")
    shown = second.ok("%safe load 'my work.state'").shown
    assert left_out in shown and "Replaced: scale." in shown and "runs code" in shown and "Changed" not in shown
    assert second.value("view += 1; array.sum().item(), models[0] is model, mine, same_cell") == "(2.0, True, 1, 1)"
    assert second.value("scale = 5; model.forward(1), xml.dom.minidom.__name__") == "(5, 'xml.dom.minidom')"
    assert "x * scale" in second.value("inspect.getsource(Net.forward)")


def test_a_file_of_several_blocks_is_summed_and_read_whole(first, second):
    make = "import numpy as np; np.arange(9_000_001)"
    first.ok(make.replace("; ", "; big = ") + "; after = [1]\n%safe save big.state")
    second.ok("%safe load big.state")
    assert second.value(f"{make}.__eq__(big).all().item(), after") == "(True, [1])"
    with open(first.folder / "big.state", "r+b") as file:
        os.pwrite(file.fileno(), b"?", 40 << 20)
    assert "checksum" in refusal(second, "%safe load big.state")


def test_a_load_can_be_undone(first, second):
    first.ok("x = 1; y = 2\n%safe save undone.state")
    second.ok("x = 0"), second.ok("%safe load undone.state"), second.ok("%safe undo")
    assert second.value("x, 'y' in globals()") == "(0, False)"


def test_variables_that_crash_or_hang_either_way_cost_only_themselves(first, second):
    (first.folder / "fatal.py").write_text("import os\nif os.path.exists('again'): os.abort()\nclass Thing: pass")
    first.ok(
        f"{WORK}import fatal; things = [fatal.Thing()]; _rows = [1]\n"
        "save_crash, save_hang = Reduces(lambda: ctypes.string_at(0)), Reduces(signal.pause)\n"
        "load_crash = [_rows, Reduces(lambda: (os.abort, ()))]; rows = _rows; open('again', 'w').close()"
    )
    shown = first.ok("%safe save crashing.state").shown
    assert "pickling it failed: segmentation fault" in shown and "it hung for 2 s" in shown
    shown = second.ok("%safe load crashing.state").shown
    assert "load_crash: loading it failed: aborted" in shown and "things: it needs fatal, and importing it" in shown
    assert second.value("rows is _rows, models[0] is model") == "(True, True)" and not second.saved_reports()


def test_no_effect_of_saving_or_loading_happens_twice(first, second):
    (first.folder / "noisy.py").write_text("open('imports', 'a').write('x')")
    first.ok(
        f"{WORK}import noisy; log = open('log', 'w'); log.write('once'); a = Reduces(lambda: log.flush() or (int, ()))"
    )
    first.ok("%safe save noisy.state\nlog.close()")
    second.ok("%safe load noisy.state")
    assert [(first.folder / name).read_text() for name in ("log", "imports")] == ["once", "xx"]


def test_a_missing_module_and_a_changed_version_are_named(first, second):
    (first.folder / "gone.py").write_text("class Thing:\n    def __init__(self, part): self.part = part")
    (first.folder / "aged.py").write_text("__version__ = '1.0'")
    first.ok("import aged, gone; thing = gone.Thing({'a': [1]}); part = thing.part\n%safe save modules.state")
    (first.folder / "gone.py").unlink()
    (first.folder / "aged.py").write_text("__version__ = '2.0.1'")
    shown = second.ok("%safe load modules.state").shown
    assert "thing: loading it raised ModuleNotFoundError: No module named 'gone'" in shown
    assert "aged 1.0 is now 2.0.1" in shown and second.value("part") == "{'a': [1]}"


def test_a_file_that_cannot_be_trusted_is_refused_before_any_of_it_runs(first, second):
    first.ok(f"{WORK}x = 1; _ = effect = Reduces(lambda: (os.mkdir, ('ran',))); last = bytes(100_000)")
    first.ok("%safe save good.state")
    good = (first.folder / "good.state").read_bytes()
    cases = {
        good[:-30_000] + b"?" + good[-29_999:]: "checksum",
        good[:-1]: "cut short",
        good[:40]: "cut short",
        good + b"\n": "damaged",
        good.replace(b"format 1", b"format 2", 1): "newer Safe Torch",
        b"a,b\n": "not written by",
        b"": "not written by",
    }
    second.ok("x = 2")
    for data, words in cases.items():
        (first.folder / "bad.state").write_bytes(data)
        shown = refusal(second, "%safe load bad.state")
        assert "bad.state" in shown and words in shown
    os.mkfifo(first.folder / "pipe")
    for argument, words in {
        "pipe": "ordinary",
        ".": "folder",
        "absent": "No such",
        "a b": "one file",
        "": "is off",
    }.items():
        assert words in refusal(second, f"%safe load {argument}")
    assert second.value("x") == "2" and not (first.folder / "ran").exists()


def test_a_save_replaces_only_a_save_and_only_when_it_is_whole(first):
    (first.folder / "model.pt").write_text("weights")
    (first.folder / "link").symlink_to("kept.state")
    first.ok("x = 1\n%safe save link")
    older = (first.folder / "kept.state").read_bytes()
    for argument, words in {"model.pt": "not overwritten", ".": "folder", "no/such": "No such", "": "one file"}.items():
        assert words in refusal(first, f"%safe save {argument}")
    first.ok("import resource as r; big = bytes(1 << 22); r.setrlimit(r.RLIMIT_FSIZE, (1 << 21, -1))")
    assert "too large" in refusal(first, "%safe save link")
    first.ok("r.setrlimit(r.RLIMIT_FSIZE, (-1, -1)); import time")
    first.ok(
        "class Slow:\n    def __reduce__(self): time.sleep(0.3); return int, ()\nslow = [Slow() for _ in range(999)]"
    )
    cell = first.wait_for_text(first.send("%safe save link"), "so far, now slow")
    first.manager.interrupt_kernel()
    assert "you pressed Stop" in first.wait(cell).shown and not drafts(first)
    assert (first.folder / "kept.state").read_bytes() == older and (first.folder / "model.pt").read_text() == "weights"
    assert (first.folder / "link").is_symlink() and not first.worker().children()


def test_what_a_killed_save_left_is_removed_by_the_next(first):
    killed = Notebook(first.folder, snapshots=False)
    try:
        killed.ok("x = 1\n%safe save killed.state")
        older = (first.folder / "killed.state").read_bytes()
        killed.send(f"{WORK}slow = Reduces(lambda: (os.mkdir('begun'), signal.pause()))\n%safe save killed.state")
        assert eventually((first.folder / "begun").exists)
        first.ok("%safe save other.state")
        killed.manager.signal_kernel(signal.SIGKILL)  # closing sends an interrupt first, on which a save tidies up
    finally:
        killed.close()
    assert drafts(first) and (first.folder / "killed.state").read_bytes() == older
    assert eventually(lambda: first.ok("%safe save other.state") and not drafts(first))


def test_a_file_of_format_1_opens(second):
    """It was written by Python 3.11 from `format-1.txt`, and must never be written again."""
    for library in ("pandas", "polars", "torch"):
        pytest.importorskip(library)
    shutil.copy(Path(__file__).with_name("format-1.state"), second.folder)
    shown = second.ok("%safe load format-1.state", 120).shown
    assert "rows (from In[1]): it is or holds a generator" in shown
    claims = Path(__file__).with_name("format-1.txt").read_text().split("# Claims")
    second.ok(claims[1])
    if second.value("__import__('sys').version_info[:2]") == "(3, 11)":
        assert "Could not be loaded" not in shown
        second.ok(claims[2])
    else:
        assert "Python 3.11 compiled" in shown and second.value("'square' in globals()") == "False"
