"""Walks through a log once, handing lines to the formats' readers and grouping what they find into incidents.

Most of a large log is about something else. Only lines that hold a hint, and the few that follow one, are parsed.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from safe_torch.base import complaints
from safe_torch.base.incident import Frame, Incident, Thread
from safe_torch.evidence.logs import announcements, backtraces, cleaning, faulthandler, forms, gdb, macos, tracebacks
from safe_torch.evidence.logs.draft import IncidentDraft
from safe_torch.evidence.logs.forms import Stage
from safe_torch.evidence.logs.tally import Tally

# How many unrelated lines may lie between two parts of one failure. Blank lines do not count.
_TIMEOUT = 15
_TIMEOUT_IN_A_REPORT = 60  # macOS and the JVM put registers and settings between the parts
_LINES_BEFORE, _LONGEST_TABLE = 8, 200
_LONGEST_FRAME = 4000
_STACK_HINTS = (
    "#0 ",
    "#0\t",
    " in ?? (",
    ") from /",
    ".dll!",
    ".DLL!",
    ".pyd!",
    "Call Site",
    "STACK_TEXT",
    "trace of thread",
    "[0x",
    "most recent call",
    'File "',
    "(Thread 0x",
    "(LWP ",
    "(process ",
    "(active",
    "(idle)",
    "thread #",
    " Crashed:",
    "Starting program",
    "Core was generated",
)
_NO_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_HINTS = {hint: hint.encode().translate(_NO_DIGITS) for hint in announcements.HINTS.union(_STACK_HINTS)}


def read_incidents(pieces: Iterable[str]) -> list[Incident]:
    reader = _Reader()
    for block in cleaning.blocks(pieces):
        present = _hints_in(block)
        if not present and not reader.is_attentive:
            reader.recent.extend(filter(str.strip, block.rsplit("\n", _LONGEST_TABLE)[-_LONGEST_TABLE:]))
            continue
        for line in filter(str.strip, block.split("\n")):
            line = cleaning.shortened(line)
            hints = [hint for hint in present if hint in line]
            if hints or reader.is_attentive:
                reader.read(cleaning.undecorated(line), line, frozenset(hints))
            else:
                reader.recent.append(line)
    reader.close_log()
    return reader.tally.distinct()


def _hints_in(block: str) -> list[str]:
    """Most of a log is a few lines repeated with other numbers, so those few are searched first."""
    shapes = b"\n".join(set(block.encode("ascii", "replace").translate(_NO_DIGITS).split(b"\n")))
    return [hint for hint, shape in _HINTS.items() if shape in shapes and hint in block]


class _Reader:
    def __init__(self) -> None:
        self.tally = Tally()
        self.draft: IncidentDraft | None = None
        self.recent: deque[str] = deque(maxlen=_LONGEST_TABLE)  # as they stand in the log, and not part of any failure
        self._traceback = tracebacks.Traceback()
        self._unrelated = 0
        self._timeout = _TIMEOUT
        self._in_pyspy = False  # its frames look like any line that ends in brackets
        self._debugged_program = ""
        self._gdb_text = ""  # a frame that the next line may continue
        self._gdb_is_numbered = True  # gdb first shows where the program stopped, with no number
        self._gdb_number = -1
        self._gdb_has_top = False  # the frames being read began with #0

    @property
    def is_attentive(self) -> bool:
        return self.draft is not None or self._traceback.is_open

    def read(self, line: str, raw: str, hints: frozenset[str]) -> None:
        if not line:
            return
        if self._read_gdb(line) or self._read_announcement(line, raw, hints) or self._read_other_stack(line):
            self._unrelated = 0
            self._traceback.take()
        elif not self._traceback.read(line) and not self._read_interruption(line):
            self._note_unrelated(line, raw)

    def close(self) -> None:
        self._end_gdb_frame()
        self._end_dump()
        if self.draft and (incident := self.draft.finish()):
            self.tally.add(incident)
        self.draft, self._gdb_number, self._unrelated = None, -1, 0
        self._timeout, self._in_pyspy = _TIMEOUT, False

    def close_log(self) -> None:
        """A program that says that it cannot go on, and then says no more, has failed."""
        draft = self._open()
        last = complaints.last_complaint(draft.nearby)
        if (
            draft.kind is None
            and not draft.threads
            and last
            and last.gravity is complaints.Gravity.FATAL
            and last.is_last
        ):
            draft.kind, draft.ending = "exit", "a fatal message at the end of the log"
        self.close()

    def _end_dump(self) -> None:
        """pytest-timeout dumps the stacks in a traceback's form, with the main thread last."""
        if self.draft and self.draft.kind == "stall" and self._traceback.is_open:
            self.draft.traceback = self._traceback.take()

    def _read_interruption(self, line: str) -> bool:
        if not line.startswith("KeyboardInterrupt") or not self._traceback.is_open:
            return False
        stack = self._traceback.take()
        self.close()
        draft = self._open()
        draft.kind, draft.ending, draft.traceback = "stall", "an interrupt, perhaps of a hang", stack
        self.close()
        return True

    def _note_unrelated(self, line: str, raw: str) -> None:
        self._end_dump()
        self._traceback.take()
        self.recent.append(raw)
        if draft := self.draft:
            if self._may_be_its_output(draft, line):
                draft.overhear(line)
            self._unrelated = 0 if draft.note_details(line) else self._unrelated + 1
            if self._unrelated > self._timeout:
                self.close()

    def _may_be_its_output(self, draft: IncidentDraft, line: str) -> bool:
        """What follows a stack or a death is something else's, and so is what follows a fault outside a report."""
        if draft.stage is Stage.SIGNAL and draft.signal == "SIGSEGV" and self._timeout == _TIMEOUT:
            return bool(draft.windows_status or complaints.gravity(line))
        return draft.stage < Stage.STACK

    def _open(self) -> IncidentDraft:
        if self.draft is None:
            self.draft = IncidentDraft()
            recent = [cleaning.undecorated(cleaning.shortened(line)) for line in self.recent]
            for line in complaints.last_lines(recent, _LINES_BEFORE):
                self.draft.overhear(line)
                self.draft.note_details(line)
        self.recent.clear()
        return self.draft

    def _open_stack(self) -> IncidentDraft:
        if self.draft and self.draft.stage is Stage.OBITUARY and self.draft.threads:
            self.close()
        return self._open()

    def _read_announcement(self, line: str, raw: str, hints: frozenset[str]) -> bool:
        news = announcements.read_announcement(line, hints) if hints else None
        if not news and "segfault at" in hints:
            news = announcements.read_announcement(raw, hints)  # syslog's own prefix may have taken the program's name
        if not news:
            return False
        traceback = self._traceback.take()
        # lldb repeats why a thread stopped above each of its backtraces.
        is_repeat = "stop reason" in line and self.draft and (not news.signal or news.signal == self.draft.signal)
        if self.draft and not is_repeat and not self.draft.accepts(news, self._unrelated):
            self.close()
        draft = self._open()
        if not is_repeat:
            draft.note(news)
        draft.note_details(line)
        if news.words:
            draft.overhear(line)
        if news.stage is not Stage.OBITUARY:  # a parent's traceback says nothing of where its child died
            draft.traceback = draft.traceback or traceback
        if "EXC_" in hints or " at pc=" in hints:
            self._timeout = _TIMEOUT_IN_A_REPORT
        if news.form is forms.DEBUGGER:
            draft.program = draft.program or self._debugged_program
            draft.current_thread = gdb.read_current_thread(line)
        if thread := macos.read_thread(line):
            draft.start_thread(thread)
        return True

    def _read_gdb(self, line: str) -> bool:
        if start := "#" in line and "frame #" not in line and gdb.read_frame_start(line):
            return self._start_gdb_frame(*start)
        if self._gdb_text and len(self._gdb_text) < _LONGEST_FRAME and gdb.continues(self._gdb_text, line):
            self._gdb_text += " " + line
            return True
        self._end_gdb_frame()
        if (number := gdb.read_thread_number(line)) is not None:
            self._open_stack().start_thread(Thread(id=number))
            self._gdb_number = -1
            return True
        if program := gdb.read_program(line):
            self.close()
            self._debugged_program = program
            return True
        if (
            self.draft
            and self.draft.stage is Stage.SIGNAL
            and not self.draft.stop_location
            and gdb.is_stop_location(line)
        ):
            self._gdb_text, self._gdb_is_numbered = line, False
            return True
        return False

    def _start_gdb_frame(self, number: int, text: str) -> bool:
        self._end_gdb_frame()
        if not self.draft and number and self.tally.has_any:
            return False  # most likely the rest of a stack that was read above
        draft = self._open_stack()
        stack = draft.threads[-1].frames if draft.threads else []
        if number == 0 and stack:
            draft = self._start_another_backtrace(draft, stack)
        elif number and not stack:
            self._gdb_has_top = False
            if draft.stop_location:
                draft.add_frame(replace(draft.stop_location, omitted=number - 1))
            else:
                draft.add_frame(Frame(omitted=number - 1))
        elif stack and number > self._gdb_number + 1:
            stack[-1].omitted += number - self._gdb_number - 1
        self._gdb_has_top |= number == 0
        draft.program = draft.program or self._debugged_program
        self._gdb_number, self._gdb_text, self._gdb_is_numbered = number, text, True
        return True

    def _start_another_backtrace(self, draft: IncidentDraft, previous: list[Frame]) -> IncidentDraft:
        if self._gdb_number < 0:
            # The native stack of a crash that some handler has already described.
            for thread in draft.threads:
                thread.culprit = False
            draft.start_thread(Thread(culprit=True))
        elif len(previous) == 1 or not self._gdb_has_top:
            previous.clear()  # stray frames, as from opening a core or from `up`
        elif draft.kind:
            draft.start_thread(Thread())
        else:
            self.close()
        return self._open()

    def _end_gdb_frame(self) -> None:
        if self._gdb_text and self._gdb_is_numbered:
            self._open().add_frame(gdb.read_frame(self._gdb_text))
        elif self._gdb_text:
            self._open().stop_location = gdb.read_frame(self._gdb_text)
        self._gdb_text = ""

    def _read_other_stack(self, line: str) -> bool:
        if self.draft and (frame := faulthandler.read_native_frame(line)):
            self.draft.add_under_python(frame)
            return True
        if frame := backtraces.read_glibc_frame(line) if line.endswith("]") else backtraces.read_windows_frame(line):
            self._add_native(frame)
            return True
        sampled = tracebacks.read_pyspy_thread(line)
        if thread := sampled or faulthandler.read_thread(line) or macos.read_thread(line):
            self._open_stack().start_thread(thread)
            self._in_pyspy = sampled is not None
            return True
        if frame := faulthandler.read_frame(line) or faulthandler.read_collector(line):
            self._open().add_frame(frame)
            return True
        draft = self.draft
        if draft is None:
            return False
        if frame := (self._in_pyspy and tracebacks.read_pyspy_frame(line)) or macos.read_frame(line):
            draft.add_frame(frame)
            return True
        # These formats also appear in the logs of programs that carry on.
        if draft.kind == "crash" and (frame := backtraces.read_handler_frame(line) or backtraces.read_jvm_frame(line)):
            self._add_native(frame)
            return True
        if (path := macos.read_image(line) or backtraces.read_mapping(line)) is not None:
            draft.add_library(path)
            return True
        return draft.program == announcements.COMPILER and self._read_gcc(draft, line)

    def _add_native(self, frame: Frame) -> None:
        draft = self._open_stack()
        stack = draft.threads[-1].frames if draft.threads else []
        if stack and self._unrelated:
            # The JVM names the failing frame first, and gives the whole stack further down.
            if stack == [frame]:
                return
            draft.start_thread(Thread())
        draft.add_frame(frame)

    def _read_gcc(self, draft: IncidentDraft, line: str) -> bool:
        if frame := backtraces.read_gcc_frame(line):
            if not backtraces.is_gcc_reporting(frame):
                draft.add_frame(frame)
            return True
        source = backtraces.read_gcc_source(line)
        stack = draft.threads[-1].frames if draft.threads else []
        if source and stack and not stack[-1].file:
            stack[-1].file, stack[-1].line = source
        return bool(source) or line.endswith("???:0")
