"""Flags that say "this was done already", where what was done is not in Python's objects.

Such a flag must stay behind. Moved alone, it would keep the library from ever starting its threads or its native
part in the new process.
"""

import dis
import types

from safe_torch.library_state.code import code_in
from safe_torch.variables.origins import has_native_code, library_of

_STORES = frozenset({"STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"})
_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF"})
_ACTS_ON_THE_PROCESS = frozenset(
    {"CDLL", "Popen", "Thread", "addaudithook", "atexit", "cdll", "register_at_fork", "signal"}
)


def guarded_functions(module: str, flag: str) -> list[types.CodeType]:
    """The module's functions that look at the flag, set it, and may act outside Python."""
    is_native = has_native_code(library_of(module))
    return [
        code
        for code in code_in(module)
        if _mentions(code, flag)
        and _tests_and_sets(code, flag)
        and (is_native or not _ACTS_ON_THE_PROCESS.isdisjoint(code.co_names))
    ]


def assigned_beside(module: str, name: str) -> set[str]:
    """The globals that any function assigns along with this one."""
    groups = (assigned_by(code) for code in code_in(module) if name in code.co_names)
    return {other for group in groups if name in group for other in group}


def assigned_by(code: types.CodeType, instruction: str = "STORE_GLOBAL") -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == instruction}


def _mentions(code: types.CodeType, name: str) -> bool:
    return name in code.co_names or name in code.co_freevars


def _tests_and_sets(code: types.CodeType, flag: str) -> bool:
    """Reading it only to return its former value, as many setters do, is no test."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    is_tested = is_set = False
    for position, step in enumerate(steps):
        if step.argval == flag and step.opname in _LOADS:
            is_tested = is_tested or any("JUMP" in later.opname for later in steps[position + 1 : position + 4])
        elif step.argval == flag and step.opname in _STORES:
            is_set = is_set or any(earlier.argval is True for earlier in steps[max(position - 2, 0) : position])
    return is_tested and is_set
