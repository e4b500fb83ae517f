"""Raw memory by address, and where arrays, storages and buffers keep theirs."""

import ctypes
import mmap
import os
import sys
from typing import Any

from safe_torch.base.objects import is_a

_HUGE_PAGE = 2 << 20
_WRITABLE = 0x200


class _Buffer(ctypes.Structure):
    """The start of a Py_buffer, with room for the rest."""

    _fields_ = (
        ("address", ctypes.c_size_t),
        ("owner", ctypes.c_void_p),
        ("length", ctypes.c_ssize_t),
        ("rest", ctypes.c_void_p * 10),
    )


_view_of_address = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def plain_array(array: Any) -> Any:
    """A view without the overrides of a subclass."""
    ndarray = sys.modules["numpy"].ndarray
    return array if type(array) is ndarray else ndarray.view(array, ndarray)


def first_element_address(array: Any) -> int:
    return plain_array(array).ctypes.data


def extent_of(value: Any) -> tuple[int, int]:
    """The address and size of the bytes that an array, a host storage or a contiguous buffer spans."""
    if is_a(value, "numpy", "ndarray"):
        array = plain_array(value)
        start = first_element_address(array)
        if array.flags.forc or not array.size:
            return start, array.nbytes
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
        return start + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + array.itemsize
    if is_a(value, "torch", "UntypedStorage"):
        return value.data_ptr(), value.nbytes()
    buffer = _Buffer()
    _get_buffer(value, ctypes.byref(buffer), 0)
    extent = buffer.address, buffer.length
    _release_buffer(ctypes.byref(buffer))
    return extent


def memory_at(start: int, size: int) -> memoryview:
    """The caller keeps the owner of this memory alive."""
    return _view_of_address(start, size, _WRITABLE) if size else memoryview(bytearray())


def memory_of(value: Any) -> memoryview:
    return memory_at(*extent_of(value))


def window(owner: Any, offset: int, size: int) -> Any:
    """A buffer over part of the owner's memory, which keeps the owner alive."""
    part: Any = (ctypes.c_char * size).from_address(extent_of(owner)[0] + offset)
    part.owner = owner
    return part


def is_readable(start: int, size: int) -> bool:
    """Has the kernel read both ends, so that unmapped memory is an error instead of a crash."""
    if not size:
        return True
    reader, writer = os.pipe()
    try:
        return os.writev(writer, [memory_at(start, 1), memory_at(start + size - 1, 1)]) == 2
    except (OSError, ValueError):
        return False
    finally:
        os.close(reader)
        os.close(writer)


def prefer_huge_pages(start: int, size: int) -> None:
    """Page faults are most of the cost of filling new memory. numpy asks for huge pages itself; torch does not."""
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -start % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_size_t(start + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)


def storage_of(value: Any) -> Any:
    """The storage of a dense tensor; None for anything else."""
    if not is_a(value, "torch", "Tensor"):
        return None
    torch = sys.modules["torch"]
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunction():
        if torch.Tensor.layout.__get__(value) is not torch.strided or not torch._C._has_storage(value):
            return None
        return torch.Tensor.untyped_storage(value)
