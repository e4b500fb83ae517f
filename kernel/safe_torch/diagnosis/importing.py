"""Whether a failure came during an import: by its stack, or by what a pasted session typed last."""

import ast
import re
import warnings

from safe_torch.base import frames
from safe_torch.base.incident import Frame
from safe_torch.diagnosis.clues import Clues

_LOADER = r"^(_?dl_(open|init)|call_init|_+dlopen|dlopen|PyInit_|_GLOBAL__sub_I_|_imp_(create|exec)_dynamic)"
_PROMPTED = re.compile(r"""(?:In \[\d+\]: )(?P<cell>.*)|.{0,300}? -c (["'])(?P<command>.*)\2$""")


def being_imported(clues: Clues) -> Frame | None:
    """The Python frame that was loading native code, or running a package's top level."""
    python = [frame for frame in clues.stack if frame.python]
    importer = next((frame for frame in python if not re.search(r"^<frozen |/importlib/|/ctypes/", frame.file)), None)
    inside = python[: python.index(importer)] if importer else python
    loads = clues.find("^(create|exec)_module$", "importlib", inside) or clues.find(_LOADER, among=clues.native)
    loads = loads or clues.find("^(__init__|_load_library)$", "/ctypes/__init__", python[:1])
    if loads:
        return importer or loads
    top_level = next((frame for frame in python[:4] if frame.function == "<module>"), None)
    is_imported = top_level and frames.package_of(top_level) and clues.find(library="importlib", among=python)
    return top_level if is_imported else None


def typed_imports(clues: Clues) -> list[str]:
    """Someone who pastes a session shows what was typed. The packages imported, if that is what was done last."""
    if not clues.from_log or clues.stack:
        return []
    imported: list[str] = []
    is_last = False
    for statement in (statement for line in clues.lines for statement in _statements(line)):
        match statement:
            case ast.Import(names=names):
                imported, is_last = imported + [alias.name for alias in names], True
            case ast.ImportFrom(module=str(module)):
                imported, is_last = [*imported, module], True
            case ast.Expr(value=ast.Call(func=ast.Name(id="print"), args=[ast.Constant() | ast.Attribute()])):
                pass
            case ast.Assign() | ast.Expr(value=ast.Call()):
                is_last = False
    return [name.partition(".")[0] for name in imported] if is_last else []


def _statements(line: str) -> list[ast.stmt]:
    prompted = _PROMPTED.match(line)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(prompted["cell"] or prompted["command"] or "" if prompted else line).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # it is not Python
        return []
