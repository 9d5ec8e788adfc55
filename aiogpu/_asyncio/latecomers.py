"""Steps that began before aiogpu could see them.

The first aiogpu call in a loop comes from such a step, and so may a call from a plain callback.
The rest of it runs in a state all the same. The trouble is to know when it ends.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from aiogpu._runtime.backend import current

if TYPE_CHECKING:
    from aiogpu._asyncio.driver import Driver
    from aiogpu._asyncio.tasks import TaskState


class Latecomer:
    """A state that is entered until the loop is seen to have moved on."""

    def __init__(self, driver: Driver, state: TaskState, task: asyncio.Task[Any] | None) -> None:
        self.driver = driver
        self.state = state
        self.task = task
        driver.latecomer = self
        state.acquire(current.carried or ())
        state.enter()
        # asyncio lets us go next. On uvloop, whatever was scheduled earlier still comes first.
        ready = getattr(driver.loop, "_ready", None)
        if ready is None:
            driver.soon(self.end)
        else:
            ready.appendleft(asyncio.Handle(self.end, (True,), driver.loop))

    def running(self) -> bool:
        """False if the step is surely over."""
        if self.task is None:
            return True
        return bool(getattr(asyncio.Task.get_coro(self.task), "cr_running", True))

    def suspended(self, task: object) -> None:
        if task is self.task:
            self.end(True)

    def end(self, at_once: bool = False) -> None:
        driver, state = self.driver, self.state
        if driver.latecomer is not self:
            return
        driver.latecomer = None
        if not at_once and (events := state.frontier()):
            # Other steps that began unseen may have run in this state since.
            for other in driver.unseen:
                other.acquire(events)
        state.leave()
        if self.task is None or self.task.done():
            state.finish(self.task)
