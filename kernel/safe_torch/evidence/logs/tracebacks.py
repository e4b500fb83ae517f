"""Stacks that are no failure by themselves: Python's ordinary tracebacks, Paddle's of C++, and `py-spy dump`."""

import re
from collections import deque

from safe_torch.base.incident import Frame, Thread

_FRAME = re.compile(r'File "(?P<file>[^"]{0,1000})", line (?P<line>\d{1,9}), in (?P<function>\S{1,200})')
_IPYTHON_FRAME = re.compile(
    r"File (?P<file>\S{1,1000}):(?P<line>\d{1,9}), in (?:\w{1,80}\.)?(?P<function>[^\s(]{1,200})"
)
_CXX_FRAME = re.compile(r"\d{1,3} {1,3}(?P<function>\S{1,1500}.{0,500})")
_EXCEPTION = re.compile(r"(?:[\w.]{0,200}(?:Error|Exception|Interrupt|Exit))(?::|$)")
_MOST_FRAMES = 100
_MOST_SOURCE_LINES = 12  # IPython shows several under each frame


class Traceback:
    """It shows where the line below it arose."""

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque(maxlen=_MOST_FRAMES)
        self._source_lines = 0
        self._is_cxx = False

    def read(self, line: str) -> bool:
        """Whether the line is part of a traceback, above its exception."""
        if "Traceback (most recent call last)" in line:
            self._frames.clear()
            self._is_cxx, self._source_lines = "C++ Traceback" in line, 0
            return True
        if self._is_cxx and (match := _CXX_FRAME.match(line)):
            self._frames.append(Frame(match["function"]))
            return True
        if match := _FRAME.match(line) or _IPYTHON_FRAME.match(line):
            self._frames.append(Frame(match["function"], python=True, file=match["file"], line=int(match["line"])))
            self._source_lines = 0
            return True
        self._source_lines += 1
        if self._frames and self._frames[-1].python and self._source_lines == 1 and not _EXCEPTION.match(line):
            self._frames[-1].source = line[:200]
        return self.is_open and self._source_lines <= _MOST_SOURCE_LINES and not _EXCEPTION.match(line)

    @property
    def is_open(self) -> bool:
        return bool(self._frames) or self._is_cxx

    def take(self) -> list[Frame]:
        """Innermost first."""
        frames = list(reversed(self._frames))
        self._frames.clear()
        self._is_cxx = False
        return frames


_PYSPY_THREAD = re.compile(
    r"Thread (?:(?P<id>\d{1,20}|0x[0-9A-Fa-f]{1,16}) )?\((?P<state>active|idle)(?P<gil>\+gil)?\)"
    r"(?:: \"(?P<name>.{0,200})\")?"
)
_PYSPY_FRAME = re.compile(
    r"(?P<function>\S.{0,1500}?) \((?P<file>[^\s():]{1,400}|<[^<>]{1,100}>)(?::(?P<line>\d{1,9}))?\)$"
)
_BINARY = re.compile(r"\.(so|dylib|dll|pyd)\b|^python[\d.]*$")


def read_pyspy_thread(line: str) -> Thread | None:
    match = _PYSPY_THREAD.match(line)
    if not match:
        return None
    number = int(match["id"] or "0", 16 if "x" in (match["id"] or "") else 10)
    name, holds_gil = match["name"] or "", bool(match["gil"])
    waits_for = "something" if match["state"] == "idle" else ""
    return Thread(
        number, name, culprit=holds_gil, runs_cell=name == "MainThread", holds_gil=holds_gil, waits_for=waits_for
    )


def read_pyspy_frame(line: str) -> Frame | None:
    match = _PYSPY_FRAME.match(line)
    if not match:
        return None
    function, file = "" if match["function"].startswith("0x") else match["function"], match["file"]
    if _BINARY.search(file):
        return Frame(function, library=file)
    if not match["line"]:
        return None
    return Frame(function, python=file.endswith((".py", ">")), file=file, line=int(match["line"]))
