"""A child that is a new process. It is sent the call, the globals that this uses, and what else shapes a result."""

import contextlib
import functools
import importlib.machinery
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safe_torch.library_state.native_state import pytorch
from safe_torch.rerun import in_child, output, random_states
from safe_torch.rerun.in_child import Ends, Function
from safe_torch.variables.load import load
from safe_torch.variables.reasons import CannotMove
from safe_torch.variables.save import save

_CALL, _CHANGES = "the call", "the changes"
_START = """
def start():
    import sys
    del globals()["start"]
    sys.path[:] = sys.argv[2:]
    from safe_torch.rerun import fresh
    fresh.main(int(sys.argv[1]))
start()
"""
_TORCH_SETTINGS = {
    each.name: each for each in pytorch.SETTINGS if each.name not in ("torch's random state", "torch's seed for CUDA")
}


@dataclass
class _Caller:
    ends: Ends
    arguments: list[str]
    has_shell: bool
    cells: dict[str, Any]  # linecache's entries that no file backs
    random_states: random_states.States | None
    torch_settings: bytes  # pickled apart, since loading them imports torch


def write_order(
    file: io.BufferedWriter,
    function: Function,
    changes: Function | None,
    ends: Ends,
    states: random_states.States | None,
) -> list[str]:
    """Returns the command that carries it out. It raises TypeError if something cannot be sent."""
    cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    pickle.dump(_Caller(ends, sys.argv, output.shell() is not None, cells, states, _torch_settings()), file)
    for name, value in ((_CHANGES, changes), (_CALL, function)):
        for lost, reason in save({name: value}, file, with_globals=True).lost.items():
            what = "the function or one of its arguments" if lost == _CALL else f"`{lost}`"
            raise TypeError(f"With fresh=True, {what} must be sent to a new process, and cannot be: {reason}.")
    file.flush()
    return [sys.executable, "-c", _START, str(file.fileno()), *map(str, sys.path)]


def _torch_settings() -> bytes:
    values = {}
    for name, setting in _TORCH_SETTINGS.items():
        with contextlib.suppress(CannotMove):  # a process group, say, which the call will find missing
            values[name] = setting.current()
    return pickle.dumps(values)


def main(descriptor: int) -> None:
    with in_child.never_returning(), open(descriptor, "rb") as source:
        source.seek(0)
        caller: _Caller = pickle.load(source)
        in_child.guard(caller.ends)
        sys.argv[:] = caller.arguments
        linecache.cache.update(caller.cells)
        output.redirect(caller.ends.streams)
        if caller.has_shell:
            output.start_shell()
        in_child.serve(functools.partial(_prepare, caller, source), caller.ends, caller.random_states, is_fresh=True)


def _prepare(caller: _Caller, source: io.BufferedReader) -> Function:
    if changes := _received(source, _CHANGES):
        changes()
    function: Function = _received(source, _CALL)
    source.close()
    _when_imported("torch", functools.partial(_set_torch_settings, caller.torch_settings))
    for package in ("random", "numpy.random", "torch"):
        states = {name: state for name, state in (caller.random_states or {}).items() if name.startswith(package)}
        _when_imported(package, functools.partial(random_states.write, states, may_start_cuda=True))
    return function


def _received(source: io.BufferedReader, name: str) -> Any:
    namespace = vars(sys.modules["__main__"])
    for lost, reason in load(source, namespace).lost.items():
        what = "the function or one of its arguments" if lost == _CALL else f"`{lost}`"
        raise TypeError(f"With fresh=True, {what} did not arrive in the new process: {reason}.")
    return namespace.pop(name)


def _set_torch_settings(pickled: bytes) -> None:
    for name, value in pickle.loads(pickled).items():
        if value is not None:
            _TORCH_SETTINGS[name].restore(value)


def _when_imported(name: str, action: Callable[[], None]) -> None:
    """Now, or when the call imports it. A library that the call does not use is never loaded."""
    if name in sys.modules:
        action()
    else:
        _ACTIONS.setdefault(name, []).append(action)
        if _ActsOnImport not in sys.meta_path:
            sys.meta_path.insert(0, _ActsOnImport)


_ACTIONS: dict[str, list[Callable[[], None]]] = {}


class _ActsOnImport:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _ACTIONS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                for action in _ACTIONS.pop(name, ()):
                    action()

            spec.loader.exec_module = execute_and_act
        return spec
