"""Variables go one way through any stream, with no kernel and no help from the saver."""

import io
import pickle
import random
import sys
import textwrap
import tracemalloc
import types

import numpy as np
import pytest

from safe_torch.protocol.steps import MANY, WALK, Step
from safe_torch.variables import class_identity
from safe_torch.variables.load import CutShort, load
from safe_torch.variables.save import save


def notebook(code=""):
    namespace = {"__name__": "__main__"}
    exec(textwrap.dedent(code), namespace)
    return namespace


def saved(namespace, *names, **options):
    names = names or [name for name in namespace if not name.startswith("_")]
    stream = io.BytesIO()
    manifest = save({name: namespace[name] for name in names}, stream, namespace=namespace, **options)
    stream.seek(0)
    return stream, manifest


def carried(code, **options):
    there = notebook()
    return there, load(saved(notebook(code))[0], there, reuse_classes=False, **options)


NODES = """
class Node: pass
class Stated:
    def __getstate__(self): return [self.parts]
    def __setstate__(self, state): (self.parts,) = state
class Breaks:
    def __setstate__(self, state): raise ValueError("no")
class Refuses:
    def __reduce__(self): raise ValueError("no")
"""


def parts_of(value):
    kind = type(value).__name__
    return (
        value if kind in ("list", "tuple") else list(value.values()) if kind == "dict" else getattr(value, "parts", [])
    )


def random_graph(seed):
    """Containers that share one another in circles, a few of which cannot be saved or cannot be loaded."""
    draw, namespace = random.Random(seed), notebook(NODES)
    kinds = draw.choices(["list", "dict", "Node", "Stated", "Breaks", "Refuses"], [6, 4, 4, 4, 1.5, 0.5], k=25)
    nodes = [eval(kind, namespace)() for kind in kinds]
    leaves = ["text", "y" * 70_000, b"x" * 70_000, bytearray(70_000), np.arange(3), 1 << 70, len]
    pool = nodes + leaves + [tuple(draw.sample(nodes, draw.randint(1, 4))) for _ in range(5)]
    for node in nodes:
        parts = draw.sample(pool, draw.choice([0, 1, 1, 2, 3]))
        if type(node) is list:
            node += parts
        elif type(node) is dict:
            node.update(enumerate(parts))
        else:
            node.parts = parts
    return namespace | {f"v{number}": value for number, value in enumerate(draw.sample(pool, 20))}


def is_doomed(value, seen):
    if id(value) in seen:
        return False
    seen.add(id(value))
    return type(value).__name__ in ("Breaks", "Refuses") or any(is_doomed(part, seen) for part in parts_of(value))


def assert_alike(old, new, pairs):
    if id(old) in pairs:
        assert pairs[id(old)] is new or type(old) is int
        return
    pairs[id(old)] = new
    assert type(old).__name__ == type(new).__name__
    if isinstance(old, str | bytes | bytearray | int | np.ndarray):
        assert np.array_equal(old, new) if isinstance(old, np.ndarray) else old == new
    for old_part, new_part in zip(parts_of(old), parts_of(new), strict=True):
        assert_alike(old_part, new_part, pairs)


def test_exactly_what_holds_a_broken_object_is_lost_and_every_other_link_is_kept():
    for seed in range(150):
        here, there, pairs = random_graph(seed), notebook(), {}
        names = [name for name in here if name.startswith("v")]
        losses = load(saved(here, *names)[0], there, reuse_classes=False)
        assert losses.lost.keys() == {name for name in names if is_doomed(here[name], set())}, seed
        for name in losses.loaded:
            assert_alike(here[name], there[name], pairs)


def test_a_skipped_variable_is_never_built_but_what_it_shared_is():
    code = """
    import os
    class Fatal:
        def __reduce__(self): return os.abort, ()
    _rows = [1]; fatal = [_rows, Fatal(), {"a": _rows}]; rows = _rows; table = fatal[2]
    """
    there, losses = carried(code, skip={Step("variable", "fatal"): "it crashed"})
    assert losses.lost == {"fatal": "it crashed"} and there["table"]["a"] is there["rows"] == [1]


def test_a_stream_that_ends_early_names_the_variable_that_was_being_saved():
    stream, _ = saved(notebook("first = 1; second = b'x' * 100_000; third = 3"))
    with pytest.raises(CutShort) as caught:
        load(io.BytesIO(stream.getvalue()[:50_000]), notebook())
    assert caught.value.step == Step("variable", "second")


def test_very_many_variables_are_reported_as_one_step_until_that_is_skipped():
    here = notebook() | {f"v{number}": number for number in range(1500)}
    for skip, expected in (({}, 1000), ({MANY: "it crashed"}, 1500)):
        steps = set()
        stream, manifest = saved(here, skip=skip, progress=lambda step, size, steps=steps: steps.add(step))
        assert len(manifest.saved) == 1500 and sum(step.kind == "variable" for step in steps) == expected
        with pytest.raises(CutShort) as caught:
            load(io.BytesIO(stream.getvalue()[:-12]), notebook())
        assert caught.value.step == (Step("variable", "v1499") if skip else MANY)


def test_very_many_variables_keep_their_order_and_links_round_one_that_fails():
    here = notebook(NODES) | {f"v{number}": [number] if number % 700 else ([],) for number in range(3500)}
    here["v1200"], here["v3400"] = here["Breaks"](), here["v1100"]
    here["v1200"].parts = here["v1300"]
    losses = load(saved(here)[0], there := notebook(), reuse_classes=False, skip={MANY: "it crashed"})
    assert list(losses.lost) == ["v1200"] and there["v3400"] is there["v1100"]
    assert list(there.items())[-3499:] == [item for item in here.items() if item[0][0] == "v" and item[0] != "v1200"]


def test_a_crash_while_looking_for_shared_memory_is_not_blamed_on_the_variable_under_way():
    here = notebook("import ctypes, numpy; borrowed = numpy.ctypeslib.as_array((ctypes.c_int * 2)(1, 2))")
    stream, written = io.BytesIO(), {}
    save(
        {"a": here["borrowed"]},
        stream,
        progress=lambda step, size: written.update({len(written): (step, stream.tell())}),
    )
    end = next(position for step, position in written.values() if step == WALK) + 10
    with pytest.raises(CutShort) as caught:
        load(io.BytesIO(stream.getvalue()[:end]), notebook())
    assert caught.value.step == WALK
    losses = load(saved(here, "borrowed", skip={WALK: "it crashed"})[0], there := notebook())
    assert there["borrowed"].tolist() == [1, 2] and "may now be apart" in losses.notes[0]


def test_a_sink_that_fails_is_not_blamed_on_a_variable():
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError, match="space"):
        save({"data": np.zeros(100_000)}, full)


def test_large_data_is_never_held_twice(tmp_path):
    size, there = 20 << 20, notebook()
    values = {"both": [np.ones(size, np.uint8), b"x" * size, bytearray(size)]}
    tracemalloc.start()
    with open(tmp_path / "stream", "w+b") as file:
        save(values, file)
        assert tracemalloc.get_traced_memory()[1] < size / 4
        file.seek(0)
        load(file, there)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.25 * size and there["both"][1] == values["both"][1]


def test_functions_take_the_loaders_globals_or_bring_their_own():
    here = notebook("scale = 2; data = 0\ndef helper(x): return x.real * scale\ndef work(x): return helper(x.data)")
    there, staged = notebook("scale = 5"), {}
    load(saved(here, "helper")[0], there, into=staged)
    assert staged["helper"](1) == 5 and "helper" not in there
    assert saved(here, "work", with_globals=True)[1].saved == ["work", "helper", "scale"]


def test_the_submodules_that_a_function_reaches_through_a_package_are_imported(tmp_path, monkeypatch):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "outer/inner/leaf.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    here = notebook("import outer.inner.leaf\ndef work(): return outer.inner.leaf.answer")
    stream, _ = saved(here, "work", with_globals=True)
    for name in ("outer", "outer.inner", "outer.inner.leaf"):
        del sys.modules[name]
    assert load(stream, there := notebook()).loaded == ["work", "outer"] and there["work"]() == 42


DEFINITIONS = """
import collections, dataclasses, enum, typing
class Base:
    rate = 0.1
    def twice(self): return 2 * self.rate
class Child(Base):
    def twice(self): return super().twice()
@dataclasses.dataclass
class Config:
    layers: list[int] = dataclasses.field(default_factory=list)
class Colour(enum.Enum):
    RED = 1
class Pair(typing.NamedTuple):
    left: int
Point = collections.namedtuple("Point", "x")
things = [Child(), Config(), Colour.RED, Pair(1), Point(1)]
"""


def kinds_after_loading(here, there, **options):
    staged = {}
    load(saved(here, "things")[0], there, into=staged, **options)
    return [type(thing) is there[type(thing).__name__] for thing in staged["things"]]


def test_an_equal_definition_is_reused_and_a_changed_one_is_not(monkeypatch):
    monkeypatch.setattr(class_identity, "mark", lambda kind, proposed=b"": b"unknown here")
    here = notebook(DEFINITIONS)
    assert kinds_after_loading(here, notebook("\n" + DEFINITIONS)) == [True] * 5
    changed = DEFINITIONS.replace("0.1", "0.2").replace("=list", "=set").replace("= 1", "= 2").replace("left", "right")
    assert kinds_after_loading(here, notebook(changed)) == [False, False, False, False, True]


def test_the_same_class_is_reused_and_left_as_it_is_unless_it_is_a_variable():
    here = notebook(DEFINITIONS)
    streams, staged = [saved(here, "things")[0], saved(here, "Base")[0]], {}
    here["Base"].rate = 7
    for stream in streams:
        load(stream, here, into=staged)
    assert type(staged["things"][0]) is here["Child"] and (here["Base"].rate, staged["Base"].rate) == (7, 0.1)


def test_classes_of_every_kind_work_where_they_were_never_defined():
    there, losses = carried("""
    import abc, ctypes, dataclasses, enum, functools, sys, typing
    T = typing.TypeVar("T", bound=int)
    class Shape(abc.ABC, typing.Generic[T]):
        @abc.abstractmethod
        def area(self) -> int: ...
        @classmethod
        def make(cls): return cls()
        @staticmethod
        def sides(): return 4
    class Square(Shape[int]):
        def area(self) -> int: return super().sides()
        size = property(lambda self: 2)
        @functools.cached_property
        def name(self): return "square"
    Shape.register(range)
    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: int = 1
    class Private:
        __slots__ = ("__hidden", "shown")
        def __init__(self): self.__hidden = 5
        def reveal(self): return self.__hidden
    class Planet(enum.Enum):
        EARTH = HOME = (6, 1)
        def __init__(self, mass, moons): self.moons = moons
    class Access(enum.IntFlag):
        READ, WRITE = 1, 2
    class Pair(typing.NamedTuple):
        left: int
        right: int = 2
    class Row(typing.TypedDict):
        name: str
    class Meta(type):
        def __call__(cls): return "made"
    class Made(metaclass=Meta):
        class Inner: pass
    @functools.cache
    def cached(n): return n
    square, point, private, planet, access, pair = Square(), Point(3), Private(), Planet.HOME, Access(3), Pair(1)
    class Record(ctypes.Structure):
        _fields_ = [("size", ctypes.c_int), ("parts", ctypes.c_short * 2)]
    record = Record(4, (5, 6))
    make = Square.make; cached(1)
    if sys.version_info >= (3, 12): exec("class Box[U]:\\n def get(self, item: U) -> U: return item")
    """)
    assert losses.lost == {} and losses.notes == ["Cached results were not kept, and will be worked out again: cached."]
    for claim in (
        "(square.area(), square.size, square.name) == (4, 2, 'square') and type(make()) is Square",
        "Shape.__abstractmethods__ == {'area'} and isinstance(range(1), Shape) and Shape.__parameters__ == (T,)",
        "dataclasses.replace(point, x=2) == Point(2) and not hasattr(point, '__dict__') and Point().x == 1",
        "Point.__annotations__ == {'x': int} and Row.__required_keys__ == {'name'} and private.reveal() == 5",
        "planet is Planet.EARTH is Planet((6, 1)) and planet.moons == 1 and access == Access.READ | Access.WRITE",
        "type(pair) is Pair and pair._replace(left=0) == (0, 2) and Pair._fields == ('left', 'right')",
        "(record.size, list(record.parts), ctypes.sizeof(Record), Record(1).size) == (4, [5, 6], 8, 1)",
        "Made() == 'made' and Made.Inner.__qualname__ == 'Made.Inner'",
        "sys.version_info < (3, 12) or Box[int]().get(1) == 1",
    ):
        assert eval(claim, there), claim


def test_a_librarys_own_objects_travel_by_name():
    there, losses = carried("""
    import dataclasses, os, types
    from random import shuffle
    from numpy.random import rand
    environ = os.environ; _table = {}; view = types.MappingProxyType(_table); table = _table
    @dataclasses.dataclass
    class Config:
        name: str
    """)
    assert losses.lost == {} and there["environ"] is sys.modules["os"].environ
    assert there["shuffle"].__self__ is random.shuffle.__self__ and there["rand"].__self__ is np.random.rand.__self__
    assert there["dataclasses"].fields(there["Config"])[0].default is there["dataclasses"].MISSING
    there["table"]["a"] = 1
    assert there["view"]["a"] == 1


def test_an_object_that_a_library_merely_keeps_travels_by_value(monkeypatch):
    library = types.ModuleType("tracker")
    library.__file__ = "/lib/site-packages/tracker.py"
    monkeypatch.setitem(sys.modules, "tracker", library)
    exec(
        "class Run: pass\ncurrent = Run()\ndef start():\n    global current; current = Run(); return current",
        vars(library),
    )
    stream, _ = saved(notebook("import tracker; run = tracker.start(); run.loss = 1"))
    library.start()
    load(stream, there := notebook())
    assert there["run"].loss == 1


def test_code_of_another_python_is_named_and_never_run(monkeypatch):
    stream, _ = saved(notebook("def work(): pass\nclass Thing:\n    def go(self): pass\nthing = Thing(); rows = [1]"))
    monkeypatch.setattr("importlib.util.MAGIC_NUMBER", b"else")
    losses = load(stream, notebook(), reuse_classes=False)
    assert losses.loaded == ["rows"] and all("Python 3." in losses.lost[name] for name in ("work", "Thing", "thing"))


def test_a_temporary_folder_stays_its_makers_to_remove(tmp_path):
    here, there = notebook(f"import tempfile; folder = tempfile.TemporaryDirectory(dir={str(tmp_path)!r})"), notebook()
    load(saved(here)[0], there)
    assert there.pop("folder").name == here["folder"].name and len(list(tmp_path.iterdir())) == 1
    here["folder"].cleanup()


def test_a_pickle_names_nothing_of_ours_outside_rebuild(monkeypatch):
    from safe_torch.variables import load as loading

    modules = set()

    def find_class(self, module, name):
        modules.add(module)
        return pickle.Unpickler.find_class(self, module, name)

    monkeypatch.setattr(loading._Unpickler, "find_class", find_class)
    carried(DEFINITIONS + "import numpy; view = numpy.ones(3)[1:]; error = KeyError(); T = typing.TypeVar('T')")
    assert {module for module in modules if module.startswith("safe_torch")} == {"safe_torch.variables.rebuild"}
