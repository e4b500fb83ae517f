"""Definitions, modules and the state of the process come across, still linked to each other."""

import pytest

from variables.moving import Move

CELL = """
import abc, collections, contextlib, contextvars, dataclasses, enum, functools, inspect, json as js, os, random
import sys, typing, weakref
import xml.dom.minidom
from random import random as draw

os.mkdir("library"); os.mkdir("elsewhere")
with open("library/local.py", "w") as _file: _file.write("import os\\nSEEN = os.environ['FLAVOUR']")
sys.path.append(os.path.abspath("library")); os.chdir("elsewhere"); os.environ["FLAVOUR"] = "mint"
import local

rows = [1, 2]; same_rows = rows; table = {"rows": rows}; keys = table.keys()
scale = 2
def scaled(x, *, offset=0): return x * scale + offset
def bump():
    global scale
    scale += 1
doubled = lambda x: scaled(x) * 2
def make_counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return step
    return step, lambda: count
step, count = make_counter(); step()
@functools.lru_cache(maxsize=7)
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
@contextlib.contextmanager
def managed(): yield scale

class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
    def describe(self): return "shape"
class Square(Shape):
    def area(self): return scale ** 2
    def describe(self): return "square " + super().describe()
    @functools.cached_property
    def sides(self): return 4
square = Square(); weak_square = weakref.ref(square)
@dataclasses.dataclass
class Config:
    name: str
    layers: list = dataclasses.field(default_factory=list)
config = Config("a")
@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
point = Point(3)
class Planet(enum.Enum):
    EARTH = (6, 1)
    HOME = (6, 1)
    def __init__(self, mass, moons): self.moons = moons
planet = Planet.EARTH
class Pair(typing.NamedTuple):
    left: int
    right: int = 2
pair = Pair(1)
UserId = typing.NewType("UserId", int)
class Rejected(Exception):
    def __init__(self, row, why): super().__init__(why); self.row = row
error = Rejected(3, "bad")
class Eager:
    def __setstate__(self, state): self.seen = defined_later
eager = Eager(); eager.seen = None
defined_later = "here"
chain = None
for _ in range(600): chain = [chain]

globals()[1, 2] = "by a tuple"; globals()[2020] = rows
class Shared:
    state = {}
    def __init__(self): self.__dict__ = self.state
one, other = Shared(), Shared()
variable = contextvars.ContextVar("variable", default=1); variable.set(2)
def annotated(x: "later") -> int: return x
if sys.version_info >= (3, 14):
    def annotated(x: Undefined) -> int: return x
    @dataclasses.dataclass
    class Annotated:
        x: Undefined
own = {"namespace": globals(), "out": sys.stdout, "environ": os.environ}
random.seed(5); _state = random.getstate(); next_draw = random.random(); random.setstate(_state)
"""


@pytest.fixture(scope="module")
def move(tmp_path_factory):
    with Move(CELL, tmp_path_factory.mktemp("move")) as move:
        yield move


def test_nothing_is_lost_or_remarked_on(move):
    assert (move.lost, move.lost_otherwise, move.notes) == ({}, [], [])


def test_numpy_and_torch_are_not_imported_without_need(move):
    assert move.value("[name for name in ('numpy', 'torch') if name in sys.modules]") == []


@pytest.mark.parametrize(
    "claim",
    [
        "js is sys.modules['json'] and xml.dom.minidom.parseString('<a/>') is not None",
        "local.SEEN == 'mint' and os.getcwd().endswith('elsewhere')",
        "rows is same_rows is table['rows']",
        "table['new'] = 1; 'new' in keys",
        "scale = 5; bump(); (scaled(2), doubled(1), square.area()) == (12, 12, 36)",
        "scaled.__code__.co_filename == '<cell 1>' and inspect.getsource(scaled).startswith('def scaled')",
        "step() is step and count() == 2",
        "fibonacci(30) == 832040 and fibonacci.cache_info().maxsize == 7",
        "scale = 9; managed().__enter__() == 9",
        "type(square) is Square and square.describe() == 'square shape' and square.sides == 4",
        "inspect.isabstract(Shape) and weak_square() is square",
        "dataclasses.replace(config, name='b') == Config('b') and dataclasses.asdict(config)['layers'] == []",
        "dataclasses.fields(Config)[0].default is dataclasses.MISSING",
        "point == Point(3) and not hasattr(point, '__dict__')",
        "planet is Planet.EARTH is Planet['HOME'] and planet.moons == 1",
        "type(pair) is Pair and pair == Pair(1) and pair.right == 2",
        "UserId.__supertype__ is int and (error.row, str(error)) == (3, 'bad')",
        "eager.seen == 'here'",
        "own['namespace'] is globals() and own['out'] is sys.stdout and own['environ'] is os.environ",
        "globals()[1, 2] == 'by a tuple' and globals()[2020] is rows",
        "one.size = 3; other.size == Shared().size == 3",
        "(variable.get(), contextvars.Context().run(variable.get)) == (2, 1)",
        "Undefined = str; annotated(1) == 1 and annotated.__annotations__['return'] is int",
        "draw() == next_draw",
    ],
)
def test_it_holds_in_the_new_process(move, claim):
    assert move.value(claim) is True


def test_the_shell_becomes_that_of_the_new_process(tmp_path):
    cell = """
    import sys
    def start_shell():
        from IPython import InteractiveShell
        notebook = sys.modules["__main__"]
        shell = InteractiveShell.instance(ipython_dir=".")
        sys.modules["__main__"] = notebook
        return shell
    class StartsShellOnArrival:
        def __reduce__(self): return start_shell, ()
    started = StartsShellOnArrival(); shell = start_shell()
    """
    with Move(cell, tmp_path) as move:
        assert move.value("shell is started")
