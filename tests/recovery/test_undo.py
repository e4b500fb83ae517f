"""`%safe undo`, and what it shares with a rescue: a healthy worker makes way, and nothing outside it is harmed."""

import random

import psutil
import pytest

from driver import eventually, is_alive

UNDO = "%safe undo"


def test_it_goes_back_exactly_and_three_cells_at_most(nb):
    assert "no cell to undo" in nb.ok(UNDO).shown
    nb.ok("rows = (n for n in range(9)); data = [0]; same = data")
    for _ in range(4):
        nb.ok("data.append(next(rows)); extra = 1")
    nb.ok("%safe status")
    nb.ok("data.clear", store_history=False)
    assert "3 earlier states" in nb.ok("%safe status").shown
    for cell in (6, 5, 4):
        assert f"In[{cell}] is undone" in nb.ok(UNDO).state
    assert "In[3] cannot be undone: only the last 3" in nb.ok(UNDO).shown
    nb.crash("data.clear()")
    assert nb.value("data, same is data, next(rows)") == "([0, 0], True, 1)"


def test_any_mix_of_cells_errors_crashes_and_undos_matches_a_model(nb):
    choose, states, reach = random.Random(1), [[]], 0
    nb.ok("done = []")
    for step in range(40):
        action = choose.choice(["cell", "cell", "error", "crash", "undo", "undo", "status"])
        if action in ("cell", "error"):
            nb.run(f"done.append({step})" + "; 1 / 0" * (action == "error"))
            states, reach = [*states, [*states[-1], step]], min(reach + 1, 3)
        elif action == "crash":
            nb.crash("done.append(-1)")
        elif action == "status":
            nb.ok("%safe status")
        elif reach:
            assert "is undone" in nb.ok(UNDO).shown
            states, reach = states[:-1], reach - 1
        assert nb.ok("print(done)", store_history=False).shown.strip() == str(states[-1]), (step, action)


def test_it_names_files_and_threads_and_ends_no_job(nb, tmp_path):
    nb.ok("import concurrent.futures as cf, fcntl, subprocess, threading, time; log = open('log', 'a')")
    nb.ok("fcntl.lockf(log, fcntl.LOCK_EX)")
    cell = nb.ok(
        "open('out.csv', 'w').close(); threading.Thread(target=threading.Event().wait, name='poller').start()\n"
        "pool = cf.ProcessPoolExecutor(2); pool.submit(subprocess.run, ['sleep', '99']); pool.submit(int).result()\n"
        "print(subprocess.Popen(['sleep', '99']).pid, *pool._processes)"
    )
    job, *workers = (psutil.Process(int(pid)) for pid in cell.shown.split())
    assert eventually(lambda: any(each.children() for each in workers))
    idle, busy = sorted(workers, key=lambda each: len(each.children()))
    nb.processes()
    state = nb.ok(UNDO).state
    assert "out.csv" in state and '"poller"' in state and f"child process {job.pid}" in state and "lock" not in state
    assert is_alive(job) and is_alive(busy) and not is_alive(idle) and (tmp_path / "out.csv").exists()


def test_a_rescue_spares_later_jobs_and_can_itself_be_undone(nb):
    nb.ok("import safe_torch, subprocess; w = 0")
    nb.crash("w = 99; safe_torch.checkpoint()")
    job = psutil.Process(int(nb.value("w = 1; subprocess.Popen(['sleep', '99']).pid")))
    nb.processes()
    assert "effects of In[3]" in nb.ok("%safe rescue").state
    assert nb.value("w", store_history=False) == "99" and is_alive(job)
    assert "has been used" in nb.ok("%safe rescue").shown and "`%safe rescue" not in nb.ok("%safe report").shown
    nb.ok(UNDO)
    assert nb.value("w") == "1"


@pytest.mark.parametrize(
    "code",
    [
        "%safe rescue\nran = 1",
        "%safe undo\nran = 1",
        "pass\n%safe undo",
        "for _ in 'a':\n    %safe rescue\n    ran = 1",
    ],
)
def test_code_that_would_run_on_the_old_variables_is_refused(veteran, code):
    cell = veteran.run(code)
    assert cell.ename == "UsageError" and "cell of its own" in cell.shown
    assert veteran.value("'ran' in globals()") == "False"


def test_large_data_is_freed_and_undo_says_why_it_cannot(open_notebook):
    nb = open_notebook(undo_memory="64M")
    for change in ("del big", "big = b'y' * 150_000_000"):
        nb.ok("big = b'x' * 150_000_000")
        older = nb.snapshot()
        nb.ok(change)
        assert eventually(lambda older=older: not is_alive(older))
        assert "undo_memory is 64 MiB" in nb.ok(UNDO).shown
    nb.ok("small = 1")
    assert "is undone" in nb.ok(UNDO).shown


def test_it_can_be_turned_off_and_does_not_reach_past_a_move(open_notebook):
    nb = open_notebook(undo_memory=0)
    nb.ok("x = 1")
    assert "turned off" in nb.ok(UNDO).shown and eventually(lambda: len(nb.processes()) == 3)
    nb = open_notebook()
    nb.ok("x = 1")
    nb.ok("%safe refresh")
    assert "moved to a fresh process" in nb.ok(UNDO).shown


def test_a_death_just_after_a_refresh_loses_nothing(nb):
    nb.ok("x = 1")
    nb.ok("%safe refresh")
    max(nb.process.children(), key=lambda process: process.num_threads()).kill()
    assert eventually(nb.saved_reports)
    assert nb.value("x") == "1"


def test_an_isolated_call_that_an_undo_cuts_short_is_not_called_a_crash(nb, tmp_path):
    nb.ok("import concurrent.futures as cf, safe_torch, time\ndef job(): open('begun', 'w').close(); time.sleep(99)")
    nb.ok("call = cf.ThreadPoolExecutor(1).submit(safe_torch.isolated(job))")
    assert eventually((tmp_path / "begun").exists)
    nb.ok("x = 1")
    nb.ok("x = 2")
    nb.ok(UNDO)
    assert "ChildProcessError" in nb.value("call.exception(30)")


def test_a_snapshot_that_cannot_be_used_gives_way_to_the_one_before_it(nb):
    nb.ok("import os; from safe_torch.forking import reviving; x = 1")
    nb.ok("x = 2; reviving.Revival = lambda *_: os._exit(9)")
    state = nb.crash().state
    assert "effects of In[2] were lost" in state and "could not be used" in state and nb.value("x") == "1"
