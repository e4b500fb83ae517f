"""Answers the requests that a worker left open, so that no front end waits for ever."""

import platform
from collections.abc import Callable
from typing import Any

from safe_torch import __version__
from safe_torch.supervisor.front.debug_session import is_debugger_setup
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.notices import Notices, Report
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.front.screen import Screen

Error = dict[str, Any]  # the content of an `error` message

_HARMLESS = ("kernel_info_request", "comm_info_request", "history_request", "list_subshell_request")
# Front ends read these fields without looking at the status.
_EMPTY_REPLIES: dict[str, dict[str, Any]] = {
    "complete_request": {"matches": [], "cursor_start": 0, "cursor_end": 0, "metadata": {}},
    "inspect_request": {"found": False, "data": {}, "metadata": {}},
    "comm_info_request": {"comms": {}},
    "history_request": {"history": []},
    "debug_request": {"type": "response", "success": False},
}
_KERNEL_INFO = {
    "status": "ok",
    "protocol_version": "5.3",
    "implementation": "safe-torch",
    "implementation_version": __version__,
    "language_info": {
        "name": "python",
        "version": platform.python_version(),
        "mimetype": "text/x-python",
        "file_extension": ".py",
    },
    "banner": "Python could not start. Run a cell to see why.",
    "help_links": [],
}


def _can_be_repeated(request: Request) -> bool:
    """It runs no code of the user's, so it did not cause the death."""
    return request.kind in _HARMLESS or is_debugger_setup(request)


def _unanswered_cells(requests: list[Request]) -> list[Request]:
    return [request for request in requests if request.is_cell and not request.replied]


class Answers:
    def __init__(
        self,
        ledger: Ledger,
        publisher: Publisher,
        notices: Notices,
        screen: Screen,
        notebook: Notebook,
        on_cell_began: Callable[[Request], None],
    ) -> None:
        self._ledger, self._publisher, self._notices = ledger, publisher, notices
        self._screen, self._notebook, self._on_cell_began = screen, notebook, on_cell_began
        self._start_failure: Error = {}

    def answer(self, request: Request, content: dict[str, Any] | None) -> None:
        self._begin(request)
        if content and not request.replied and request.kind.endswith("_request"):
            self._publisher.reply(request, content)
        self._ledger.close(request)
        self._publisher.status("idle", request.header)

    def _begin(self, request: Request) -> None:
        if request.started is None:
            self._ledger.start(request)
            self._publisher.status("busy", request.header)

    def refuse(self, request: Request, reason: str) -> None:
        self._fail(request, {"ename": "RuntimeError", "evalue": reason, "traceback": [reason]})

    def after_failure(self, report: Report, then_debug: bool) -> None:
        interrupted = self._interrupted()
        if report.incident.kind == "forced_stop" and (unstarted := self._ledger.awaited()) and not interrupted:
            interrupted = [unstarted]
        state = report.incident.state
        has_gap = state is not None and (state.outcome == "lost" or bool(state.lost_cells))
        if has_gap and not _unanswered_cells(interrupted):
            # Run All must not go on as if the cells before had run.
            queued = (each for each in self._ledger if each.sent and each.started is None)
            interrupted += [each for each in queued if each.stops_queue_on_error][:1]
        cells = _unanswered_cells(interrupted)
        # Callbacks first: the idle status that ends one also ends its Output widget's capture.
        near_widgets = [self._show_near_widget(report, request) for request in interrupted if request.comm_id]
        for request in interrupted:
            can_debug = request in cells and request.subshell is None and request.content.get("allow_stdin")
            self._fail(request, report.error, report, then_debug=then_debug and bool(can_debug))
        self._notices.show_in_next_cell(report, cells, was_near=any(near_widgets))
        self._abort_queued(cells)

    def _show_near_widget(self, report: Report, callback: Request) -> bool:
        callback.end_notices()
        return self._notices.show_near_widget(report, callback)

    def without_report(self, error_name: str, lines: list[str], has_new_worker: bool) -> None:
        """After an error of our own."""
        if not has_new_worker or any(request.withheld for request in self._ledger):
            self.after_withheld_cell(lines, has_new_worker)
            return
        interrupted = self._interrupted()
        cells = _unanswered_cells(interrupted)
        for request in interrupted:
            self._fail(request, {"ename": error_name, "evalue": lines[0], "traceback": lines})
        self._notices.tell_in_next_cell([f"Safe Torch: {lines[0]}", *lines[1:]], cells)
        self._abort_queued(cells)

    def after_withheld_cell(self, lines: list[str], has_new_worker: bool) -> None:
        cell = next((request for request in self._ledger if request.withheld is not None), None)
        if cell:
            self._notices.tell(lines, cell)
            self._ledger.close(cell)
            for channel, frames in cell.withheld or ():
                self._publisher.forward(channel, frames)
        if has_new_worker:
            interrupted = self._interrupted()  # in subshells; sending them again would repeat their effects
            cells = _unanswered_cells(interrupted)
            for request in interrupted:
                self.refuse(request, "The kernel's process was replaced while this ran.")
            self._abort_queued([cell, *cells] if cell and cell.failed else cells)

    def has_cell_in_a_subshell(self) -> bool:
        return any(request.subshell for request in _unanswered_cells(self._interrupted()))

    def after_failed_start(self, error: Error, report: Report | None = None) -> None:
        self._start_failure = error
        self.while_broken()
        for request in self._ledger:
            if request.is_execute and self._ledger.get(request.id):
                cells = _unanswered_cells([request])
                self._fail(request, error, report)
                self._abort_queued(cells)

    def while_broken(self) -> None:
        """Says enough for a front end to connect, so that a cell can show what is wrong."""
        for request in self._ledger:
            if request.kind == "kernel_info_request":
                self.answer(request, _KERNEL_INFO)
            elif not request.is_execute:
                self._fail(request, self._start_failure)

    def at_shutdown(self) -> None:
        for request in self._ledger:
            if request.kind == "shutdown_request" and not request.replied:
                content = {"status": "ok", "restart": bool(request.content.get("restart"))}
                self._publisher.publish("shutdown_reply", content, request.header)
                self.answer(request, content)
        self._publisher.flush()

    def _interrupted(self) -> list[Request]:
        return [request for request in self._ledger.running() if not _can_be_repeated(request)]

    def _abort_queued(self, failed_cells: list[Request]) -> None:
        stopped_lanes = {cell.lane for cell in failed_cells if cell.stops_queue_on_error}
        for request in self._ledger:
            if request.is_execute and request.lane in stopped_lanes and not request.final_reply:
                self._begin(request)
                self._notices.catch_up(request)  # another client's cell must say why it did not run
                self.answer(request, {"status": "aborted"})
            else:
                self._ledger.take_back(request)

    def _fail(self, request: Request, error: Error, report: Report | None = None, then_debug: bool = False) -> None:
        self._begin(request)
        self._screen.widgets.fail_bars(request.header)
        self._screen.widgets.end_captures(request.header)
        content = {"status": "error", **error, **_EMPTY_REPLIES.get(request.kind, {})}
        if request.is_execute and not request.replied:
            self._show_error(request, error, report)
            count = request.count or self._notebook.next_count - 1
            content |= {"execution_count": count, "user_expressions": {}, "payload": []}
        if then_debug and not request.final_reply:
            # As after an exception, the cell stays open. The next worker gets it again, with the debugger as its code.
            request.final_reply = content
            self._ledger.rewrite(request, {"code": "%debug", "silent": True, "store_history": False})
        else:
            self.answer(request, content)

    def _show_error(self, request: Request, error: Error, report: Report | None) -> None:
        if request.is_cell and request.count is None:
            request.count = self._notebook.next_count
            announcement = {"code": request.content.get("code", ""), "execution_count": request.count}
            self._publisher.publish("execute_input", announcement, request.header)
            self._on_cell_began(request)
        area = self._screen.area_of(request)
        request.end_notices()
        if request.awaits_input:
            area.remove_input_box()
        if report:
            self._notices.show_as_error(report, request)
        else:
            self._publisher.clear_the_way()
            self._publisher.publish("error", error, request.header)
            area.repeat_in_slot("error", error["traceback"])
        if request.awaits_input:
            # Lab runs no cell while it thinks that input is wanted. Only this message makes it think again.
            self._publisher.publish("shutdown_reply", {"status": "ok", "restart": True}, request.header)
