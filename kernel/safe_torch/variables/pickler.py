"""Chooses how each kind of object is pickled."""

import pickle
import sys
import types
from typing import Any

import cloudpickle

from safe_torch.library_state import modules
from safe_torch.library_state.shapes import shape_of
from safe_torch.variables import (
    arrays,
    definitions,
    mapped_files,
    pandas_frames,
    polars_frames,
    references,
    resources,
    tensors,
)
from safe_torch.variables.memory import memory_at
from safe_torch.variables.packing import Packing, Reducer
from safe_torch.variables.parcels import Inbox
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.regions import Block

_REFERENCES_TO_OWN_ATTRIBUTES = sys.getrefcount(vars(_ORDINARY := types.SimpleNamespace()))


def _reduce_block(packing: Packing, block: Block) -> Any:
    packing.outbox.post(block.recipe, memory_at(block.start, block.size))
    return Inbox.take, (packing.outbox,)


def _refuse(what: str) -> Reducer:
    def refuse(packing: Packing, value: Any) -> Any:
        raise CannotMove(f"it is or holds {what}")

    return refuse


# Classes are named by top-level package and name, so that nothing has to be imported to recognise them.
_REDUCERS: dict[str, Reducer] = {
    "safe_torch.Block": _reduce_block,
    "safe_torch.Counterpart": references.reduce_counterpart,
    "safe_torch.Fetched": tensors.reduce_fetched,
    "builtins.function": definitions.reduce_function,
    "builtins.code": definitions.reduce_code,
    "builtins.cell": definitions.reduce_cell,
    "functools._lru_cache_wrapper": definitions.reduce_cached_function,
    "functools.cached_property": definitions.reduce_cached_property,
    "typing.NewType": definitions.reduce_new_type,
    "builtins.BaseException": definitions.reduce_exception,
    "builtins.module": modules.reduce_module,
    "builtins.dict_keys": references.reduce_dict_view,
    "builtins.dict_values": references.reduce_dict_view,
    "builtins.dict_items": references.reduce_dict_view,
    "weakref.ReferenceType": references.reduce_weak_reference,
    "weakref.WeakKeyDictionary": references.reduce_weak_dictionary,
    "weakref.WeakValueDictionary": references.reduce_weak_dictionary,
    "IPython.InteractiveShell": references.reduce_shell,
    "ipykernel.OutStream": references.reduce_output_stream,
    "mmap.mmap": mapped_files.reduce_mmap,
    "numpy.ndarray": arrays.reduce_array,
    "torch.Tensor": tensors.reduce_tensor,
    "torch.UntypedStorage": tensors.reduce_storage,
    "torch.TypedStorage": tensors.reduce_typed_storage,
    "torch.Generator": tensors.reduce_generator,
    "torch.Optimizer": tensors.reduce_optimizer,
    "torch.GradScaler": tensors.reduce_gradient_scaler,
    "torch.DataLoader": resources.reduce_data_loader,
    "logging.Handler": resources.reduce_log_handler,
    "itertools.count": resources.reduce_counter,
    "psutil.Process": resources.reduce_process,
    "weakref.finalize": resources.reduce_finalizer,
    "_contextvars.ContextVar": resources.reduce_context_variable,
    "_thread._local": resources.reduce_thread_local,
    "_thread.lock": resources.reduce_lock,
    "_thread.RLock": resources.reduce_lock,
    "polars.DataFrame": polars_frames.reduce_frame,
    "polars.Series": polars_frames.reduce_series,
    "polars.LazyFrame": polars_frames.reduce_lazy_frame,
    "pandas.NDFrame": pandas_frames.reduce_frame,
    "pandas.Index": pandas_frames.reduce_index,
    "pandas.BlockValuesRefs": pandas_frames.reduce_sharers,
    # Tied to the old process. Some of these would pickle without complaint, and arrive as something else.
    "_io.TextIOWrapper": _refuse("a file"),
    "_io.BufferedReader": _refuse("a file"),
    "_io.BufferedWriter": _refuse("a file"),
    "_io.BufferedRandom": _refuse("a file"),
    "_io.FileIO": _refuse("a file"),
    "_socket.socket": _refuse("a socket"),
    "builtins.generator": _refuse("a generator"),
    "builtins.memoryview": _refuse("a memoryview"),
    "threading.Thread": _refuse("a thread"),
    "subprocess.Popen": _refuse("a child process"),
    "multiprocessing.BaseProcess": _refuse("a child process"),
    "multiprocessing._ConnectionBase": _refuse("a pipe"),
    "ctypes.CDLL": _refuse("a loaded native library"),
    "comm.BaseComm": _refuse("a connection to the front end"),
    "ipywidgets.Widget": _refuse("a widget"),
    "torch._BaseDataLoaderIter": _refuse("a DataLoader's iterator"),
    "torch.Stream": _refuse("a GPU stream"),
    "torch.Event": _refuse("a GPU event"),
}


def _reducer_for(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if reducer := _REDUCERS.get(f"{str(base.__module__).partition('.')[0]}.{base.__name__}"):
            return reducer
    return None


class MovePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Starts out as if it had already pickled the objects in `known`, in that order."""

    def __init__(self, packing: Packing, known: list[Any]) -> None:
        super().__init__(packing.outbox, pickle.HIGHEST_PROTOCOL)
        self.memo = {id(value): (index, value) for index, value in enumerate(known)}
        self.packing = packing
        self._reducers: dict[type, Reducer | None] = {}

    def known_before(self, marker: object) -> list[Any]:
        """The objects that were pickled before the marker, in order."""
        memo: dict[int, Any] = self.memo.copy()
        known = [None] * memo[id(marker)][0]
        for index, value in memo.values():
            if index < len(known):
                known[index] = value
        return known

    def reducer_override(self, value: Any) -> Any:
        self.packing.tick()
        if (number := self.packing.counterpart_of(value)) is not None:
            return references.counterpart, (self.packing.surveyed, number)
        kind = type(value)
        if issubclass(kind, type):
            definitions.import_public_home(value)
            return definitions.complete_class(value, super().reducer_override(value))
        if kind not in self._reducers:
            self._reducers[kind] = _reducer_for(kind)
        reducer = self._reducers[kind]
        if reducer is not None:
            return reducer(self.packing, value)
        return references.reduce_shared_attributes(value) if _shares_attributes(value) else NotImplemented


def _shares_attributes(value: Any) -> bool:
    read = shape_of(type(value)).attributes
    return read is not None and sys.getrefcount(read(value)) > _REFERENCES_TO_OWN_ATTRIBUTES
