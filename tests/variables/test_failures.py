"""A variable that cannot travel costs only itself, and is named."""

import itertools

import pytest

from variables.moving import Move

CELL = """
import io, multiprocessing, socket, sys, threading, ipywidgets

class Refuses:
    def __reduce__(self): sys.exit("no")
class Breaks:
    def __init__(self): self.filled = True
    def __setstate__(self, state): raise EOFError("cannot load")
class Node: pass

before = ["early"]
_shared = Node(); _shared.rows = list(map(str, range(50_000)))
_whole = Node(); _whole.text = b"x" * 1_000_000
half_pickled = [before, _shared, Refuses()]
half_loaded = [before, _whole, Breaks(), b"y" * 1_000_000]
holds_half_pickled = {"inner": half_pickled}
holds_half_loaded = {"inner": half_loaded}
shared, whole = _shared, _whole
after = [before, shared, whole]
fails_late = [list(range(100_000)), Refuses()]

file = open("data.txt", "w+"); reader = open("data.txt"); text = io.StringIO("kept")
generator = (row for row in before); lock = threading.Lock(); listener = socket.socket(socket.AF_UNIX)
pipe = multiprocessing.Pipe()[0]; slider = ipywidgets.IntSlider(); channel = slider.comm
def uses_lock(): return lock
big = bytearray(100 << 20)
"""
TIED_TO_THE_PROCESS = {
    "file": "file",
    "reader": "file",
    "generator": "generator",
    "lock": "lock",
    "listener": "socket",
    "pipe": "pipe",
    "slider": "widget",
    "channel": "front end",
}


@pytest.fixture(scope="module")
def move(tmp_path_factory):
    with Move(CELL, tmp_path_factory.mktemp("move")) as move:
        yield move


def test_only_broken_variables_and_their_holders_are_lost(move):
    broken = {"half_pickled", "half_loaded", "holds_half_pickled", "holds_half_loaded", "fails_late"}
    assert move.lost.keys() == broken | TIED_TO_THE_PROCESS.keys()
    assert move.sender_lost == move.lost
    assert not move.lost.keys() & set(move.value("list(globals())"))


def test_reasons_say_what_went_wrong(move):
    assert move.lost["half_pickled"] == "pickling it raised SystemExit: no"
    assert move.lost["half_loaded"] == "loading it raised EOFError: cannot load"
    assert all(word in move.lost[name] for name, word in TIED_TO_THE_PROCESS.items())


def test_what_a_broken_variable_shared_arrives_whole_and_aliased(move):
    assert move.value("len(shared.rows), len(whole.text), text.getvalue()") == (50_000, 1_000_000, "kept")
    assert move.value("after[0] is before and after[1] is shared and after[2] is whole and type(whole) is Node")


def test_both_sides_report_each_variable_and_large_ones_repeatedly(move):
    for progress in (move.sender_progress, move.progress):
        assert set(move.moved) <= {name for name, _ in progress}
        sizes = [size for _, size in progress]
        assert sizes[-1] > 100 << 20
        assert all(0 <= later - earlier <= 64 << 20 for earlier, later in itertools.pairwise(sizes))


def test_a_sender_that_dies_has_named_the_variable_and_ends_the_stream(tmp_path):
    cell = """
    import os
    class Fatal:
        def __reduce__(self): os._exit(1)
    good = 1; fatal = [bytes(1_000_000), Fatal()]; later = 2
    """
    with Move(cell, tmp_path) as move:
        assert move.error == "EOFError"
        assert move.sender_progress[-1][0] == "fatal"


def test_a_deleted_working_folder_is_named(tmp_path):
    with Move("import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone'); kept = 1", tmp_path) as move:
        assert move.lost_otherwise[0].startswith("the working folder (reading it raised FileNotFoundError")
        assert move.value("kept") == 1
