"""Recovery with a GPU in use, through the real kernel: on a stand-in device, or with `make test-gpu` on a real one."""

import importlib.util
import os
import shutil

import pytest

from driver import ROOT, eventually
from safe_torch.commands.checkup import gpu_trial

pytest.importorskip("torch")

IS_REAL = os.environ.get("SAFE_TORCH_TEST_DEVICE") == "cuda"
STARTUP = f"import stand_in_device; gpu = stand_in_device.{'RealDevice' if IS_REAL else 'InstalledDevice'}()\n"
CRASH_WITHOUT_THE_GIL = "import ctypes; ctypes.CDLL(None).strlen(None)"
TRAINING = """
import torch
table = gpu.put(torch.nn.Embedding(4, 2)); optimizer = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9); steps = 0
def step(row):
    global steps
    optimizer.zero_grad(); table(gpu.put(torch.tensor([row]))).sum().backward(); optimizer.step()
    gpu.get(table.weight); steps += 1
"""


@pytest.fixture(autouse=True)
def install_the_stand_in(tmp_path, monkeypatch):
    """As a library, because a move would carry a module of the user's, and runs no start-up file again."""
    (library := tmp_path / "site-packages").mkdir()
    shutil.copy(ROOT / "tests/variables/stand_in_device.py", library)
    (library / "sitecustomize.py").write_text("" if IS_REAL else "import stand_in_device; stand_in_device.install()")
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path))


@pytest.fixture
def open_with_gpu(open_notebook, tmp_path):
    def open_it(size=1 << 30, **settings):
        startup = tmp_path / "ipython/profile_default/startup"
        startup.mkdir(parents=True)
        (startup / "gpu.py").write_text(STARTUP)
        return open_notebook(env={"STAND_IN_SIZE": str(size)}, **settings)

    yield open_it
    assert not list(tmp_path.glob("reports/errors-*"))
    assert not (log := tmp_path / "touched-from-a-copy").exists(), log.read_text()


def wait_for_status(nb, text, absent="no copy", seconds=60):
    def has_it():
        status = nb.ok("%safe status", store_history=False).shown
        return text in status and absent not in status

    assert eventually(has_it, seconds)


def test_a_device_side_assert_costs_one_cell(open_with_gpu):
    nb = open_with_gpu()
    nb.ok(TRAINING)
    nb.ok("step(0); weights = gpu.get(table.weight)")
    wait_for_status(nb, "copied to the host")
    assert "%safe refresh" in nb.run("step(1); step(99)").shown
    state = nb.ok("%safe refresh", 120).state
    assert "after In[2]" in state and "whole copies" in state and "In[3]" in state and "Not " not in state
    assert nb.value("steps, gpu.holds(table.weight), gpu.get(table.weight) == weights") == "(1, True, True)"
    assert nb.value("step(1); gpu.get(table.weight)[0] != weights[0]") == "True"  # by its momentum
    assert "Not " not in nb.ok("%safe undo", 120).shown
    assert nb.value("steps, gpu.holds(table.weight), gpu.get(table.weight) == weights") == "(1, True, True)"


def test_a_crash_keeps_a_frozen_model_that_is_too_large_to_copy(open_with_gpu):
    nb = open_with_gpu(gpu_copy_limit="1M")
    nb.ok(
        "import torch\n"
        "model = {'base': gpu.put(torch.arange(1e6)), 'adapter': gpu.put(torch.ones(9)).requires_grad_()}\n"
        "changed = gpu.put(torch.ones(1_000_000))"
    )
    wait_for_status(nb, "no copy of", absent="not finished")
    state = nb.run(f"model['adapter'].data += 1; changed += 1\n{CRASH_WITHOUT_THE_GIL}", 120).state
    assert "fresh process" in state and "Not restored: changed" in state and "model" not in state
    check = "gpu.holds(model['base']), gpu.get(model['base'][-1]), gpu.get(model['adapter'][0])"
    assert nb.value(check) == "(True, 999999.0, 1.0)"


def test_a_refresh_reads_everything_and_children_make_way(open_with_gpu):
    nb = open_with_gpu(size=6_000_000, gpu_copy_limit=0)
    nb.ok(
        "import multiprocessing, signal, torch; data = gpu.put(torch.arange(1e6)); view = data[-2:]\n"
        "fork = multiprocessing.get_context('fork'); fork.Process(target=signal.pause, daemon=True).start()\n"
        "import concurrent.futures as futures; (pool := futures.ProcessPoolExecutor(1, fork)).submit(int).result()"
    )
    state = nb.ok("%safe refresh", 120).state
    assert "Not restored: pool" in state and "child" not in state and 'thread "' not in state
    assert nb.value("view += 1; gpu.holds(data), gpu.get(data[-1])") == "(True, 1000000.0)"
    nb.ok("del data, view; fork.Process(target=signal.pause).start()")
    assert "keeps GPU memory" in nb.ok("%safe refresh", 120).state


def test_copying_goes_on_when_idle_and_a_quiet_death_is_noticed(open_with_gpu):
    nb = open_with_gpu(gpu_copy_seconds=0.000001)
    nb.ok("import torch; data = gpu.put(torch.ones(9))")
    assert eventually(lambda: nb.wait_until(lambda: False, 0.5) or "copied to" in nb.ok("%safe status").shown)
    nb.wait_until(lambda: False, 0.5)
    nb.ok("data += 1; gpu.fail()")
    assert eventually(lambda: "no longer use the GPU" in nb.ok("pass").shown)
    assert "whole copies" in nb.crash().state
    assert nb.value("gpu.get(data[0])") == "1.0"


def test_the_doctor_tries_a_gpu(tmp_path, monkeypatch):
    as_cuda = """import torch
torch.Tensor.cuda, torch.Tensor.is_cuda = lambda it: gpu.put(it), property(lambda it: gpu.holds(it))"""
    (tmp_path / "startup.py").write_text("" if IS_REAL else STARTUP + as_cuda)
    monkeypatch.setenv("PYTHONSTARTUP", str(tmp_path / "startup.py"))
    monkeypatch.setattr(gpu_trial, "has_a_gpu", lambda: True)
    assert [check.verdict for check in gpu_trial.checks()] == ["ok"]


@pytest.mark.parametrize("magic", ["rescue", "refresh"])
def test_a_sticky_error_late_in_a_long_cell_costs_only_the_time_since_its_checkpoint(open_with_gpu, magic):
    nb = open_with_gpu()
    nb.ok("import contextlib, io, safe_torch, torch; weights = gpu.put(torch.zeros(4))")
    cell = nb.run(
        "with torch.inference_mode(), torch.autocast('cpu'), contextlib.redirect_stdout(io.StringIO()):\n"
        "    for epoch in range(9):\n"
        "        weights += 1; loss = weights.sum()\n"
        "        if epoch == 2: safe_torch.checkpoint()\n"
        "        if epoch == 4: gpu.fail(); safe_torch.checkpoint()"
    )
    assert "device-side assert" in cell.report
    assert eventually(lambda: "epoch = 2" in nb.ok("%safe status").shown)
    state = nb.ok(f"%safe {magic}", 120).state
    assert "into In[2] (line 4, epoch = 2)" in state and "Not " not in state and "effects of In[2]" not in state
    modes = "torch.is_grad_enabled(), torch.is_autocast_enabled('cpu')"
    assert nb.ok(f"print(gpu.holds(weights), gpu.get(loss), {modes})").shown.strip() == "True 12.0 True False"


def test_a_rescue_after_a_crash_takes_the_frozen_part_from_the_present_kernel(open_with_gpu):
    nb = open_with_gpu(gpu_copy_limit="1M")
    nb.ok("import safe_torch, torch; model = [gpu.put(torch.arange(1e6)), gpu.put(torch.zeros(1))]")
    wait_for_status(nb, "no copy of", absent="not finished")
    assert "%safe rescue" in nb.crash("model[1] += 1; safe_torch.checkpoint(); model[1] += 1").state
    assert nb.value("gpu.get(model[1])") == "[0.0]"
    assert "Not " not in nb.ok("%safe rescue", 120).state
    assert nb.value("gpu.get(model[0][-1]), gpu.get(model[1])") == "(999999.0, [1.0])"


def test_memory_of_every_kind_is_as_it_was_or_named(open_with_gpu):
    """More than half of the device is in use, so the tensors fit again only if no copy holds the old ones."""
    nb = open_with_gpu(size=100_000_000)
    nb.ok(
        "import mmap, numpy as np, torch; large = gpu.put(torch.ones(gpu.capacity() * 3 // 5, dtype=torch.uint8))\n"
        "pinned, managed = gpu.pinned(torch.ones(9)), gpu.managed(torch.ones(9)); view = pinned.numpy()[:2]\n"
        "shared, plain = torch.ones(9).share_memory_(), np.frombuffer(mmap.mmap(-1, 8))",
        300,
    )
    wait_for_status(nb, "copied to", absent="not finished", seconds=300 if IS_REAL else 60)
    driver = "/dev/nvidia" if IS_REAL else f"{nb.folder}/context"
    assert not [each.path for each in nb.snapshot().memory_maps() if each.path.startswith(driver)]
    state = nb.run(f"for data in pinned, managed, shared, plain: data += 1\n{CRASH_WITHOUT_THE_GIL}", 400).state
    assert "shared memory in plain were not undone" in state and "Not restored" not in state
    assert nb.value("[float(data[0]) for data in (pinned, view, managed, shared)]") == "[1.0, 1.0, 1.0, 1.0]"
    assert nb.value("gpu.holds(large), gpu.get(large[-1]), gpu.is_managed(managed)") == "(True, 1, True)"


def test_a_capture_in_another_thread_is_left_alone_and_other_libraries_arrays_are_refused(open_with_gpu):
    nb = open_with_gpu()
    nb.ok("import pickle, sys, threading, torch, types; data = gpu.put(torch.ones(9)); done = []")
    nb.ok(
        "def capture():\n    with gpu.capturing(): begun.set(); may_end.wait()\n    done.append(True)\n"
        "begun, may_end = threading.Event(), threading.Event()\n"
        "(thread := threading.Thread(target=capture)).start(); begun.wait()"
    )
    assert "the GPU was still busy" in nb.ok("%safe status").shown
    assert nb.value("may_end.set(); thread.join(); del thread, begun, may_end; done") == "[True]"
    nb.ok(
        "class ndarray:\n    def __reduce__(self): return list, (gpu.get(data),)\n"
        "class Holder:\n    def __reduce__(self): return pickle.loads, (pickle.dumps(theirs),)\n"
        "class ArrayImpl:\n"
        "    def __init__(self, platform):\n"
        "        self.sharding = types.SimpleNamespace(device_set=[types.SimpleNamespace(platform=platform)])\n"
        "for name in 'cupy', 'jax._src.array':\n"
        "    sys.modules[name] = it = types.ModuleType(name); it.ndarray, it.ArrayImpl = ndarray, ArrayImpl\n"
        "theirs, holder, on_gpu, on_host = ndarray(), Holder(), ArrayImpl('gpu'), ArrayImpl('cpu'); del it"
    )
    state = nb.ok("%safe refresh", 120).state
    assert "CuPy array" in state and "JAX array" in state
    assert nb.value("[name in globals() for name in ('theirs', 'holder', 'on_gpu', 'on_host')]") == (
        "[False, False, False, True]"
    )


def test_a_failed_cells_tensors_come_from_the_best_source_and_say_as_of_when(open_with_gpu):
    nb = open_with_gpu(gpu_copy_limit="1M")
    nb.ok(
        "import ctypes, torch; model = [gpu.put(torch.arange(1e6)), gpu.put(torch.zeros(1))]\n"
        "def train(trouble): local = gpu.put(torch.full([2], 7.0)); model[1] += 1; trouble(); ctypes.string_at(0)"
    )
    wait_for_status(nb, "no copy of", absent="not finished")
    assert nb.run("train(int)", 120).ename == "NativeCrash"
    wait_for_status(nb, "no copy of", absent="not finished")
    assert "as of" not in nb.ok("%safe rescue local model").shown
    values = "gpu.holds(local), gpu.get(local), gpu.get(model[0][-1]), gpu.get(model[1])"
    assert nb.value(values) == "(True, [7.0, 7.0], 999999.0, [1.0])"
    nb.ok("model[1] += 5; del local")
    assert "no copy of the GPU's data in model" in nb.run("%safe undo").shown
    assert "Not restored" not in nb.ok("%safe rescue --at-crash", 120).state
    assert nb.value("gpu.get(model[0][-1]), gpu.get(model[1])") == "(999999.0, [1.0])"

    last = nb.ok("model[0] = None; model[1] += 2").reply["execution_count"]
    assert nb.run("train(gpu.fail)", 120).ename == "NativeCrash"
    assert f"GPU data in model is as of In[{last}]" in nb.ok("%safe rescue model").shown
    assert nb.value("gpu.get(model[1])") == "[3.0]" and "no current host copy" in nb.run("%safe rescue local").shown


def test_a_lightning_trainer_is_rescued(open_with_gpu):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("lightning is not installed")
    nb = open_with_gpu()
    nb.ok(
        "import ctypes, lightning, safe_torch, torch\n"
        "class Model(lightning.LightningModule):\n"
        "    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1, momentum=0.5)\n"
        "    def on_train_batch_start(self, batch, index):\n"
        "        if index == 1: safe_torch.checkpoint()\n"
        "        if index == 3: ctypes.string_at(0)\n"
        "    def training_step(self, batch, index): return self.weight.sum()\n"
        "model = Model(); model.weight = torch.nn.Parameter(gpu.put(torch.zeros(1)))\n"
        f"trainer = lightning.Trainer(accelerator={'cuda' if IS_REAL else 'cpu'!r}, devices=1, barebones=True)",
        200,
    )
    assert nb.run("trainer.fit(model, torch.utils.data.DataLoader(torch.ones(9)))", 200).ename == "NativeCrash"
    state = nb.ok("%safe rescue", 200).state
    assert nb.value("gpu.holds(model.weight), gpu.get(model.weight), trainer.global_step") == "(True, [-1.0], 1)", state


@pytest.mark.skipif(not IS_REAL, reason="it is about CUDA's own driver")
def test_isolated_uses_the_gpu_before_cuda_has_started_and_says_what_to_do_after(open_with_gpu):
    nb = open_with_gpu()
    nb.ok("import torch; from safe_torch import isolated\ndef work(): return torch.ones(3, device='cuda').sum().item()")
    assert nb.value("isolated(work)()") == "3.0"
    nb.ok("kept = torch.ones(1, device='cuda')")
    assert "fresh=True" in nb.run("isolated(work)()").report
    assert nb.value("isolated(work, fresh=True)(), kept.item()") == "(3.0, 1.0)"
