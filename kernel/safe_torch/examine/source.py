"""Where a frame is in its own source."""

import ast
import functools
import itertools
import linecache
import traceback
from collections.abc import Iterator
from types import FrameType

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_LINES = 20

_Point = tuple[int, int]


@functools.lru_cache(16)
def parse(text: str) -> ast.Module:
    """Empty for what is not Python."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def tree_of(frame: FrameType) -> ast.Module:
    file = frame.f_code.co_filename
    if file.startswith("<timed "):  # IPython's %time keeps its code nowhere but in its own frame
        callers = (each for each, _ in traceback.walk_stack(frame))
        magic = next((each for each in callers if each.f_code.co_qualname == "ExecutionMagics.time"), None)
        text = magic.f_locals.get("expr") if magic else None
        return parse(text if type(text) is str else "")
    return parse("".join(linecache.getlines(file)))


def span_of(frame: FrameType) -> tuple[_Point, _Point]:
    """Of the instruction that is running: the line and column of its start and its end."""
    positions = itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None)
    first, last, start, end = next(positions, (None, None, None, None))
    line = first or frame.f_lineno or 0
    return (line, start or 0), (last or line, end or 0)


def nodes_around(frame: FrameType) -> list[ast.AST]:
    """Those that hold the running instruction, outermost first, from the frame's own function or module on."""
    start, end = span_of(frame)

    def holds_it(node: ast.AST) -> bool:
        if not isinstance(node, ast.stmt | ast.expr):  # a clause, which may have no position of its own
            return any(map(holds_it, ast.iter_child_nodes(node)))
        return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno or 0, node.end_col_offset or 0)

    path: list[ast.AST] = [tree_of(frame)]
    while inner := next(filter(holds_it, ast.iter_child_nodes(path[-1])), None):
        path = [inner] if isinstance(inner, FUNCTIONS) else [*path, inner]
    return path


def nodes_on_line(frame: FrameType) -> list[ast.AST]:
    """All on the lines of the running instruction, in the order of the text."""
    (first, _), (last, _) = span_of(frame)
    lines = range(first, min(last, first + _MOST_LINES) + 1)
    return [node for node in in_order(tree_of(frame), lines) if getattr(node, "lineno", 0) in lines]


def in_order(node: ast.AST, lines: range | None = None) -> Iterator[ast.AST]:
    """The node and all below it, but for statements that lie outside `lines`."""
    pending = [node]
    while pending:
        node = pending.pop()
        if lines and isinstance(node, ast.stmt) and (node.lineno >= lines.stop or (node.end_lineno or 0) < lines.start):
            continue
        yield node
        pending += reversed(list(ast.iter_child_nodes(node)))


def dotted_name(node: ast.AST) -> str:
    """As "self.model", or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted_name(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def names_in(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> list[str]:
    return [each.id for each in in_order(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)]
