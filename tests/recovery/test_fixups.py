"""One test, at least, for each library fixup."""

import pytest

from driver import eventually

TRAINER = """
import torch
torch.manual_seed(0); torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout(), torch.nn.Linear(512, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(512, 512), 256, shuffle=True, num_workers=1, persistent_workers=True)
def train():
    for batch in loader:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item(), torch.get_num_threads()
train()
"""


def test_torch_trains_on_bit_for_bit_with_its_threads_and_loader(open_notebook):
    pytest.importorskip("torch")
    calm, crashed = open_notebook(), open_notebook()
    calm.ok(TRAINER)
    crashed.ok(TRAINER)
    for _ in range(2):
        assert "Not restored" not in (state := crashed.crash("train()").state) and "fresh process" not in state
        assert crashed.value("train()") == calm.value("train()")
    assert eventually(lambda: len(crashed.family()) == len(calm.family()))


@pytest.mark.parametrize(
    ("needs", "setup", "use"),
    [
        ("os", "from concurrent.futures import ProcessPoolExecutor as P; p = P(2)", "p.submit(abs, -3).result()"),
        ("os", "import multiprocessing as mp; p = mp.get_context('fork').Pool(2)", "p.apply(abs, [-3])"),
        ("os", "import multiprocessing as mp; p = mp.get_context('spawn').Pool(1)", "p.apply(abs, [-3])"),
        ("os", "import multiprocessing as mp; p = mp.get_context('forkserver').Pool(1)", "p.apply(abs, [-3])"),
        ("os", "from multiprocessing.pool import ThreadPool; p = ThreadPool(2)", "p.apply(abs, [-3])"),
        ("os", "import asyncio", "await asyncio.to_thread(abs, -3)"),
        ("joblib", "from joblib import Parallel, delayed", "Parallel(2)(delayed(abs)(-3) for _ in 'ab')[0]"),
        ("tqdm", "from tqdm import tqdm; import io", "len(list(tqdm('abc', file=io.StringIO())))"),
        (
            "sklearn",
            "import numpy as np; from sklearn.cluster import KMeans; X = np.random.rand(5000, 4)",
            "len(KMeans(3).fit(X).cluster_centers_)",
        ),
        (
            "numba",
            "import numba, numpy as np; f = numba.njit(parallel=True)(lambda a: (a * 2).sum())",
            "int(f(np.full(100_000, 1.5))) // 100_000",
        ),
        (
            "matplotlib",
            "import io; from matplotlib.figure import Figure; figure = Figure(); figure.subplots(3)",
            "figure.savefig(io.BytesIO()) or len(figure.axes)",
        ),
        (
            "pyarrow",
            "import pandas as pd; pd.DataFrame({'a': [1, 2], 'b': [3, 4]}).to_parquet('table')",
            "int(pd.read_parquet('table').a.sum())",
        ),
        (
            "os",
            "import concurrent.futures as cf, gc; p = cf.ThreadPoolExecutor(); gc.freeze()",
            "p.submit(abs, 3).result()",
        ),
    ],
    ids=[
        "processes",
        "fork",
        "spawn",
        "forkserver",
        "ThreadPool",
        "asyncio",
        "joblib",
        "tqdm",
        "sklearn",
        "numba",
        "matplotlib",
        "pyarrow",
        "threads, frozen",
    ],
)
def test_a_pool_works_again_and_leaves_nothing_behind(nb, needs, setup, use):
    pytest.importorskip(needs)
    nb.ok(setup)
    assert nb.value(use) == "3"
    nb.snapshot()
    processes, descriptors = len(nb.family()), []
    for _ in range(2):
        state = nb.crash().state
        assert "Not restored" not in state and "may not" not in state and "fresh" not in state, state
        cell = nb.ok(use)
        assert cell.shown == "3"
        nb.ok("import gc; gc.collect()")
        worker = nb.worker()
        descriptors.append(worker.num_fds())
    assert eventually(lambda: worker.num_fds() <= descriptors[0])  # a snapshot or the history holds a few for a moment
    assert eventually(lambda: len(nb.family()) <= processes)


def test_unfinished_tasks_fail_instead_of_hanging(nb):
    nb.ok(
        "import concurrent.futures as cf, multiprocessing as mp, time\npool = mp.get_context('fork').Pool(1)\n"
        "futures = [cf.ProcessPoolExecutor(1).submit(time.sleep, 600)]\n"
        "result = pool.apply_async(time.sleep, [600])"
    )
    assert "unfinished" in nb.crash().state
    assert nb.value("all('rolled back' in str(future.exception(0)) for future in futures)") == "True"
    assert "rolled back" in nb.run("result.get()").report


def test_a_dataloader_iterator_in_mid_epoch_is_named(nb):
    pytest.importorskip("torch")
    nb.ok("import torch; batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1)); next(batches)")
    assert "DataLoader iterator batches" in nb.crash().state
    assert "call iter() on the loader again" in nb.run("next(batches)").report


def test_random_state_is_rolled_back(nb):
    nb.ok("import random; random.seed(1)")
    nb.crash("random.random()")
    assert nb.value("random.random() == random.Random(1).random()") == "True"


def test_tqdms_lock_is_freed_from_the_dead_worker(nb):
    pytest.importorskip("tqdm")
    nb.ok("import io; from tqdm import tqdm; count = lambda: len(list(tqdm('abc', file=io.StringIO()))); count()")
    assert "Not restored" not in nb.crash("tqdm.get_lock().acquire()").state
    assert nb.value("count()") == "3"


def test_psutil_follows_the_kernel(nb):
    nb.ok("import os, psutil; me = psutil.Process()")
    nb.crash()
    assert nb.value("me.pid == os.getpid() and me.memory_info().rss > 0") == "True"


def test_a_process_executor_that_was_restarted_can_be_dropped_quietly(nb):
    nb.ok("from concurrent.futures import ProcessPoolExecutor as P; pool = P(1); pool.submit(abs, -1).result()")
    nb.crash()
    assert not nb.ok("import gc; pool.submit(abs, -1).result(); del pool; gc.collect();").shown


def test_the_front_end_is_sent_a_widgets_restored_state(nb):
    comm_id = nb.ok("import ipywidgets; slider = ipywidgets.IntSlider(3); print(slider.model_id, end='')").text(
        "stream"
    )
    nb.crash("slider.value = 9")
    nb.ok("1")
    updates = [message["content"] for message in nb.iopub if message["msg_type"] == "comm_msg"]
    assert [(update["comm_id"], update["data"]["state"]["value"]) for update in updates] == [(comm_id, 9), (comm_id, 3)]


def test_a_change_made_through_a_widget_is_in_the_next_snapshot(nb):
    comm_id = nb.ok("import ipywidgets; slider = ipywidgets.IntSlider(3); print(slider.model_id, end='')").text(
        "stream"
    )
    drag = nb.request("comm_msg", {"comm_id": comm_id, "data": {"method": "update", "state": {"value": 7}}})
    assert nb.wait_until(lambda: drag.idle)
    assert "Not restored" not in nb.crash().state
    assert nb.value("slider.value") == "7"


ROTATING = """
import logging, logging.handlers, time
log = logging.getLogger('training'); log.propagate = False
log.addHandler(handler := logging.handlers.{})
log.warning('before')
"""


def logs_in(folder):
    return {path.name: path.read_text().split() for path in folder.glob("run.log*")}


@pytest.mark.parametrize("rotations", [1, 2])
def test_a_log_that_the_failed_cell_rotated_goes_on_in_the_new_file(nb, rotations):
    nb.ok(ROTATING.format("RotatingFileHandler('run.log', mode='w', backupCount=1)"))
    state = nb.crash(f"for n in range({rotations}): handler.doRollover(); log.warning(n)").state
    nb.ok("log.warning('after')")
    older = "before" if rotations == 1 else "0"
    assert logs_in(nb.folder) == {"run.log.1": [older], "run.log": [str(rotations - 1), "after"]}
    assert "Not restored" not in state


@pytest.mark.parametrize("moves", [False, True], ids=["rollback", "move"])
def test_a_daily_log_is_not_rotated_twice_over_the_same_day(nb, moves):
    nb.ok(ROTATING.format("TimedRotatingFileHandler('run.log', when='D')"))
    nb.ok("handler.rolloverAt = int(time.time()) - 1")
    if moves:
        nb.ok("get_ipython().parent.parent.init_sockets = None")
    state = nb.crash("log.warning('during')").state
    nb.ok("log.warning('after')")
    logs = logs_in(nb.folder)
    assert logs.pop("run.log") == ["during", "after"] and list(logs.values()) == [["before"]]
    assert ("fresh process" in state) == moves
