"""Short outputs that the supervisor adds to a cell that did not cost a worker."""

import os
import re
import signal
from typing import Any

from safe_torch.base import parking, patterns, secrets
from safe_torch.base.incident import Incident
from safe_torch.base.words import signal_in_words
from safe_torch.evidence.endings import signal_name
from safe_torch.report import full, text
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.native_output import Tail
from safe_torch.supervisor.front.notices import Notices
from safe_torch.supervisor.reporting.reporter import Reporter

_MAY_BE_ABOUT_A_GPU = re.compile("cuda|cublas|cudnn|triton|nccl|device", re.IGNORECASE)
_TELLING_SIGNALS = (*parking.FATAL, signal.SIGKILL, signal.SIGTRAP, signal.SIGSYS)


class Notes:
    def __init__(self, ledger: Ledger, notices: Notices, reporter: Reporter) -> None:
        self._ledger, self._notices, self._reporter = ledger, notices, reporter

    def explain_exception(self, request: Request, error: dict[str, Any], native_output: Tail) -> None:
        words = f"{error.get('ename')}: {error.get('evalue')}"[:4000]
        if _MAY_BE_ABOUT_A_GPU.search(words):
            # A kernel's failed check is printed, and the exception says only that there was one.
            checks = [line for line in native_output.lines() if re.search(patterns.CUDA_ASSERTION, line)]
            incident = Incident("exception", activity="cell", last_words=checks[-1:] + words.splitlines())
            for finding in self._reporter.findings_for(incident)[:1]:
                self._notices.show(text.finding_lines(finding), request)

    def explain_command(self, status: int, output: str) -> None:
        signum = -status if status < 0 else status - 128  # a shell passes a signal on as 128 + N
        if signum not in _TELLING_SIGNALS:
            return
        from safe_torch.evidence.logs import read_log

        name = signal_name(signum)
        logged = [each for each in read_log(output) if each.kind == "crash" and each.signal in ("", name)]
        incident = logged[-1] if logged else Incident("crash", last_words=output.splitlines()[-20:])
        incident.signal = name
        findings = [finding for finding in self._reporter.findings_for(incident) if finding.rule != "unknown"]
        lines = [f"Safe Torch: the command's exit status stands for {signal_in_words(name)}. The kernel is unharmed."]
        self._notices.show(lines + [line for finding in findings[:1] for line in text.finding_lines(finding)])

    def add_to_report(self, lines: list[str]) -> None:
        home = os.path.expanduser("~").rstrip("/") + "/"
        self._reporter.additions = [
            "",
            *(secrets.mask(line if home == "/" else line.replace(home, "~/")) for line in lines),
        ]

    def show_last_report(self, markdown: bool) -> None:
        report, request = self._reporter.last, self._ledger.foreground()
        if report is None:
            self._notices.show(["There is no report: nothing has failed in this kernel."])
        elif markdown:
            saved = full.as_markdown(self._reporter.last_as_saved or report.incident, os.path.expanduser("~"))
            self._notices.show(["\n".join([saved, *self._reporter.additions])])
        elif request:
            self._notices.show_report(report, request)
