"""A rescue says which pass comes next, and reads a frame's value stack to know."""

import argparse
import asyncio.base_events
import dis
import inspect
import sys
import tarfile
import types

import pytest

from safe_torch.worker.checkpoint import bytecode, progress

LAST = "the code after the loop"


def progress_at(source):
    """At the last call of `here()`."""
    seen = []

    def here():
        frames = [each.frame for each in inspect.stack(0)[::-1] if each.frame.f_globals is scope]
        seen.append(progress.read(frames, None, called_checkpoint=True))

    scope = {"here": here, "work": lambda: None}
    exec(source, scope)
    return seen[-1]


@pytest.mark.parametrize(
    ("loop", "when", "this", "following"),
    [
        ("n in range(100)", "n == 58", "n = 58", "n = 59"),
        ("n in range(90, 0, -10)", "n == 50", "n = 50", "n = 40"),
        ("n in range(3)", "n == 2", "n = 2", LAST),
        ("n in [8, 2, 5]", "n == 2", "n = 2", "n = 5"),
        ("n in [8, 8, 5]", "n == 8", "index 1", "index 2"),
        ("path in ['a', 'b', 'c']", "path == 'b'", "index 1", "index 2"),
        ("path in ('a', 'b')", "path == 'b'", "index 1", LAST),
        ("i, (a, b) in enumerate(['xy'] * 9, 1)", "i == 4", "i = 4", "i = 5"),
        ("i, a in enumerate(['x'] * 2)", "i == 1", "i = 1", LAST),
        ("i, a in zip(range(0, 9, 3), 'xyz')", "i == 3", "i = 3", "i = 6"),
        ("_ in range(9)", "_ == 3", "number 3", "number 4"),
        ("n in (k * k for k in range(9))", "n == 9", "n = 9", "the next item"),
        ("key in {'a': 1}", "key", "the item in `key`", "the next item"),
        ("n in __import__('tqdm').tqdm(range(0, 9, 2), file=__import__('io').StringIO())", "n == 4", "n = 4", "n = 6"),
        ("n in __import__('tqdm.notebook').notebook.trange(9, display=False)", "n == 4", "n = 4", "n = 5"),
    ],
)
@pytest.mark.parametrize("wrapping", ["{}", "def run():\n    kept = lambda: kept\n    {}\nrun()"], ids=["cell", "def"])
def test_the_next_pass_comes_from_the_iterator(loop, when, this, following, wrapping):
    if "tqdm" in loop:
        pytest.importorskip("tqdm")

    def said(body):
        indent = "\n    " if "def" in wrapping else "\n"
        return progress_at(wrapping.format(f"for {loop}:{indent}    " + f"{indent}    ".join(body))).next_pass

    call = f"if {when}: here()"
    assert said(["work()", call]) == f"The pass with {this} was finished: go on from {following}."
    assert said([call, "work()"]) == f"The pass with {this} had not begun: go on from {this}."
    assert f"go on from {this} to do its first part again, or from {following} to" in said(["work()", call, "work()"])


def test_outer_loops_are_under_way_through_blocks_and_calls():
    found = progress_at(
        "import contextlib\ndef fit():\n    for epoch in range(5):\n"
        "        epoch *= 100\n        if epoch == 200: here()\n"
        "with contextlib.nullcontext():\n    try: 1 / 0\n    except ZeroDivisionError:\n"
        "        for warm in range(2): pass\n"
        "    for fold in range(3):\n        if fold == 1: [0, fit()]"
    )
    assert found.counters == ["fold = 1", "after epoch = 2"]
    assert found.next_pass.endswith("under way. Within it, the pass with epoch = 2 was finished: go on from epoch = 3.")


def test_a_loop_that_is_fetching_an_item_is_not_spoken_of():
    assert progress_at("def items():\n    here()\n    yield 1\nn = 7\nfor n in items(): pass").counters == []


def test_any_and_comprehensions_are_no_loops():
    assert not bytecode.loops_of(compile("any(x for x in y); all(x for x in y); [x for x in y]", "", "exec"))


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, tarfile], ids=lambda module: module.__name__)
def test_the_depth_of_the_stack_agrees_with_the_compilers(module):
    for code in codes_in(compile(inspect.getsource(module), "", "exec")):
        shapes = bytecode.stack_shapes(code)
        assert all(0 <= shape.depth <= code.co_stacksize for shape in shapes.values()), code
        for each in dis.get_instructions(code):
            if each.opname == "RETURN_VALUE" and each.offset in shapes:
                assert shapes[each.offset] == (1, ()), (code, sys.version)
