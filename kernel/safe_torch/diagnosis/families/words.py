"""Its own words"""

import re
from itertools import takewhile

from safe_torch.base import complaints, patterns
from safe_torch.base.complaints import Gravity
from safe_torch.base.incident import Certainty
from safe_torch.base.words import whole_words
from safe_torch.diagnosis.clues import FINAL_LINES, Clues
from safe_torch.diagnosis.families.resources import small_allocation
from safe_torch.diagnosis.rules import DEATHS, Rank, Verdict, rule

# Room for an exception's own multi-line text, or a backtrace, after the line that matters.
LONG_MESSAGE = 60
_LONGEST_QUOTATION = 850
# What a message is about, whichever library wrote it, and the first thing to try then.
_TOPICS = (
    (
        r"concurren|thread.?safe|(multiple|different|another) threads?|re-?entran|Already (mutably )?borrowed",
        "Call it from one thread at a time: use a lock, or processes in place of threads.",
    ),
    (
        r"numeric_limits|INT\d*_MAX|too (long|large|big|many)|overflow|exceed|2 ?GB",
        "Some size may be beyond a fixed limit: pass shorter or smaller input, or split it.",
    ),
    (
        r"out.of.(range|bounds)|bounds check|_M_range_check",
        "An index may be out of range: compare the `min()` and `max()` of ids and labels with what they index.",
    ),
    (r"\bnan\b|\binf\b|finite", "Check the input for NaN and infinity, as with `np.isfinite(a).all()`."),
    (r"\bempty\b|size\(\) > 0|non-?empty", "Check that no input is empty."),
    (r"No space left|quota", "Free some disk space, in the temporary folder too."),
    (r"Too many open files", "Close files sooner, or raise `ulimit -n`."),
    (
        r"No such file|file.{0,20}not (found|exist)|Permission denied|(not|n't|to) open",
        "Check that path and its permissions.",
    ),
    (
        r"no entry|not found|unknown (key|id|token|name)|on a `None` value",
        "Look for a key, id or name that is not there.",
    ),
    (
        r"version|incompatible|\bABI\b|(built|compiled) (against|with)",
        "Look for a mismatch of versions, and reinstall or rebuild the packages so that they fit each other.",
    ),
    (
        r"^(?=.*(unsupported|not support)).*(system|platform|CPU|processor|hardware|architecture|\bOS\b)",
        "The library may have been built for another kind of machine: upgrade its package, or build it here.",
    ),
    (r"\b(shapes?|dims?|dimensions?|strides?|dtype)\b|mismatch", "Check the shapes and types of the arguments."),
    (
        r"mutex lock failed: Invalid argument|driver shutting down",
        "Something may have been used before it was set up, or after it was destroyed. "
        "If this was at exit, close that library's objects and threads first.",
    ),
    (r"Destroyed while|still running", "Keep a reference to that object, and stop it before the program ends."),
)


def quoted(message: str) -> str:
    return f'"{whole_words(message.strip(), _LONGEST_QUOTATION)}"'


def heed(clues: Clues, message: str) -> str:
    """The advice that goes with a quotation."""
    general = "Do what the message says, or change the input or option that it names."
    first = next((advice for topic, advice in _TOPICS if re.search(topic, message, re.IGNORECASE)), general)
    return f"{first} Failing that, {clues.last_resort}"


def is_silent_abort(clues: Clues) -> bool:
    return clues.died_of("SIGABRT") and not complaints.last_complaint(clues.lines[-LONG_MESSAGE:])


@rule("uncaught-cxx-exception", rank=Rank.WORDS)
def uncaught_cxx_exception(clues: Clues) -> Verdict | None:
    """An abort after the C++ runtime reports an exception that nothing caught."""
    if not clues.died_of("SIGABRT"):
        return None
    message = clues.said(patterns.CXX_EXCEPTION, LONG_MESSAGE if _may_have_terminated(clues) else 2)
    if not message or "bad_alloc" in message["type"]:
        return None
    # libstdc++ gives the exception's text a line of its own, and libc++ does not.
    what = clues.said(r"what\(\): +(.+)", LONG_MESSAGE)
    text = what[1] if what else message.string[message.end() :].strip("' ")
    kind = message["type"].partition(": ")[0]
    text = text if what or kind == message["type"] else message.string.partition(f"{kind}: ")[2]
    if reason := not text and clues.said(r"uncaught exception '\w+', reason: '(.+)'", LONG_MESSAGE):
        text = reason[1]  # Objective-C's comes first
    cause = f"A C++ exception ({kind}) was thrown, and nothing caught it"
    cause += f": {quoted(text)}" if text else "."
    return Verdict("certain", cause, heed(clues, f"{kind} {text}"), [message[0]])


def _may_have_terminated(clues: Clues) -> bool:
    return not clues.native or bool(clues.find("terminate") or clues.find(library=r"lib(std)?c\+\+"))


@rule("rust-abort", DEATHS, Rank.WORDS)
def rust_panic(clues: Clues) -> Verdict | None:
    """An abort after a Rust panic, or a log that ends with one."""
    if not (clues.died_of("SIGABRT") or (clues.from_log and clues.gave_up)):
        return None
    if clues.said(patterns.RUST_OVERFLOW) or clues.said(patterns.FAILED_ALLOCATION):
        return None
    # Most panics become Python exceptions and are survived, so a panic's text alone is not enough.
    aborted = clues.find(r"rust_panic|panicking::|__rust_abort|abort_internal") or clues.said(patterns.RUST_ABORT)
    panic = clues.said(patterns.RUST_PANIC, LONG_MESSAGE if aborted else 4)
    message = panic or clues.said(patterns.PANIC_EXCEPTION) or clues.said(patterns.RUST_ABORT)
    if not message:
        return None
    text = message.string
    if panic:
        # The first panic is the reason for any others. Since Rust 1.73 its message is on the next line.
        first = next(index for index, line in enumerate(clues.lines) if re.search(patterns.RUST_PANIC, line))
        text = " ".join(clues.lines[first : first + (2 if clues.lines[first].endswith(":") else 1)])
    return Verdict("certain" if aborted else "likely", f"Rust code panicked: {quoted(text)}", heed(clues, text), [text])


@rule("failed-assertion", rank=Rank.WORDS)
def failed_assertion(clues: Clues) -> Verdict | None:
    """An abort just after a failed `assert` or `CHECK`."""
    verdict = _quote_last_complaint(clues) if clues.died_of("SIGABRT") else None
    return verdict if verdict and re.search(patterns.ASSERTION, verdict.evidence[0]) else None


@rule("own-words", DEATHS, Rank.WORDS)
def own_words(clues: Clues) -> Verdict | None:
    """Any other message that looks fatal or states a trouble, among the last lines before the process ends."""
    return None if failed_assertion(clues) else _quote_last_complaint(clues)


def _quote_last_complaint(clues: Clues) -> Verdict | None:
    if (
        clues.signal_was_sent
        or clues.incident.signal == "SIGKILL"
        or (clues.said(patterns.HANDLED_SIGNAL) and not clues.from_log)
    ):
        return None
    if uncaught_cxx_exception(clues) or rust_panic(clues):
        return None
    final = 30 if clues.find("LogMessage") else FINAL_LINES  # glog prints a backtrace under its message
    lines = clues.lines if clues.from_log else complaints.last_lines(clues.lines, final)
    if small_allocation(clues):  # a result of the trouble, which may have been stated just before
        lines = list(takewhile(lambda line: not re.search(patterns.FAILED_ALLOCATION, line), lines))
    complaint = complaints.last_complaint(lines)
    if not complaint or complaint.gravity is Gravity.REMARK:
        complaint = complaints.plain_statement(lines) or complaint
    if not complaint:
        return None
    # Code that means to stop does so itself. Before a fault, an earlier message may be about anything.
    if not clues.gave_up and not (
        complaint.gravity is Gravity.FATAL or (complaint.is_last and complaint.gravity is Gravity.ERROR)
    ):
        return None
    is_final = complaint.gravity is Gravity.FATAL or (complaint.is_last and not clues.from_log)
    is_seen_to_end = not (clues.from_log and clues.incident.kind == "exit" and not clues.incident.last_words)
    certainty: Certainty = "likely" if clues.gave_up and is_final and is_seen_to_end else "possible"
    who = clues.package or clues.owner or "The program"
    opening = f"{who} gave up, saying" if certainty == "likely" else "The last complaint before the failure was"
    advice = heed(clues, complaint.text)
    if complaint.hint:
        advice = f"Do what the message suggests. Failing that, {clues.last_resort}"
    return Verdict(certainty, f"{opening}: {quoted(f'{complaint.text} {complaint.hint}')}", advice, [complaint.text])
