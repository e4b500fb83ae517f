"""What waits to be shown with a client's next cell."""

import collections
from collections.abc import Callable
from dataclasses import dataclass

from safe_torch.base.words import counted
from safe_torch.supervisor.front.area import Output

_MOST_KEPT, _MOST_CLIENTS = 20, 100


@dataclass
class _Item:
    unseen: list[Output]  # for the first client that runs a cell; empty once any client has had it
    in_brief: Callable[[], list[str]] | None  # for the others
    owed_to: set[str]  # the clients that had run a cell by then, and have not heard
    # Every reload makes a new client. The first newcomer is told, and the later ones are most likely the same reader.
    is_owed_to_a_newcomer: bool
    number: int


class News:
    def __init__(self) -> None:
        self._items: collections.deque[_Item] = collections.deque(maxlen=_MOST_KEPT)
        self._added = 0
        self._first_seen: dict[str, int] = {}  # how many items there had been when each client first ran a cell

    def add(
        self, unseen: list[Output], in_brief: Callable[[], list[str]] | None = None, told: set[str] | None = None
    ) -> None:
        for client in told or ():
            self._first_seen.setdefault(client, self._added)
        self._items.append(_Item(unseen, in_brief, self._first_seen.keys() - (told or set()), True, self._added))
        self._added += 1

    def take_for(self, client: str) -> list[Output]:
        outputs, briefs = list[Output](), []
        first_seen = self._first_seen.setdefault(client, self._added)
        if len(self._first_seen) > _MOST_CLIENTS:
            del self._first_seen[next(iter(self._first_seen))]
        for item in self._items:
            is_newcomer = first_seen > item.number
            if client in item.owed_to or (is_newcomer and item.is_owed_to_a_newcomer):
                if item.unseen:
                    outputs += item.unseen
                elif item.in_brief:
                    briefs.append(item.in_brief)
                item.unseen = []
                item.owed_to.discard(client)
                item.is_owed_to_a_newcomer &= not is_newcomer
        if not briefs:
            return outputs
        earlier = [f"Before that: {counted(len(briefs) - 1, 'other failure')}."] if len(briefs) > 1 else []
        return [briefs[-1]() + earlier, *outputs]
