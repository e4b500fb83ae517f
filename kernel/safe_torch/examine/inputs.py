"""Which objects the failing call may have used. It reads only dictionaries and frames, and runs no user code."""

import contextlib
import dis
import inspect
import itertools
import linecache
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from safe_torch.base.incident import Role, Value
from safe_torch.examine import describe

_DOTTED_NAME = re.compile(r"(?<![\w.])(?P<name>[^\W\d]\w*(?:\.[^\W\d]\w*)*)(?!\w|=[^=])(?P<call>\s*\()?")
_STRING_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
_TARGETS = re.compile(r"^[\w\s,]+=(?!=)")
_ASSIGNED = re.compile(r"(?:^|;)[ \t]*([\w \t,]+?)(?:\[[^\]\n]*\])?[ \t]*[-+*/]?=(?!=)", re.MULTILINE)
_NOT_RECEIVERS = (types.ModuleType, type, types.FunctionType, list, dict, set, str, tuple, bytes, int, float)
_MOST_NAMED = 8
_MOST_INPUTS = 40
_MOST_MEMBERS = 8
_MOST_DECORATORS = 5


class Input(NamedTuple):
    value: Value
    item: Any


def of_call(place: types.FrameType, callees: Sequence[types.FrameType]) -> list[Input]:
    """`place` runs a line of the notebook. `callees` are the frames inside it, outermost first."""
    positions = itertools.islice(place.f_code.co_positions(), place.f_lasti // 2, None)
    first, last, *_ = next(positions, (None, None))
    first, last = first or place.f_lineno, last or place.f_lineno
    lines = linecache.getlines(place.f_code.co_filename)
    source, scope = "".join(lines[first - 1 : last][:20]), {**place.f_globals, **place.f_locals}
    earlier = "".join(lines[place.f_code.co_firstlineno - 1 : first - 1])
    found = named_in(source, scope)
    candidates = [*_passed_to(callees), *_members(source, scope), *_made_in(earlier, scope)]
    for name, item, role in candidates:
        if len(found) < _MOST_INPUTS and not any(item is known.item for known in found):
            found += _described(name, item, role)
    return found


def named_in(source: str, scope: Mapping[str, Any]) -> list[Input]:
    found: dict[str, Input] = {}
    for match in _names_in(source):
        chain = list(_prefixes(match["name"], scope))
        inputs = [each for name, item in chain for each in _described(name, item, "")]
        method_of = match["call"] and match["name"].rpartition(".")[0]
        if not inputs and method_of in dict(chain):
            inputs = _described(method_of, dict(chain)[method_of], "receiver")
        elif not inputs and chain and chain[-1][0] == match["name"] and _is_empty(chain[-1][1]):
            inputs = [Input(Value(match["name"], type(chain[-1][1]).__name__, shape=[0]), chain[-1][1])]
        found.update({each.value.name: each for each in inputs[-1:]})
    return list(found.values())[:_MOST_NAMED]


def _names_in(source: str) -> Iterator[re.Match[str]]:
    """An assignment's target is not an input, and nor is a keyword."""
    return _DOTTED_NAME.finditer(_TARGETS.sub("", _STRING_OR_COMMENT.sub("", source)))


def _is_empty(item: Any) -> bool:
    return type(item) in (list, str, bytes) and len(item) == 0


def _described(name: str, item: Any, role: Role) -> list[Input]:
    with contextlib.suppress(Exception):
        value = describe.describe(name, item)
        if not value and role == "receiver" and _is_receiver(item):
            value = Value(name, type(item).__name__)
            value.traits = ["no_iteration_limit"] if describe.has_no_iteration_limit(item) else []
        if value:
            value.role = role
            return [Input(value, item)]
    return []


def _is_receiver(item: Any) -> bool:
    is_a_go_between = describe.is_a(item, "ctypes", "CDLL") or describe.is_a(item, "IPython", "InteractiveShell")
    return not issubclass(type(item), _NOT_RECEIVERS) and not is_a_go_between


def _prefixes(dotted: str, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    parts = dotted.split(".")
    for length, part in enumerate(parts, 1):
        if part not in scope:
            return
        yield ".".join(parts[:length]), scope[part]
        own = describe.attributes_of(scope[part])
        scope = {**own.get("_modules", {}), **own.get("_parameters", {}), **own.get("_buffers", {}), **own}


def _passed_to(callees: Sequence[types.FrameType]) -> Iterator[tuple[str, Any, Role]]:
    """What the line made on the spot has no name in the notebook, but it has one in the function that got it."""
    entry = next((frame for frame in callees[:_MOST_DECORATORS] if not _only_passes_on(frame.f_code)), None)
    if entry is None:
        return
    code, scope = entry.f_code, entry.f_locals
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        if name == "self" and name in scope:
            yield f"{type(scope[name]).__name__}(...)", scope[name], "receiver"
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


def _members(source: str, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any, Role]]:
    """Of the lists and dictionaries that the line names. A key is data, unless the line spells it out."""
    for match in _names_in(source):
        name, item = match["name"], scope.get(match["name"])
        if type(item) is dict or type(item) in (list, tuple):
            members = item.items() if type(item) is dict else enumerate(item)  # type: ignore[arg-type]
            for key, member in itertools.islice(members, _MOST_MEMBERS):
                is_spelt = type(key) is str and re.search(rf"""['"]{re.escape(key)}['"]""", source)
                label = repr(key) if is_spelt or type(item) is not dict else "..."
                yield f"{name}[{label}]", member, "argument"


def _made_in(earlier: str, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any, Role]]:
    """The latest first."""
    names = [name for targets in _ASSIGNED.findall(earlier) for name in re.findall(r"\w+", targets)]
    return ((name, scope[name], "earlier") for name in reversed(names) if name in scope)
