"""What examining needs from the process that does it: a way to wait, and a way to start the unwinder.

The steps are written once, as coroutines. The supervisor runs them on its event loop. For any other caller every wait
blocks, so they finish in one step and need no loop, whatever thread they are on.
"""

import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_LONGEST_PAUSE = 0.004


class Launched(NamedTuple):
    wait: Callable[[float], Awaitable[int | None]]  # its status, negative for a signal; None if the time ran out
    kill: Callable[[], None]


class Runner:
    """This one blocks."""

    unwind_seconds: float = 20

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, module: str, *arguments: str, **options: Any) -> Launched:
        process = subprocess.Popen([sys.executable, "-m", module, *arguments], **options)

        async def wait(seconds: float) -> int | None:
            await self.until(lambda: process.poll() is not None, seconds)
            return process.returncode

        def kill() -> None:
            process.kill()
            process.wait()

        return Launched(wait, kill)

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether it came to hold in time."""
        started = time.monotonic()
        while not condition():
            if (waited := time.monotonic() - started) >= seconds:
                return False
            await self.sleep(min(0.0005 + waited / 20, _LONGEST_PAUSE))
        return True


def finish(steps: Coroutine[Any, Any, T]) -> T:
    """Runs steps that wait only through a blocking Runner."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("they waited for an event loop")
