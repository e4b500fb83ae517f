"""What only a real kernel has: start-up files, extensions, results, timers, and one move after another."""

import os
import subprocess
import time

import pytest

from driver import SEGFAULT

EXTENSION = """
from IPython.core.magic import Magics, line_magic, magics_class
@magics_class
class Counting(Magics):
    calls = 0
    @line_magic
    def count(self, line):
        self.calls += 1
        return self.calls
def load_ipython_extension(shell):
    print("extension", file=open("effects", "a"))
    shell.register_magics(Counting)
"""
WRAPPER = """
import ctypes
handle = None
def make():
    global handle
    libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p
    handle = libc.malloc(200 << 20); ctypes.memmove(handle, b"hello", 6)
def read():
    handle or make()
    return ctypes.string_at(handle)
def version(): return 1
"""


def test_start_up_files_and_extensions_run_once_and_what_they_made_is_there(open_notebook, tmp_path):
    (start_up := tmp_path / "ipython/profile_default/startup").mkdir(parents=True)
    (start_up.parent / "ipython_config.py").write_text(
        'c.InteractiveShellApp.exec_lines = [\'print("line", file=open("effects", "a"))\']'
    )
    (start_up / "first.py").write_text(
        "import socket; socket.setdefaulttimeout(9); print('file', file=open('effects', 'a')); seen = []\n"
        "import sys; sys.path.append('.'); get_ipython().extension_manager.load_extension('counting')"
    )
    (tmp_path / "counting.py").write_text(EXTENSION)
    nb = open_notebook(env={"IPYTHONDIR": str(tmp_path / "ipython")})
    nb.ok("seen.append(1); mine = 2\n%count")
    assert "Not " not in nb.ok("%safe refresh").state
    assert (tmp_path / "effects").read_text().split() == ["file", "extension", "line"]
    assert nb.value("seen, socket.getdefaulttimeout()") == "([1], 9.0)"
    assert (nb.value("%count"), nb.value("%who_ls")) == ("2", "['mine']")
    assert "already loaded" in nb.ok("%load_ext counting").shown


def test_results_timers_and_edits_are_followed_through_two_moves(nb):
    (wrapper := nb.folder / "wrapper.py").write_text(WRAPPER)
    nb.ok(
        "%load_ext autoreload\n%autoreload 2\nimport gc, signal, wrapper; from wrapper import version; rows = [1]; rows"
    )
    nb.ok("(row for row in rows)")
    nb.ok("signal.alarm(9999); gc.disable(); wrapper.make(); 6 * 7")
    state = nb.ok("%safe refresh").state
    assert "Out[2] (it is or holds a generator)" in state and "wrapper.handle: it holds an address" in state
    assert nb.value("_, _3, Out[1] is rows, wrapper.read(), gc.isenabled()") == "(42, 42, True, b'hello', False)"
    assert "wrapper.handle: it holds an address" in nb.ok("%safe refresh").state
    assert nb.value("wrapper.read(), 9000 < signal.alarm(0) <= 9999") == "(b'hello', True)"
    wrapper.write_text(WRAPPER.replace("return 1", "return 22"))
    os.utime(wrapper, (time.time() + 9,) * 2)
    assert nb.value("wrapper.version(), version()") == "(22, 22)"


def test_numbas_random_numbers_go_on(nb):
    pytest.importorskip("numba")
    nb.ok(
        "import numba, numpy as np\n@numba.njit\ndef draw(seed):\n    if seed: np.random.seed(seed)\n"
        "    return np.random.randn()\ndraw(1); expected = draw(0), draw(0); draw(1);",
        120,
    )
    assert "Not " not in nb.ok("%safe refresh", 120).state
    nb.ok("assert (draw(0), draw(0)) == expected", 120)


def test_a_move_from_the_failure_itself_leaves_a_redirected_stream_behind(nb):
    nb.ok("import contextlib, io, logging; logging.basicConfig(filename='run.log', filemode='w'); logging.error('a')")
    assert nb.run(f"with contextlib.redirect_stdout(io.StringIO()):\n    step = 3; {SEGFAULT}").ename == "NativeCrash"
    assert "thread's own state" in " ".join(nb.ok("%safe rescue --at-crash").state.split())
    assert nb.ok("import gc; logging.error('b'); print(step, gc.isenabled())").shown == "3 True\n"
    assert (nb.folder / "run.log").read_text() == "ERROR:root:a\nERROR:root:b\n"


def test_a_global_that_crashes_or_a_library_that_writes_costs_only_itself(nb):
    constructor = '#include <stdio.h>\n__attribute__((constructor)) void start() { fopen("native.log", "w"); }'
    subprocess.run(
        "gcc -shared -fPIC -x c - -o l.so", shell=True, input=constructor.encode(), cwd=nb.folder, check=True
    )
    (nb.folder / "mine.py").write_text(
        "import ctypes, os\nclass Fatal:\n    def __getstate__(self): os.abort()\n"
        "fatal, library, log = Fatal(), ctypes.CDLL('./l.so'), open('python.log', 'w')\ndef f(): return 1"
    )
    nb.ok("import mine; print('kept', file=open('native.log', 'w')); print('one', file=mine.log)")
    state = nb.ok("%safe refresh").state
    assert "mine.fatal" in state and "mine.library" in state and not nb.saved_reports()
    assert nb.value("print('two', file=mine.log, flush=True); mine.f()") == "1"
    assert [(nb.folder / f"{name}.log").read_text() for name in ("native", "python")] == ["kept\n", "one\ntwo\n"]
