"""The long forms of a report: every thread and every frame."""

import html
import re
from collections.abc import Iterator

from safe_torch.base.incident import Frame, Incident, Thread
from safe_torch.base.secrets import mask_fields
from safe_torch.base.words import plain, whole_words
from safe_torch.report import parts, text

# Lab strips <style> and theme variables from untrusted notebooks, so colours are inherited and sizes inline.
# Lines scroll rather than wrap, for a stack with its paths wrapped is a wall of text.
_PRE = '<pre style="white-space: pre; overflow: auto; font-size: 85%; margin: 0.4em 0 0.8em 1.2em">{}</pre>'
_DETAILS = '<details style="margin: 0.3em 0 0.3em 0.5em"{}><summary style="cursor: pointer">{}</summary>{}</details>'
_MOST_THREADS = 40
_COLUMNS = 120
SUMMARY = "All threads, frames and versions"


def _frame_line(frame: Frame) -> str:
    repeats = f"  [and {frame.omitted:,} more frames]" if frame.omitted else ""
    if frame.cell is not None:
        return f"{parts.cell_line(frame)}: {plain(frame.source.strip(), 200)}{repeats}"
    source = f"{frame.file}:{frame.line}" if frame.file else ""
    name = frame.function or f"{frame.address or 0:#x}"
    origin = ", ".join(filter(None, (frame.package, frame.library, source)))
    return f"{plain(name, 300)}  ({plain(origin, 400)}){repeats}"


def _frames(thread: Thread, with_plumbing: bool) -> list[Frame]:
    return ([frame for frame in thread.frames if with_plumbing or not frame.plumbing] or thread.frames)[::-1]


def _stack(thread: Thread, with_plumbing: bool) -> list[str]:
    return [_frame_line(frame) for frame in _frames(thread, with_plumbing)]


def _stack_in_columns(thread: Thread) -> list[str]:
    return ["  ".join(row) for row in text.frame_rows(_frames(thread, False), _COLUMNS)]


def _sections(incident: Incident) -> list[tuple[str, list[str]]]:
    evidence = [f"{finding.rule}: {line}" for finding in incident.findings for line in finding.evidence]
    sections = [
        ("Evidence for the causes", evidence),
        ("Last native output", incident.last_words),
        ("Not restored", incident.state.not_restored if incident.state else []),
        ("Missing from this report", incident.gaps),
        ("Versions", [f"{name} {version}" for name, version in incident.versions.items()]),
    ]
    return [(title, [whole_words(line, 1000) for line in lines]) for title, lines in sections if lines]


def as_html(incident: Incident, saved: str) -> str:
    def block(title: str, lines: list[str], is_open: bool = False) -> str:
        return _DETAILS.format(
            " open" if is_open else "", html.escape(title), _PRE.format(html.escape("\n".join(lines)))
        )

    threads = sorted(incident.threads, key=lambda thread: (not thread.culprit, not thread.runs_cell))
    blocks = [block("The failing stack, innermost last", _stack_in_columns(t), True) for t in threads[:1] if t.culprit]
    blocks += [block(parts.thread_title(thread), _stack(thread, True)) for thread in threads[:_MOST_THREADS]]
    if len(threads) > _MOST_THREADS:
        blocks.append(f"<p>{len(threads) - _MOST_THREADS} more threads are in the report file.</p>")
    blocks += [block(title, lines) for title, lines in _sections(incident)]
    blocks.append(_PRE.format(html.escape(plain(saved))))
    return _DETAILS.format("", SUMMARY, "".join(blocks))


def as_markdown(incident: Incident, home: str) -> str:
    """A bug report to paste into a tracker."""
    incident = mask_fields(incident)  # it may have been saved before a secret in it was known
    summary = [plain(line) for line in _without_next_steps(text.render(incident))]
    stacks = [(parts.thread_title(thread), _stack(thread, False)) for thread in incident.threads if thread.culprit]
    title = f"{parts.ERROR_NAMES[incident.kind]}: {parts.headline(incident)}"
    blocks = [f"### {_inline(title)}", _fenced(summary)]
    for heading, lines in stacks + _sections(incident):
        blocks += [f"**{_inline(heading)}**", _fenced(lines)]
    document = "\n\n".join(blocks)
    return (
        re.sub(rf"(?<![\w/.-]){re.escape(home.rstrip('/'))}(?![\w.-])", "~", document) if home.strip("/") else document
    )


def _without_next_steps(lines: list[str]) -> Iterator[str]:
    """Whoever reads a bug report has no kernel to take them in."""
    is_step = False
    for line in lines:
        is_step = is_step if isinstance(line, text.Continuation) else plain(line).startswith("Next:")
        if not is_step:
            yield line


def _inline(words: str) -> str:
    return re.sub(r"([\\`*_<\[])", r"\\\1", words)


def _fenced(lines: list[str]) -> str:
    body = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"
