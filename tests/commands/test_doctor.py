import ctypes
import errno
import json
import platform
import re
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

from driver import ROOT, kernel_environment, safe_torch, unwrapped
from safe_torch.base.settings import SafeTorch
from safe_torch.commands.checkup import surroundings, system

on_x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="signal frames are decoded on x86-64 only")


def doctor(folder, settings=None, env=None, **options):
    """The exit status, and each topic's lines."""
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config/safe_torch_config.json").write_text(json.dumps({"SafeTorch": settings or {}}))
    done = safe_torch("doctor", env=kernel_environment(folder) | (env or {}), **options)
    assert done.stderr == ""
    topics = {}
    for verdict, topic, text in re.findall(r"^(ok|warn|FAIL) +(.{16})(.*)", unwrapped(done.stdout), re.MULTILINE):
        topics[topic.strip()] = topics.get(topic.strip(), "") + f"{verdict}: {text}\n"
    return done.returncode, topics


@on_x86_64
def test_a_healthy_machine(tmp_path):
    status, topics = doctor(tmp_path, {"memory_limit": "3G"})
    assert status == 0
    for topic in ("Catching", "Rollback", "Fault address", "Native stacks", "Deadlocks", "Settings", "Reports"):
        assert topics[topic].startswith("ok"), topics[topic]
    for topic in ("System", "Stack overflow", "Threads"):
        assert topics[topic].startswith("ok"), topics[topic]
    assert "3.0 GiB (SafeTorch.memory_limit)" in topics["Memory limit"]
    assert "/dev/shm" in topics["Shared memory"]
    assert "the server's Python" in topics["Kernelspec"]
    assert [path.name for path in tmp_path.iterdir()] == ["config"]  # no report, and no history


def test_no_snapshots_is_a_failure(tmp_path):
    status, topics = doctor(tmp_path, {"snapshots": False})
    assert status == 1 and topics["Catching"].startswith("ok")
    assert topics["Rollback"].startswith("FAIL") and "Remedy: Remove SafeTorch.snapshots" in topics["Rollback"]


def test_without_proc_only_catching_works(tmp_path):
    status, topics = doctor(tmp_path, {"use_proc": False})
    assert status == 1 and topics["Catching"].startswith("ok")
    for topic in ("Rollback", "Native stacks", "Deadlocks", "Memory limit"):
        assert not topics[topic].startswith("ok") and "Linux with /proc" in topics[topic]


def test_under_gvisor_a_crash_costs_one_cell(tmp_path):
    sandbox = ["runsc", "--rootless", "--network=none", "--ignore-cgroups", "do"]
    if not shutil.which("runsc") or subprocess.run([*sandbox, "true"], capture_output=True, check=False).returncode:
        pytest.skip("gVisor's runsc is not installed, or cannot run here")
    command = [*sandbox, sys.executable, "-m", "safe_torch", "doctor"]
    done = subprocess.run(command, env=kernel_environment(tmp_path), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert re.search("warn +System .*hides signal masks", unwrapped(done.stdout))
    assert "not tested" not in done.stdout  # the second crash was caught too


@pytest.mark.parametrize(
    ("options", "verdict"), [("(null)", "ok"), ("OverMemoryKill", "warn"), ("OverMemoryKill,UsePss", "ok")]
)
def test_slurm(tmp_path, monkeypatch, options, verdict):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho 'JobAcctGatherParams     = {options}'")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert [check.verdict for check in system.checks(SafeTorch()) if check.topic == "Slurm"] == [verdict]


def test_a_package_that_needs_an_older_ipykernel_is_named(tmp_path, monkeypatch):
    (tmp_path / "pinning-1.dist-info").mkdir()
    (tmp_path / "pinning-1.dist-info/METADATA").write_text(
        "Name: pinning\nRequires-Dist: ipykernel<7\nRequires-Dist: ipykernel<6; extra == 'old'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (found,) = (check.found for check in system.checks(SafeTorch()) if "pinning" in check.found)
    assert "pinning needs ipykernel<7" in found


def test_the_supported_versions_are_those_that_the_package_asks_for(monkeypatch):
    required = (ROOT / "setup.cfg").read_text().split()
    assert all(name + versions in required for name, versions in system.SUPPORTED.items())
    monkeypatch.setitem(system.SUPPORTED, "ipython", ">=999")
    (check,) = (check for check in system.checks(SafeTorch()) if check.topic == "Jupyter")
    assert check.verdict == "warn" and "ipython>=999" in check.found


def test_logs_of_our_own_errors_are_pointed_to(tmp_path):
    assert surroundings.error_logs(str(tmp_path / "absent")) == []
    (tmp_path / "errors-1.log").touch()
    (check,) = surroundings.error_logs(str(tmp_path))
    assert str(tmp_path / "errors-1.log") in check.found


def deny_ptrace():
    """A seccomp filter on this child alone, like a strict container's."""
    load_number, jump_if_equal, give, ptrace, fail_with, allow = 0x20, 0x15, 0x06, 101, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, ptrace)]
    steps += [(give, 0, 0, fail_with | errno.EPERM), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", len(steps), ctypes.addressof(code))
    if prctl(no_new_privileges, 1, 0, 0, 0) or prctl(set_seccomp, filter_mode, program, 0, 0):
        raise OSError("the filter was refused")


@on_x86_64
def test_without_ptrace_stacks_come_from_proc(tmp_path):
    status, topics = doctor(tmp_path, preexec_fn=deny_ptrace)
    assert status == 0 and topics["Fault address"].startswith("ok")
    assert topics["Native stacks"].startswith("warn: Native frames are read through /proc")
    assert "ptrace is not permitted" in topics["Native stacks"] and "seccomp" in topics["Native stacks"]


def test_a_kernel_that_cannot_start(tmp_path):
    (tmp_path / "ipykernel.py").write_text("raise ImportError('this ipykernel is damaged')")
    status, topics = doctor(tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert status == 1 and topics["Start-up"].startswith("FAIL") and "pip check" in topics["Start-up"]
    assert "this ipykernel is damaged" in topics["Start-up"]
    assert "Catching" not in topics and "Kernelspec" in topics


def test_a_bad_set_up_warns_but_does_not_fail(tmp_path):
    (tmp_path / "file").touch()
    for name, python in (("moved", "/gone/bin/python"), ("mine", sys.executable)):
        (tmp_path / "data/kernels" / name).mkdir(parents=True)
        (tmp_path / "data/kernels" / name / "kernel.json").write_text(
            json.dumps({"argv": [python, "-m", "safe_torch"]})
        )
    (tmp_path / "first").mkdir()
    (tmp_path / "first/jupyter_server_config.py").write_text("c.MappingKernelManager.default_kernel_name = 'absent'")
    settings = {"stal_seconds": 3, "memory_limit": "plenty", "report_dir": str(tmp_path / "file/reports")}
    # An empty stand-in for /proc/self hides the limit of any container that the tests run in.
    env = {"JUPYTER_CONFIG_PATH": str(tmp_path / "first"), "MEM_LIMIT": "2G"}
    status, topics = doctor(tmp_path, settings | {"proc_self": str(tmp_path / "first")}, env)
    assert status == 0
    assert "Did you mean stall_seconds?" in topics["Settings"] and "'plenty'" in topics["Settings"]
    assert topics["Reports"].startswith("warn") and "SafeTorch.report_dir" in topics["Reports"]
    assert topics["Memory limit"].startswith("warn") and "MEM_LIMIT" in topics["Memory limit"]
    assert re.search(r"warn: moved .* /gone/bin/python, which is gone", topics["Kernelspec"])
    assert re.search(r"ok: mine .* this Python", topics["Kernelspec"])
    assert re.match(r"warn: absent .* is not installed", topics["Default kernel"])


def test_no_kernelspec(monkeypatch, tmp_path):
    monkeypatch.setattr("jupyter_core.paths.jupyter_path", lambda: [str(tmp_path)])
    check = next(surroundings.kernels())
    assert check.verdict == "warn" and "safe-torch install" in check.remedy


@pytest.mark.parametrize(("size", "verdict"), [(64 << 20, "warn"), (2 << 30, "ok"), (0, "ok")])
def test_shared_memory(monkeypatch, size, verdict):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=size, free=size))
    check = surroundings.shared_memory()
    assert check.verdict == verdict and ("--shm-size" in check.remedy) == (verdict == "warn")


def test_no_shared_memory(tmp_path):
    assert surroundings.shared_memory(str(tmp_path / "absent")).verdict == "warn"
