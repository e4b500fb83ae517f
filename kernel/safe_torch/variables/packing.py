"""What reducers share while variables are saved."""

import builtins
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from safe_torch.variables import rebuild
from safe_torch.variables.gpu.devices import Devices
from safe_torch.variables.regions import Regions
from safe_torch.variables.stream import Outbox, Recipe

if TYPE_CHECKING:
    from safe_torch.variables.gpu.fetching import Fetched
    from safe_torch.variables.gpu.host_copies import HostCopies

# Returns what `__reduce__` would, or NotImplemented to leave the object to the usual machinery.
Reducer = Callable[["Packing", Any], Any]


@dataclass
class Peer:
    """What is known of the process that will load. Only a live move knows anything."""

    # Asked first, about every object.
    reduce: Reducer = lambda packing, value: NotImplemented
    # The number of its own version of an object, if it has one.
    counterpart_of: Callable[[Any], int | None] = lambda value: None
    # Whether it has looked into this module, so that all it could offer is known.
    was_surveyed: Callable[[str], bool] = lambda module: False
    # The ids of containers that it finds by their names.
    named_containers: Collection[int] = ()
    # The process whose place it takes, with the duty to clean up after what moves. 0 if that one lives on.
    replaces: int = 0


@dataclass
class Packing:
    """Stands for the loader's `Unpacking` wherever it appears in a pickle."""

    namespace: dict[str, Any]
    outbox: Outbox
    regions: Regions
    tick: Callable[[], None]
    peer: Peer
    devices: Devices
    # The data of a device storage comes from its host copy if there are `copies`, and otherwise from `read_device`.
    copies: "HostCopies | None" = None
    read_device: Callable[[Any], bytes | memoryview] | None = None
    fetched: "Mapping[int, Fetched]" = field(default_factory=dict)
    # The ids of the classes that are variables in their own right.
    class_variables: Collection[int] = ()
    is_module_state: bool = False
    # For the item under way: a sentence with {} for the names of variables, and the object that it is about.
    remarks: list[tuple[str, Any]] = field(default_factory=list)
    # The notebook's functions that have been pickled.
    functions: list[Any] = field(default_factory=list)
    # By the id of a function's globals, where those belong to no module: the original and what is sent instead.
    private_globals: dict[int, tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=dict)
    # What reducers have worked out, under keys of their own. It ends with the save, as a cache must.
    worked_out: dict[Any, Any] = field(default_factory=dict)

    def as_buffer(self, library: str, recipe: Recipe, contents: bytes | memoryview = b"") -> Recipe:
        """Sends it beside the pickle, and returns the reduction that refers to it."""
        return rebuild.buffer, (self, self.outbox.post(library, recipe, contents))


def stand_ins(namespace: dict[Any, Any], context: object) -> list[Any]:
    """Never sent: each end starts its memo with its own. The order is part of `rebuild.FORMAT`."""
    return [namespace, context, vars(builtins), sys.modules, sys.path]
