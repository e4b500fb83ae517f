"""The data on the failing line."""

import pytest


def test_tensors_arrays_and_modules_are_described_without_their_values(nb):
    pytest.importorskip("torch")
    nb.ok(
        "import ctypes, types, numpy as np, torch\n"
        "net = types.SimpleNamespace(layer=torch.nn.Linear(2, 2, device='meta'))\n"
        "def step(x, labels):\n    ctypes.CDLL(None).strlen(len([net.layer,\n        x, labels, 'other']) * 0)\n"
        "other = torch.ones(9); torch.set_num_threads(2); (torch.ones(999, 999) + 1).sum()"
    )
    report = nb.run("step(torch.full((3, 2), 31337.0), np.arange(5))").report
    for text in ("x: Tensor float32 (3, 2) on cpu", "labels: ndarray int64 (5,)", "net.layer: Linear float32 on meta"):
        assert text in report
    code = "%%time\nfor batch in [(torch.full((999, 999), torch.nan), 7)]:\n    ctypes.string_at(0 * len(batch))"
    later = nb.run(code).report
    assert "batch = (<Tensor (999, 999)>, 7)" in later and "(999, 999) on cpu (holds NaN)" in later
    assert "other:" not in report and "31337" not in str(nb.saved_reports()[0]["values"])


@pytest.fixture(scope="module")
def lab(veteran):
    veteran.ok(
        "import ctypes, threading, numpy as np\n"
        "def crash(*anything): ctypes.string_at(0)\n"
        "class Index:\n    def search(self, *anything): ctypes.string_at(0)"
    )
    return veteran


def facts(lab, code):
    assert lab.run(code).ename == "NativeCrash"
    return {value["name"]: (value["role"], *value["traits"]) for value in lab.saved_reports()[-1]["values"]}


def test_what_the_cell_made_is_described_though_the_failing_thread_holds_the_gil(lab):
    code = "fine = np.arange(4.0)\nbad, flat = fine + np.inf, np.tile(fine, (3, 1))\nctypes.string_at(0 * len(flat))"
    assert facts(lab, code) == {"flat": ("", "constant"), "bad": ("earlier", "infinite")}


def test_the_receiver_and_the_members_of_a_batch_are_described(lab):
    code = (
        "index, batch = Index(), {'secret': np.full(2, np.nan), 'ids': "
        "np.arange(2)}\nctypes.string_at(0 * id(index.__eq__(batch)))"
    )
    assert facts(lab, code) == {"index": ("receiver",), "batch[...]": ("argument", "nan")}


def test_an_array_that_cannot_be_read_costs_only_its_own_facts(lab):
    code = (
        "holes, wild = np.full(2, np.nan), np.lib.stride_tricks.as_strided(np.ones(2), (9,), (2**40,))\n"
        "ctypes.string_at(0 * len([holes, wild]))"
    )
    assert facts(lab, code) == {"holes": ("", "nan"), "wild": ("",)}
    assert len({report["kind"] for report in lab.saved_reports() if report["child"]}) == 0


def test_an_arrays_own_class_is_not_asked(lab):
    code = (
        "class Slow(np.ndarray):\n    shape = dtype = min = property(lambda _: threading.Event().wait())\n"
        "slow = np.full(2, np.nan).view(Slow)\nctypes.string_at(0 * len(slow))"
    )
    assert facts(lab, code) == {"slow": ("", "nan")}


def test_odd_locals_of_the_callers_are_described(lab):
    code = "def fit():\n    sound, askew = np.arange(3), np.zeros(17, 'u1')[1:].view('f8')\n    crash()\nfit()"
    assert facts(lab, code) == {"askew": ("local", "misaligned", "constant")}


def test_a_busy_thread_does_not_keep_the_values_from_being_read(lab):
    lab.ok("changed = np.ones(4)\ndef spin(started):\n    started.set()\n    while True: pass")
    for call in ("ctypes.string_at", "ctypes.CDLL(None).strlen"):
        report = lab.run(
            "changed = np.arange(5.); started = threading.Event()\n"
            "threading.Thread(target=spin, args=[started]).start(); started.wait()\n"
            f"{call}(0 * len(changed))"
        ).report
        assert "changed: ndarray float64 (5,)\n" in report


def test_with_no_copy_only_names_that_the_cell_left_alone_are_described(lab):
    lab.ok("import os; steady, changed = np.ones(3), np.ones(4)")
    report = lab.run("changed = np.ones(5)\nos._exit(len(steady) * len(changed))").report
    assert "steady: ndarray float64 (3,) (before the cell)" in report and "changed:" not in report


def test_variables_in_a_truncated_mapping_are_named_in_the_state(lab):
    lab.ok("np.save('t.npy', np.ones(9999)); held = {'rows': [np.load('t.npy', mmap_mode='r')]}; free = np.ones(3)")
    cell = lab.run("open('t.npy', 'w').close(); held['rows'][0].sum()")
    assert "Data in held is still mapped from t.npy" in cell.state and "mapped again" not in cell.shown
