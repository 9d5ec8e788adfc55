"""A task's state, and how a task finishes its work before it returns."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from aiogpu._asyncio.abandoned import LISTENERS, abandon
from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.waiter import Steps, Waiter
from aiogpu._errors import logger
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.places import chosen_place
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event

T = TypeVar("T")


class TaskState(State):
    """Made when a task first does array work, calls aiogpu, or inherits work to wait for."""

    __slots__ = ("driver", "pinned", "finished", "outran_cancel", "verdict")

    def __init__(self, driver: Steps, capture: Capture | None = None) -> None:
        if capture is None or capture.pools is None:
            State.__init__(self, driver.pools)
        else:
            State.__init__(self, capture.pools, capture)
        self.driver = driver
        # Whether its stream may get work that no hook sees. None of a graph's may miss the graph.
        self.pinned = self.capture is not None
        self.finished = False
        self.outran_cancel = False  # whether it was cancelled too late, and returned all the same
        self.verdict: asyncio.Future[None] | None = None  # see `hold_back`

    def resume(self) -> None:
        """Begin a step. Most states enter later, at the step's first operation."""
        try:
            if self.pinned or self.user_streams:
                self.expose(())
            elif self.thread_locals or (self.several_devices and chosen_place()):
                self.enter()
        except Exception:
            # The step has to run. If it does array work, that tries again, and raises there.
            logger.debug("A task's stream could not be entered", exc_info=True)

    def keep_stream(self) -> None:
        """The user has it, and may queue work that no hook sees."""
        self.pin(self)
        self.pinned = True
        self.driver.watch_hand_offs()

    def lend(self) -> None:
        self.keep_stream()
        State.lend(self)

    def finish(self) -> None:
        """After the last step."""
        self.finished = True
        self.vacate()
        if LISTENERS.get() and self.last is not None and self.last.pending():
            abandon(self.last)
        if self.verdict is None:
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

    def hold_back(self, task: Any) -> asyncio.Future[None] | None:
        """A task has ended. Returns a future, if its joiners are to be told only after that.

        This is how a task whose coroutine we could not wrap finishes its work.
        """
        if hasattr(task, "_aiogpu_coro") or self.capture is not None:
            return None
        if not (self.finished or self.verdict or task.cancelled() or task._exception):
            event = self.own_work() or (self.everything() if self.failures.unseen else None)
            if event:
                self.verdict = asyncio.Future(loop=self.driver.loop)
                drained = Call(self.driver.poller, event, lambda: self._judge(task, event))
                task.cancel = lambda msg=None: self._stop_holding(task, drained)
        return None if self.verdict is None or self.verdict.done() else self.verdict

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


async def finishing(
    coro: Coroutine[Any, Any, T], its_state: Callable[[], TaskState | None], is_main: bool
) -> T:
    """What a task runs: returning means that its work on the device is done."""
    # The collector may close `coro` first. If that freed the task, this frame would close `coro`
    # again while it is running, which crashes Python 3.11.
    task = asyncio.current_task()
    try:
        result = await coro
    finally:
        del task
    state = its_state()
    if state is not None and state.capture is None:
        event = state.own_work()
        if event and event.pending():
            try:
                await Waiter(state, event)
            except asyncio.CancelledError:
                if is_main:  # Ctrl-C
                    raise
                # The coroutine has returned, and its result may be a queue's item or a lock.
                state.outran_cancel = True
                event = None
        state.check(event)
    elif state is not None:
        state.check(None)
    return result


async def after_a_turn(coro: Coroutine[Any, Any, T]) -> T:
    await asyncio.sleep(0)
    return await coro


class Task(asyncio.Task[Any]):
    """A task that shows the user's coroutine in place of `finishing`."""

    __slots__ = ("_aiogpu", "_aiogpu_coro", "_aiogpu_label")  # dicts would slow the collector down

    _aiogpu: TaskState | None
    _aiogpu_coro: Any
    _aiogpu_label: object

    def get_coro(self) -> Any:
        # Python 3.12.1's own `get_coro` crashes if the task has ended in its eager step.
        return _shown(super()._coro, self._aiogpu_coro)  # type: ignore[misc]

    _coro = property(get_coro)


class Disguised(Coroutine[Any, Any, T]):
    """The same for a task that a factory makes: it runs one coroutine, and looks like the other."""

    def __init__(self, wrapper: Coroutine[Any, Any, T], users: Coroutine[Any, Any, T]) -> None:
        self._wrapper = wrapper
        self._users = users

    def __await__(self) -> Generator[Any, None, T]:
        return self._wrapper.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(_shown(self._wrapper, self._users), name)

    def send(self, value: Any) -> Any:
        return self._wrapper.send(value)

    def throw(self, *error: Any) -> Any:
        return self._wrapper.throw(*error)

    def close(self) -> None:
        self._wrapper.close()
        self._users.close()


def _shown(wrapper: Any, users: Any) -> Any:
    # anyio cancels only a task whose coroutine is under way, and draining must be cancellable.
    has_ended = getattr(users, "cr_frame", True) is None
    draining = has_ended and getattr(wrapper, "cr_await", None) not in (None, users)
    return wrapper if draining else users
