"""Objects whose point is what they refer to: a copy would look right and be cut off."""

import ast
import contextlib
import copyreg
import dis
import gc
import linecache
import operator
import sys
import types
import weakref
from collections.abc import Mapping
from typing import Any

from safe_torch.base.objects import attributes_of, module_of
from safe_torch.variables import rebuild
from safe_torch.variables.origins import file_of, is_installed, is_the_kernels
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.stream import PROTOCOL

_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_REFERENCES_TO_OWN_ATTRIBUTES = sys.getrefcount(vars(_ORDINARY := types.SimpleNamespace()))


def reduce_module(packing: Packing, module: types.ModuleType) -> Any:
    name = attributes_of(module).get("__name__", "")
    if sys.modules.get(name) is not module:
        attributes = {key: value for key, value in vars(module).items() if key != "__builtins__"}
        return types.ModuleType, (name,), attributes
    if "submodules" not in packing.worked_out:
        packing.worked_out["submodules"] = _submodules_that_cells_import()
    submodules = [each for each in packing.worked_out["submodules"] if each.startswith(f"{name}.")]
    return rebuild.module, (packing, name, None if is_installed(name) else file_of(name), submodules)


def _submodules_that_cells_import() -> list[str]:
    """`import PIL.Image` binds only `PIL`, which lacks `Image` until that is imported."""
    cells: list[Any] = [entry for entry in linecache.cache.values() if entry[1:2] == (None,)]
    names: set[str] = set()
    for entry in cells:
        if any("import " in line and "." in line for line in entry[2]):
            with contextlib.suppress(SyntaxError, ValueError):
                imports = (node for node in ast.walk(ast.parse("".join(entry[2]))) if isinstance(node, ast.Import))
                names.update(alias.name for node in imports for alias in node.names)
    return sorted(name for name in names if name in sys.modules)


def library_objects_of(packing: Packing, kind: type) -> dict[int, str]:
    """By id, the names of the instances that a library keeps beside their class, such as `os.environ`.

    Where the loader's modules have been surveyed, these have counterparts instead.
    """
    module = module_of(kind)
    if module == "builtins" or issubclass(kind, type) or is_the_kernels(module) or not is_installed(module):
        return {}
    if packing.peer.was_surveyed(module):
        return {}
    scope = attributes_of(sys.modules.get(module))
    names = [name for name, value in scope.items() if type(value) is kind]
    # One that a function assigns, such as "the current session", may well be the user's own object.
    return {id(scope[name]): name for name in reversed(names) if not _is_assigned_later(scope, name)}


def _is_assigned_later(scope: Mapping[str, Any], name: str) -> bool:
    classes = (value for value in scope.values() if issubclass(type(value), type))
    members = [*scope.values(), *(member for kind in classes for member in vars(kind).values())]
    functions = (each.__func__ if type(each) in (classmethod, staticmethod) else each for each in members)
    codes = (each.__code__ for each in functions if type(each) is types.FunctionType and each.__globals__ is scope)
    steps = (step for code in codes if name in code.co_names for step in dis.get_instructions(code))
    return any(step.opname == "STORE_GLOBAL" and step.argval == name for step in steps)


def is_plain_class(kind: type) -> bool:
    """Whether its instances have a `__dict__`, and are pickled in the default way."""
    has_hooks = any(hook in vars(base) for base in kind.__mro__[:-1] for hook in _PICKLING_HOOKS)
    slots = (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base))
    has_attributes = type(next(slots, None)) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return has_attributes and not has_hooks and kind not in copyreg.dispatch_table


def reduce_instance(packing: Packing, value: Any) -> Any:
    """Its `__dict__` may be held elsewhere too. Usual loading would give it one of its own."""
    if sys.getrefcount(object.__getattribute__(value, "__dict__")) <= _REFERENCES_TO_OWN_ATTRIBUTES:
        return NotImplemented
    make, arguments, state, members, entries = value.__reduce_ex__(PROTOCOL)
    if isinstance(state, tuple):  # It has slots too.
        return NotImplemented
    return make, arguments, vars(value), members, entries, rebuild.adopt_attributes


def reduce_mapping_proxy(packing: Packing, proxy: Any) -> Any:
    return types.MappingProxyType, (gc.get_referents(proxy)[0],)


def reduce_output_stream(packing: Packing, stream: Any) -> Any:
    return rebuild.standard_stream, (stream.name,)


def reduce_shell(packing: Packing, shell: Any) -> Any:
    return rebuild.shell, ()


def reduce_dict_view(packing: Packing, view: Any) -> Any:
    method = type(view).__name__.rpartition("_")[2]
    return operator.call, (operator.methodcaller(method), gc.get_referents(view)[0])


def reduce_weak_reference(packing: Packing, reference: Any) -> Any:
    if type(reference) is not weakref.ref or reference.__callback__ is not None:
        raise CannotMove("it holds a weak reference with a callback")
    return rebuild.weak_reference, (reference(),)


def reduce_weak_dictionary(packing: Packing, mapping: Any) -> Any:
    if type(mapping).__module__ != "weakref":
        return NotImplemented
    return type(mapping), (), None, None, iter(list(mapping.items()))


def reduce_weak_set(packing: Packing, members: Any) -> Any:
    return (weakref.WeakSet, (list(members),)) if type(members) is weakref.WeakSet else NotImplemented
