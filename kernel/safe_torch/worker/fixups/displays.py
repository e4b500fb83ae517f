"""Progress bars and widgets."""

import functools
import threading
from typing import Any

from safe_torch.base.objects import with_subclasses
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

# tqdm's write lock is shared between processes, so the worker may have died holding it.


def _reset_tqdm(std: Any, _: None, context: RestoreContext) -> None:
    shared = getattr(std.TqdmDefaultWriteLock, "mp_lock", None)
    if shared and shared._semlock._count() and not context.threads:  # its holder is coming back, to release it
        return
    std.TqdmDefaultWriteLock.th_lock = threading.RLock()  # a lost thread may have held it
    if hasattr(std.TqdmDefaultWriteLock, "mp_lock"):
        del std.TqdmDefaultWriteLock.mp_lock
    for bar_class in with_subclasses(std.tqdm):
        if (monitor := vars(bar_class).get("monitor")) in context.threads:
            context.threads_replaced.add(monitor)
            bar_class.monitor = None
        if isinstance(vars(bar_class).get("_lock"), std.TqdmDefaultWriteLock):
            bar_class._lock = std.TqdmDefaultWriteLock()


TQDM = Fixup("tqdm.std", _reset_tqdm)


# The front end still shows what the failed cell did to a widget. Send it the state that was restored.


def _resend(module: Any, _: None, context: RestoreContext) -> None:
    for comm_id in context.touched_comms:
        if widget := module._instances.get(comm_id):
            # An Output widget's contents belong to the front end; only its capture of the dead cell must end.
            context.afterwards.append(
                functools.partial(widget.send_state, "msg_id" if "outputs" in widget.keys else None)
            )


IPYWIDGETS = Fixup("ipywidgets.widgets.widget", _resend)
