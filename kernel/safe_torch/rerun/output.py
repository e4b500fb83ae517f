"""Takes a child's text, displays and widgets to wherever the caller's go.

The caller itself writes and publishes them, on the calling thread. So they reach the right cell under any kernel, obey
`redirect_stdout` and `%%capture`, and are all there when the call returns.
"""

import builtins
import codecs
import contextlib
import ctypes
import functools
import io
import os
import sys
import threading
from typing import Any, NoReturn

from safe_torch.base.linux import libc
from safe_torch.base.objects import with_subclasses
from safe_torch.rerun.channel import CommMessage, Shown, ToCaller

STREAMS = {1: "stdout", 2: "stderr"}
_TAIL_BYTES, _LAST_LINES = 8192, 20
_UNBUFFERED = 2


def shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_real_file(stream: Any) -> bool:
    """Then the child can write to it itself."""
    return stream is None or (
        isinstance(stream, io.TextIOWrapper) and isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO)
    )


class Forwarder:
    """In the caller, for one of the child's standard descriptors."""

    def __init__(self, number: int) -> None:
        stream = getattr(sys, STREAMS[number])
        self._number, self._stream = number, None if is_real_file(stream) else stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._tail, self._needs_flush = b"", False

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._stream is None:
            with contextlib.suppress(OSError):  # as native code would ignore it
                _write_all(self._number, data)
        elif text := self._decode(data):
            self._stream.write(text)
            self._needs_flush = True

    def flush(self) -> None:
        if self._needs_flush and hasattr(self._stream, "flush"):
            self._stream.flush()  # type: ignore[union-attr]
        self._needs_flush = False

    def last_lines(self) -> list[str]:
        """Of a line that a progress bar has rewritten, the last state."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self._tail.decode(errors="replace").split("\n"))
        return list(filter(None, lines))[-_LAST_LINES:]


def publish(message: Shown | CommMessage) -> None:
    if isinstance(message, Shown):
        getattr(shell().display_pub, message.method)(*message.arguments, **message.keywords)
    elif comm := sys.modules.get("comm"):
        stand_in = comm.create_comm(comm_id=message.comm_id, primary=False)
        stand_in._closed = True  # or dropping it would close the widget
        stand_in.publish_msg(message.type, **message.keywords)


# The rest runs in the child.


def redirect(pipes: dict[int, int]) -> None:
    """The stream objects stay, since logging and progress bars hold on to them."""
    terminal = os.dup(2) if os.isatty(2) else None
    for number, pipe in pipes.items():
        os.dup2(pipe, number)
        os.close(pipe)
    for number, name in STREAMS.items():
        stream = getattr(sys, name)
        if stream is None:
            continue
        if is_real_file(stream):
            stream.reconfigure(line_buffering=True)  # a crash would lose the rest
            if terminal is not None and stream.fileno() == 2:
                vars(stream).update(isatty=lambda: True, fileno=lambda: terminal)  # for colours and a bar's width
        elif hasattr(stream, "__dict__"):
            vars(stream).update(write=functools.partial(_write_text, number), flush=lambda: None)
        else:
            setattr(sys, name, open(number, "w", 1, "utf-8", "replace", closefd=False))  # noqa: SIM115
    with contextlib.suppress(ValueError):  # C holds back what it prints to a pipe; macOS has another name for this
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, ctypes.c_size_t(0))
    _give_bars_their_own_lock()


def _write_text(number: int, text: str) -> int:
    if not isinstance(text, str):
        raise TypeError(f"write() argument must be str, not {type(text).__name__}")
    _write_all(number, text.encode(errors="replace"))
    return len(text)


def _write_all(number: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(number, rest) :]


def _give_bars_their_own_lock() -> None:
    """tqdm's is shared with the caller, whose bars would wait for ever if we died with it."""
    if module := sys.modules.get("tqdm.std"):
        lock = threading.RLock()
        for kind in with_subclasses(module.tqdm):
            kind._lock = lock


def start_shell() -> None:
    """In a fresh child whose caller has one: libraries display through it."""
    import comm  # noqa: F401
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main = sys.modules["__main__"]
    InteractiveShell.enable_gui = lambda self, gui=None: None  # type: ignore[method-assign]
    InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), user_module=main, user_ns=vars(main))


def relay_displays(caller: ToCaller) -> None:
    if (found := shell()) is None:
        return

    def show(method: str, *arguments: Any, **keywords: Any) -> None:
        if caller.is_ours:
            caller.send(Shown(method, arguments, keywords))
        elif method == "publish":
            print((arguments[0] if arguments else keywords["data"]).get("text/plain", ""))

    def publish_msg(
        comm: Any, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None, **rest: Any
    ) -> None:
        if getattr(comm, "kernel", True) is None:  # ipywidgets sends nothing through one that has none
            comm.kernel = found.kernel
        if caller.is_ours:
            keywords = {"data": data, "metadata": metadata, "buffers": [bytes(each) for each in buffers or ()]}
            caller.send(CommMessage(comm.comm_id, msg_type, keywords | rest))

    for method in ("publish", "clear_output"):
        setattr(found.display_pub, method, functools.partial(show, method))
    for module, name in (("ipykernel.comm.comm", "BaseComm"), ("comm", "DummyComm")):
        if kind := getattr(sys.modules.get(module), name, None):
            kind.publish_msg = publish_msg
    builtins.input = _no_input
    if kernel := getattr(found, "kernel", None):
        kernel._allow_stdin = False  # for getpass and the debugger too


def _no_input(prompt: object = "", /) -> NoReturn:
    raise EOFError("An isolated call cannot ask the notebook for input. Ask before the call, and pass the answer.")


def open_figures() -> set[int]:
    return set(getattr(sys.modules.get("matplotlib.pyplot"), "get_fignums", list)())


def show_figures(besides: set[int]) -> None:
    """As the inline backend would at the end of the cell."""
    if (found := shell()) and (new := sorted(open_figures() - besides)):
        pyplot = sys.modules["matplotlib.pyplot"]
        for number in new if "inline" in pyplot.get_backend() and pyplot.isinteractive() else ():
            found.display_pub.publish(*found.display_formatter.format(pyplot.figure(number)))
