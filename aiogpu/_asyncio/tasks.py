"""A task's state, and how the task waits for the device and ends."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from aiogpu._asyncio.futures import attach
from aiogpu._asyncio.poller import Call, Watch
from aiogpu._runtime.backend import Event
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.failures import Failures
from aiogpu._runtime.state import Lane

if TYPE_CHECKING:
    from aiogpu._asyncio.driver import Driver

T = TypeVar("T")

LANE: ContextVar[weakref.ref[TaskState]] = ContextVar("aiogpu.state")
"""The running task's state. A child's copy of the context names its creator, until it runs."""


class TaskState(Lane):
    __slots__ = ("driver", "failures", "coro", "creator", "ran_in", "verdict", "capture")

    def __init__(self, driver: Driver, capture: Capture | None = None) -> None:
        pools = None if capture is None else capture.pools
        Lane.__init__(self, driver.pools if pools is None else pools)
        self.capture = None if pools is None else capture  # if its work goes into a graph
        self.driver = driver
        self.failures = Failures()
        self.coro: Coroutine[Any, Any, Any] | None = None  # the user's, if we got to wrap it
        self.creator: weakref.ref[TaskState] | None = None
        self.ran_in: TaskState | None = None  # the state that an eager first step ran in
        self.verdict: asyncio.Future[None] | None = None

    def finish(self, task: asyncio.Task[Any] | None) -> None:
        """After the last step: leave the unfinished work to whoever joins the task."""
        if self.coro is not None:
            self.coro.close()  # if it was cancelled before it began
        if task is not None and (self.stream is not None or self.waits):
            events = self.frontier()
            # Awaiting a finished task of asyncio's own class cannot be seen, so the likeliest
            # joiner takes the work now.
            if events and not attach(task, events) and self.creator and (maker := self.creator()):
                maker.acquire(events)
        if self.seats:
            self.vacate()
        if self.verdict is None:
            self.failures.close()

    def hold_back(self, task: Any) -> asyncio.Future[None] | None:
        """For a task whose coroutine we could not wrap, which has just returned.

        Its joiners are to be told only when this future is done.
        """
        if self.verdict is None and not task.cancelled() and task._exception is None:
            event = self.own_work() or (self.end() if self.failures.unseen else None)
            if event:
                self.verdict = asyncio.Future(loop=self.driver.loop)
                drained = Call(self.driver.poller, event, lambda: self._judge(task, event))
                task.cancel = lambda msg=None: self._stop_holding(task, drained)
        return self.verdict

    def _stop_holding(self, task: Any, drained: Call) -> bool:
        drained.cancel()
        self._judge(task, None)
        return False  # it has returned; a joiner that is being cancelled wakes up all the same

    def _judge(self, task: Any, event: Event | None) -> None:
        assert self.verdict is not None
        del task.cancel
        try:
            self.check(event)
        except Exception as error:
            self.verdict.set_exception(error)
            task.result, task.exception = self.verdict.result, self.verdict.exception
        else:
            self.verdict.set_result(None)
        self.failures.close()

    def check(self, event: Event | None) -> None:
        """Raise what went wrong up to the end of the task's work."""
        if event is not None and event.seq > event.stream.reached:
            self.backend.check()
        if self.failures.unseen and (error := self.failures.take()):
            try:
                raise error
            finally:
                del error  # the traceback holds this frame


async def finishing(coro: Coroutine[Any, Any, T], state: TaskState) -> T:
    """What a task runs: returning means that its work on the device is done."""
    LANE.set(weakref.ref(state))
    if state.capture is not None:
        state.claim()  # work that no hook sees must not go to the default stream
    result = await coro
    event = None if state.capture else state.own_work()
    if event and event.pending():
        await Waiter(state, event)
    state.check(event)
    return result


class Task(asyncio.Task[Any]):
    """A task that shows the user's coroutine in place of `finishing`."""

    _aiogpu: TaskState

    def get_coro(self) -> Any:
        coro = self._aiogpu.coro
        # anyio cancels only a task whose coroutine is under way, and draining must be cancellable.
        draining = getattr(coro, "cr_frame", True) is None and not self.done()
        return super().get_coro() if draining else coro

    _coro = property(get_coro)


class Waiter(Watch):
    """The least that a task needs of a future, so that the poller can resume it directly."""

    __slots__ = ("driver", "_loop", "_asyncio_future_blocking", "_wakeup", "_context")

    _wakeup: Any
    _context: Context

    def __init__(self, state: TaskState, event: Event) -> None:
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
        driver = self.driver
        driver.poller.add(self)
        if driver.latecomer is not None:
            driver.latecomer.suspended(self._wakeup.__self__)

    def fire(self) -> None:
        wakeup, driver = self._wakeup, self.driver
        task = wakeup.__self__
        state = getattr(task, "_aiogpu", None) or driver.adopt(task, self._context)
        self._context.run(driver.step, state, task, wakeup, self)
        del task, wakeup, self._wakeup  # as in `step`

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

    def result(self) -> None:
        pass
