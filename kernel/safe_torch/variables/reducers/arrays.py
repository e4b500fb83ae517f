"""numpy arrays, rebuilt with the same strides and flags over the same shared memory."""

import sys
from typing import Any

from safe_torch.variables import rebuild
from safe_torch.variables.memory import first_element_address, plain_array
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
        arguments = (kind, layout.shape, layout.dtype, writeable)
        return rebuild.empty_array, arguments, attributes, None, None, rebuild.update_attributes
    if layout.dtype.hasobject:
        owner = owner_of(array)
        if layout.dtype.kind != "O" or not _is_plain_object_owner(owner):
            return _leave_to_numpy(packing, array)
        if owner is array:
            # Filled afterwards, since an element may refer back to the array.
            elements = (array.ravel("K").tolist(), writeable)
            return (
                rebuild.new_array,
                (array.shape, array.dtype, array.strides),
                elements,
                None,
                None,
                rebuild.fill_object_array,
            )
        memory, start = owner, first_element_address(owner)
    else:
        memory, start = packing.regions.locate(array)
        if is_plain and layout.flags.owndata:
            return rebuild.with_writeable, (memory, writeable)
    geometry = (layout.shape, layout.dtype, first_element_address(layout) - start, layout.strides)
    return rebuild.array_view, (kind, memory, *geometry, writeable), attributes, None, None, rebuild.update_attributes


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
