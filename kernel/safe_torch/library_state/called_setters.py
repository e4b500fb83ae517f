"""Settings that the user's code made in the native code of any library, where no survey can see them.

The source of the cells and of the user's modules shows calls such as `cv2.setNumThreads(1)`. If the library has the
matching getter, its value moves, and the setter is called once, in the way in which the source calls it. If not, the
call is named, unless nothing leads to it. Nothing that the user's code did is run again.
"""

import ast
import copy
import importlib.machinery
import inspect
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from safe_torch.library_state.code import parsed, statements_in
from safe_torch.library_state.shapes import Form, is_native_function, shape_of
from safe_torch.variables.origins import (
    file_of,
    globals_of,
    has_native_code,
    is_installed,
    is_standard,
    is_the_kernels,
    library_of,
)
from safe_torch.variables.reasons import CannotMove

_SETS_SOMETHING = re.compile(
    r"^set|(^|_)(set|enable|disable|seed|register|use|init|initiali[sz]e|configure)(_|[A-Z]|$)"
)
_CARRIED_AS_SETTINGS = (("gc", "enable"), ("gc", "disable"))


class SourceText(NamedTuple):
    text: str
    scope: dict[str, Any]  # the globals that it ran with


@dataclass(frozen=True)
class SetterCall:
    module: str
    name: str
    # How the source passes what the getter returns: whole, as positional arguments, or by these keywords.
    passing: Literal["whole", "spread"] | tuple[str, ...] = field(default="whole", compare=False)

    @property
    def words(self) -> str:
        return f"{self.module}.{self.name}()"

    def read(self) -> Any:
        if (getter := self._getter()) is None:
            raise CannotMove("if that ran, it has to be done again")
        return getter()

    def write(self, value: Any) -> None:
        scope = globals_of(sys.modules[self.module])
        if self._is_a_switch():
            scope[("enable" if value else "disable") + self.name.partition("able")[2]]()
        elif isinstance(self.passing, tuple):
            scope[self.name](**(value if isinstance(value, dict) else {self.passing[0]: value}))
        elif self.passing == "spread" and isinstance(value, tuple):
            scope[self.name](*value)
        else:
            scope[self.name](value)

    def is_native(self) -> bool:
        if _is_or_calls_native_code(globals_of(sys.modules[self.module])[self.name]):
            return True
        return has_native_code(library_of(self.module)) and self._getter() is not None

    def _is_a_switch(self) -> bool:
        return self.name.startswith(("enable", "disable"))

    def _getter(self) -> Any:
        before, verb, rest = self.name.partition("able" if self._is_a_switch() else "set")
        bare = rest.removeprefix("_")
        names = [f"{before}get{rest}", bare[:1].lower() + bare[1:]] if verb else []
        if self._is_a_switch():
            names = [f"is{rest}_enabled", f"is{rest}enabled", f"is{rest}Enabled"]
        found = map(globals_of(sys.modules[self.module]).get, names)
        return next((each for each in found if callable(each) and not _needs_arguments(each)), None)


@dataclass(frozen=True)
class Assignment:
    """To a field of a library's native object, as in `h5py.get_config().track_order = True`."""

    module: str
    path: tuple[str, ...]  # the attributes that lead to the object, with "()" for a call
    name: str

    @property
    def words(self) -> str:
        return f"setting {'.'.join((self.module, *self.path, self.name)).replace('.()', '()')}"

    def is_native(self) -> bool:
        try:
            return shape_of(type(self._owner())).form is Form.NATIVE
        except AttributeError:  # The statement failed too.
            return False

    def _owner(self) -> Any:
        found: Any = sys.modules[self.module]
        for step in self.path:
            found = found() if step == "()" else getattr(found, step)
        return found

    def read(self) -> Any:
        return getattr(self._owner(), self.name)

    def write(self, value: Any) -> None:
        setattr(self._owner(), self.name, value)


Setter = SetterCall | Assignment


def restore(setter: Setter, value: Any) -> None:
    if setter.read() != value:
        setter.write(value)
        if setter.read() != value:
            raise CannotMove("it has to be done again")


def native_setters(sources: list[SourceText], covered: Collection[str], tick: Callable[[], None]) -> dict[Setter, bool]:
    """The candidates, each with whether anything leads to it. Leaves out the modules and libraries in `covered`."""
    found: dict[Setter, bool] = {}
    for statement, names, may_have_run in _statements(sources, tick):
        tick()
        setter = _setter_in(statement, names)
        if not setter or is_the_kernels(setter.module):
            continue
        if setter.module not in covered and library_of(setter.module) not in covered:
            found[setter] = found.get(setter, False) or may_have_run
    return found


class _Names:
    """What the names in a source stand for, those that its functions import for themselves included."""

    def __init__(self, tree: ast.Module, scope: dict[str, Any]) -> None:
        self._scope = scope
        self._imported: dict[str, Any] = {}
        for node in (each for body in _bodies(tree) for each in statements_in(body)):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if isinstance(node, ast.ImportFrom):
                    found = None if node.level else globals_of(sys.modules.get(node.module or "")).get(alias.name)
                else:
                    found = sys.modules.get(alias.name if alias.asname else library_of(alias.name))
                self._imported[alias.asname or library_of(alias.name)] = found

    def value_of(self, expression: ast.expr) -> Any:
        """Of a name, or of a module's attribute. No code is run."""
        if isinstance(expression, ast.Name):
            return self._scope.get(expression.id, self._imported.get(expression.id))
        if isinstance(expression, ast.Attribute) and (module := self.module_at(expression.value)):
            return globals_of(sys.modules[module]).get(expression.attr)
        return None

    def module_at(self, expression: ast.expr) -> str | None:
        found = self.value_of(expression)
        name = globals_of(found).get("__name__") if issubclass(type(found), types.ModuleType) else None
        return name if name in sys.modules else None


def _bodies(scope: ast.AST) -> Iterator[ast.AST]:
    yield scope
    for statement in statements_in(scope):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _bodies(statement)


def _statements(sources: list[SourceText], tick: Callable[[], None]) -> Iterator[tuple[ast.stmt, _Names, bool]]:
    """Every statement, with whether it may have run: a function's only if code that may have run uses its name."""
    waiting: defaultdict[str, list[tuple[ast.AST, _Names]]] = defaultdict(list)
    used: set[str] = set()
    reached: list[tuple[ast.AST, _Names]] = []
    for text, scope in sources:
        tree = parsed(text) if scope.get("__name__") == "__main__" else _as_imported(parsed(text))
        tick()
        reached.append((tree, _Names(tree, scope)))
    for body, names in reached:  # It grows meanwhile.
        for statement in statements_in(body):
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                is_special = isinstance(body, ast.ClassDef) and statement.name.startswith("__")
                key = body.name if isinstance(body, ast.ClassDef) and is_special else statement.name
                (reached if key in used else waiting[key]).append((statement, names))
            elif isinstance(statement, ast.ClassDef):
                reached.append((statement, names))
            else:
                yield statement, names, True
            for name in _names_used_by(statement) - used:
                used.add(name)
                reached += waiting.pop(name, ())
    for function, names in (entry for entries in waiting.values() for entry in entries):
        yield from ((statement, names, False) for body in _bodies(function) for statement in statements_in(body))


def _as_imported(tree: ast.Module) -> ast.Module:
    tree = copy.copy(tree)
    tree.body = [
        it for it in tree.body if not (isinstance(it, ast.If) and ast.unparse(it.test) == "__name__ == '__main__'")
    ]
    return tree


def _names_used_by(statement: ast.stmt) -> set[str]:
    """In its own expressions, and not in the statements that it holds."""
    parts = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem))
    nodes = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}


def _setter_in(statement: ast.stmt, names: _Names) -> Setter | None:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=name)) as call):
            module = names.module_at(owner)
        case ast.Expr(value=ast.Call(func=ast.Name() as callee) as call):
            function = names.value_of(callee)
            if type(function) is not types.FunctionType and not is_native_function(function):
                return None
            module, name = getattr(function, "__module__", None), function.__name__
        case ast.Assign(targets=[ast.Attribute(value=owner, attr=name), *_]):
            start = _path_to(owner, names)
            return Assignment(*start, name) if start and start[1] else None
        case _:
            return None
    if module is None or name not in globals_of(sys.modules.get(module)) or (module, name) in _CARRIED_AS_SETTINGS:
        return None
    if module == "atexit" and not (call.args and _is_a_librarys_function(call.args[0], names)):
        return None  # The user's own handlers are known from Python's list of them.
    return SetterCall(module, name, _passing_in(call)) if _SETS_SOMETHING.search(name) else None


def _is_a_librarys_function(expression: ast.expr, names: _Names) -> bool:
    function = names.value_of(expression)
    is_function = type(function) in (types.FunctionType, types.BuiltinFunctionType)
    return is_function and function.__module__ != "__main__" and is_installed(str(function.__module__))


def _passing_in(call: ast.Call) -> Literal["whole", "spread"] | tuple[str, ...]:
    if call.keywords and not call.args:
        return tuple(keyword.arg or "" for keyword in call.keywords)
    is_one_of_several = len(call.args) == 1 and isinstance(call.args[0], ast.Constant | ast.Starred)
    return "spread" if len(call.args) > 1 or is_one_of_several else "whole"


def _path_to(expression: ast.expr, names: _Names) -> tuple[str, tuple[str, ...]] | None:
    """From a module, if it only looks up attributes and calls getters, and so can be followed again."""
    if module := names.module_at(expression):
        return module, ()
    match expression:
        case ast.Attribute(value=inner, attr=name):
            steps: tuple[str, ...] = (name,)
        case ast.Call(func=ast.Attribute(value=inner, attr=name), args=[], keywords=[]) if name.startswith("get"):
            steps = (name, "()")
        case _:
            return None
    start = _path_to(inner, names)
    return start and (start[0], (*start[1], *steps))


def _needs_arguments(function: Any) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Native code need not give one.
        return False
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return any(each.default is each.empty and each.kind not in optional for each in signature.parameters.values())


def _is_or_calls_native_code(function: Any) -> bool:
    function = getattr(function, "__wrapped__", function)
    if type(function) is not types.FunctionType:
        return is_native_function(function)
    return any(_is_foreign(function.__globals__.get(name)) for name in function.__code__.co_names)


def _is_foreign(value: Any) -> bool:
    """Native code that is not Python's own."""
    if issubclass(type(value), types.ModuleType):
        module = str(globals_of(value).get("__name__"))
        is_native = (file_of(module) or "").endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
        return is_native and not is_standard(module)
    if type(value) is types.BuiltinFunctionType:
        return not is_standard(str(value.__module__))
    return shape_of(type(value)).name in ("ctypes.CDLL", "ctypes.PyDLL")
