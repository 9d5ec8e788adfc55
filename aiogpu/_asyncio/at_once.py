"""Runs a tree of tasks to its end inside one step, so that no other task sees it half done."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from contextvars import Context
from typing import Any

from aiogpu._asyncio.driver import Driver
from aiogpu._errors import Unreplayable
from aiogpu._patches import Function, Patches
from aiogpu._runtime.capture import CAPTURE, Capture
from aiogpu._runtime.places import context_for_child

_STEPS = 4096  # and some for each task. A tree that takes more is waiting for one outside it
_STEPS_OF_A_TASK = 16


def run_at_once(capture: Capture, coro: Coroutine[Any, Any, Any]) -> Any:
    """The coroutine's result. Every task that it has started has ended, also if this raises."""
    loop, caller = asyncio.get_running_loop(), asyncio.current_task()
    driver: Driver = loop._aiogpu  # type: ignore[attr-defined]
    (context := context_for_child(driver.pools.place)).run(CAPTURE.set, capture)
    tree, patches = _Tree(driver, capture), Patches()
    patches.set(driver, "soon", tree.soon)
    patches.set(driver, "_ready", None)
    patches.wrap(loop, "call_at", tree.noting)
    patches.wrap(loop, "call_later", tree.noting)
    if caller is not None:
        asyncio.tasks._leave_task(loop, caller)
    try:
        return driver._start(lambda: tree.run(context.run(loop.create_task, coro))).result()
    finally:
        if caller is not None:
            asyncio.tasks._enter_task(loop, caller)
        patches.undo()


class _Tree:
    def __init__(self, driver: Driver, capture: Capture) -> None:
        self._loop = driver.loop
        self._outside = driver.soon
        self._capture = capture
        self._ready: deque[Any] = deque()
        self._errors: list[BaseException] = []  # of callbacks
        self._timers: list[asyncio.TimerHandle] = []

    def soon(self, callback: Function, *args: Any, context: Context | None = None) -> Any:
        if (CAPTURE.get() if context is None else context.get(CAPTURE)) is not self._capture:
            return self._outside(callback, *args, context=context)
        self._ready.append(handle := asyncio.Handle(callback, args, self._loop, context))
        return handle

    def noting(self, schedule: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._timers.append(timer := schedule(*args, **kwargs))
            return timer

        return call

    def run(self, root: asyncio.Task[Any]) -> asyncio.Task[Any]:
        tasks = self._capture.tasks
        try:
            if not self._drain():
                raise Unreplayable("it keeps waiting for a task outside it")
            if self._errors:
                raise self._errors.pop(0)
            for task in (root, *tasks):
                if task.done() and not task.cancelled() and (error := task.exception()):
                    raise error
            if not all(task.done() for task in tasks):
                sleeps = not all(timer.cancelled() for timer in self._timers)
                raise Unreplayable("it sleeps" if sleeps else "it waits for something outside it")
            if root.cancelled():
                raise Unreplayable("it was cancelled")
            return root
        finally:
            for task in tasks:
                task.cancel()
            self._drain()
            for task in tasks:
                if task.done() and not task.cancelled():
                    task.exception()  # or asyncio would log it

    def _drain(self) -> bool:
        steps, tasks = 0, self._capture.tasks
        while self._ready and steps < _STEPS + _STEPS_OF_A_TASK * len(tasks):
            steps += 1
            if not (handle := self._ready.popleft()).cancelled():
                try:
                    handle._context.run(handle._callback, *handle._args)
                except (Unreplayable, Exception) as error:  # the other tasks must still end
                    self._errors.append(error)
        return not self._ready
