"""How each kind of object is taken apart, where pickle's own way would fail or would bring back something else.

To add a kind, write a `Reducer` and list it here. Any function of ours that it returns belongs in `rebuild`.
"""

from typing import Any

from safe_torch.base.objects import module_of
from safe_torch.variables.memory import memory_at
from safe_torch.variables.packing import Packing, Reducer
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.reducers import (
    arrays,
    classes,
    data_frames,
    functions,
    mapped_files,
    references,
    resources,
    tensors,
)
from safe_torch.variables.regions import Block


def _reduce_block(packing: Packing, block: Block) -> Any:
    return packing.as_buffer(block.library, block.recipe, memory_at(block.start, block.size))


def _refuse(what: str) -> Reducer:
    def refuse(packing: Packing, value: Any) -> Any:
        raise CannotMove(f"it is or holds {what}")

    return refuse


# Classes are named by top-level package and name, so that nothing has to be imported to recognise them.
_REDUCERS: dict[str, Reducer] = {
    "safe_torch.Block": _reduce_block,
    "safe_torch.DeviceData": tensors.reduce_device_data,
    "safe_torch.Fetched": tensors.reduce_fetched,
    "builtins.function": functions.reduce_function,
    "builtins.type": classes.reduce_class,
    "builtins.code": classes.reduce_code,
    "builtins.method": classes.reduce_method,
    "builtins.classmethod": classes.reduce_method_wrapper,
    "builtins.staticmethod": classes.reduce_method_wrapper,
    "builtins.property": classes.reduce_property,
    "builtins.getset_descriptor": classes.reduce_descriptor,
    "_abc._abc_data": classes.reduce_abstract_cache,
    "typing.TypeVar": classes.reduce_type_variable,
    "builtins.cell": functions.reduce_cell,
    "functools._lru_cache_wrapper": functions.reduce_cached_function,
    "functools.cached_property": functions.reduce_cached_property,
    "typing.NewType": functions.reduce_new_type,
    "builtins.BaseException": functions.reduce_exception,
    "builtins.module": references.reduce_module,
    "builtins.mappingproxy": references.reduce_mapping_proxy,
    "builtins.dict_keys": references.reduce_dict_view,
    "builtins.dict_values": references.reduce_dict_view,
    "builtins.dict_items": references.reduce_dict_view,
    "weakref.ReferenceType": references.reduce_weak_reference,
    "weakref.WeakKeyDictionary": references.reduce_weak_dictionary,
    "weakref.WeakValueDictionary": references.reduce_weak_dictionary,
    "_weakrefset.WeakSet": references.reduce_weak_set,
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
    "polars.DataFrame": data_frames.reduce_polars_frame,
    "polars.Series": data_frames.reduce_polars_series,
    "polars.LazyFrame": data_frames.reduce_polars_lazy_frame,
    "pandas.NDFrame": data_frames.reduce_pandas_frame,
    "pandas.Index": data_frames.reduce_pandas_index,
    "pandas.BlockValuesRefs": data_frames.reduce_pandas_sharers,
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


def reducer_for(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        name = f"{module_of(base).partition('.')[0]}.{base.__name__}"
        if reducer := _REDUCERS.get(name):
            return reducer
    return references.reduce_instance if references.is_plain_class(kind) else None
