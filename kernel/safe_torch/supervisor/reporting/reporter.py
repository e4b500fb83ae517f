"""Turns evidence into a finished report, and saves it."""

import copy
import dataclasses
import datetime
import os
import platform
import time

from safe_torch import __version__
from safe_torch.base import secrets
from safe_torch.base.errors import log_error
from safe_torch.base.incident import Finding, Incident
from safe_torch.base.settings import SafeTorch
from safe_torch.report import brief, parts
from safe_torch.supervisor.front.ledger import Request
from safe_torch.supervisor.front.notices import Notices, Report
from safe_torch.supervisor.reporting.report_store import ReportStore
from safe_torch.supervisor.tasks import log

_ENDINGS = {"exit_hang": "hung at exit", "slow_exit": "was slow to exit, and was ended before it had finished"}


class Reporter:
    def __init__(self, settings: SafeTorch, notices: Notices) -> None:
        self._notices = notices
        self._program = os.path.join(os.getcwd(), os.path.basename(os.environ.get("JPY_SESSION_NAME", "")))
        self.store = ReportStore(settings.report_dir, settings.max_reports, self._program)
        self.last: Report | None = None
        self.last_as_saved: Incident | None = None  # without what only the notebook may show
        self.additions: list[str] = []  # to the last report's Markdown
        self._looked_for_unseen = False

    def findings_for(self, incident: Incident, history: list[Incident] | None = None) -> list[Finding]:
        from safe_torch.diagnosis import diagnose  # not needed until something goes wrong

        try:
            return diagnose(incident, history or [])
        except Exception as error:
            log_error("diagnosing", error)
            return []

    def conclude(self, incident: Incident) -> Report:
        incident.time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        incident.program = self._program
        packages = sorted({frame.package for thread in incident.threads for frame in thread.frames} - {""})
        incident.versions = {
            "safe-torch-kernel": __version__,
            "Python": platform.python_version(),
            platform.system(): f"{platform.release()} {platform.machine()}",
            **{name: version for name, version in [platform.libc_ver()] if name},
            **{name: version for name, _, version in (package.partition(" ") for package in packages)},
        }
        incident.findings = self.findings_for(incident, self.store.history())
        vars(incident).update(vars(secrets.mask_fields(incident)))
        self.last_as_saved, self.additions = dataclasses.replace(incident, state=copy.deepcopy(incident.state)), []
        try:
            path = self.store.save(incident)
            self.last = Report(incident, path, f"The full report is in {path}")
        except (OSError, ValueError) as error:
            self.last = Report(incident, None, f"The report file could not be saved in SafeTorch.report_dir: {error}")
        log.warning("%s: %s. %s", parts.ERROR_NAMES[incident.kind], parts.headline(incident), self.last.saved)
        return self.last

    def status(self) -> list[str]:
        if self.last is None:
            return []
        failure = brief.in_a_line(self.last.incident, time.time() - self.last.made)
        return [f"Last failure: {failure} %safe report shows it."]

    def warn_of_settings(self, problems: list[str]) -> None:
        for problem in problems:
            log.warning("Bad setting: %s", problem)
            self._notices.say_in_next_cell(f"bad setting. {problem}")

    def mention_unseen(self, request: Request) -> None:
        if self._looked_for_unseen or not request.is_in_notebook:
            return
        self._looked_for_unseen = True
        if unseen := self.store.take_unseen():
            incident, path = unseen
            self.last = self.last or Report(incident, path, f"The full report is in {path}", _when(incident))
            what = _ENDINGS.get(incident.kind, "crashed at exit")
            sentence = f"this notebook's previous kernel {what}. %safe report shows where ({path})."
            self._notices.say_in_next_cell(sentence)


def _when(incident: Incident) -> float:
    return datetime.datetime.fromisoformat(incident.time).timestamp()
