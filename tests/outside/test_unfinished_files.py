"""A writer of zip, gzip or Parquet goes on after any change of worker, and no byte is ever destroyed for it."""

import asyncio
import gzip
import os
import subprocess
import sys
import threading
import zipfile

import pytest

from driver import eventually
from safe_torch.supervisor.recovery.file_search import Search

parquet = pytest.importorskip("pyarrow.parquet")

WRITERS = """
import gzip, os, zipfile, pyarrow as pa, pyarrow.parquet as pq, safe_torch
archive, stream = zipfile.ZipFile('a.zip', 'w'), gzip.open('a.gz', 'wt')
table = pq.ParquetWriter('a.parquet', pa.table({'x': ['']}).schema)
def write(word):
    archive.writestr(word, word * 3000); stream.write(word + ' '); stream.flush()
    table.write_table(pa.table({'x': [word]}))
def close(): archive.close(); stream.close(); table.close()
write('one')
"""
NAMES = ("a.zip", "a.gz", "a.parquet")


@pytest.fixture
def nb(veteran, tmp_path):
    veteran.ok(
        f"%reset -f\nimport gc, os; gc.collect(); os.chdir({str(tmp_path)!r})\n"
        "from safe_torch.worker.descriptors.changed import set_back; set_back.LARGE_BYTES = 64 << 20"
    )
    return veteran


def words_in(folder, name="{}"):
    archive, stream, table = (folder / name.format(each) for each in NAMES)
    with zipfile.ZipFile(archive) as opened:
        assert opened.testzip() is None
        entries = opened.namelist()
    return entries, gzip.decompress(stream.read_bytes()).decode().split(), parquet.read_table(table)["x"].to_pylist()


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.parametrize("is_large", [False, True], ids=["copied", "cut"])
def test_a_rollback_keeps_and_names_what_it_takes_away(nb, tmp_path, is_large):
    nb.ok(WRITERS + f"write('more'); write('yet'); os.chmod('a.zip', 0o640); set_back.LARGE_BYTES *= {not is_large}")
    sizes = {name: len(data) for name, data in contents(tmp_path).items()}
    state = nb.crash(f"write('two'); import shutil; shutil.copytree('.', '../{tmp_path.name}-left')").state
    for name, left in contents(tmp_path.with_name(tmp_path.name + "-left")).items():
        ((aside, kept),) = contents(tmp_path, f"_{name}.*").items()
        assert kept == left[sizes[name] if is_large else 0 :] and aside in state
    assert "Not restored" not in state and "stay as they are: a." not in state
    nb.crash("write('again')")
    nb.ok("write('three'); close()")
    kept = ["one", "more", "yet", "three"]
    assert words_in(tmp_path) == (kept, [*kept[:3], "two", "again", "three"], kept)
    assert (tmp_path / "a.zip").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("is_large", [False, True], ids=["copied", "cut"])
@pytest.mark.parametrize("later", ["", "write('later')"], ids=["at-once", "later"])
def test_a_rescue_goes_on_from_its_own_point(nb, tmp_path, is_large, later):
    nb.ok(WRITERS + f"for word in 'abc': write(word)\nset_back.LARGE_BYTES *= {not is_large}")
    nb.crash(f"write('two'); safe_torch.checkpoint(); {later}")
    nb.ok(later or "pass")
    state = nb.ok("%safe rescue").state
    nb.ok("write('three'); close()")
    assert words_in(tmp_path) == (["one", *"abc", "two", "three"],) * 3, state
    assert "Not restored" not in state


def test_an_undo_alters_no_file_and_the_writers_go_on_in_copies(nb, tmp_path):
    nb.ok(WRITERS + "log = open('log', 'a'); log.write('mine')")
    nb.ok("write('two'); print('other', file=open('log', 'a'), flush=True)")
    before = contents(tmp_path)
    assert "goes on in _a.zip.restored" in nb.ok("%safe undo").shown
    assert contents(tmp_path, "[!_]*") == before
    nb.ok("write('three'); close(); log.close()")
    assert contents(tmp_path, "[!_]*") == before | {"log": b"other\nmine"}
    assert words_in(tmp_path, "_{}.restored") == (["one", "three"],) * 3


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_file_that_another_process_writes_is_not_touched(nb, tmp_path, mode):
    nb.ok(WRITERS)
    code = f"files = [open(n, {mode!r}, 0) for n in {NAMES}]\nfor f in files: f.write(b'PAR1.' * 9999)\ninput('>')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdin=-1, stdout=-1) as other:
        other.stdout.read(1)
        before = contents(tmp_path), [os.stat(tmp_path / name).st_ino for name in NAMES]
        state = nb.crash().state
        nb.run("write('two'); close()")
        nb.ok("%reset -f\nimport gc, os; gc.collect()")
        assert (contents(tmp_path, "a.*"), [os.stat(tmp_path / name).st_ino for name in NAMES]) == before
        other.communicate(b"\n")
    assert all(name in state for name in NAMES) and "set back" not in state


def test_writers_go_on_after_a_kill(nb, tmp_path):
    nb.ok(WRITERS)
    nb.run("write('two'); os.kill(os.getpid(), 9)")
    nb.ok("write('three'); close()")
    assert words_in(tmp_path) == (["one", "three"], ["one", "two", "three"], ["one", "three"])


def test_a_rescue_takes_over_the_locks_and_hdf5_files_of_the_present_kernel(nb, tmp_path):
    pytest.importorskip("h5py")
    nb.ok("import fcntl, h5py, safe_torch; guard = open('guard', 'w'); fcntl.lockf(guard, fcntl.LOCK_EX)")
    nb.ok("store = h5py.File('a.h5', 'w'); store['a'] = 1; store.flush()")
    nb.crash("safe_torch.checkpoint(); store['b'] = 2; store.flush()")
    assert "Not restored" not in nb.ok("%safe rescue").state
    assert nb.value("store['c'] = 3; store.close(); list(h5py.File('a.h5'))") == "['a', 'b', 'c']"
    inode = (tmp_path / "guard").stat().st_ino
    with open("/proc/locks") as locks:
        assert any(f" {nb.worker().pid} " in line and f":{inode} " in line for line in locks.readlines())


def test_a_search_leaves_out_what_an_outside_process_is_writing(tmp_path):
    (tmp_path / "ours").touch()
    with open(tmp_path / "theirs", "w"):
        search = Search(str(tmp_path), 0, [])
        asyncio.run(search.look([], 60))
    assert search.found() == ["ours"] and search.is_whole


def test_a_search_that_is_still_stuck_does_not_claim_to_be_whole(tmp_path, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(Search, "_list", lambda *_: is_over.wait())
    search, threads = Search(str(tmp_path), 0, []), threading.active_count()
    asyncio.run(search.look([], 0.2))
    assert not search.is_whole
    is_over.set()
    assert eventually(lambda: threading.active_count() <= threads)
