"""`%debug` and `%tb` on a failure. They run in a throwaway copy, and the worker only passes text and answers along."""

import builtins
import io
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Literal

from IPython.core.error import UsageError

from safe_torch.report import parts
from safe_torch.worker.post_mortem.frames import as_traceback
from safe_torch.worker.services import Services
from safe_torch.worker.snapshot.copies import NoCopy, Scene

Said = tuple[Literal["stdout", "stderr", "input", "end"], str]


def debug_failure(services: Services) -> bool:
    """False if the newest error is an ordinary exception."""
    return _converse(services, "%debug", _debug, services.shell.parent_header)


def show_failure(services: Services, mode: str) -> bool:
    """Likewise."""
    if (mode := mode.strip().capitalize()) not in ("", *services.shell.InteractiveTB.valid_modes):
        return False  # IPython has the words for that
    return _converse(services, "%tb", _show, mode or services.shell.InteractiveTB.mode)


def _converse(services: Services, magic: str, job: Callable[[Scene, Connection, Any], None], argument: Any) -> bool:
    try:
        copy = services.copies.start("debug", job, argument)
    except NoCopy as refusal:
        if not str(refusal):
            return False
        print(f"{magic} cannot show the last failure: {refusal}. %safe report has what is known.", file=sys.stderr)
        return True
    with copy:
        try:
            while (said := copy.connection.recv())[0] != "end":
                if said[0] == "input":
                    copy.connection.send(_ask(said[1]))
                else:
                    getattr(sys, said[0]).write(said[1])
        except (EOFError, ConnectionError):
            print(
                f"The copy in which {magic} ran has crashed. Nothing is lost, and it can be run again.", file=sys.stderr
            )
        except KeyboardInterrupt:  # it would be the newest error, and in our own files
            print(f"{magic} was stopped. It can be run again.", file=sys.stderr)
    return True


def _ask(prompt: str) -> str:
    try:
        return input(prompt)
    except NotImplementedError:
        raise UsageError("%debug needs a front end that can ask for input.") from None


class _Stream(io.TextIOBase):
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name

    def write(self, text: str) -> int:
        self._connection.send((self._name, str(text)))
        return len(text)


def _talk_through(connection: Connection) -> None:
    def ask(prompt: object = "") -> str:
        connection.send(("input", str(prompt)))
        return connection.recv()

    builtins.input = ask
    sys.stdout, sys.stderr = _Stream(connection, "stdout"), _Stream(connection, "stderr")


def _debug(scene: Scene, connection: Connection, parent: dict[str, Any]) -> None:
    scene.shell.set_parent(parent)  # for what it displays
    _talk_through(connection)
    if traceback := as_traceback(scene.frames):
        print("This is a copy of the failed process: what you change here is thrown away.")
        debugger = scene.shell.InteractiveTB.debugger_cls()
        debugger.use_rawinput, debugger.nosigint = True, True
        debugger.reset()
        debugger.botframe = traceback.tb_frame
        debugger.interaction(None, traceback)
    else:
        print("The failure has no Python frames to look into.")
    connection.send(("end", ""))


def _show(scene: Scene, connection: Connection, mode: str) -> None:
    _talk_through(connection)
    assert scene.incident
    kind = type(parts.ERROR_NAMES[scene.incident.kind], (Exception,), {"__module__": "builtins"})
    formatter = scene.shell.InteractiveTB
    formatter.set_mode(mode)
    lines = formatter.structured_traceback(
        kind, kind(parts.headline(scene.incident)), as_traceback(scene.frames), tb_offset=0
    )
    print(formatter.stb2text(lines))
    connection.send(("end", ""))
