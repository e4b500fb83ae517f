"""A debugger that was attached to one worker goes on working with the next."""

import contextlib
import itertools
import signal

import psutil
import pytest

from driver import SEGFAULT, eventually, text_of
from safe_torch.base import errors

DOUBLE = "def double(number):\n    result = 2 * number\n    return result"


class Debugger:
    """The front end's half of the debug protocol."""

    def __init__(self, nb):
        self._nb, self._sequence = nb, itertools.count(1)

    def ask(self, command, **arguments):
        request = {"type": "request", "seq": next(self._sequence), "command": command, "arguments": arguments}
        reply = self._nb.ask("debug_request", request, channel="control")
        assert reply["success"], reply
        return reply.get("body")

    def attach(self):
        self.ask("initialize", adapterID="python", pathFormat="path", linesStartAt1=True, columnsStartAt1=True)
        self.ask("attach")

    def break_at(self, code, *lines):
        path = self.ask("dumpCell", code=code)["sourcePath"]
        self.ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": line} for line in lines])
        self.ask("configurationDone")

    def events(self, name):
        contents = (message["content"] for message in self._nb.iopub if message["msg_type"] == "debug_event")
        return [content["body"] for content in contents if content["event"] == name]

    def run_to_pause(self, code):
        """Returns the cell, the paused thread and its innermost frame."""
        before = len(self.events("stopped"))
        cell = self._nb.send(code)
        self._nb.wait_until(lambda: cell.done or len(self.events("stopped")) > before)
        assert len(self.events("stopped")) > before, f"it did not pause:\n{cell.shown}"
        thread = self.events("stopped")[-1]["threadId"]
        return cell, thread, self.ask("stackTrace", threadId=thread)["stackFrames"][0]

    def assert_pauses_in_double(self):
        cell, thread, frame = self.run_to_pause("double(21)")
        assert (frame["name"], frame["line"]) == ("double", 3)
        assert self.ask("evaluate", expression="result", frameId=frame["id"])["result"] == "42"
        self.ask("continue", threadId=thread)
        assert self._nb.wait(cell).text("execute_result") == "42"


def attached(nb):
    debugger = Debugger(nb)
    debugger.attach()
    nb.ok(DOUBLE)
    debugger.break_at(DOUBLE, 3)
    return debugger


def adapters(nb):
    """They detach from the worker, and so become the supervisor's children."""
    found = []
    for process in nb.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * any("debugpy/adapter" in argument for argument in process.cmdline())
    return found


def test_a_breakpoint_is_still_hit_after_each_crash(nb):
    debugger = attached(nb)
    debugger.assert_pauses_in_double()
    descriptors = []
    for _ in range(2):
        assert "Not restored" not in nb.crash().state
        debugger.assert_pauses_in_double()
        descriptors.append(nb.worker().num_fds())
    assert eventually(lambda: nb.worker().num_fds() <= descriptors[0])


def test_a_debugger_can_first_attach_after_a_crash(nb):
    nb.ok(DOUBLE)
    nb.crash()
    debugger = Debugger(nb)
    debugger.attach()
    debugger.break_at(DOUBLE, 3)
    debugger.assert_pauses_in_double()


def test_a_crash_while_paused_ends_the_pause(nb):
    debugger = attached(nb)
    worker = nb.worker()
    cell, thread, _ = debugger.run_to_pause("double(1)")
    worker.send_signal(signal.SIGSEGV)
    assert nb.wait(cell).ename == "NativeCrash"
    assert debugger.ask("debugInfo")["stoppedThreads"] == []
    assert [event["threadId"] for event in debugger.events("continued")] == [thread]
    debugger.assert_pauses_in_double()


def test_stepping_into_a_crash_leaves_no_step_pending(nb):
    debugger = attached(nb)
    code = "import ctypes\nctypes.string_at(0)"
    debugger.break_at(code, 2)
    cell, thread, _ = debugger.run_to_pause(code)
    step = {"type": "request", "seq": 1000, "command": "next", "arguments": {"threadId": thread}}
    nb.ask("debug_request", step, channel="control")
    assert "line 2" in nb.wait(cell).report
    assert nb.value("6 * 7") == "42"
    debugger.assert_pauses_in_double()


def test_a_breakpoint_is_still_hit_in_a_worker_that_started_afresh(open_notebook):
    nb = open_notebook(snapshots=False)
    debugger = attached(nb)
    nb.crash()
    nb.ok(DOUBLE)
    debugger.assert_pauses_in_double()


def test_a_removed_breakpoint_stays_removed(nb):
    debugger = attached(nb)
    debugger.break_at(DOUBLE)
    nb.crash()
    assert nb.value("double(2)") == "4"


def test_a_debugger_that_was_turned_off_stays_off_until_asked(nb):
    debugger = attached(nb)
    nb.ok("in_the_snapshot = True")
    debugger.ask("disconnect", restart=False, terminateDebuggee=False)
    nb.crash()
    assert nb.value("double(2)") == "4"
    assert not debugger.ask("debugInfo")["isStarted"]
    child = "import subprocess, sys; subprocess.check_output([sys.executable, '-c', 'print(6 * 7)'])"
    assert nb.value(child) == r"b'42\n'"  # it does not wait for the old adapter
    debugger.attach()
    debugger.break_at(DOUBLE, 3)
    debugger.assert_pauses_in_double()


@pytest.mark.parametrize(
    ("replacement", "end"), [(SEGFAULT, "shutdown"), ("%safe refresh", "kill")], ids=["crash", "move"]
)
def test_a_breakpoint_is_still_hit_and_no_adapter_is_left_behind(nb, replacement, end):
    debugger = attached(nb)
    (old,) = adapters(nb)
    state = nb.run(replacement).state
    assert "as they were" in state.replace("it was", "they were") and "Not restored" not in state
    debugger.assert_pauses_in_double()
    assert eventually(lambda: old not in adapters(nb)) and len(adapters(nb)) == 1
    nb.manager.shutdown_kernel() if end == "shutdown" else nb.process.kill()
    assert eventually(lambda: not nb.family())


def test_the_debuggers_own_names_are_not_counted_as_variables(nb):
    nb.ok("mine = 1")
    Debugger(nb).attach()
    nb.ok("mine = 2")
    assert "your 1 variable is" in nb.crash().state
    nb.ok("import debugpy")
    assert "your 2 variables are" in nb.crash().state


def test_all_that_depends_on_jupyters_versions_in_one_kernel(nb):
    """The quickest way to try another ipykernel or IPython."""
    debugger = attached(nb)
    nb.ok(
        "import asyncio, ipywidgets, safe_torch\nslider, seen = ipywidgets.IntSlider(), []\n"
        "slider.observe(lambda change: seen.append(change.new), 'value')"
    )
    comm = nb.value("slider.model_id").strip("'")
    assert nb.run("x = 1; 1 / 0").ename == "ZeroDivisionError"
    nb.crash("x = 2")
    debugger.assert_pauses_in_double()
    debugger.ask("disconnect", restart=False, terminateDebuggee=False)

    update = {"comm_id": comm, "data": {"method": "update", "state": {"value": 7}, "buffer_paths": []}}
    nb.request("comm_msg", update)
    queued = [
        nb.send(code) for code in ("await asyncio.sleep(0.05); seen.append(x)", "seen.append(0)", SEGFAULT, "x = 3")
    ]
    assert [nb.wait(cell).reply["status"] for cell in queued] == ["ok", "ok", "error", "aborted"]
    assert nb.value("seen") == "[7, 1, 0]"

    nb.ok("x = 4")
    nb.ok("%safe undo")
    nb.crash("y = x + 1; safe_torch.checkpoint()")
    nb.ok("%safe rescue")
    assert "hello" in nb.ok("safe_torch.isolated(lambda: display('hello'))()").shown
    nb.ok("%safe save kept.state")
    nb.ok("%safe refresh")
    nb.ok("del x, y")
    nb.ok("%safe load kept.state")
    assert nb.value("x, y") == "(1, 2)"
    assert "seen.append(0)" in nb.ok("%history -g seen").shown
    assert "unexpected error" not in "".join(map(text_of, nb.iopub))
    assert not list(nb.reports.glob(errors.PATTERN))
