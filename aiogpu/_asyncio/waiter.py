"""How a task suspends until an event is reached."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any, Protocol

from aiogpu._asyncio.poller import Poller, Watch
from aiogpu._runtime.pool import Pools
from aiogpu._runtime.streams import Event, Events, Stream


class Steps(Protocol):
    """What a task's state and its waiters need of the loop's `Driver`."""

    loop: asyncio.AbstractEventLoop
    pools: Pools
    poller: Poller
    task: Any
    handed_off: Events
    step: Callable[..., None]

    def watch_hand_offs(self) -> None: ...


class Waiting(Protocol):
    driver: Steps
    awaiting: Stream | None


class Waiter(Watch):
    """The least that a task needs of a future, so that the poller can resume it directly."""

    __slots__ = ("driver", "_loop", "_asyncio_future_blocking", "_wakeup", "_context")

    _wakeup: Any
    _context: Context

    def __init__(self, state: Waiting, event: Event) -> None:
        state.awaiting = event.stream
        self.driver = driver = state.driver
        self.event = event
        self.live = True
        self._loop = driver.loop
        self._asyncio_future_blocking = True

    def __await__(self) -> Generator[Any, None, None]:
        yield self

    def __repr__(self) -> str:
        return "<waiting for the device>"

    def add_done_callback(self, wakeup: Callable[[Any], None], *, context: Context) -> None:
        self._wakeup = wakeup
        self._context = context
        self.driver.poller.add(self)

    def fire(self) -> None:
        wakeup = self._wakeup
        self._context.run(self.driver.step, wakeup.__self__, wakeup, (self,))
        del wakeup, self._wakeup  # on Python 3.12, the task's traceback holds this frame

    def cancel(self, msg: Any = None) -> bool:
        if not self.live:
            return False
        self.driver.poller.cancel(self)
        # An error raised by our own `result` would hold the step's frame, and so its own task.
        cancelled: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        cancelled.cancel(msg)
        self._loop.call_soon(self._wakeup, cancelled, context=self._context)
        del self._wakeup, self._context  # the poller may keep us for as long as the kernel runs
        return True

    def done(self) -> bool:
        return not self.live

    result = type(None)  # returns None, without the cost of a call to Python
