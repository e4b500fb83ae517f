"""Finding, rewriting and slicing the notebook's statements."""

import ast

import pytest

from safe_torch.rerun.experiments import programs, statements
from safe_torch.rerun.experiments.programs import Code, Variation
from safe_torch.rerun.experiments.statements import Edit
from safe_torch.rerun.repro import history

CELL = """\
a = 1; b = f(a)
def g(x):
    try:
        for y in h(x):
            if p(y): return q(
                y)
    except E:
        with r() as s: t(s)
"""


@pytest.mark.parametrize(
    ("line", "column", "text"),
    [
        (1, 0, "a = 1"),
        (1, 11, "b = f(a)"),
        (1, None, "b = f(a)"),
        (4, 17, "for y in h(x):\n    pass"),
        (5, 15, "p(y)"),
        (6, 16, "q(y)"),
        (8, 13, "with r() as s:\n    pass"),
        (8, 23, "t(s)"),
    ],
)
def test_the_statement_at_a_place_is_found(line, column, text):
    assert statements.runnable(statements.path_to(ast.parse(CELL), line, column)[-1]) == text


def test_an_edit_changes_its_own_statement_and_only_the_heading_of_a_loop():
    code = Code("def f(x):\n    for y in x:\n        seen.append((y, len(x)))\n    seen.append(x)\nf([1, 2])")
    loop, scope = "for y in x:\n    pass", {"seen": []}
    program = programs.build(code, loop, Variation("", Edit(loop, "extra = [0]", {"x": "extra + x"})), None)
    timerless = [line.replace("__import__('signal').setitimer", "max") for line in program.text.splitlines()[1:-1]]
    exec("\n".join(timerless), scope)
    assert scope["seen"] == [(0, 2), (1, 2), (2, 2), [1, 2]]


def test_a_variable_is_traced_to_the_statements_that_made_and_changed_it():
    cells = [
        "x = old()",
        "x = new(); y = 2",
        "x.sort(); print(x); fill(x); y += 1",
        "x = x + 1",
        "not python",
        "x[0] = y",
    ]
    texts = [step.text for step in history.makers_of("x", history.steps_of(cells))]
    assert texts == ["x = new()", "x.sort()", "fill(x)", "x = x + 1", "x[0] = y"]


def test_a_functions_own_names_are_not_taken_for_globals():
    assert history.globals_of("def f(diary): return [k + row for row in diary]") == ({"k"}, {"f"})
