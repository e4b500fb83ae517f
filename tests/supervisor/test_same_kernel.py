"""Everything that the stock kernel does still works through the relay."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from jupyter_client import BlockingKernelClient, KernelManager

from driver import eventually, kernel_environment


def test_rich_output_magics_and_await(nb):
    cell = nb.ok("from IPython.display import HTML; display(HTML('<b>x</b>'))\n%time y = 2\n!echo {y} $(echo z)")
    assert cell.of_kind("display_data")[0]["content"]["data"]["text/html"] == "<b>x</b>"
    assert "Wall time" in cell.shown and "2 z" in cell.shown
    assert nb.value("import asyncio; await asyncio.sleep(0, 7)") == "7"


def test_completion_inspection_and_history(nb):
    nb.ok("unusual_name = 1")
    assert nb.ask("complete_request", {"code": "unusual_n", "cursor_pos": 9})["matches"] == ["unusual_name"]
    assert nb.ask("inspect_request", {"code": "unusual_name", "cursor_pos": 3})["found"]
    history = nb.ask("history_request", {"hist_access_type": "tail", "n": 1, "raw": True, "output": False})
    assert history["history"][0][2] == "unusual_name = 1"


def test_binary_buffers_larger_than_the_journal_go_both_ways(nb):
    nb.ok(
        "import comm\ndef echo(c, _): c.on_msg(lambda m: c.send({}, buffers=[bytes(m['buffers'][0])[::-1]]))\n"
        "comm.get_comm_manager().register_target('echo', echo)"
    )
    payload = os.urandom(5_000_000)
    nb.request("comm_open", {"comm_id": "c", "target_name": "echo", "data": {}})
    sent = nb.request("comm_msg", {"comm_id": "c", "data": {}}, buffers=[payload])
    assert nb.wait_until(lambda: sent.idle)
    assert bytes(sent.of_kind("comm_msg")[0]["buffers"][0]) == payload[::-1]


def test_input(nb):
    cell = nb.send("input('name? ')")
    assert nb.wait_until(lambda: cell.prompt == "name? ")
    nb.client.input("typed")
    assert nb.wait(cell).text("execute_result") == "'typed'"


@pytest.mark.parametrize("how", ["signal", "message"])
def test_one_stop_is_one_keyboard_interrupt(nb, how):
    cell = nb.send_and_await_sleep(
        "import time\ntry: print('go', flush=True); time.sleep(60)\nexcept KeyboardInterrupt: time.sleep(0.5)"
    )
    if how == "signal":
        nb.manager.interrupt_kernel()
    else:
        assert nb.ask("interrupt_request", channel="control")["status"] == "ok"
    assert nb.wait(cell, 20).reply["status"] == "ok"


def test_stop_ends_an_await_at_once(nb):
    cell = nb.wait_for_text(nb.send("import asyncio; print('go', flush=True); await asyncio.sleep(600)"), "go")
    nb.manager.interrupt_kernel()
    assert nb.wait(cell).ename in ("CancelledError", "KeyboardInterrupt")


def test_a_forked_child_that_runs_off_the_end_of_its_cell_just_ends(nb):
    nb.ok("import os; pid = os.fork()")
    assert nb.value("os.waitpid(pid, 0)[1]") == "0"


def test_restart_gives_a_clean_kernel(nb):
    nb.ok("x = 1")
    old = nb.family()
    nb.manager.restart_kernel()
    nb.await_kernel()
    assert nb.run("x").ename == "NameError"
    assert not set(old) & set(nb.family())


def test_exit_in_a_cell_is_no_crash(nb):
    assert nb.ok("exit()").reply["payload"][0]["source"] == "ask_exit"
    assert eventually(lambda: not nb.manager.is_alive())
    assert not nb.saved_reports()


def test_connect_info_lets_a_second_client_in(nb):
    nb.crash()
    printed = nb.ok("%connect_info").text("stream")
    second = BlockingKernelClient()
    second.load_connection_info(json.JSONDecoder().raw_decode(printed)[0])
    second.start_channels()
    try:
        second.wait_for_ready(30)
        assert second.execute("shared = 5", reply=True, timeout=30)["content"]["status"] == "ok"
    finally:
        second.stop_channels()
    assert nb.value("shared") == "5"


@pytest.mark.parametrize("manager", [{"transport": "ipc"}, {"transport_encryption": "required"}], ids=["ipc", "curve"])
def test_other_transports(open_notebook, manager, tmp_path_factory):
    if not KernelManager.class_traits().keys() >= manager.keys():
        pytest.skip("this jupyter_client cannot encrypt")
    if "transport" in manager:
        manager = {**manager, "ip": str(tmp_path_factory.mktemp("s") / "k")}
    nb = open_notebook(manager=manager)
    assert ("curve_secretkey" in nb.manager.get_connection_info()) == ("transport" not in manager)
    nb.ok("x = 1")
    nb.crash()
    assert nb.value("x") == "1"
    assert eventually(nb.client.hb_channel.is_beating)


def test_a_missing_connection_file_is_written_and_removed(tmp_path):
    path = tmp_path / "connection.json"
    command = [sys.executable, "-m", "safe_torch", f"--f={path}", "--InteractiveShell.ast_node_interactivity=none"]
    with subprocess.Popen(command, env=kernel_environment(tmp_path), start_new_session=True) as kernel:
        client = BlockingKernelClient()
        try:
            assert eventually(lambda: path.exists() and path.read_text().endswith("}"))
            client.load_connection_file(str(path))
            client.start_channels()
            asked = {"mode": "get_ipython().ast_node_interactivity"}
            reply = client.execute("", user_expressions=asked, reply=True, timeout=60)["content"]
            assert reply["user_expressions"]["mode"]["data"]["text/plain"] == "'none'"
            client.shutdown()
            assert kernel.wait(30) == 0
        finally:
            client.stop_channels()
            kernel.kill()
    assert not path.exists()


def test_files_beside_the_notebook_do_not_shadow_the_kernels_imports(open_notebook, tmp_path):
    for name in ("json", "zmq", "signal"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "mine.py").write_text("answer = 42")
    nb = open_notebook()
    nb.crash()
    assert nb.value("import mine; mine.answer") == "42"


def test_the_supervisor_imports_neither_ipython_nor_ipykernel():
    code = "import sys, safe_torch.supervisor.app; print({'IPython', 'ipykernel', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_python_and_native_output_keep_their_order(nb):
    cell = nb.ok(
        "import ctypes\nfor i in range(50):\n    print(2 * i)\n    ctypes.CDLL(None).printf(b'%d\\n', 2 * i + 1)"
    )
    assert cell.text("stream").split() == [str(number) for number in range(100)]


def test_half_a_line_is_shown_at_once_and_reads_as_one_with_the_rest(nb):
    cell = nb.send("import os; print('epoch', end='')\nwhile not os.path.exists('go'): pass\nprint('', 40)")
    nb.wait_for_text(cell, "epoch")
    (nb.folder / "go").touch()
    assert len(nb.wait(cell).of_kind("stream")) > 1 and cell.shown == "epoch 40\n"


def test_native_output_is_live_and_never_blocks_on_the_gil(nb):
    cell = nb.send("import ctypes; c = ctypes.PyDLL(None); c.write(2, b'x' * 300_000 + b'end', 300_003); c.pause()")
    nb.wait_for_text(cell, "xend")
    assert not cell.done and len(cell.text("stream")) == 300_003


def test_forked_children_print_and_display(nb):
    cell = nb.ok(
        "import multiprocessing as mp\ndef work(): print('printed'); display('displayed')\n"
        "child = mp.get_context('fork').Process(target=work); child.start(); child.join()"
    )
    assert cell.text("stream", "display_data") == "printed\n'displayed'"


def test_a_forked_childs_prints_keep_their_cell_and_their_order(nb):
    first = nb.ok(
        "import multiprocessing as mp; fork = mp.get_context('fork'); go = fork.Event()\n"
        "late = fork.Process(target=lambda: (go.wait(), print('late'))); late.start()"
    )
    second = nb.ok(
        "go.set(); late.join()\nfor i in range(10):\n    print(i)\n"
        "    child = fork.Process(target=print, args=['x' * 1000 * i]); child.start(); child.join()"
    )
    assert second.text("stream") == "".join(f"{i}\n{'x' * 1000 * i}\n" for i in range(10))
    printed = [each for each in nb.iopub if each["msg_type"] == "stream" and "late" in each["content"]["text"]]
    assert [each["parent_header"]["msg_id"] for each in printed] == [first.id]


def test_the_streams_descriptors_reach_the_cell_while_fd_1_is_captured(nb):
    cell = nb.ok(
        "import os, sys; saved = os.dup(1); os.dup2(os.open(os.devnull, os.O_WRONLY), 1)\n"
        "os.write(1, b'hidden'); os.write(sys.stdout.fileno(), b'shown'); os.dup2(saved, 1);"
    )
    assert cell.text("stream") == "shown"


def test_a_job_with_its_own_group_outlives_a_shutdown(nb):
    job = psutil.Process(int(nb.value("import subprocess; subprocess.Popen(['sleep', '600'], process_group=0).pid")))
    nb.family()
    nb.manager.shutdown_kernel()
    assert eventually(lambda: nb.family() == [job])


def test_a_slow_reader_loses_no_output(nb):
    cell = nb.send("for i in range(6000): display({'text/plain': 'x' * 2000}, raw=True)\nopen('done', 'w').close()")
    assert eventually((nb.folder / "done").exists, 60)
    assert len(nb.wait(cell).of_kind("display_data")) == 6000


def test_a_subshell_runs_beside_the_main_shell(nb):
    subshell = nb.ask("create_subshell_request", channel="control")["subshell_id"]
    nb.ok("import threading; gate = threading.Event()")
    waiting = nb.send("gate.wait()")
    nb.ok("gate.set()", subshell=subshell)
    assert nb.wait(waiting).text("execute_result") == "True"
