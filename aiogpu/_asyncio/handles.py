"""A cheaper way to schedule a task's step on asyncio's own loop.

What it saves pays for most of what the driver adds to each step.
"""

import asyncio
from functools import partial
from typing import Any

_RUN = asyncio.Handle._run


class StepHandle(partial[None]):
    """`StepHandle(context.run, step, ...)` has all that the loop asks of a `Handle`.

    A step catches its coroutine's exceptions itself, so nothing is left to catch.
    """

    _cancelled = False
    _run = partial.__call__

    @property
    def _callback(self) -> Any:
        """For the loop's messages, if debug mode is switched on while this waits."""
        return self.args[2]


def ready_queue(loop: asyncio.AbstractEventLoop) -> Any:
    """Where step handles go, or None if somebody else wants to see each `call_soon` or handle."""
    is_stock = getattr(loop.call_soon, "__func__", None) is asyncio.BaseEventLoop.call_soon
    return loop._ready if is_stock and asyncio.Handle._run is _RUN else None  # type: ignore[attr-defined]
