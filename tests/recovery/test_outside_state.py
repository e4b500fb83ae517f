"""Files, pipes, sockets, locks and timers across a recovery: each works, or fails at once and is named."""

import fcntl
import gzip
import os
import random
import socket
import sqlite3
import stat
import subprocess
import sys
import tarfile
import zipfile

import pytest

from driver import eventually, name_of

KILL = "import os; os.kill(os.getpid(), 9)"


@pytest.fixture
def nb(veteran, tmp_path):
    """One kernel for all, with no variables and in a folder of the test's own."""
    veteran.ok(f"%reset -f\nimport gc, os; gc.collect(); os.chdir({str(tmp_path)!r})")
    return veteran


def is_locked(path, lock=fcntl.flock):
    with open(path, "a") as file:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def test_a_file_being_read_keeps_its_place_even_when_deleted(nb):
    nb.ok("import tempfile; rows = tempfile.TemporaryFile(buffering=0); rows.write(b'abcdef'); rows.seek(2)")
    nb.crash("rows.read(2)")
    assert nb.value("rows.read(2)") == "b'cd'"


def test_buffered_writes_land_once(nb, tmp_path):
    fates = {
        "idle": ("pass", "ok!"),
        "flushed": ("log.flush()", "ok!"),
        "extended": ("log.write(' more'); log.flush()", "ok more!"),
        "shared": ("print('not ok', end=' ', file=open(log.name, 'a'), flush=True)", "not ok ok!"),
        "closed": ("log.close()", "ok!"),
    }
    cases = [(mode, fate) for mode in ("a", "a+", "w") for fate in fates if (mode, fate) != ("w", "closed")]
    cases += [("w+", "idle"), ("w+", "flushed")]
    nb.ok(f"logs = [open(mode + fate, mode) for mode, fate in {cases}]\nfor log in logs: log.write('ok')")
    state = nb.crash("\n".join(f"log = logs[{i}]; {fates[fate][0]}" for i, (_, fate) in enumerate(cases))).state
    nb.ok("for log in logs: log.write('!'); log.close()")
    assert [(tmp_path / "".join(case)).read_text() for case in cases] == [fates[fate][1] for _, fate in cases]
    assert "Not restored" not in state and "buffered" not in state


def test_appends_of_any_size_keep_what_was_buffered_and_all_that_reached_the_disk(nb, tmp_path):
    rng, sizes = random.Random(1), (0, 1, 100, 8191, 8193, 30_000, 300_000)
    kinds = [("open", "a"), ("open", "w"), ("gzip.open", "at"), ("gzip.open", "wt")]
    cases = [(*rng.choice(kinds), rng.choice(sizes), rng.choice(sizes), rng.random() < 0.3) for _ in range(40)]
    noise = rng.randbytes(300_000).hex()
    (tmp_path / "noise").write_text(noise)
    nb.ok(
        f"import gzip; noise, cases = open('noise').read(), {cases}\n"
        "def write(file, start, size):\n"
        "    for at in range(start, start + size, 3000): file.write(noise[at : min(at + 3000, start + size)])\n"
        "files = [eval(opener)(str(i), mode) for i, (opener, mode, *_) in enumerate(cases)]\n"
        "for file, case in zip(files, cases): write(file, 0, case[2])"
    )
    failed = nb.crash(
        "for f, (*_, kept, added, flush) in zip(files, cases): write(f, kept, added); flush and f.flush()"
    )
    nb.ok("for file in files: file.write('!'); file.close()")
    for index, (opener, _, kept, added, is_flushed) in enumerate(cases):
        data = (tmp_path / str(index)).read_bytes()
        text = (data if opener == "open" else gzip.decompress(data)).decode()
        assert text == noise[: len(text) - 1] + "!", cases[index]
        assert (kept + added if is_flushed else kept) < len(text) <= kept + added + 1, cases[index]
    assert "Not restored" not in failed.state


def test_a_native_log_goes_on_and_a_native_journal_stops_with_its_database(nb, tmp_path):
    nb.ok(
        "def make(name, data, flags=0):\n"
        "    os.write(number := os.open(name, os.O_CREAT | os.O_WRONLY | flags), data); return number\n"
        "log, events = make('log', b'a'), make('x.tfevents.1', bytes(1))\n"
        "data, journal = make('db', bytes(1)), make('db.wal', bytes(1), os.O_APPEND)"
    )
    state = nb.crash("for number in log, events, journal: os.write(number, b'b')").state
    nb.ok("for number in log, events: os.write(number, b'c')")
    assert [nb.run(f"os.write({name}, b'c')").ename for name in ("data", "journal")] == ["OSError", "OSError"]
    assert [(tmp_path / name).read_bytes() for name in ("log", "x.tfevents.1")] == [b"abc", b"\0bc"]
    assert "file db (it depends on db.wal" in state
    nb.ok("for number in log, events, data, journal: os.close(number)")


def test_c_buffers_land_once_and_a_kill_leaves_them_in_doubt(nb, tmp_path):
    nb.ok(
        "import ctypes; c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p\n"
        "files = [ctypes.c_void_p(c.fopen(name, mode)) for name, mode in ((b'a', b'a'), (b'b', b'a'), (b'c', b'w'))]\n"
        "for file in files: c.fputs(b'one', file)"
    )
    nb.crash("c.fflush(files[0]); c.fflush(files[2]); os.system('printf one >> b')")
    nb.ok("for file in files: c.fputs(b'!', file); c.fclose(file)\nlog = open('log', 'a'); log.write('once')")
    assert [(tmp_path / name).read_text() for name in "abc"] == ["one!", "oneone!", "one!"]
    assert "buffered for log may be missing" in nb.run(f"log.flush(); {KILL}").state
    assert nb.value("log.close(); open('log').read()") == "'once'"


def test_an_old_handle_cannot_write_over_what_the_failed_cell_made(nb, tmp_path):
    nb.ok(
        "import bz2, csv, io, tarfile, zipfile\nblob = open('blob', 'w+b'); blob.write(b'one')\n"
        "bundle = tarfile.open('a.tar', 'w'); archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('a', '1')\n"
        "packed = bz2.open('a.bz2', 'ab'); rows = csv.writer(file := open('a.csv', 'w')); gone = open('gone', 'a')"
    )
    state = nb.crash(
        "blob.write(b'two'); blob.flush(); bundle.addfile(tarfile.TarInfo('b')); bundle.close(); os.remove('gone')\n"
        "archive.writestr('b', '2'); archive.close(); packed.write(b'x'); packed.close()\n"
        "rows.writerow('a'); file.close()"
    ).state
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("blob", "bundle", "archive", "packed", "in rows", "gone"):
        assert f"writing to file {name} (" in state
    uses = "blob.write(b'x') bundle.addfile(tarfile.TarInfo()) archive.open('c','w') packed.write(b'x') gone.write('x')"
    for use in uses.split():
        assert "open the file again" in nb.run(use).report or nb.run(use).ename == "ValueError"
    assert nb.run("rows.writerow('b')").ename == "ValueError"
    assert nb.value("blob.seek(0); blob.read()") == "b'onetwo'"
    nb.ok("%reset -f\nimport gc; gc.collect()")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert zipfile.ZipFile(tmp_path / "a.zip").namelist() == ["a", "b"]
    with tarfile.open(tmp_path / "a.tar") as bundle:
        assert bundle.getnames() == ["b"]


def test_unfinished_archives_go_on(nb, tmp_path):
    (tmp_path / "old.gz").write_bytes(gzip.compress(b"zero "))
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        old.writestr("zero", "0")
    nb.ok(
        "import gzip, zipfile; texts = [gzip.open('old.gz', 'at'), gzip.open('new.gz', 'wt')]\n"
        "zips = [zipfile.ZipFile('old.zip', 'a'), zipfile.ZipFile('new.zip', 'w')]; zips[1].writestr('a', '1')\n"
        "for text in texts: text.write('one ')\nnoise = os.urandom(100_000).hex()"
    )
    noise = nb.ok("print(noise, end='')").text("stream")
    state = nb.crash(
        "for text in texts: text.write(noise)\ntexts[0].flush()\nfor each in zips: each.writestr('undone', noise)"
    ).state
    nb.ok("for text in texts: text.write(' two'); text.close()\nzips[1].writestr('b', '2')\nfor z in zips: z.close()")
    assert gzip.decompress((tmp_path / "old.gz").read_bytes()).decode() == f"zero one {noise} two"
    one, part, two = gzip.decompress((tmp_path / "new.gz").read_bytes()).decode().split(" ")
    assert (one, two) == ("one", "two") and noise.startswith(part)
    archives = [zipfile.ZipFile(tmp_path / name) for name in ("old.zip", "new.zip")]
    assert [[each.read(name) for name in each.namelist()] for each in archives] == [[b"0"], [b"1", b"2"]]
    assert "Not restored" not in state


def test_a_parquet_writer_goes_on_unless_its_file_was_finished(open_notebook, tmp_path):
    parquet, nb = pytest.importorskip("pyarrow.parquet"), open_notebook()
    nb.ok(
        "import pyarrow as pa, pyarrow.parquet as pq; rows = lambda *values: pa.table({'x': values})\n"
        "going, done = (pq.ParquetWriter(name, rows(1).schema) for name in ('going', 'done'))\n"
        "going.write_table(rows(1)); done.write_table(rows(1))"
    )
    state = nb.crash("going.write_table(rows(*range(9999))); done.write_table(rows(2)); done.close()").state
    nb.ok("going.write_table(rows(3)); going.close()")
    assert nb.run("done.write_table(rows(3))").ename == "OSError" and "writing to file done" in state
    assert [parquet.read_table(tmp_path / name)["x"].to_pylist() for name in ("going", "done")] == [[1, 3], [1, 2]]


def test_hdf5_files_keep_all_that_was_flushed_and_all_that_was_cached(open_notebook):
    pytest.importorskip("h5py")
    nb = open_notebook()
    nb.ok(
        "import h5py, numpy as np; grown, cached = h5py.File('grown', 'w'), h5py.File('cached', 'w')\n"
        "rows = grown.create_dataset('rows', data=[1], maxshape=[None]); grown.flush(); cached['early'] = np.ones(999)"
    )
    state = nb.crash(
        "for i in range(9): grown[str(i)] = cached[str(i)] = np.ones(99_999)\nrows.resize([2]); grown.flush()"
    ).state
    assert "grown changed after the snapshot, and was opened again" in state and "Not restored" not in state
    assert (
        nb.value("rows[1] = 2; grown['late'] = cached['late'] = 1; grown.close(); cached.close(); bool(rows)")
        == "False"
    )
    assert nb.value("grown = h5py.File('grown'); len(grown), grown['rows'][:].tolist()") == "(11, [1, 2])"
    assert (
        nb.value("cached = h5py.File('cached'); list(cached), int(sum(cached['early']))") == "(['early', 'late'], 999)"
    )


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_goes_on_unless_a_transaction_was_overtaken(nb, tmp_path, journal):
    nb.ok(
        "import sqlite3\nidle, waiting, overtaken = dbs = [sqlite3.connect(name) for name in 'abc']\n"
        f"for db in dbs: db.executescript('pragma journal_mode={journal}; pragma cache_size=5; create table t(x)')\n"
        "add = lambda db, rows: db.executemany('insert into t values (?)', [['x' * 999]] * rows)\n"
        "add(overtaken, 300); overtaken.commit(); add(waiting, 1); overtaken.execute('insert into t values (1)')\n"
        "del db, dbs"
    )
    state = nb.crash("add(idle, 300); idle.commit(); overtaken.execute('update t set x = x || x')").state
    assert "file overtaken (c changed while a transaction" in state and "idle" not in state and "waiting" not in state
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        sqlite3.connect(tmp_path / "b", timeout=0).execute("insert into t values (0)")
    assert nb.run("add(overtaken, 1)").ename == "ProgrammingError"
    nb.ok("overtaken = sqlite3.connect('c')\nfor db in idle, waiting, overtaken: add(db, 1); db.commit(); db.close()")
    for name, rows in zip("abc", (301, 2, 301), strict=True):
        db = sqlite3.connect(tmp_path / name)
        assert db.execute("select count(*), max(length(x)) from t").fetchall() == [(rows, 999)]
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_a_copy_that_only_sends_the_variables_harms_no_file(open_notebook, tmp_path):
    nb = open_notebook()
    nb.ok(
        "import gzip; get_ipython().parent.parent.init_sockets = lambda: 1 / 0\n"
        "logs = open('a', 'a'), open('b', 'a'), gzip.open('c', 'at')\nfor log in logs: log.write('once')"
    )
    assert "in a fresh process" in nb.crash("logs[0].flush(); logs[2].write('!'); logs[2].close()").state
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == "once"
    assert gzip.decompress((tmp_path / "c").read_bytes()) == b"once!"


def test_a_rescue_keeps_ports_and_locks_and_harms_no_file(open_notebook, tmp_path):
    nb = open_notebook()
    nb.ok(
        "import fcntl, gzip, os, socket, safe_torch; server = socket.create_server(('127.0.0.1', 0))\n"
        "log, packed = open('log', 'a'), gzip.open('packed', 'wt'); fcntl.flock(log, fcntl.LOCK_EX)"
    )
    nb.crash(
        "log.write('one '); packed.write('one '); packed.flush(); safe_torch.checkpoint()\n"
        "log.write('two '); log.flush(); packed.write('two '); packed.flush()"
    )
    nb.ok("log.write('between '); log.flush(); packed.close()")
    state = nb.ok("%safe rescue").state
    assert "its writer goes on in _packed.restored" in state and "buffered" not in state and is_locked(tmp_path / "log")
    nb.ok("packed.write('three'); packed.close()")
    assert gzip.decompress((tmp_path / "_packed.restored").read_bytes()) == b"one three"
    nb.ok("log.write('three'); log.close(); socket.create_connection(server.getsockname()); server.accept()")
    assert (tmp_path / "log").read_text() == "one two between three"
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"one two "


def test_files_that_changed_during_the_cell_are_named(nb, tmp_path, tmp_path_factory):
    named, held = tmp_path_factory.mktemp("named"), tmp_path_factory.mktemp("held")
    nb.ok(f"import pathlib; os.makedirs('runs/1'); open('earlier', 'w'); out = pathlib.Path(*{held.parts})")
    state = nb.crash(
        f"for path in 'runs/1/best.pt', f'{named}/{{1}}.pt', out / 'x', '.' + 'hidden': open(path, 'w').close()"
    ).state
    listing = state.partition("changed while the cell ran stay as they are: ")[2].splitlines()[0].partition(". ")[0]
    listing = listing.removesuffix(".").removesuffix(", and perhaps others")
    assert {name.strip(" .") for name in listing.split(",")} == {"runs/1/best.pt", f"{named}/1.pt", f"{held}/x"}
    assert "and 16 more" in nb.crash("for i in range(20): open(f'{i}.npy', 'w').close()").state


def test_locks_are_taken_again_where_they_are_free(nb, tmp_path):
    nb.ok(
        "import fcntl, threading; whole, part, taken = [open(name, 'w') for name in ('whole', 'part', 'taken')]\n"
        "fcntl.flock(whole, fcntl.LOCK_EX); fcntl.lockf(part, fcntl.LOCK_EX, 1); fcntl.flock(taken, fcntl.LOCK_EX)\n"
        "threading.Timer(0, int).start()"
    )
    rival = subprocess.Popen(
        ["flock", tmp_path / "taken", "sh", "-c", "touch got; cat"], stdin=subprocess.PIPE, cwd=tmp_path
    )
    state = nb.crash("taken.close()\nwhile not os.path.exists('got'): pass").state
    rival.communicate()
    assert is_locked(tmp_path / "whole") and is_locked(tmp_path / "part", fcntl.lockf)
    assert "Not restored: the lock on file taken (" in state and "whole" not in state


def test_a_filelock_is_still_held_and_can_be_released(nb, tmp_path):
    pytest.importorskip("filelock")
    nb.ok("import filelock; guard = filelock.FileLock('guard'); guard.acquire();")
    assert "Not restored" not in nb.crash().state
    assert nb.value("guard.is_locked") == "True" and is_locked(tmp_path / "guard")
    nb.ok("guard.release(); guard.acquire(); guard.release()")
    assert not is_locked(tmp_path / "guard")


def test_a_port_and_a_lock_are_taken_back_from_a_forked_child(nb, tmp_path):
    nb.ok(
        "import fcntl, signal, socket; server = socket.create_server(('127.0.0.1', 0))\n"
        "guard = open('guard', 'w'); fcntl.flock(guard, fcntl.LOCK_EX)\nif not (child := os.fork()): signal.pause()"
    )
    state = nb.crash().state
    nb.ok("os.kill(child, 9); socket.create_connection(server.getsockname()).close(); server.accept()[0].close()")
    assert "server" not in state and "guard" not in state and is_locked(tmp_path / "guard")


def test_plumbing_within_the_process_comes_back_with_its_unread_bytes(nb):
    nb.ok(
        "import selectors, socket\nr, w = os.pipe(); os.write(w, b'pipe')\n"
        "a, b = socket.socketpair(); a.send(b'pair')\n"
        "server = socket.create_server(('127.0.0.1', 0)); c = socket.create_connection(server.getsockname())\n"
        "d, _ = server.accept(); c.send(b'tcp'); event = os.eventfd(5); copy = os.dup(event)\n"
        "waiting = selectors.DefaultSelector(); waiting.register(r, 1)"
    )
    failed = nb.crash("os.read(r, 9), b.recv(9), d.recv(9), os.eventfd_read(event), waiting.register(event, 1)")
    assert "Not restored" not in failed.state
    assert nb.value("[key.fd for key, _ in waiting.select(0)] == [r]") == "True"
    assert nb.value("os.eventfd_write(copy, 1); os.read(r, 9), b.recv(9), d.recv(9), os.eventfd_read(event)") == (
        "(b'pipe', b'pair', b'tcp', 6)"
    )
    nb.ok("waiting.register(event, 1)\nfor number in r, w, event, copy: os.close(number)")


def test_a_server_in_a_thread_goes_on(open_notebook, tmp_path):
    nb = open_notebook()
    nb.ok(
        "import asyncio, os, socket, threading; loop = asyncio.new_event_loop()\n"
        "async def greet(_, writer): writer.write(b'hello'); writer.close()\n"
        "threading.Thread(target=loop.run_forever, daemon=True).start()\n"
        "start = lambda job: asyncio.run_coroutine_threadsafe(job, loop).result(20)\n"
        "tcp = start(asyncio.start_server(greet, '127.0.0.1')); start(asyncio.start_unix_server(greet, 'door'))\n"
        "os.chmod('door', 0o600); udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(('127.0.0.1', 0))"
    )
    port = int(nb.value("tcp.sockets[0].getsockname()[1]"))
    for _ in range(2):
        assert "Not restored" not in nb.crash().state
        with socket.create_connection(("127.0.0.1", port), 20) as caller:
            assert caller.recv(9, socket.MSG_WAITALL) == b"hello"
    nb.ok("caller = socket.socket(socket.AF_UNIX); caller.connect('door'); udp.sendto(b'!', udp.getsockname())")
    assert nb.value("caller.recv(9), udp.recv(9), start(asyncio.sleep(0, 7))") == "(b'hello', b'!', 7)"
    assert stat.S_IMODE((tmp_path / "door").stat().st_mode) == 0o600


def test_timers_and_watches_go_on(nb):
    nb.ok(
        "import ctypes, select, signal, struct; c = ctypes.CDLL(None); watch = c.inotify_init()\n"
        "c.inotify_add_watch(watch, b'.', 0x100); timer = c.timerfd_create(1, 0)\n"
        "c.timerfd_settime(timer, 0, struct.pack('4l', 0, 10**7, 0, 10**7), None)\n"
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 600, 700)"
    )
    assert "Not restored" not in nb.crash("c.timerfd_settime(timer, 0, bytes(32), None); signal.alarm(0)").state
    assert nb.value("open('new', 'w').close(); b'new' in os.read(watch, 999), len(os.read(timer, 8))") == "(True, 8)"
    assert nb.value("left, interval = signal.setitimer(signal.ITIMER_REAL, 0); 500 < left < 600, interval") == (
        "(True, 700.0)"
    )
    nb.ok("os.close(watch); os.close(timer); signal.signal(signal.SIGALRM, signal.SIG_DFL); signal.alarm(1)")
    assert "the alarm timer" in nb.run("signal.pause()").state


def test_a_dead_connection_fails_at_once_and_is_named_however_deep(nb):
    with socket.create_server(("127.0.0.1", 0)) as server:
        nb.ok(
            f"import select, socket, types; line = socket.create_connection({server.getsockname()})\n"
            "waiting = select.epoll(); waiting.register(line, select.EPOLLIN); client = line; del line\n"
            "for _ in range(20): client = types.SimpleNamespace(inner=[client], spare=list(map(str, range(999))))"
        )
        assert "Not restored: socket in client." in nb.crash().state
    assert nb.value("[len(waiting.poll(0)) for _ in range(3)]") == "[1, 0, 0]"
    nb.ok("for _ in range(20): client = client.inner[0]")
    assert nb.run("client.send(b'x')").ename == "BrokenPipeError"
    assert nb.value("client.recv(1), client.getsockname()[0]") == "(b'', '127.0.0.1')"


def test_an_http_client_with_only_idle_connections_is_no_loss(nb):
    pytest.importorskip("requests")
    command = [sys.executable, "-um", "http.server", "0", "--bind", "127.0.0.1", "--protocol", "HTTP/1.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = server.stdout.readline().partition("(")[2].partition(")")[0]
            nb.ok(f"import requests; session = requests.Session(); session.trust_env = False; session.get({url!r});")
            assert "Not restored" not in nb.crash().state
            assert nb.value(f"session.get({url!r}).status_code") == "200"
        finally:
            server.kill()


def test_queues_and_zmq_sockets_fail_instead_of_waiting(open_notebook):
    nb = open_notebook()
    nb.ok(
        "import multiprocessing, zmq; mp = multiprocessing.get_context('fork'); manager = mp.Manager()\n"
        "table, jobs = manager.dict(a=1), mp.Queue(); mp.Process(target=jobs.get, daemon=True).start()\n"
        "context = zmq.Context(); line = context.socket(zmq.PAIR)"
    )
    state = nb.crash("table['a'] = 2").state
    assert all(text in state for text in ("queue jobs", "socket line", "zmq context context", "proxy table"))
    uses = ("jobs.get()", "line.recv()", "context.socket(zmq.PAIR)")
    assert [nb.run(use).ename for use in uses] == ["OSError", "ZMQError", "OSError"]
    assert nb.value("table['a']") == "2"


def test_a_child_is_not_taken_for_finished(nb):
    nb.ok("import subprocess as sp; job = sp.Popen(['sleep', '600'], stdout=sp.PIPE); sp.Popen(['sleep', '9']).pid")
    state = nb.crash().state
    assert "child process job" in state and "(sleep; it runs on" in state
    assert nb.value("job.poll() is None") == "True" and nb.run("job.wait(0.01)").ename == "TimeoutExpired"
    assert nb.run("job.stdout.read()").ename == "ConnectionResetError"
    assert nb.value("job.terminate(); job.wait()") == "-15"
    os.kill(int(state.partition("(sleep; it")[0].split()[-1]), 9)
    assert eventually(lambda: "sleep" not in map(name_of, nb.family()))


def test_shared_memory_is_named_whatever_holds_it(nb):
    nb.ok(
        "import mmap, multiprocessing as mp, numpy as np\n"
        "plain = np.asarray(np.memmap('m', mode='w+', shape=8)); raw = mp.RawArray('i', 4); flag = mp.Event()\n"
        "view = np.frombuffer(mmap.mmap(-1, 8)); edits = np.memmap('m', mode='c'); own = np.ones(8)"
    )
    state = nb.crash("plain[0] = 7").state
    for text in ("mapped file plain", "shared memory raw", "shared lock flag", "shared memory view"):
        assert text in state
    assert "edits" not in state and "own" not in state and "writing" not in state
    assert nb.value("plain[1] = 8; list(open('m', 'rb').read(2))") == "[7, 8]"


def test_a_lost_threads_holder_and_its_locks_are_named(open_notebook):
    nb = open_notebook()
    nb.ok(
        "import ctypes, os, threading, types; busy, free = threading.Lock(), threading.Lock(); r, w = os.pipe()\n"
        "def work():\n    with busy: os.write(w, b'.'); go.wait(); ctypes.string_at(0)\n"
        "go = threading.Event(); client = types.SimpleNamespace(thread=threading.Thread(target=work, daemon=True))\n"
        "client.thread.start(); os.read(r, 1)"
    )
    state = nb.run("go.set(); client.thread.join()").state
    assert "a thread in client" in state and "lock busy" in state and "free" not in state


def test_native_output_stays_in_order_in_a_file_and_leaves_a_dead_pipe(open_notebook, tmp_path):
    nb = open_notebook()
    nb.ok(
        "import os; saved = os.dup(1), os.dup(2); fd = os.open('log', os.O_CREAT | os.O_WRONLY)\n"
        "os.dup2(fd, 1); os.dup2(fd, 2); os.write(1, b'a')"
    )
    nb.crash("os.write(2, b'b')")
    nb.ok("os.write(1, b'c'); os.write(2, b'd')")
    assert (tmp_path / "log").read_text() == "abcd"
    nb.ok("r, w = os.pipe(); os.dup2(w, 1); os.close(r)")
    assert "redirection" in nb.crash().state
    cell = nb.ok("os.write(1, b'out'); os.write(saved[1], b'err');")
    assert {each["content"]["name"]: each["content"]["text"] for each in cell.of_kind("stream")} == {
        "stdout": "out",
        "stderr": "err",
    }


@pytest.mark.parametrize("opening", ["duckdb.connect('a.db')", "duckdb.connect(); db.execute(\"attach 'a.db'\")"])
@pytest.mark.parametrize(("before", "after"), [("", ""), ("", "; checkpoint a"), ("; create table a.u(i int)", "")])
def test_duckdb_cannot_write_over_what_the_failed_cell_committed(nb, opening, before, after):
    pytest.importorskip("duckdb")
    nb.ok(f"import duckdb; db = {opening}; db.execute('create table a.main.t as select 1; checkpoint a{before}');")
    assert "Not restored" in nb.crash(f"db.execute('insert into a.main.t values (2){after}')").state
    assert nb.run("db.execute('insert into a.main.t values (3)')").reply["status"] == "error"
    nb.ok("db.close(); db = duckdb.connect('a.db')")
    assert nb.value("db.execute('select * from t').fetchall()") == "[(1,), (2,)]"


def test_duckdb_goes_on_if_the_failed_cell_only_read(nb):
    pytest.importorskip("duckdb")
    nb.ok("import duckdb; db = duckdb.connect('a.db'); db.execute('create table t as select 1');")
    assert "Not restored" not in nb.crash("db.execute('select * from t').fetchall()").state
    assert nb.value("db.execute('insert into t values (2); select count(*) from t').fetchall()") == "[(2,)]"


def test_what_ipykernel_writes_to_the_servers_log_is_masked(open_notebook, tmp_path):
    with open(tmp_path / "server.log", "w") as log:
        nb = open_notebook(launch={"stderr": log}, env={"MY_TOKEN": "plum-4417-quince"})
    nb.ok("import os; get_ipython().kernel.log.error('refused %s', os.environ['MY_TOKEN'])")
    assert "refused ***" in (tmp_path / "server.log").read_text()


def test_the_servers_log_is_not_named_as_the_cells_file(open_notebook, tmp_path):
    with open(tmp_path / "server.log", "w") as log:
        nb = open_notebook(launch={"stderr": log})
    nb.ok("x = 1")
    state = nb.crash("for name in ('server.log', 'mine.txt'): open(name, 'a').write('x')").state
    assert "mine.txt" in state and "server.log" not in state
