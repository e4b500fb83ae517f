"""One failure, put together from the lines that tell of it."""

import posixpath
import re
from dataclasses import dataclass, field
from itertools import takewhile

from safe_torch.base import frames, windows
from safe_torch.base.incident import Fault, Frame, Incident, Kind, Thread
from safe_torch.evidence.logs import announcements, gdb
from safe_torch.evidence.logs.announcements import Announcement
from safe_torch.evidence.logs.forms import Stage

MOST_FRAMES = 256
MOST_THREADS = 256
_MOST_LINES = 60
_MESSAGE_GAP = 5
_MOST_LIBRARIES = 2000
_TRAMPOLINES = ("", "__restore_rt", "killpg", "__sigaction", "sigaction", "_sigtramp")
_WAITING = re.compile(
    r"[Ww]ait|_lock|futex|poll|select$|sleep|join|cond_destroy|[Yy]ield|SwitchToThread|^(__libc_)?(read|recv\w*)$"
)
_EXITING = {"__run_exit_handlers", "exit", "__GI_exit", "_shutdown", "_exit_function", "Py_FinalizeEx"}
_GRAVITY: tuple[Kind, ...] = ("stall", "exception", "exit", "crash")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|\d+")


def without_numbers(line: str) -> str:
    """What stays the same when every rank, thread or run prints the line."""
    return _NUMBER.sub("0", line)


@dataclass
class IncidentDraft:
    program: str = ""
    stage: Stage = Stage.WARNING
    latest_stage: Stage = Stage.WARNING  # `stage` never goes back
    kind: Kind | None = None
    signal: str = ""
    windows_status: int | None = None
    ending: str = ""
    handled: bool = False
    words: dict[str, str] = field(default_factory=dict)  # by their text without numbers
    nearby: list[str] = field(default_factory=list)  # every line but the stacks, the words included
    threads: list[Thread] = field(default_factory=list)
    current_thread: int | None = None  # the debugger's number for the thread that stopped
    stop_location: Frame | None = None
    traceback: list[Frame] = field(default_factory=list)
    under_python: list[Frame] = field(default_factory=list)  # native frames that are listed apart from Python's
    fault: Fault | None = None
    libraries: dict[str, None] = field(default_factory=dict)
    extension_modules: list[str] = field(default_factory=list)

    def accepts(self, news: Announcement, distance: int) -> bool:
        """Whether this, `distance` unrelated lines further on, can be more of the same failure."""
        if self.kind is None and not self.threads:
            return True
        if news.kind == "stall" or self.kind == "stall":
            return False
        # A library's handler for a fault often ends with abort(), and a launcher then kills what is left.
        is_context = news.stage is Stage.OBITUARY and self.stage < Stage.OBITUARY and news.signal == "SIGABRT"
        if news.signal and self.signal not in ("", news.signal) and not is_context:
            return False
        if news.program and self.program not in ("", news.program) and self.kind:
            return False
        is_same_reason = self.latest_stage is news.stage is Stage.MESSAGE
        if self.stage is Stage.OBITUARY and not self.threads and (is_same_reason or not self.words):
            return distance <= _MESSAGE_GAP  # a scheduler or an editor gives its reason last
        # An error message can lead to an abort but not to a fault, and the loader, which names the program, exits.
        if self.kind in ("exit", "exception") and (self.program or news.signal not in ("", "SIGABRT")):
            return False
        if news.stage <= Stage.MESSAGE and self.stage is Stage.MESSAGE:
            return distance <= _MESSAGE_GAP or self.kind == "exception"
        if news.stage <= Stage.MESSAGE and self.stage is Stage.SIGNAL:
            return True  # the reports of macOS and the JVM give the signal first
        # A debugger, or a second handler, may name the signal again before any stack is shown.
        return news.stage > self.stage or (news.stage is self.stage and news.stage is not Stage.STACK)

    def note(self, news: Announcement) -> None:
        self.stage, self.latest_stage = max(self.stage, news.stage), news.stage
        # A notice that names no signal, as of a kernel's restart, says nothing new of how it ended.
        is_vague = news.stage is Stage.OBITUARY and not (news.signal or news.windows_status)
        if news.stage is not Stage.WARNING and not (is_vague and self.kind):
            self.kind = max(self.kind or news.kind, news.kind, key=_GRAVITY.index)
        self.signal = self.signal or news.signal
        self.windows_status = self.windows_status or news.windows_status
        self.ending = self.ending or news.form.ending
        self.program = news.program or self.program
        self.handled |= news.form.handled
        if news.words and len(self.words) < _MOST_LINES:
            self.words.setdefault(without_numbers(news.words), news.words)

    def overhear(self, line: str) -> None:
        if line not in self.nearby[-1:]:
            self.nearby.append(line)
        if len(self.nearby) > _MOST_LINES:
            del self.nearby[_MOST_LINES // 2]  # what it began and ended with matters most

    def note_details(self, line: str) -> bool:
        fault, module = announcements.read_fault(line), announcements.read_faulting_module(line)
        if fault and not (self.fault and self.fault.region):
            self.fault = fault
        self.stop_location = module or self.stop_location
        extensions = announcements.read_extension_modules(line)
        self.extension_modules = extensions or self.extension_modules
        return bool(fault or module or extensions)

    def start_thread(self, thread: Thread) -> None:
        self.stage = Stage.STACK
        # lldb shows the thread that stopped, and then shows it again for `bt`.
        self.threads = [known for known in self.threads if not (thread.id and known.id == thread.id)]
        if len(self.threads) == MOST_THREADS:
            self.threads.pop(next((i for i, known in enumerate(self.threads) if not known.culprit), -1))
        self.threads.append(thread)

    def add_frame(self, frame: Frame) -> None:
        if not self.threads:
            self.start_thread(Thread(culprit=True))
        stack = self.threads[-1].frames
        if len(stack) < MOST_FRAMES:
            stack.append(frame)
        else:
            stack[-1].omitted += 1

    def add_under_python(self, frame: Frame) -> None:
        if len(self.under_python) < MOST_FRAMES:
            self.under_python.append(frame)

    def add_library(self, path: str) -> None:
        if path and len(self.libraries) < _MOST_LIBRARIES:
            self.libraries[path] = None

    def finish(self) -> Incident | None:
        threads = [thread for thread in self.threads if thread.frames]
        if not threads and (stack := [self.stop_location] if self.stop_location else self.traceback):
            threads = [Thread(frames=stack, culprit=True)]
        if self.under_python:
            _put_under_python(self.under_python, threads)
        self._complete_paths(threads)
        incident = Incident(self.kind or "crash", program=self.program, signal=self.signal, threads=threads)
        if self.kind is None and threads and threads[0].frames[0].python and not any(t.culprit for t in threads):
            incident.kind, self.ending = "stall", "a stack dump, perhaps of a hang"
        _choose_culprit(incident, self.current_thread)
        incident.last_words, incident.nearby_lines = list(self.words.values()), self.nearby
        incident.libraries, incident.extension_modules = list(self.libraries), self.extension_modules
        incident.windows_status, incident.ending = self.windows_status, self.ending
        if self.windows_status == windows.STACK_OVERFLOW:
            incident.fault = Fault(region="stack_guard")
        elif self.signal in ("SIGSEGV", "SIGBUS", "SIGILL"):
            called_null = any(thread.frames[0].address == 0 for thread in threads if thread.culprit)
            incident.fault = self.fault or (Fault(address=0, region="null") if called_null else None)
        culprit = incident.culprit
        interrupted = bool(culprit and _drop_handler(culprit, self.handled))
        names = [frames.bare_name(frame) for frame in incident.stack]
        if self.kind is None and incident.kind == "crash":
            # Nothing was announced, so the stack itself must show a failure.
            is_headless = bool(names) and not (names[0] or incident.stack[0].address)
            if any(name in ("abort", "__GI_abort") for name in names[:8]):
                incident.signal = "SIGABRT"
            elif not interrupted and any(_WAITING.search(name) for name in names[:2]):
                incident.kind = "stall"
            elif not interrupted and len(names) - is_headless < 3:
                return None
            else:
                incident.gaps.append("The log has a stack but does not say what stopped the program.")
        if incident.kind == "stall":
            if not threads:
                return None
            if _EXITING.intersection(names):
                incident.kind = "exit_hang"
        return incident

    def _complete_paths(self, threads: list[Thread]) -> None:
        """A path such as `scipy/sparse/../../libmkl.so` is not SciPy's. A bare name gets its listed path."""
        paths: dict[str, list[str]] = {}
        for path in self.libraries:
            paths.setdefault(frames.file_name(path), []).append(path)
        for frame in (frame for thread in threads for frame in thread.frames):
            frame.file = frame.file.replace("\\", "/")
            frame.library = frame.library and posixpath.normpath(frame.library.replace("\\", "/"))
            if len(paths.get(frame.library, ())) == 1:
                (frame.library,) = paths[frame.library]


def _choose_culprit(incident: Incident, current: int | None) -> None:
    threads = incident.threads
    if not threads or incident.culprit:
        return
    if any(frame.python for frame in threads[0].frames):
        # faulthandler lists the main thread last. After a fatal signal, no "Current thread" means a native one.
        main = next((thread for thread in threads if thread.runs_cell), threads[-1])
        main.runs_cell, main.culprit = True, incident.kind == "stall"
        return
    dying = (t for t in threads if any(f.function in ("abort", "__GI_abort", gdb.SIGNAL_HANDLER) for f in t.frames))
    stopped = (thread for thread in threads if thread.id == current)
    (next(stopped, None) or next(dying, None) or min(threads, key=lambda thread: thread.id)).culprit = True


def _put_under_python(native: list[Frame], threads: list[Thread]) -> None:
    """Give the failing thread the native frames that lie between the signal and its innermost Python frame."""
    failing = next((thread for thread in threads if thread.culprit), None)
    if not failing:
        threads.append(failing := Thread(culprit=True))
    failing.frames[:0] = takewhile(lambda frame: "PyEval_EvalFrame" not in frame.function, native)
    _drop_handler(failing, printed_by_handler=True)


def _drop_handler(thread: Thread, printed_by_handler: bool) -> bool:
    """Cut a signal handler's frames, so that the stack starts where the signal struck."""
    stack = thread.frames
    marks = [index for index, frame in enumerate(stack) if frame.function in (gdb.SIGNAL_HANDLER, "_sigtramp")]
    if not marks and printed_by_handler:
        in_libc = (index for index, frame in enumerate(stack[:8]) if frames.in_libc(frame))
        marks = [index for index in in_libc if frames.bare_name(stack[index]) in _TRAMPOLINES][:1]
    if not marks or marks[-1] == len(stack) - 1:
        return False
    del stack[: marks[-1] + 1]
    return True
