"""The short report: the error's traceback, which is all that nbconvert and papermill show."""

import itertools
import textwrap

from safe_torch.base.incident import Finding, Frame, Incident, State, Thread
from safe_torch.base.words import cells_in_words, plain, whole_words
from safe_torch.report import excerpt, parts

MOST_LINES = 40
_WIDTH = 100
_INDENT = " " * len("State: ")
_LEAST_FUNCTION_WIDTH = 70
# In Lab, cyan and the bold colours fade into an error's background in one theme or the other, and "faint" is ignored.
BOLD, RED, GREEN, GREY = "1", "31", "32", "38;5;244"


class Continuation(str):
    """A line that only carries on the sentence above it."""


def _coloured(code: str, text: str) -> str:
    return f"\x1b[{code}m{text}\x1b[0m"


def labelled(label: str, text: str, colour: str = BOLD, most: int = 4) -> list[str]:
    opening = f"{label} ".ljust(len(_INDENT))
    wrapper = textwrap.TextWrapper(_WIDTH, opening, _INDENT, break_long_words=False, break_on_hyphens=False)
    lines = wrapper.wrap(text) or [opening]
    if len(lines) > most:
        lines[most - 1 :] = [_INDENT + " ".join(line.strip() for line in lines[most - 1 :])]
    return [_coloured(colour, label) + lines[0][len(label) :], *map(Continuation, lines[1:])]


def render(incident: Incident, saved: str = "", with_values: bool = False) -> list[str]:
    """It ends with what the reader needs most. When it is too long, the evidence gives way.

    Only for the user's own eyes is it `with_values`: those of the loop variables and the arguments.
    """
    from safe_torch.diagnosis import next_steps  # not needed until something goes wrong

    steps = next_steps(incident)
    for frames, words, findings in ((8, 5, 3), (6, 3, 2), (4, 2, 1), (2, 1, 1)):
        ending = [line for finding in parts.causes(incident)[:findings] for line in finding_lines(finding)]
        ending += parts.repeats(incident)[:1]
        ending += labelled("Next:", " ".join(steps)) if steps else []
        ending += state_lines(incident.state) if incident.state else []
        evidence = _evidence(incident, frames, words, with_values)
        evidence += [_coloured(GREY, plain(saved))] if saved else []
        if len(evidence) + len(ending) < MOST_LINES:
            break
    return [*evidence[: MOST_LINES - 1 - len(ending)], "", *ending]


def split_ending(lines: list[str]) -> tuple[list[str], list[str]]:
    """A rendered report's evidence, and its Cause, Try and State."""
    gap = max(index for index, line in enumerate(lines) if not line)
    return lines[:gap], lines[gap:]


def _evidence(incident: Incident, most_frames: int, most_words: int, with_values: bool) -> list[str]:
    lines = [f"{_coloured(RED, parts.ERROR_NAMES[incident.kind])}: {_coloured(BOLD, parts.headline(incident))}"]
    lines += filter(None, [parts.circumstance(incident)])
    lines += place_and_stacks(incident, most_frames)
    lines += filter(None, [parts.access(incident.fault)])
    if words := excerpt.telling_lines(incident.last_words, most_words):
        lines += ["Its last words:", *(f"    {whole_words(line, 200)}" for line in words)]
    when = " (before the cell)" if incident.values_before_cell else ""
    values = incident.values[: most_words + 1]
    lines += filter(None, (parts.items_in_words(scope, values) for scope in incident.scopes if with_values))
    lines += [parts.value_in_words(value) + when for value in values]
    lines += [plain(f"NumPy had warned: {warning}", 200) for warning in incident.warnings[-1:]]
    lines += parts.memory_in_words(incident)
    lines += [f"Missing: {plain(gap, 240)}" for gap in incident.gaps[:2]]
    return lines


def place_and_stacks(incident: Incident, most_frames: int) -> list[str]:
    caller = parts.caller(incident)
    lines = _cell_and_source(parts.cell_line(caller), plain(caller.source.strip(), 160)) if caller else []
    place = _cell_and_source(*parts.place(incident))
    threads = sorted((thread for thread in incident.threads if thread.culprit), key=lambda thread: not thread.runs_cell)
    if len(threads) == 1 and not (threads[0].runs_cell or threads[0].waits_for):
        if any(frame is incident.place for frame in threads[0].frames):
            return lines + _heading(incident, threads[0], ":") + place + _stack(incident, threads[0], most_frames)
        # A library's own thread has no Python frames; the cell's thread shows which call it was working for.
        threads[:0] = [thread for thread in incident.threads if thread.runs_cell and not thread.waits_for]
    lines += place
    for thread in threads[:4]:
        stack = _stack(incident, thread, max(most_frames - 2 * (len(threads[:4]) - 1), 2))
        lines += _heading(incident, thread, ":" if stack else "") + stack
    return lines


def _cell_and_source(where: str, source: str) -> list[str]:
    return ([_coloured(GREEN, where)] if where else []) + ([f"    {source}"] if source else [])


def _heading(incident: Incident, thread: Thread, ending: str) -> list[str]:
    if not thread.waits_for and (thread.runs_cell or incident.child):
        return []
    failed_here = "" if thread.waits_for or thread.process else " is where it failed"
    return [parts.thread_title(thread) + failed_here + ending]


def _stack(incident: Incident, thread: Thread, most_frames: int) -> list[str]:
    inner = list(itertools.takewhile(lambda frame: frame is not incident.place, thread.frames))
    frames = excerpt.telling_frames(inner, most_frames)
    if not thread.culprit:
        frames = [frame for frame in frames if frame.package or frame.cell is not None or _is_users(frame)]
    rows = (row for row, _ in itertools.groupby(frame_rows(frames[::-1], _WIDTH - 6)))  # inlining makes twins
    return [f"    {_coloured(GREEN if 'Cell In[' in origin else GREY, origin)}  {name}" for origin, name in rows]


def _is_users(frame: Frame) -> bool:
    return not frame.plumbing and not frame.python and not frame.library.startswith(("/lib", "/usr/lib"))


def frame_rows(frames: list[Frame], width: int) -> list[tuple[str, str]]:
    """Each frame's package and file, aligned, and as much of its function as fits beside them."""
    origins = [parts.frame_origin(frame) for frame in frames]
    packages, files = (max((len(origin[column]) for origin in origins), default=0) for column in (0, 1))
    rows = []
    for frame, (package, file) in zip(frames, origins, strict=True):
        origin = package.ljust(packages + 2 if packages else 0) + file.ljust(files)
        function = parts.frame_function(frame, max(width - len(origin), _LEAST_FUNCTION_WIDTH))
        if frame.omitted:
            function += f"  [recursion: at least {frame.omitted:,} more frames]"
        rows.append((origin, function))
    return rows


def finding_lines(finding: Finding) -> list[str]:
    label = "Cause:" if finding.certainty == "certain" else f"Cause ({finding.certainty}):"
    return labelled(label, whole_words(finding.cause, 1000), most=8) + labelled(
        "Try:", whole_words(finding.advice, 600)
    )


def state_lines(state: State) -> list[str]:
    colour = RED if state.outcome == "lost" or state.lost_cells else GREEN
    return labelled_state(parts.state_in_words(state), colour)


def labelled_state(sentences: list[str], colour: str = GREEN) -> list[str]:
    return labelled("State:", " ".join(sentences), colour, most=8)


def stall_notice(incident: Incident, seconds: float) -> list[str]:
    duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    opening = f"Safe Torch: no progress for {duration}. The cell is still running, but blocked."
    findings = [line for finding in incident.findings[:2] for line in finding_lines(finding)]
    closing = "This note goes away if the cell goes on. Press Stop to interrupt it."
    return [_coloured(BOLD, plain(opening)), *place_and_stacks(incident, 8), "", *findings, closing]


def stop_offer(incident: Incident, state: State, has_checkpoint: bool, may_be_vscode: bool) -> list[str]:
    subject = "the widget's callback" if incident.activity == "widget callback" else "the running code"
    if incident.cell is not None:
        subject = f"the cell In[{incident.cell}]"
    if state.outcome == "lost":
        cost = "That would lose all variables: there is no snapshot."
    else:
        as_of = f"after In[{state.as_of}]" if state.as_of else "at the start"
        cost = f"That loses its progress; the variables return to how they were {as_of}."
        if state.lost_cells:
            cost += f" It also loses the effects of {cells_in_words(state.lost_cells)}."
    if has_checkpoint:
        cost += " %safe rescue could then bring back its latest checkpoint."
    offer = labelled("Press Stop again to force it.", cost)
    if may_be_vscode:
        offer += labelled(
            "In VS Code:", "it ignores Stop for 10 s, then offers a restart. Cancel that and press again."
        )
    opening = f"Safe Torch: {subject} has not stopped yet."
    return [_coloured(BOLD, opening), *place_and_stacks(incident, 6), "", *offer]
