"""What reducers share while a namespace is sent."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from safe_torch.variables.gpu.fetching import Fetched
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.parcels import Outbox
from safe_torch.variables.regions import Regions


@dataclass
class Packing:
    namespace: dict[str, Any]
    outbox: Outbox
    regions: Regions
    copies: HostCopies
    fetched: dict[int, Fetched]
    tick: Callable[[], None]
    # The number of the new process's own version of an object, if it has one.
    counterpart_of: Callable[[Any], int | None]
    # Whether the new process has looked into this module, so that all it could offer is known.
    was_surveyed: Callable[[str], bool]
    # Each stands for the receiver's own wherever it appears in a pickle: its `Placement`, the objects of its survey,
    # and its list of what to do once the old process has gone.
    placement: object = field(default_factory=object)
    surveyed: object = field(default_factory=object)
    postponed: object = field(default_factory=object)
    # The ids of containers that the new process finds by their names.
    named_containers: Collection[int] = ()
    old_pid: int = 0
    is_module_state: bool = False
    # For the variable under way: a sentence with {} for the names of variables, and the object that it is about.
    remarks: list[tuple[str, Any]] = field(default_factory=list)
    # For the variable under way: the `weakref.finalize` objects that go with it.
    finalizers: list[Any] = field(default_factory=list)
    kept_alive: list[Any] = field(default_factory=list)
    # By the id of a function's globals, where those belong to no module: the original and what is sent instead.
    private_globals: dict[int, tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=dict)


# Returns what `__reduce__` would, or NotImplemented to leave the object to the usual machinery.
Reducer = Callable[[Packing, Any], Any]
