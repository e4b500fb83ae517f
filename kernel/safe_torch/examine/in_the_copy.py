"""Where Python begins in the copy of a failed process. `requests.py` says how it got here.

The copy connects to its examiner and reads one Query. It describes the failure and ends, unless it is to be kept:
then a throwaway copy of it describes the failure, so that a value which cannot be read costs only the answer.
"""

import json
import os
import resource
import signal
import socket
import struct
import traceback
from collections.abc import Callable, Mapping
from ctypes import PYFUNCTYPE, c_void_p, cast, py_object, pythonapi
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from safe_torch.base.collector import pause_for_good
from safe_torch.base.errors import logged
from safe_torch.examine import locks
from safe_torch.examine.requests import Siginfo
from safe_torch.forking import gil, interpreter
from safe_torch.forking.bare import bare_fork

Keep = Callable[[int, list[FrameType]], NoReturn]
_frame_of = PYFUNCTYPE(c_void_p, c_void_p)(("PyThreadState_GetFrame", pythonapi))


class Query(NamedTuple):
    threads: list[int]  # those to blame, and then the one that they were working for
    reads_contents: bool
    measures_sizes: bool


class Keeper(NamedTuple):
    """What a process supplies if copies of it are to be kept."""

    keep: Keep  # gets the descriptor that came with the Query, and the failing thread's frames, innermost first
    variables: Callable[[], Mapping[str, Any]]


keeper: Keeper | None = None


def begin(request: Siginfo) -> None:
    pause_for_good()  # a finaliser could write to a file
    try:
        locks.free_the_rest()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with logged("copying a failed process"):
            _serve(request)
    finally:
        os._exit(1)


def peer_of(connection: socket.socket) -> int:
    return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def _serve(request: Siginfo) -> None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # user code may have set a default
    if connection.connect_ex(b"\0" + request.address) or peer_of(connection) != request.examiner:
        return
    line, links, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    if not line:
        return
    query = Query(*json.loads(line))
    stacks = _stacks_of(query.threads)
    from safe_torch.examine import describer, scopes

    frames = next((stack for stack in stacks.values() if any(map(scopes.is_users, stack))), None)
    frames = frames or next(filter(None, stacks.values()), [])
    if links and keeper and bare_fork(as_sibling=True):
        connection.close()
        signal.alarm(0)
        keeper.keep(links[0], frames)
    variables = keeper.variables() if keeper and query.measures_sizes else None
    describer.run(connection.detach(), stacks, frames, query.reads_contents, variables)


def _stacks_of(threads: list[int]) -> dict[int, list[FrameType]]:
    found = gil.locate()
    assert found
    states = interpreter.states_by_thread(found)
    innermost = {thread: _frame_of(states[thread]) for thread in threads if thread in states}
    return {
        thread: [frame for frame, _ in traceback.walk_stack(cast(address, py_object).value)]
        for thread, address in innermost.items()
        if address  # a native thread may have a state and no frame
    }
