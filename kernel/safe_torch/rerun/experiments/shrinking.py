"""Finds the rows that a failure needs, by delta debugging.

Halving is not enough: two bad rows may lie in different halves. So when no part fails alone, parts are left out.
"""

import ast
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from safe_torch.rerun.experiments.operands import TABLES, Operand
from safe_torch.rerun.experiments.table import fill

_FINEST = 8  # parts. A failure that needs more than this many rows is about size, or is not worth finding by hand.
_SPELT_OUT = 8


@dataclass(frozen=True)
class Rows:
    """Ascending indices, kept as runs since there may be millions."""

    runs: tuple[range, ...]

    @classmethod
    def of(cls, runs: Iterable[range]) -> "Rows":
        merged: list[range] = []
        for run in filter(None, runs):
            merged[-1:] = (
                [range(merged[-1].start, run.stop)] if merged and merged[-1].stop == run.start else [*merged[-1:], run]
            )
        return cls(tuple(merged))

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def part(self, start: int, stop: int) -> "Rows":
        """By position among these rows."""
        offsets = itertools.accumulate(map(len, self.runs), initial=0)
        return Rows.of(run[max(start - at, 0) : max(stop - at, 0)] for run, at in zip(self.runs, offsets, strict=False))

    def without(self, start: int, stop: int) -> "Rows":
        return Rows.of((*self.part(0, start).runs, *self.part(stop, len(self)).runs))

    def others(self, total: int) -> "Rows":
        edges = [0, *(edge for run in self.runs for edge in (run.start, run.stop)), total]
        return Rows.of(map(range, edges[::2], edges[1::2]))

    @property
    def code(self) -> str:
        if len(self) <= _SPELT_OUT:
            return str(list(itertools.chain(*self.runs)))
        return "[" + ", ".join(f"*range({run.start}, {run.stop})" for run in self.runs) + "]"

    def __str__(self) -> str:
        parts = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in self.runs]
        return ("row " if len(self) == 1 else "rows ") + ", ".join(parts)


def shrink(total: int, fails: Callable[[Rows], bool], may_go_on: Callable[[], bool]) -> Rows:
    """The fewest rows found that still fail. All `total` of them are known to."""
    rows, parts = Rows((range(total),)), 2
    while len(rows) > 1:
        parts = min(parts, len(rows))
        spans = list(itertools.pairwise(len(rows) * each // parts for each in range(parts + 1)))
        alone = [(rows.part(*span), 2) for span in spans]
        left_out = [(rows.without(*span), parts - 1) for span in spans if parts > 2]
        allowed = itertools.takewhile(lambda _: may_go_on(), alone + left_out)
        if found := next((each for each in allowed if fails(each[0])), None):
            rows, parts = found
        elif parts >= min(_FINEST, len(rows)) or not may_go_on():
            break
        else:
            parts *= 2
    return rows


def groups(statement: str, operands: list[Operand]) -> list[list[Operand]]:
    """Operands with as many rows, such as features and labels, shrink together. The longest come first."""
    tree = ast.parse(statement)
    # The rows of `page` are not those of `page[top:bottom]`, and a table's are those of its columns.
    indexed = [each for each in ast.walk(tree) if isinstance(each, ast.Subscript)]
    cut = {ast.unparse(each.value) for each in indexed if not isinstance(getattr(each.slice, "value", 0), str)}
    found: dict[int, list[Operand]] = {}
    for operand in sorted(operands, key=lambda each: len(each.text)):
        is_shape = operand.type == "tuple" or (operand.kind == "list" and operand.text.startswith("["))
        if operand.kind in TABLES and (operand.rows or 0) > 1 and operand.text not in cut and not is_shape:
            group = found.setdefault(operand.rows or 0, [])
            parts = {ast.unparse(each) for each in ast.walk(ast.parse(operand.text))}
            if not any(each.text in parts for each in group):
                group.append(operand)
    # Weights must be as many as their table's columns. Cutting them would make a new bad input, and a new crash.
    tied = {size for operand in operands for size in operand.other_sizes}
    return [found[rows] for rows in sorted(found.keys() - tied, reverse=True)]


def taking(group: list[Operand], rows: Rows) -> dict[str, str]:
    """For each operand, the code that takes these rows of it. A slice keeps its strides and its alignment."""
    return {each.text: fill(_form(each, rows), each) for each in group}


def _form(operand: Operand, rows: Rows) -> str:
    table = "{}.iloc" if operand.kind == "pandas" else "{}"
    if len(rows.runs) == 1:
        return f"{table}[{rows.runs[0].start}:{rows.runs[0].stop}]"
    if operand.kind == "list":
        return f"list(map({{}}.__getitem__, {rows.code}))"
    return f"{{}}.take({rows.code})" if operand.kind == "arrow" else f"{table}[{rows.code}]"
