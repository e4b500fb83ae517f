"""The notebook's statements so far, and which of them made or changed each variable."""

import ast
import dis
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from safe_torch.rerun.experiments.statements import DEFINITIONS, parsed

_SETTER = re.compile(r"set|enable|disable|use|(manual_)?seed|update|pop|insert|append")
_ONLY_SHOWS = frozenset({"print", "display", "head", "tail", "info", "describe", "plot", "show", "imshow", "len"})


@dataclass(frozen=True)
class PastStatement:
    """One statement at the top of a cell, or one name of an import."""

    number: int
    text: str
    binds: frozenset[str]
    reads: frozenset[str]
    changes: frozenset[str]  # it may have: it called their methods, assigned to their parts, or passed them on
    settings: tuple[str, ...]  # if it does nothing but set things, such as "os.environ" or "torch.manual_seed"
    is_import: bool
    is_definition: bool  # of a function or a class


def steps_of(cells: Sequence[str]) -> list[PastStatement]:
    """Magics and shell commands are left out, since only IPython can run them."""
    steps: list[PastStatement] = []
    for node, text in (each for cell in cells for each in _statements(cell)):
        try:
            reads, binds = globals_of(text)
        except SyntaxError:  # `await`
            continue
        if "get_ipython" in reads:
            continue
        is_definition = isinstance(node, DEFINITIONS) or isinstance(getattr(node, "value", None), ast.Lambda)
        effects = [] if is_definition else list(_effects(node))
        changes = frozenset(name for _, names in effects for name in names)
        settings = tuple(place for place, _ in effects) if all(place for place, _ in effects) else ()
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        steps.append(PastStatement(len(steps), text, binds, reads, changes, settings, is_import, is_definition))
    return steps


def _statements(cell: str) -> Iterator[tuple[ast.stmt, str]]:
    for node in parsed(cell).body:
        if isinstance(node, ast.Import):
            yield from ((node, ast.unparse(ast.Import([alias]))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node, ast.unparse(ast.ImportFrom(node.module, [alias], node.level))) for alias in node.names)
        elif isinstance(node, DEFINITIONS):  # as written, with its comments
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            yield node, "\n".join(cell.split("\n")[first - 1 : node.end_lineno])
        else:
            yield node, ast.unparse(node)


def globals_of(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code, or a function in it, reads before binding them; and those that it binds."""
    reads: set[str] = set()
    binds: set[str] = set()

    def scan(code: types.CodeType, bound: set[str]) -> None:
        for step in dis.get_instructions(code):
            if step.opname == "STORE_NAME" or (step.opname == "STORE_GLOBAL" and bound is binds):
                bound.add(step.argval)
            elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME") and step.argval not in bound | binds:
                reads.add(step.argval)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                scan(constant, set())

    scan(compile(source, "", "exec", dont_inherit=True), binds)
    return frozenset(name for name in reads if not name.startswith("__")), frozenset(binds)


def _effects(statement: ast.stmt) -> Iterator[tuple[str, list[str]]]:
    """For each assignment to a part, and each call whose result is dropped: what it sets, and what it may change."""
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _dotted(node), [_dotted(node).partition(".")[0]]
            case ast.Expr(ast.Call() as call) | ast.Assign([ast.Name("_")], ast.Call() as call):
                called = _dotted(call.func)
                arguments = (*call.args, *(keyword.value for keyword in call.keywords))
                names = [called.partition(".")[0], *(each.id for each in arguments if isinstance(each, ast.Name))]
                if (last := called.rpartition(".")[2]) not in _ONLY_SHOWS:
                    yield called if "." in called and _SETTER.match(last) else "", names


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Attribute(value, name):
            return f"{_dotted(value)}.{name}"
        case ast.Subscript(value) | ast.Call(value):
            return _dotted(value)
    return node.id if isinstance(node, ast.Name) else ""


def makers_of(name: str, steps: Sequence[PastStatement]) -> list[PastStatement]:
    """From the last statement that gave it a value without reading the old one. A module is made by its imports."""
    binders = [step for step in steps if name in step.binds]
    if not binders:
        return []
    if binders[-1].is_import:
        return list({step.text: step for step in reversed(binders) if step.is_import}.values())
    if binders[-1].is_definition:
        return binders[-1:]
    first = next((step for step in reversed(binders) if name not in step.reads), binders[0])
    return [step for step in steps[first.number :] if name in step.binds | step.changes]
