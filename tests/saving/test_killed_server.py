"""A real Jupyter server is killed with all its processes, as a container is."""

import contextlib
import secrets
import subprocess
import sys
import types

import psutil
import requests

from driver import eventually, kernel_environment
from integration.test_jupyterhub import PATIENCE, Kernel, free_ports


def ports_of(process):
    return [(each.laddr.port, each.status) for each in process.net_connections("tcp")]


@contextlib.contextmanager
def notebook_on_a_server(folder):
    (port,), token = free_ports(1), secrets.token_hex()
    options = [f"--port={port}", "--ip=127.0.0.1", "--allow-root", "--ServerApp.base_url=/user/me/"]
    environment = kernel_environment(folder) | {"JUPYTER_TOKEN": token}
    http = requests.Session()
    http.trust_env, http.headers["Authorization"] = False, f"token {token}"

    def start_session(method, path, request):
        session = {"path": "study.ipynb", "name": "study.ipynb", "type": "notebook", "kernel": request}
        return http.post(f"http://127.0.0.1:{port}/user/me/api/sessions", json=session, timeout=PATIENCE).json()[
            "kernel"
        ]

    log = folder / "server.log"
    with log.open("w") as file:
        command = [sys.executable, "-m", "jupyter_server", *options]
        server = psutil.Popen(command, cwd=folder, env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        assert eventually(lambda: (port, "LISTEN") in ports_of(server), PATIENCE), log.read_text()
        user = types.SimpleNamespace(address=f"127.0.0.1:{port}", name="me", token=token, call=start_session)
        yield Kernel(user, name="safe-torch")
    finally:
        for process in [server, *server.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def test_autosave_outlives_a_killed_server(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/safe_torch_config.py").write_text("c.SafeTorch.autosave_seconds = 0.1")
    with notebook_on_a_server(tmp_path) as kernel:
        kernel.value("work = [1, 2]; same = work")
        assert eventually(lambda: list(tmp_path.rglob("autosaves/study_ipynb-*/*.state")))
    with notebook_on_a_server(tmp_path) as kernel:
        greeting = kernel.run("print('work' in globals())").shown
        assert "False" in greeting and "%safe load" in greeting
        kernel.value("%safe load")
        assert kernel.value("work, same is work") == "([1, 2], True)"
