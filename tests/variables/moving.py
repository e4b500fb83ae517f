"""Moves a namespace from a fork of one real process into another, and lets a test run code in the new one.

Run as a script, it plays either process. Cells see `_tools`, which has `devices`, `between_cells` and, in the new
process, `arrival`.
"""

import ast
import json
import linecache
import os
import random
import socket
import subprocess
import sys
import textwrap
import time
import traceback
import types
import warnings
from pathlib import Path

from safe_torch.live_move.host import Host
from safe_torch.live_move.receiving import receive
from safe_torch.live_move.sending import send
from safe_torch.protocol.steps import variable_name
from safe_torch.variables.gpu.host_copies import HostCopies

# Named as part of the kernel, so that a move leaves it alone.
tools = types.ModuleType("safe_torch.tools")


class Move:
    def __init__(self, cell, folder, stand_in=False):
        ends = socket.socketpair()
        self._old, self._new = (
            subprocess.Popen(
                [sys.executable, __file__, role, str(end.fileno()), str(int(stand_in))],
                pass_fds=[end.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=folder,
                env=os.environ | {"PYTHONHASHSEED": "1"},
            )
            for role, end in zip(("old", "new"), ends, strict=True)
        )
        for end in ends:
            end.close()
        output, _ = self._old.communicate(textwrap.dedent(cell))
        events = [json.loads(line) for line in output.splitlines()]
        self.sender_progress = [event["progress"] for event in events if "progress" in event]
        self.sender_lost = next((event["lost"] for event in events if "lost" in event), None)
        arrival = json.loads(self._new.stdout.readline())
        self.error, self.moved, self.lost, self.lost_otherwise, self.notes, self.progress = arrival

    def value(self, cell):
        """The value of the last expression, which must be a literal."""
        print(json.dumps(textwrap.dedent(cell)), file=self._new.stdin, flush=True)
        value, error = json.loads(self._new.stdout.readline())
        assert not error, f"{error}\nlost: {self.lost}"
        return ast.literal_eval(value)

    def note_about(self, words):
        (note,) = (note for note in self.notes if words in note)
        return note

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._new.kill()
        self._new.communicate()


def _say(message):
    print(json.JSONEncoder().encode(message), flush=True)


def _play_old(stream, namespace, devices):
    host = Host(namespace, started=time.time() - 1)
    tools.copies = HostCopies(1 << 20, 600, devices)
    tools.between_cells = lambda cell: tools.copies.refresh(namespace, _variables(namespace), cell)
    source = sys.stdin.read()
    linecache.cache["<cell 1>"] = (len(source), None, source.splitlines(keepends=True), "<cell 1>")
    exec(compile(source, "<cell 1>", "exec"), namespace)
    random_state = random.getstate()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child:
        stream.close()
        os.waitpid(child, 0)
        return
    random.setstate(random_state)
    names = _variables(namespace)
    departure = send(stream, host, names, tools.copies, lambda step, size: _say({"progress": [step.name, size]}))
    _say({"lost": departure.lost})


def _variables(namespace):
    return [name for name in namespace if not str(name).startswith("_")]


def _play_new(stream, namespace, devices):
    progress = []
    try:
        arrival = receive(stream, Host(namespace), lambda step, size: progress.append([step.name, size]), devices)
    except EOFError:
        _say(["EOFError", [], {}, [], [], progress])
        return
    tools.arrival = arrival
    if devices is None:
        arrival.finish()
    _say(["", list(map(variable_name, arrival.moved)), arrival.lost, arrival.lost_otherwise, arrival.notes, progress])
    for line in sys.stdin:
        try:
            *statements, last = ast.parse(json.loads(line)).body
            exec(compile(ast.Module(statements, []), "<check>", "exec"), namespace)
            _say([repr(eval(compile(ast.Expression(last.value), "<check>", "eval"), namespace)), ""])
        except Exception:
            _say(["", traceback.format_exc()])


def _main(role, descriptor, stand_in):
    sys.path[0] = str(Path(__file__).parents[1])
    from variables.stand_in_device import StandIn

    tools.devices = StandIn(os.getcwd()) if int(stand_in) else None
    sys.modules["__main__"] = notebook = types.ModuleType("__main__")
    sys.modules[tools.__name__] = notebook._tools = tools
    play = _play_old if role == "old" else _play_new
    play(socket.socket(fileno=int(descriptor)), vars(notebook), tools.devices)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
