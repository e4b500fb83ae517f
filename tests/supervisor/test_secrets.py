"""No secret reaches a report file, the report to paste or the server's log. All of these are made up."""

import subprocess

from driver import SEGFAULT

FAILURES = [
    # Inherited, and cut short by nothing but the crash.
    f"os.write(2, b'using ' + os.environb[b'SERVICE_TOKEN']); {SEGFAULT}",
    # Set by the very cell that dies, which leaves no process to ask.
    "os.environ['LATE_API_KEY'] = 'made' + 'Up-late'\nos.write(2, b'FATAL: bad key made' + b'Up-late\\n'); os._exit(3)",
    "connect('postgresql://bob:madeUp-url@db/x')",
    "connect('db', password='madeUp-argument')",
    "for api_token in ['made' + 'Up-loop']:\n    connect(api_token)",
]


def test_no_secret_leaves(open_notebook, tmp_path):
    with open(tmp_path / "server.log", "wb") as log:
        launch = {"stdout": log, "stderr": subprocess.STDOUT}
        nb = open_notebook(env={"SERVICE_TOKEN": "madeUp-inherited"}, launch=launch)
    nb.ok(f"import os\ndef connect(url, password=None): {SEGFAULT}")
    for code in FAILURES:
        assert nb.run(code).ename in ("NativeCrash", "NativeExit")
        markdown = nb.ok("%safe report --markdown").shown
        assert "madeUp" not in markdown and ("***" in markdown or "loop" in code), markdown
    written = [path.read_text() for path in (tmp_path / "server.log", *nb.reports.glob("*.json"))]
    assert len(written) == 1 + len(FAILURES) and "NativeCrash" in written[0]
    assert "madeUp" not in "".join(written)
