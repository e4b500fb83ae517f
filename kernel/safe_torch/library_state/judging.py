"""Decides which changes are sent, and which are worth naming if they do not arrive."""

import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from safe_torch.base.objects import module_of
from safe_torch.library_state.changes import Change, Counterpart, Gone
from safe_torch.library_state.labels import is_address
from safe_torch.library_state.machinery import is_machinery
from safe_torch.library_state.pairing import Pair
from safe_torch.library_state.shapes import Form, ancestors, is_native_function, shape_of
from safe_torch.library_state.survey import BY_ADDRESS, MEMBERS, VALUE
from safe_torch.variables.origins import is_installed, is_standard, library_of

_MADE_AGAIN_ON_DEMAND = re.compile(r"cache|memo(?!ry)|interned|(^|_)(locks?|pools?|executors?)$", re.IGNORECASE)
_CONNECTION_POOLS = ("httpx", "requests", "ssl", "urllib3")
HOLDS_AN_ADDRESS = "it holds an address in the old process"
_FEW, _BATCH = 50, 2_000
_PROCESS_ID = re.compile(r"(^|_)p?pid($|_)", re.IGNORECASE)
_THIS_PROCESS_ONLY = ("safe_torch", "ipykernel", "debugpy", "pydev", "_pydev")
# Places that a setting takes care of, or that are true of one process only.
_LEFT_ALONE = re.compile(
    r"""(
    sys\.(_\w+|last_\w+|ps\d|path_importer_cache|orig_argv|stdin)
    |builtins\.(_|input|get_ipython)|getpass\.getpass
    |logging\.(_handlerList|_handlers|_at_fork_reinit_lock_weakset)
    |warnings\.(showwarning|_showwarnmsg_impl)
    |matplotlib\._pylab_helpers
    |numpy\..*\._extobj_contextvar
    |torch\.(_GLOBAL_DEVICE_CONTEXT|utils\._device)
    )(\..*)?""",
    re.VERBOSE,
)


@dataclass
class Unit:
    """Changes that arrive together or not at all."""

    holder: Pair
    changes: list[Change] = field(default_factory=list)
    is_batch: bool = False  # together only to save time, and sent again one by one if that fails

    def one_by_one(self) -> list["Unit"]:
        return [Unit(self.holder, [change]) for change in self.changes]

    @property
    def library(self) -> str:
        return library_of(self.changes[0].module)


def dotted(change: Change) -> str:
    return ".".join((change.module, *change.path))


def units_of(changes: Iterable[Change]) -> list[Unit]:
    """An instance's attributes depend on each other. A module's, a class's and a dictionary's entries stand alone."""
    by_holder: dict[int, Unit] = {}
    for change in changes:
        by_holder.setdefault(id(change.holder), Unit(change.holder)).changes.append(change)
    units = []
    for unit in by_holder.values():
        all_changes = unit.changes
        if all_changes[0].form is Form.PLAIN:
            units.append(unit)
        elif (
            len(all_changes) > _FEW
            and all_changes[0].form is Form.MAPPING
            and not any(map(holds_an_address, all_changes))
        ):
            starts = range(0, len(all_changes), _BATCH)
            units += [Unit(unit.holder, all_changes[start : start + _BATCH], is_batch=True) for start in starts]
        else:
            units += unit.one_by_one()
    return units


def is_state(change: Change) -> bool:
    """False for what the new process has its own of, or works out again."""
    if _LEFT_ALONE.fullmatch(dotted(change)) or belongs_to_this_process(change.value):
        return False
    if change.slot == "__dict__" or (type(change.slot) is tuple and belongs_to_this_process(change.slot[0])):
        return False
    if change.slot == VALUE and change.form is Form.CACHED_FUNCTION:
        return _is_singleton(change)
    if is_a_process_id(change) or (not sees_the_cells_thread() and _is_out_of_sight_or_for_the_moment(change)):
        return False
    if change.value is Gone and change.form is Form.MODULE and is_installed(change.module):
        return False  # Import order decides which submodules and lazy names a package has.
    if is_machinery(change.module):
        return _is_patch(change)
    if is_installed(change.module):
        lists_instances = issubclass(type(change.holder.value), weakref.WeakSet | weakref.WeakValueDictionary)
        return not lists_instances and change.slot != BY_ADDRESS
    return True


def sees_the_cells_thread() -> bool:
    """The copy of a failed process does not. It was also taken inside the cell's `with` blocks."""
    return threading.get_ident() == threading.main_thread().ident


def _is_out_of_sight_or_for_the_moment(change: Change) -> bool:
    is_per_thread = change.form is Form.CONTEXT_VARIABLE or issubclass(type(change.holder.value), threading.local)
    return is_per_thread or dotted(change) in ("sys.stdout", "sys.stderr")


def is_a_process_id(change: Change) -> bool:
    return type(change.value) is int and bool(change.path and _PROCESS_ID.search(change.path[-1]))


def _is_singleton(change: Change) -> bool:
    """Any other cached result is worked out again, and the function may have effects that are needed again too."""
    if is_installed(change.module):
        can_be_changed = shape_of(type(change.value)).form in (Form.PLAIN, Form.MAPPING, Form.SEQUENCE)
        return can_be_changed and not is_machinery(change.module)
    return change.value is not None and type(change.value) is not bool


def belongs_to_this_process(value: Any) -> bool:
    return (
        _home_of(value).startswith(_THIS_PROCESS_ONLY)
        and value is not Gone
        and type(value) is not Counterpart
        and value is not sys.stdout
        and value is not sys.stderr
    )


def _home_of(value: Any) -> str:
    kind = type(value)
    if kind is types.MethodType:
        return _home_of(value.__func__)
    if kind is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return module_of(value if issubclass(kind, type) else kind)


def _is_patch(change: Change) -> bool:
    """Something that other code has put into a module or a class."""
    if change.form not in (Form.MODULE, Form.CLASS) or change.value is Gone:
        return False
    if shape_of(type(change.value)).form in (Form.FUNCTION, Form.CLASS, Form.WRAPPER):
        wrapped = shape_of(type(change.value)).wrapped
        home = _home_of(wrapped(change.value)[0] if wrapped else change.value)
        return library_of(home) != library_of(change.module) and not is_machinery(home)
    # A patch to one of Python's classes may keep its own data there.
    return change.form is Form.CLASS and not change.replaces and is_standard(change.module)


def holds_an_address(change: Change) -> bool:
    values = change.value if change.slot == MEMBERS else [change.value]
    return change.slot == BY_ADDRESS or any(type(value) is int and is_address(value) for value in values)


def is_worth_naming(change: Change) -> bool:
    if not is_installed(change.module):
        return True
    if change.form is Form.WEAK_MAPPING or (change.slot == VALUE and change.form is Form.CACHED_FUNCTION):
        return False
    if type(change.slot) is tuple and type(change.slot[0]) is weakref.ref:
        return False
    if any(map(_MADE_AGAIN_ON_DEMAND.search, change.path)):
        return False
    return not _holds_no_data(change.value)


def _holds_no_data(value: Any, depth: int = 2) -> bool:
    """A library's pool, thread, handle or native function, which it makes again when it needs one."""
    kind = type(value)
    if depth and kind in (dict, list, set, tuple):
        return all(_holds_no_data(part, depth - 1) for part in (value.values() if kind is dict else value))
    is_plumbing = any(shape_of(base).form is Form.OPAQUE for base in ancestors(kind))
    is_plumbing = is_plumbing or library_of(module_of(kind)).startswith(_CONNECTION_POOLS)
    return is_plumbing or is_native_function(value) or value is None or (kind is int and is_address(value))
