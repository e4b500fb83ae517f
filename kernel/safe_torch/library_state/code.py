"""The code that a module defines."""

import sys
import types
from collections.abc import Iterator

from safe_torch.library_state.caches import for_this_move
from safe_torch.library_state.shapes import class_attributes
from safe_torch.variables.origins import globals_of, module_of


@for_this_move
def code_in(module: str) -> list[types.CodeType]:
    scope = globals_of(sys.modules.get(module))
    own_classes = [item for item in scope.values() if issubclass(type(item), type) and module_of(item) == module]
    members = [*scope.values(), *(item for kind in own_classes for item in class_attributes(kind).values())]
    functions = [item for member in members for item in _unwrapped(member) if item.__globals__ is scope]
    return [code for function in functions for code in nested_code(function.__code__)]


def _unwrapped(member: object) -> Iterator[types.FunctionType]:
    if type(member) is classmethod or type(member) is staticmethod:
        yield from _unwrapped(member.__func__)
    elif type(member) is property:
        yield from _unwrapped(member.fget)
    elif type(member) is types.FunctionType:
        yield member
        if (wrapped := vars(member).get("__wrapped__")) is not member:
            yield from _unwrapped(wrapped)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
