"""What a rollback cannot keep is named, and nothing stale is written over what the failed cell saved."""

import dbm.dumb
import re
import shelve

import pytest


@pytest.fixture
def nb(veteran, tmp_path):
    veteran.ok(f"%reset -f\nimport gc, os; gc.collect(); os.chdir({str(tmp_path)!r})")
    return veteran


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        ("db['new'] = 1; db.sync()", {"new": 1}),
        ("db['new'] = 1", {"new": 1}),
        ("db['small'] = 'y' * 99; db.close()", {"small": "y" * 99}),
        ("del db['small']", {"small": None}),
        ("pass", {}),
    ],
)
def test_a_shelf_keeps_both_what_it_had_and_what_the_failed_cell_stored(nb, tmp_path, failing, expected):
    nb.ok(
        "import dbm.dumb, shelve; db = shelve.Shelf(dbm.dumb.open('db'))\n"
        "db['small'] = db['grown'] = 0; db.sync(); db['grown'] = 'x' * 999"
    )
    assert ("database db changed" in nb.crash(failing).state) == bool(expected)
    nb.ok("db['later'] = 2; db.close()")
    whole = {"small": 0, "grown": "x" * 999, "later": 2} | expected
    with shelve.Shelf(dbm.dumb.open(tmp_path / "db", "r")) as db:
        assert dict(db) == {key: value for key, value in whole.items() if value is not None}


def test_a_writeback_cache_is_written_only_if_it_cannot_be_stale(nb):
    nb.ok("import dbm.dumb, shelve; open_it = lambda: shelve.Shelf(dbm.dumb.open('db'), writeback=True)")
    nb.ok("db = open_it(); db['runs'] = []; db['runs'].append(1)")
    assert "cache" not in nb.crash().state
    assert "old_cache" in nb.crash("db['runs'].append(2); db.sync()").state
    assert nb.value("db.close(); db.old_cache, open_it()['runs']") == "({'runs': [1]}, [1, 2])"


def test_gdbm_is_closed_rather_than_let_write_stale_tables(nb):
    pytest.importorskip("dbm.gnu")
    nb.ok("import dbm.gnu; db = dbm.gnu.open('db', 'c'); db['a'] = '1'")
    assert "writing to file db" in nb.crash("for n in range(999): db[str(n)] = 'x'\ndb.sync()").state
    assert nb.run("db['b'] = '2'").ename == "error"
    assert nb.value("len(dbm.gnu.open('db', 'w'))") == "1000"


def test_hdf5_keeps_a_flush_that_left_the_length_alone(nb):
    pytest.importorskip("h5py")
    nb.ok("import h5py, numpy as np; h = h5py.File('a.h5', 'w'); h['d'] = np.zeros(999); h.attrs['n'] = 0; h.flush()")
    nb.crash("h.attrs.modify('n', 5); h.flush(); h['more'] = np.ones(99_999)")
    assert nb.value("h.attrs['note'] = 1; h.close(); int(h5py.File('a.h5').attrs['n'])") == "5"


def test_a_buffer_that_cannot_be_seen_is_named_only_if_it_may_have_been_flushed(nb):
    source = '#include <fstream>\nstd::ofstream f;\nextern "C" void start() { f.open("rows", std::ios::app); f << 1; }'
    nb.load_native(
        source + '\nextern "C" void flush() { f.flush(); }\nextern "C" void end() { f.close(); }', "x", "cpp"
    )
    nb.ok("lib.start()")
    assert "twice" not in nb.crash("os.system('echo >> rows')").state
    assert "for rows, that will be in it twice" in nb.crash("lib.flush()").state
    nb.ok("lib.end()")


def test_no_exit_status_is_made_up(nb):
    nb.ok(
        "import subprocess as sp\n"
        "early, meanwhile, late, collected = [sp.Popen(['sh', '-c', f'read _ <{n}; exit {n}']) for n in range(4)\n"
        "                                     if not os.mkfifo(str(n))]\n"
        "def end(n, job): open(str(n), 'w').close(); os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)\n"
        "end(0, early)"
    )
    state = nb.crash("early.wait(); end(1, meanwhile); end(3, collected); collected.wait()").state
    assert "exit status of child process collected" in state and "early" not in state
    nb.crash()
    assert nb.value("open('2', 'w').close(); early.wait(), meanwhile.wait(), late.wait()") == "(0, 1, 2)"
    assert nb.run("collected.kill(); collected.wait()").ename == "ChildProcessError"
    assert not nb.ok("del collected; gc.collect();").shown


def test_asyncio_learns_a_childs_true_end_and_its_tasks_are_named(nb):
    nb.ok(
        "import asyncio; os.mkfifo('go'); job = await asyncio.create_subprocess_shell('read _ <go; exit 7')\n"
        "async def watch(): return await job.wait()\ntask = asyncio.create_task(watch())"
    )
    assert "may repeat their work: watch()" in nb.crash().state
    assert nb.value("open('go', 'w').close(); await task") == "7"
    assert "repeat" not in nb.crash().state


def leave_out(advice, size=1 << 20):
    return (
        f"import mmap, numpy as np; untouched = np.zeros(1 << 20); raw = mmap.mmap(-1, {size}, mmap.MAP_PRIVATE)\n"
        f"raw[:] = b'x' * len(raw); raw.madvise({advice}, len(raw) // 2); held = [np.frombuffer(raw)[-9:]]"
    )


@pytest.mark.parametrize("advice", [10, 18], ids=["DONTFORK", "WIPEONFORK"])
def test_memory_that_a_fork_leaves_out_is_named_and_never_passed_on(nb, advice):
    nb.ok(leave_out(advice))
    assert re.search(r"raw.*left out of forks", nb.ok("%safe save state").shown) and nb.value("raw[-1]") == "120"
    for _ in range(2):
        state = nb.crash().state
        assert "memory raw (" in state and "memory in held (" in state and "untouched" not in state
        assert "left out of forks" in nb.run("%safe rescue held").shown
    assert "left out of forks" in nb.ok("%safe rescue --at-crash").shown
    assert nb.value("[name in globals() for name in ('raw', 'held', 'untouched')]") == "[False, False, True]"


def test_a_gap_is_closed_and_named_wherever_it_lies(open_notebook):
    nb = open_notebook()  # of its own, since this leaves a hole in the heap
    nb.ok(leave_out(10))
    nb.ok(
        "import ctypes; small = np.ones(60000, 'u1'); page = ctypes.c_void_p(small.ctypes.data + 8191 & ~4095)\n"
        "ctypes.CDLL(None).madvise(page, 8192, 10)"
    )
    assert "memory small (" in nb.crash().state
    assert nb.run("raw[-1]").ename == "NativeCrash"


def test_a_checkpoint_knows_its_gaps(nb):
    """At this depth Python 3.11 maps 16 KiB for its frames, which is the size of the gap."""
    nb.ok("import safe_torch\ndef deep(n): return deep(n - 1) if n else safe_torch.checkpoint()")
    assert nb.run(f"{leave_out(10, 32768)}; deep(104); 1 / 0").ename == "ZeroDivisionError"
    assert "memory raw (" in nb.ok("%safe rescue").shown


def test_a_mild_loss_does_not_hide_a_fatal_one(nb):
    nb.ok(
        "import multiprocessing as mp, types; ours, theirs = mp.Pipe()\n"
        "(child := mp.get_context('fork').Process(target=theirs.recv, daemon=True)).start()\n"
        "envs = types.SimpleNamespace(seen=mp.RawArray('d', 4), pipes=[ours]); pid = child.pid; del ours, theirs, child"
    )
    state = nb.crash().state
    nb.ok("os.kill(pid, 9)")
    assert "shared memory in envs" in state and "socket in envs" in state


def test_the_cpu_clock_is_named_only_to_those_who_read_it(nb):
    assert "CPU time" not in nb.crash().state
    nb.ok("from time import process_time; start = process_time()")
    assert "CPU time, as process_time gives it, counts from zero" in nb.crash().state
