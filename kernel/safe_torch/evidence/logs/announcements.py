"""What one line says: that something failed, or a fact such as the address, which reports give beside their stacks."""

import functools
import re
import signal
from dataclasses import dataclass

from safe_torch.base import windows
from safe_torch.base.incident import Fault, Frame, Kind
from safe_torch.evidence.logs import forms
from safe_torch.evidence.logs.forms import LineForm, Stage

COMPILER = "gcc"
HINTS = frozenset(hint for form in forms.FORMS for hint in form.hints)
# Someone who interrupts a program in a debugger and takes its stack is looking at a hang.
_INTERRUPTIONS = ("SIGINT", "SIGTSTP", "SIGSTOP", "SIGQUIT")
_PROGRAM = re.compile(
    r"Error in [`']([^']{1,300})'|glibc detected \*\*\* (\S{1,300}):|Killed process \d{1,9} \(([^)]{1,40})\)"
    r"|(?:^|\s)(?<!glibc )([^\s:]{1,300}): (?:symbol lookup error|relocation error|error while loading|malloc\.c)"
)
_SIGNAL_IN_HANDLER = re.compile(rf"{forms.NAMED}|{forms.DESCRIBED}|signal (?:number )?(?P<number>\d{{1,2}})")


@dataclass(frozen=True)
class Announcement:
    form: LineForm
    kind: Kind
    words: str = ""
    signal: str = ""
    windows_status: int | None = None
    program: str = ""

    @property
    def stage(self) -> Stage:
        return self.form.stage


def read_announcement(line: str, hints: frozenset[str]) -> Announcement | None:
    """`hints` are those that the line holds."""
    for form, pattern in _candidates(hints):
        if match := pattern.search(line):
            return _announce(form, match)
    return None


@functools.lru_cache(maxsize=1024)
def _candidates(hints: frozenset[str]) -> list[tuple[LineForm, re.Pattern[str]]]:
    return [(form, re.compile(form.pattern)) for form in forms.FORMS if not hints.isdisjoint(form.hints)]


def _announce(form: LineForm, match: re.Match[str]) -> Announcement | None:
    line, groups = match.string, match.groupdict()
    if groups.get("windows") or groups.get("meaning"):
        status = _windows_status(groups)
        return Announcement(form, "crash", "", windows.STATUSES[status].signal, status) if status else None
    name = form.signal or _signal(match)
    if form is forms.HANDLER:
        name = _signal(_SIGNAL_IN_HANDLER.search(line)) or "SIGSEGV"
    if name in _INTERRUPTIONS and form is forms.DEBUGGER:
        return Announcement(form, "stall")
    if name and name not in forms.FATAL:
        return None
    named = _PROGRAM.search(line)
    program = named[named.lastindex or 0] if named else groups.get("program") or ""
    # glibc wraps its complaint in a path and an address, which differ from run to run.
    words = match[0].strip() if form is forms.HEAP else line
    return Announcement(
        form, form.kind, words if form.quoted else "", name, program=COMPILER if form is forms.COMPILER else program
    )


def _signal(match: re.Match[str] | None) -> str:
    groups = match.groupdict() if match else {}
    if number := groups.get("status") or groups.get("number"):
        # Shells add 128 to the signal's number, and Python negates it.
        return next((known.name for known in signal.Signals if known == abs(int(number)) % 128), "")
    return groups.get("name") or forms.SIGNAL_OF.get(groups.get("description") or "", "")


def _windows_status(groups: dict[str, str]) -> int | None:
    if meaning := groups.get("meaning"):
        return next((code for code, status in windows.STATUSES.items() if meaning.startswith(status.words)), None)
    is_decimal = re.fullmatch(r"-?\d{10}", groups["windows"])  # signed or unsigned
    code = int(groups["windows"], 10 if is_decimal else 16) % 2**32
    return code if code in windows.STATUSES else None


_ADDRESS = re.compile(
    r"(?:KERN_\w{1,30} at|EXC_BAD_ACCESS \(code=\d, address=|si_addr:|SIGSEGV \(@|object at address|Failing at address:"
    r"|segfault at|access violation (?:reading|writing)(?: location)?) ?(?:0x)?(?P<address>[0-9a-fA-F]{1,16}\b|\(nil\))"
)
_STACK_GUARD = re.compile(r"Thread stack size exceeded|^--> +(?i:stack guard)")
_NULL_PAGES = 1 << 16
_MODULE = re.compile(
    r"Faulting module path: (?P<path>.{1,600})$|(?:segfault at|traps:) .{1,200} in (?P<name>[^\s\[]{1,200})"
)
_MODULE_NAME = re.compile(r"(?:Faulting module name|Fault Module Name):\s{1,40}(?P<name>[^\s,]{1,200})")
_EXTENSIONS = re.compile(r"Extension modules: (.*)")


def read_fault(line: str) -> Fault | None:
    if _STACK_GUARD.search(line):
        return Fault(region="stack_guard")
    match = _ADDRESS.search(line)
    if not match:
        return None
    address = 0 if match["address"] == "(nil)" else int(match["address"], 16)
    return Fault(address=address, region="null" if address < _NULL_PAGES else "")


def read_faulting_module(line: str) -> Frame | None:
    """Windows and `dmesg` name the library that failed, and give no stack."""
    match = _MODULE.search(line) or _MODULE_NAME.search(line)
    library = match[match.lastindex or 0] if match else "unknown"
    return None if library == "unknown" else Frame(library=library)


def read_extension_modules(line: str) -> list[str]:
    match = _EXTENSIONS.search(line)
    return re.findall(r"([\w.]{1,200})(?:,| \(total)", match[1]) if match else []
