"""The text that `safe-torch explain` prints."""

import re
import textwrap
from collections.abc import Sequence

from safe_torch.base import frames, windows
from safe_torch.base.incident import Finding, Frame, Incident
from safe_torch.base.words import counted, plain, signal_in_words, whole_words
from safe_torch.report import parts

_WIDTH = 110
_MOST_FAILURES = 5
_MOST_FINDINGS = 3
_MOST_FRAMES = 8
_MOST_WORDS = 3
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_KINDS = {
    "crash": "a crash",
    "exit": "a fatal error",
    "deadlock": "a deadlock",
    "forced_stop": "a forced stop",
    "out_of_memory": "out of memory",
    "stall": "a hang or a long wait",
    "exit_hang": "a hang at exit",
    "slow_exit": "a slow exit",
    "exception": "an exception",
    "timeout": "a timeout",
}


def render(incidents: Sequence[Incident]) -> str:
    """Each failure with its findings. Of very many, the first few and the last."""
    numbered = list(enumerate(incidents, 1))
    if len(numbered) > _MOST_FAILURES:
        numbered[_MOST_FAILURES - 1 : -1] = []
    told: set[str] = set()
    sections = []
    for number, incident in numbered:
        label = f"Failure {number} of {len(incidents)}" if len(incidents) > 1 else "Failure"
        fresh = [finding for finding in parts.causes(incident)[:_MOST_FINDINGS] if finding.cause not in told]
        told.update(finding.cause for finding in fresh)
        conclusion = [line for finding in fresh for line in _finding(finding)]
        if not fresh:
            conclusion = ["Cause: as above." if incident.findings else "Cause: unknown. No rule fits the evidence."]
        conclusion += parts.repeats(incident)
        sections.append("\n".join([f"{label}: {_headline(incident)}", *_evidence(incident), "", *conclusion]))
    if hidden := len(incidents) - len(numbered):
        sections.append(f"Not shown: {counted(hidden, 'failure')}. Use --json to see them.")
    return "\n\n".join(sections)


def _headline(incident: Incident) -> str:
    what, program = _ending(incident), frames.file_name(incident.program)
    owner = frames.owner(incident.stack) or frames.calling_package(incident.stack)
    if owner and program and owner != program:
        owner += f", running {program}"
    return plain(f"{what}{',' if ',' in what else ''} in {owner or program}" if owner or program else what, _WIDTH)


def _ending(incident: Incident) -> str:
    if status := windows.STATUSES.get(incident.windows_status or 0):
        return f"{status.words} (Windows status 0x{incident.windows_status:08X})"
    if incident.signal:
        return signal_in_words(incident.signal)
    if incident.kind == "exit" and incident.exit_status is not None:
        return f"an exit with status {incident.exit_status}"
    return incident.ending or ("a backtrace" if incident.kind == "crash" and incident.stack else _KINDS[incident.kind])


def _evidence(incident: Incident) -> list[str]:
    lines = [f"  > {whole_words(words, 2 * _WIDTH)}" for words in incident.last_words[-_MOST_WORDS:]]
    main = next((thread.frames for thread in incident.threads if thread.runs_cell), [])
    if main and not incident.stack:
        lines.append("  The main thread was at:")
    lines += _stack([frame for frame in incident.stack or main if not frame.file.startswith("<frozen importlib")])
    if (place := incident.place) is not None:
        lines.append(plain(f"  Cell In[{place.cell}], line {place.line}: {place.source.strip()}", _WIDTH))
    return lines + [f"  {plain(gap, _WIDTH)}" for gap in incident.gaps[:2]]


def _stack(stack: Sequence[Frame]) -> list[str]:
    """The innermost frames, with a run of nameless or equal ones on one line."""
    # libc's steps from `abort` to the signal are always the same.
    aborts = [index for index, frame in enumerate(stack[:6]) if frames.bare_name(frame) in ("abort", "__GI_abort")]
    stack = stack[aborts[0] :] if aborts else stack
    runs: list[tuple[tuple[str, str], int]] = []
    for frame in stack:
        row = (_place(frame), _name(frame))
        repeats = runs.pop()[1] if runs and runs[-1][0] == row else 0
        runs.append((row, repeats + 1))
    shown = runs[:_MOST_FRAMES]
    column = max((len(place) for (place, _), _ in shown), default=0)
    lines = [
        plain("  " + f"{place:{column}}  {name}"[0 if column else 2 :], _WIDTH - 14)
        + (f"  ({count} frames)" if count > 1 else "")
        for (place, name), count in shown
    ]
    rest = sum(1 + frame.omitted for frame in stack) - sum(count for _, count in shown)
    return [*lines, f"  ... and {counted(rest, 'more frame')}"] if rest > 0 else lines


def _place(frame: Frame) -> str:
    if frame.library or not frame.file:
        return plain(frames.file_name(frame.library), 32)
    return plain(frames.file_name(frame.file), 32) + (f":{frame.line}" if frame.line else "")


def _name(frame: Frame) -> str:
    """Without template arguments, which bury the name."""
    name, nested = frame.function[:2000], 1
    while nested:
        name, nested = _TEMPLATE_ARGUMENTS.subn("\0", name)
    name = name.replace("\0", "<...>") if not frame.python and not name.startswith("\0") else frame.function
    return frames.bare_name(Frame(name)) or "(no symbol)"


def _finding(finding: Finding) -> list[str]:
    label = "Cause" if finding.rule == "unknown" else f"Cause ({finding.certainty})"
    return [*_wrapped(f"{label}: {finding.cause}"), *_wrapped(f"Try: {finding.advice}")]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(plain(text), _WIDTH, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False)
