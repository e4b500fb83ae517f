"""What the supervisor itself says in the notebook: at once, or with the next cell."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safe_torch.base.incident import Incident
from safe_torch.base.words import plain
from safe_torch.report import brief, flowing, full, parts, text
from safe_torch.supervisor.front.area import Area, Bundle, Output
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.news import News
from safe_torch.supervisor.front.publisher import Publisher
from safe_torch.supervisor.front.screen import Screen

_READING_SECONDS = 5.0


@dataclass
class Report:
    incident: Incident
    path: Path | None
    saved: str  # where it was saved, or why it was not
    made: float = field(default_factory=time.time)

    @property
    def lines(self) -> list[str]:
        return text.render(self.incident, "" if self.path else self.saved, with_values=True)

    @property
    def error(self) -> dict[str, Any]:
        name = parts.ERROR_NAMES[self.incident.kind]
        return {"ename": name, "evalue": parts.headline(self.incident), "traceback": self.lines}

    @property
    def details(self) -> Bundle:
        return {"text/html": full.as_html(self.incident, self.saved), "text/plain": plain(self.saved)}

    def for_latecomer(self) -> list[str]:
        return brief.missed(self.incident, time.time() - self.made)


class Notices:
    def __init__(self, publisher: Publisher, ledger: Ledger, screen: Screen) -> None:
        self._publisher, self._ledger, self._screen = publisher, ledger, screen
        self._news = News()
        self._if_cleared: dict[str, Callable[[], None]] = {}
        screen.on_widget_cleared.add(self._widget_cleared)

    def show(self, lines: list[str], request: Request | None = None) -> None:
        if request := request or self._ledger.foreground():
            self._screen.display(request, lines)
            if not self._screen.widgets.capturing(request.id):
                self._screen.area_of(request).repeat_in_slot(object(), lines)

    def show_report(self, report: Report, request: Request) -> None:
        self.show(report.lines, request)
        self.show_details(report, request)

    def show_details(self, report: Report, request: Request) -> None:
        self._screen.display(request, report.details)

    def show_as_error(self, report: Report, request: Request) -> None:
        error, details = report.error, report.details
        if self._screen.front_end_of(request) == "lab":
            # An error can only be plain text, which Lab breaks in mid-word. So the sentences follow it as HTML.
            error["traceback"], ending = text.split_ending(error["traceback"])
            details["text/html"] = flowing.as_html(ending, is_error=True) + details["text/html"]
            details["text/plain"] = "\n".join([*ending, details["text/plain"]])
        self._publisher.clear_the_way()
        self._publisher.publish("error", error, request.header)
        self._screen.display(request, details)
        self._screen.area_of(request).repeat_in_slot("error", brief.hidden(report.incident))

    def open(self, request: Request, lasting: bool = False) -> "Notice":
        """In the cell nearest to the request. Unless it is lasting, it goes when the request ends."""
        notice = Notice(self._screen.nearest_cell(request) or self._screen.area_of(request))
        if not lasting:
            request.on_end.append(notice.end)
        return notice

    def say(self, sentence: str) -> None:
        """In the running cell, or else in the next."""
        request = self._ledger.foreground()
        if request and request.is_cell:
            self.tell([plain(f"Safe Torch: {sentence}")], request)
        else:
            self.say_in_next_cell(sentence)

    def tell(self, lines: list[str], request: Request) -> None:
        """In this cell, and in the next too if nobody is watching this one."""
        self.show(lines, request)
        if not self.is_seen(request):
            self._news.add([lines])

    def say_in_next_cell(self, sentence: str) -> None:
        self._news.add([[plain(f"Safe Torch: {sentence}")]])

    def is_seen(self, request: Request) -> bool:
        return request.is_cell and request.is_in_notebook and self._screen.is_watched(request)

    def show_in_next_cell(self, report: Report, shown_in: Iterable[Request] = (), was_near: bool = False) -> None:
        """To each client that has not had it in one of these cells: in full if nobody has, and otherwise in brief."""
        told = {request.client for request in shown_in if self.is_seen(request)}
        unseen: list[Output] = [] if told or was_near else [report.lines, report.details]
        self._news.add(unseen, report.for_latecomer, told)

    def tell_in_next_cell(self, lines: list[str], shown_in: Iterable[Request]) -> None:
        """The same for a failure that has no report."""
        told = {request.client for request in shown_in if self.is_seen(request)}
        self._news.add([] if told else [lines], lambda: lines, told)

    def show_near_widget(self, report: Report, callback: Request) -> bool:
        """Whether it is in view of the widget. Output that no widget captures goes only to Lab's log console."""
        widget, cell = self._screen.capturing_widget(callback), self._screen.nearest_cell(callback)
        self.show_as_error(report, callback)

        def show_in_cell() -> None:
            if cell:  # in place of the last, for a slider that is dragged can crash many times
                cell.put("callback", report.lines, brief.hidden(report.incident))
                cell.put("its details", report.details, [])

        def show_if_unread() -> None:
            if time.time() < report.made + _READING_SECONDS:
                show_in_cell()

        if widget:
            self._if_cleared[widget] = show_if_unread  # the slider's next step may be on its way
        else:
            show_in_cell()
        return bool(widget or self._screen.cell_of_widget(callback)) and self._screen.is_watched(callback)

    def _widget_cleared(self, widget: str) -> None:
        if show_again := self._if_cleared.pop(widget, None):
            show_again()

    def catch_up(self, request: Request) -> None:
        """At the top of a cell."""
        if self.is_seen(request):
            for output in self._news.take_for(request.client):
                self._screen.display(request, output)


class Notice:
    """One output, updated in place."""

    def __init__(self, area: Area) -> None:
        self.area = area
        self._ended = False
        self._lines: list[str] = []

    @property
    def is_shown(self) -> bool:
        return bool(self._lines)

    def show(self, lines: list[str]) -> None:
        if not self._ended and lines != self._lines:
            self._lines = lines
            self.area.put(self, lines, lines)

    def clear(self) -> None:
        if self.is_shown:
            self._lines = []
            self.area.remove(self)

    def end(self) -> None:
        self.clear()
        self._ended = True
