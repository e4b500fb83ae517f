"""The private names of ipykernel and IPython, and every difference between their versions.

ipykernel 6 reads requests on the main loop, and has no subshells. ipykernel 7 reads them on a thread of their own.
`unknown_layout` says whether the names that a rollback needs are still there.
"""

import asyncio
import atexit
import contextlib
import ctypes
import functools
import importlib.util
import inspect
import itertools
import operator
import re
import signal
import sqlite3
import sys
import threading
import time
import types
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import ipykernel.compiler
import ipykernel.debugger
import ipykernel.zmqshell
import zmq
from ipykernel.iostream import OutStream
from zmq.eventloop.zmqstream import ZMQStream

HAS_SUBSHELLS = importlib.util.find_spec("ipykernel.subshell_manager") is not None
_REQUESTS = "shell_channel_thread.manager._shell_channel_to_main.to_stream" if HAS_SUBSHELLS else "kernel.shell_stream"
_THREADS = ("control_thread", "shell_channel_thread") if HAS_SUBSHELLS else ("control_thread",)
_KERNEL_TASKS = ("shell_main", "run_in_context", "dispatch_queue", "_dispatch")
_NEEDED_FOR_PROMOTION = (
    "context._sockets",
    "kernel._abort_queues",
    "kernel._aborting",
    "kernel._stderr",
    "kernel._stdout",
    "shell_channel_thread.manager._cache" if HAS_SUBSHELLS else "kernel.msg_queue",
    _REQUESTS,
    "shell.history_manager.db_input_cache_lock",
)
_AUTOSAVE = "safe_torch.worker.saving"
_NUMBERED = re.compile(r"_i?\d+")
_HISTORY_DELAY = 0.25

Dispatch = Callable[..., Awaitable[None]]


def unknown_layout(app: Any) -> str:
    """The first name that promotion needs and this ipykernel lacks, or ""."""
    for name in _NEEDED_FOR_PROMOTION:
        try:
            operator.attrgetter(name)(app)
        except AttributeError:
            return name
    return ""


def adapt(kernel: Any, around_dispatch: Callable[..., Awaitable[None]]) -> None:
    """`around_dispatch` gets the kernel's own, which takes the frames and a subshell's id."""
    own = kernel.dispatch_shell
    dispatch = own if HAS_SUBSHELLS else lambda frames, _: own(frames)
    kernel.dispatch_shell = functools.partial(around_dispatch, dispatch)
    kernel._execute_sleep = 0  # it lets output overtake the reply; the journal keeps their order
    if not HAS_SUBSHELLS and not kernel.stop_on_error_timeout:
        kernel._abort_queues = functools.partial(_abort_only_the_queued, kernel)


def _abort_only_the_queued(kernel: Any) -> None:
    """Early releases of 6.29 go on aborting until the loop's next turn, which comes after the snapshot."""

    async def stop_aborting() -> None:
        kernel._aborting = False

    kernel._aborting = True
    kernel.shell_stream.flush()
    kernel.schedule_dispatch(stop_aborting)


def without_encryption(app: Any) -> dict[str, None]:
    """The settings to override for sockets that only the supervisor can reach."""
    return {"curve_secretkey": None} if hasattr(app, "curve_secretkey") else {}


def wrap_commands(around: Callable[[Callable[[str], int], str], int]) -> None:
    """Below shell.system, which finds the variables in a `!command` by counting frames."""
    module = vars(ipykernel.zmqshell)
    if "system" in module:
        module["system"] = functools.partial(around, module["system"])


def cell_numbers(shell: Any) -> dict[str, int]:
    """By file name. It is how tracebacks come to say "Cell In[N]"."""
    return shell.compile._filename_map


class _Names:
    """The keys of a namespace, less IPython's `_i12` and `_12`, found without a look at those that were seen before.

    They grow with every cell, and after a fork each look copies a page, for the reference count. A dict keeps its
    order, so all that is new lies after the last `_i12` that was seen.
    """

    def __init__(self) -> None:
        self._seen: tuple[list[Any], object] = [], object()  # replaced whole, since subshells come here too

    def of(self, shell: Any) -> list[Any]:
        namespace, hidden, (names, last_input) = shell.user_ns, shell.user_ns_hidden, self._seen
        new = list(itertools.takewhile(functools.partial(operator.is_not, last_input), reversed(namespace)))
        known = dict.fromkeys(filter(namespace.__contains__, names))
        for key in reversed(new):
            if not (key in hidden and isinstance(key, str) and _NUMBERED.fullmatch(key)):
                known[key] = None
            elif key.startswith("_i"):
                last_input = key
        self._seen = list(known), last_input
        return list(known)


_names = _Names()


def namespace_without_history(shell: Any) -> dict[Any, Any]:
    """For what runs after every cell, whose cost must not grow with the number of cells."""
    get, missing = shell.user_ns.get, object()
    return {key: value for key in _names.of(shell) if (value := get(key, missing)) is not missing}


def forget_outputs(shell: Any) -> None:
    """IPython's own references to results and to the last exception."""
    shell.displayhook.flush()
    shell.user_ns_hidden.clear()
    shell.last_execution_result = shell.InteractiveTB.tb = None
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)


def pin_cell_folder(folder: str) -> None:
    """Cell file names hold the process id. Front ends cache it for breakpoints, so it must outlast the worker."""
    for module in (ipykernel.compiler, ipykernel.debugger):
        vars(module)["get_tmp_directory"] = lambda: folder


def abort_queued_cells(kernel: Any) -> None:
    kernel._abort_queues(*([None] if HAS_SUBSHELLS else []))


@contextlib.contextmanager
def errors_unnoticed(shell: Any) -> Iterator[None]:
    """A cell that fails shows no traceback, starts no debugger and aborts no queued cell."""
    silenced = ((shell, "showtraceback"), (shell.kernel, "_abort_queues"))
    own = [vars(owner).get(name) for owner, name in silenced]
    for owner, name in silenced:
        setattr(owner, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for (owner, name), method in zip(silenced, own, strict=True):
            delattr(owner, name)
            if method:
                setattr(owner, name, method)


def is_kernel_thread(thread: threading.Thread) -> bool:
    is_subshell = thread.name.startswith("subshell-")
    return is_subshell or getattr(thread, "pydev_do_not_trace", False) or thread.name == "IPythonHistorySavingThread"


def changing_descriptors(app: Any) -> set[int]:
    """The kernel's descriptors that come and go, with subshells for one."""
    found = set()
    for socket in list(app.context._sockets):
        with contextlib.suppress(zmq.ZMQError):
            found.add(socket.getsockopt(zmq.FD))
    for subshell in list(app.shell_channel_thread.manager._cache.values() if HAS_SUBSHELLS else ()):
        found |= loop_descriptors(subshell.io_loop.asyncio_loop)
    return found


def loop_descriptors(loop: Any) -> set[int]:
    parts = (getattr(loop, name, None) for name in ("_ssock", "_csock", "_selector"))
    return {part.fileno() for part in parts if hasattr(part, "fileno")}  # type: ignore[union-attr]


def wake_on_signals(loop: Any) -> None:
    """ipykernel's SIGINT handler cancels an awaiting cell with a callback, which a sleeping loop would not run."""
    signal.set_wakeup_fd(loop._csock.fileno(), warn_on_full_buffer=False)


def after_signal_handlers(loop: Any, notify: Callable[[], None]) -> None:
    """The loop is woken with the number of each signal that had a Python handler, and otherwise with a zero."""
    process, routine = loop._process_self_data, bytes([0, signal.SIGINT, signal.SIGCHLD])

    def notify_and_process(numbers: bytes) -> None:
        if numbers.strip(routine):
            notify()
        process(numbers)

    loop._process_self_data = notify_and_process


def has_background_work(loop: Any, users_descriptors: list[int]) -> bool:
    """Whether timers, tasks or connections of the user's can change variables between cells."""
    tasks = (task for task in asyncio.all_tasks(loop) if not is_kernel_task(task))
    is_listening = any(number in loop._selector.get_map() for number in users_descriptors)
    return is_listening or any(_users_timers(loop)) or any(tasks)


def _users_timers(loop: Any) -> list[Any]:
    pending = (timer for timer in loop._scheduled if not timer.cancelled())
    return [each for each in pending if not str(getattr(each._callback, "__module__", "")).startswith(_AUTOSAVE)]


def is_kernel_task(task: asyncio.Task[Any]) -> bool:
    code = getattr(task.get_coro(), "cr_code", None)
    return code is not None and code.co_name in _KERNEL_TASKS


def cancel_background_work(loop: Any) -> int:
    work = _users_timers(loop)
    work += [task for task in asyncio.all_tasks(loop) if not is_kernel_task(task)]
    for item in work:
        item.cancel()
    return len(work)


def batch_history_writes(shell: Any) -> None:
    """A fork has to wait for a commit to end, and in Run All every cell would be committing."""
    history = shell.history_manager
    write = history.writeout_cache

    def write_a_little_later(conn: Any = None) -> None:
        saver, deadline = history.save_thread, time.monotonic() + _HISTORY_DELAY
        if saver and saver.ident == threading.get_ident():
            while not _is_stopping(saver) and history.save_flag.wait(max(deadline - time.monotonic(), 0)):
                history.save_flag.clear()
            if _is_stopping(saver):
                history.save_flag.set()
        write(conn)

    history.writeout_cache = write_a_little_later


def _is_stopping(saver: Any) -> bool:
    return bool(getattr(saver, "_stop_now", False) or getattr(saver, "stop_now", False))  # IPython 9, and 8


@contextlib.contextmanager
def history_at_rest(shell: Any) -> Iterator[None]:
    """A fork in the middle of an SQLite call would leave the snapshot's database locked."""
    history = shell.history_manager
    while (saver := history.save_thread) and saver.is_alive() and not vars(saver).get("db"):  # it is still connecting
        time.sleep(0.001)
    with history.db_input_cache_lock, history.db_output_cache_lock:
        yield


def record_missed_cells(shell: Any, cells: Sequence[tuple[int, str]], next_count: int) -> None:
    """Keeps In[N] at index N."""
    history, sources = shell.history_manager, dict(cells)
    for count in range(len(history.input_hist_raw), next_count):
        history.input_hist_raw.append(sources.get(count, ""))
        history.input_hist_parsed.append(sources.get(count, ""))
    shell.execution_count = next_count


def resume_history(shell: Any, cells: Sequence[tuple[int, str]]) -> None:
    """In a promoted snapshot. The dead worker may or may not have saved the latest cells."""
    history = shell.history_manager
    if saver := history.save_thread:
        atexit.unregister(saver.stop)
        saver._stopped = True
        with contextlib.suppress(sqlite3.Error, AttributeError):
            saver.db.close()
        if "save_flag" not in vars(saver):  # in IPython 8 it outlives the thread, which may have died holding it
            history.save_flag = threading.Event()
        history.save_thread = type(saver)(history)
        history.save_thread.start()
    rows = [(history.session_number, *row) for row in (*history.db_input_cache, *((n, c, c) for n, c in cells))]
    history.db_input_cache, history.db_output_cache = [], []
    with contextlib.suppress(sqlite3.Error), history.db:
        history.db.executemany("INSERT OR IGNORE INTO history VALUES (?, ?, ?, ?)", rows)


def create_subshells(app: Any, identifiers: Sequence[str]) -> None:
    """Under their old ids, which front ends have cached."""
    if not identifiers:
        return
    manager, module = app.shell_channel_thread.manager, vars(sys.modules["ipykernel.subshell_manager"])
    real_uuid = module["uuid"]
    module["uuid"] = types.SimpleNamespace(uuid4=iter(identifiers).__next__)
    try:
        for _ in identifiers:
            manager.control_to_shell_channel.from_socket.send_json({"type": "create"})
            manager.control_to_shell_channel.from_socket.recv_json()
    finally:
        module["uuid"] = real_uuid


def retire_plumbing(app: Any) -> None:
    """In a promoted snapshot, set aside the sockets and threads of the dead worker.

    They must never be finalised: they would close descriptor numbers that belong to others by then.
    """
    kernel = app.kernel
    streams = (kernel._stdout, kernel._stderr)
    owners = (app, kernel, app.iopub_thread, *streams)
    files_at_exit = [dict(vars(owner)) for owner in owners], app.trait_values(), list(app.context._sockets)
    streams_of_kernel = kernel.shell_stream, kernel.control_stream, kernel.debugpy_stream
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((files_at_exit, streams_of_kernel)))
    requests = operator.attrgetter(_REQUESTS)(app)
    # Not stop_on_recv(): any call on a zmq socket of another process can spin for ever.
    kernel.io_loop.remove_handler(requests.socket)
    requests._handle_events = lambda *_: None  # for callbacks that are already scheduled
    app.context = None


def replace_plumbing(app: Any) -> None:
    """Give the old kernel object, with its shell and event loop, new sockets. No Python thread starts yet."""
    kernel = app.kernel
    app.init_sockets(start_publisher=False)
    for stream in (kernel._stdout, kernel._stderr):
        if isinstance(stream, OutStream):
            OutStream.__init__(stream, app.session, app.iopub_thread, stream.name, echo=stream.echo, watchfd=False)
    if HAS_SUBSHELLS:
        reader = app.shell_channel_thread
        kernel.shell_stream = reader.shell_stream = ZMQStream(app.shell_socket, reader.io_loop)
    else:
        kernel.shell_stream = ZMQStream(app.shell_socket, kernel.io_loop)
    kernel.control_stream = ZMQStream(app.control_socket, app.control_thread.io_loop)
    kernel.debugpy_stream = ZMQStream(app.debugpy_socket, app.control_thread.io_loop)
    for name in (*_THREADS, "debug_shell_socket", "stdin_socket"):
        setattr(kernel, name, getattr(app, name))
    if hasattr(kernel, "control_queue"):  # before 6.30; its reader is dead
        kernel.control_queue = type(kernel.control_queue)()
    if debugger := getattr(kernel, "debugger", None):
        kernel.debugger = _new_debugger(debugger, kernel)
    kernel._aborting = False


def _new_debugger(old: Any, kernel: Any) -> Any:
    """Each version takes other arguments, but all keep them under the same names."""
    known = vars(old) | {"debugpy_stream": kernel.debugpy_stream, "shell_socket": kernel.debug_shell_socket}
    new = type(old)(**{name: known[name] for name in inspect.signature(type(old)).parameters})
    new._removed_cleanup = old._removed_cleanup
    return new


def start_plumbing(app: Any) -> None:
    kernel = app.kernel
    for name in ("iopub_thread", *_THREADS):
        getattr(app, name).start()
    if HAS_SUBSHELLS:
        kernel.start()
        return
    # The task that takes requests from the queue came with the snapshot. A second would run two cells at once.
    queue, kernel.dispatch_queue = kernel.msg_queue, lambda: None
    kernel.start()
    kernel.msg_queue = queue
    del kernel.dispatch_queue
