"""The global random states of Python, numpy and torch, which go into a call and come back from it."""

import contextlib
import ctypes
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

States = dict[str, Any]  # by module, as plain data


class _Generator(NamedTuple):
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


def _byte_tensor(data: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _bytes_of(tensor: Any) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.numel())


def _cuda_states(cuda: Any) -> list[bytes] | None:
    with contextlib.suppress(RuntimeError):  # after an error on the device
        if cuda.is_initialized():
            return [_bytes_of(generator.get_state()) for generator in cuda.default_generators]
    return None


def _set_cuda_states(cuda: Any, states: list[bytes]) -> None:
    cuda.set_rng_state_all([_byte_tensor(state) for state in states[: cuda.device_count()]])


_GENERATORS = {
    "random": _Generator(lambda m: m.getstate(), lambda m, state: m.setstate(state), lambda m, seed: m.seed(seed)),
    "numpy.random": _Generator(
        lambda m: pickle.dumps(m.get_state(legacy=False)),
        lambda m, state: _set_numpy_state(m, pickle.loads(state)),
        lambda m, seed: m.seed(seed),
    ),
    "torch": _Generator(
        lambda m: _bytes_of(m.get_rng_state()),
        lambda m, state: m.set_rng_state(_byte_tensor(state)),
        lambda m, seed: m.manual_seed(seed),
    ),
    "torch.cuda": _Generator(_cuda_states, _set_cuda_states, lambda m, seed: None),  # torch's seed is for both
}
_turn = threading.Lock()


def _set_numpy_state(module: Any, state: dict[str, Any]) -> None:
    if module.get_state(legacy=False)["bit_generator"] != state["bit_generator"]:
        module.set_bit_generator(getattr(module, state["bit_generator"])())
    module.set_state(state)


def _free_the_turn() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_free_the_turn)


@contextlib.contextmanager
def lent() -> Iterator[States | None]:
    """None while another thread's call has them: the two would draw the same numbers."""
    turn = _turn
    if not turn.acquire(blocking=False):
        yield None
        return
    try:
        yield read()
    finally:
        turn.release()


def read() -> States:
    modules = {name: sys.modules.get(name) for name in _GENERATORS}
    # Another thread may be in the middle of importing it.
    ready = {name: m for name, m in modules.items() if m and not getattr(m.__spec__, "_initializing", False)}
    return {name: state for name, module in ready.items() if (state := _GENERATORS[name].get(module)) is not None}


def write(states: States, may_start_cuda: bool = False) -> None:
    for name, state in states.items():
        if not (module := sys.modules.get(name)):
            continue
        if name == "torch.cuda" and not (may_start_cuda or module.is_initialized()):
            # Until CUDA starts torch would keep every state that it is given, and then apply an earlier seed over them.
            module.manual_seed_all(zlib.crc32(b"".join(state)))
        else:
            _GENERATORS[name].set(module, state)


def changed_since(states: States | None) -> States:
    return {} if states is None else {name: state for name, state in read().items() if state != states.get(name)}


def begin_forked(states: States | None) -> None:
    if states is not None:
        write({name: state for name, state in states.items() if name == "random"})  # its fork hook seeds it afresh
        return
    for name, generator in _GENERATORS.items():
        if module := sys.modules.get(name):
            generator.seed(module, int.from_bytes(os.urandom(4)))
