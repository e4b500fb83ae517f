"""Runs the rules and orders what they find."""

from collections.abc import Sequence
from dataclasses import replace

from safe_torch.base.incident import Finding, Incident
from safe_torch.diagnosis import families  # noqa: F401  (importing a family registers its rules)
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.rules import RULES, Rank

_CERTAINTIES = ("certain", "likely", "possible")

_MOST_THREADS = 32

_Ranked = tuple[Rank, Finding]


def diagnose(incident: Incident, history: Sequence[Incident] = ()) -> list[Finding]:
    """Findings, best first. `history` holds other failures on the same machine."""
    if incident.snapshot_timeout is not None:
        return []  # nothing is known to be wrong
    clues = Clues(incident, history)
    ranked = _apply_rules(clues)
    if clues.from_log and incident.kind == "crash" and not incident.signal and incident.stack:
        found = {finding.rule for _, finding in ranked}
        ranked += [(rank, finding) for rank, finding in _guess_from_stack(incident) if finding.rule not in found]
    if clues.from_log and not incident.signal and all(rank >= Rank.SYMPTOM for rank, _ in ranked):
        ranked += _guess_from_other_threads(incident)
    likely = {rank for rank, finding in ranked if finding.certainty != "possible" and rank < Rank.SYMPTOM}
    needless = {Rank.SYMPTOM} if likely else set()
    if any(rank is Rank.CAUSE and _explains_the_words(finding, clues) for rank, finding in ranked):
        needless.add(Rank.WORDS)
    if any(rank < Rank.FALLBACK for rank, _ in ranked):
        needless.add(Rank.FALLBACK)
    ranked.sort(key=lambda pair: _order(*pair))
    return [finding for rank, finding in ranked if rank not in needless]


def diagnose_again(report: Incident) -> list[Finding]:
    """Today's rules may know more. But only the saved findings saw earlier reports, and older reports hold less."""
    ranks = {rule.name: rule.rank for rule in RULES}
    from_history = [finding for finding in report.findings if ranks.get(finding.rule) is Rank.PATTERN]
    fresh = diagnose(report)
    if report.findings and all(ranks[finding.rule] is Rank.FALLBACK for finding in fresh):
        return report.findings if report.findings[0] not in from_history else fresh + from_history
    return fresh + from_history


def has_certain_cause(incident: Incident) -> bool:
    """To be certain of a quotation, a repeat or our own ignorance is not that."""
    causes = {rule.name for rule in RULES if rule.rank is Rank.CAUSE}
    return any(finding.certainty == "certain" and finding.rule in causes for finding in incident.findings)


def _explains_the_words(finding: Finding, clues: Clues) -> bool:
    """A cause that was inferred from the stack or the data must not push aside what the failing code itself said."""
    is_quoting = any(evidence in line for evidence in finding.evidence for line in clues.lines)
    return finding.certainty == "certain" or (finding.certainty == "likely" and is_quoting)


def _order(rank: Rank, finding: Finding) -> tuple[bool, bool, Rank, int]:
    is_answer = rank <= Rank.WORDS and finding.certainty != "possible"
    return not is_answer, rank is not Rank.WORDS, rank, _CERTAINTIES.index(finding.certainty)


def _apply_rules(clues: Clues) -> list[_Ranked]:
    # An exception that reached a log ended its program.
    kind = "exit" if clues.from_log and clues.incident.kind == "exception" else clues.incident.kind
    kind = "forced_stop" if kind == "timeout" else kind
    return [
        (rule.rank, Finding(rule.name, verdict.certainty, verdict.cause, verdict.advice, list(verdict.evidence)))
        for rule in RULES
        if kind in rule.kinds and (verdict := rule.check(clues))
    ]


def _guess_from_other_threads(incident: Incident) -> list[_Ranked]:
    """A dump does not say which thread holds the others up, so the first that a hang's rule fits is a suspect."""
    for thread in incident.threads[:_MOST_THREADS] if incident.kind in ("stall", "crash") else ():
        reading = replace(incident, kind="stall", threads=[replace(thread, culprit=True)])
        if found := [finding for rank, finding in _apply_rules(Clues(reading)) if rank is Rank.CAUSE]:
            return [(Rank.CAUSE, replace(found[0], certainty="possible"))]
    return []


def _guess_from_stack(incident: Incident) -> list[_Ranked]:
    """A bare backtrace may be of a fault or of a hang, so whatever fits either is only possible."""
    readings = (replace(incident, signal="SIGSEGV"), replace(incident, kind="stall"))
    found = {finding.rule: (rank, finding) for reading in readings for rank, finding in _apply_rules(Clues(reading))}
    return [(rank, replace(finding, certainty="possible")) for rank, finding in found.values() if rank < Rank.FALLBACK]
