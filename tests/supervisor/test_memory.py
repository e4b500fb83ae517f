"""Limits are a setting or files in a temporary folder. No test comes near the machine's own."""

import psutil
import pytest

from driver import eventually
from safe_torch.evidence import memory

MIB = 1 << 20
GROW = "import time; held = []\nfor _ in range(60):\n    held.append(b'x' * 20_000_000); time.sleep(0.05)"


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def version_2(root, limit=600 * MIB):
    """The limit is on the parent, as it is for a container in a pod."""
    write_tree(
        root,
        {
            "self/cgroup": "0::/pod/box",
            "self/mountinfo": f"30 20 0:26 / {root}/fs rw - cgroup2 cgroup2 rw",
            "fs/pod/box/memory.max": "max",
            "fs/pod/box/memory.events": "oom 0\noom_kill 0",
            "fs/pod/memory.max": limit,
            "fs/pod/memory.swap.max": 0,
            "fs/pod/memory.current": 400 * MIB,
            "fs/pod/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {200 * MIB}\nslab_reclaimable 0",
        },
    )
    return root / "self"


def test_a_nested_version_2_limit_is_found_and_cache_is_not_counted(tmp_path):
    groups = memory.cgroups(version_2(tmp_path))
    assert [group.limit() for group in groups] == [None, 600 * MIB, None]
    assert (groups[1].used(), groups[0].oom_kills()) == (100 * MIB, 0)


def test_a_version_1_limit_is_found_inside_a_container(tmp_path):
    files = {
        "self/cgroup": "0::/\n4:memory:/docker/abc/inner",
        "self/mountinfo": "1 2 0:3 / /x rw - cgroup2 none rw\n"
        f"3 2 0:4 /docker/abc {tmp_path}/m\\040n rw - cgroup c rw,memory",
        "m n/inner/memory.limit_in_bytes": 9223372036854771712,
        "m n/memory.limit_in_bytes": 500 * MIB,
        "m n/memory.usage_in_bytes": 300 * MIB,
        "m n/memory.stat": f"total_inactive_file {50 * MIB}\ntotal_active_file 0",
        "m n/memory.oom_control": "oom_kill_disable 0\noom_kill 2",
    }
    write_tree(tmp_path, files)
    inner, outer = memory.cgroups(tmp_path / "self")
    assert (inner.limit(), outer.limit(), outer.used(), outer.oom_kills()) == (None, 500 * MIB, 250 * MIB, 2)


def test_a_cell_that_outgrows_the_setting_costs_only_itself(open_notebook):
    nb = open_notebook(memory_limit="600M")
    nb.ok("kept = [1]")
    for _ in range(2):
        cell = nb.run(GROW)
        assert cell.ename == "OutOfMemory" and cell.shown.count("running low") == 1
        for text in ("line 3", "600 MiB", "more than when the cell began", "Largest variables: held"):
            assert text in cell.report
    assert nb.value("kept, 'held' in dir()") == "([1], False)"


def test_a_thread_that_outgrows_the_limit_between_cells_costs_no_cell(open_notebook):
    nb = open_notebook(memory_limit="600M")
    nb.ok(f"import threading; kept = 1; threading.Timer(0.5, exec, [{GROW!r}]).start()")
    assert eventually(nb.saved_reports)
    cell = nb.ok("kept")
    assert "running low" in cell.shown and "background work was stopped" in cell.shown
    assert cell.text("execute_result") == "1"


def test_children_count_and_shared_pages_count_once(open_notebook):
    nb = open_notebook(memory_limit="600M")
    nb.ok("import multiprocessing as mp, time; data = b'x' * 250_000_000; fork = mp.get_context('fork')")
    nb.ok("ps = [fork.Process(target=time.sleep, args=[2.5]) for _ in range(4)]; [p.start() for p in ps]; ps[0].join()")
    cell = nb.run(f"p = fork.Process(target=exec, args=[{GROW!r}]); p.start(); p.join()")
    assert cell.ename == "OutOfMemory" and nb.value("len(data)") == "250000000"


def test_a_child_counts_from_its_birth(open_notebook):
    nb = open_notebook(memory_limit="300M")
    leak = "held = [b'x' * 10_000_000 for _ in range(150)]"  # over in well under a second
    cell = nb.run(f"import multiprocessing as mp; p = mp.Process(target=exec, args=[{leak!r}]); p.start(); p.join()")
    assert cell.ename == "OutOfMemory", cell.shown


def test_a_leaking_child_runs_again_only_to_be_ended_and_an_older_one_goes_on(open_notebook):
    nb = open_notebook(memory_limit="400M")
    nb.ok(
        "import multiprocessing as mp, os, signal, subprocess, time\n"
        "older = subprocess.Popen(['sleep', '600'])\n"
        "def leak():\n"
        "    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT, signal.SIGTERM]); held = []\n"
        "    while not signal.sigtimedwait([signal.SIGCONT], 0.01): held.append(b'x' * 5_000_000)\n"
        "    with open('pending', 'w') as file: file.write(str([each.name for each in signal.sigpending()]))"
    )
    older = psutil.Process(int(nb.value("older.pid")))
    assert nb.run("p = mp.get_context('fork').Process(target=leak); p.start(); p.join()").ename == "OutOfMemory"
    said = nb.folder / "pending"  # on a busy machine it may be killed before it has written
    assert not (said.exists() and said.read_text()) or "SIGTERM" in said.read_text()
    assert eventually(lambda: older.status() == psutil.STATUS_SLEEPING)


def test_mapped_files_do_not_count(open_notebook):
    nb = open_notebook(memory_limit="300M")
    cell = nb.ok(
        "import mmap, time\nwith open('big', 'w+b') as f:\n    f.truncate(400 << 20)\n"
        "    m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ); m[::4096]; time.sleep(1.5)"
    )
    assert cell.shown == ""


def test_the_snapshot_gives_way_and_says_so(open_notebook):
    nb = open_notebook(memory_limit="600M")
    nb.ok("import numpy as np, time; a = np.ones(45_000_000)")
    rewrite = "for part in np.split(a, 20): part += 1; time.sleep(0.05)\ntime.sleep(1)"
    assert "unprotected" in nb.ok(rewrite).shown
    nb.crash()
    assert nb.value("float(a[-1])") == "2.0"
    assert "all variables were lost" in (state := nb.crash(rewrite).state) and "to make room" in state


def test_a_cell_is_stopped_before_the_containers_limit(open_notebook, tmp_path):
    nb = open_notebook(proc_self=version_2(tmp_path))
    nb.ok("import os, time; kept = 1")
    cell = nb.run(
        "held = []\nfor step in range(40):\n    held.append(b'x' * (20 << 20))\n"
        "    with open('next', 'w') as f: print((400 + 20 * step) << 20, file=f)\n"
        "    os.replace('next', 'fs/pod/memory.current'); time.sleep(0.05)"
    )
    assert cell.ename == "OutOfMemory" and "container's limit" in cell.report
    assert nb.value("kept") == "1"


def test_where_the_container_dies_whole_a_failed_copy_near_the_limit_makes_way_for_a_cell(open_notebook, tmp_path):
    nb = open_notebook(proc_self=version_2(tmp_path))
    write_tree(tmp_path, {"fs/pod/box/memory.oom.group": 1})
    nb.crash("step = 7")
    nb.ok("1")
    write_tree(tmp_path, {"fs/pod/memory.current": 750 * MIB})
    nb.ok("%safe rescue step")
    assert nb.value("step") == "7" and "container's limit" in nb.run("%safe rescue step").shown


def test_a_neighbour_filling_the_container_stops_no_cell(open_notebook, tmp_path):
    nb = open_notebook(proc_self=version_2(tmp_path))
    cell = nb.ok("import time\nwith open('fs/pod/memory.current', 'w') as f: print(899 << 20, file=f)\ntime.sleep(2)")
    assert "running low" in cell.shown


@pytest.mark.parametrize("rises", [True, False])
def test_sigkill_is_called_out_of_memory_only_if_the_counter_rose_in_that_cell(open_notebook, tmp_path, rises):
    nb = open_notebook(proc_self=version_2(tmp_path))
    bump = "with open('fs/pod/box/memory.events', 'w') as f: print('oom_kill 1', file=f)\n"
    nb.ok("import os\n" + bump * (not rises))
    cell = nb.send("input()\n" + bump * rises + "os.kill(os.getpid(), 9)")
    assert nb.wait_until(lambda: cell.prompt is not None)
    nb.client.input("")
    assert ("did not rise" in nb.wait(cell).shown) != rises
    assert nb.saved_reports()[0]["memory"]["oom_kills"] == rises


def test_the_hubs_advice_only_warns(open_notebook):
    nb = open_notebook(env={"MEM_LIMIT": str(200 * MIB)})
    assert "MEM_LIMIT" in nb.ok("import time; big = b'x' * 300_000_000; time.sleep(2)").shown


def test_the_system_would_pick_the_worker_first(nb):
    nb.crash()
    pids = [nb.worker().pid, nb.snapshot().pid, nb.process.pid]
    worker, snapshot, supervisor = (int(memory.procfs.read(f"/proc/{pid}/oom_score_adj")) for pid in pids)
    assert worker > snapshot == supervisor or supervisor == 1000


def test_an_isolated_call_that_outgrows_the_limit_costs_only_itself(open_notebook):
    nb = open_notebook(memory_limit="400M")
    cell = nb.ok(
        f"import safe_torch; before = 1\ntry: safe_torch.isolated(exec)({GROW!r}, {{}})\n"
        "except safe_torch.Failure as failure: print(failure.name)"
    )
    assert "isolated call was killed" in cell.shown and nb.value("before") == "1"
