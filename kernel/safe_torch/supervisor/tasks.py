"""Runs the supervisor's work so that an error in one part neither stops another nor goes unsaid."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, ParamSpec

from safe_torch.base.errors import log_error

P = ParamSpec("P")

log = logging.getLogger("safe_torch")
_PAUSE_AFTER_ERROR = 1.0


def internal_error(error: BaseException) -> str:
    """Logs it, and returns words that can follow "because of"."""
    log.error("Internal error", exc_info=error)
    log_error("supervising", error)
    return f"an error in Safe Torch ({error!r})"


class Hook(Generic[P]):
    """Lets a part say what has happened without knowing who listens. Calling it never raises."""

    def __init__(self) -> None:
        self._listeners: list[Callable[P, object]] = []

    def add(self, *listeners: Callable[P, object]) -> None:
        self._listeners += listeners

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        for listener in self._listeners:
            try:
                listener(*arguments, **keywords)
            except Exception as error:
                internal_error(error)


class Tasks:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            internal_error(error)

    def keep_watch(self, subject: str, look: Callable[[], Awaitable[float]]) -> None:
        """`look` returns the seconds until its next turn. If it raises, the user is told once, and it gets its turn."""

        async def watch() -> None:
            has_failed = False
            while True:
                try:
                    pause = await look()
                except Exception as error:
                    if not has_failed:
                        self._say(f"the watch on {subject} may miss something, because of {internal_error(error)}.")
                    has_failed, pause = True, _PAUSE_AFTER_ERROR
                await asyncio.sleep(pause)

        self.start(watch())
