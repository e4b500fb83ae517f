"""A failure in a few lines, for a reader who is not looking at its report."""

from safe_torch.base.incident import Incident
from safe_torch.base.words import counted
from safe_torch.report import parts, text


def in_a_line(incident: Incident, seconds_ago: float | None = None) -> str:
    where = "" if incident.cell is None else f" in In[{incident.cell}]"
    when = "" if seconds_ago is None else f", {_ago(seconds_ago)}"
    line = f"{parts.ERROR_NAMES[incident.kind]}{where}{when}: {parts.headline(incident)}."
    return f"{line} {parts.circumstance(incident)}".strip()


def _ago(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def missed(incident: Incident, seconds_ago: float) -> list[str]:
    """The variables may have changed since, so this speaks of what happened to them then."""
    lines = text.labelled("Safe Torch:", in_a_line(incident, seconds_ago), text.RED) + _line_and_cause(incident)
    if incident.state:
        lines += text.labelled("State at that point:", " ".join(parts.state_in_words(incident.state)), most=8)
    return [*lines, "%safe report shows the latest report."]


def hidden(incident: Incident) -> list[str]:
    lines = text.labelled("Safe Torch:", in_a_line(incident), text.RED) + _line_and_cause(incident)
    lines += text.state_lines(incident.state) if incident.state else []
    return [*lines, "The whole report is at the end of this cell's output. %safe report shows it too."]


def _line_and_cause(incident: Incident) -> list[str]:
    where, source = parts.place(incident)
    lines = [f"{where}: {source}" if source else where] if where else []
    lines += filter(None, (parts.items_in_words(scope, []) for scope in incident.scopes))
    return lines + [line for finding in parts.causes(incident)[:1] for line in text.finding_lines(finding)]
