"""Launches: device work that can be awaited."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Generator, Iterable
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, overload

from aiogpu._api.arguments import possible_outputs
from aiogpu._api.libraries import pytorch
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.tasks import TaskState
from aiogpu._asyncio.waiter import Waiter
from aiogpu._errors import AiogpuError, DeviceError
from aiogpu._runtime.blocks import Segment
from aiogpu._runtime.current import current
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.hazards import in_the_way
from aiogpu._runtime.spoilage import Guess, suspects
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Events

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)  # so that unlike launches can share a list
P = ParamSpec("P")
_NOTHING = ()

if TYPE_CHECKING:
    _Future = asyncio.Future  # `asyncio.wait` is typed to take nothing else
else:
    _Future = Generic


class Launch(Outcome, _Future[T_co]):  # type: ignore[misc, type-var]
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

    _callbacks: list[tuple[Callable[[Any], object], Call]]  # type: ignore[assignment]

    def __init__(self, name: str, state: State) -> None:
        self._backend = backend = state.backend
        if backend.fault is not None:
            backend.check()
        self._failures = failures = state.failures
        self._number = failures.launched = failures.launched + 1
        self._awaiters = 0
        self.name = name
        self.value = self._error = None

    def __await__(self) -> Generator[Any, None, T_co]:
        state, event = current.state, self.event
        if type(state) is not TaskState:
            state = current_state()
        if event.stream.captured:
            state.acquire((event,))
        elif not state.driver.poller.spin_until_done(event):
            self._awaiters += 1
            try:
                yield Waiter(state, event)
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
        value: T_co = self.value
        return value

    def __repr__(self) -> str:
        failed = self._error is not None or self._lost()
        status = "pending" if not self.done() else "failed" if failed else "done"
        return f"<Launch {self.name} {status}>"

    def done(self) -> bool:
        """Whether the device has finished it. Never blocks."""
        return self.event.stream.captured or not self.event.pending()

    def wait(self) -> T_co:
        """Block until it is done, and return its value. This is for code that has no loop.

        ::

            saxpy(y, 2.0, x).wait()
        """
        if asyncio._get_running_loop() is not None:
            raise AiogpuError("Launch.wait() would block the event loop: write `await launch`")
        self.event.block()
        return self.result()

    def result(self) -> T_co:
        """Its value, or raise its exception. Raises `InvalidStateError` until it is done."""
        if (error := self.exception()) is not None:
            try:
                raise error
            finally:
                del self, error
        value: T_co = self.value
        return value

    def exception(self) -> BaseException | None:
        """Its exception, or None. Raises `InvalidStateError` until it is done."""
        if not self.done():
            raise asyncio.InvalidStateError(f"the launch of {self.name} is not done: await it")
        return self._outcome()

    def cancel(self, msg: object = None) -> bool:
        """Do nothing, and return False: queued work cannot be taken back."""
        return False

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
        error = None if self._error is None else self.see()
        if self._backend.fault is not None and self._lost():
            return DeviceError(self._backend.fault)
        return error

    def _take_over(self, error: BaseException | None) -> None:
        """Make another launch's error this one's too."""
        if error is not None:
            self._error, self._traceback = error, error.__traceback__


class _Synchronization(Launch[None]):
    __slots__ = ()

    def _outcome(self) -> BaseException | None:
        if self._error is None and self._failures.unseen:
            self._take_over(self._failures.take(lambda failed: failed._number < self._number))
        return super()._outcome()


@overload
def launch(
    fn: Callable[..., T], /, *args: Any, after: Launch[Any] | Iterable[Launch[Any]], **kwargs: Any
) -> Launch[T]: ...
@overload
def launch(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Launch[T]: ...
def launch(  # type: ignore[misc]
    fn: Callable[..., T],
    /,
    *args: Any,
    after: Launch[Any] | Iterable[Launch[Any]] = _NOTHING,
    **kwargs: Any,
) -> Launch[T]:
    """Call `fn(*args, **kwargs)` now, and give the work that it queues a launch to await.

    `fn` is anything that does array work: a function, `xp.matmul`, a `RawKernel`, a PyTorch
    module. The work starts on the device after the launches in `after`, which may be any task's.

    Its exception goes to whoever awaits it, or else is raised by a download of its output, by the
    task's next `synchronize()` or at the task's end. Cancelling an await does not stop the work. ::

        spectrum = await aiogpu.launch(xp.fft.fft, signal)
    """
    if not callable(fn):
        raise TypeError(
            f"launch() takes a function and its arguments, not a {type(fn).__name__}: "
            "write launch(f, x), not launch(f(x))"
        )
    state = current_state()
    if after is not _NOTHING:
        state.acquire(events_of(after))
    queued: Launch[T] = Launch(getattr(fn, "__name__", None) or type(fn).__name__, state)
    if "torch" in sys.modules:
        pytorch.launch(state, queued, fn, args, kwargs)
    else:
        state.launch(queued, "launch", state.backend.call, fn, args, kwargs)
    if queued._error is not None:
        plain, guessed = possible_outputs(fn, args, kwargs)
        _spoil(state, plain, queued.spoil)
        _spoil(state, guessed, partial(Guess, queued))
    return queued


def _spoil(state: State, outputs: list[Any], mark: Callable[[Segment], object]) -> None:
    """A function that raised may not have got as far as the arrays that it was to write."""
    uses = uses_of_arrays(state.backend, outputs, write=True)
    if uses := [use for use in uses if not suspects(in_the_way([(*use[:2], False)]))]:
        state.latest_launch = state.prepare()
        mark(state.latest_launch)
        state.begin(uses)
        state.end()
        state.close()


def synchronize() -> Launch[None]:
    """A launch that is done when all that the task has queued is done, plain array code too.

    It raises the first exception of the task's launches that nobody has awaited. ::

        y = xp.sin(x)
        await aiogpu.synchronize()
    """
    state = current_state()
    queued = _Synchronization("synchronize", state)
    queued.event = state.everything()
    return queued


def events_of(after: Launch[Any] | Iterable[Launch[Any]]) -> Events:
    one = not isinstance(after, Iterable) or asyncio.isfuture(after)
    launches: list[Any] = [after] if one else list(after)
    for other in launches:
        if not isinstance(other, Launch):
            raise TypeError(
                f"after= takes launches, not a {type(other).__name__}: "
                "write after=[aiogpu.launch(f, x)], and await a task before you launch"
            )
    return tuple(other.event for other in launches)
