"""What a fixup is, and what it has to work with."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self

from safe_torch.forking.reviving import Revival
from safe_torch.worker.descriptors.descriptors import Descriptor

LOST_WITH_THE_WORKER = "the kernel was rolled back while this task was unfinished"


@dataclass
class RestoreContext:
    descriptors: list[Descriptor]
    threads: list[threading.Thread]  # the user's Python threads that will not run again
    stacks: dict[threading.Thread, list[FrameType]]  # of each of the user's Python threads
    has_lost_native_threads: bool
    touched_comms: list[str]  # comms that either side used after the snapshot
    is_rescue: bool = False
    afterwards: list[Callable[[], object]] = field(default_factory=list)  # to run once threads and sockets are back
    not_restored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files_set_back: list[str] = field(default_factory=list)
    children_to_end: set[int] = field(default_factory=set)
    children_named: set[int] = field(default_factory=set)
    objects_broken: dict[int, str] = field(default_factory=dict)  # said only if a variable holds it; {} is its name
    # What a fixup has made good, and the report should not call lost:
    threads_replaced: set[threading.Thread | None] = field(default_factory=set)  # these are not revived
    objects_fixed: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, descriptors: list[Descriptor], revival: Revival, touched_comms: list[str]) -> Self:
        return cls(descriptors, revival.lost, revival.stacks, revival.has_lost_native_threads, touched_comms)

    def retire(self, processes: Iterable[Any], queues: Iterable[Any]) -> None:
        """multiprocessing workers and queues that were the dead worker's. Nothing else would close their pipes."""
        for process in processes:
            self.children_to_end.add(process.pid)
            _finalize(process._popen)
        for queue in queues:
            self.threads_replaced.add(getattr(queue, "_thread", None))
            for end in filter(None, (getattr(queue, name, None) for name in ("_reader", "_writer"))):
                end.close()


def _finalize(owner: object) -> None:
    """multiprocessing's finalizers run only in the process that made them, and not every owner keeps its own."""
    from multiprocessing.util import Finalize  # not at start-up: it registers an exit handler

    for reference in weakref.getweakrefs(owner):
        if isinstance(finalizer := reference.__callback__, Finalize):
            vars(finalizer)["_pid"] = os.getpid()
            finalizer()


@dataclass(frozen=True)
class Fixup:
    """Makes one library work again in a promoted snapshot. Each function is given the library's module.

    `repair` runs before any other thread does. What needs one, or the kernel's sockets, goes in `afterwards`.
    """

    module: str  # the fixup applies only if this was imported
    repair: Callable[[Any, Any, RestoreContext], None]  # also given what `remember` returned
    remember: Callable[[Any], Any] = lambda module: None  # runs in the live worker: quick, and changes nothing
    keep_descriptors: Callable[[Any], Iterable[int | None]] = lambda module: ()
    before_a_move: bool = False  # runs in a copy that only sends the variables, too
