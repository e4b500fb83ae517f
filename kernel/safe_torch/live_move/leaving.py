"""In the old process, once its variables have arrived: closes what stayed behind, as the end of a kernel would.

An orderly exit would also run the finalizers and exit handlers of what moved, and remove files that are still in use.
So only what stayed behind is let go of, and the caller then ends the process at once.
"""

import contextlib
import gc
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from safe_torch.library_state.native_state.process import exit_handlers
from safe_torch.protocol.steps import variable_name


def close_what_stays(
    namespace: dict[Any, Any],
    moved: Collection[str],
    finalizers_moved: Collection[int],
    attributes: Iterable[tuple[int, str]],
) -> None:
    """Objects are given by id, as a `SendResult` gives them."""
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        if id(finalizer) in finalizers_moved:
            finalizer.detach()
    staying = [key for key in namespace if variable_name(key) not in moved and not str(key).startswith("__")]
    _run_exit_handlers_of({id(namespace[key]) for key in staying})
    for key in reversed(staying):
        namespace.pop(key, None)
    _clear(list(attributes))
    gc.collect()


def _run_exit_handlers_of(identities: set[int]) -> None:
    """An object that registered its own `close` is kept alive by that."""
    for handler in reversed(exit_handlers()):
        if isinstance(handler, types.MethodType) and id(handler.__self__) in identities:
            with contextlib.suppress(Exception):  # The handler is the user's, and its process is ending.
                handler()


def _clear(attributes: list[tuple[int, str]]) -> None:
    wanted = {identity for identity, _ in attributes}
    holders = {id(value): value for value in gc.get_objects() if id(value) in wanted} if wanted else {}
    for identity, name in attributes:
        if identity in holders:
            with contextlib.suppress(Exception):  # The holder's own `__setattr__` may refuse.
                setattr(holders[identity], name, None)
