"""Whose fault"""

import re

from safe_torch.base import frames
from safe_torch.base.words import whole_words
from safe_torch.diagnosis.clues import Clues, change_version
from safe_torch.diagnosis.families import data
from safe_torch.diagnosis.families.words import is_silent_abort
from safe_torch.diagnosis.importing import being_imported
from safe_torch.diagnosis.rules import DEATHS, Rank, Verdict, rule

_BYPASSES_CHECKS = re.compile(r"\._[^_\W]|ctypes|data_ptr|as_strided|unsafe|unchecked|from_address|check\w* ?= ?False")
_STANDARD_LIBRARY = re.compile(r"/(lib/python[\d.]+|Lib)/")


def is_used_properly(clues: Clues) -> bool:
    """The call went through a public interface, with ordinary inputs."""
    if clues.uses_ctypes or _BYPASSES_CHECKS.search(clues.source) or data.is_odd(clues):
        return False
    if any(value.storage_too_small for value in clues.incident.values) or any(map(frames.is_generated, clues.stack)):
        return False
    return not re.match(r"_[^_]", _entry(clues)) and not being_imported(clues)


def _entry(clues: Clues) -> str:
    """The function of a package that the user's own code called, if that is a Python function."""
    entry = ""
    for frame in clues.stack:
        if frame.python and frames.package_of(frame):
            entry = frame.function
        elif frame.python and not frame.plumbing and not _STANDARD_LIBRARY.search(frame.file):
            return entry
    return ""


def _namespace(clues: Clues) -> str:
    """Some handlers print no libraries at all, but a C++ library's functions begin with its name."""
    if not clues.from_log or any(frame.library or frame.file for frame in clues.native):
        return ""
    names = (re.match(r"(?:\w+ )?(?!std::|__)(\w{3,})::", frame.function) for frame in clues.native[:4])
    return next((f"{name[1]}::*" for name in names if name), "")


def _find_the_message(clues: Clues) -> str:
    if not (clues.from_log and is_silent_abort(clues)):
        return ""
    return "An abort is usually explained on stderr, which an IDE hides, as pytest does without `-s`. "


@rule("package-bug", rank=Rank.SYMPTOM)
def package_bug(clues: Clues) -> Verdict | None:
    """A fault inside a released package that was called through its public interface, with ordinary inputs."""
    if not (clues.bad_access or clues.died_of("SIGABRT")) or not is_used_properly(clues):
        return None
    # Crash reports often give a library's name and no path. Few of those libraries are the user's own.
    site = frames.responsible(clues.stack)
    package = clues.package or (clues.owner if clues.from_log and site and "/" not in site.library else "")
    package = package or _namespace(clues)
    if not package:
        return None
    if clues.find("^os_abort$", among=clues.native):
        return None
    where = f", in {whole_words(frames.bare_name(site).partition('<')[0], 100)}" if site and site.function else ""
    call = f"`{entry}`" if (entry := _entry(clues)).isidentifier() and entry[0] != "_" else "the call"
    return Verdict(
        "possible",
        f"It crashed inside {package}{where}. A public call should raise an error at worst, "
        "so this may be a bug in that release, set off by this input.",
        _find_the_message(clues)
        + f"{change_version(package)} Meanwhile, find the input that does it, or give {call} other options.",
        [f"it crashed in {frames.describe(site or clues.stack[0])}"],
    )


@rule("unknown", DEATHS, Rank.FALLBACK)
def unknown(clues: Clues) -> Verdict | None:
    """A crash or an exit that no other rule fits."""
    advice = f"If it happens again, {clues.last_resort}"
    if clues.from_log and not clues.stack:
        debugger = "" if clues.incident.windows_status else ", or under `gdb -ex run -ex bt --args`"
        advice = f"Get a stack: run it again with `python -X faulthandler`{debugger}."
    if clues.from_log and not (clues.stack or clues.incident.signal):
        advice += " The exit status says more: -9 or 137 usually means that memory ran out."
    advice = _find_the_message(clues) + advice
    return Verdict("certain", "The cause is unknown: the evidence fits no known pattern.", advice, ["no rule fits"])
