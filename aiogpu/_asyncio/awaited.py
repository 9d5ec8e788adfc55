"""Says what a loop's tasks wait for, which shows whether anything else could still wake them."""

import asyncio
from collections.abc import Container
from types import CodeType
from typing import Any

from aiogpu._asyncio.lookup import running_driver
from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.waiter import Waiter
from aiogpu._runtime.streams import Event

# Where `TaskGroup` and `asyncio.wait` wait for other tasks.
_JOINS = {asyncio.TaskGroup.__aexit__.__code__, vars(asyncio.tasks)["_wait"].__code__}


def awaited_events(joins: Container[CodeType] = ()) -> list[Event | None]:
    """Each task's event, or None if it runs or waits for anything else, and each callback's.

    Tasks that only wait for other tasks are left out. `joins` has more coroutines that do so.
    """
    if asyncio._get_running_loop() is None:
        return []
    tasks: set[Any] = asyncio.all_tasks()
    waiters = [task._fut_waiter for task in tasks if not _is_joining(task, joins)]
    waiters += [watch for watch in running_driver().poller.watches() if isinstance(watch, Call)]
    return [waiter.event if isinstance(waiter, Waiter | Call) else None for waiter in waiters]


def _is_joining(task: Any, joins: Container[CodeType]) -> bool:
    waiter, coro = task._fut_waiter, task.get_coro()
    if waiter is None or waiter.done():
        return False
    if all(isinstance(each, asyncio.Task) for each in getattr(waiter, "_children", [waiter])):
        return True
    while frame := getattr(coro, "cr_frame", None):
        if frame.f_code in _JOINS or frame.f_code in joins:
            return frame.f_locals.get("timeout") is None
        coro = coro.cr_await
    return False
