"""Ends the wait for a task that a multiprocessing.Pool has lost.

A Pool replaces a dead worker, but cannot know which task it had, and so waits for that result for ever. Here each
worker notes its task in memory that it shares with the pool's process, where the note outlives even SIGKILL. The pool
then fails that one task, as if it had raised, and all others go on.
"""

import ctypes
import functools
import itertools
import multiprocessing.pool
import os
from typing import Any

from safe_torch.base.linux import libc
from safe_torch.evidence.endings import status_in_words

_SLOTS = 1 << 16  # by process id; only pages that are used take memory
_PRIVATE_KEY, _REMOVE = 0, 0
_INTEGERS = ("BININT", "LONG")


class _Note(ctypes.Structure):
    _fields_ = (("process", ctypes.c_int64), ("job", ctypes.c_int64), ("part", ctypes.c_int64))


def follow_tasks(segment: int | None = None) -> int | None:
    """In this process and its forks. Returns the shared memory's id, which a spawned child passes back in.

    System V's kind takes no descriptor and no file, and goes with the last process that has it.
    """
    if segment is None:
        segment = libc.shmget(_PRIVATE_KEY, ctypes.c_size_t(ctypes.sizeof(_Note) * _SLOTS), 0o600)
    address = ctypes.CFUNCTYPE(*[ctypes.c_long] * 4)(("shmat", libc))(segment, 0, 0)
    libc.shmctl(segment, _REMOVE, None)
    if address == -1:
        return None
    notes = (_Note * _SLOTS).from_address(address)
    module: Any = multiprocessing.pool
    work, maintain = module.worker, module.Pool._maintain_pool

    @functools.wraps(work)
    def worker(tasks: Any, results: Any, *rest: Any, **keywords: Any) -> Any:
        if hasattr(tasks, "_writer"):  # not a ThreadPool's
            _note_each_task(notes[os.getpid() % _SLOTS], tasks, results)
        return work(tasks, results, *rest, **keywords)

    @functools.wraps(maintain)
    def maintain_pool(
        context: Any, kind: Any, size: int, workers: list[Any], tasks: Any, results: Any, *rest: Any
    ) -> None:
        before = list(workers) if hasattr(tasks, "_writer") else []
        maintain(context, kind, size, workers, tasks, results, *rest)
        for dead in set(before) - set(workers):
            if (note := notes[dead.pid % _SLOTS]).process == dead.pid:
                note.process = 0
                error = multiprocessing.ProcessError(
                    f"a pool worker was running this task when {status_in_words(dead.exitcode)}"
                )
                results.put((note.job, note.part, (False, error)))

    module.worker, module.Pool._maintain_pool = worker, staticmethod(maintain_pool)
    return segment


def _note_each_task(note: _Note, tasks: Any, results: Any) -> None:
    import pickletools  # slow to import, and only a pool's workers need it

    receive, put, pid = tasks._reader.recv_bytes, results.put, os.getpid()
    note.process = 0  # an earlier process may have had this id

    def receive_and_note() -> bytes:
        """Before the task is unpickled, which can be what ends the worker. It begins with its two numbers."""
        pickled = receive()
        numbers = (number for code, number, _ in pickletools.genops(pickled) if code.name.startswith(_INTEGERS))
        if first_two := list(itertools.islice(numbers, 2)):  # else it is the order to stop
            note.job, note.part, note.process = *first_two, pid
        return pickled

    def put_and_forget(result: Any) -> None:
        put(result)
        note.process = 0

    tasks._reader.recv_bytes, results.put = receive_and_note, put_and_forget
