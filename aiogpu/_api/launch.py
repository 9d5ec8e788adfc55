"""Launches: device work that can be awaited."""

from __future__ import annotations

import asyncio
from asyncio import current_task
from collections.abc import Callable, Generator, Iterable
from contextvars import Context, copy_context
from typing import Any, Generic, Self, TypeVar

from aiogpu._asyncio.driver import current_state
from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.tasks import TaskState, Waiter
from aiogpu._errors import DeviceError
from aiogpu._runtime.backend import Events
from aiogpu._runtime.failures import Fallible

T = TypeVar("T", covariant=True)
_NOTHING = ()


class Launch(Fallible, Generic[T]):
    """Work that is queued on a stream. Awaiting it gives its value once the device is done.

    Any number of tasks may await it, and none has to. Cancelling an awaiter ends that wait
    at once; the work runs on, and other awaiters are not affected. ::

        first = aiogpu.launch(xp.matmul, a, b)
        await asyncio.wait([first, second], timeout=1)
        if first.done():
            c = first.result()
    """

    __slots__ = ("_backend", "_callbacks", "__weakref__")
    __module__ = "aiogpu"

    _callbacks: list[tuple[Callable[[Any], object], Call]]

    def __init__(self, name: str, state: TaskState) -> None:
        self._backend = backend = state.backend
        if backend.fault is not None:
            backend.check()
        # Not always the state's own task: a task that starts eagerly may run in its creator's.
        task = current_task()
        if task is not None and getattr(task, "_aiogpu", None) is not state:
            state = state.driver.nested(task)
        self._failures = failures = state.failures
        self._number = failures.launched = failures.launched + 1
        self._awaiters = 0
        self.name = name
        self.value = self._error = None

    def __await__(self) -> Generator[Any, None, T]:
        state = current_state()
        if self.event.stream.captured:
            state.acquire((self.event,))
        elif not state.driver.poller.linger(self.event):
            self._awaiters += 1
            try:
                yield Waiter(state, self.event)
            except BaseException:
                self._awaiters -= 1
                self._failures.report()
                raise
            self._awaiters -= 1
        if (error := self._outcome()) is not None:
            try:
                raise error
            finally:
                del self, error  # the traceback holds this frame
        value: T = self.value
        return value

    def __repr__(self) -> str:
        failed = self._error is not None or self._lost()
        status = "pending" if not self.done() else "failed" if failed else "done"
        return f"<Launch {self.name} {status}>"

    def done(self) -> bool:
        """Whether the device has finished it. Never blocks."""
        return self.event.stream.captured or not self.event.pending()

    def result(self) -> T:
        """Its value, or raise its exception. Raises `InvalidStateError` until it is done."""
        if (error := self.exception()) is not None:
            try:
                raise error
            finally:
                del self, error
        value: T = self.value
        return value

    def exception(self) -> BaseException | None:
        """Its exception, or None. Raises `InvalidStateError` until it is done."""
        if not self.done():
            raise asyncio.InvalidStateError(f"the launch of {self.name} is not done: await it")
        return self._outcome()

    def cancelled(self) -> bool:
        """False: queued work cannot be taken back."""
        return False

    def add_done_callback(
        self, callback: Callable[[Self], object], *, context: Context | None = None
    ) -> None:
        """Have the running loop call `callback(launch)` once it is done."""
        state = current_state()
        driver = state.driver
        context = copy_context() if context is None else context

        def fire() -> None:
            self._callbacks.remove(entry)
            driver.loop.call_soon(callback, self, context=context)

        if self.event.stream.captured:
            state.acquire((self.event,))
            driver.loop.call_soon(callback, self, context=context)
            return
        entry = (callback, Call(driver.poller, self.event, fire))
        self._callbacks = getattr(self, "_callbacks", [])
        self._callbacks.append(entry)

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        """Take a callback off again, and return how many times it was on."""
        removed = [entry for entry in getattr(self, "_callbacks", ()) if entry[0] == callback]
        for entry in removed:
            self._callbacks.remove(entry)
            entry[1].cancel()
        return len(removed)

    def _lost(self) -> bool:
        return self._backend.fault is not None and self.event.seq > self.event.stream.reached

    def _outcome(self) -> BaseException | None:
        error = None if self._error is None else self._see()
        if self._backend.fault is not None and self._lost():
            return DeviceError(self._backend.fault)
        return error


class _Synchronization(Launch[None]):
    __slots__ = ()

    def _outcome(self) -> BaseException | None:
        if self._error is None and (error := self._failures.take(self._number)):
            self._error, self._traceback = error, error.__traceback__
        return super()._outcome()


def launch(
    fn: Callable[..., T],
    /,
    *args: Any,
    after: Launch[Any] | Iterable[Launch[Any]] = _NOTHING,
    **kwargs: Any,
) -> Launch[T]:
    """Queue `fn(*args, **kwargs)` on the task's stream.

    `fn` is anything that does array work: a function, `xp.matmul`, a `RawKernel`, a PyTorch
    module. On a GPU it is called at once, and on the CPU later, in a thread. It starts on the
    device after the launches in `after`, which may be any task's.

    Its exception goes to whoever awaits it, or else is raised by the task's next `synchronize()`
    or at the task's end. Cancelling an await does not stop the work. ::

        spectrum = await aiogpu.launch(xp.fft.fft, signal)
    """
    if not callable(fn):
        raise TypeError(
            f"launch() takes a function and its arguments, not a {type(fn).__name__}: "
            "write launch(f, x), not launch(f(x))"
        )
    events = () if after is _NOTHING else events_of(after)
    state = current_state()
    queued: Launch[T] = Launch(getattr(fn, "__name__", None) or type(fn).__name__, state)
    if events:
        state.acquire(events)
    state.begin_work().call(queued, fn, args, kwargs)
    return queued


def synchronize() -> Launch[None]:
    """A launch that is done when all that the task has queued is done, plain array code too.

    It raises the first exception of the task's launches that nobody has awaited. ::

        y = xp.sin(x)
        await aiogpu.synchronize()
    """
    state = current_state()
    queued = _Synchronization("synchronize", state)
    queued.event = state.end()
    return queued


def events_of(after: Launch[Any] | Iterable[Launch[Any]]) -> Events:
    one = not isinstance(after, Iterable) or asyncio.isfuture(after)
    launches: list[Any] = [after] if one else list(after)  # type: ignore[arg-type]
    for other in launches:
        if not isinstance(other, Launch):
            raise TypeError(
                f"after= takes launches, not a {type(other).__name__}: "
                "write after=[aiogpu.launch(f, x)], and await a task before you launch"
            )
    return tuple(other.event for other in launches)
