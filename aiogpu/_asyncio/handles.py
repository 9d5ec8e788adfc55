"""A cheaper way to schedule a task's step on asyncio's own loop.

What it saves pays for most of what the driver adds to each step.
"""

import asyncio
from contextvars import Context
from typing import Any

_RUN = asyncio.Handle._run


class StepHandle(tuple[Any, ...]):
    """`(context, step, task, callback, *args)`, with all that the loop asks of a `Handle`.

    It is one object, which spares the collector. A step catches its coroutine's exceptions
    itself, so nothing is left to catch.
    """

    __slots__ = ()

    _cancelled = False

    def _run(self) -> None:
        Context.run(*self)
        del self  # from Python 3.12, the task's traceback holds this frame

    @property
    def _callback(self) -> Any:
        """For the loop's messages, if debug mode is switched on while this waits."""
        return self[3]


def ready_queue(loop: asyncio.AbstractEventLoop) -> Any:
    """Where step handles go, or None if somebody else wants to see each `call_soon` or handle."""
    is_stock = getattr(loop.call_soon, "__func__", None) is asyncio.BaseEventLoop.call_soon
    return loop._ready if is_stock and asyncio.Handle._run is _RUN else None  # type: ignore[attr-defined]
