"""Drives a real JupyterLab in a browser, with the clicks and keys of a user."""

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys

import psutil
from playwright.sync_api import expect

from driver import eventually, kernel_environment

PATIENCE_MS = 60_000
BROWSER_FLAGS = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
_USER_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # otherwise cells out of view are not in the page
}

expect.set_options(timeout=PATIENCE_MS)


class Server:
    def __init__(self, folder):
        self.root, self.token = folder / "notebooks", secrets.token_hex(16)
        self.root.mkdir()
        for plugin, settings in _USER_SETTINGS.items():
            path = folder / f"config/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(settings))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = (
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            f"--port={port}",
            f"--ServerApp.root_dir={self.root}",
            # A fifth of the usual limits, so that even a slow machine can flood the server.
            "--ZMQChannelsWebsocketConnection.iopub_msg_rate_limit=200",
            "--ZMQChannelsWebsocketConnection.iopub_data_rate_limit=200000",
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        )
        runtime, log = folder / "runtime", folder / "server.log"
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *options],
                env=kernel_environment(folder) | {"JUPYTER_RUNTIME_DIR": str(runtime), "JUPYTER_TOKEN": self.token},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

        def announced_url():
            """The server moves to another port if ours was taken meanwhile."""
            with contextlib.suppress(OSError, ValueError):
                return json.loads((runtime / f"jpserver-{self._process.pid}.json").read_text())["url"]

        self.url = eventually(announced_url, 60)
        if not self.url:
            self.close()
            raise AssertionError(f"JupyterLab did not start:\n{log.read_text()}")

    def close(self):
        server = psutil.Process(self._process.pid)
        family = [server, *server.children(recursive=True)]
        server.terminate()
        for process in psutil.wait_procs(family, 10)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()


class Lab:
    """One browser tab, with at most one notebook open."""

    def __init__(self, page, server):
        self.page, self.server = page, server
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"{server.url}lab?reset&token={server.token}")
        page.wait_for_function("window.jupyterapp")
        page.evaluate("jupyterapp.restored")
        self.notebook = page.locator(".jp-NotebookPanel")
        self.cells = self.notebook.locator(".jp-CodeCell")
        self.dialog = page.locator(".jp-Dialog")

    def command(self, name, **arguments):
        self.page.evaluate("async (call) => { await jupyterapp.commands.execute(...call) }", [name, arguments])

    def launch(self, kernel):
        self.page.locator(".jp-LauncherCard[data-category=Notebook]", has_text=kernel).click()
        self.wait_for_kernel()

    def open(self, name):
        self.command("docmanager:open", path=name)
        self.wait_for_kernel()

    def reload(self):
        """Comes back to the same notebook and kernel, which may be busy."""
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        name = self.page.evaluate("jupyterapp.shell.currentWidget.context.path")
        self.page.goto(f"{self.server.url}lab/tree/{name}")
        self.page.wait_for_function(
            """() => {
                const context = window.jupyterapp?.shell.currentWidget?.sessionContext
                return context?.isReady && context.session?.kernel?.connectionStatus === "connected"
                    && context.kernelDisplayStatus !== "initializing"
            }"""
        )

    def wait_for_kernel(self):
        """Lab ignores Shift+Enter until then, and its indicator says "idle" even before there is a kernel."""
        self.page.wait_for_function(
            """() => {
                const context = jupyterapp.shell.currentWidget?.sessionContext
                return context?.isReady && context.session?.kernel && context.kernelDisplayStatus === "idle"
            }"""
        )

    def start(self, code):
        """In the empty cell at the end."""
        count = self.cells.count()
        cell = self.cells.nth(count - 1)
        cell.locator(".cm-content").click()
        self.page.keyboard.insert_text(code)
        self.page.keyboard.press("Shift+Enter")
        expect(self.cells).to_have_count(count + 1)
        return cell

    def start_again(self, cell):
        cell.locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")

    def run(self, code):
        return finished(self.start(code))

    def answer(self, cell, text):
        """Once the cell asks."""
        box = cell.locator(".jp-Stdin-input:not(.jp-OutputArea-stdin-hiding *)")  # an answered one lingers
        box.fill(text)
        box.press("Enter")

    def press_stop(self):
        self.notebook.locator("jp-button[data-command='notebook:interrupt-kernel']").click()

    def enable_debugger(self):
        """The button lights up before the debugger has attached; the variables are listed after."""
        self.notebook.locator(".jp-DebuggerBugButton").click()
        expect(self.page.locator(".jp-DebuggerVariables")).to_contain_text("special variables")

    def set_breakpoint(self, cell, line):
        slots = cell.locator(".cm-breakpoint-gutter > .cm-gutterElement")
        slots.nth(line).click()  # the first is a hidden spacer
        expect(self.page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)

    def close_notebook(self):
        """Saves it and shuts its kernel down. Returns its path."""
        name = self.page.evaluate(
            """async () => {
                const panel = jupyterapp.shell.currentWidget, name = panel.context.path
                await panel.sessionContext.shutdown()
                await panel.context.save()
                panel.dispose()
                return name
            }"""
        )
        return self.server.root / name


def output(cell):
    return cell.locator(".jp-OutputArea").first


def finished(cell):
    expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))
    return cell


def photograph(lab, name, cells=()):
    """For a person to look at: set SCREENSHOTS to a folder."""
    if folder := os.environ.get("SCREENSHOTS"):
        clip = None
        if cells:
            first, last = cells[0].bounding_box(), cells[-1].bounding_box()
            clip = first | {"height": last["y"] + last["height"] - first["y"]}
        lab.page.screenshot(path=f"{folder}/{name}.png", clip=clip)
