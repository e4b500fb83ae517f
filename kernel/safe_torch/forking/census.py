"""Which Python threads are the user's, and which are plumbing: the program's own, which it starts afresh in a copy."""

import threading
from collections.abc import Callable

from safe_torch.forking import calls, interpreter


class Census:
    """After a fork, looking at a thread's object copies its pages. So that is done only when threads come or go."""

    def __init__(self, is_plumbing: Callable[[threading.Thread], bool]) -> None:
        self._is_plumbing = is_plumbing
        self.users: dict[int, threading.Thread] = {}
        self._plumbing: set[int] = set()
        self._counted: tuple[set[int], int] | None = None

    def take(self) -> tuple[dict[int, threading.Thread], set[int]]:
        """By their ids, and without the calling thread."""
        # A new thread has an id a moment before Python lists it.
        present = calls.other_threads(), len(vars(threading)["_active"])
        if present != self._counted:
            by_id = {thread.native_id: thread for thread in interpreter.python_threads()}
            python = {number: by_id[number] for number in present[0] if number in by_id}
            self._plumbing = {number for number, thread in python.items() if self._is_plumbing(thread)}
            self.users = {number: thread for number, thread in python.items() if number not in self._plumbing}
            self._counted = present
        return self.users, self._plumbing
