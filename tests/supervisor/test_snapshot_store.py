"""Whatever is lost on the way, the store says of a snapshot exactly what that process holds, and leaks none."""

import asyncio
import itertools
import os
import select
import subprocess

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from safe_torch.protocol import messages
from safe_torch.protocol.checkpoints import InsideCell
from safe_torch.protocol.link import LinkToSupervisor, descriptor_pair
from safe_torch.supervisor.processes.process import Process
from safe_torch.supervisor.snapshots.store import SnapshotStore
from safe_torch.supervisor.snapshots.timeline import Timeline


class Reaper:
    """The real one would collect the test runner's other children too."""

    def __init__(self):
        self.exits = {}

    def watch(self, pid):
        return self.exits.setdefault(pid, asyncio.get_running_loop().create_future())


class Snapshots(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner, self.reaper, self.timeline = asyncio.Runner(), Reaper(), Timeline()
        self.store = SnapshotStore(self.reaper, self.timeline, timeout=30, undo_bytes=0)
        self.timeline.cell_began(0)
        ours, theirs = descriptor_pair()
        self.worker, self.workers_end = self.on_loop(Process, ours, self.reaper), LinkToSupervisor(theirs)
        self.counts, self.ids = itertools.count(1), map(str, itertools.count())
        self.cells = []  # whose effects the worker has
        self.made = {}  # by pid: the process, its end of the link, and the cells that it holds
        self.expected = {False: None, True: None}  # the snapshot's pid, and the checkpoint's
        self.undescribed = set()

    def on_loop(self, function, *arguments):
        async def call():
            result = function(*arguments)
            await self.store.wait_for_pending()
            await asyncio.sleep(0)
            return result

        return self.runner.run(call())

    @rule()
    def finish_a_cell(self):
        self.cells.append(next(self.counts))
        self.timeline.cell_finished(self.cells[-1])

    @rule(inside=st.booleans(), mishap=st.sampled_from(["", "", "no description", "no link", "stillborn"]))
    def take(self, inside, mishap):
        process, (ours, theirs), snapshot_id = subprocess.Popen(["sleep", "60"]), descriptor_pair(), next(self.ids)
        link = LinkToSupervisor(theirs)
        self.made[process.pid] = process, link, list(self.cells)
        link.send(messages.Failed("no") if mishap == "stillborn" else messages.Dormant(process.pid))
        if mishap != "no link":
            self.workers_end.send(messages.SnapshotLink(snapshot_id), [ours])
        os.close(ours)
        if mishap == "no description":
            self.undescribed.add(process.pid)
            return
        point = InsideCell("loop") if inside else messages.AfterCell()
        taken = messages.SnapshotTaken(snapshot_id, point, 0.0, [])
        self.on_loop(self.store.add, taken, self.worker)
        if mishap != "no link":
            self.undescribed.clear()
        if not mishap:
            self.expected[inside] = process.pid

    @rule(inside=st.booleans(), by_us=st.booleans())
    def lose(self, inside, by_us):
        if snapshot := self.store.checkpoint if inside else self.store.current:
            if by_us:
                self.on_loop(self.store.drop, snapshot, "dropped")
            else:
                self.on_loop(self.reaper.exits[snapshot.process.pid].set_result, -9)
            self.expected[inside] = None

    @rule()
    def roll_back(self):
        if snapshot := self.store.current:
            self.on_loop(self.store.switched_to, snapshot, False)
            self.cells = list(self.made[snapshot.process.pid][2])

    @invariant()
    def knows_what_it_holds(self):
        held = {False: self.store.current, True: self.store.checkpoint}
        assert {kind: snapshot and snapshot.process.pid for kind, snapshot in held.items()} == self.expected
        for snapshot in filter(None, held.values()):
            cells, state = self.made[snapshot.process.pid][2], self.store.state_of(snapshot)
            assert state.as_of == max(cells, default=None)
            assert state.lost_cells == [cell for cell in self.cells if cell not in cells]

    @invariant()
    def has_hung_up_on_the_rest(self):
        for pid, (_, link, _) in self.made.items():
            if pid not in {*self.expected.values(), *self.undescribed}:
                assert select.select([link], [], [], 0)[0]

    def teardown(self):
        for snapshot in (self.store.current, self.store.checkpoint):
            self.on_loop(self.store.drop, snapshot, "done")
        self.on_loop(self.worker.kill)
        self.worker.close_snapshot_links()
        self.workers_end.close()
        for process, link, _ in self.made.values():
            process.kill()
            process.wait()
            link.close()
        self.runner.close()


TestSnapshots = Snapshots.TestCase
TestSnapshots.settings = settings(derandomize=True, deadline=None, max_examples=30, stateful_step_count=20)
