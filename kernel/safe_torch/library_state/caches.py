"""What is worked out once holds for one move. The process that received it may later send, with all of it changed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = []


def for_this_move(function: _Function) -> _Function:
    cached = functools.cache(function)
    _clearers.append(cached.cache_clear)
    return cast(_Function, cached)


def table_for_this_move() -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    _clearers.append(table.clear)
    return table


def clear() -> None:
    for clear_one in _clearers:
        clear_one()
