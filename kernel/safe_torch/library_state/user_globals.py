"""Keeps as much as can be kept of a user's module, when a global or a class's attribute cannot be pickled.

A dictionary goes without its bad entries. A function that a library's decorator made, as `torch.jit.script` does, is
decorated again. Anything else gets the constant that the source first gave it, so that `connection = None` and a
function that connects on demand work as they did after the import. What is lost is named.
"""

import __future__

import ast
import contextlib
import marshal
import os
import sys
import types
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from safe_torch.base import objects
from safe_torch.base.objects import module_of
from safe_torch.library_state import code, guards
from safe_torch.library_state.by_value import ByValueReducer, CallOnLoad, attributes_to_send
from safe_torch.library_state.changes import Change, Gone
from safe_torch.library_state.judging import HOLDS_AN_ADDRESS, Unit, is_a_process_id
from safe_torch.library_state.labels import ATOMS, is_address
from safe_torch.library_state.pairing import Pair
from safe_torch.library_state.plan import Plan
from safe_torch.library_state.shapes import class_attributes
from safe_torch.variables.origins import file_of, globals_of, is_installed, is_standard, library_of
from safe_torch.variables.reasons import CannotMove

_LOOKED_AT = 10_000  # references, in the search for addresses
_CONTAINERS = (dict, list, tuple, set, frozenset, types.FunctionType, types.CellType, types.SimpleNamespace)
_GIVES_A_DESCRIPTOR = frozenset({"dup", "fileno", "memfd_create", "mkstemp", "open", "pipe"})
_NOT_SURVEYED = ("__annotations__", "__annotate__")

# Given the dotted name of the global under way, and a value: why that cannot be pickled, if so.
Rehearse = Callable[[str, Any], str]


class UserGlobals:
    def __init__(
        self, plan: Plan, reducer: ByValueReducer, users: Collection[str], rehearse: Rehearse, old_pid: int
    ) -> None:
        self._plan, self._reducer, self._users, self._rehearse, self._old_pid = plan, reducer, users, rehearse, old_pid
        self._checked_classes: set[int] = set()
        self._partial_copies: dict[int, dict[Any, Any]] = {}

    def units(self) -> list[Unit]:
        """Module by module in the order of import, and each global in the order of definition."""
        return [unit for module, changes in self._plan.users_modules for unit in self._units_of(module, changes)]

    def instead_of(self, unit: Unit, reason: str) -> list[Unit]:
        """For one that failed although its rehearsal did not."""
        if unit.is_batch:
            return unit.one_by_one()
        (change,) = unit.changes
        if globals_of(unit.holder.value).get(change.slot, Gone) is not change.value:  # It was a substitute already.
            self._plan.name(change.module, _place_of(change), reason)
            return []
        change.value = self._substitute_global(change, reason)
        return [] if change.value is Gone else [unit]

    def interned_strings(self) -> list[str]:
        """Code may compare them by identity, with a constant of its own."""
        values = (change.value for _, changes in self._plan.users_modules for change in changes)
        names = {id(value): value for value in values if type(value) is str and len(value) > 1}
        return [name for name in names.values() if sys.intern(name[0] + name[1:]) is name]

    def refuse_addresses(self, value: Any) -> None:
        if self._holds_an_address(value):
            raise CannotMove(HOLDS_AN_ADDRESS)

    def _units_of(self, module: Pair, changes: list[Change]) -> list[Unit]:
        scope, simple, others, lost = globals_of(module.value), [], [], list[str]()
        changes = [*changes, *(Change(module, name, scope[name], False) for name in _NOT_SURVEYED if name in scope)]
        if type(module.value) is not types.ModuleType:
            changes.append(Change(module, "__class__", type(module.value), False))
        for change in changes:
            value = change.value
            is_atom = type(value) in ATOMS and not (type(value) is int and is_address(value))
            if is_a_process_id(change) and value == self._old_pid:
                change.value = CallOnLoad(os.getpid)
            reason = "it is a descriptor of the old process" if _is_a_descriptor(change) else ""
            if not reason and (is_atom or value is Gone or self._plan.counterpart_of(value) is not None):
                simple.append(change)
                continue
            if reason := reason or self._obstacle_to(_place_of(change), value):
                change.value = self._substitute_global(change, reason)
                lost.append(change.slot)
            if change.value is not Gone:
                others.append(Unit(module, [change]))
        for change in simple:
            if change.value is True and self._must_be_done_again(change, lost):
                change.value = False
        return [Unit(module, simple, is_batch=True), *others] if simple else others

    def _must_be_done_again(self, flag: Change, lost: list[str]) -> bool:
        """A flag must not arrive without the thing that it stands for. But no work of the import may be repeated."""
        module = flag.module
        is_beside = [each for each in code.code_in(module) if _assigns_both(each, flag.slot, lost)]
        functions = is_beside or guards.guarded_functions(module, flag.slot)
        top_level = code.statements_in(code.parsed(code.source_of(module))) if functions else ()
        steps = (each for each in top_level if not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef))
        used_by_the_import = {node.id for step in steps for node in ast.walk(step) if isinstance(node, ast.Name)}
        if ran := [each.co_name for each in functions if each.co_name in used_by_the_import]:
            self._plan.name(module, f"{module}.{ran[0]}()", "what it started during the import is gone")
            return False
        for function in functions if not is_beside else ():
            self._plan.name_if_a_cell_called(module, function)
        return bool(functions)

    def _obstacle_to(self, place: str, value: Any) -> str:
        """Each class that it leads to is checked by itself, and goes without an attribute that cannot."""
        for ignore_hooks in (True, False):  # A hook may be there to leave a file or an address behind.
            with self._reducer.rehearsing(ignore_hooks) as met:
                reason = self._rehearse(place, value)
            if ignore_hooks and not reason and self._holds_an_address(value):
                reason = HOLDS_AN_ADDRESS
            if not (reason and met.with_hooks):
                break
        self._reducer.without_hooks |= {id(each): each for each in met.with_hooks}
        for kind in met.classes:
            if id(kind) not in self._checked_classes:
                self._checked_classes.add(id(kind))
                self._check_class(place, kind)
        return reason

    def _check_class(self, place: str, kind: type) -> None:
        attributes = attributes_to_send(kind)
        methods = {name: value for name, value in attributes.items() if type(value) is types.FunctionType}
        if not self._obstacle_to(place, methods):
            attributes = {name: value for name, value in attributes.items() if name not in methods}
        for name, value in attributes.items():
            if (type(value) is int or type(value) not in ATOMS) and (reason := self._obstacle_to(place, value)):
                path = (*kind.__qualname__.split("."), name)
                substitute = self._substitute(module_of(kind), path, value, reason, kind, place)
                self._reducer.attribute_substitutes[id(kind), name] = substitute

    def _holds_an_address(self, value: Any) -> bool:
        def is_closed(item: Any) -> bool:
            if "__getstate__" in class_attributes(type(item)):  # It decides for itself what is sent.
                return True
            return type(item) not in _CONTAINERS and module_of(type(item)) not in self._users

        shared = self._plan.paired
        found = objects.walk({0: [value]}, limit=_LOOKED_AT, closed_kinds=is_closed, closed=shared)
        holders = (each.item for each in found if not is_closed(each.item) and id(each.item) not in shared)
        parts = (part for holder in holders for part in islice(objects.parts_of(holder), _LOOKED_AT))
        return any(type(part) is int and is_address(part) for part in parts)

    def _substitute_global(self, change: Change, reason: str) -> Any:
        holder = change.holder.value
        return self._substitute(change.module, (change.slot,), change.value, reason, holder, _place_of(change))

    def _substitute(self, module: str, path: tuple[str, ...], value: Any, reason: str, holder: Any, step: str) -> Any:
        place, statements = ".".join((module, *path)), _statements_about(module, path)
        if id(value) not in self._reducer.substitutes and (definition := _decorated_again(module, statements, value)):
            self._reducer.substitutes[id(value)] = definition
            if _has_attributes_used(module, path[-1]):
                self._plan.name(module, place, "it was decorated again, and lacks what was added to it afterwards")
            return value
        self._plan.name(module, place, reason)
        if type(value) is dict:
            if id(value) not in self._partial_copies:
                entries = (entry for entry in list(value.items()) if not self._obstacle_to(step, entry))
                self._partial_copies[id(value)] = dict(entries)
            return self._partial_copies[id(value)]
        self._plan.left_behind.append((id(holder), path[-1]))
        return _first_constant(statements)


def _place_of(change: Change) -> str:
    return f"{change.module}.{change.slot}"


def _is_a_descriptor(change: Change) -> bool:
    """As in `log = os.open(...)`. In the new process that number would lead to some other file."""
    if type(change.value) is not int or not 2 < change.value < 1 << 20:
        return False
    if not os.path.lexists(f"/proc/self/fd/{change.value}"):
        return False
    values = (getattr(statement, "value", None) for statement in _statements_about(change.module, (change.slot,)))
    return any(isinstance(it, ast.Call) and getattr(it.func, "attr", "") in _GIVES_A_DESCRIPTOR for it in values)


def _assigns_both(function: types.CodeType, flag: str, others: list[str]) -> bool:
    if flag not in function.co_names or not others:
        return False
    assigned = guards.assigned_by(function)
    return flag in assigned and not assigned.isdisjoint(others)


def _statements_about(module: str, path: tuple[str, ...]) -> list[ast.stmt]:
    """Those that bind the name, in the module or in the classes that lead to it."""
    found: list[Any] = [code.parsed(code.source_of(module))]
    for name in path:
        found = [each for scope in found for each in code.statements_in(scope) if name in _names_bound_by(each)]
    return found


def _names_bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) and statement.value else targets
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


def _first_constant(statements: list[ast.stmt]) -> Any:
    match statements:
        case [ast.Assign(targets=[ast.Name(), *_], value=value) | ast.AnnAssign(value=ast.expr() as value), *_]:
            with contextlib.suppress(ValueError, TypeError):
                return ast.literal_eval(value)
    return Gone


def _decorated_again(module: str, statements: list[ast.stmt], value: Any) -> CallOnLoad | None:
    """Only if nothing but libraries would be called, and the file still has the function that is in use."""
    scope = globals_of(sys.modules.get(module))
    match statements:
        case [ast.FunctionDef(name, arguments, _, [_, *_] as decorators, returns)]:
            function, evaluated = name, [*decorators, arguments, *filter(None, [returns])]
        case [ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(), [ast.Name(function)]) as call)]:
            decorators, evaluated = [], [call]  # `fast = torch.compile(step)`
        case _:
            return None
    calls = [node.func for part in evaluated for node in ast.walk(part) if isinstance(node, ast.Call)]
    if not (decorators or callable(value)) or not all(_is_a_librarys(each, scope) for each in (*decorators, *calls)):
        return None
    held = (found.item for found in objects.walk({0: value}, limit=_LOOKED_AT, depth=6))
    own = (item.__code__ for item in held if type(item) is types.FunctionType and item.__globals__ is scope)
    if not any(each.co_name == function and code.is_on_disk(module, each) and not each.co_freevars for each in own):
        return None
    flags = __future__.annotations.compiler_flag if scope.get("annotations") is __future__.annotations else 0
    compiled = compile(ast.Module(statements, []), file_of(module) or module, "exec", flags, dont_inherit=True)
    return CallOnLoad(_define, module, name, marshal.dumps(compiled))


def _is_a_librarys(callee: ast.expr, scope: dict[str, Any]) -> bool:
    while isinstance(callee, ast.Attribute | ast.Call):
        callee = callee.value if isinstance(callee, ast.Attribute) else callee.func
    if not isinstance(callee, ast.Name) or callee.id not in scope:
        return isinstance(callee, ast.Name) and callee.id in ("staticmethod", "classmethod", "dict", "range")
    found = scope[callee.id]
    home = str(getattr(found, "__name__" if issubclass(type(found), types.ModuleType) else "__module__", ""))
    return library_of(home) in sys.modules and is_installed(home) and not is_standard(home)


def _has_attributes_used(module: str, name: str) -> bool:
    """As `operator.register_autograd(...)` does after `@custom_op`."""
    steps = code.statements_in(code.parsed(code.source_of(module)))
    parts = (part for step in steps for part in getattr(step, "decorator_list", [step]))
    owners = (node.value for part in parts for node in ast.walk(part) if isinstance(node, ast.Attribute))
    return any(isinstance(owner, ast.Name) and owner.id == name for owner in owners)


def _define(module: str, name: str, compiled: bytes) -> Any:
    defined: dict[str, Any] = {}
    exec(marshal.loads(compiled), vars(sys.modules[module]), defined)
    return defined[name]
