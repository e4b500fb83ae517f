"""Writes a value for a script: as a literal if it is small, and else in its library's own format."""

import io
import math
import pickle
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safe_torch.base import secrets
from safe_torch.base.objects import is_a
from safe_torch.rerun.experiments.operands import kind_of

SEARCHED_FOR_SECRETS = 1 << 20  # bytes of each file

_LONGEST_LITERAL = 600
_MOST_ELEMENTS = 40
_LARGEST = 256 << 20


class Unwritable(Exception):
    """Its text says why."""


@dataclass
class WrittenInput:
    code: str = ""
    imports: set[str] = field(default_factory=set)
    definitions: set[str] = field(default_factory=set)  # the notebook's functions and classes that it needs first
    files: dict[str, str] = field(default_factory=dict)  # each with what it holds


class InputWriter:
    def __init__(self, name: str, folder: Path, is_for_others: bool) -> None:
        self._name, self._folder, self._is_for_others = name, folder, is_for_others
        self._written = WrittenInput()

    def write(self, value: Any) -> WrittenInput:
        try:
            self._written.code = self._code(value)
        except Exception as error:  # saving runs the value's own code, which may raise anything
            for name in self._written.files:
                (self._folder / name).unlink(missing_ok=True)
            is_ours = isinstance(error, Unwritable)
            raise Unwritable(str(error) if is_ours else f"its {type(value).__name__} cannot be saved") from None
        return self._written

    def _code(self, value: Any) -> str:
        if isinstance(size := getattr(value, "nbytes", 0), int) and size > _LARGEST:
            raise Unwritable("it is too large")
        if self._is_for_others and type(value) is str and secrets.is_secret(self._name, value):
            return repr(secrets.MASK)
        if (literal := _literal(value)) and len(literal) <= _LONGEST_LITERAL:
            return literal
        if type(value) in (list, tuple) and len(value) <= 8:
            return _enclosed(type(value), list(map(self._code, value)))
        if type(value) is dict and len(value) <= 16 and all(map(_literal, value)):
            return _enclosed(dict, [f"{_literal(key)}: {self._code(each)}" for key, each in value.items()])
        kind = kind_of(value)
        if kind == "array" and type(value).__name__ in ("ndarray", "memmap") and not value.dtype.hasobject:
            return self._array(value)
        if kind == "tensor":
            return self._tensor(value)
        if kind == "sparse" and value.format in ("csr", "csc", "coo", "bsr", "dia"):
            sys.modules["scipy.sparse"].save_npz(path := self._file(".npz", value), value)
            return self._load("import scipy.sparse", "scipy.sparse.load_npz({})", path)
        if kind == "pandas":
            value.copy().to_pickle(path := self._file(".pkl", value))
            return self._load("import pandas as pd", "pd.read_pickle({})", path)
        if kind == "polars":
            is_series = is_a(value, "polars", "Series")
            (path := self._file(".polars", value)).write_bytes((value.to_frame() if is_series else value).serialize())
            return self._load("import polars as pl", "pl.DataFrame.deserialize({})" + ".to_series()" * is_series, path)
        if is_a(value, "pyarrow", "Table"):
            with sys.modules["pyarrow"].ipc.new_file(str(path := self._file(".arrow", value)), value.schema) as file:
                file.write_table(value)
            return self._load("import pyarrow as pa", "pa.ipc.open_file({}).read_all()", path)
        return self._pickled(value)

    def _array(self, array: Any) -> str:
        self._written.imports.add("import numpy as np")
        is_plain = array.flags.writeable and array.flags.c_contiguous and array.dtype.kind in "biufU"
        if is_plain and 0 < array.size <= _MOST_ELEMENTS and (literal := _literal(array.tolist())):
            return f"np.array({literal}, dtype={str(array.dtype)!r})"
        sys.modules["numpy"].save(path := self._file(".npy", array), array)
        mode = "" if array.flags.writeable or not array.size else ", mmap_mode='r'"
        return self._load("import numpy as np", f"np.load({{}}{mode})", path)

    def _tensor(self, tensor: Any) -> str:
        self._written.imports.add("import torch")
        if tensor.device.type != "cpu":  # a fork must never call the GPU's driver
            raise Unwritable("it is on a GPU")
        is_plain = type(tensor).__name__ == "Tensor" and str(tensor.layout) == "torch.strided"
        is_small = is_plain and tensor.is_contiguous() and 0 < tensor.numel() <= _MOST_ELEMENTS
        if is_small and (literal := _literal(tensor.tolist())):
            return f"torch.tensor({literal}, dtype={tensor.dtype}{', requires_grad=True' * tensor.requires_grad})"
        own = tensor.detach().clone().requires_grad_(tensor.requires_grad)  # torch saves all that is behind a view
        sys.modules["torch"].save(own, path := self._file(".pt", tensor))
        return self._load("import torch", "torch.load({})", path)

    def _pickled(self, value: Any) -> str:
        pickler = _Pickler(buffer := _LimitedBuffer())
        pickler.dump(value)
        if self._is_for_others and (pickler.has_secret or holds_secret(buffer.getvalue())):
            raise Unwritable("it holds a secret")
        self._written.definitions |= pickler.definitions
        (path := self._file(".pkl", value)).write_bytes(buffer.getvalue())
        return self._load("import pickle", "pickle.load(open({}, 'rb'))", path)

    def _file(self, suffix: str, value: Any) -> Path:
        number = len(self._written.files)
        name = f"{self._name}{f'-{number + 1}' * bool(number)}{suffix}"
        shape = f" of shape {tuple(value.shape)}" if kind_of(value) and hasattr(value, "shape") else ""
        self._written.files[name] = f"{type(value).__name__}{shape}"
        return self._folder / name

    def _load(self, imports: str, form: str, path: Path) -> str:
        self._written.imports.add(imports)
        return form.format(repr(path.name if self._is_for_others else str(path)))


def _literal(value: Any) -> str:
    """Or "" if it has none."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if kind in (int, float, bool, type(None), range, slice):
        return repr(value)
    if kind not in (str, bytes, list, tuple, dict) or len(value) > _LONGEST_LITERAL:
        return ""
    if kind is dict:
        pairs = [(_literal(key), _literal(each)) for key, each in value.items()]
        return _enclosed(dict, [": ".join(pair) for pair in pairs]) if all(map(all, pairs)) else ""
    if kind in (list, tuple):
        return _enclosed(kind, members) if all(members := list(map(_literal, value))) else ""
    return repr(value)


def _enclosed(kind: type, members: list[str]) -> str:
    brackets = "[]" if kind is list else "()" if kind is tuple else "{}"
    return brackets[0] + ", ".join(members) + "," * (kind is tuple and len(members) == 1) + brackets[1]


def holds_secret(data: bytes) -> bool:
    text = data[:SEARCHED_FOR_SECRETS].decode("ascii", errors="replace").replace("\ufffd", " ")
    return secrets.mask(text) != text


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise Unwritable("it is too large")
        return super().write(data)


class _Pickler(pickle.Pickler):
    """Plain pickling, which also notes what the script must define and what it must not show."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: set[str] = set()
        self.has_secret = False

    def persistent_id(self, value: Any) -> None:
        if type(value) is dict and len(value) < 1000:  # a larger one is data, such as a vocabulary
            named = ((key, each) for key, each in value.items() if type(key) is str and type(each) is str)
            self.has_secret |= any(secrets.is_secret(*each) for each in named)
        elif isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            self.definitions.add(value.__qualname__.partition(".")[0])
        elif is_a(value, "torch", "Tensor") and value.device.type not in ("cpu", "meta"):
            raise Unwritable("it is on a GPU")
