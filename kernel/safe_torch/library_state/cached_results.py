"""The results that `functools.cache` and `lru_cache` hold. Only the garbage collector is shown them."""

import gc
import types
from typing import Any

from safe_torch.variables.reasons import CannotMove

Result = tuple[tuple[Any, ...], dict[str, Any], Any]  # the arguments, the keyword arguments, and what was returned


def results_of(cached: Any) -> list[Result]:
    """The least recently used comes first."""
    # After its type come a key, a result and a type for each entry if it is bounded; then its dictionary, its function,
    # and the plain object that separates the keyword arguments in a key.
    held = gc.get_referents(cached)
    end = max((position for position, part in enumerate(held) if type(part) is object), default=0) - 2
    parameters = cached.cache_parameters()
    if end < 1 or type(held[end]) is not dict or end - 1 != (3 * len(held[end]) if parameters["maxsize"] else 0):
        raise CannotMove("this version of Python does not show them")
    entries = zip(held[1:end:3], held[2:end:3], strict=True) if parameters["maxsize"] else held[end].items()
    return [(*_call_behind(key, held[end + 2], parameters["typed"]), result) for key, result in entries]


def _call_behind(key: Any, separator: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key holds the arguments, then names and values, then their types. A lone number or string is its own key."""
    if type(key) is not tuple:
        return (key,), {}
    count = next((position for position, part in enumerate(key) if part is separator), None)
    if count is None:
        return key[: len(key) // 2] if is_typed else key, {}
    rest = key[count + 1 :]
    named = rest[: (len(rest) - count) // 3 * 2] if is_typed else rest
    return key[:count], dict(zip(named[::2], named[1::2], strict=True))


def fill(cached: Any, results: list[Result]) -> None:
    """A cache cannot be written to, so for each call its function is made to return the result, and do nothing else."""

    def give(*arguments: Any, _cached_result: Any, **options: Any) -> Any:
        return _cached_result

    cached.cache_clear()
    function = getattr(cached.__wrapped__, "__func__", cached.__wrapped__)
    if not results:
        return
    if type(function) is not types.FunctionType or not any(cached.__wrapped__ is it for it in gc.get_referents(cached)):
        raise CannotMove("it is not a Python function")
    own = function.__code__, function.__kwdefaults__
    function.__code__ = give.__code__.replace(co_freevars=function.__code__.co_freevars)
    try:
        for arguments, options, result in results:
            function.__kwdefaults__ = {"_cached_result": result}
            cached(*arguments, **options)
    finally:
        function.__code__, function.__kwdefaults__ = own
