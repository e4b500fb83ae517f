"""The user's own modules travel by value: nothing that their import did happens twice, and all that they made works."""

import importlib.util
import subprocess
import sys
import sysconfig
import textwrap
import zipfile

import pytest

from variables.moving import Move

# Each module notes its import through Python, through native code and through a shell.
EFFECTS = """
import ctypes as _ctypes, os as _os
print(__name__, file=open("by-python", "a"))
_libc = _ctypes.CDLL(None)
_libc.write(_libc.open(b"by-libc", _os.O_WRONLY | _os.O_CREAT | _os.O_APPEND, 0o600), b"x", 1)
_os.system("echo >> by-shell")
"""
DEFINITIONS = '''
"""What it is for."""
from __future__ import annotations
import abc, atexit, collections, contextlib, copyreg, ctypes, dataclasses, datetime, enum, functools, json
import logging, os, random, re, struct, threading, typing
from . import base

logging.basicConfig(filename="run.log", filemode="w", level=logging.INFO, format="%(message)s")
ROWS = open("rows.csv", "w"); ROWS.write("one,"); ROWS.flush()
with open("rows.csv") as closed: pass
reader = open("rows.csv"); reader.read(2)
SEED: int = random.getrandbits(60)
MAIN_PID = os.getpid()

class Noisy(type):
    made = []
    def __new__(mcs, name, bases, body, *, tag):
        print(name, file=open("classes", "a")); mcs.made.append(name)
        return super().__new__(mcs, name, bases, {**body, "tag": tag, "fields": body["wanted"]})
    def __init__(cls, *arguments, tag): pass
    def __setattr__(cls, name, value): raise TypeError("frozen")
class Record(metaclass=Noisy, tag="r"): wanted = ("a",)
class Mine(base.Plugin, key="mine"):
    def run(self): return super().run() + "!"

class Planet(enum.Enum):
    EARTH = (6, 1)
    HOME = EARTH
    def __init__(self, mass, moons): self.moons = moons
class Coded(int, enum.Enum):
    def __new__(cls, number, label):
        member = int.__new__(cls, number); member._value_, member.label = number, label
        return member
    ONE = 1, "one"
class Colour(str, enum.Enum): RED = "red"
class Day(datetime.date, enum.Enum): FIRST = 2020, 1, 2
class Mode(enum.Flag): READ = enum.auto(); WRITE = enum.auto()
BOTH = {Mode.READ | Mode.WRITE: "rw"}

@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)
class Vector:
    def __init__(self, x): self.x = x
    def __hash__(self): return hash(self.x)
    def __eq__(self, other): return self.x == other.x
Vector.NAMED = {Vector(0): "origin"}
T, P = typing.TypeVar("T", bound=int), typing.ParamSpec("P")
class Box(typing.Generic[T]): item: T
Ints = Box[int]
class Row(typing.NamedTuple):
    a: int
    b: int = 2
Pair = collections.namedtuple("Pair", "left right")
class Options(typing.TypedDict, total=False): rate: float
@typing.runtime_checkable
class Runs(typing.Protocol):
    def run(self): ...
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
Shape.register(range)
class Failed(KeyError): pass
class Node(ctypes.Structure): pass
Node._fields_ = [("values", ctypes.c_int * 2), ("next", ctypes.POINTER(Node))]

class Config(dict):
    __getattr__ = dict.__getitem__
config = Config(rate=1); object.__setattr__(config, "source", "file")
class Proxy:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
proxy = Proxy([3])
class Sized:
    def __new__(cls, size): return super().__new__(cls)
    def __init__(self, size): self.size = size
sized = Sized(4)
class _Missing:
    def __reduce__(self): return "MISSING"
MISSING = _Missing()
class Run:
    def __init__(self, name): self.name = name; print(name, file=open("classes", "a"))
    def __reduce__(self): return Run, (self.name,)
class Steps(tuple):
    def __new__(cls, *steps): return super().__new__(cls, steps)
class Recent(collections.OrderedDict):
    def __init__(self, size): super().__init__(a=size, b=0); self.move_to_end("a")
class Counts(collections.defaultdict):
    def __init__(self): super().__init__(int, a=1)
run, steps, recent, counts = Run("first"), Steps(1, 2), Recent(3), Counts()

@contextlib.contextmanager
def scope(): yield SEED
class classproperty(property):
    def __get__(self, instance, kind): return self.fget(kind)
class Named:
    @classproperty
    @scope()
    def name(cls): return cls.__name__
@functools.cache
def split(name, *, fold=0): return random.random()
class Data:
    @functools.lru_cache(2, typed=True)
    def batch(self, number): return random.random()
data = Data()
HEADER, WORD, LOCK = struct.Struct("<I"), re.compile("a+"), threading.Lock()
absolute = ctypes.CDLL("libm.so.6").fabs; absolute.argtypes, absolute.restype = [ctypes.c_double], ctypes.c_double
copyreg.pickle(Sized, lambda sized: (int, (sized.size,))); del copyreg.dispatch_table[Sized]
json.JSONEncoder.default = lambda self, value: "patched"
def goodbye(): print("bye", file=open("exits", "a"))
atexit.register(goodbye)
def __getattr__(name):
    if name == "lazy": return 7
    raise AttributeError(name)
'''
FILES = {
    "project/__init__.py": "from .things import Point" + EFFECTS,
    "project/base.py": """
class Plugin:
    registry = {}
    def __init_subclass__(cls, *, key):
        print(key, file=open("classes", "a")); Plugin.registry[key] = cls
    def run(self): return "ran"
""",
    "project/data/table.txt": "rows",
    "project/things.py": DEFINITIONS,
    "bare/part.py": "value = 1" + EFFECTS,
    "elsewhere/by_path.py": "def f(): return value\nvalue = 2" + EFFECTS,
    "swapped.py": EFFECTS + "import sys\nclass Settings:\n    rate = 3\nsys.modules[__name__] = Settings()",
    "callable.py": EFFECTS
    + "import sys\nclass It(type(sys)):\n    def __call__(self): return 4\nsys.modules[__name__].__class__ = It",
    "edited.py": "def version(): return 1" + EFFECTS,
    "removed.py": "def version(): return 1" + EFFECTS,
    "local_settings.py": EFFECTS + "import framework\nRATE = 5\nclass Job(framework.Job): pass\n"
    "def install(hooks): hooks.append(Job); return RATE",
    "site-packages/framework.py": "class Job: pass\nimport local_settings\nhooks = []\n"
    "class Own(local_settings.Job): rate = local_settings.install(hooks)",
    "site-packages/host/__init__.py": "import os; __path__.append(os.path.abspath('plugins'))",
    "plugins/extra.py": "value = 8" + EFFECTS,
    "vendor/tool.py": "import os; pid_of_import = [os.getpid()]; print(file=open('tool', 'a'))",
    "vendor/tool-1.dist-info/RECORD": "tool.py,,\n",
}
CELL = """
import atexit, ctypes, dataclasses, functools, importlib, importlib.resources, importlib.util, inspect, json, logging
import os, pickle, random, sys, typing
sys.path += [os.path.abspath(folder) for folder in ("", "site-packages", "vendor", "zipped.zip")]
import framework, local_settings, project, bare.part, swapped, callable as it, edited, removed, tool, zipped
import host.extra
from project import things as m
from project.things import Point, MISSING, split
_spec = importlib.util.spec_from_file_location("by_path", "elsewhere/by_path.py")
by_path = sys.modules["by_path"] = importlib.util.module_from_spec(_spec); _spec.loader.exec_module(by_path)
sys.modules["alias"] = edited
open("edited.py", "w").write("def version(): return 22"); os.remove("removed.py")
class Later(project.base.Plugin, key="later"): pass
logging.info("before"); point, seed = Point(1), m.SEED
@functools.lru_cache
def draw(*arguments, **options): return random.random()
def draws(): return split("a"), split("a", fold=1), m.data.batch(1), m.data.batch(1.0), draw(), draw(1, (2,), a=3)
def effects(): return [open(name).read() for name in ("by-python", "by-libc", "by-shell", "classes")]
def fails(action, kind):
    try: action()
    except kind: return True
drawn, before = draws(), effects()
"""


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


def compile_c(folder, name, source):
    include = sysconfig.get_path("include")
    command = ["gcc", "-shared", "-fPIC", f"-I{include}", "-x", "c", "-", "-o", name]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)


@pytest.fixture(scope="module", params=["", "\nimport project"], ids=["", "imported-by-a-library"])
def move(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("move")
    write(folder, FILES | {"local_settings.py": FILES["local_settings.py"] + request.param})
    with zipfile.ZipFile(folder / "zipped.zip", "w") as archive:
        archive.writestr("zipped.py", "def f(): return 6" + EFFECTS)
    with Move(CELL, folder) as move:
        yield move


def test_nothing_happens_twice_and_nothing_is_lost(move):
    assert not (move.lost or move.lost_otherwise or move.notes), (move.lost, move.lost_otherwise)
    assert move.value("effects()") == move.value("before")
    assert len(move.value("before[1]")) == 10


@pytest.mark.parametrize(
    "claim",
    [
        "logging.info('after'); open('run.log').read() == 'before\\nafter\\n'",
        "m.reader.read() == 'e,' and m.closed.closed and m.closed.name == m.ROWS.name == 'rows.csv'",
        "m.ROWS.write('two'); m.ROWS.close(); open('rows.csv').read() == 'one,two'",
        "m.SEED == seed == m.scope().__enter__() and m.MAIN_PID == os.getpid() and m.lazy == 7",
        "(m.__doc__, m.__annotations__, m.__package__) == ('What it is for.', {'SEED': 'int'}, 'project')",
        "project.things is m and project.Point is m.Point is Point is type(point) and sys.modules['alias'] is edited",
        "(m.Noisy.made, m.Record.tag, m.Record.fields) == (['Record'], 'r', ('a',))",
        "project.base.Plugin.registry == {'mine': m.Mine, 'later': Later} and m.Mine().run() == 'ran!'",
        "project.base.Plugin.__subclasses__() == [m.Mine, Later]",
        "m.Planet((6, 1)) is m.Planet.HOME is m.Planet['EARTH'] and [each.moons for each in m.Planet] == [1]",
        "m.Coded(1).label == 'one' and m.Coded.ONE + 1 == 2 and m.Colour('red') == 'red' and m.Day.FIRST.day == 2",
        "m.BOTH[m.Mode.READ | m.Mode.WRITE] == 'rw' and ~m.Mode.READ is m.Mode.WRITE",
        "dataclasses.asdict(dataclasses.replace(point, x=2)) == {'x': 2, 'tags': ()} and point < Point(2)",
        "fails(lambda: setattr(point, 'x', 2), AttributeError) and not hasattr(point, '__dict__')",
        "m.Vector.NAMED[m.Vector(0)] == 'origin' and pickle.loads(pickle.dumps(point)) == point",
        "m.Ints == m.Box[int] and typing.get_type_hints(m.Box) == {'item': m.T} and m.T.__module__ == m.__name__",
        "m.Row(1)._replace(a=3) == (3, 2) and m.Pair(1, 2).right == 2 and m.Options(rate=1) == {'rate': 1}",
        "isinstance(m.Mine(), m.Runs) and isinstance(range(1), m.Shape) and fails(m.Shape, TypeError)",
        "node = m.Node((1, 2)); m.Node(next=ctypes.pointer(node)).next[0].values[1] == 2 and m.absolute(-1.5) == 1.5",
        "(m.config.rate, m.config.source, m.proxy.count(3), m.sized.size) == (1, 'file', 1, 4)",
        "MISSING is m.MISSING and m.run.name == 'first' and m.Named.name == 'Named'",
        "m.steps == (1, 2) and list(m.recent.items()) == [('b', 0), ('a', 3)] and m.counts['a'] > m.counts['z']",
        "draws() == drawn and m.Data.batch.cache_info().currsize == 2 and split('b') != split('a')",
        "m.HEADER.size == 4 and m.LOCK.acquire(False)",
        "json.dumps(m.sized) == '\"patched\"'",
        "(bare.part.value, by_path.f(), swapped.rate, it(), zipped.f(), host.extra.value) == (1, 2, 3, 4, 6, 8)",
        "swapped is __import__('swapped') and 'return 6' in inspect.getsource(zipped.f)",
        "importlib.resources.files('project').joinpath('data/table.txt').read_text() == 'rows'",
        "framework.hooks == [local_settings.Job] == list(framework.Own.__bases__) and framework.Own.rate == 5",
        "issubclass(local_settings.Job, framework.Job)",
        "open('tool').read() == '\\n\\n'",  # An installer put it there, so it is a library, and was imported again.
        "edited.version() == removed.version() == 1 and importlib.reload(edited).version() == 22",
        "atexit._run_exitfuncs(); open('exits').read() == 'bye\\n'",
    ],
)
def test_it_holds_in_the_new_process(move, claim):
    assert move.value(claim) is True


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is newer")
def test_type_parameters_and_aliases_of_the_newer_syntax(tmp_path):
    source = "type Rows[T] = list[T]\nclass Box[T: int, *Ts, **P]:\n    def get[U](self, key: U) -> Rows[T]: return key"
    write(tmp_path, {"mine.py": source})
    with Move("import sys; sys.path.append('.'); import mine", tmp_path) as move:
        assert not move.lost_otherwise
        assert move.value("mine.Box().get(1), str(mine.Box.get.__annotations__['return'])") == (1, "Rows[T]")


def test_what_is_known_by_identity_still_is(tmp_path):
    source = "import argparse\nTRAIN = 'train'; stages = [TRAIN]; parser = argparse.ArgumentParser()"
    write(tmp_path, {"mine.py": source})
    with Move("import sys; sys.path.append('.'); import mine", tmp_path) as move:
        assert move.value("mine.TRAIN is mine.stages[0] is sys.intern('train')") is True
        assert move.value("vars(mine.parser.parse_args([]))") == {}


def test_what_cannot_be_pickled_costs_only_itself_and_is_named(tmp_path):
    source = """
        import atexit, ctypes, functools, os, socket, sqlite3
        atexit.register(os.remove, 'lock'); lock = os.open('lock', os.O_CREAT)
        class Store:
            _shared = None
            size = 3
            @classmethod
            def shared(cls):
                cls._shared = cls._shared or sqlite3.connect(":memory:")
                return cls._shared
        class Handle:
            def __init__(self): self.address = ctypes.addressof(_buffer)
        class Unloadable:
            def __getstate__(self): return 1
            def __setstate__(self, state): raise ValueError(state)
        class Reconnects:
            def __init__(self): self.connection = sqlite3.connect(":memory:")
            def __reduce__(self): return Reconnects, ()
        reconnects = Reconnects()
        _buffer = ctypes.create_string_buffer(1 << 20)
        store, handle, rows, unloadable = Store(), Handle(), (row for row in ()), Unloadable()
        table = {"first": 1, "socket": socket.socket(), "last": Store}
        @functools.cache
        def connection(): return sqlite3.connect(":memory:")
        Store.shared(), connection()
    """
    write(tmp_path, {"mine.py": source})
    with Move("import sys; sys.path.append('.'); import mine; store = mine.store", tmp_path) as move:
        state, at_exit, cache = move.lost_otherwise
        assert "atexit.register()" in at_exit and "mine.lock" in state
        assert all(f"mine.{name}" in state for name in ("Store._shared", "handle", "rows", "table", "unloadable"))
        assert cache.startswith("the results that connection had cached") and not move.lost
        assert move.value("store is mine.store, store.size, list(mine.table)") == (True, 3, ["first", "last"])
        assert move.value("[each.total_changes for each in (store.shared(), mine.connection())]") == [0, 0]
        assert move.value("mine.reconnects.connection.total_changes") == 0
        assert move.value("[name for name in ('handle', 'rows', 'unloadable') if hasattr(mine, name)]") == []


EXTENSION = """
#include <Python.h>
static PyObject *answer(PyObject *module, PyObject *nothing) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME", NULL, -1, methods};
PyMODINIT_FUNC PyInit_NAME(void) { EFFECT; return PyModule_Create(&definition); }
"""


def test_compiled_code_is_loaded_again_only_if_that_does_nothing_outside(tmp_path):
    loader = (
        "from .pure import answer\nfrom ctypes import CDLL\nplain, logs = CDLL('./libplain.so'), CDLL('./liblogs.so')"
    )
    write(tmp_path, {"mine/__init__.py": loader + EFFECTS})
    effects = {"pure": 'PyImport_ImportModule("mine")', "writes": 'fopen("a.log", "w")', "runs": 'system(": > b.log")'}
    for name, effect in effects.items():
        compile_c(tmp_path, f"mine/{name}.so", EXTENSION.replace("NAME", name).replace("EFFECT", effect))
    compile_c(tmp_path, "kernel.so", EXTENSION.replace("NAME", "kernel").replace("EFFECT", ""))
    compile_c(tmp_path, "libplain.so", "int twice(int x) { return 2 * x; }")
    compile_c(tmp_path, "libloose.so", "int unused;")
    constructor = '#include <stdio.h>\n__attribute__((constructor)) void start() { fopen("c.log", "w"); }'
    compile_c(tmp_path, "liblogs.so", constructor)
    cell = """
    import ctypes, pathlib, sys; sys.path.append("."); import mine.writes, mine.runs
    _spec = __import__("importlib.util").util.spec_from_file_location("hash.kernel", "kernel.so")  # as Inductor does
    sys.modules["hash.kernel"] = sys.modules["importlib.util"].module_from_spec(_spec)
    ctypes.CDLL("./libloose.so", ctypes.RTLD_GLOBAL)
    for _log in "abc": pathlib.Path(f"{_log}.log").write_text("kept")
    """
    with Move(cell, tmp_path) as move:
        assert [(tmp_path / f"{name}.log").read_text() for name in "abc"] == ["kept"] * 3
        assert move.value("mine.answer(), mine.plain.twice(2), open('by-libc').read()") == (42, 4, "x")
        assert move.value("'hash.kernel' in sys.modules") is False
        state, libraries = move.lost_otherwise
        assert all(name in state for name in ("mine.pure: its compiled code", "mine.writes", "mine.runs", "mine.logs"))
        assert "liblogs.so, libloose.so: not loaded; libplain.so: its compiled code was loaded again" in libraries


def test_what_is_built_on_libraries_works(tmp_path):
    if not all(map(importlib.util.find_spec, ("numba", "pydantic", "sqlalchemy", "torch"))):
        pytest.skip("it needs numba, pydantic, SQLAlchemy and torch")
    source = """
        import numba, numpy as np, pydantic, torch
        from numba.extending import register_jitable
        SCALE, TABLE = 2, np.arange(4.0); HALF = TABLE[:2]
        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return x * SCALE
            @staticmethod
            def backward(context, gradient): return gradient * SCALE
        class Net(torch.nn.Module):
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)
            def forward(self, x): return Doubled.apply(self.layer(x))
        net = Net()
        @torch.no_grad()
        def predict(x): return net(x)
        @torch.jit.script
        def scripted(x: torch.Tensor) -> torch.Tensor: return torch.relu(x)
        @torch.library.custom_op("mine::plus", mutates_args=())
        def plus(x: torch.Tensor) -> torch.Tensor: return x + 1
        def step(x): return x * SCALE
        fast = torch.compile(step, backend="eager")
        torch.library.define("mine::bare", "(Tensor x) -> Tensor")
        class Settings(pydantic.BaseModel):
            rate: float = 1
            @pydantic.field_validator("rate")
            @classmethod
            def scaled(cls, rate): return rate * SCALE
        settings = Settings(rate="2")
        @register_jitable
        def scale(x): return x * SCALE
        @numba.njit
        def total(values): return scale(values.sum())
    """
    write(tmp_path, {"mine.py": source})
    cell = """
    import sys, torch; sys.path.append("."); import mine
    from mine import scripted
    x = torch.ones(1); optimizer = torch.optim.SGD(mine.net.parameters(), 1); before = mine.predict(x).item()
    mine.fast(x)
    """
    with Move(cell, tmp_path) as move:
        assert (move.lost, move.lost_otherwise) == ({}, ["torch's custom operators (define mine::bare again)"])
        assert move.value("mine.predict(x).item() == before, mine.total(mine.TABLE)") == (True, 12)
        assert move.value("mine.net(x).backward(); optimizer.step(); round(before - mine.predict(x).item())") == 8
        assert move.value("scripted is mine.scripted, scripted(-x).item(), mine.plus(x).item()") == (True, 0, 2)
        assert move.value("mine.fast(x).item()") == 2
        assert move.value("mine.settings.rate, mine.Settings(rate='3').model_dump()") == (4, {"rate": 6})
        assert move.value("mine.HALF += 1; mine.TABLE.tolist()") == [1, 2, 2, 3]
