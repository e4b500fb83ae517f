"""An incident as the rules see it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from safe_torch.base import frames
from safe_torch.base.incident import Fault, Frame, Incident, Thread, Trait, Value
from safe_torch.diagnosis import recursion

# A library that gives up says so at the very end. Earlier lines may be the alarming chatter of healthy code.
FINAL_LINES = 6
_LONGEST_LINE = 2000
_SENT_BY_TKILL = -6


@dataclass
class Clues:
    incident: Incident
    history: Sequence[Incident] = ()

    @property
    def from_log(self) -> bool:
        return not self.incident.activity

    @property
    def fault(self) -> Fault:
        return self.incident.fault or Fault()

    @cached_property
    def stack(self) -> list[Frame]:
        """Where a log has no stack of the native thread that failed, that of the call which it was working for."""
        main = next((thread.frames for thread in self.incident.threads if thread.runs_cell), [])
        return self.incident.stack or (main if self.from_log else [])

    @cached_property
    def native(self) -> list[Frame]:
        return frames.innermost_native(self.stack)

    @cached_property
    def owner(self) -> str:
        return frames.owner(self.stack)

    @cached_property
    def package(self) -> str:
        """The installed package to blame, with its version if known: by native frames, or else by Python's."""
        if self.owner:
            is_installed = any(frames.package_of(frame) == self.owner for frame in self.native)
            return self.owner if is_installed else ""
        return "" if self.uses_ctypes else frames.calling_package(self.stack)

    @property
    def subject(self) -> str:
        """What to call the failing code in a sentence."""
        return self.package or self.owner or "native code"

    @cached_property
    def uses_ctypes(self) -> bool:
        """The user's own code made the call through ctypes, so nothing checked its arguments."""
        through = self.find(library=r"_ctypes\.|libffi|/ctypes/", among=self.stack[:12])
        return bool(through) and not frames.calling_package(self.stack)

    @property
    def culprit(self) -> Thread:
        return self.incident.culprit or Thread()

    def with_trait(self, *traits: Trait) -> Value | None:
        """Those that the failing line names come first."""
        return next((value for value in self.incident.values if set(traits) & set(value.traits)), None)

    @property
    def source(self) -> str:
        """The text of the failing notebook line."""
        place = self.incident.place
        return place.source if place else ""

    @property
    def signal_was_sent(self) -> bool:
        """A process sent the signal, so the stack shows only where the victim happened to be."""
        code = self.fault.code
        if code is None or code > 0:
            return False
        is_abort = self.incident.signal == "SIGABRT" and code == _SENT_BY_TKILL and self.fault.sender != "other"
        return not is_abort

    def died_of(self, *signals: str) -> bool:
        """The process brought one of these signals on itself."""
        return self.incident.signal in signals and not self.signal_was_sent

    @cached_property
    def overflowed_stack(self) -> bool:
        if not self.died_of("SIGSEGV", "SIGBUS"):
            return False
        if self.fault.region:
            return self.fault.region == "stack_guard"
        return recursion.runs_off_the_end(self.stack) or sum(1 + frame.omitted for frame in self.stack) >= 2000

    @property
    def bad_access(self) -> bool:
        """Code used an address that it should not, and neither the stack's end nor a mapped file explains it."""
        if self.overflowed_stack or (self.fault.access == "execute" and not self.owner):
            return False
        if self.fault.region == "file" and not self.is_library(self.fault.path):
            return False
        return self.died_of("SIGSEGV") or (self.died_of("SIGBUS") and self.fault.region == "wild")

    @property
    def gave_up(self) -> bool:
        """The process ended itself, as code does after printing a fatal message."""
        if self.from_log and not self.incident.signal:
            return self.incident.kind in ("crash", "exit", "exception")
        return self.incident.kind == "exit" or self.died_of("SIGABRT")

    def is_library(self, path: str) -> bool:
        return path in self.incident.libraries or bool(re.search(r"\.so(\.\d+)*( \(deleted\))?$", path))

    @cached_property
    def lines(self) -> list[str]:
        nearby = self.incident.nearby_lines
        texts = [*(words for words in self.incident.last_words if words not in nearby), *nearby]
        lines = (line.strip() for text in texts for line in text.splitlines())
        return [line[:_LONGEST_LINE] for line in lines if line]

    def said(self, pattern: str, within: int | None = FINAL_LINES) -> re.Match[str] | None:
        """The latest match among the last lines of output. A log's reader has already left out unrelated lines."""
        lines = self.lines if within is None or self.from_log else self.lines[-within:]
        search = re.compile(pattern).search
        return next((match for line in reversed(lines) if (match := search(line))), None)

    def find(self, function: str = "", library: str = "", among: Sequence[Frame] | None = None) -> Frame | None:
        """The innermost frame whose name, and whose library or source path, hold the patterns."""
        for frame in self.stack if among is None else among:
            if re.search(function, frames.bare_name(frame)) and re.search(library, frame.library or frame.file):
                return frame
        return None

    def worded(self, notebook: str, log: str) -> str:
        """A log's reader has no cells and no magics, and an isolated call is neither rolled back nor reported on."""
        return log if self.incident.activity in ("", "call") else notebook

    @property
    def last_resort(self) -> str:
        """A clause that ends an advice: another version if the code is a released package's, and a bug report."""
        how = self.worded(
            "; `%safe report --markdown` gives a bug report.", f", with this {'log' if self.from_log else 'report'}."
        )
        if self.package:
            return f"try another version of {self.package.partition(' ')[0]}, or report it to its maintainers{how}"
        whom = f"the maintainers of {self.owner}" if self.owner else "the package whose code was running"
        return f"report it to {whom}{how}"


def change_version(package: str) -> str:
    name, _, version = package.partition(" ")
    if re.search(r"\.(so|dylib|dll|pyd)\b|::", name):
        name = f"the package that provides {name}"
    return f"Upgrade {name}{f' from {version}' if version else ''}; if there is no newer version, try an older one."
