"""Which item the user's frames were working on. The frames here are alive, and are read as a copy would read them."""

import collections
import pathlib
import random
import sys
import traceback

import pytest

from safe_torch.examine import scopes
from safe_torch.report import parts


class Looked(Exception):
    pass


def look(*_):
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    own = scopes.users_frames([frame for frame in stack if frame.f_code.co_filename.endswith("cell.py")])
    lines = [parts.items_in_words(scope, []) for scope in scopes.items_of(own)[0]]
    raise Looked(lines, scopes.loop_of(own), scopes.locals_worth_keeping(own))


@pytest.fixture
def run(tmp_path):
    def run(code, **variables):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}cell.py"
        path.write_text(code)
        with pytest.raises(Looked) as looked:
            exec(compile(code, str(path), "exec"), {"__name__": "__main__", "look": look, **variables})
        return looked.value.args

    return run


def shown(run, item, name="item"):
    (line,) = run(f"for {name} in [given]: look()", given=item)[0]
    return line.removeprefix(f"At the top level: {name} = ")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("for a, (b, _) in [(1, (2, 3))]:\n  for c in 'x': look()", "a = 1, b = 2, c = 'x'"),
        ("n, most = 0, 9\nwhile n < most:\n  n += 1\n  n == 4 and look()", "n = 4"),
        ("step = 0\nwhile True:\n  step += 2\n  look()", "step = 2"),
        ("for n in [3]:\n  name = f'{n}.png'\n  look(name)", "n = 3, name = '3.png'"),
        ("def f(): return [look() for x in [7]]\nf()", "x = 7"),
        ("x = 'stale'\n[look() for x in [7]]", "x = 7"),
        ("def f(a, *rest, flag=True, **more): look()\nf(1, 2)", "In f: a = 1, flag = True, rest = (2,)"),
        ("def f(n): return f(n - 1) if n else look()\nf(300)", "In f: n = 0"),
        ("for n in [1]:\n  try: 1 / 0\n  except ZeroDivisionError: look()", "n = 1"),
    ],
)
def test_loop_variables_and_arguments(run, code, expected):
    assert run(code)[0][-1].endswith(expected)


@pytest.mark.parametrize(
    "code",
    [
        "for n in [1]: pass\nlook()",
        "for n in []: pass\nelse: n = 1; look()",
        "for n in map(lambda _: 0, iter(look, 0)): pass",
        "x = 5\n[x for x in look()]",
    ],
)
def test_a_variable_of_a_loop_that_is_not_running_is_not_shown(run, code):
    assert run(code)[:2] == ([], (False, ""))


def test_a_loop_that_is_fetching_does_not_blame_its_last_item(run):
    assert run("def rows():\n  yield 1\n  look()\nfor row in rows(): pass")[0] == []


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (True, "True"),
        (pathlib.Path("a/b.png"), "'a/b.png'"),
        ({"lr": 0.1, "api_key": "abc"}, "{'lr': 0.1, 'api_key': ***}"),
        (("password", "abc"), "('password', ***)"),
        (collections.namedtuple("Login", "user password")("me", "abc"), "('me', ***)"),
        ("postgres://me:abc@host/db", "'postgres://me:***@host/db'"),
        (list(range(2000)), "<list of 2,000>"),
        (b"raw", "<bytes of 3>"),
        ("x" * 5000, "<str of 5,000>"),
        (10**5000, "<int>"),
        ("a\nb\x1b", r"'a\nb\x1b'"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_how_values_are_shown(run, item, expected):
    assert shown(run, item) == expected


def test_a_secret_is_masked_under_any_name(run):
    lines = run("def attempt(guess): look()\nfor password in ['open' + 'sesame']: attempt(password)")[0]
    lines += run("for name, setting in {'db_password': 'sword' + 'fish'}.items(): look()")[0]
    assert len(lines) == 3 and not any(word in line for line in lines for word in ("sesame", "fish"))


def test_none_of_the_users_code_runs(run):
    ran = []

    def trap(*_):
        ran.append(traceback.format_stack()[-2])

    names = ["__repr__", "__str__", "__len__", "__iter__", "__eq__", "__getattribute__", "__bool__", "__fspath__"]
    traps = dict.fromkeys(names, trap) | {"__class__": property(trap), "__hash__": object.__hash__}
    meta = type("Meta", (type,), {"__eq__": trap, "__hash__": type.__hash__, "__name__": property(trap)})
    bases = [(object, ()), (int, (3,)), (float, (3,)), (str, ("a",)), (list, ([1],)), (tuple, ([1],)), (dict, ())]
    items = [meta("Odd", (base,), traps)(*given) for base, given in bases]
    chance = random.Random(0)
    items += [chance.choice([list, tuple, lambda two: dict([two])])(chance.sample(items, 2)) for _ in range(20)]
    for item in items:
        run("def f(item):\n  kept = item\n  look(kept)\nfor each in given: f(each)", given=[item])
    assert not ran


def test_the_function_that_the_outermost_loop_called(run):
    sweep = "def step(): look()\ndef train(width):\n  for _ in [0]: step()\nfor width in [1]: train(width)"
    assert run(sweep)[1] == (True, "train")
    assert run("class A:\n  def fit(self): look()\na = A()\n[a.fit() for _ in [0]]")[1] == (True, "a.fit")
    assert run("for _ in [0]: look()")[1] == (True, "")


def test_the_locals_worth_keeping(run):
    code = (
        "class Model:\n  def fit(self): pass\npaths = list('abcd')\n"
        "def train(paths):\n  losses, few, model = [1, 2, 3], [1], Model()\n  for row in [[1, 2, 3]]: look()\n"
        "train(paths)"
    )
    assert run(code)[2] == ["model", "losses"]
