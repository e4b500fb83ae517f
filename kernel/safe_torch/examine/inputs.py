"""Which objects the failing call may have used. It reads only dictionaries and frames, and runs no user code."""

import ast
import dis
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safe_torch.base.incident import Role, Value
from safe_torch.base.objects import attributes_of, is_a
from safe_torch.examine import describe, scopes, source
from safe_torch.examine.describe import Described

_NOT_RECEIVERS = (types.ModuleType, type, types.FunctionType, list, dict, set, str, tuple, bytes, int, float)
_MOST_NAMED = 8
_MOST_INPUTS = 40
_MOST_MEMBERS = 8
_MOST_DECORATORS = 5

_Candidates = Iterator[tuple[str, Any, Role]]


def of_failure(frames: list[types.FrameType], own: list[types.FrameType], items: list[Described]) -> list[Described]:
    """`own` are the user's among `frames`, both innermost first. `items` are their loop variables and arguments."""
    if not own:
        return []
    place = next((frame for frame in own if frame.f_globals.get("__name__") in scopes.MAIN_MODULES), own[0])
    nodes, scope = source.nodes_on_line(place), {**place.f_globals, **scopes.variables_in(place)}
    found = named_in(nodes, scope)
    others = [*((each.value.name, each.item) for each in reversed(items)), *scopes.locals_of(own).items()]
    candidates = itertools.chain(
        _passed_to(frames[: frames.index(place)][::-1]),
        _members(nodes, scope),
        _made_before(place, scope),
        ((name, item, "local") for name, item in others),
    )
    for name, item, role in candidates:
        if len(found) < _MOST_INPUTS and not any(item is known.item for known in found):
            found += _described(name, item, role)
    return found


def named_in(nodes: Sequence[ast.AST], scope: Mapping[str, Any]) -> list[Described]:
    """`nodes` are all those of a piece of code, in its order."""
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    updated = {id(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    owners = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    found: dict[str, Described] = {}
    for node in nodes:
        name = source.dotted_name(node)
        is_only_set = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and id(node) not in updated
        if not name or is_only_set or id(node) in owners:
            continue
        chain = dict(_prefixes(name, scope))
        inputs = [each for prefix, item in chain.items() for each in _described(prefix, item, "")]
        if not inputs and id(node) in called and (method_of := name.rpartition(".")[0]) in chain:
            inputs = _described(method_of, chain[method_of], "receiver")
        elif not inputs and name in chain and _is_empty(chain[name]):
            inputs = [Described(Value(name, describe.type_name(chain[name]), shape=[0]), chain[name])]
        found.update({each.value.name: each for each in inputs[-1:]})
    return list(found.values())[:_MOST_NAMED]


def _is_empty(item: Any) -> bool:
    return any(type(item) is kind for kind in (list, str, bytes)) and len(item) == 0


def _described(name: str, item: Any, role: Role) -> list[Described]:
    value = describe.describe(name, item)
    if not value and role == "receiver" and _is_receiver(item):
        value = Value(name, describe.type_name(item))
        value.traits = ["no_iteration_limit"] if describe.has_no_iteration_limit(item) else []
    if value:
        value.role = role
    return [Described(value, item)] if value else []


def _is_receiver(item: Any) -> bool:
    is_a_go_between = is_a(item, "ctypes", "CDLL") or is_a(item, "IPython", "InteractiveShell")
    return not issubclass(type(item), _NOT_RECEIVERS) and not is_a_go_between


def _prefixes(dotted: str, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    parts = dotted.split(".")
    for length, part in enumerate(parts, 1):
        if part not in scope:
            return
        yield ".".join(parts[:length]), scope[part]
        own = attributes_of(scope[part])
        tables = (own.get(name) for name in ("_modules", "_parameters", "_buffers"))  # where torch keeps attributes
        scope = {name: item for table in tables if issubclass(type(table), dict) for name, item in dict.items(table)}  # type: ignore[arg-type]
        scope |= own


def _passed_to(callees: Sequence[types.FrameType]) -> _Candidates:
    """What the line made on the spot has no name in the notebook, but it has one in the function that got it."""
    entry = next((frame for frame in callees[:_MOST_DECORATORS] if not _only_passes_on(frame.f_code)), None)
    if entry is None:
        return
    code, scope = entry.f_code, entry.f_locals
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        if name == "self" and name in scope:
            yield f"{describe.type_name(scope[name])}(...)", scope[name], "receiver"
        elif name in scope and not _is_placeholder(code, name, scope[name]):
            yield name, scope[name], "argument"


def _only_passes_on(code: types.CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS)


def _is_placeholder(code: types.CodeType, name: str, item: Any) -> bool:
    """Functions put an empty array in place of an argument that was left out."""
    if not any(0 in (each.value.shape or ()) for each in _described(name, item, "")):
        return False
    stores = (step.argval for step in dis.get_instructions(code) if step.opname.startswith("STORE_"))
    return any(name == target or (isinstance(target, tuple) and name in target) for target in stores)


def _members(nodes: Sequence[ast.AST], scope: Mapping[str, Any]) -> _Candidates:
    """Of the lists and dictionaries that the line names. A key is data, unless the line spells it out."""
    spelt = {node.value for node in nodes if isinstance(node, ast.Constant)}
    for name in (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
        item: Any = scope.get(name)
        if type(item) is dict:
            for key, member in itertools.islice(item.items(), _MOST_MEMBERS):
                yield f"{name}[{repr(key) if type(key) is str and key in spelt else '...'}]", member, "argument"
        elif type(item) is list or type(item) is tuple:
            yield from ((f"{name}[{index}]", member, "argument") for index, member in enumerate(item[:_MOST_MEMBERS]))


def _made_before(place: types.FrameType, scope: Mapping[str, Any]) -> _Candidates:
    """What the lines above assigned, or assigned to a part of, in the same function or cell. The latest first."""
    (line, _), _ = source.span_of(place)
    for node in reversed(list(source.in_order(source.nodes_around(place)[0], range(line)))):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store) and node.lineno < line:
            name = source.dotted_name(node.value if isinstance(node, ast.Subscript) else node)
            if name in scope:
                yield name, scope[name], "earlier"
