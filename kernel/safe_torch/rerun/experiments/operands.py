"""What the failing statement works on. Arguments are often expressions, so they are seen as the statement runs.

This runs the user's code, and reads data that may be the cause of the crash. It is for a confined, throwaway process.
"""

import ast
import collections.abc
import contextlib
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from safe_torch.base.objects import is_a
from safe_torch.rerun.experiments import statements

Kind = Literal[
    "", "array", "tensor", "pandas", "arrow", "polars", "sparse", "list", "dict", "lazy", "estimator", "call"
]
Trait = Literal[
    "empty", "not finite", "read-only", "misaligned", "not contiguous", "mapped", "unscaled", "repetitive", "extreme"
]
TABLES = ("array", "tensor", "pandas", "arrow", "polars", "sparse", "list")  # what has rows

_KINDS: dict[Kind, tuple[str, ...]] = {
    "array": ("numpy.ndarray",),
    "tensor": ("torch.Tensor",),
    "pandas": ("pandas.DataFrame", "pandas.Series"),
    "arrow": ("pyarrow.Table", "pyarrow.ChunkedArray", "pyarrow.Array", "pyarrow.RecordBatch"),
    "polars": ("polars.DataFrame", "polars.Series"),
    "sparse": ("scipy.sparse.sparray", "scipy.sparse.spmatrix"),
}
_READERS = ("read_all", "collect", "compute")  # what libraries call reading a lazy value whole
_WAYS = ("engine", "backend", "method", "solver", "algorithm", "driver", "lapack_driver", "kind")
_MOST_ELEMENTS = 1 << 24
_MOST_OPTIONS = 12
_SEEN = "_safe_torch_seen"


@dataclass
class Operand:
    text: str  # the expression
    kind: Kind = ""
    type: str = ""
    rows: int | None = None
    other_sizes: tuple[int, ...] = ()
    number: str = ""  # the type of its elements, such as "float32", if they are numbers
    traits: set[Trait] = field(default_factory=set)
    reader: str = ""  # of a lazy one: code in which `{}` stands for it
    options: dict[str, str] = field(default_factory=dict)  # a dictionary's keys, or parameters with their defaults
    ways: dict[str, list[str]] = field(default_factory=dict)  # of a function: the other engines that it documents


class _AllSeen(BaseException):
    pass


def observe(statement: str, scope: dict[str, Any], tell: Callable[[Operand], None]) -> None:
    """Tells of each operand, and again when more is known, since the process may crash at any point."""
    node = ast.parse(statement).body[0]
    named = {
        name: scope[name] for name in (*statements.names_read(node), *tables_queried(statement, scope)) if name in scope
    }
    for name, value in named.items():
        tell(_outline(name, value))
    waiting = set(_expressions(node)) - named.keys()
    repeats = any(isinstance(each, ast.comprehension) for each in ast.walk(node))

    def describe(text: str, value: Any) -> None:
        tell(operand := _outline(text, value))
        with contextlib.suppress(TypeError, ValueError, RuntimeError, AttributeError):  # a layout that cannot say
            tell(replace(operand, traits=operand.traits | set(_contents(operand, value))))

    def seen(text: str, value: Any) -> Any:
        describe(text, value)
        waiting.discard(text)
        if not waiting and not repeats:
            raise _AllSeen  # before the call that fails
        return value

    for name, value in named.items():
        describe(name, value)
    if waiting:
        with contextlib.suppress(_AllSeen):
            exec(ast.unparse(_Watcher(set(waiting)).visit(node)), {**scope, _SEEN: seen})


def tables_queried(statement: str, scope: Mapping[str, Any]) -> list[str]:
    """Some databases look the tables of a query up among the caller's variables."""
    names = re.findall(r"\b(?:from|join)\s+(\w+)", " ".join(statements.strings_in(statement)), re.IGNORECASE)
    return [name for name in names if _outline(name, scope.get(name)).kind in ("pandas", "arrow", "polars", "lazy")]


def _expressions(node: ast.AST) -> Iterator[str]:
    for call in ast.walk(node):
        if isinstance(call, ast.Call):
            receivers = [call.func.value] if isinstance(call.func, ast.Attribute) else []
            for part in (call.func, *receivers, *call.args, *(keyword.value for keyword in call.keywords)):
                if not isinstance(part, ast.Constant | ast.Starred | ast.Lambda):
                    yield ast.unparse(part)


class _Watcher(ast.NodeTransformer):
    def __init__(self, texts: set[str]) -> None:
        self._texts = texts

    def visit(self, node: ast.AST) -> ast.AST:
        is_read = isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        text = ast.unparse(node) if is_read else ""
        self.generic_visit(node)
        if isinstance(node, ast.expr) and text in self._texts:
            return ast.Call(ast.Name(_SEEN, ast.Load()), [ast.Constant(text), node], [])
        return node


def kind_of(value: Any) -> Kind:
    for kind, classes in _KINDS.items():
        if any(is_a(value, *name.rsplit(".", 1)) for name in classes):
            return kind
    if type(value) in (list, tuple):
        return "list"
    return "dict" if type(value) is dict else ""


def _outline(text: str, value: Any) -> Operand:
    """Reads none of its data."""
    operand = Operand(text, kind_of(value), type(value).__name__)
    if operand.kind in TABLES:
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
            shape = tuple(value.shape) if hasattr(value, "shape") else (len(value),)
            operand.rows, operand.other_sizes = shape[0] if shape else None, shape[1:]
            operand.traits = {"empty"} if 0 in shape else set()
        number = str(getattr(value, "dtype", "")).removeprefix("torch.")
        operand.number = number if re.fullmatch(r"(b?float|u?int|complex)\d+", number) else ""
    elif operand.kind == "dict":
        are_options = len(value) <= _MOST_OPTIONS and all(type(key) is str and key.isidentifier() for key in value)
        operand.options = dict.fromkeys(value, "") if are_options else {}
    elif reader := next((name for name in _READERS if callable(getattr(type(value), name, None))), ""):
        operand.kind, operand.reader = "lazy", f"{{}}.{reader}()"
    elif is_a(value, "h5py", "Dataset"):
        operand.kind, operand.reader = "lazy", "{}[...]"
    elif isinstance(value, collections.abc.Iterator) and not hasattr(value, "read"):
        operand.kind, operand.reader = "lazy", "list({})"
    elif hasattr(type(value), "get_params") and hasattr(type(value), "set_params"):
        defaults = _defaults(type(value))
        chosen = {name for name in defaults if repr(getattr(value, name, None)) != defaults[name]}
        operand.kind, operand.options = "estimator", {name: defaults[name] for name in sorted(chosen)}
        operand.ways = _ways(type(value))
    elif callable(value):
        operand.kind, operand.options, operand.ways = "call", _defaults(value), _ways(value)
    return operand


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _defaults(function: Any) -> dict[str, str]:
    plain = (str, int, float, bool, type(None))
    return {each.name: repr(each.default) for each in _parameters(function) if type(each.default) in plain}


def _ways(function: Any) -> dict[str, list[str]]:
    """From a `Literal` annotation, or from a line such as `engine : {'c', 'python'}` in its docstring."""
    found = {}
    for parameter in _parameters(function):
        if parameter.name in _WAYS:
            listed = re.search(rf"^\s*{parameter.name} ?: ?\{{([^}}]*)\}}", inspect.getdoc(function) or "", re.M)
            ways = re.findall(r"""['"]([\w-]+)['"]""", listed[1]) if listed else typing.get_args(parameter.annotation)
            found[parameter.name] = [way for way in ways if type(way) is str and way != parameter.default][:3]
    return found


def _contents(operand: Operand, value: Any) -> Iterator[Trait]:
    if "numpy" not in sys.modules or operand.kind not in ("array", "tensor", "pandas", "sparse"):
        return
    if operand.kind == "tensor":
        if value.device.type != "cpu":  # a fork must never call the GPU's driver
            return
        value = value.detach()._values() if value.is_sparse else value.detach()
        value = (value.float() if operand.number == "bfloat16" else value).numpy()
    elif operand.kind == "pandas":
        table = value.to_frame() if value.ndim == 1 else value
        value = table.iloc[: _MOST_ELEMENTS // max(table.shape[1], 1)].select_dtypes("number").to_numpy(float)
    elif operand.kind == "sparse":
        value = value.data
    if operand.kind in ("array", "tensor"):
        yield from _layout(value)
    if value.size and value.dtype.kind in "fciu":
        yield from _numbers(
            value if value.size <= _MOST_ELEMENTS else value[: len(value) * _MOST_ELEMENTS // value.size]
        )


def _layout(array: Any) -> Iterator[Trait]:
    if not array.flags.writeable:
        yield "read-only"
    if not array.flags.c_contiguous:
        yield "not contiguous"
    if is_a(array, "numpy", "memmap"):
        yield "mapped"
    if array.dtype.kind in "fciu" and array.ctypes.data % array.itemsize:  # NumPy's own flag asks for less
        yield "misaligned"


def _numbers(array: Any) -> Iterator[Trait]:
    numpy = sys.modules["numpy"]
    if array.dtype.kind in "iu":
        if array.min() < 0 or array.max() >= 2**31 - 1:
            yield "extreme"
    elif not numpy.isfinite(array).all():
        yield "not finite"
    elif array.size and abs(array).max() > 1000:
        yield "unscaled"
    if array.dtype.kind == "f" and array.ndim in (1, 2) and len(array) > 3:
        sample = array[:2000]
        if len(numpy.unique(sample, axis=0)) <= len(sample) // 2:
            yield "repetitive"
