"""The worker's descriptors 1 and 2. We drain them from outside, so neither the GIL nor a crash can hold them up."""

import codecs
import contextlib
import itertools
import os
import queue
import select
import threading
import time

from safe_torch.base import secrets
from safe_torch.supervisor.processes.spawning import Pipe

_TAIL_CHARACTERS = 1 << 17
_LONGEST_BLOCK = 12
_GATHERING_SECONDS = 0.05


class Tail:
    """The end of a text of any length."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, text: str) -> None:
        self.text = (self.text + text[-_TAIL_CHARACTERS:])[-_TAIL_CHARACTERS:]

    def clear(self) -> None:
        self.text = ""

    def lines(self, most: int = 60) -> list[str]:
        # A progress bar redraws its line after a carriage return; only the last drawing was seen.
        lines = (line.rstrip("\r").rpartition("\r")[2][:1000] for line in self.text.split("\n"))
        # A runtime's own backtrace is one long indented block, which would push its message out.
        blocks = itertools.groupby((line for line in lines if line.strip()), key=lambda line: line[0].isspace())
        kept = (itertools.islice(block, _LONGEST_BLOCK if is_indented else None) for is_indented, block in blocks)
        return list(itertools.chain.from_iterable(kept))[-most:]


class NativeOutput:
    def __init__(self, stdout: Pipe, stderr: Pipe) -> None:
        self.pipes = {"stdout": stdout, "stderr": stderr}
        self.tail = Tail()
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self.pipes}
        self._poller = select.poll()
        for pipe in self.pipes.values():
            self._poller.register(pipe.read_end, select.POLLIN)
        # The stock kernel copies this output to its terminal. A thread does it, for the terminal may be stuck.
        self._for_terminal: queue.Queue[tuple[int, bytes]] = queue.Queue(64)
        threading.Thread(target=self._copy_to_terminal, name="terminal", daemon=True).start()

    def waiting(self) -> list[str]:
        ready = dict(self._poller.poll(0))
        return [name for name, pipe in self.pipes.items() if pipe.read_end in ready]

    def read(self, stream: str) -> str:
        data = self.pipes[stream].read()
        with contextlib.suppress(queue.Full):
            self._for_terminal.put_nowait((1 if stream == "stdout" else 2, data))
        text = self._decoders[stream].decode(data)
        self.tail.add(text)
        return text

    def _copy_to_terminal(self) -> None:
        """Gathered for a moment, so that a secret written in pieces is whole, and one just set has been heard of."""
        while True:
            pieces, deadline = [self._for_terminal.get()], time.monotonic() + _GATHERING_SECONDS
            with contextlib.suppress(queue.Empty):
                while (left := deadline - time.monotonic()) > 0:
                    pieces.append(self._for_terminal.get(timeout=left))
            for descriptor in (1, 2):
                data = b"".join(piece for number, piece in pieces if number == descriptor)[-_TAIL_CHARACTERS:]
                with contextlib.suppress(OSError):
                    os.write(descriptor, os.fsencode(secrets.mask(os.fsdecode(data))) if data else b"")
