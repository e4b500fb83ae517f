"""What knows this process by its old id: multiprocessing's bookkeeping and helper processes, and psutil."""

import os
from typing import Any

from safe_torch.base.objects import instances_of
from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _forget_children(process: Any, _: None, __: RestoreContext) -> None:
    process._children.clear()  # joining them at exit would fail: they were another process's


def resource_tracker(module: str) -> Fixup:
    """It deletes shared memory and semaphores once its pipe closes, so the snapshot keeps the pipe."""
    return Fixup(
        module,
        repair=lambda *_: None,
        keep_descriptors=lambda tracker: [tracker._resource_tracker._fd],
    )


def _forget_fork_server(forkserver: Any, _: None, context: RestoreContext) -> None:
    server = forkserver._forkserver
    if server._forkserver_pid:
        context.children_to_end.add(server._forkserver_pid)
    if server._forkserver_alive_fd is not None:
        os.close(server._forkserver_alive_fd)
    server._forkserver_pid = server._forkserver_address = server._forkserver_alive_fd = None


def _restart_sharer(module: Any, _: None, context: RestoreContext) -> None:
    sharer = module._resource_sharer
    context.threads_replaced.add(sharer._thread)
    sharer._afterfork()


def _follow_this_process(psutil: Any, old_pid: int, _: RestoreContext) -> None:
    for process in instances_of(psutil.Process):
        if process.pid == old_pid:
            process._init(os.getpid())


PSUTIL = Fixup("psutil", _follow_this_process, remember=lambda _: os.getpid())
CHILD_TABLE = Fixup("multiprocessing.process", _forget_children)
FORK_SERVER = Fixup("multiprocessing.forkserver", _forget_fork_server)
RESOURCE_SHARER = Fixup("multiprocessing.resource_sharer", _restart_sharer)
