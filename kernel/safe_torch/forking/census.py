"""Which Python threads are the user's, and which the kernel's."""

import threading

from safe_torch.forking import calls, interpreter
from safe_torch.worker.kernel import internals


class Census:
    """After a fork, looking at a thread's object copies its pages. So that is done only when threads come or go."""

    def __init__(self) -> None:
        self.users: dict[int, threading.Thread] = {}
        self._kernels: set[int] = set()
        self._counted: tuple[set[int], int] | None = None

    def take(self) -> tuple[dict[int, threading.Thread], set[int]]:
        """By their ids, and without the main thread."""
        # A new thread has an id a moment before Python lists it.
        present = calls.other_threads(), len(vars(threading)["_active"])
        if present != self._counted:
            by_id = {thread.native_id: thread for thread in interpreter.python_threads()}
            python = {number: by_id[number] for number in present[0] if number in by_id}
            self._kernels = {number for number, thread in python.items() if internals.is_kernel_thread(thread)}
            self.users = {number: thread for number, thread in python.items() if number not in self._kernels}
            self._counted = present
        return self.users, self._kernels
