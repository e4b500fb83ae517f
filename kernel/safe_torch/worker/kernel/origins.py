"""Which cell bound each variable, so that a report can say how to make a lost one again."""

import os
import time
from typing import Any

from safe_torch.variables import class_identity
from safe_torch.worker.kernel.internals import namespace_without_history


class Origins:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._identities: dict[str, int] = {}
        self.cells: dict[str, int] = {}
        self.first_import = time.time()  # no module of the user's is older
        self.lineage = os.urandom(8).hex()  # the same in every worker that these variables pass to
        self.pid = os.getpid()  # of the worker that ran the last cell

    def note_cell(self) -> None:
        self.pid = os.getpid()
        identities, cell = self._identities, self._shell.execution_count - 1
        namespace = namespace_without_history(self._shell)
        for name, value in namespace.items():
            if identities.get(name) != id(value):
                identities[name] = id(value)
                if isinstance(name, str):
                    self.cells[name] = cell
                if issubclass(type(value), type):
                    class_identity.mark(value)  # before the snapshot, whose instances may come back here
        if len(identities) > len(namespace):
            for name in identities.keys() - namespace.keys():
                identities.pop(name, None)

    def cells_now(self) -> dict[str, int]:
        """With what the running cell has bound so far."""
        running = len(self._shell.history_manager.input_hist_raw) - 1
        rebound = (
            name
            for name, value in namespace_without_history(self._shell).items()
            if self._identities.get(name) != id(value)
        )
        return self.cells | dict.fromkeys(rebound, running)

    def inherit(self, cells: dict[str, int], lineage: str) -> None:
        self.note_cell()
        self.cells, self.lineage = cells, lineage or self.lineage
