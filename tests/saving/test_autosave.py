"""Autosave, through real kernels, and the bounds on its files."""

import os
import time
from contextlib import closing
from pathlib import Path

from driver import eventually
from safe_torch.variables.load import load
from safe_torch.worker.saving.autosaves import Autosaves
from safe_torch.worker.saving.state_file import Saved


def autosaved(folder):
    """What each file holds, oldest first."""
    found = []
    for path in sorted(folder.rglob("autosaves/*/*.state"), key=os.path.getmtime):
        with closing(Saved(str(path))) as saved:
            load(saved.stream(), variables := {})
        found.append(variables)
    return found


def test_it_follows_the_variables_through_a_crash_an_undo_and_a_move(open_notebook, tmp_path):
    nb = open_notebook(autosave_seconds=0.1)
    nb.ok("x = 1")
    assert eventually(lambda: autosaved(tmp_path) == [{"x": 1}])
    nb.crash("x = 9")
    nb.ok("x += 1")
    assert eventually(lambda: autosaved(tmp_path) == [{"x": 2}])
    assert "Not restored" not in nb.ok("%safe undo").shown
    assert eventually(lambda: autosaved(tmp_path) == [{"x": 1}])
    nb.ok("%safe refresh")
    assert "%safe load" not in nb.ok("x = 3").shown
    assert eventually(lambda: autosaved(tmp_path) == [{"x": 3}])
    (file,) = tmp_path.rglob("autosaves/*/*.state")
    written = file.stat()
    assert not eventually(lambda: file.stat().st_ino != written.st_ino, 1) and written.st_mode & 0o077 == 0


def test_the_next_kernel_says_so_once_and_replaces_nothing(open_notebook, tmp_path):
    options = {"autosave_seconds": 0.1, "autosave_disk": "1M", "env": {"JPY_SESSION_NAME": "study.ipynb"}}
    first = open_notebook(**options)
    assert first.ok("x = 1").shown == "" and eventually(lambda: autosaved(tmp_path))
    first.close()
    second = open_notebook(**options)
    assert "`%safe load` brings back the variables autosaved on 2" in second.crash().shown
    assert second.ok("y = 'x' in globals(); big = bytes(2 << 20)").shown == ""
    assert eventually(lambda: autosaved(tmp_path) == [{"x": 1}, {"y": False}])
    assert "from the autosave" in second.ok("%safe load").shown
    assert eventually(lambda: autosaved(tmp_path) == [{"x": 1}, {"x": 1, "y": False}])
    assert eventually(lambda: list(tmp_path.rglob("*.loaded.state")))
    assert "big (from In[2]): it did not fit in SafeTorch.autosave_disk" in second.ok("%safe load").shown


def test_a_failure_is_told_once(open_notebook):
    nb = open_notebook(autosave_seconds=0.05, snapshots=False)
    nb.ok("x = 1")
    assert eventually(lambda: time.sleep(0.1) or "could not autosave" in nb.ok("x").shown)
    assert "could not" not in nb.ok("import time; time.sleep(0.1)").shown + nb.ok("x").shown


def test_room_is_made_from_spent_and_old_files_and_never_from_a_notebooks_newest(tmp_path):
    def write(notebook, lineage, days_old, loaded=()):
        files = Autosaves(str(tmp_path / "root"), notebook, lineage, 450)
        path = Path(files.own_path())
        path.write_bytes(bytes(100))
        os.utime(path, (time.time() - days_old * 86400,) * 2)
        files.tidy(loaded)
        return files

    def left():
        return sorted(path.name.removesuffix(".state") for path in tmp_path.rglob("*.state"))

    write("a", "expired", 40), write("b", "newest", 20), write("c", "unloaded", 10)
    spent = write("c", "spent", 5).own_path()
    assert write("c", "own", 0, [spent]).room([]) == 250 and left() == ["expired", "newest", "own", "unloaded"]
    write("d", "fifth", 0), write("e", "sixth", 0)
    assert left() == ["fifth", "newest", "own", "sixth"]
