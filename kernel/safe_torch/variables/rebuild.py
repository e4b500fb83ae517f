"""Every function of ours that a pickle may name. A saved file refers to them for ever.

So nothing here is ever renamed, removed, or given arguments with another meaning: add a new function, or an argument
with a default. Whatever an older release could not read, here or in `stream`, needs a higher FORMAT.
`tests/saving/format-1.state` holds a file that must open in every release.
"""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import linecache
import logging
import marshal
import mmap
import sys
import threading
import types
import typing
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from safe_torch.base.objects import is_a
from safe_torch.variables import class_identity
from safe_torch.variables.memory import prefer_huge_pages, window
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.unpacking import CleanUp, OnDevice, Unpacking

FORMAT = 1

# What the loader has


def buffer(unpacking: Unpacking, number: int) -> Any:
    found = unpacking.buffers[number]
    if isinstance(found, BaseException):
        raise found
    return found


def counterpart(unpacking: Unpacking, number: int) -> Any:
    return unpacking.counterparts[number]


def module(unpacking: Unpacking, name: str, file: str | None, submodules: list[str]) -> types.ModuleType:
    """`file` is for one of the user's own that its name no longer finds, as after a change of folder."""
    unpacking.import_module(name, functools.partial(_import, file=file))
    for submodule in submodules:
        with contextlib.suppress(ImportError):  # The cell that mentions it may have failed just so.
            unpacking.import_module(submodule)
    return sys.modules[name]


def _import(name: str, file: str | None) -> None:
    if file is None or "." in name or importlib.util.find_spec(name):
        importlib.import_module(name)
        return
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None or not linecache.getlines(file):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        sys.modules.pop(name, None)
        raise


def library_object(kind: type, module: str, name: str) -> Any:
    """Such as the generator behind `random.shuffle`. Loading its class has imported the module."""
    found = getattr(sys.modules[module], name, None)
    if type(found) is not kind:
        raise CannotMove(f"it refers to {module}.{name}, which is something else here")
    return found


def standard_stream(name: str) -> Any:
    return getattr(sys, name)


def shell() -> Any:
    return importlib.import_module("IPython").get_ipython()


# Functions


def code(magic: bytes, version: str, marshalled: bytes, lines: list[str] | None) -> types.CodeType:
    """`lines` is the source of a cell, for tracebacks."""
    if magic != importlib.util.MAGIC_NUMBER:
        raise CannotMove(f"it holds code that Python {version} compiled, which this version cannot run")
    found: types.CodeType = marshal.loads(marshalled)
    if lines is not None:
        linecache.cache.setdefault(found.co_filename, (sum(map(len, lines)), None, lines, found.co_filename))
    return found


def function(code: types.CodeType, home: dict[str, Any] | str, closure: Any) -> types.FunctionType:
    scope = vars(importlib.import_module(home)) if isinstance(home, str) else home
    return types.FunctionType(code, scope, closure=closure)


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, used = state
    function.__globals__.update(used)
    set_attributes(function, attributes)


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


# Classes


def builtin_type(name: str) -> type:
    return getattr(types, name)


def empty_class(
    unpacking: Unpacking,
    identity: tuple[bytes, bytes, int, tuple[type, ...], bool],
    metaclass: type,
    name: str,
    bases: tuple[Any, ...],
    body: dict[str, Any],
) -> type:
    """`identity` is its mark, its fingerprint, its id, its true bases, and whether it is itself a variable."""
    mark, fingerprint, old_id, parents, is_variable = identity
    if unpacking.reuses_classes and not is_variable:
        alike = class_identity.alike(body["__module__"], body["__qualname__"], parents)
        found = next((kind for kind in alike if unpacking.is_from_a_fork and id(kind) == old_id), None)
        if found is None:
            found = class_identity.same_among(alike, mark, fingerprint, unpacking.namespace)
        if found is not None:
            unpacking.reused_classes.add(id(found))
            return found

    def fill(scope: dict[str, Any]) -> None:
        for key, value in body.items():  # An enumeration watches each assignment.
            scope[key] = value

    kind = types.new_class(name, bases, {"metaclass": metaclass}, fill)
    class_identity.mark(kind, mark)
    return kind


def fill_class(kind: Any, state: tuple[Unpacking, dict[str, Any], list[type], dict[str, dict[str, Any]]]) -> None:
    unpacking, attributes, virtual_subclasses, members = state
    if id(kind) in unpacking.reused_classes:
        return
    set_attributes(kind, attributes)
    for subclass in virtual_subclasses:
        kind.register(subclass)
    for name, values in members.items():
        vars(kind[name]).update(values)


def type_variable(name: str, constraints: tuple[Any, ...], options: dict[str, Any]) -> Any:
    make: Any = typing.TypeVar
    return make(name, *constraints, **options)


# Other objects of Python's


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        setattr(value, name, attribute)


def update_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def adopt_attributes(value: Any, attributes: dict[str, Any]) -> None:
    object.__setattr__(value, "__dict__", attributes)


def exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def weak_reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def thread_local(kind: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return threading.local.__new__(kind, *arguments, **options)


def context_variable(name: str, default: tuple[Any, ...]) -> Any:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)


def fill_context_variable(variable: Any, value: tuple[Any]) -> None:
    variable.set(*value)


def log_handler(kind: Any) -> logging.Handler:
    handler = kind.__new__(kind)
    logging.Handler.__init__(handler)
    return handler


def fill_log_handler(handler: Any, attributes: dict[str, Any]) -> None:
    vars(handler).update(attributes)
    if isinstance(handler, logging.FileHandler):
        vars(handler)["_builtin_open"] = open


def fill_finalizer(finalizer: Any, state: tuple[Unpacking, int, Any, bool]) -> None:
    unpacking, old_id, (owner, function, arguments, options), at_exit = state

    def take_up() -> None:
        weakref.finalize.__init__(finalizer, owner, function, *arguments, **options)
        finalizer.atexit = at_exit

    unpacking.for_later.append(CleanUp(old_id, take_up))


def mapped_file(path: str, offset: int, size: int, access: int, edits: list[tuple[int, bytes]]) -> mmap.mmap:
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
        mapped = mmap.mmap(file.fileno(), size, access=access, offset=offset)
    for position, part in edits:
        mapped[position : position + len(part)] = part
    return mapped


# numpy


def new_array(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, strides=strides)


def with_writeable(array: Any, writeable: bool) -> Any:
    if not writeable:
        array.flags.writeable = False
    return array


def empty_array(kind: type, shape: tuple[int, ...], dtype: Any, writeable: bool) -> Any:
    import numpy

    return with_writeable(numpy.ndarray.__new__(kind, shape, dtype), writeable)


def fill_object_array(array: Any, state: tuple[list[Any], bool]) -> None:
    elements, writeable = state
    array.ravel("K")[:] = sys.modules["numpy"].fromiter(elements, object, len(elements))
    with_writeable(array, writeable)


def array_view(
    kind: type, memory: Any, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...], writeable: bool
) -> Any:
    import numpy

    if is_a(memory, "torch", "UntypedStorage"):
        torch = sys.modules["torch"]
        # This also stops torch from reallocating the storage under the array.
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory).numpy()
    elif isinstance(memory, numpy.ndarray):
        # A view may be older than its owner's read-only flag.
        was_writeable, memory.flags.writeable = memory.flags.writeable, True
        data = memory.ravel("K")
        memory.flags.writeable = was_writeable
    elif isinstance(memory, bytearray):
        # A memoryview stops the bytearray from being resized under the array.
        data = numpy.frombuffer(memory, numpy.uint8)
    else:
        data = memory
    return with_writeable(numpy.ndarray.__new__(kind, shape, dtype, data, offset, strides), writeable)


# torch


def new_storage(size: int, is_shared: bool = False) -> Any:
    import torch

    if is_shared:
        return torch.UntypedStorage._new_shared(size, device="cpu")
    storage = torch.UntypedStorage(size, device="cpu")
    prefer_huge_pages(storage.data_ptr(), size)
    return storage


def storage_within(memory: Any, offset: int, size: int) -> Any:
    import torch

    if is_a(memory, "torch", "UntypedStorage") and memory.nbytes() == size:
        return memory
    return torch.frombuffer(window(memory, offset, size), dtype=torch.uint8).untyped_storage()


def mapped_storage(path: str, size: int) -> Any:
    import torch

    with open(path, "r+b") as file:  # torch would make the file, or lengthen it.
        if file.seek(0, 2) < size:
            raise CannotMove("it is mapped from a file that has been truncated")
    return torch.UntypedStorage.from_file(path, True, size)


def fetched_storage(unpacking: Unpacking, offset: int, size: int) -> Any:
    return unpacking.placement.fetched_storage(offset, size)


def typed_storage(storage: Any, dtype: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype)


def tensor(
    kind: type,
    storage: Any,
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    conjugate: bool,
    negative: bool,
    requires_grad: bool,
    is_inference: bool,
) -> Any:
    import torch

    with _inference_mode(is_inference):
        made = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
        torch._C._set_conj(made, conjugate)
        torch._C._set_neg(made, negative)
        if kind is torch.Tensor:
            return made.requires_grad_(requires_grad)
        return torch.Tensor._make_subclass(kind, made, requires_grad)


def inference_tensor(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with _inference_mode(True):
        return make(*arguments)


def _inference_mode(is_on: bool) -> contextlib.AbstractContextManager[Any]:
    import torch

    return contextlib.nullcontext() if torch.is_inference_mode_enabled() == is_on else torch.inference_mode(is_on)


def fill_tensor(tensor: Any, state: tuple[Any, dict[str, Any], Unpacking, str | None]) -> None:
    attributes, links, unpacking, device = state
    if attributes:
        sys.modules["torch"]._utils._set_obj_state(tensor, attributes)
    set_attributes(tensor, links)
    if device is not None:
        unpacking.for_later.append(OnDevice(tensor, device))


class WorkersToStart:
    """Stands in for the iterator of a DataLoader whose persistent workers stayed behind."""

    def __init__(self, seed: int) -> None:
        self._base_seed = seed

    def _reset(self, loader: Any) -> None:
        """A new iterator draws a seed that a persistent one would not, which would shift every later random number."""
        own, loader.generator = loader.generator, sys.modules["torch"].Generator().manual_seed(self._base_seed)
        try:
            loader._iterator = loader._get_iterator()
        finally:
            loader.generator = own


# pandas and polars


def fill_pandas_frame(frame: Any, state: tuple[Any, list[Any]]) -> None:
    frame.__setstate__(state[0])
    for block, sharers in zip(frame._mgr.blocks, state[1], strict=True):
        if sharers is not None:
            block.refs = sharers
            sharers.add_reference(block)


def fill_pandas_index(index: Any, sharers: Any) -> None:
    index._references = sharers
    sharers.add_index_reference(index)


def polars_slice(state: bytes) -> Any:
    series = importlib.import_module("polars").Series()
    series.__setstate__(state)
    return series


def polars_series(kind: Any, unpacking: Unpacking, slices: list[int], contiguous: bool) -> Any:
    whole = buffer(unpacking, slices[0]).clone()
    for number in slices[1:]:
        whole.append(buffer(unpacking, number))
    series = kind.__new__(kind)
    series._s = (whole.rechunk() if contiguous else whole)._s
    unpacking.buffers.update(_slices_of(series, unpacking, slices))
    return series


def _slices_of(series: Any, unpacking: Unpacking, slices: list[int]) -> dict[int, Any]:
    """The same slices over the new memory, so that the old is freed now and not when the whole frame has loaded."""
    found, start = {}, 0
    for number in slices:
        found[number] = series.slice(start, len(unpacking.buffers[number]))
        start += len(found[number])
    return found


def polars_frame(kind: Any, columns: list[Any]) -> Any:
    frame = kind.__new__(kind)
    frame._df = importlib.import_module("polars").DataFrame({column.name: column for column in columns})._df
    return frame
