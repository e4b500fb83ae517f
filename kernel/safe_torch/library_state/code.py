"""The code that a module runs, and the source that it has on disk."""

import ast
import contextlib
import os
import sys
import types
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any
from zipimport import zipimporter

from safe_torch.base.objects import module_of
from safe_torch.library_state.caches import for_this_move
from safe_torch.library_state.shapes import class_attributes
from safe_torch.variables.origins import file_of, globals_of

NOT_COMPILABLE = (SyntaxError, ValueError, RecursionError)


@for_this_move
def code_in(module: str) -> list[types.CodeType]:
    scope = globals_of(sys.modules.get(module))
    own_classes = [item for item in scope.values() if issubclass(type(item), type) and module_of(item) == module]
    members = [*scope.values(), *(item for kind in own_classes for item in class_attributes(kind).values())]
    functions = [item for member in members for item in _unwrapped(member) if item.__globals__ is scope]
    return [code for function in functions for code in _nested_code(function.__code__)]


def _unwrapped(member: object) -> Iterator[types.FunctionType]:
    if type(member) is classmethod or type(member) is staticmethod:
        yield from _unwrapped(member.__func__)
    elif type(member) is property:
        yield from _unwrapped(member.fget)
    elif type(member) is types.FunctionType:
        yield member
        if (wrapped := vars(member).get("__wrapped__")) is not member:
            yield from _unwrapped(wrapped)


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


@for_this_move
def source_of(module: str) -> str:
    """As it is on disk now. Empty if it cannot be read."""
    file, loader = file_of(module) or "", globals_of(sys.modules.get(module)).get("__loader__")
    reader: Any = loader if type(loader) is zipimporter else SourceFileLoader(module, file)
    with contextlib.suppress(ImportError, OSError, *NOT_COMPILABLE):
        return (file.endswith(".py") and reader.get_source(module)) or ""
    return ""


@for_this_move
def parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except NOT_COMPILABLE:
        return ast.Module([], [])


def statements_in(scope: ast.AST) -> Iterator[ast.stmt]:
    """Those that may run with a module's, a class's or a function's body: not those inside its definitions."""
    for part in ast.iter_child_nodes(scope):
        if isinstance(part, ast.stmt):
            yield part
        if isinstance(part, ast.If) and isinstance(part.test, ast.Constant):
            yield from statements_in(ast.Module(part.body if part.test.value else part.orelse, []))
        elif not isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from statements_in(part)


def is_on_disk(module: str, code: types.CodeType) -> bool | None:
    """Whether the module's file still has this function as it is. None if it has none of that name."""
    versions = _on_disk(module).get(code.co_qualname)
    return None if versions is None else _meaning(code) in versions


@for_this_move
def _on_disk(module: str) -> dict[str, set[Hashable]]:
    found: defaultdict[str, set[Hashable]] = defaultdict(set)
    with contextlib.suppress(*NOT_COMPILABLE):
        for code in _nested_code(compile(source_of(module), module, "exec", dont_inherit=True)):
            found[code.co_qualname].add(_meaning(code))
    return found


def _meaning(code: types.CodeType) -> Hashable:
    """Without line numbers."""
    constants = tuple(constant for constant in code.co_consts if not isinstance(constant, types.CodeType))
    return code.co_code, code.co_names, constants


def edited_modules(modules: Iterable[str], since: float) -> list[str]:
    """Those whose functions differ on disk. No module was imported before `since`, so older files need not be read."""
    edited = []
    for module in modules:
        file = file_of(module) or ""
        with contextlib.suppress(OSError, ValueError):
            if file.endswith(".py") and os.stat(file).st_ctime > since:
                # A function that is no longer in the file may be left over from before a reload.
                verdicts = (is_on_disk(module, code) for code in code_in(module) if code.co_filename == file)
                edited += [module] if False in verdicts else []
    return edited
