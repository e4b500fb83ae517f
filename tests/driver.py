"""Drives a real kernel from outside, as a front end does."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import zmq
from jupyter_client import KernelManager
from jupyter_client.connect import port_names
from jupyter_client.kernelspec import KernelSpecManager

from safe_torch.base import procfs
from safe_torch.evidence import waits

ROOT = Path(__file__).parent.parent
# glibc always sees this at once. Whether it sees a small block freed twice depends on the state of the heap.
BAD_FREE = "import ctypes; ctypes.CDLL(None).free(ctypes.byref(ctypes.create_string_buffer(64), 17))"
SEGFAULT = "import ctypes; ctypes.string_at(0)"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def text_of(message):
    content = message["content"]
    if "traceback" in content:
        return _COLOUR.sub("", "\n".join(content["traceback"]))
    return _COLOUR.sub("", content.get("text") or content.get("data", {}).get("text/plain", ""))


@dataclass
class Cell:
    """One request and all that came back for it."""

    id: str
    messages: list = field(default_factory=list)
    reply: dict | None = None
    idle: bool = False
    prompt: str | None = None

    @property
    def done(self):
        return self.idle and self.reply is not None

    @property
    def ename(self):
        return self.reply.get("ename")

    def of_kind(self, *kinds):
        return [message for message in self.messages if message["msg_type"] in kinds]

    def text(self, *kinds):
        return "".join(map(text_of, self.of_kind(*kinds)))

    @property
    def report(self):
        return self.text("error")

    @property
    def shown(self):
        """All text that was ever on screen, with wrapped lines joined again.

        Any kernel may end a stream message in the middle of a print, so neighbours are joined as front ends join them.
        """
        messages = self.of_kind("stream", "error", "display_data", "update_display_data", "execute_result")
        outputs = itertools.groupby(messages, lambda message: message["content"].get("name") or message["msg_id"])
        return unwrapped("\n".join("".join(map(text_of, pieces)) for _, pieces in outputs))

    @property
    def state(self):
        return self.shown.partition("State:")[2]

    @property
    def displays_left(self):
        left = {}
        for message in self.of_kind("display_data", "update_display_data"):
            left[message["content"].get("transient", {}).get("display_id", message["msg_id"])] = text_of(message)
        return "".join(left.values())


def unwrapped(text):
    return re.sub(r"\n {5,}(?=\S)", " ", text)


def kernel_environment(folder):
    """Keeps a kernel away from the settings and history of whoever runs the tests."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "JPY_"))}
    return inherited | {
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_PATH": str(ROOT / "share/jupyter"),
    }


def hiding_signal_masks(folder):
    """An environment in which /proc shows no thread's signal mask, as under gVisor."""
    (folder / "hiding").mkdir()
    (folder / "hiding/sitecustomize.py").write_text(
        "from safe_torch.base import procfs\n"
        "def read(path, really=procfs.read):\n"
        "    text = really(path)\n"
        "    if text and path.endswith('/stat'):\n"
        "        name, _, rest = text.rpartition(') ')\n"
        "        return name + ') ' + ' '.join(rest.split()[:28] + ['0'] * 4 + rest.split()[32:])\n"
        "    return ''.join(line for line in text.splitlines(True) if not line.startswith('Sig'))\n"
        "procfs.read = read\n"
    )
    return {"PYTHONPATH": f"{folder / 'hiding'}:{ROOT / 'kernel'}"}


def reserved_port():
    """Jupyter frees each port that it picks, so a parallel test can take it before the kernel does.

    The system gives this socket's port to nobody else, and the kernel can still bind it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Notebook:
    def __init__(self, folder, kernel="safe-torch", env=None, arguments=(), manager=None, launch=None, **settings):
        self.folder, self.reports = folder, folder / "reports"
        settings = {"report_dir": self.reports, **settings}
        specs = KernelSpecManager()
        specs.kernel_dirs[:0] = [str(folder / "kernels"), str(ROOT / "share/jupyter/kernels")]
        self._ports = {name: reserved_port() for name in port_names}
        options = {name: holder.getsockname()[1] for name, holder in self._ports.items()}
        options |= {"cache_ports": False, "kernel_name": kernel, "kernel_spec_manager": specs}
        self.manager = KernelManager(**options | (manager or {}))
        self.manager.start_kernel(
            cwd=str(folder),
            env=kernel_environment(folder) | (env or {}),
            extra_arguments=[*(f"--SafeTorch.{name}={value}" for name, value in settings.items()), *arguments],
            **(launch or {}),
        )
        self.cells, self.iopub, self._seen = {}, [], set()
        self.client = self.manager.client()
        self.client.start_channels()
        self.await_kernel()

    def await_kernel(self):
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client.wait_for_ready(60)

    def request(self, kind, content=None, channel="shell", buffers=None, metadata=None, **header):
        if kind == "create_subshell_request" and version("ipykernel").startswith("6."):
            pytest.skip("ipykernel 6 has no subshells")
        message = self.client.session.msg(kind, content or {}, metadata=metadata)
        message["header"].update(header)
        self.client.session.send(getattr(self.client, f"{channel}_channel").socket, message, buffers=buffers)
        return self.cells.setdefault(message["msg_id"], Cell(message["msg_id"]))

    def ask(self, kind, content=None, channel="shell", **header):
        request = self.request(kind, content, channel, **header)
        self.wait(request)
        return request.reply

    def send(self, code, subshell=None, metadata=None, **options):
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True, **options}
        header = {"subshell_id": subshell} if subshell else {}
        return self.request("execute_request", content, metadata=metadata, **header)

    def wait_until(self, condition, seconds=60):
        """Collects messages until the condition holds. False on a timeout."""
        client, poller = self.client, zmq.Poller()
        channels = [client.iopub_channel, client.shell_channel, client.control_channel, client.stdin_channel]
        for channel in channels:
            poller.register(channel.socket, zmq.POLLIN)
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            ready = dict(poller.poll(50))
            for channel in channels:
                if channel.socket in ready:
                    self._file(channel.get_msg(), channel is client.iopub_channel)
            assert ready or self.manager.is_alive(), "the kernel died"
        return True

    def _file(self, message, is_output):
        cell = self.cells.get(message["parent_header"].get("msg_id")) or Cell("")
        if message["msg_type"] == "input_request":
            cell.prompt = message["content"]["prompt"]
        elif not is_output:
            cell.reply = message["content"]
        else:
            self.iopub.append(message)
            if not cell.idle:  # front ends drop what comes later
                cell.messages.append(message)
                cell.idle = message["content"].get("execution_state") == "idle"

    def wait(self, cell, seconds=60):
        assert self.wait_until(lambda: cell.done, seconds), f"no answer in {seconds} s:\n{cell.shown}"
        return cell

    def wait_for_text(self, cell, text, seconds=60):
        assert self.wait_until(lambda: text in cell.shown or cell.done, seconds) and text in cell.shown, cell.shown
        return cell

    def send_and_await_sleep(self, code):
        """For code that prints "go" and sleeps. On any kernel, Python misses a signal just as the sleep begins."""
        pid = self.worker().pid
        cell = self.wait_for_text(self.send(code), "go")
        assert eventually(lambda: (wait := waits.of_process(pid)[pid]) and wait.kind == "sleep")
        return cell

    def run(self, code, seconds=60, **options):
        return self.wait(self.send(code, **options), seconds)

    def ok(self, code, seconds=60, **options):
        cell = self.run(code, seconds, **options)
        assert cell.reply["status"] == "ok", cell.shown
        return cell

    def answer(self, cell, *answers):
        for answer in answers:
            assert self.wait_until(lambda: cell.prompt is not None or cell.done) and not cell.done, cell.shown
            cell.prompt = None
            self.client.input(answer)
        return self.wait(cell)

    def converse(self, code, *answers):
        """For a cell that asks for input, as `%debug` does."""
        return self.answer(self.send(code), *answers)

    def value(self, expression, **options):
        return self.ok(expression, **options).text("execute_result")

    def crash(self, before=""):
        cell = self.run(f"{before}\n{SEGFAULT}" if before else SEGFAULT)
        assert cell.ename == "NativeCrash", cell.shown
        return cell

    def load_native(self, source, name="victim", language="c", loader="CDLL", flags=()):
        """Compiles C or C++ and loads it in the kernel as `lib`."""
        path, library = self.folder / f"{name}.{language}", self.folder / f"lib{name}.so"
        path.write_text(source)
        compiler = "g++" if language == "cpp" else "gcc"
        subprocess.run([compiler, "-O0", "-w", "-shared", "-fPIC", "-pthread", *flags, path, "-o", library], check=True)
        self.ok(f"import ctypes; lib = ctypes.{loader}({str(library)!r})")

    def saved_reports(self):
        return [json.loads(path.read_text()) for path in sorted(self.reports.glob("*.json"))]

    def processes(self):
        """The kernel's living processes, with orphans that an earlier call saw."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= {self.process, *self.process.children(recursive=True)}
        return [process for process in self._seen if is_alive(process)]

    def family(self):
        """Those, less what a living kernel keeps beside its newest snapshot: three for undo, and one failed copy."""
        processes = self.processes()
        spare = _youngest_first(processes, "snapshot")[1:4] + _youngest_first(processes, "failed copy")[:1]
        return [process for process in processes if process not in spare or not is_alive(self.process)]

    def worker(self):
        """The process that runs the cells. Asking takes a cell."""
        return psutil.Process(int(self.value("__import__('os').getpid()")))

    def snapshot(self):
        """The newest dormant process, once the last cell's has reported in."""
        worker, others = self.worker().pid, []

        def has_reported():
            self.ask("kernel_info_request")  # answered after the fork
            children = self.process.children()
            others[:] = [each for each in self.family() if each in children and each.pid != worker]
            return list(map(name_of, others)) == ["snapshot"] and others[0].status() == psutil.STATUS_SLEEPING

        assert eventually(has_reported), others
        return others[0]

    def close(self):
        family = self.processes()
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for holder in self._ports.values():
            holder.close()


def _youngest_first(processes, name):
    def birth(process):
        return ((status := procfs.stat(process.pid)) and status.born) or 0, process.pid

    return sorted((process for process in processes if name_of(process) == name), key=birth, reverse=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def name_of(process):
    """Empty for one that has ended since it was listed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()
    return ""


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def require(found, what):
    """Skips a test whose tool is missing, except in CI, where that would hide it."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")
    return found


def safe_torch(*arguments, **options):
    command = [sys.executable, "-m", "safe_torch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
