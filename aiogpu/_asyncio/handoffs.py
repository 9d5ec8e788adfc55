"""Orders the hand-offs that wake nobody, because the receiver did not have to wait.

Each hook is one half of a hand-off. The events stay on the lock, queue or group in between.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from anyio._backends import _asyncio as anyio_asyncio
from anyio.streams import memory

from aiogpu._asyncio import futures
from aiogpu._patches import Function, Patches
from aiogpu._runtime.backend import Events, current
from aiogpu._runtime.ordering import acquire, merge, release

_released: WeakKeyDictionary[object, Events] = WeakKeyDictionary()  # anyio's locks have no dict
_STOCK_QUEUES = {queue._get for queue in (asyncio.Queue, asyncio.LifoQueue, asyncio.PriorityQueue)}


def releases(method: Function) -> Function:
    def hook(primitive: Any, *args: Any, **kwargs: Any) -> Any:
        if events := release():
            _released[primitive] = merge(_released.get(primitive, ()), events)
        return method(primitive, *args, **kwargs)

    return hook


def acquires(method: Function) -> Function:
    def hook(primitive: Any, *args: Any) -> Any:
        result = method(primitive, *args)
        _acquire_from(primitive)
        return result

    async def async_hook(primitive: Any, *args: Any) -> Any:
        result = await method(primitive, *args)
        _acquire_from(primitive)
        return result

    return async_hook if inspect.iscoroutinefunction(method) else hook


def acquires_first(function: Function) -> Function:
    def hook(source: Any, *args: Any) -> Any:
        _acquire_from(source)
        return function(source, *args)

    return hook


def _acquire_from(primitive: object) -> None:
    if _released and (events := _released.get(primitive)):
        acquire(events)


def muted(method: Function) -> Function:
    """A wake-up that only says "try again" orders nothing: the item does, once it is taken."""

    def hook(owner: Any, *args: Any) -> Any:
        outer, current.muted = current.muted, True
        try:
            return method(owner, *args)
        finally:
            current.muted = outer

    return hook


class Cargo(dict[int, Events]):
    """The events that ride on a queue's items, by the item's id."""

    prune_at = 64

    def load(self, key: int, events: Events) -> None:
        # Entries outlast `get`, since the same object may be in the queue more than once.
        self[key] = merge(self.get(key, ()), events)
        if len(self) > self.prune_at:
            for old in [k for k, events in self.items() if not any(e.pending() for e in events)]:
                del self[old]
            self.prune_at = 64 + 2 * len(self)


def _load(queue: Any, key: int, events: Events) -> None:
    if queue._aiogpu_cargo is None:
        queue._aiogpu_cargo = Cargo()
    queue._aiogpu_cargo.load(key, events)


def _unload(queue: Any, key: int, empty: bool) -> None:
    if events := queue._aiogpu_cargo.get(key):
        acquire(events)
    if empty:
        queue._aiogpu_cargo = None


def _key(queue: Any, item: object) -> int:
    """A subclass may give out other objects than it took, so its items share one entry."""
    return id(item) if type(queue)._get in _STOCK_QUEUES else 0


def puts(put_nowait: Function) -> Function:
    def hook(queue: Any, item: Any) -> None:
        put_nowait(queue, item)
        if events := release():
            _load(queue, _key(queue, item), events)

    return hook


def gets(get_nowait: Function) -> Function:
    def hook(queue: Any) -> Any:
        item = get_nowait(queue)
        if queue._aiogpu_cargo:
            _unload(queue, _key(queue, item), queue.empty())
        return item

    return hook


def wakes(wakeup_next: Function) -> Function:
    quietly = muted(wakeup_next)
    return lambda queue, waiters: quietly(queue, waiters) if waiters else None


def sends(send_nowait: Function) -> Function:
    def hook(stream: Any, item: Any) -> None:
        # Loaded first: a sender that would block leaves its item for a receiver to fetch.
        state = stream._state
        if events := release():
            _load(state, id(item), events)
        send_nowait(stream, item)
        if not state.buffer and not state.waiting_senders:
            state._aiogpu_cargo = None  # it went straight to a receiver, whose wake-up orders it

    return hook


def receives(receive_nowait: Function) -> Function:
    quietly = muted(receive_nowait)

    def hook(stream: Any) -> Any:
        item, state = quietly(stream), stream._state
        if state._aiogpu_cargo:
            _unload(state, id(item), not state.buffer and not state.waiting_senders)
        return item

    return hook


def hooks() -> Iterator[tuple[object, str, Callable[[Function], Function]]]:
    for lock in (asyncio.Lock, asyncio.Semaphore, anyio_asyncio.Lock, anyio_asyncio.Semaphore):
        yield lock, "release", releases
        yield lock, "acquire", acquires
    yield anyio_asyncio.Lock, "acquire_nowait", acquires
    yield anyio_asyncio.Semaphore, "acquire_nowait", acquires
    yield anyio_asyncio.CapacityLimiter, "release_on_behalf_of", releases
    yield anyio_asyncio.CapacityLimiter, "acquire_on_behalf_of", acquires
    yield anyio_asyncio.CapacityLimiter, "acquire_on_behalf_of_nowait", acquires

    # Conditions and barriers go through their lock, but one that is older than these hooks has
    # bound the lock's methods already.
    yield asyncio.Condition, "__aenter__", acquires
    yield asyncio.Condition, "__aexit__", releases
    yield asyncio.Condition, "wait", acquires
    yield asyncio.Condition, "wait", releases

    yield asyncio.Event, "set", releases
    yield asyncio.Event, "wait", acquires
    yield anyio_asyncio.Event, "set", releases  # its `wait` skips the inner event once it is set
    yield anyio_asyncio.Event, "wait", acquires

    # `run_coroutine_threadsafe` passes the outcome through a concurrent.futures.Future.
    yield asyncio.futures, "_set_concurrent_future_state", releases
    yield asyncio.futures, "_copy_future_state", acquires_first

    yield asyncio.Queue, "task_done", releases
    yield asyncio.Queue, "join", acquires
    yield asyncio.Queue, "put_nowait", puts
    yield asyncio.Queue, "get_nowait", gets
    yield asyncio.Queue, "_wakeup_next", wakes
    yield memory.MemoryObjectSendStream, "send_nowait", sends
    yield memory.MemoryObjectReceiveStream, "receive_nowait", receives


@functools.cache
def install() -> Patches:
    """Once for the process. In a loop without aiogpu, the hooks find nothing to order."""
    patches = Patches()
    for queue in (asyncio.Queue, memory._MemoryObjectStreamState):
        patches.set(queue, "_aiogpu_cargo", None)
    for hook in hooks():
        patches.wrap(*hook)
    gathering = asyncio.tasks._GatheringFuture  # type: ignore[attr-defined]
    patches.set(gathering, "set_result", futures.set_result)
    patches.set(gathering, "set_exception", futures.set_exception)
    return patches


class Members(set[object]):
    """A task group's tasks. The group's exit tests this set until it is empty."""

    events: Events = ()

    def __bool__(self) -> bool:
        if not len(self):
            acquire(self.events)
        return len(self) > 0


def leave_with_group(callback: Any, events: Events) -> None:
    """If `callback` tells a task group that a member has ended, order the group's exit after it.

    Only its exit: a server's accept loop must not wait for a request that was cancelled.
    """
    group = getattr(callback, "__self__", None)
    if getattr(callback, "__module__", None) == anyio_asyncio.__name__:
        cells = zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
        group = next((cell.cell_contents for name, cell in cells if name == "self"), group)
    if isinstance(group, asyncio.TaskGroup | anyio_asyncio.TaskGroup):
        members: Any = vars(group)["_tasks"]
        if type(members) is not Members:
            members = vars(group)["_tasks"] = Members(members)
        members.events = merge(members.events, events)
