"""Settings that the cells made in the native code of any library, where no survey can see them.

The cells' source shows calls such as `cv2.setNumThreads(1)`. If the library has the matching getter, the value moves.
If not, the call is named. Nothing that a cell did is run again.
"""

import ast
import contextlib
import importlib.machinery
import inspect
import pickle
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from safe_torch.library_state.shapes import Form, is_native_function, shape_of
from safe_torch.variables.origins import file_of, globals_of, has_native_code, is_standard, is_the_kernels, library_of
from safe_torch.variables.reasons import CannotMove

_SETS_SOMETHING = re.compile(r"(^|_)(set|enable|disable|seed|register|use|init|initiali[sz]e|configure)(_|[A-Z]|$)")
_AGAIN = "it has to be done again"
_SET = re.compile(r"(^|_)set")


@dataclass(frozen=True)
class Call:
    module: str
    name: str

    @property
    def words(self) -> str:
        return f"{self.module}.{self.name}()"

    @property
    def function(self) -> Any:
        return getattr(sys.modules[self.module], self.name)

    def current_value(self, namespace: dict[str, Any]) -> Any:
        """Raises CannotMove if the library has no way to tell."""
        for getter in self._getters():
            with contextlib.suppress(Exception):
                return pickle.loads(pickle.dumps(getter()))
        raise CannotMove(_AGAIN)

    def ways_to_set(self, namespace: dict[str, Any], value: Any) -> list[Callable[[], Any]]:
        return [lambda: self.function(value), lambda: self.function(*value), lambda: self.function(**value)]

    def may_reach_native_state(self) -> bool:
        if _is_or_calls_native_code(self.function):
            return True
        return has_native_code(library_of(self.module)) and any(map(_takes_no_arguments, self._getters()))

    def _getters(self) -> list[Any]:
        bare = self.name.removeprefix("set").removeprefix("_")
        names = (_SET.sub(r"\1get", self.name), bare[:1].lower() + bare[1:])
        found = (globals_of(sys.modules[self.module]).get(name) for name in names if name != self.name)
        return list(filter(callable, found))


@dataclass(frozen=True)
class Assignment:
    """To a field of a library's native object, as in `h5py.get_config().track_order = True`."""

    module: str
    owner: str  # as the cell wrote it
    name: str

    @property
    def words(self) -> str:
        return f"setting {self.owner}.{self.name}"

    def current_value(self, namespace: dict[str, Any]) -> Any:
        return pickle.loads(pickle.dumps(getattr(eval(self.owner, namespace), self.name)))

    def ways_to_set(self, namespace: dict[str, Any], value: Any) -> list[Callable[[], Any]]:
        return [lambda: setattr(eval(self.owner, namespace), self.name, value)]


Setter = Call | Assignment


def restore(setter: Setter, namespace: dict[str, Any], value: Any) -> None:
    for attempt in (lambda: None, *setter.ways_to_set(namespace, value)):
        with contextlib.suppress(Exception):
            attempt()
            if setter.current_value(namespace) == value:
                return
    raise CannotMove(_AGAIN)


def native_setters(sources: Iterable[str], namespace: dict[str, Any], covered: Collection[str]) -> list[Setter]:
    """Leaves out the libraries in `covered`, whose native state is known."""

    def is_of_interest(module: str) -> bool:
        return library_of(module) not in covered and not is_the_kernels(module)

    found: dict[Setter, None] = {}
    for node in _statements_in(sources):
        with contextlib.suppress(Exception):  # The cell may have failed at this very line.
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                call = _resolve(node.value.func, namespace)
                if call and is_of_interest(call.module) and call.may_reach_native_state():
                    found[call] = None
            elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Attribute):
                module, owner = _module_behind(target.value, namespace), ast.unparse(target.value)
                if module and is_of_interest(module) and shape_of(type(eval(owner, namespace))).form is Form.NATIVE:
                    found[Assignment(module, owner, target.attr)] = None
    return list(found)


def _statements_in(sources: Iterable[str]) -> Iterator[ast.AST]:
    for source in sources:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            yield from (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt))


def _module_behind(expression: ast.expr, namespace: dict[str, Any]) -> str:
    """Where it starts, if it only looks up attributes and calls getters, and so can be evaluated again."""
    match expression:
        case ast.Attribute(value=inner):
            return _module_behind(inner, namespace)
        case ast.Call(func=ast.Attribute(value=inner, attr=name), args=[], keywords=[]) if name.startswith("get"):
            return _module_behind(inner, namespace)
    return str(globals_of(_module_at(expression, namespace)).get("__name__", ""))


def _takes_no_arguments(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        inspect.signature(function).bind()
        return True
    return False


def _resolve(callee: ast.expr, namespace: dict[str, Any]) -> Call | None:
    if isinstance(callee, ast.Attribute):
        module, name = _module_at(callee.value, namespace), callee.attr
    elif isinstance(callee, ast.Name) and shape_of(type(function := namespace.get(callee.id))).form is not Form.PLAIN:
        module, name = sys.modules.get(str(getattr(function, "__module__", ""))), callee.id
    else:
        return None
    scope = globals_of(module)
    is_setter = name in scope and (_SETS_SOMETHING.search(name) or _SET.match(name))
    return Call(scope["__name__"], name) if is_setter and scope.get("__name__") in sys.modules else None


def _module_at(expression: ast.expr, namespace: dict[str, Any]) -> Any:
    found = None
    if isinstance(expression, ast.Name):
        found = namespace.get(expression.id)
    elif isinstance(expression, ast.Attribute):
        found = globals_of(_module_at(expression.value, namespace)).get(expression.attr)
    return found if issubclass(type(found), types.ModuleType) else None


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
