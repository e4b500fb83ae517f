"""Which installed packages with native code a piece of the notebook calls, judged by the notebook's own imports."""

import ast
import warnings
from collections.abc import Iterable, Iterator, Sequence

from safe_torch.evidence import packages


def packages_called(code: str, cells: Iterable[str], libraries: Sequence[str]) -> list[str]:
    """As "scipy 1.15.0", in the order in which `code` names them. `libraries` are the loaded binaries."""
    module_of: dict[str, str] = {}
    for node in (node for cell in cells if "import" in cell for node in _nodes(cell)):
        if isinstance(node, ast.Import):
            module_of |= {alias.asname or _top(alias.name): _top(alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            module_of |= {alias.asname or alias.name: _top(node.module) for alias in node.names}
    names = (node.id for node in _nodes(code) if isinstance(node, ast.Name))
    modules = dict.fromkeys(module_of[name] for name in names if name in module_of)
    binaries = [next((path for path in libraries if f"/{module}/" in path), "") for module in modules]
    owners = packages.owners(binaries)
    return list(dict.fromkeys(owners[path] for path in binaries if path in owners))


def _top(module: str) -> str:
    return module.partition(".")[0]


def _nodes(code: str) -> Iterator[ast.AST]:
    """In the order of the source. Code that is not all Python, such as a cell with magics, is read line by line."""
    whole = _parsed(code.lstrip())
    for tree in [whole] if whole else filter(None, map(_parsed_line, code.splitlines())):
        placed = (node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr))
        yield from sorted(placed, key=lambda node: (node.lineno, node.col_offset))


def _parsed_line(line: str) -> ast.Module | None:
    line = line.strip()
    if line.startswith("%"):  # as in `%time fit(x)`
        line = line.partition(" ")[2]
    return _parsed(f"{line} pass" if line.endswith(":") else line)


def _parsed(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
