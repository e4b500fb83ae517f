"""Hands each event in the worker's journal to the part that it concerns."""

import functools
import json
import time
from dataclasses import dataclass
from typing import assert_never

from safe_torch.base import secrets
from safe_torch.protocol import messages
from safe_torch.protocol.checkpoints import CheckpointSkipped
from safe_torch.supervisor.front.ledger import Ledger
from safe_torch.supervisor.front.notebook import Notebook
from safe_torch.supervisor.front.relay import Relay
from safe_torch.supervisor.processes.worker_handle import WorkerHandle
from safe_torch.supervisor.recovery.on_request import RequestedSwitches
from safe_torch.supervisor.recovery.shutdown import Shutdown
from safe_torch.supervisor.recovery.switch import Switch
from safe_torch.supervisor.reporting.notes import Notes
from safe_torch.supervisor.reporting.status import Status
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.tasks import internal_error
from safe_torch.supervisor.watch.checkpoint_clock import CheckpointClock


@dataclass
class WorkerEvents:
    notebook: Notebook
    ledger: Ledger
    relay: Relay
    store: SnapshotStore
    notes: Notes
    status: Status
    switch: Switch
    on_request: RequestedSwitches
    shutdown: Shutdown
    checkpoint_clock: CheckpointClock

    def handle(self, worker: WorkerHandle, event: messages.Event) -> None:
        match event:
            case messages.CellCompiled():
                self.notebook.cell_compiled(event)
            case messages.StatementBegan():
                self.notebook.statement_began(event)
            case messages.ThreadStarted():
                worker.note_thread(event)
            case messages.CommTaken(header):
                if request := self.ledger.get(json.loads(header)["msg_id"]):
                    self.relay.finish(request)
            case messages.SnapshotsOff(reason):
                self.store.turned_off(reason)
            case messages.SnapshotStarted():
                worker.forking_since = time.monotonic()
            case messages.SnapshotSkipped(reason):
                worker.forking_since = None
                self.store.why_behind = reason
            case CheckpointSkipped(reason):
                worker.forking_since = None
                self.checkpoint_clock.note_skip(reason)
            case messages.SnapshotTaken():
                worker.forking_since = None
                self.store.add(event, worker.process)
            case messages.SwitchRequested():
                self.ledger.withhold_main_cell()
            case messages.SwitchReady():
                self._begin_switch(worker, event)
            case messages.VariablesChanged():
                self.notebook.magic_changed_variables()
            case messages.SecretsSet(values):
                secrets.learn(values)
            case messages.AddToReport(lines):
                self.notes.add_to_report(lines)
            case messages.Leaving():
                worker.is_leaving = True
                self.shutdown.worker_leaves()
            case messages.ShowStatus():
                self.status.show()
            case messages.ShowReport(markdown):
                self.notes.show_last_report(markdown)
            case messages.CommandStarted():
                self.relay.printed.clear()
            case messages.CommandFailed(status):
                self.notes.explain_command(status, self.relay.printed.text)
            case _:
                assert_never(event)

    def _begin_switch(self, worker: WorkerHandle, request: messages.SwitchReady) -> None:
        """The worker asks only once and then waits, so it must be answered even after an error of our own."""
        try:
            self.switch.from_healthy_worker(functools.partial(self.on_request.run, request))
        except Exception as error:
            self.switch.decline(worker, internal_error(error))
