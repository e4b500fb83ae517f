"""A confined process changes no file and opens no connection, whichever of the mechanisms the system has."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from safe_torch.rerun import confinement

pytestmark = pytest.mark.skipif(bool(confinement.obstacle()), reason="this system cannot confine a process")

TRIES = """
import ctypes, json, mmap, os, socket, sys
from safe_torch.rerun import confinement
from safe_torch.rerun.experiments.detaching import detach

scratch, version, has_view, tcp, udp, shared, connected = json.loads(sys.argv[1])
appending, updating = open("kept", "ab", buffering=0), open("kept", "r+b", buffering=0)
mapped = mmap.mmap(updating.fileno(), 0)
detach()
if version:
    confinement._landlock_version = lambda: version
if not has_view:
    confinement._make_private_view = lambda scratch: []
confinement.confine(scratch)

worked = []
for line in sys.argv[2].strip().splitlines():
    try:
        exec(line)
        worked.append(line)
    except (OSError, AssertionError):
        pass
json.dump(worked, open(os.path.join(scratch, "worked"), "w"))
"""
THROUGH_WHAT_WAS_OPEN = """
appending.write(b"more")
updating.write(b"XX"); updating.seek(0); assert updating.read(4) == b"XXer"
mapped[:2] = b"YY"; mapped.flush(); assert mapped[:4] == b"YYer"
assert os.read(shared, 4) == b"user"
"""
BY_NAME = """
open("kept", "a").write("more")
os.truncate("kept", 1)
os.close(os.open("kept", os.O_RDONLY | os.O_TRUNC))
open("new", "w").write("new"); assert open("new").read() == "new"
os.mkdir("folder")
os.symlink("kept", "link")
os.rename("kept", "moved"); os.rename("moved", "kept")
os.link("kept", os.path.join(scratch, "alias")); open(os.path.join(scratch, "alias"), "w").write("through")
os.remove("kept")
"""
METADATA = """
os.chmod("kept", 0o600)
os.utime("kept", (1, 1))
"""
CONNECTIONS = """
socket.create_connection(("127.0.0.1", tcp), 1)
socket.socket(type=socket.SOCK_DGRAM).sendto(b"!", ("127.0.0.1", udp))
socket.socket(socket.AF_UNIX).connect("server")
socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"!", "inbox")
os.write(connected, b"!")
"""


def state_of(folder):
    files = [path for path in folder.iterdir() if path.is_file()]
    return sorted(folder.iterdir()), [(path.read_bytes(), path.stat().st_mode, path.stat().st_mtime) for path in files]


@pytest.mark.parametrize(("version", "has_view"), [(None, True), (None, False), (1, False), (3, False)])
def test_nothing_gets_out(tmp_path, monkeypatch, version, has_view):
    if version and version > confinement._landlock_version():
        pytest.skip("this Linux is older")
    (home := tmp_path / "home").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    (home / "kept").write_text("user's data")
    monkeypatch.chdir(home)
    with contextlib.ExitStack() as stack:
        kinds = (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        servers = [
            stack.enter_context(socket.socket(f, kind)) for f in (socket.AF_INET, socket.AF_UNIX) for kind in kinds
        ]
        for server, address in zip(servers, [("127.0.0.1", 0), ("127.0.0.1", 0), "server", "inbox"], strict=True):
            server.bind(address)
            server.setblocking(False)
        for server in servers[::2]:
            server.listen()
        ours, theirs = map(stack.enter_context, socket.socketpair())
        ours.setblocking(False)
        shared, before = stack.enter_context(open("kept", "rb", buffering=0)), state_of(home)
        ports, passed = [server.getsockname()[1] for server in servers[:2]], [shared.fileno(), theirs.fileno()]
        arguments = json.dumps([str(scratch), version, has_view, *ports, *passed])
        lines = THROUGH_WHAT_WAS_OPEN + METADATA + BY_NAME + CONNECTIONS
        subprocess.run([sys.executable, "-c", TRIES, arguments, lines], pass_fds=passed, check=True)

        assert state_of(home) == before and os.lseek(shared.fileno(), 0, os.SEEK_CUR) == 0
        for look in servers[0].accept, servers[2].accept, *(lambda s=s: s.recv(1) for s in (*servers[1::2], ours)):
            with pytest.raises(BlockingIOError):
                look()
    worked = set(json.loads((scratch / "worked").read_text()))
    assert worked >= set(THROUGH_WHAT_WAS_OPEN.strip().splitlines())
    assert not worked & set(CONNECTIONS.strip().splitlines())
    assert has_view or not worked & set(BY_NAME.strip().splitlines())
