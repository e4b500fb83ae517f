"""After a crash the namespace is as it was before the cell, and the report says where it is not."""

import os
import signal
import tempfile

import pytest

from driver import SEGFAULT, eventually, name_of


def test_what_no_pickle_could_keep_is_kept(nb):
    nb.ok("import numpy as np\na = np.zeros(4); view = a[:2]\nsquares = (i * i for i in range(9)); next(squares)")
    assert "as they were after In[1]" in nb.crash("a[:] = 7; next(squares); born = 1").state
    assert nb.value("view += 1; a.tolist(), next(squares), 'born' in dir()") == "([1.0, 1.0, 0.0, 0.0], 1, False)"


def test_every_cell_of_run_all_is_kept(nb):
    nb.ok("n = 0")
    cells = [nb.send("n += 1") for _ in range(50)] + [nb.send(SEGFAULT)]
    assert "after In[51]" in nb.wait(cells[-1]).state
    assert nb.value("n") == "50"


def test_a_cell_that_raised_is_kept_too(nb):
    assert nb.run("x = 1; 1 / 0").ename == "ZeroDivisionError"
    nb.crash()
    assert nb.value("x") == "1"


def test_a_front_ends_own_query_is_not_taken_for_a_cell(nb):
    nb.ok("x = 1")
    nb.ok("x", store_history=False)
    nb.ok(" ")
    assert "after In[1]." in nb.crash().state


def test_history_outputs_and_context_variables_go_on(nb):
    nb.ok("import decimal; decimal.getcontext().prec = 5; 'first'")
    nb.crash()
    assert nb.value("Out[1], In[2][:6], decimal.getcontext().prec") == "('first', 'import', 5)"
    tail = nb.ask("history_request", {"hist_access_type": "tail", "n": 3, "raw": True, "output": False})["history"]
    assert [(session, line) for session, line, _ in tail] == [(1, 1), (1, 2), (1, 3)]


def test_asyncio_tasks_and_loggers_go_on(nb):
    nb.ok(
        "import asyncio, logging; logging.basicConfig(); queue = asyncio.Queue()\n"
        "async def double(): return 2 * await queue.get()\ntask = asyncio.create_task(double())"
    )
    nb.crash()
    cell = nb.ok("logging.warning('still here'); queue.put_nowait(21); await task")
    assert cell.text("execute_result") == "42" and "still here" in cell.text("stream")


def test_what_a_background_task_did_between_cells_is_kept(nb):
    nb.ok(
        "import asyncio; seen = []\n"
        "asyncio.get_running_loop().call_later(0.3, lambda: (seen.append(1), open('f', 'w')))"
    )
    assert eventually((nb.folder / "f").exists)
    nb.crash()
    assert nb.value("seen") == "[1]"


def test_what_a_signal_handler_did_between_cells_is_kept(nb):
    nb.ok("import os, signal; seen = []; signal.signal(signal.SIGUSR1, lambda *_: (seen.append(1), open('f', 'w')))")
    nb.snapshot()
    os.killpg(nb.process.pid, signal.SIGUSR1)  # as a job scheduler warns: the supervisor gets it too
    assert eventually((nb.folder / "f").exists)
    nb.crash()
    assert nb.value("seen") == "[1]"


def test_what_a_reader_on_the_loop_did_between_cells_is_kept(nb):
    os.mkfifo(nb.folder / "in")
    nb.ok(
        "import asyncio, os; seen = []; fd = os.open('in', os.O_RDWR)\n"
        "asyncio.get_running_loop().add_reader(fd, lambda: (seen.extend(os.read(fd, 1)), open('f', 'w')))"
    )
    nb.snapshot()
    (nb.folder / "in").write_bytes(b"\x07")
    assert eventually((nb.folder / "f").exists)
    nb.crash()
    assert nb.value("seen") == "[7]"


def test_subshells_keep_their_ids_and_their_work(nb):
    subshell = nb.ask("create_subshell_request", channel="control")["subshell_id"]
    nb.ok("x = 1", subshell=subshell)
    nb.crash()
    assert nb.ask("list_subshell_request", channel="control")["subshell_id"] == [subshell]
    assert nb.value("x", subshell=subshell) == "1"
    assert "Cell In[4], line 1" in nb.run(SEGFAULT, subshell=subshell).report


def test_cells_that_finish_beside_a_busy_subshell_are_named_as_lost(nb):
    subshell = nb.ask("create_subshell_request", channel="control")["subshell_id"]
    nb.ok("import threading; x = 1")
    nb.snapshot()
    busy = nb.wait_for_text(nb.send("print('go', flush=True); threading.Event().wait()", subshell=subshell), "go")
    lost = nb.ok("x = 2").reply["execution_count"]
    state = nb.crash().state
    assert f"In[{lost}] were lost" in state and "a subshell was busy" in state
    assert nb.wait(busy).ename == "NativeCrash" and nb.value("x") == "1"


def test_a_job_with_its_own_session_outlives_the_cell_that_crashed(nb):
    state = nb.crash(
        "import subprocess as sp; sp.Popen(['tail', '-f', '/dev/null'])\n"
        "sp.Popen(['sleep', '600'], start_new_session=True)"
    ).state
    names = [name_of(process) for process in nb.family()]
    assert "(sleep; it runs on" in state and "sleep" in names and "tail" not in names


SLOW_AFTER_FORK = """
#include <pthread.h>
#include <unistd.h>
static void linger(void) { if (!access("linger", F_OK)) usleep(300000); }
__attribute__((constructor)) static void prepare(void) { pthread_atfork(0, linger, 0); }
"""


def test_a_rollback_outlives_a_go_between_that_is_slow_to_exit(nb):
    nb.load_native(SLOW_AFTER_FORK)
    cell = nb.crash("open('linger', 'w').close()")
    nb.ok("import os; os.remove('linger')")
    assert nb.value("'lib' in dir()") == "True", cell.report
    assert len(nb.saved_reports()) == 1


def test_a_dead_snapshot_means_an_older_one_or_a_fresh_worker_and_says_so(nb):
    nb.ok("x = 1")
    nb.ok("x = 2")
    state = nb.crash(f"import os; os.kill({nb.snapshot().pid}, 9)").state
    assert "effects of In[3] were lost" in state and "killed" in state
    nb.snapshot()
    kill = "import os; [os.kill(pid, 9) for pid in children(os.getppid()) if pid != os.getpid()]"
    state = nb.crash(f"from safe_torch.base.procfs import children\n{kill}").state
    assert "all variables were lost" in state and "killed" in state
    assert nb.run("x").ename == "NameError"


@pytest.mark.parametrize("failure", ["1 / 0", "os.abort()", "signal.pause()"])
def test_a_failed_promotion_falls_back_to_a_fresh_process(open_notebook, failure):
    nb = open_notebook(recovery_seconds=4)
    nb.ok(f"import os, signal; x = [1]; get_ipython().parent.parent.init_sockets = lambda: {failure}")
    state = nb.crash().state
    assert "Rolling back failed" in state and "in a fresh process" in state
    assert nb.value("x") == "[1]"


def test_an_unknown_ipykernel_layout_turns_snapshots_off(open_notebook):
    nb = open_notebook(arguments=["--IPKernelApp.exec_lines=del get_ipython().kernel._stderr"])
    nb.ok("x = 1")
    state = nb.crash().state
    assert "all variables were lost" in state and "_stderr" in state
    assert nb.value("6 * 7") == "42"


def test_snapshots_can_be_turned_off(open_notebook):
    nb = open_notebook(snapshots=False)
    nb.ok("x = 1")
    assert len(nb.family()) == 2
    assert "turned off" in nb.crash().state and nb.run("x").ename == "NameError"


def test_status_and_report(nb):
    assert "There is no report" in nb.ok("x = 1\n%safe report").shown
    status = nb.ok("%safe status").shown
    assert "Protected: 1 variable, as of In[1]" in status and " ms" in status
    report = nb.crash().report
    assert report in nb.ok("%safe report").text("display_data")
    assert "%safe status" in nb.run("%safe nonsense").shown


def test_the_markdown_report_has_versions_and_no_home_folder(open_notebook, tmp_path):
    nb = open_notebook(env={"HOME": str(tmp_path)})
    nb.load_native("int fail(void) { return *(int *volatile)0; }")
    nb.run("lib.fail()")
    markdown = nb.ok("%safe report --markdown").shown
    assert "Python 3." in markdown and "~/libvictim.so" in markdown and str(tmp_path) not in markdown


def test_keys_that_are_no_names_neither_offset_the_state_nor_wedge_a_refresh(nb):
    nb.ok("import numpy as np; x = 1; globals()[np.int64(2020)] = globals()['a', 1] = globals()['\\udc80'] = 0")
    nb.ok("x = 2")
    assert "after In[2]" in nb.crash().state and nb.value("x, globals()['a', 1]") == "(2, 0)"
    assert "in a fresh process" in nb.ok("%safe refresh").state and nb.value("x") == "2"
    assert eventually(lambda: len(nb.family()) == 3)


def test_an_idle_kernel_replaces_a_snapshot_that_was_killed(nb):
    nb.ok("x = 1")
    snapshot = nb.snapshot()
    before = set(nb.process.children())
    snapshot.kill()
    assert eventually(lambda: set(nb.process.children()) - before)
    nb.crash()
    assert nb.value("x") == "1"


def test_a_promotion_that_is_killed_leaves_no_socket_folder(open_notebook):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        nb = open_notebook(env={"TMPDIR": folder})
        nb.ok("import os; get_ipython().parent.parent.init_iopub = lambda _: os.kill(os.getpid(), 9)")
        assert "Rolling back failed" in nb.crash().state
        assert not [name for name in os.listdir(folder) if name.startswith("safe-torch")]


@pytest.mark.parametrize(("refusals", "route"), [(3, "as they were"), (25, "fresh process")])
def test_a_refused_fork_does_not_cost_the_snapshot(nb, refusals, route):
    nb.ok(
        "from safe_torch.forking.fork import PlainForker, ThreadKeepingForker\n"
        "def refusing(really, turns):\n"
        f"    def fork(self):\n        if next(turns) < {refusals}: raise OSError('no')\n        return really(self)\n"
        "    return fork\n"
        "for kind in (PlainForker, ThreadKeepingForker):\n"
        "    kind.fork_alone = refusing(kind.fork_alone, iter(range(99)))\n"
        "x = 1"
    )
    assert route in nb.crash().state and nb.value("x") == "1"


def test_no_finaliser_runs_between_the_survey_of_descriptors_and_the_rollback(nb):
    nb.ok(
        "import gc; from safe_torch.worker import fixups; seen = []\n"
        "def spy(really): return lambda *arguments: (seen.append(gc.isenabled()), really(*arguments))[1]\n"
        "fixups.remember, fixups.apply = spy(fixups.remember), spy(fixups.apply)"
    )
    nb.crash()
    assert nb.value("len(seen) > 1, any(seen), gc.isenabled()") == "(True, False, True)"
