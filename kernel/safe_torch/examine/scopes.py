"""Which item the user's code was working on: the loop variables and the arguments of its frames.

None of the user's code runs for it. A value is shown only if its type is built in, by that type's own methods.
"""

import ast
import contextlib
import ctypes
import datetime
import inspect
import itertools
import os
import pathlib
import sys
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

from safe_torch.base import secrets
from safe_torch.base.incident import Scope, Variable
from safe_torch.base.objects import attributes_of, is_a
from safe_torch.examine import describe, source
from safe_torch.examine.describe import Described, container_type
from safe_torch.forking.interpreter import is_users_code

MAIN_MODULES = ("__main__", "__mp_main__")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + "/"
_STARTS_A_CHILD = ("multiprocessing.process", "safe_torch.rerun")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_PLAIN = (bool, float, complex, type(None), range, datetime.date, datetime.datetime, datetime.timedelta)
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, os.DirEntry)
_NOT_DATA = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_MOST_FRAMES, _MOST_SCOPES, _MOST_VARIABLES, _MOST_PARTS, _MOST_NAMES = 40, 4, 6, 6, 5
_WIDTH, _LONGEST_TEXT = 80, 400
_LONG_ENOUGH, _LARGE_ENOUGH = 3, 1 << 20


def is_users(frame: FrameType) -> bool:
    """Written in the notebook, in the script, or in a module that is not installed."""
    file = frame.f_code.co_filename
    is_generated = file.startswith("<") and frame.f_globals.get("__name__") not in MAIN_MODULES
    return is_users_code(frame) and not is_generated and not file.startswith(_OUR_FOLDER)


def users_frames(frames: list[FrameType]) -> list[FrameType]:
    """Innermost first. A forked child's stack goes on with its parent's frames, which have moved on since."""
    own = itertools.takewhile(lambda each: not str(each.f_globals.get("__name__")).startswith(_STARTS_A_CHILD), frames)
    found = list(filter(is_users, own))
    return found if len(found) <= _MOST_FRAMES else found[: _MOST_FRAMES // 2] + found[-_MOST_FRAMES // 2 :]


def variables_in(frame: FrameType) -> dict[str, Any]:
    """From Python 3.12, the variables of a comprehension at the top level are hidden locals of the module's frame."""
    if _is_function(frame):
        return dict(frame.f_locals)
    found = {**frame.f_globals, **frame.f_locals}
    if sys.version_info[:2] == (3, 12):  # its `f_locals` leaves them out
        read = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            with contextlib.suppress(NameError):
                found[name] = read(frame, name)
    return found


def locals_of(own: list[FrameType]) -> dict[str, Any]:
    """Those that no global variable holds too. Where several functions have a name, the innermost counts."""
    held = {
        id(item)
        for frame in own
        if frame.f_globals.get("__name__") in MAIN_MODULES
        for item in frame.f_globals.values()
    }
    found: dict[str, Any] = {}
    for frame in filter(_is_function, own):
        found |= {name: item for name, item in dict(frame.f_locals).items() if name not in found}
    return {name: item for name, item in found.items() if name.isidentifier() and id(item) not in held}


def loop_of(own: list[FrameType]) -> tuple[bool, str]:
    """Whether the failure was in a loop, and which of the user's functions the outermost loop was calling."""
    in_loop = False
    for depth, frame in reversed(list(enumerate(own))):
        around = source.nodes_around(frame)
        if any(_loops(around)):
            in_loop = True
            if depth and not (callee := own[depth - 1].f_code).co_name.startswith("<"):
                written = source.dotted_name(around[-1].func) if isinstance(around[-1], ast.Call) else ""
                if written.rpartition(".")[2] == callee.co_name:
                    return True, written
                if callee.co_qualname in frame.f_globals:
                    return True, callee.co_qualname
    return in_loop, ""


def items_of(own: list[FrameType]) -> tuple[list[Scope], list[Described]]:
    """Outermost first, with the arrays among them. Of many frames, the innermost and those that loop are chosen."""
    secrets.learn(secrets_in(own))
    distinct = list({frame.f_code: frame for frame in reversed(own)}.values())  # of a recursion, the innermost call
    found: list[tuple[bool, Scope]] = []
    arrays: list[Described] = []
    for frame in distinct:
        scope, looping = variables_in(frame), _loop_variables(frame)
        names = [name for name in dict.fromkeys([*looping, *_arguments(frame)]) if name in scope and name != "_"]
        items = {name: scope[name] for name in names if not issubclass(type(scope[name]), _NOT_DATA)}
        items |= {name: scope[name] for name in _locals_on_line(frame) if name in scope and _scalar(scope[name])}
        variables = []
        for name, item in itertools.islice(items.items(), _MOST_VARIABLES):
            value = describe.describe(name, item)
            arrays += [Described(value, item)] if value else []
            variables.append(Variable(name, "" if value else _in_words(name, item, items), value))
        if variables:
            found.append((bool(looping), Scope(frame.f_code.co_name, variables)))
    ranked = sorted(range(len(found)), key=lambda index: (index != len(found) - 1, not found[index][0], -index))
    return [found[index][1] for index in sorted(ranked[:_MOST_SCOPES])], arrays


def locals_worth_keeping(own: list[FrameType]) -> list[str]:
    passing = {name for frame in own for name in _loop_variables(frame)} | {"self", "cls"}
    ranks = {name: _worth(item) for name, item in locals_of(own).items() if name not in passing}
    return sorted(filter(ranks.get, ranks), key=lambda name: -ranks[name])[:_MOST_NAMES]


def _worth(item: Any) -> int:
    """What took time to make: a model, what trains it, a collection of results, a table or a large array."""
    if is_a(item, "torch.nn", "Module"):
        return 4 if next(describe.parameters_of(item), None) is not None else 0
    methods = {name for kind in type.__dict__["__mro__"].__get__(type(item)) for name in attributes_of(kind)}
    if methods & {"fit", "predict"} or {"state_dict", "step"} <= methods:
        return 3
    if container := container_type(item):
        return 2 if container is not tuple and container.__len__(item) >= _LONG_ENOUGH else 0
    value = describe.describe("", item)
    return int(value is not None and (value.type == "DataFrame" or (value.size or 0) >= _LARGE_ENOUGH))


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_NEWLOCALS)


def _loops(around: list[ast.AST]) -> Iterator[ast.AST]:
    """While a `for` fetches its next item, its variable still holds the last one, so that is not yet in the loop."""
    for node, inner in itertools.pairwise(around):
        is_in_body = isinstance(node, ast.While | ast.For | ast.AsyncFor) and inner in node.body
        if is_in_body or (isinstance(node, _COMPREHENSIONS) and node.generators[0].iter not in around):
            yield node


def _loop_variables(frame: FrameType) -> list[str]:
    names: list[str] = []
    for loop in _loops(source.nodes_around(frame)):
        if isinstance(loop, ast.For | ast.AsyncFor):
            names += source.names_in(loop.target, ast.Store)
        elif isinstance(loop, _COMPREHENSIONS):
            names += [name for clause in loop.generators for name in source.names_in(clause.target, ast.Store)]
        elif isinstance(loop, ast.While):  # what it tests, or counts, and also sets
            counters = [node.target for node in loop.body if isinstance(node, ast.AugAssign)]
            changed = source.names_in(loop, ast.Store)
            names += [name for node in (loop.test, *counters) for name in source.names_in(node) if name in changed]
    return names


def _arguments(frame: FrameType) -> list[str]:
    code = frame.f_code
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    named = code.co_argcount + code.co_kwonlyargcount
    given = [name for name in code.co_varnames[named : named + stars] if _length(frame.f_locals.get(name))]
    return [name for name in (*code.co_varnames[:named], *given) if name.isidentifier() and name not in ("self", "cls")]


def _locals_on_line(frame: FrameType) -> list[str]:
    """Such as the path that was made from the index. At the top level, only those that a loop sets."""
    read = [
        node.id for node in source.nodes_on_line(frame) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    ]
    if _is_function(frame):
        return read
    changed = {name for loop in _loops(source.nodes_around(frame)) for name in source.names_in(loop, ast.Store)}
    return [name for name in read if name in changed]


def secrets_in(own: list[FrameType]) -> list[str]:
    """So that a password is masked also after it was passed on under another name."""
    tables = [*(dict(frame.f_locals) for frame in own), *{id(each.f_globals): each.f_globals for each in own}.values()]
    texts = (
        (name, item) for table in tables for name, item in table.items() if type(item) is str and type(name) is str
    )
    return [text for name, text in texts if len(text) <= _LONGEST_TEXT and secrets.is_secret(name, text)]


def _in_words(name: str, item: Any, siblings: dict[str, Any]) -> str:
    """A sibling may be the value's true name, as in `for key, value in settings.items()`."""
    text = _scalar(item) or _small_container(item)
    if not text:
        length, kind = _length(item), describe.type_name(item)
        return f"<{kind}>" if length is None else f"<{kind} of {length:,}>"
    keys = [each for each in siblings.values() if type(each) is str and each is not item and each.isidentifier()]
    for key in (name, *(keys if type(item) is str else ())):
        text = secrets.mask_value(key[:_WIDTH], text)
    return (
        text if len(text) <= _WIDTH or container_type(item) else f"{text[: _WIDTH // 4]}...{text[-_WIDTH * 3 // 4 :]}"
    )


def _scalar(item: Any) -> str:
    kind = type(item)
    if any(kind is each for each in _PLAIN):
        return repr(item) if getattr(item, "tzinfo", None) is None else ""
    if issubclass(kind, int):
        return int.__repr__(item) if int.bit_length(item) <= _WIDTH * 3 else ""
    if issubclass(kind, str):
        return str.__repr__(item) if str.__len__(item) <= _LONGEST_TEXT else ""
    if any(kind is each for each in _PATHS):
        return _scalar(os.fspath(item))
    if is_a(item, "numpy", "number") or is_a(item, "numpy", "bool_"):
        return _scalar(sys.modules["numpy"].generic.item(item)) if not is_a(item, "numpy", "longdouble") else ""
    return ""


def _small_container(item: Any) -> str:
    """A pair, a configuration or a batch."""
    container = container_type(item)
    if container not in (list, tuple, dict) or container.__len__(item) > _MOST_PARTS:
        return ""
    if container is dict:
        pairs = [(_scalar(key), _part(part)) for key, part in dict.items(item)]
        parts = [key and part and f"{key}: {secrets.mask_value(key, part)}" for key, part in pairs]
    else:
        texts = [_part(part) for part in container.__iter__(item)]
        fields = attributes_of(type(item)).get("_fields")
        names = fields if type(fields) is tuple and len(fields) == len(texts) else ["", *texts][: len(texts)]
        parts = [text and secrets.mask_value(str(name), text) for name, text in zip(names, texts, strict=True)]
    opening, closing = list(repr(container()))
    text = opening + ", ".join(parts) + ("," if container is tuple and len(parts) == 1 else "") + closing
    return text if all(parts) and len(text) <= 2 * _WIDTH else ""


def _part(item: Any) -> str:
    value = describe.describe("", item)
    return f"<{value.type} {tuple(value.shape)}>" if value and value.shape is not None else _scalar(item)


def _length(item: Any) -> int | None:
    kind = container_type(item) or next(
        (kind for kind in (str, bytes, bytearray) if issubclass(type(item), kind)), None
    )
    return kind.__len__(item) if kind else None
