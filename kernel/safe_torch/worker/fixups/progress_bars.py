"""tqdm's write lock is shared between processes, so the worker may have died holding it."""

import threading
from typing import Any

from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _reset(std: Any, _: None, context: RestoreContext) -> None:
    shared = getattr(std.TqdmDefaultWriteLock, "mp_lock", None)
    if shared and shared._semlock._count() and not context.threads:  # its holder is coming back, to release it
        return
    classes = [std.tqdm]
    for known in classes:
        classes.extend(known.__subclasses__())
    std.TqdmDefaultWriteLock.th_lock = threading.RLock()  # a lost thread may have held it
    if hasattr(std.TqdmDefaultWriteLock, "mp_lock"):
        del std.TqdmDefaultWriteLock.mp_lock
    for bar_class in classes:
        if (monitor := vars(bar_class).get("monitor")) in context.threads:
            context.threads_replaced.add(monitor)
            bar_class.monitor = None
        if isinstance(vars(bar_class).get("_lock"), std.TqdmDefaultWriteLock):
            bar_class._lock = std.TqdmDefaultWriteLock()


TQDM = Fixup("tqdm.std", _reset)
