"""Finds the broken objects that variables hold, and lists what is left over by its path or by a count."""

import contextlib
import os
import pathlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from safe_torch.base import procfs
from safe_torch.base.errors import logged
from safe_torch.base.left_out import LeftOut
from safe_torch.base.objects import Found, is_a, parts_of, walk
from safe_torch.base.words import counted, listed
from safe_torch.worker.descriptors.descriptors import Descriptor, Kind
from safe_torch.worker.fixups import RestoreContext
from safe_torch.worker.losses import kinds

# References for each variable, and seconds in all. The long walk is for when something is known to be broken.
_SHORT_WALK, _LONG_WALK = (1000, 0.15), (100_000, 0.4)
_MOST_HOLDERS, _MOST_NUMBERS = 3, 200
# They lead to much that is not the variable's own.
_HUBS = (("logging", "Manager"), ("IPython", "InteractiveShell"), ("ipykernel.iostream", "OutStream"))
_CLOSED_OR_HALF_MADE = (AttributeError, BufferError, OSError, RuntimeError, TypeError, ValueError)


def name_all(variables: Mapping[str, Any], context: RestoreContext, hubs: Iterable[object]) -> None:
    """Before any thread is revived, which could change what is looked at."""
    search = _Search(context)
    limit, seconds = _LONG_WALK if search.lost or context.objects_broken or search.lost_threads else _SHORT_WALK
    finds = walk(
        variables,
        limit=limit,
        seconds=seconds,
        separately=True,
        skip=hubs,
        closed=search.closed,
        closed_kinds=search.is_closed_kind,
    )
    with logged("looking for what a rollback broke"):
        for find in finds:
            with contextlib.suppress(*_CLOSED_OR_HALF_MADE):
                search.look_at(find)
    context.not_restored[:0] = dict.fromkeys(search.by_variable() + search.left_over(variables))


def memory_notes(variables: Mapping[str, Any], is_current: bool) -> list[str]:
    """For a move from a snapshot: sentences on the data that the snapshot does not have as it was.

    `is_current` says that no code has run since, so that even shared memory is as it was.
    """
    maps, lost, holders = procfs.Maps.of(os.getpid()), LeftOut(), defaultdict[str, dict[str, None]](dict)
    limit, seconds = _LONG_WALK
    has_data: dict[int, bool] = {}  # by class
    with logged("looking for shared memory"):
        for name, item, _ in walk(variables, limit=limit, seconds=seconds, separately=True):
            with contextlib.suppress(*_CLOSED_OR_HALF_MADE):
                if (kind := id(type(item))) not in has_data:
                    has_data[kind] = kinds.has_data(item)
                if has_data[kind]:
                    holders[kinds.lost_data(item, maps, lost).partition(" (")[0]][name] = None
    sentences = {kinds.LEFT_OUT.partition(" (")[0]: "Memory in {} is marked to be left out of forks, and was lost."}
    if not is_current:
        sentences[kinds.SHARED_MEMORY] = "Changes to the pinned or shared memory in {} were not undone."
        sentences[kinds.MAPPED_FILE] = "Changes to the mapped files in {} were not undone."
    return [sentence.format(listed(list(holders[kind]))) for kind, sentence in sentences.items() if holders[kind]]


class _Holder(NamedTuple):
    find: Found
    words: str
    file: str = ""


class _Search:
    def __init__(self, context: RestoreContext) -> None:
        self._context, self._left_out = context, LeftOut()
        self.lost = {entry.number: entry for entry in context.descriptors if _is_lost(entry)}
        self.lost_threads = {id(thread) for thread in context.threads if thread not in context.threads_replaced}
        self._files = {entry.path: entry for entry in self.lost.values() if entry.is_file}
        self._owned = {id(owner): entry for entry in self.lost.values() for owner in entry.owners}
        self.closed = {*context.objects_fixed, *context.objects_broken, *self._owned}
        self._maps = procfs.Maps.of(os.getpid())
        self._traits: dict[int, _Traits] = {}
        self._holders: dict[int, list[_Holder]] = defaultdict(list)  # by the broken thing's id
        self._explained: set[Descriptor] = set()

    def is_closed_kind(self, item: Any) -> bool:
        traits = self._traits_of(item)
        return traits.is_hub or traits.has_descriptor or traits.known_class is not None

    def look_at(self, find: Found) -> None:
        if entry := self._descriptor_of(find):
            self._explained.update(other for other in self.lost.values() if other.path == entry.path)
            self._holders[id(entry)].append(_Holder(find, kinds.descriptor(entry), entry.path if entry.is_file else ""))
        elif words := self._loss_of(find):
            self._holders[id(find.item)].append(_Holder(find, words))

    def _descriptor_of(self, find: Found) -> Descriptor | None:
        item, traits = find.item, self._traits_of(find.item)
        if not self.lost or id(item) in self._owned:
            return self._owned.get(id(item))
        if traits.has_descriptor:
            entry = self.lost.get(kinds.number_of(item))
            return entry if entry and procfs.inode_of(entry.number) in (entry.inode, entry.stand_in) else None
        if traits.paths and self._files:
            paths = (os.path.realpath(each) for each in traits.paths(item) if type(each) in (str, pathlib.PosixPath))
            return next((self._files[path] for path in paths if path in self._files), None)
        return None

    def _loss_of(self, find: Found) -> str:
        item, traits, context = find.item, self._traits_of(find.item), self._context
        if words := context.objects_broken.get(id(item)):
            return words
        if id(item) in context.objects_fixed:
            return ""
        if id(item) in self.lost_threads:
            return "a thread {}" if find.depth else ""
        if known := traits.known_class:
            if (known.is_often_internal and find.depth > 1) or not known.is_affected(item):
                return ""
            if pid := kinds.process_of(item):
                context.children_named.add(pid)
            return known.words
        if traits.is_lock:
            return kinds.held_lock(item) if self.lost_threads and find.depth <= 1 else ""
        return kinds.lost_data(item, self._maps, self._left_out) if traits.has_data else ""

    def _traits_of(self, item: Any) -> "_Traits":
        if (traits := self._traits.get(id(type(item)))) is None:
            traits = self._traits[id(type(item))] = _Traits(item)
        return traits

    def by_variable(self) -> list[str]:
        """Each broken thing under the few variables nearest to it.

        A variable is named for each file and each kind of loss, since a mild one must not hide one that is fatal.
        """
        nearest = [each for holders in self._holders.values() for each in sorted(holders, key=_depth)[:_MOST_HOLDERS]]
        lines: dict[tuple[str, str], str] = {}
        for find, words, path in sorted(nearest, key=_depth):
            lines.setdefault((find.root, path or words), words.replace("{}", _place(find), 1))
        return list(lines.values())

    def left_over(self, variables: Mapping[str, Any]) -> list[str]:
        entries = [entry for entry in self.lost.values() if entry not in self._explained and not entry.original]
        lines = [
            kinds.descriptor(entry, is_named_by_path=True).replace("{}", entry.short_path, 1)
            for entry in entries
            if entry.path.startswith("/")
        ]
        nameless = [entry for entry in entries if not entry.path.startswith("/")]
        numbers = _numbers_in(variables) if nameless else {}
        for entry in nameless:
            # A number that is equal to a descriptor's may be anything, so the variable is only a hint.
            if variable := numbers.get(entry.number):
                lines.append(kinds.descriptor(entry).replace("{}", f"number {entry.number} (perhaps {variable})", 1))
        unnamed = [entry for entry in nameless if entry.number not in numbers]
        if sockets := [entry for entry in unnamed if entry.socket and entry.socket.is_network]:
            lines.append(f"{counted(len(sockets), 'network socket')} held by libraries")
        if any(entry.kind is Kind.WATCHES for entry in unnamed):
            lines.append("a library's watch on files")
        return lines  # libraries' own pipes are too many to mention


class _Traits:
    """What is to be asked of an object, worked out once for its class."""

    def __init__(self, item: Any) -> None:
        self.known_class = kinds.class_of(item)
        self.has_descriptor, self.has_data = kinds.has_descriptor(item), kinds.has_data(item)
        self.paths = kinds.way_to_paths(item)
        self.is_lock = is_a(item, "_thread", "LockType") or is_a(item, "_thread", "RLock")
        self.is_hub = any(is_a(item, *names) for names in _HUBS)


def _numbers_in(variables: Mapping[str, Any]) -> dict[int, str]:
    """The integers that are variables, or their attributes or first elements."""
    found = {value: name for name, value in reversed(list(variables.items())) if type(value) is int}
    for name, value in variables.items():
        for part in islice(parts_of(value), _MOST_NUMBERS):
            if type(part) is int:
                found.setdefault(part, name)
    return found


def _is_lost(entry: Descriptor) -> bool:
    if entry.is_dispensable:
        return False
    if entry.is_dead:
        return entry.is_still_dead
    return bool(entry.refusal or entry.lost_lock)


def _depth(holder: _Holder) -> int:
    return holder.find.depth


def _place(find: Found) -> str:
    return find.root if find.depth == 0 else f"in {find.root}"
