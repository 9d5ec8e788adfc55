"""Orders the hand-offs of a task that has given its stream to another library.

No rule of the tracker covers memory that only that library has used, unless all such tasks were to
take turns. The driver sees a lock's release or a queue's new item only if it wakes somebody. So
these are the only changes that we make to asyncio's and anyio's classes. They last from when a loop
first gives out a stream until that loop closes.
"""

import asyncio
import threading
from collections.abc import Iterator
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from aiogpu._asyncio.tasks import TaskState
from aiogpu._patches import Function, Patches
from aiogpu._runtime.placement import this_thread
from aiogpu._runtime.streams import merge

_watchers: set[object] = set()
_patches = Patches()
_lock = threading.Lock()


def watch(driver: object) -> None:
    """Call this on the driver's loop."""
    if driver in _watchers:
        return
    with _lock:
        if not _watchers:
            for method in _senders():
                _patches.wrap_in_place(method, _handing_off)
            for name in ("set_result", "set_exception"):
                _patches.wrap(asyncio.Future, name, _handing_off)
        _watchers.add(driver)


def stop_watching(driver: object) -> None:
    with _lock:
        _watchers.discard(driver)
        if not _watchers:
            _patches.undo()


def _senders() -> Iterator[Function]:
    """Conditions and barriers use these too."""
    for lock in (asyncio.Lock(), asyncio.Semaphore(), anyio.Lock(), anyio.Semaphore(1)):
        yield type(lock).release
    yield type(anyio.CapacityLimiter(1)).release_on_behalf_of
    yield from (asyncio.Queue.put_nowait, asyncio.Queue.task_done, asyncio.Event.set)
    yield MemoryObjectSendStream.send_nowait


def _handing_off(method: Function) -> Function:
    """We do not see who receives, so every task of the loop follows the sender's work."""

    def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = this_thread.entered
        wakes = isinstance(self, asyncio.Future) and self._callbacks  # which the driver sees
        if type(state) is TaskState and state.pinned and state.capture is None and not wakes:
            state.driver.handed_off = merge(state.driver.handed_off, state.frontier())
        return method(self, *args, **kwargs)

    return send
