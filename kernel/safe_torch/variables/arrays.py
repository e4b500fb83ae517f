"""numpy arrays, rebuilt with the same strides and flags over the same shared memory."""

import sys
from typing import Any

from safe_torch.variables.gpu.devices import bytes_of
from safe_torch.variables.memory import first_element_address, is_a, plain_array
from safe_torch.variables.packing import Packing
from safe_torch.variables.regions import owner_of

_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__setstate__")
_UNSHARED = "Array views that could not stay linked to their base were copied: {}."


def reduce_array(packing: Packing, array: Any) -> Any:
    kind, layout = type(array), plain_array(array)
    is_plain = layout is array
    writeable = layout.flags.writeable
    if not is_plain and _pickles_itself(kind):
        return _leave_to_numpy(packing, array)
    attributes = getattr(array, "__dict__", None) or None
    if not layout.nbytes:
        return _empty, (kind, layout.shape, layout.dtype, writeable), attributes, None, None, _set_attributes
    if layout.dtype.hasobject:
        owner = owner_of(array)
        if layout.dtype.kind != "O" or not _is_plain_object_owner(owner):
            return _leave_to_numpy(packing, array)
        if owner is array:
            # Filled afterwards, since an element may refer back to the array.
            elements = (array.ravel("K").tolist(), writeable)
            return _empty_like, (array.shape, array.strides), elements, None, None, _set_elements
        memory, start = owner, first_element_address(owner)
    else:
        memory, start = packing.regions.locate(array)
        if is_plain and layout.flags.owndata:
            return _with_writeable, (memory, writeable)
    geometry = (layout.shape, layout.dtype, first_element_address(layout) - start, layout.strides)
    return _view, (kind, memory, *geometry, writeable), attributes, None, None, _set_attributes


def _pickles_itself(kind: type) -> bool:
    """numpy's own subclasses keep all their state in attributes; others may know better than we do."""
    if kind.__name__ == "MaskedConstant":
        return True
    foreign = (base for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] != "numpy")
    return any(hook in vars(base) for base in foreign for hook in _PICKLING_HOOKS)


def _is_plain_object_owner(owner: Any) -> bool:
    return type(owner) is sys.modules["numpy"].ndarray and owner.flags.owndata and owner.dtype.kind == "O"


def _leave_to_numpy(packing: Packing, array: Any) -> Any:
    if array.base is not None and array.ndim:
        packing.remarks.append((_UNSHARED, array))
    return NotImplemented


def _with_writeable(array: Any, writeable: bool) -> Any:
    if not writeable:
        array.flags.writeable = False
    return array


def _set_attributes(array: Any, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


def _empty(kind: type, shape: tuple[int, ...], dtype: Any, writeable: bool) -> Any:
    import numpy

    return _with_writeable(numpy.ndarray.__new__(kind, shape, dtype), writeable)


def _empty_like(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    import numpy

    return numpy.ndarray(shape, object, strides=strides)


def _set_elements(array: Any, state: tuple[list[Any], bool]) -> None:
    elements, writeable = state
    array.ravel("K")[:] = sys.modules["numpy"].fromiter(elements, object, len(elements))
    _with_writeable(array, writeable)


def _view(
    kind: type, memory: Any, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...], writeable: bool
) -> Any:
    import numpy

    if is_a(memory, "torch", "UntypedStorage"):
        # This also stops torch from reallocating the storage under the array.
        buffer = bytes_of(memory).numpy()
    elif isinstance(memory, numpy.ndarray):
        # A view may be older than its owner's read-only flag.
        was_writeable, memory.flags.writeable = memory.flags.writeable, True
        buffer = memory.ravel("K")
        memory.flags.writeable = was_writeable
    elif isinstance(memory, bytearray):
        # A memoryview stops the bytearray from being resized under the array.
        buffer = numpy.frombuffer(memory, numpy.uint8)
    else:
        buffer = memory
    return _with_writeable(numpy.ndarray.__new__(kind, shape, dtype, buffer, offset, strides), writeable)
