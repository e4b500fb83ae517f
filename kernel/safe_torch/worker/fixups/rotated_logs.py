"""A handler whose log the failed cell rotated would write to the old file, and rotate again over what was just kept."""

import contextlib
import logging
import os
from typing import Any

from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _catch_up(module: Any, _: None, context: RestoreContext) -> None:
    for reference in logging._handlerList:  # type: ignore[attr-defined]
        handler = reference()
        if isinstance(handler, module.BaseRotatingHandler) and os.path.exists(handler.baseFilename):
            now = os.stat(handler.baseFilename)
            if isinstance(handler, module.TimedRotatingFileHandler) and handler.rolloverAt <= now.st_mtime:
                handler.rolloverAt = handler.computeRollover(int(now.st_mtime))
            _leave_old_file(handler, now, context)


def _leave_old_file(handler: Any, now: os.stat_result, context: RestoreContext) -> None:
    path = os.path.realpath(handler.baseFilename)
    old = [entry for entry in context.descriptors if entry.path == path and not os.path.samestat(entry.status, now)]
    if not (old and handler.stream and handler.lock.acquire(blocking=False)):  # a thread may be in mid-record
        return
    stream, handler.stream, handler.mode = handler.stream, None, "a"  # the next record opens the file
    handler.lock.release()
    with contextlib.suppress(OSError):
        stream.close()
    for entry in old:
        entry.is_dispensable |= stream in entry.owners


ROTATED_LOGS = Fixup("logging.handlers", _catch_up, before_a_move=True)
