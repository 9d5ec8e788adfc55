"""Hooks one loop instance, so that its steps, new tasks and end all pass through aiogpu."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from functools import partial
from types import CoroutineType
from typing import Any

from aiogpu._asyncio import handoffs
from aiogpu._asyncio.debugging import BlockingReporter
from aiogpu._asyncio.steps import Stepper, hide_our_frames
from aiogpu._asyncio.tasks import Disguised, Task, after_a_turn, finishing
from aiogpu._asyncio.wakeups import Carrying
from aiogpu._errors import AiogpuError
from aiogpu._patches import Function, Patches
from aiogpu._runtime.capture import CAPTURE
from aiogpu._runtime.current import current
from aiogpu._runtime.observers import observers
from aiogpu._runtime.places import context_for_child, in_generators
from aiogpu._runtime.streams import Events
from aiogpu._runtime.threads import existing_thread_state

_EAGER_FACTORY = getattr(asyncio, "eager_task_factory", None)


class Driver(Stepper):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._eager_factory: object = None
        self._patches = Patches()
        self._hook_loop()
        self._reporter = BlockingReporter(loop)
        if earlier := self._threads_work():
            for task in asyncio.all_tasks(loop):
                self.state_of(task).acquire(earlier)

    def _threads_work(self) -> Events:
        state = current.state or existing_thread_state(self.runtime)
        return () if state is None or state.stream is None else state.frontier()

    def _creating(self, create_task: Function) -> Function:
        loop, its_state = self.loop, self.existing_state

        def create(coro: Any, **options: Any) -> Any:
            if type(coro) is not CoroutineType and not isinstance(coro, Coroutine):
                return create_task(coro, **options)  # raises, but for Python 3.11's generators
            running = loop.is_running()
            factory = loop.get_task_factory()
            # An eager child could return before each cancellation, and so put it off for ever.
            late = (factory or "eager_start" in options) and self._is_to_be_cancelled()
            wrapper: Any = finishing(after_a_turn(coro) if late else coro, its_state, not running)
            context = options.get("context")
            if in_generators and context is None:
                context = options["context"] = context_for_child(self.pools.place)
            capture = CAPTURE.get() if context is None else context.get(CAPTURE)
            older = len(capture.tasks) if capture else 0  # an eager step may make younger ones
            label = observers.label_task and observers.label_task(coro)
            task: Any
            if factory is None or factory is self._eager_factory:
                if factory is not None and options.get("eager_start") is None:
                    options["eager_start"] = True
                task = Task.__new__(Task)
                task._aiogpu, task._aiogpu_coro, task._aiogpu_label = None, coro, label
                if options.get("eager_start"):
                    self._start(partial(task.__init__, wrapper, loop=loop, **options), task)
                else:
                    task.__init__(wrapper, loop=loop, **options)
            else:
                task = self._start(partial(create_task, Disguised(wrapper, coro), **options))
                task._aiogpu_coro, task._aiogpu_label = coro, label
            if capture is not None and capture.open:
                self.state_of(task, context)
                capture.tasks.insert(older, task)
            if not running and (earlier := self._threads_work()):
                self.state_of(task, context).acquire(earlier)
            return task if not loop.get_debug() else hide_our_frames(task)

        return create

    def _showing_factory(self, get_task_factory: Function) -> Function:
        """anyio must not start tasks eagerly, so it calls the constructor inside such a factory."""

        def construct(coro: Any, *, loop: Any, **options: Any) -> Any:
            return loop.create_task(coro, **{"eager_start": False, **options})

        self._eager_factory = asyncio.create_eager_task_factory(construct)  # type: ignore[attr-defined]
        return lambda: self._eager_factory if (f := get_task_factory()) is _EAGER_FACTORY else f

    def _from_any_thread(self, call_soon_threadsafe: Function) -> Function:
        def schedule(callback: Any, *args: Any, context: Any = None) -> Any:
            if callable(callback) and (events := self._threads_work()):
                callback = Carrying(self._carry, events, callback)
            return hide_our_frames(call_soon_threadsafe(callback, *args, context=context))

        return schedule

    def _closing(self, close: Function) -> Function:
        def finish() -> None:
            if not self.loop.is_running():  # else `close` refuses
                self.end_adopted_steps()
                self._patches.undo()
                handoffs.stop_watching(self)
                self.poller.close()
                self._reporter.close()
                self.runtime.restock(self.pools.streams())
            close()

        return finish

    def _hook_loop(self) -> None:
        loop, patches = self.loop, self._patches
        seen: list[object] = []
        try:
            # A task schedules its steps as this future schedules its callback.
            patches.set(loop, "call_soon", lambda *args, **kwargs: seen.append(args))
            probe: asyncio.Future[None] = asyncio.Future(loop=loop)
            probe.add_done_callback(id)
            probe.set_result(None)
            patches.undo()
        except (AttributeError, TypeError):
            pass
        if not seen:
            raise AiogpuError(
                f"aiogpu cannot see the steps of tasks on a {type(loop).__name__}. "
                "Use asyncio's own loop, or uvloop"
            )
        patches.set(loop, "_aiogpu", self)
        patches.set(loop, "call_soon", self.call_soon)
        patches.wrap(loop, "create_task", self._creating)
        patches.wrap(loop, "call_soon_threadsafe", self._from_any_thread)
        patches.wrap(loop, "close", self._closing)
        if _EAGER_FACTORY:
            patches.wrap(loop, "get_task_factory", self._showing_factory)
