"""Which device storages each variable holds, and which of them a budget is best spent on."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safe_torch.base.objects import Ancestry, is_a, walk
from safe_torch.variables.gpu.devices import Devices
from safe_torch.variables.memory import storage_of
from safe_torch.variables.origins import globals_of_the_users_modules
from safe_torch.variables.reasons import error_in_words

_SMALL_BYTES = 64 << 10


@dataclass
class Inventory:
    """Storages are known by the address of torch's record of them."""

    storages: dict[int, Any] = field(default_factory=dict)
    by_variable: defaultdict[Hashable, set[int]] = field(default_factory=lambda: defaultdict(set))
    trainable: set[int] = field(default_factory=set)
    on_the_host: set[int] = field(default_factory=set)  # pinned or shared
    streams: list[Any] = field(default_factory=list)
    # Variables that hold a tensor which would not even show its storage, with the reason.
    unreadable: dict[Hashable, str] = field(default_factory=dict)

    def size_of(self, keys: Iterable[int]) -> int:
        return sum(self.storages[key].nbytes() for key in keys)

    def likely_to_change(self, keys: set[int]) -> set[int]:
        return {key for key in keys if key in self.trainable or self.storages[key].nbytes() <= _SMALL_BYTES}


def take_inventory(variables: Mapping[Any, Any], devices: Devices, limit: float, seconds: float) -> Inventory:
    """What the user's own modules hold counts too, because a move carries it."""
    roots = {**globals_of_the_users_modules(), **variables}
    inventory, ancestry = Inventory(), Ancestry()
    keys: dict[int, int] = {}
    failures: dict[int, str] = {}
    for _, value, _ in walk(roots, limit=limit, seconds=seconds, on_reference=ancestry.note):
        try:
            storage = storage_of(value)
            if storage is not None and (devices.device_of(storage) or devices.is_shared_with_copies(storage)):
                if not devices.device_of(storage):
                    inventory.on_the_host.add(storage._cdata)
                inventory.storages[storage._cdata] = storage
                keys[id(value)] = storage._cdata
                inventory.trainable |= _trainable_storages(value, storage)
            elif is_a(value, "torch", "Stream") and value.device.type != "cpu":
                inventory.streams.append(value)
        except Exception as error:  # the tensor's own trouble, which is reported
            failures[id(value)] = error_in_words(error)
    for name, held in ancestry.holdings(roots, [*keys, *failures]).items():
        inventory.by_variable[name] = {keys[identity] for identity in held if identity in keys}
        inventory.unreadable.update((name, failures[identity]) for identity in held & failures.keys())
    return inventory


def _trainable_storages(tensor: Any, storage: Any) -> set[int]:
    tensor_type = sys.modules["torch"].Tensor
    if not (tensor_type.requires_grad.__get__(tensor) and tensor_type.is_leaf.__get__(tensor)):
        return set()
    gradient = storage_of(tensor_type.grad.__get__(tensor))
    return {storage._cdata} if gradient is None else {storage._cdata, gradient._cdata}


def choose(inventory: Inventory, names: Iterable[Hashable], budget: int, seen_to_change: set[int]) -> list[set[int]]:
    """Groups of storages to copy, in order. Each is of use only when all of it has been copied.

    Whole variables come first, the smallest first, so that one huge data set does not crowd out a model. Of the others,
    only the part that changes is worth a copy: the rest can be fetched after a crash.
    """
    by_size = sorted((inventory.by_variable[name] for name in names), key=inventory.size_of)
    changing = [inventory.likely_to_change(keys) | (keys & seen_to_change) for keys in by_size]
    groups: list[set[int]] = []
    chosen: set[int] = set()
    for keys in (*by_size, *changing):
        extra = keys - chosen
        if extra and inventory.size_of(extra) <= budget:
            budget -= inventory.size_of(extra)
            chosen |= extra
            groups.append(extra)
    return groups
