import itertools
import random

import numpy as np
import pytest

from safe_torch.rerun.experiments import shrinking
from safe_torch.rerun.experiments.operands import Operand
from safe_torch.rerun.experiments.shrinking import Rows


def indices(rows):
    return list(itertools.chain(*rows.runs))


@pytest.mark.parametrize("seed", range(30))
def test_exactly_the_rows_that_matter_are_found(seed):
    chance = random.Random(seed)
    total = chance.choice([3, 17, 1000, 5_000_000])
    bad = sorted(chance.sample(range(total), chance.randint(1, 3)))
    rows = shrinking.shrink(total, lambda rows: all(any(i in run for run in rows.runs) for i in bad), lambda: True)
    assert indices(rows) == bad
    assert len(rows.others(total)) == total - len(bad)


def test_a_failure_that_needs_many_rows_ends_near_their_number():
    assert 1000 <= len(shrinking.shrink(100_000, lambda rows: len(rows) >= 1000, lambda: True)) < 1200


def test_what_is_returned_has_failed_even_when_time_runs_out():
    failed, left = [], iter(range(5, -100, -1))
    rows = shrinking.shrink(1000, lambda rows: 700 in indices(rows) and not failed.append(rows), lambda: next(left) > 0)
    assert rows == failed[-1] and len(rows) > 1


@pytest.mark.parametrize("runs", [[range(3, 6)], [range(1), range(4, 5)], [range(2, 20), range(30, 31)]])
@pytest.mark.parametrize("kind", ["array", "list"])
def test_the_code_takes_those_rows(runs, kind):
    data, rows = np.arange(40) if kind == "array" else list(range(40)), Rows.of(runs)
    code = shrinking.taking([Operand("data", kind)], rows)["data"]
    assert list(eval(code, {"data": data})) == indices(rows)


def test_features_and_labels_shrink_together_and_a_sliced_variable_not_at_all():
    sizes = {"X": 50, "y": 50, "page": 900, "page[a:b]": 7, "y.ravel()": 50}
    operands = [Operand(text, "array", rows=rows) for text, rows in sizes.items()]
    groups = shrinking.groups("fit(X, y.ravel(), page[a:b])", operands)
    assert [sorted(each.text for each in group) for group in groups] == [["X", "y"], ["page[a:b]"]]


def test_what_must_match_a_tables_columns_does_not_shrink():
    operands = [Operand("x", "array", rows=8, other_sizes=(64,)), Operand("mean", "array", rows=64)]
    assert shrinking.groups("normalise(x, mean)", operands) == [operands[:1]]
