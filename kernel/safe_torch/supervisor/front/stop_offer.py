"""The offer to force a stuck request, put wherever a client could see it."""

import functools

from safe_torch.base.incident import Incident, State
from safe_torch.report import text
from safe_torch.supervisor.front.area import Area
from safe_torch.supervisor.front.ledger import Ledger, Request
from safe_torch.supervisor.front.notices import Notice
from safe_torch.supervisor.front.screen import Screen


class StopOffer:
    def __init__(self, stuck: Request, cost: State, has_checkpoint: bool, screen: Screen, ledger: Ledger) -> None:
        self._stuck, self._screen, self._ledger = stuck, screen, ledger
        self._incident = Incident("stall", activity="widget callback" if stuck.comm_id else "", cell=stuck.number)
        self._lines = functools.partial(text.stop_offer, self._incident, cost, has_checkpoint)
        self._notices: dict[Area, Notice] = {}
        self._is_in_widget = False
        # A reloaded page has nowhere to show it. It must be seen first only if it costs more than the stuck cell.
        self.may_be_taken = cost.outcome != "lost" and not cost.lost_cells

    def show(self, located: Incident | None = None) -> None:
        """Again whenever a cell arrives: after a reload, that is the page's only output area that we can reach."""
        if located:
            self._incident.threads = located.threads
        audience = self._audience()
        for area in audience:
            notice = self._notices.setdefault(area, Notice(area))
            notice.show(self._lines(may_be_vscode=area.front_end != "lab"))
        if audience:
            self.may_be_taken = True
        elif not self._is_in_widget and self._is_captured_in_view():
            self._screen.display(self._stuck, self._lines(may_be_vscode=False))
            self.may_be_taken = self._is_in_widget = True

    def _audience(self) -> list[Area]:
        """The cell nearest to the stuck request, and the first open cell of each client that is there."""
        stuck, screen = self._stuck, self._screen
        first_cells: dict[str, Area] = {}
        for request in (stuck, *self._ledger):
            if request.is_cell and request.is_in_notebook and screen.is_watched(request):
                first_cells.setdefault(request.client, screen.area_of(request))
        nearest = screen.nearest_cell(stuck) if screen.is_watched(stuck) else None
        return [*first_cells.values(), *filter(None, [nearest])]

    def _is_captured_in_view(self) -> bool:
        return self._screen.is_watched(self._stuck) and self._screen.capturing_widget(self._stuck) is not None

    def withdraw(self) -> None:
        for notice in self._notices.values():
            notice.end()
        if self._is_in_widget and self._is_captured_in_view():  # one output of an Output widget cannot be removed
            self._screen.display(self._stuck, ["Safe Torch: that offer no longer stands."])
