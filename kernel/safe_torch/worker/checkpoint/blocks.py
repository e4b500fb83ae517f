"""Which clean-up may run when a rescue leaves the cell.

Invariant: none that could touch a file. The files are newer than the checkpoint, so a `finally` that saves would put
an older model over a newer one, and a TemporaryDirectory would take the results with it. Nobody can tell what code
will do, so only the modules listed here are trusted. Their clean-up sets back what is in this process, and no more.
"""

import _thread
import contextlib
import io
import itertools
import os
import weakref
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from safe_torch.base.words import listed
from safe_torch.worker.checkpoint import bytecode
from safe_torch.worker.checkpoint.running_cell import await_chain

# Both their `with` blocks and their own `except` and `finally` clauses.
_TRUSTED_CODE = (
    *("IPython.core", "IPython.utils.capture", "IPython.utils.contexts", "IPython.utils.syspathcontext"),
    *("ipykernel", "safe_torch", "timeit", "cProfile", "logging", "threading", "queue"),
    *("asyncio.locks", "asyncio.queues", "asyncio.tasks"),
    *("torch.autograd", "torch.optim", "torch._functorch", "torch._dynamo.eval_frame", "torch._ops"),
    *("torch.overrides", "torch.utils._python_dispatch", "torch.utils._device", "torch.utils.checkpoint"),
)
_TRUSTED_MANAGERS = (
    *_TRUSTED_CODE,
    *("warnings", "_py_warnings", "decimal", "unittest.mock", "ipywidgets", "tqdm", "threadpoolctl"),
    *("numpy._core._ufunc_config", "numpy._core.arrayprint", "numpy.core._ufunc_config", "numpy.core.arrayprint"),
    *("pandas._config", "sklearn._config", "matplotlib.style"),
    *("torch._C", "torch.amp", "torch.cpu.amp", "torch.cuda.amp", "torch.backends", "torch.nn.attention"),
    *("torch.random", "torch.nn.utils.parametrize"),
)
_TRUSTED_NAMES = (
    *("contextlib._RedirectStream", "contextlib.chdir", "contextlib.nullcontext", "contextlib.suppress"),
    *("torch.device", "matplotlib.rc_context", "joblib.parallel.parallel_config", "builtins.memoryview"),
)
_LOCKS = (_thread.LockType, type(_thread.RLock()))
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_FROM_GENERATOR = (contextlib._GeneratorContextManager.__exit__, contextlib._AsyncGeneratorContextManager.__aexit__)
_STACKS = (contextlib.ExitStack.__exit__, contextlib.AsyncExitStack.__aexit__)


def is_trusted(module: object) -> bool:
    return _is_within(str(module), _TRUSTED_CODE)


class Blocks:
    """Decides on each `with` block and `finally` clause, and remembers those that it refused."""

    def __init__(self, is_notebook_code: Callable[[FrameType], bool], watch: Callable[[list[FrameType]], None]) -> None:
        self._is_notebook_code, self._watch = is_notebook_code, watch
        self._left_open: dict[str, None] = {}
        self._clauses: dict[str, None] = {}
        self._libraries: dict[str, None] = {}

    @property
    def has_refused_any(self) -> bool:
        return bool(self._left_open or self._clauses or self._libraries)

    def may_close(self, frame: FrameType, exit: Any) -> bool:
        manager, function = getattr(exit, "__self__", None), getattr(exit, "__func__", None)
        if function in _FROM_GENERATOR:
            # It only throws into its generator, where the same rules can hold.
            frames = list(await_chain(manager.gen))  # type: ignore[union-attr]
            if frames and not _is_trusted_manager(f"{frames[0].f_globals.get('__name__')}.{frames[0].f_code.co_name}"):
                self._watch(frames)
                if _has_more_to_do(frames[0]):
                    self._note_open(frame, frames[0].f_code.co_name)
            return True
        if function in _STACKS:
            entries = manager._exit_callbacks  # type: ignore[union-attr]
            closing = [entry for entry in entries if self.may_close(frame, entry[1])]
            entries.clear()
            entries.extend(closing)
            return True
        if type(manager) in _LOCKS or (type(manager) in _FILES and (manager.closed or not manager.writable())):  # type: ignore[union-attr]
            return True
        # A subclass of the user's is judged by whose `__exit__` it has.
        owner = function if hasattr(function, "__globals__") else type(manager)
        if manager is not None and _is_trusted_manager(f"{owner.__module__}.{owner.__qualname__}"):  # type: ignore[union-attr]
            return True
        spare_at_exit(manager)
        self._note_open(frame, _name_of(manager, exit))
        return False

    def note_skipped_handler(self, frame: FrameType) -> None:
        """For a frame at the first instruction of an `except` or a `finally`. Only the second is always due."""
        opening = bytecode.instructions_from(frame.f_code, frame.f_lasti)
        first = next(opening)
        before_any_branch = itertools.takewhile(
            lambda each: "JUMP" not in each.opname and "RAISE" not in each.opname, opening
        )
        if first.opname == "POP_TOP" or any(each.opname.startswith("CHECK_E") for each in before_any_branch):
            return
        if self._is_notebook_code(frame):
            name = frame.f_code.co_name
            self._clauses["the cell" if name == "<module>" else f"{name}()"] = None
        else:
            self._libraries[_package_of(frame)] = None

    def _note_open(self, frame: FrameType, name: str) -> None:
        if self._is_notebook_code(frame):
            self._left_open[name] = None
        else:
            self._libraries[_package_of(frame)] = None

    def sentences(self) -> list[str]:
        skipped = [f"the end of `with {name}`" for name in self._left_open]
        skipped += [f"`finally` in {name}" for name in self._clauses]
        skipped += [f"clean-up inside {name}" for name in self._libraries]
        if not skipped:
            return []
        return [f"Not run, to spare newer files: {listed(skipped)}. What that would close or set back stays as it is."]


def _is_within(name: str, prefixes: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _is_trusted_manager(full_name: str) -> bool:
    return _is_within(full_name, _TRUSTED_MANAGERS + _TRUSTED_NAMES)


def _has_more_to_do(generator: FrameType) -> bool:
    """Whether it would call or set anything after its `yield`, besides ending its own `with` blocks."""
    rest = itertools.takewhile(
        lambda each: not each.opname.startswith("RETURN_"),
        bytecode.instructions_from(generator.f_code, generator.f_lasti),
    )
    return any(each.opname.startswith(("STORE_", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")) for each in rest)


def _name_of(manager: Any, exit: Any) -> str:
    if type(manager) in _FILES and type(name := getattr(manager, "name", None)) is str:
        return f"open({os.path.basename(name)!r})"
    if manager is None and not isinstance(exit, MethodType):
        return "ExitStack"  # one of its plain callbacks
    return type(manager).__name__


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def spare_at_exit(value: object) -> None:
    """A TemporaryDirectory that is still open would be deleted when the kernel ends."""
    for reference in weakref.getweakrefs(value):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.atexit = False
