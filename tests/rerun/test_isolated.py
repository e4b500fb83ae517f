"""`isolated` with no kernel: the test's own process is the caller."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import gzip
import io
import logging
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types

import numpy as np
import psutil
import pytest

from driver import eventually, hiding_signal_masks, is_alive
from safe_torch import Failure, isolated
from safe_torch.forking.gil import switch_interval
from safe_torch.rerun import files
from safe_torch.rerun.running import run

libc = ctypes.CDLL(None)


def failure_of(function, **options):
    with pytest.raises(Failure) as caught:
        isolated(function, **options)()
    return caught.value


def script(folder, source, **environment):
    (folder / "job.py").write_text(source)
    options = {"cwd": folder, "env": os.environ | environment, "timeout": 120}
    return subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, **options)


def test_the_result_comes_back_with_its_links_and_classes_and_changes_do_not():
    class Score:
        pass

    seen, lock = [], threading.Lock()  # it could not be pickled on the way in

    @isolated
    def work(size, *, held):
        seen.append(held)
        data = np.arange(size)
        return data, data[2:], Score()

    whole, view, score = work(5, held=lock)
    assert np.shares_memory(whole, view) and view.tolist() == [2, 3, 4] and type(score) is Score
    assert seen == [] and work.__name__ == "work"


def test_a_crash_has_a_name_a_stack_an_item_and_a_cause():
    def decode_all():
        for path in ("good.png", "bad.png"):
            path == "bad.png" and ctypes.string_at(0)

    failure = failure_of(decode_all)
    assert failure.name == "NativeCrash" and "\n" not in str(failure) and "\x1b" not in failure.report
    assert all(word in failure.report for word in ("SIGSEGV", "string_at", "decode_all", "Cause"))
    copy = pickle.loads(pickle.dumps(failure))
    assert (copy.name, copy.report) == (failure.name, failure.report)


def abort_with_words():
    os.write(2, b"chunk 7 is corrupt\n")
    os.abort()


def deadlock():
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # pytest's handler could have ended the wait
    lock = threading.Lock()
    lock.acquire(), lock.acquire()


@pytest.mark.parametrize(
    ("function", "name", "said"),
    [
        (abort_with_words, "NativeCrash", "chunk 7 is corrupt"),
        (lambda: libc.exit(3), "NativeExit", "status 3"),
        (lambda: os._exit(0), "NativeExit", "status 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "NativeCrash", "SIGKILL"),
        (deadlock, "Deadlock", "deadlock"),
    ],
    ids=["abort", "exit", "_exit", "kill", "deadlock"],
)
def test_every_other_ending_is_a_failure(function, name, said):
    failure = failure_of(function)
    assert failure.name == name and said in failure.report, failure.report


def test_a_timeout_shows_where_the_call_was():
    failure = failure_of(lambda: ctypes.PyDLL(None).sleep(999), timeout=0.3)
    assert failure.name == "Timeout" and "sleep" in failure.report


def test_an_exception_keeps_its_type_traceback_and_cause():
    class Unreadable(Exception):
        def __init__(self, path, handle):
            super().__init__(f"cannot read {path}")
            self.handle = handle

    def parse(handle):
        try:
            return {}["header"]
        except KeyError as error:
            raise Unreadable("a.png", handle) from error

    for handle in (7, (n for n in ())):
        with pytest.raises(Unreadable, match=r"cannot read a\.png") as caught:
            isolated(parse)(handle)
        shown = "".join(traceback.format_exception(caught.value))
        assert 'return {}["header"]' in shown and "direct cause" in shown and ", in parse" in shown
        assert getattr(caught.value, "handle", None) == (7 if handle == 7 else None)
    with pytest.raises(TypeError, match="async"):
        isolated(asyncio.sleep)(0)
    with pytest.raises(SystemExit):
        isolated(sys.exit)(2)
    with pytest.raises(TypeError, match=r"result cannot come back.*generator"):
        isolated(lambda: (n for n in ()))()


@pytest.mark.parametrize("options", [{"function": 3}, {"function": None}, {"timeout": "1"}, {"timeout": 0}])
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        isolated(**{"function": int, **options})


def test_random_states_go_on_after_a_result_or_an_exception_and_differ_between_threads():
    def draw(fail=False):
        drawn = random.random(), np.random.randn()
        return drawn if not fail else 1 / 0

    def several(function):
        random.seed(0), np.random.seed(0)
        with contextlib.suppress(ZeroDivisionError):
            function(fail=True)
        return function(), function(), draw()

    assert several(isolated(draw)) == several(draw)
    meeting = multiprocessing.get_context("fork").Barrier(3)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        drawn = list(pool.map(isolated(lambda _: (meeting.wait(60), draw())[1]), range(3)))
    assert len({number for pair in drawn for number in pair}) == 6


def test_text_goes_where_the_callers_does_and_survives_a_crash():
    def talk():
        logger.error("logged é")
        os.write(1, b"native\n")
        print("last", end="")
        ctypes.string_at(0)

    logger = logging.Logger("own")
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        logger.addHandler(logging.StreamHandler(shown))
        failure_of(talk)
    assert shown.getvalue() == "logged é\nnative\nlast"


def test_each_buffered_byte_lands_once_though_other_threads_write(tmp_path):
    def chatter():
        for number in range(10**6):
            if done.wait(0.0002):
                return number
            log.write(f"thread {number}\n")

    done = threading.Event()
    with open(tmp_path / "log", "w") as log, concurrent.futures.ThreadPoolExecutor() as pool:
        written = pool.submit(chatter)
        for number in range(10):
            isolated(log.write)(f"call {number}\n")
        done.set()
    expected = [*(f"call {n}" for n in range(10)), *(f"thread {n}" for n in range(written.result()))]
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(expected)


@pytest.mark.parametrize("then", [lambda: None, lambda: gc.collect(0), lambda: gc.collect(1), gc.freeze])
@pytest.mark.parametrize("wrap", [lambda old: os.fdopen(old.fileno(), "w", closefd=False), io.TextIOWrapper])
def test_a_new_object_for_a_file_that_was_open_at_the_last_call_is_flushed_too(tmp_path, wrap, then):
    with open(tmp_path / "log", "wb") as old:
        isolated(int)()
        with wrap(old) as log:
            log.write("before ")
            then()
            try:
                isolated(log.write)("inside ")
            finally:
                gc.unfreeze()
            log.write("after")
    assert (tmp_path / "log").read_text() == "before inside after"


def test_the_search_for_open_files_does_not_break_a_tuple_that_a_thread_is_building():
    def build():
        while not done.is_set():
            assert len(tuple(number for number in range(3000))) == 3000

    done = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool, switch_interval(0.0001):
        building = pool.submit(build)
        try:
            for generation in (0, 1) * 10:  # a short search, and a whole one
                gc.collect(generation)
                files.flush_before_fork()
        finally:
            done.set()
        building.result()


def test_files_are_flushed_read_and_refused_without_harm(tmp_path):
    kept = []
    isolated(lambda: kept.append(open(tmp_path / "new", "w")) or kept[0].write("unclosed"))()  # noqa: SIM115
    assert (tmp_path / "new").read_text() == "unclosed"
    with open(tmp_path / "new", "rb", buffering=0) as reader:
        assert (reader.read(2), isolated(reader.read)(), reader.read()) == (b"un", b"closed", b"closed")
    libc.fopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fopen(bytes(tmp_path / "c"), b"w"))
    libc.fputs(b"before ", stream), isolated(libc.fputs)(b"inside ", stream), libc.fputs(b"after", stream)
    assert libc.fclose(stream) == 0 and (tmp_path / "c").read_text() == "before inside after"
    with gzip.open(tmp_path / "rows.gz", "wt") as rows:
        rows.write("before")
        with pytest.raises(OSError, match="compressed file"):
            isolated(lambda: rows.write("inside"))()
    assert gzip.decompress((tmp_path / "rows.gz").read_bytes()) == b"before"


def test_the_callers_executor_works_and_its_thread_locals_are_left_alone():
    local = threading.local()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: setattr(local, "folder", tempfile.TemporaryDirectory())).result()
        assert isolated(lambda: isolated(lambda: pool.submit(abs, -2).result())())() == 2
        assert pool.submit(lambda: os.path.isdir(local.folder.name)).result()


def test_native_pools_work_in_the_copy():
    numexpr, polars = pytest.importorskip("numexpr"), pytest.importorskip("polars")
    matrix, frame = np.ones((400, 400)), polars.DataFrame({"a": range(300_000)})

    def work():
        groups = frame.lazy().group_by(polars.col("a") % 7).len().collect().height
        return (matrix @ matrix).sum(), numexpr.evaluate("m + 1", {"m": matrix}).sum(), groups

    assert [work(), isolated(work, timeout=60)(), work()] == [(400**3, 320_000, 7)] * 3


@pytest.mark.parametrize(
    "end", [int, lambda: ctypes.string_at(0), lambda: os._exit(1)], ids=["return", "crash", "exit"]
)
def test_what_the_call_started_ends_with_it(end, tmp_path):
    def start():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        end()

    with contextlib.suppress(Failure):
        isolated(start)()
    with contextlib.suppress(psutil.NoSuchProcess):
        started = psutil.Process(int((tmp_path / "pid").read_text()))
        assert eventually(lambda: not is_alive(started))


def test_a_thread_that_the_call_started_may_finish(tmp_path):
    isolated(lambda: threading.Thread(target=lambda: time.sleep(0.1) or (tmp_path / "saved").touch()).start())()
    assert (tmp_path / "saved").exists()


def test_calls_leak_no_descriptor_process_thread_or_mapping():
    def counts():
        own = psutil.Process()
        return own.num_fds(), len(own.children()), own.num_threads(), len(own.memory_maps(grouped=False))

    isolated(int)(), counts()
    before = counts()
    for _ in range(30):
        isolated(int)()
    grown = [now - then for now, then in zip(counts(), before, strict=True)]
    assert max(grown[:3]) <= 0 and grown[3] < 10  # the allocators take a few


def test_once_cuda_has_started_gpu_work_is_told_to_be_fresh_and_other_work_goes_on(monkeypatch):
    def on_the_gpu():
        raise RuntimeError("CUDA error: initialization error")

    cuda = types.SimpleNamespace(is_initialized=lambda: True, default_generators=(), __spec__=None)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    with pytest.raises(RuntimeError, match="fresh=True"):
        isolated(on_the_gpu)()
    assert isolated(lambda: (np.ones((300, 300)) @ np.ones((300, 300)))[0, 0], timeout=60)() == 300


def test_changes_run_first_and_only_in_the_child():
    settings = {}
    assert run(settings.copy, lambda: settings.update(threads=1)).value == {"threads": 1} and not settings


FRESH = """
import ctypes, dataclasses, random, sys, threading, xml.dom.minidom, numpy as np, safe_torch
assert [name for name in sys.modules if name.startswith("safe_torch")] == ["safe_torch"]
@dataclasses.dataclass
class Config: width: int
scale, unused = 3, (n for n in ())
def helper(config): return config.width * scale
@safe_torch.isolated(fresh=True)
def train(config):
    print("training", xml.dom.minidom.Node.ELEMENT_NODE)
    return Config(helper(config)), random.random(), np.random.rand(), "unused" in globals()
def seeded(function): random.seed(1); np.random.seed(1); return function(Config(2))[:3], np.random.rand()
print("before"); assert seeded(train) == seeded(train.__wrapped__)
try: safe_torch.isolated(lambda: next(unused), fresh=True)()
except TypeError as error: print(error)
safe_torch.isolated(lambda: ctypes.string_at(0), fresh=True)()
"""


def test_a_fresh_child_gets_what_it_needs_and_a_script_shows_an_uncaught_report(tmp_path):
    result = script(tmp_path, FRESH)
    assert result.stdout.startswith("before\ntraining 1\ntraining 1\nWith fresh=True, `unused`"), result.stderr
    assert all(word in result.stderr for word in ("safe_torch.Failure", "SIGSEGV", "job.py, line 16", "Cause"))


WITH_LITTLE_HELP = """
import ctypes, threading, time, numpy as np, safe_torch
from safe_torch.forking import machine
machine.platform = type("Other", (), {"machine": lambda: "riscv64"})
threading.Thread(target=time.sleep, args=[99], daemon=True).start(); a = np.ones((300, 300)); a @ a
print(safe_torch.isolated(lambda: (a @ a)[0, 0])())
for function, timeout in ((lambda: ctypes.string_at(0), None), (lambda: time.sleep(99), 0.2)):
    try: safe_torch.isolated(function, timeout=timeout)()
    except safe_torch.Failure as failure: print(failure.name, "SIGSEGV" in failure.report)
"""


def test_it_works_where_threads_cannot_be_paused_nor_a_crash_parked(tmp_path):
    result = script(tmp_path, WITH_LITTLE_HELP, **hiding_signal_masks(tmp_path))
    assert result.stdout == "300.0\nNativeCrash True\nTimeout False\n", result.stderr


TORCH = """
import ctypes, torch, safe_torch
torch.set_num_threads(2); torch.set_default_dtype(torch.float64); x = torch.ones(400, 400); (x @ x).exp2()
def draw(): return ((x @ x + 1).sum().item(), torch.rand(()).item(), torch.is_grad_enabled())
def twice(function):
    torch.manual_seed(0)
    with torch.no_grad(): return function(), draw()
assert twice(safe_torch.isolated(draw)) == twice(safe_torch.isolated(draw, fresh=True)) == twice(draw)
@safe_torch.isolated
def decode(index): return ctypes.string_at(0) if index == 2 else torch.rand(()).item()
class Files(torch.utils.data.Dataset):
    def __len__(self): return 6
    def __getitem__(self, index):
        try: return decode(index)
        except safe_torch.Failure: return -1.0
seen = [row.item() for row in torch.utils.data.DataLoader(Files(), num_workers=2)]
assert seen[2] == -1 and len(set(seen)) == 6, seen
"""


def test_torch_keeps_its_threads_settings_and_random_state_and_a_loader_skips_a_bad_file(tmp_path):
    pytest.importorskip("torch")
    result = script(tmp_path, TORCH)
    assert result.returncode == 0, result.stderr
