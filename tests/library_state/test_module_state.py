"""State inside modules comes across with its links, or is named by its library."""

import textwrap

import pytest

from variables.moving import Move

LIBRARY = """
import collections, contextvars, dataclasses, enum, functools, itertools, os, random, sqlite3, threading, weakref

@dataclasses.dataclass
class Style:
    colour: str
LIGHT = Style("white")
STYLES = {"dark": Style("black")}
style = LIGHT
class Level(enum.Enum):
    LOW = 1
    HIGH = 2
level = Level.LOW
levels = (Level.LOW,)

LABELS, recent = {"dog": 0, "cat": 1}, collections.OrderedDict(a=1, b=2)
CONFIG = {"rate": 1, "nested": {"depth": 1}, "dropped": True}
registry, hooks, tags, by_type, by_style = {}, [print], {"a"}, {int: "whole"}, weakref.WeakKeyDictionary()
MISSING = object()
rebound = []
counter = itertools.count()
generator = random.Random(1); draw = generator.random
mode = contextvars.ContextVar("mode", default="eval")
local = threading.local()
pid = os.getpid()

class Borg:
    shared = {}
    def __init__(self): self.__dict__ = self.shared
class Model:
    made = 0
    def __init__(self): Model.made += 1
    def predict(self): return "plain"
    @staticmethod
    def kind(): return "static"
class Plugin:
    names = []
    def __init_subclass__(cls): Plugin.names.append(cls.__name__)
class Slotted:
    __slots__ = ("size",)
slotted = Slotted()
def greet(name="world", *, seen=[]):
    seen.append(name)
    return f"hello {name}"
def _make_tally():
    total = 0
    def tally():
        nonlocal total
        total += 1
        return total
    return tally
tally = _make_tally()
@functools.lru_cache
def settings(): return Style("grey")
@functools.cache
def table(): return {}
@functools.singledispatch
def show(value): return "anything"

_guard = None
def guard():
    global _guard
    if _guard is None: _guard = threading.Lock()
    return _guard
_worker_started = False
def _start_worker():
    global _worker_started
    if not _worker_started:
        threading.Thread(target=os.getpid).start()
        _worker_started = True
_patched = False
def patch_once():
    global _patched
    if not _patched:
        hooks.append(len)
        _patched = True
"""
CELL = """
import collections.abc, csv, decimal, functools, json, logging, os, signal, sys, time, types, warnings
import library
from library import CONFIG

library.style = library.STYLES["dark"]; library.level = library.Level.HIGH; library.levels = (library.Level.HIGH,)
CONFIG["rate"] = 0.5; CONFIG["nested"]["depth"] = 2; del CONFIG["dropped"]; nested = CONFIG["nested"]
L = library.LABELS; L["z"] = []; L["a"] = 2; L["dog"] = L.pop("dog"); library.recent.move_to_end("a")
class Mine: pass
mine = Mine(); collections.abc.Sequence.register(Mine)
class Extra(library.Plugin): pass
library.registry["mine"] = Mine; library.registry["instance"] = mine; library.by_type[Mine] = "mine"
library.by_style[mine] = 1; library.tags.add("b"); library.hooks.insert(0, lambda: scale)
rows = library.rebound = [1, 2]; missing = library.MISSING; library.added = "new"; library.slotted.size = 4
next(library.counter); library.draw(); _state = library.generator.getstate(); next_draw = library.draw()
library.generator.setstate(_state)
library.mode.set("train"); library.local.user = "me"
borg = library.Borg(); borg.steps = 2
model = library.Model(); scale = 3
_predict = library.Model.predict
library.Model.predict = (lambda original: lambda self: original(self) + " patched")(_predict)
library.Model.kind = staticmethod(lambda: "replaced")
library.greet("you"); library.tally(); library.settings().colour = "red"; library.table()["key"] = 1
library.show.register(int, lambda value: "a number")
library.guard(); library._start_worker(); library.patch_once()

original_dumps, original_sleep = json.dumps, time.sleep
@functools.wraps(json.dumps)
def dumps(value): return "<" + original_dumps(value) + ">"
json.dumps = dumps
time.sleep = lambda seconds: original_sleep(0) or "skipped"
sys.modules["handmade"] = types.ModuleType("handmade"); sys.modules["handmade"].answer = 42

logging.basicConfig(filename="run.log", filemode="w", level=logging.INFO, format="%(name)s %(message)s")
logging.info("a"); logging.getLogger("quiet").setLevel(logging.ERROR)
warnings.simplefilter("error", ResourceWarning); decimal.getcontext().prec = 5; csv.field_size_limit(77)
os.umask(0o027); sys.setrecursionlimit(1234); sys.setswitchinterval(0.25)
signal.signal(signal.SIGUSR1, lambda *_: rows.append("signal"))
"""


def write(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return "import sys; sys.path.insert(0, '.')\n"


@pytest.fixture(scope="module", params=["site-packages", "project"])
def move(request, tmp_path_factory):
    """A library is imported again and compared, and the user's own module travels by value."""
    folder = tmp_path_factory.mktemp("move") / request.param
    folder.mkdir()
    with Move(write(folder, library=LIBRARY) + CELL, folder) as move:
        yield move


def test_nothing_is_named(move):
    assert (move.lost, move.lost_otherwise, move.notes) == ({}, [], [])


@pytest.mark.parametrize(
    "claim",
    [
        "library.style is library.STYLES['dark'] and library.LIGHT.colour == 'white' != library.style.colour",
        "library.level is library.Level.HIGH is library.levels[0] and library.Level.LOW.value == 1",
        "CONFIG is library.CONFIG and CONFIG == {'rate': 0.5, 'nested': {'depth': 2}} and nested is CONFIG['nested']",
        "library.registry == {'mine': Mine, 'instance': mine} and library.by_type == {int: 'whole', Mine: 'mine'}",
        "library.Plugin.names == ['Extra'] and isinstance(mine, collections.abc.Sequence)",
        "list(library.LABELS) == ['cat', 'z', 'a', 'dog'] and list(library.recent) == ['b', 'a']",
        "library.by_style[mine] == 1 and library.tags == {'a', 'b'}",
        "library.hooks[0]() == 3 and library.hooks[1:] == [print, len]",
        "library.rebound is rows and rows[:2] == [1, 2] and missing is library.MISSING",
        "(library.added, library.slotted.size, next(library.counter)) == ('new', 4, 1)",
        "library.draw() == next_draw and library.draw.__self__ is library.generator",
        "(library.mode.get(), library.local.user) == ('train', 'me')",
        "library.Borg().steps = 5; borg.steps == 5",
        "(library.Model.made, model.predict(), model.kind()) == (1, 'plain patched', 'replaced')",
        "library.greet.__kwdefaults__ == {'seen': ['you']} and library.tally() == 2",
        "(library.settings().colour, library.table()) == ('red', {'key': 1})",
        "(library.show(1), library.show('')) == ('a number', 'anything')",
        "library.guard().acquire(blocking=False) and library.pid == os.getpid()",
        "not library._worker_started and library._patched",
        "json.dumps is dumps and json.dumps([]) == '<[]>' and time.sleep(600) == 'skipped'",
        "__import__('handmade').answer == 42",
        "logging.info('b'); logging.getLogger('quiet').info('no'); open('run.log').read() == 'root a\\nroot b\\n'",
        "warnings.filters[0][::2] == ('error', ResourceWarning, 0)",
        "(decimal.getcontext().prec, csv.field_size_limit(), os.umask(0o027)) == (5, 77, 0o027)",
        "(sys.getrecursionlimit(), sys.getswitchinterval()) == (1234, 0.25)",
        "signal.raise_signal(signal.SIGUSR1); rows[-1] == 'signal'",
    ],
)
def test_it_holds_in_the_new_process(move, claim):
    assert move.value(claim) is True


def test_what_cannot_move_is_named_by_its_library_and_costs_only_itself(tmp_path):
    (tmp_path := tmp_path / "site-packages").mkdir()
    modules = {
        "store": """
            import sqlite3
            rate, handles, _connection, _is_open = 1, {}, None, False
            def connect():
                global _connection, _is_open
                _connection, _is_open = sqlite3.connect(":memory:"), True
        """,
        "database": "import sqlite3; connection = sqlite3.connect(':memory:'); unused = sqlite3.connect(':memory:')",
        "edited": "def version(): return 1",
        "removed": "",
    }
    cell = """
    import atexit, os, pathlib, socket, database, edited, store
    __import__("removed"); os.remove("removed.py")
    store.rate = 2; store.connect(); store.handles.update(good=1, bad=socket.socket()); handles = store.handles
    database.connection.execute("create table t(x)")
    pathlib.Path("edited.py").write_text("def version(): return 22")
    def save(path): pass
    atexit.register(save, 'model')
    """
    with Move(write(tmp_path, **modules) + textwrap.dedent(cell), tmp_path) as move:
        named = {phrase.partition(" (")[0].removeprefix("state inside "): phrase for phrase in move.lost_otherwise}
        assert named.keys() == {*modules, "exit handlers with arguments"}
        assert "store._connection" in named["store"] and "store.handles" in named["store"]
        assert "unused" not in named["database"] and "save" in named["exit handlers with arguments"]
        assert list(move.lost) == ["handles"]
        assert move.value("store.rate, store.handles, store._is_open, edited.version()") == (2, {"good": 1}, False, 22)


def test_an_installed_librarys_caches_and_pools_are_not_named_and_do_not_cost_its_settings(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    source = """
        import concurrent.futures, socket
        class Settings: rate = 1
        settings, vocabulary, _result_cache, _pool, _has_pool, _size = Settings(), {}, {}, None, False, 1
        def configure(size):
            global _pool, _has_pool, _size
            _pool, _has_pool, _size = concurrent.futures.ThreadPoolExecutor(size), True, size
            settings.rate, settings.helpers, _result_cache["key"] = 2, _pool, socket.socket()
    """
    write(installed, tool=source, other="table = {}")
    cell = """
    import socket, sys; sys.path.insert(0, "site-packages"); import other, tool
    tool.configure(4); tool.vocabulary.update((str(number), number) for number in range(20_000))
    other.table.update({number: number for number in range(100)}, bad=socket.socket())
    """
    with Move(cell, tmp_path) as move:
        assert move.lost_otherwise == ["state inside other (other.table: it is or holds a socket)"]
        assert move.value("tool.settings.rate, tool._size, tool._has_pool, tool._pool") == (2, 4, False, None)
        assert move.value("len(tool.vocabulary), len(other.table)") == (20_000, 100)


def test_native_settings_move_from_wherever_they_were_made_and_only_what_may_have_run_is_named(tmp_path):
    source = """
        import codecs
        def setup():
            from socket import setdefaulttimeout as limit
            limit(7)
        def unused(): codecs.register(print)
        if __name__ == "__main__": unused()
    """
    cell = """
    import ctypes, faulthandler, gc, os, mine, socket
    mine.setup(); gc.set_threshold(5, 6, 7); faulthandler.enable()
    def hook(): os.register_at_fork(before=int)
    def never_called(): gc.disable(); mine.codecs.register_error("mine", print)
    if False: never_called()
    def draws(): return ctypes.CDLL(None).rand(), ctypes.CDLL(None).lrand48()
    def seed(): ctypes.CDLL(None).srand(3); ctypes.CDLL(None).srand48(3); draws()
    hook(); seed(); expected = draws(); seed()
    """
    with Move(write(tmp_path, mine=source) + textwrap.dedent(cell), tmp_path) as move:
        assert move.lost_otherwise == ["the effect of os.register_at_fork() (if that ran, it has to be done again)"]
        assert move.value("socket.getdefaulttimeout(), gc.get_threshold()[0]") == (7, 5)
        assert move.value("faulthandler.is_enabled() and gc.isenabled() and draws() == expected") is True


def test_a_module_is_found_again_after_a_change_of_folder(tmp_path):
    (tmp_path / "other").mkdir()
    write(tmp_path / "other", helpers="where = 'other'")
    cell = write(tmp_path, helpers="where = 'first'\ndef f(): pass") + "import helpers, os; os.chdir('other')"
    with Move(cell.replace("'.'", "''"), tmp_path) as move:
        assert move.value("helpers.where, helpers.__file__") == ("first", str(tmp_path / "helpers.py"))


def test_torchs_and_numpys_native_settings_apply(tmp_path):
    pytest.importorskip("torch")
    cell = """
    import numpy as np, torch
    class Made:
        def __reduce__(self): return torch.zeros, (1,)
    made = Made()
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True); list(loader)
    torch.manual_seed(7); torch.set_default_dtype(torch.float64); torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._C._set_deterministic_algorithms(True, warn_only=True); torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True; torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.backends.cuda.enable_flash_sdp(False); torch.autograd.set_detect_anomaly(True)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.set_printoptions(precision=2); np.set_printoptions(precision=1); np.seterr(divide="raise")
    torch.set_default_device("meta")
    def settings():
        return [
            torch.get_num_threads(), torch.is_grad_enabled(), torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark, torch.is_anomaly_enabled(),
            torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.flash_sdp_enabled(), np.geterr(),
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction, str(torch.ones(1).device),
            str(torch.tensor([1 / 3], device="cpu")), str(np.array([1 / 3])), torch.initial_seed(),
            torch.cuda._lazy_seed_tracker.manual_seed_all_cb is not None,
        ]
    before = settings()
    """
    with Move(cell, tmp_path) as move:
        assert (move.lost, move.lost_otherwise) == ({}, [])
        assert move.value("settings()") == move.value("before")
        assert move.value("torch.set_default_device(None); str(made.dtype), len(list(loader))") == ("torch.float64", 3)


def test_changes_deep_inside_a_modules_native_objects_move(tmp_path):
    pytest.importorskip("pandas")
    (installed := tmp_path / "site-packages").mkdir()
    source = (
        "import numpy as np, pandas as pd, threading\n"
        "rng, flag, stop = np.random.default_rng(0), 1, threading.Event()\n"
        "numbers, words, same = (pd.DataFrame({'a': column}) for column in ([1.0, 2.0], ['x', 'y'], [3]))\n"
        "kinds = pd.DataFrame({'a': pd.Categorical(['x', 'y'])})\n"
        "lists = np.empty(6000, object); lists[:] = [[n] for n in range(6000)]"
    )
    write(installed, theirs=source)
    cell = """
    import copy; sys.path.append("site-packages"); import mine, theirs
    held = [(it, it.numbers, it.same) for it in (mine, theirs)]; mine.lists[-1].clear()
    for it in (mine, theirs):
        it.numbers.loc[0, "a"], it.words.loc[0, "a"], it.kinds.loc[0, "a"], it.flag = 9, "z", "y", True
        it.rng.random(); expected = copy.deepcopy(it.rng).random(); it.stop.set()
    """
    with Move(write(tmp_path, mine=source) + textwrap.dedent(cell), tmp_path) as move:
        assert not move.lost_otherwise and move.value("mine.lists[-1], mine.lists[1]") == ([], [1])
        for index in range(2):
            assert move.value(f"it, numbers, same = held[{index}]; numbers is it.numbers and same is it.same") is True
            assert move.value("[each.a.tolist()[0] for each in (numbers, it.words, it.kinds)]") == [9, "z", "y"]
            assert move.value("it.rng.random() == expected, it.flag is True, it.stop.is_set()") == (True,) * 3
