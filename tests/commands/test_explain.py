import gzip
import itertools
import json
import os
import subprocess
import sys
import tracemalloc
from argparse import Namespace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diagnosis.builders import cell, segfault
from diagnosis.examples import SPARSE
from safe_torch.commands import explain
from safe_torch.diagnosis import diagnose
from safe_torch.report.explanation import render
from safe_torch.report.json_format import to_json

SAMPLES = Path(__file__).parents[1] / "evidence" / "logs" / "samples"
TEXTS = [path.read_text() for path in sorted(SAMPLES.glob("*.log"))]


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, as_json=False):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return explain.run(Namespace(file=str(path), json=as_json)), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("sample", "rules"),
    [
        ("gdb_threads", [["uncaught-cxx-exception"]]),
        ("gdb_hang", [["condition-variable-destroyed"]]),
        ("lldb", [["several-copies"]]),
        ("macos", [["fork-after-threads"]]),
        ("jvm", [["package-bug"]]),
        ("pyspy", [["lock-file"]]),
        ("ranks", [["cuda-assertion"]]),
        ("windows", [["not-thread-safe", "package-bug"]]),
        ("rust", [["rust-abort"]]),
        ("glibc", [["heap-corruption", "during-destruction"]]),
        ("own_handler", [["fork-after-threads"]]),
        ("faulthandler", [["scipy-sparse-index", "package-bug"]]),
        ("build", [["damaged-library"], ["heap-corruption", "compiler-crash", "faulty-ram"]]),
    ],
)
def test_each_sample_is_explained(run, sample, rules):
    status, out, _ = run((SAMPLES / f"{sample}.log").read_bytes(), as_json=True)
    assert status == 0
    assert [[finding["rule"] for finding in failure["findings"]] for failure in json.loads(out)["failures"]] == rules


def test_the_command_reads_standard_input_and_prints_to_any_terminal():
    log = "caf\u00e9: symbol lookup error: a.so: undefined symbol: f\n".encode("utf-16")
    command = [sys.executable, "-m", "safe_torch", "explain"]
    result = subprocess.run(command, input=log, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and b"caf\\xe9" in result.stdout and b"another version" in result.stdout


def test_a_calm_log_exits_with_one(run):
    status, out, _ = run("epoch 1\n")
    assert status == 1 and "No failure found" in out
    status, out, _ = run("", as_json=True)
    assert (status, json.loads(out)) == (1, {"failures": []})


def test_a_saved_report_is_diagnosed_again_and_keeps_what_history_showed(run):
    crash = segfault(SPARSE, cell("table.to_dense()"))
    crash.findings = diagnose(crash, [crash])[1:]
    status, out, _ = run(to_json(crash).encode("utf-8-sig"))
    assert status == 0
    assert "Cell In[3], line 1: table.to_dense()" in out and "check_invariants" in out and "once before" in out


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (to_json(segfault())[:200], "not valid JSON"),
        ('{"format": "safe-torch-report", "version": 99}', "version is 99"),
        (gzip.compress(b"Segmentation fault"), "compressed with gzip"),
        ('{"app_name":"Python","bug_type":"309"}\n{"threads": 1}', "damaged macOS crash report"),
        (b"\x7fELF\x02\x01", "core dump"),
    ],
    ids=["cut report", "newer report", "archive", "cut macOS report", "core"],
)
def test_what_cannot_be_read_is_refused_with_the_reason(run, content, reason):
    status, out, err = run(content)
    assert (status, out) == (2, "") and reason in err


@pytest.mark.parametrize(("name", "reason"), [("absent.log", "No such file"), ("", "Is a directory")])
def test_a_bad_path_is_refused(tmp_path, capsys, name, reason):
    assert explain.run(Namespace(file=str(tmp_path / name), json=False)) == 2
    assert reason in capsys.readouterr().err


def test_input_past_the_limit_is_refused(run, monkeypatch, capsys):
    monkeypatch.setattr(explain, "SIZE_LIMIT", 1024)
    assert run("x" * 1024)[0] == 1
    status, _, err = run("x" * 1025)
    assert status == 2 and "larger than 1 KiB" in err
    assert explain.run(Namespace(file="/dev/zero", json=False)) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_change_nothing(run, encoding):
    for text in TEXTS:
        assert run(f"caf\u00e9\n{text}".replace("\n", "\r\n").encode(encoding)) == run(text)


def test_a_macos_ips_file(run):
    body = {
        "exception": {
            "type": "EXC_BAD_ACCESS",
            "signal": "SIGSEGV",
            "subtype": "KERN_INVALID_ADDRESS at 0x0000000000000010",
        },
        "threads": [
            {"frames": []},
            {"triggered": True, "frames": [{"imageIndex": 0, "imageOffset": 16, "symbol": "blit"}]},
        ],
        "usedImages": [
            {
                "base": 4096,
                "name": "_draw.so",
                "uuid": "11111111-2222-3333-4444-555555555555",
                "path": "/env/site-packages/draw/_draw.so",
            }
        ],
    }
    status, out, _ = run('{"app_name":"Python","bug_type":"309"}\n' + json.dumps(body, indent=1))
    assert status == 0 and "(SIGSEGV) in draw" in out and "blit" in out and "Upgrade draw" in out


@pytest.mark.parametrize("filler", ["x" * 99 + "\n", "x" * 100], ids=["many lines", "one line"])
def test_memory_does_not_grow_with_the_log(tmp_path, capsys, filler):
    path = tmp_path / "job.log"
    path.write_text("\N{ROCKET}" + filler * 160_000 + "\nSegmentation fault (core dumped)\n", "utf-8")
    tracemalloc.start()
    try:
        status = explain.run(Namespace(file=str(path), json=False))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 0 and peak < path.stat().st_size


splices = st.builds(
    lambda text, start, length: "".join(text.splitlines(keepends=True)[start:][:length]),
    st.sampled_from(TEXTS),
    st.integers(0, 20),
    st.integers(1, 6),
)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(splices, max_size=8))
def test_samples_spliced_together_never_end_in_a_traceback(parts):
    failures = explain.explain(["".join(parts)])
    assert all(failure.findings for failure in failures)
    assert all(line.isprintable() for line in render(failures).splitlines())


def findings(run, log):
    (failure,) = json.loads(run(log, as_json=True)[1])["failures"]
    return failure["findings"]


TABLE = "".join(f"{name} support: yes\n" for name in map("".join, itertools.product("ABCDEFGH", repeat=2)))
STATEMENT = "The plug-in that was loaded for this run does not match\nthe version of its host, so it will be refused.\n"


@pytest.mark.parametrize(
    ("log", "quotation"),
    [
        (
            f"starting\n{STATEMENT}Build settings\n--------\n{TABLE}Goodbye\nAborted (core dumped)\n",
            "match the version",
        ),
        (f"{STATEMENT}Segmentation fault (core dumped)\n", "plug-in that was loaded"),
        ("arena: Unsupported CPU\nmemory allocation of 16 bytes failed\nAborted\n", "Unsupported CPU"),
    ],
)
def test_a_trouble_that_is_stated_before_the_death_leads(run, log, quotation):
    first = findings(run, log)[0]
    assert first["rule"] == "own-words" and quotation in first["cause"]


def test_a_statement_that_the_program_outlived_is_not_quoted(run):
    progress = "".join(f"step {step}: loss 0.{step}\n" for step in range(40))
    assert [each["rule"] for each in findings(run, f"{STATEMENT}{progress}Aborted (core dumped)\n")] == ["unknown"]


@pytest.mark.parametrize(
    ("size", "rule", "certainty"),
    [
        (24, "small-allocation", "possible"),
        (2**36, "failed-allocation", "likely"),
        (2**63, "failed-allocation", "certain"),
    ],
)
def test_only_its_size_can_prove_why_an_allocation_failed(run, size, rule, certainty):
    first = findings(run, f"memory allocation of {size} bytes failed\nAborted\n")[0]
    assert (first["rule"], first["certainty"]) == (rule, certainty)


@pytest.mark.parametrize(
    ("typed", "is_blamed"),
    [
        ("$ python -c 'import os, grid; import mesh; print(mesh.name)'", True),
        (">>> import grid\n>>> grid.load()\n>>> from mesh.io import read", True),
        ("In [1]: import grid, mesh\nIn [2]: mesh.run(1)", False),
    ],
)
def test_an_import_is_suspected_only_if_it_was_typed_last(run, typed, is_blamed):
    causes = [each["cause"] for each in findings(run, f"{typed}\npure virtual method called\nAborted\n")]
    assert any("importing mesh" in cause and "(grid)" in cause for cause in causes) == is_blamed


def test_an_allocation_that_fails_in_an_import_is_not_blamed_on_memory(run):
    log = ">>> import grid, mesh\nterminate called after throwing an instance of 'std::bad_alloc'\nAborted\n"
    first = findings(run, log)[0]
    assert first["certainty"] == "possible" and "order of the imports" in first["advice"]


def test_a_huge_report_is_refused_without_being_parsed(run, monkeypatch):
    monkeypatch.setattr(explain, "JSON_SIZE_LIMIT", 2**20)
    status, _, error = run(to_json(segfault(said="x" * 2**21)))
    assert status == 2 and "limit of 1" in error


def test_secrets_in_a_log_are_not_repeated(run):
    out = run("FATAL: cannot reach postgres://bob:madeUp0123@db/x\nAborted\n")[1]
    assert "bob:***@db" in out and "madeUp0123" not in out
