"""Finds the statement that a frame was running, and rewrites statements.

A statement is known by its text as `ast.unparse` gives it, and not by its position, so that one edit applies to the
statement alone, to its cell, and to a script that holds it. Of a compound statement only the heading counts.
"""

import ast
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


@dataclass(frozen=True)
class Edit:
    """Lines to put before a statement, and expressions to replace in it."""

    statement: str
    before: str = ""
    replacements: Mapping[str, str] = field(default_factory=dict)


def parsed(source: str) -> ast.Module:
    """Empty for a cell that was not Python."""
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def heading(node: ast.stmt) -> ast.stmt:
    """The statement with `pass` for its body."""
    if not hasattr(node, "body"):
        return node
    bare = copy.copy(node)
    vars(bare).update({name: [] for name in BLOCKS if hasattr(node, name)}, body=[ast.Pass()])
    return bare


def runnable(node: ast.stmt) -> str:
    """What can be run of it outside its function. This is the text that a statement is known by."""
    match node:
        case ast.Return(ast.expr() as part) | ast.If(part) | ast.While(part) | ast.Match(part):
            return ast.unparse(ast.Expr(part))
        case ast.Expr(ast.Yield(ast.expr() as part)):
            return ast.unparse(ast.Expr(part))
        case ast.Try() | ast.TryStar():
            return "pass"
    return ast.unparse(heading(node))


def path_to(tree: ast.Module, line: int, column: int | None) -> list[ast.stmt]:
    """The statements that hold this place, outermost first. With no column, it is the last one on the line."""

    def holds(node: ast.stmt) -> bool:
        first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
        if column is None or first < node.lineno:
            return first <= line <= (node.end_lineno or line)
        return (first, node.col_offset) <= (line, column) < (node.end_lineno or line, node.end_col_offset or 0)

    path: list[ast.stmt] = []
    while found := next(filter(holds, reversed([*_statements_in(path[-1] if path else tree)])), None):
        path.append(found)
    return path


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def names_read(node: ast.AST) -> list[str]:
    augmented = [each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)]
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return list(dict.fromkeys(each.id for each in names if not isinstance(each.ctx, ast.Store) or each in augmented))


def strings_in(source: str) -> list[str]:
    constants = (each.value for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Constant))
    return [each for each in constants if isinstance(each, str)]


def imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [node.module] if node.module and not node.level else []
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def makers(path: list[ast.stmt]) -> list[ast.stmt]:
    """The earlier assignments in the same function, or cell, from which the statement's inputs come. Latest first."""
    *outer, statement = path
    scope = next((node for node in reversed(outer) if isinstance(node, DEFINITIONS)), outer[0])
    wanted, found = set(names_read(heading(statement))), list[ast.stmt]()
    assignments = [each for each in ast.walk(scope) if isinstance(each, ast.Assign) and each is not statement]
    for node in sorted(assignments, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        bound = {each.id for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name)}
        if node.lineno <= statement.lineno and bound & wanted:
            wanted = (wanted - bound) | set(names_read(node))
            found.append(node)
    return found


def replaced(node: ast.stmt, replacements: Mapping[str, str]) -> ast.stmt:
    """With these expressions replaced in its heading. Of two that are nested, the outer one wins."""

    class Replacer(ast.NodeTransformer):
        def visit(self, part: ast.AST) -> ast.AST:
            is_read = isinstance(part, ast.expr) and isinstance(getattr(part, "ctx", ast.Load()), ast.Load)
            if is_read and (new := replacements.get(ast.unparse(part))):
                return ast.parse(new, mode="eval").body
            return self.generic_visit(part)

    blocks = {name: getattr(node, name) for name in BLOCKS if hasattr(node, name)}
    result = copy.deepcopy(heading(node))
    Replacer().visit(result)
    vars(result).update(blocks)
    return result


def rewrite(source: str, change: Callable[[ast.stmt], list[ast.stmt]]) -> str:
    """Puts what `change` returns in place of each statement, innermost first."""

    def within(node: ast.AST) -> None:
        for name in BLOCKS:
            block = getattr(node, name, [])
            for child in block:
                within(child)
            block[:] = [new for old in block for new in (change(old) if isinstance(old, ast.stmt) else [old])]

    tree = ast.parse(source)
    within(tree)
    return ast.unparse(ast.fix_missing_locations(tree))


def apply(edit: Edit | None, node: ast.stmt) -> list[ast.stmt]:
    if edit is None or edit.statement != runnable(node):
        return [node]
    return [*ast.parse(edit.before).body, replaced(node, edit.replacements)]
