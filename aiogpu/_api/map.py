"""`aiogpu.map`."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import math
import operator
import sys
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import numpy as np

from aiogpu._api.held_uploads import HELD_UPLOADS
from aiogpu._api.launch import Launch, launch, synchronize
from aiogpu._asyncio.lookup import current_state
from aiogpu._errors import AiogpuError

Item = TypeVar("Item")
T = TypeVar("T")


class Completion(NamedTuple):
    """What `progress` is called with."""

    position: int
    result: Any
    done: int
    total: int | None


class _Feeder(Generic[T]):
    """Pulls items as slots come free, and starts a task for each."""

    def __init__(self, fn: Any, items: Any, limit: int, progress: Any) -> None:
        self._fn, self._items, self._progress = fn, items, progress
        self._total = len(items) if hasattr(items, "__len__") else None
        self._is_async = inspect.iscoroutinefunction(fn)
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._done = 0
        self._bar: Any = None
        # A queue, not a semaphore: making room in one does not order the next item's work
        # after the consumer's.
        self.slots: asyncio.Queue[None] = asyncio.Queue(limit)
        self.tasks: deque[asyncio.Task[T]] = deque()
        self._started = 0
        self.changed = asyncio.Event()
        self.turn = asyncio.Lock()  # among consumers
        self._failed_at: float = math.inf
        self.task: asyncio.Task[None] | None = None

    def start(self) -> None:
        current_state()
        if self._progress is True:
            # In a notebook, tqdm.auto warns unless ipywidgets is there. Both are slow to import.
            module = "tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm"
            self._bar = importlib.import_module(module).tqdm(total=self._total)
        self.task = asyncio.create_task(self._feed())
        self.task.add_done_callback(lambda _: self.changed.set())

    def stop(self) -> list[asyncio.Task[Any]]:
        tasks: list[asyncio.Task[Any]] = [*self.tasks, *filter(None, [self.task])]
        self.tasks.clear()
        for task in tasks:
            if not task.get_loop().is_closed():
                task.cancel()  # which also says that its exception need not be logged
        if self._bar is not None:
            self._bar.close()
        return tasks

    async def _feed(self) -> None:
        is_async = isinstance(self._items, AsyncIterable)
        source: Any = aiter(self._items) if is_async else iter(self._items)
        end = object()
        uploads: set[Launch[Any]] = set()  # which the source could disturb, by refilling or slicing

        def note(upload: Launch[Any]) -> None:
            uploads.add(upload)
            upload.add_done_callback(uploads.discard)

        while True:
            await self.slots.put(None)
            while pending := [upload for upload in list(uploads) if not upload.done()]:
                await asyncio.wait(pending)
            item = await anext(source, end) if is_async else next(source, end)
            if item is end:
                return
            is_new = type(item) is np.ndarray and item.base is None
            is_new = is_new and sys.getrefcount(item) == sys.getrefcount(end)  # only we have it
            if type(self._items) not in (list, tuple, range):
                HELD_UPLOADS.set(None if is_new else note)
            position, self._started = self._started, self._started + 1
            handling: Any = self._handle(position, item)
            handling.__name__ = self._name  # for a trace's row
            self.tasks.append(task := asyncio.create_task(handling))
            task.add_done_callback(functools.partial(self._stop_after_failure, position))
            self.changed.set()
            del item, handling, task
            await asyncio.sleep(0)  # its task begins first, since the source may refill one buffer

    async def _handle(self, position: int, item: Any) -> T:
        try:
            result: T = await (self._fn(item) if self._is_async else _launched(self._fn, item))
        except StopAsyncIteration as error:  # which would end the results early, and silently
            raise RuntimeError("the function given to map() raised StopAsyncIteration") from error
        if self._progress:
            await synchronize()
            self._done += 1
            if self._bar is not None:
                self._bar.update()
            else:
                self._progress(Completion(position, result, self._done, self._total))
        return result

    def _stop_after_failure(self, position: int, task: asyncio.Task[T]) -> None:
        """Earlier items still finish, so that their results are not lost."""
        if (task.cancelled() or task.exception()) and self.task and position < self._failed_at:
            first, stop = self._started - len(self.tasks), min(self._failed_at, self._started)
            self._failed_at = position
            self.task.cancel()
            for later in range(max(position + 1, first), int(stop)):
                self.tasks[later - first].cancel()


async def _launched(fn: Callable[[Any], Any], item: Any) -> Any:
    """A lambda may return something to await, which shows only once it has been called."""
    # `launch` must see a PyTorch module itself, or a method of one.
    if hasattr(type(getattr(fn, "__self__", fn)), "forward") and "torch" in sys.modules:
        return await launch(fn, item)

    def call(item: Any) -> tuple[Any]:
        return (fn(item),)  # `launch` would refuse a coroutine

    call.__name__ = getattr(fn, "__name__", type(fn).__name__)
    call.__wrapped__ = fn  # type: ignore[attr-defined]
    queued = launch(call, item)
    is_awaitable = queued.value and inspect.isawaitable(queued.value[0])
    (result,) = queued.value if is_awaitable else await queued
    return await result if inspect.isawaitable(result) else result


class Results(Generic[T]):
    """The async iterator that `map` returns. Dropping it stops its tasks."""

    def __init__(self, feeder: _Feeder[T]) -> None:
        self._feeder = feeder  # which does not refer back, so that `break` drops this at once
        self._closed = self._was_cancelled = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        async with self._feeder.turn:
            return await self._next()

    async def _next(self) -> T:
        feeder = self._feeder
        if self._was_cancelled:
            raise AiogpuError(
                "this map() was stopped by a cancel or a timeout, so its other results are lost. "
                "To go on after a timeout, keep a task of anext(results), and use asyncio.wait()"
            )
        if self._closed:
            raise StopAsyncIteration
        if feeder.task is None:
            feeder.start()
        assert feeder.task
        try:
            while not feeder.tasks:
                if feeder.task.done():
                    feeder.task.result()
                    raise StopAsyncIteration
                feeder.changed.clear()
                await feeder.changed.wait()
            result = await feeder.tasks[0]
        except BaseException as error:
            self._was_cancelled = isinstance(error, asyncio.CancelledError) and not self._closed
            await self.aclose()
            raise
        if not self._closed:
            feeder.tasks.popleft()
            feeder.slots.get_nowait()
        return result

    async def aclose(self) -> None:
        """Stop, and wait for the tasks to end."""
        self._closed = True
        if tasks := self._feeder.stop():
            await asyncio.wait(tasks)

    def __del__(self) -> None:
        self._feeder.stop()


@overload
def map(
    fn: Callable[[Item], Awaitable[T]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 8,
    progress: bool | Callable[[Completion], object] = False,
) -> Results[T]: ...
@overload
def map(
    fn: Callable[[Item], T],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 8,
    progress: bool | Callable[[Completion], object] = False,
) -> Results[T]: ...
def map(
    fn: Callable[[Item], Any],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 8,
    progress: bool | Callable[[Completion], object] = False,
) -> Results[Any]:
    """An async iterator of `await fn(item)`, in order, with a task for each item.

    A plain function is launched. Up to `limit` items are under way or waiting to be taken, so
    their work overlaps in bounded memory. An error, a `break` or a cancel stops the rest. ::

        async for spectrum in aiogpu.map(transform, chunks, progress=True):
            save(spectrum)
    """
    if not callable(fn) or not isinstance(items, Iterable | AsyncIterable):
        raise TypeError("map() takes a function, then its items: write map(fn, items)")
    if operator.index(limit) < 1:
        raise ValueError(f"map() needs a limit of at least 1, not {limit}")
    if not (isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress= takes True, False or a function, not {progress!r}")
    return Results(_Feeder(fn, items, limit, progress))
