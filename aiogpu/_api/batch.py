"""`@aiogpu.batch`."""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import operator
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping, Set, Sized
from concurrent.futures import Future
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, overload
from weakref import WeakValueDictionary

from aiogpu._asyncio.abandoned import LISTENERS, Listener, Work, abandon
from aiogpu._asyncio.driver import Driver
from aiogpu._asyncio.lookup import running_driver
from aiogpu._errors import AiogpuError
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.places import PLACE, Place, asked_for
from aiogpu._runtime.streams import Event

Owner = TypeVar("Owner")
Item = TypeVar("Item")
T = TypeVar("T")
Results: TypeAlias = Iterable[T | Exception | BaseException]  # pyright needs each spelt out


class Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[[list[Item]], Awaitable[Results[T]]], /
    ) -> Callable[[Item], Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(
        self, fn: Callable[[Owner, list[Item]], Awaitable[Results[T]]], /
    ) -> Callable[[Owner, Item], Coroutine[Any, Any, T]]: ...


class _Limits(NamedTuple):
    max_size: int
    max_wait: float
    concurrency: int
    backlog: float


class _Batch:
    __slots__ = ("key", "deadline", "items", "ended", "above", "listeners", "open")

    def __init__(self, key: tuple[Place, Hashable], deadline: float) -> None:
        self.key = key
        self.deadline = deadline
        self.items: dict[asyncio.Future[Any], Any] = {}  # by their callers' replies
        self.ended: Future[Event | None] | None = None  # made if a caller leaves while it runs
        self.above: frozenset[_Batch] = frozenset()  # those that wait for it, however indirectly
        self.listeners: set[Listener] = set()  # its callers' budgets
        self.open = True

    def note(self, work: Work) -> None:
        for listener in self.listeners:
            listener.note(work)


_INSIDE: ContextVar[_Batch | None] = ContextVar("aiogpu.batch", default=None)


class _Batcher:
    """One function's batches, on one loop and for one `self`. It exists only while it has some."""

    def __init__(
        self,
        fn: functools.partial[Any],
        limits: _Limits,
        driver: Driver,
        idle: Callable[[], object],
    ) -> None:
        self._fn, self._limits, self._driver, self._idle = fn, limits, driver, idle
        self._loop = driver.loop
        self._name = getattr(fn.func, "__qualname__", "the batched function")
        self._open: dict[Hashable, _Batch] = {}  # the batch of each key that still has room
        # Oldest first. A dict would find its first key more slowly with each one that is removed.
        self._waiting: OrderedDict[_Batch, None] = OrderedDict()
        self._full: OrderedDict[_Batch, None] = OrderedDict()
        self._backlog = 0
        self._running: set[_Batch] = set()
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop holds them only weakly
        self._timer: asyncio.Handle | None = None

    def add(self, key: tuple[Place, Hashable], item: Any, reply: asyncio.Future[Any]) -> _Batch:
        limits = self._limits
        inside = _INSIDE.get()
        if inside and not self._running.isdisjoint((inside, *inside.above)):
            raise AiogpuError(
                f"{self._name} calls itself, so its batches could wait for each other for ever: "
                "move its body to a function without @batch, and call that"
            )
        if self._backlog >= limits.backlog:
            raise asyncio.QueueFull(
                f"{self._name} has {self._backlog} items waiting: try again, or raise backlog="
            )
        batch = self._open.get(key)
        if batch is None:
            batch = self._open[key] = _Batch(key, self._loop.time() + limits.max_wait)
            self._waiting[batch] = None
            self._set_timer()
        if inside:
            batch.above |= {inside, *inside.above}
        batch.listeners.update(LISTENERS.get())
        batch.items[reply] = item
        self._backlog += 1
        if len(batch.items) == limits.max_size:
            del self._open[key]
            self._full[batch] = None
            if len(self._running) < limits.concurrency:
                self._take(batch)
                # Not from this caller's step, or the batch would follow all of its work.
                self._driver.soon(self._start, batch, context=Context())
        return batch

    def drop(self, batch: _Batch, reply: asyncio.Future[Any]) -> None:
        if batch in self._waiting:
            del batch.items[reply]
            self._backlog -= 1
            if not batch.items:
                self._remove(batch)
                self._end_if_idle()
        elif reply in batch.items:
            batch.ended = batch.ended or Future()
            abandon(batch.ended)

    def _remove(self, batch: _Batch) -> None:
        del self._waiting[batch]
        self._full.pop(batch, None)
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]

    def _take(self, batch: _Batch) -> None:
        self._remove(batch)
        self._backlog -= len(batch.items)
        self._running.add(batch)

    def _set_timer(self) -> None:
        if self._timer is None and self._waiting and len(self._running) < self._limits.concurrency:
            oldest = next(iter(self._waiting))
            if self._limits.max_wait:
                self._timer = self._loop.call_at(oldest.deadline, self._ring, context=Context())
            else:  # the callers of this turn of the loop still join it
                self._timer = self._driver.soon(self._ring, context=Context())

    def _ring(self) -> None:
        self._timer = None
        self._start_what_is_due()

    def _start_what_is_due(self) -> None:
        # uvloop's timers may ring half a millisecond early.
        now = self._loop.time() + 5e-4
        while self._waiting and len(self._running) < self._limits.concurrency:
            oldest = next(iter(self._waiting))
            due = oldest if oldest.deadline <= now else next(iter(self._full), None)
            if due is None:
                break
            self._take(due)
            self._start(due)
        self._set_timer()

    def _start(self, batch: _Batch) -> None:
        # It belongs to none of its callers, and gets only their device and priority.
        context, place = Context(), batch.key[0]
        context.run(_INSIDE.set, batch)
        context.run(LISTENERS.set, (batch,))
        if place != self._driver.pools.place:
            context.run(PLACE.set, place)
        task = self._loop.create_task(self._run(batch), name=self._name, context=context)
        self._tasks.add(task)
        # Not within the task: only when that has ended is its work done, and every error known.
        task.add_done_callback(functools.partial(self._finish, batch), context=context)

    async def _run(self, batch: _Batch) -> list[Any]:
        batch.items = {reply: item for reply, item in batch.items.items() if not reply.done()}
        if not (count := len(batch.items)):
            return []
        returned = await self._fn(list(batch.items.values()))
        if wrong := _instead_of_a_sequence(returned):
            raise TypeError(
                f"{self._name} must return a sequence with a result for each item, not {wrong}"
            )
        results = list(returned)
        if len(results) != count:
            raise ValueError(
                f"{self._name} returned {len(results)} results for {count} items: "
                "it must return one for each, in order"
            )
        return results

    def _finish(self, batch: _Batch, task: asyncio.Task[list[Any]]) -> None:
        self._tasks.discard(task)
        self._running.remove(batch)
        cancelled = task.cancelled()
        error = AiogpuError(f"{self._name} was cancelled") if cancelled else task.exception()
        results = task.result() if error is None else [error] * len(batch.items)
        if cancelled:  # a loop that is shutting down has cancelled the callers too: let them leave
            self._set_timer()
        else:  # ahead of the callers, or the device would idle while they use their results
            self._start_what_is_due()
        for reply, result in zip(batch.items, results, strict=True):
            if reply.done():
                continue
            if not isinstance(result, BaseException):
                reply.set_result(result)
            elif isinstance(result, StopIteration):  # which a future cannot hold
                reply.set_exception(RuntimeError(f"{self._name} returned {result!r}"))
            else:
                reply.set_exception(result)
        batch.items, batch.above, batch.open = {}, frozenset(), False
        if batch.ended is not None:
            state = getattr(task, "_aiogpu", None)
            batch.ended.set_result(state and state.last)
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if not self._waiting and not self._running:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._idle()


def _instead_of_a_sequence(value: object) -> str | None:
    if inspect.isawaitable(value):
        return "something to await: write `return await ...`"
    if getattr(value, "ndim", 1) == 0:
        return "a single value"
    if hasattr(type(value), "columns"):  # a data frame, which iterates over those
        return f"a {type(value).__name__}: return a list of its rows"
    if not isinstance(value, Sized) or isinstance(value, Mapping | Set | str | bytes):
        return f"a {type(value).__name__}"
    return None


@overload
def batch(
    fn: Callable[[list[Item]], Awaitable[Results[T]]], /
) -> Callable[[Item], Coroutine[Any, Any, T]]: ...
@overload
def batch(
    fn: Callable[[Owner, list[Item]], Awaitable[Results[T]]], /
) -> Callable[[Owner, Item], Coroutine[Any, Any, T]]: ...
@overload
def batch(
    *,
    max_size: int = 32,
    max_wait: float = 0.0,
    concurrency: int = 2,
    backlog: int | None = None,
    key: Callable[[Any], Hashable] | None = None,
) -> Decorator: ...
def batch(
    fn: Any = None,
    /,
    *,
    max_size: int = 32,
    max_wait: float = 0.0,
    concurrency: int = 2,
    backlog: int | None = None,
    key: Callable[[Any], Hashable] | None = None,
) -> Any:
    """Turn `async def f(items) -> results`, or such a method, into `await f(item)`.

    Up to `concurrency` batches run at once, each in a task with its own stream, and items gather
    meanwhile. While fewer run, a batch starts once it has `max_size` items or is `max_wait` seconds
    old. Items share a batch only if `key(item)` is equal. With `backlog` items waiting, a call
    raises `asyncio.QueueFull` at once.

    An error of `f` goes to all of that batch's callers, and a result that is an exception to its
    own caller. Cancelling drops an item whose batch has not begun, and never stops a batch. ::

        @aiogpu.batch(max_size=64, max_wait=0.002)
        async def embed(rows):
            return await aiogpu.download(await aiogpu.upload(np.stack(rows)) @ weights)

        vector = await embed(row)
    """
    counts = {"max_size": max_size, "concurrency": concurrency}
    for name, count in (counts if backlog is None else {**counts, "backlog": backlog}).items():
        if not hasattr(count, "__index__"):
            raise TypeError(f"batch() takes a whole number for {name}, not {count!r}")
        if operator.index(count) < 1:
            raise ValueError(f"batch() needs a {name} of at least 1, not {count}")
    if not hasattr(max_wait, "__float__"):
        raise TypeError(f"batch() takes a number of seconds for max_wait, not {max_wait!r}")
    if not 0 <= max_wait < math.inf:
        raise ValueError(f"batch() needs a max_wait of 0 or more seconds, not {max_wait}")
    if not (key is None or callable(key)):
        raise TypeError(f"key= takes a function of an item, such as len, not {key!r}")
    limits = _Limits(max_size, float(max_wait), concurrency, backlog or math.inf)
    decorate = functools.partial(_batched, limits, key)
    return decorate if fn is None else decorate(fn)


def _may_be_a_method(fn: Any) -> bool:
    """Or else a second argument is a mistake, and must not be taken for the item."""
    given = list(inspect.signature(fn).parameters.values())
    needed = [p for p in given if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(needed) > 1 or any(p.kind is p.VAR_POSITIONAL for p in given)


def _batched(limits: _Limits, key: Callable[[Any], Hashable] | None, fn: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"batch() takes its limits by name: write @aiogpu.batch(max_size={fn!r})")
    if not any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn), fn.__call__))):
        raise TypeError(
            f"@aiogpu.batch() decorates an async function, not {fn!r}. "
            "Write `async def`, and give blocking code to aiogpu.to_thread()"
        )
    most = 2 if _may_be_a_method(fn) else 1
    # Weakly, since a loop may be closed with callers still waiting.
    batchers: WeakValueDictionary[tuple[Driver, int], _Batcher] = WeakValueDictionary()

    @functools.wraps(fn, updated=())
    async def call(*args: Any) -> Any:
        if not 0 < len(args) <= most:
            raise TypeError(f"{call.__qualname__}() takes one item, not {len(args)} arguments")
        refuse_in_a_graph("a batched function")
        driver, item = running_driver(), args[-1]
        its_key = asked_for(driver.pools.place), None if key is None else key(item)
        try:
            hash(its_key)  # before anything is left behind
        except TypeError as error:
            raise TypeError(f"key= must give a hashable value, such as a tuple: {error}") from None
        whose = driver, id(args[0]) if len(args) == 2 else 0
        batcher = batchers.get(whose)
        if batcher is None:
            bound = functools.partial(fn, *args[:-1])
            idle = functools.partial(batchers.pop, whose, None)
            batcher = batchers[whose] = _Batcher(bound, limits, driver, idle)
        reply = driver.loop.create_future()
        batch = batcher.add(its_key, item, reply)
        try:
            return await reply
        except asyncio.CancelledError:
            batcher.drop(batch, reply)
            raise
        finally:
            del reply  # an error's traceback holds this frame

    return call
