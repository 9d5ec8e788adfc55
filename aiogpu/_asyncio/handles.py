"""A cheaper way to schedule a task's step on asyncio's own loop.

What it saves pays for most of what the driver adds to each step.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

_RUN = asyncio.Handle._run


class StepHandle:
    """All that the loop asks of a `Handle`, and no more.

    A step catches its coroutine's exceptions itself, so nothing is left to catch.
    """

    __slots__ = ("_cancelled", "context", "step", "task", "_callback", "args")

    _cancelled: bool
    context: Context
    step: Callable[..., None]
    task: Any
    _callback: Any  # the loop's messages name it, if debug mode is switched on while this waits
    args: tuple[Any, ...]

    def _run(self) -> None:
        self.context.run(self.step, self.task, self._callback, self.args)
        del self  # from Python 3.12, the task's traceback holds this frame


def ready_queue(loop: asyncio.AbstractEventLoop) -> Any:
    """Where step handles go, or None if somebody else wants to see each `call_soon` or handle."""
    is_stock = getattr(loop.call_soon, "__func__", None) is asyncio.BaseEventLoop.call_soon
    return loop._ready if is_stock and asyncio.Handle._run is _RUN else None  # type: ignore[attr-defined]
