"""`%safe rescue NAME...`: a few variables of the failed cell, copied into the present kernel."""

import difflib
import os
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from IPython.core.error import UsageError

from safe_torch.base.words import listed, plain
from safe_torch.examine import describe
from safe_torch.protocol.steps import Step
from safe_torch.variables.gpu import fetching
from safe_torch.variables.load import CutShort, Losses, load
from safe_torch.variables.save import save
from safe_torch.worker.post_mortem.frames import locals_of
from safe_torch.worker.services import Services
from safe_torch.worker.snapshot.copies import NoCopy, Scene, ThrowawayCopy

_COMPLETION_SECONDS = 2.0


def rescue(services: Services, names: list[str], rescued_frames: list[FrameType]) -> None:
    """After a rescue of the checkpoint, its frames come first: their locals are linked to the present variables."""
    namespace, at_hand = services.shell.user_ns, _at_hand(services, rescued_frames)
    names, sentences = list(dict.fromkeys(names)), []
    values = {name: at_hand[name] for name in names if name in at_hand}
    if values:
        sentences.append(f"Rescued {listed(list(values), 20)}, from the functions that were running at the checkpoint.")
    lost: dict[str, str] = {}
    if wanted := [name for name in names if name not in values]:
        copied: dict[str, Any] = {}
        copy, losses = _copy(services, wanted, copied, known=list(at_hand))
        values, lost = values | copied, losses.lost
        if copied:
            as_it_was = "as they were" if len(copied) > 1 else "as it was"
            sentences += [
                f"Rescued {listed(list(copied), 20)}, {as_it_was} {copy.as_of}.",
                *copy.warnings,
                *losses.notes,
            ]
    if replaced := [name for name in values if name in namespace]:
        sentences.append(f"That replaced {listed(replaced, 20)}; `%safe undo` goes back.")
    namespace.update(values)
    if sentences:
        print(plain(" ".join(sentences), 4000))
    if lost:
        failures = listed([f"{name} ({reason})" for name, reason in lost.items()], 20)
        raise UsageError(plain(" ".join([f"Not rescued: {failures}.", *(copy.warnings if not values else ())])))


def names_on_offer(services: Services, rescued_frames: list[FrameType]) -> list[str]:
    names = list(_at_hand(services, rescued_frames))
    try:
        with services.copies.start("rescue", _send, [], {}) as copy:
            return names + (copy.connection.recv() if copy.connection.poll(_COMPLETION_SECONDS) else [])
    except (NoCopy, EOFError, ConnectionError):
        return names


def _at_hand(services: Services, rescued_frames: list[FrameType]) -> dict[str, Any]:
    """They outlast the offer, and must not stand in for the locals of a newer failure."""
    try:
        if rescued_frames:
            services.copies.start("rescued frames", _send, [], {})
    except NoCopy as refusal:
        if not str(refusal):
            return locals_of(rescued_frames)
    return {}


def _copy(services: Services, names: list[str], into: dict[str, Any], known: list[str]) -> tuple[ThrowawayCopy, Losses]:
    """A value that crashes or hangs the copy is left out of the next attempt."""
    skip: dict[Step, str] = {}
    timeout = services.settings.recovery_seconds
    while True:
        try:
            copy = services.copies.start("rescue", _send, names, skip)
        except NoCopy as refusal:
            others = f" These can still be rescued: {listed(known, 30)}." if known else ""
            raise UsageError(f"{listed(names)} cannot be rescued: {refusal}.{others}") from None
        with copy, socket.socket(fileno=os.dup(copy.connection.fileno())) as stream:
            try:
                if not copy.connection.poll(timeout):
                    raise TimeoutError
                stream.setblocking(True)
                _check_names(names, [*known, *copy.connection.recv()])
                stream.settimeout(timeout)
                with stream.makefile("rb") as source, fetching.lending(services.gpu_copies):
                    return copy, load(source, services.shell.user_ns, into=into)
            except (EOFError, OSError) as error:
                into.clear()
                step = error.step if isinstance(error, CutShort) else Step("")
                how = f"hung for {timeout:g} s" if isinstance(error.__cause__ or error, TimeoutError) else "crashed"
                if not step.kind or step in skip:
                    raise UsageError(
                        " ".join([f"Nothing was rescued: reading the copy {how}.", *copy.warnings])
                    ) from None
                skip[step] = f"reading it {how}"


def _check_names(names: list[str], available: list[str]) -> None:
    if unknown := [name for name in names if name not in available]:
        close = [match for name in unknown for match in difflib.get_close_matches(name, available)]
        choices = listed(list(dict.fromkeys([*close, *available])), 40) or "nothing"
        raise UsageError(plain(f"The failed cell had no {listed(unknown)}, so nothing was rescued. It had: {choices}."))


def _send(scene: Scene, connection: Connection, names: list[str], skip: dict[Step, str]) -> None:
    """In the copy. If another thread failed, the functions of the cell that waited for it count too."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    cells_frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    available = locals_of(scene.frames)
    for further_out in (locals_of(cells_frames), describe.variables_of(scene.shell)):
        available |= {name: value for name, value in further_out.items() if name not in available}
    connection.send(list(available))
    if names and available.keys() >= set(names):
        with open(connection.fileno(), "wb", closefd=False) as sink:
            values = {name: available[name] for name in names}
            fetching.borrow_from_receiver(scene.gpu_copies)
            save(values, sink, namespace=scene.shell.user_ns, skip=skip, copies=scene.gpu_copies)
