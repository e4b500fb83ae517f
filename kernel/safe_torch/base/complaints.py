"""Tells a program's complaints from its chatter, knowing no library: by the shapes that fatal messages take."""

import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple


class Gravity(IntEnum):
    NONE = 0
    REMARK = 1  # signed by a component, as in "QThread: Destroyed while running"
    ERROR = 2
    FATAL = 3  # says that the program cannot go on


class Complaint(NamedTuple):
    text: str
    gravity: Gravity
    hint: str = ""  # the lines after it that say what to do
    is_last: bool = True  # nothing else was printed afterwards


_FATAL = re.compile(
    r"\b(FATAL|CRITICAL|PANIC|Fatal( [\w-]{1,20}){0,2} error|fatal (\w{1,20} )?error|Fatal:|LLVM ERROR|ERROR STOP)\b"
    r"|\b(Check|CHECK|Assertion|ASSERT|Assert|assertion|Verify|VERIFY)\b.{0,600}\b(failed|FAILED|failure)\b"
    r"|\b[A-Z]{2,20}_ASSERT(: |\(.{1,600}\) failed)"
    r"|failed assertion|panicked at|what\(\): |uncaught exception|^\s{0,4}STOP \S|\bunrecoverable\b"
    r"|\b([Aa]borting|[Tt]erminating|is [Tt]erminated|[Ee]xiting now)([:!.,]|$| (due to|because|with|app|process"
    r"|execution)\b)"
    r"|(^|: )F(\d{4} [\d:.]{8,26} +\d{1,16})? \S{1,200}:\d{1,6}\]"
    r"|\w\.(cc|cpp|cu|c|h)\(\d{1,6}\) \[.{1,400}\]|\[Fatal\]|^\[F\d{0,4} |^OMP: Error #\d"
)
_ERROR = re.compile(
    r"\b(ERROR|Error|error)\b( ?[:\]#(!]| -| in | at | while | on | code )|\b\w{1,60}(Error|Exception)\b ?[:(]"
    r"|(^|: )(Failed|Cannot|Can't|Could not|Couldn't|Unable|Invalid|Illegal|Unsupported|Too many|Out of) "
    r"|^[\w.:/+\[\]()<>-]{2,120} ?: .{0,200}\b(failed|cannot|can't|could not|unable to|invalid|illegal|must"
    r"|too \w{3,5})\b"
    r"|\billegal value\b"
)
_REMARK = re.compile(r"^(?!Note|Hint|Epoch|Step)[A-Za-z]{1,30}[A-Z_:.][\w:.()]{0,60}: ([A-Za-z']{1,30},? ){3}")
# Healthy programs print these all the time.
_HARMLESS = re.compile(
    r"(?i:\bwarn(ing)?\b)|\w{1,40}Warning\b|\b(INFO|DEBUG)\b|(^|: |\[)[IW](\d{3,4})? \S"
    r"|Unable to register cu\w{2,5} factory"
    r"|^\s{0,12}(raise|except|assert|return|if|def|class|import|print)\b"
)
# A person who posts a log writes round it.
_PROSE = re.compile(r"(^|[\s(])(I|I'm|I've|[Mm]y|[Tt]hanks|[Aa]nyone)[ ,]|\?$|^(#{2,6}|[-*]) [A-Za-z]{2}")
# These say that the program is ending, and nothing of why.
_EPITAPH = re.compile(
    r"\W{0,8}((The )?([Pp]rogram|[Pp]rocess|[Ee]xecution|[Aa]pplication) (is |was |will (be |now )?)?)?"
    r"([Aa]bort(ed|ing)?|[Tt]erminat(ed|ing|e)|[Ee]xiting( now)?|STOP|ERROR STOP)( \d{1,3})?"
    r"( (with|due to|because of) (an? )?(\w{1,20} )?errors?)?\W{0,8}$"
)
_SAYS_NOTHING = re.compile(
    r"terminate called (after|recursively)|Check failure stack trace|A fatal error has been detected by the Java"
    r"|Fatal Python error: (Segmentation|Aborted|Bus error|Illegal instruction|Floating)|ChildFailedError"
    r"|Caught signal \d|^(Illegal instruction|Bus error|Segmentation fault): ?\d{1,2}$"
    r"|CalledProcessError|srun: error|CANCELLED AT|non-unwinding panic"
    r"|^ {0,40}[A-Z]{5,8}( {1,40}[\d.%]{1,20}){2,12}$"  # a row in a table of classes
)
_HINT = re.compile(
    r"^[-*] \S|\b([Hh]int|HINT|[Tt]ry|[Pp]lease|[Cc]onsider|[Ss]et|[Uu]se|[Ii]ncrease|[Rr]educe|[Rr]ebuild"
    r"|[Ii]nstall)\b"
)
_MOST_HINTS = 4
# A sentence that states a trouble, with none of the marks of an error message.
_TROUBLE = re.compile(
    r"(?i)\b((does|do|did|is|are|was|were|has|have) ?(not|n't) (been )?"
    r"(match|support|exist|fit|work|compatible|implemented|found|available|allowed|permitted|initiali[sz]ed|built)"
    r"\w{0,2}|mismatch(ed)?|incompatible|unsupported|not enough|no longer"
    r"|(is|are) (corrupt\w{0,2}|required|missing|too \w{3,5})"
    r"|(built|compiled) (against|for|with) .{1,200} but"
    r"|must (be|not|have)|cannot|can't|could not|failed to|unable to|exceed(s|ed))\b"
)
_ABOUT_THE_CRASH = re.compile(r"(?i)crash|segfault|:$|\b(we|you're|it's)\b")  # a poster's words, not the program's
_SENTENCE = re.compile(r"(\S{1,80} ){5}")
# A row of a table of settings, registers or options, or a heading or a rule in one.
_ROW = re.compile(
    r"(?P<key>[A-Za-z][\w ()/.,+-]{0,40}?) ?[:=](?: |$)|--?[a-z][\w-]{0,40}\b|[-=*_ ]{4,}$|[A-Z][A-Z\d ]{8,}$"
)
_FEWEST_ROWS, _MOST_STRAYS, _LINES_ABOVE = 10, 2, 16
_GOES_ON = re.compile(r"(:|panicked at \S{1,300})$")


def gravity(line: str) -> Gravity:
    if _SAYS_NOTHING.search(line) or _PROSE.search(line):
        return Gravity.NONE
    if _FATAL.search(line):
        return Gravity.FATAL
    if "NCCL WARN" in line:  # its only word on why a call is about to fail
        return Gravity.ERROR
    if _HARMLESS.search(line):
        return Gravity.NONE
    if _ERROR.search(line):
        return Gravity.ERROR
    return Gravity.REMARK if _REMARK.search(line) else Gravity.NONE


def last_complaint(lines: Sequence[str]) -> Complaint | None:
    """The latest of the gravest messages, with the next line if it goes on there."""
    gravities = [gravity(line) for line in lines]
    for index, line in enumerate(lines):
        if _EPITAPH.match(line):
            # The reason is on the line above, whatever that looks like.
            if index and gravities[index] and not _HARMLESS.search(lines[index - 1]):
                gravities[index - 1] = max(gravities[index - 1], Gravity.ERROR)
            gravities[index] = Gravity.NONE
        elif gravities[index] is Gravity.REMARK and index < len(lines) - 1:
            gravities[index] = Gravity.NONE
    gravest = max(gravities, default=Gravity.NONE)
    if gravest is Gravity.NONE:
        return None
    index = max(index for index, each in enumerate(gravities) if each is gravest)
    end = index + (2 if _GOES_ON.search(lines[index]) else 1)
    message = [line for line in lines[index:end] if not _SAYS_NOTHING.search(line)]
    after = [line for line in lines[end:] if not (_SAYS_NOTHING.search(line) or _EPITAPH.match(line))]
    hints = list(takewhile(_is_hint, after[:_MOST_HINTS]))
    return Complaint(" ".join(message), gravest, " ".join(hints), is_last=len(hints) == len(after))


def plain_statement(lines: Sequence[str]) -> Complaint | None:
    """The first sentence that states a trouble, if little follows it but more sentences and a table."""
    found, strays = None, 0
    has_table = len(set(map(_key, lines))) >= _FEWEST_ROWS / 2  # `last_lines` keeps only its end
    for line in reversed(_unwrapped(lines)):
        is_sentence = _SENTENCE.match(line) or _TROUBLE.search(line)
        if _TROUBLE.search(line) and " " in line:
            if not any(shape.search(line) for shape in (_HARMLESS, _PROSE, _ABOUT_THE_CRASH, _SAYS_NOTHING)):
                found = Complaint(line, Gravity.ERROR, is_last=line.endswith(lines[-1]))
        elif has_table and _ROW.match(line):
            continue
        elif not (is_sentence and line[0].isupper()) and (strays := strays + 1) > _MOST_STRAYS:
            break
    return found


def _unwrapped(lines: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for line in lines:
        is_open = joined and _SENTENCE.match(joined[-1]) and re.search(r"[a-z,]$", joined[-1])
        if is_open and re.match(r"[a-z]+ [\w'\"]", line) and not _HARMLESS.search(joined[-1]):
            joined[-1] += f" {line}"
        else:
            joined.append(line)
    return joined


def last_lines(lines: Sequence[str], count: int) -> list[str]:
    """The last `count` lines. If the output ends in a long table, also those above it, which say why it was printed."""
    start, strays, keys = len(lines), 0, list[str]()
    for index in reversed(range(len(lines))):
        if key := _key(lines[index].strip()):
            start, strays = index, 0
            keys.append(key)
        elif lines[index].strip() and (strays := strays + 1) > _MOST_STRAYS:
            break
    is_table = len(set(keys)) >= max(_FEWEST_ROWS, len(keys) / 2)  # a log of progress repeats its keys
    cut = max(len(lines) - count, 0)
    return [*(lines[max(start - _LINES_ABOVE, 0) : min(start, cut)] if is_table else ()), *lines[cut:]]


def _key(line: str) -> str:
    row = _ROW.match(line)
    return re.sub(r"\d", "", row["key"] or row[0]) if row and gravity(line) < Gravity.FATAL else ""


def _is_hint(line: str) -> bool:
    return bool(_HINT.search(line)) and "RUST_BACKTRACE" not in line and not _PROSE.search(line.lstrip("-* "))
