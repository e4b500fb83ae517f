"""The front end still shows what the failed cell did to a widget. Send it the state that was restored."""

import functools
from typing import Any

from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _resend(module: Any, _: None, context: RestoreContext) -> None:
    for comm_id in context.touched_comms:
        if widget := module._instances.get(comm_id):
            # An Output widget's contents belong to the front end; only its capture of the dead cell must end.
            context.afterwards.append(
                functools.partial(widget.send_state, "msg_id" if "outputs" in widget.keys else None)
            )


IPYWIDGETS = Fixup("ipywidgets.widgets.widget", _resend)
