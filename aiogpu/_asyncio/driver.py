"""Runs each step of each task of one loop inside that task's state.

A task factory would miss the main task, notebook cells and tasks that a library makes itself.
But every step of every task is scheduled through `loop.call_soon`, so the driver shadows that
on the loop instance, along with the few other ways in which one piece of code starts another.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from aiogpu._asyncio import debugging, handoffs
from aiogpu._asyncio.futures import Future
from aiogpu._asyncio.latecomers import Latecomer
from aiogpu._asyncio.poller import Poller
from aiogpu._asyncio.tasks import LANE, Task, TaskState, finishing
from aiogpu._errors import AiogpuError
from aiogpu._patches import Function, Patches
from aiogpu._runtime.backend import Here, current
from aiogpu._runtime.capture import CAPTURE
from aiogpu._runtime.ordering import carry, release
from aiogpu._runtime.pool import Pools
from aiogpu._startup import runtime

_AnyTask = asyncio.Task
_EAGER_FACTORY = getattr(asyncio, "eager_task_factory", None)
_WAKES_ITSELF = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


class Driver:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.runtime = runtime()
        self.pools = Pools(self.runtime)
        self.poller = Poller(loop)
        self.soon: Function = loop.call_soon
        self.latecomer: Latecomer | None = None
        self.unseen: weakref.WeakSet[TaskState] = weakref.WeakSet()  # scheduled before the hooks
        self._unborn: dict[int, TaskState] = {}  # by the id of the coroutine in a factory's hands
        self._eager_factory: object = None
        self._patches = Patches()
        handoffs.install()
        self._hook_loop()
        self._adopt_existing()
        debugging.switch(self, loop.get_debug())

    def step(self, state: TaskState, task: Any, callback: Function, *args: Any) -> None:
        if self.latecomer is not None:
            self.latecomer.end()
        if state.coro is None:
            self._before_bare_step(state)
        state.enter()
        try:
            callback(*args)
        finally:
            state.leave()
            if task.done():
                state.finish(task)
                del task, callback, args  # on Python 3.12, its traceback holds this frame

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        task = getattr(callback, "__self__", None)
        running: TaskState = current.state
        state = None
        if isinstance(task, _AnyTask):
            state = getattr(task, "_aiogpu", None) or self.adopt(task, context)
            if state is running:
                return self.soon(self.step, state, task, callback, *args, context=context)
        if (
            args
            and running is not None
            and isinstance(ended := args[0], _AnyTask)
            and getattr(ended, "_aiogpu", None) is running
            and running.coro is None
            and ended.done()
            and (verdict := running.hold_back(ended))
        ):
            verdict.add_done_callback(partial(self._join, callback, ended, context))
            return None
        events = release()
        if state is not None:
            if events:
                state.acquire(events)
            return self.soon(self.step, state, task, callback, *args, context=context)
        if events and args and isinstance(args[0], _AnyTask):
            handoffs.leave_with_group(callback, events)
        if self.loop.get_debug():
            _refuse_coroutines(callback)
        return self.soon(carry, events, callback, *args, context=context)

    def nested(self, task: asyncio.Task[Any]) -> TaskState:
        """The state of the running task, whose eager first step we did not see begin."""
        state: TaskState | None = getattr(task, "_aiogpu", None)
        if state is None:
            state = self.adopt(task, None)
            failures = state.failures
            task.add_done_callback(lambda _: failures.close())  # it may never take another step
        return state

    def adopt(self, task: Any, context: Context | None) -> TaskState:
        """Give a state to a task that we did not make, or that is still being made."""
        coro = _AnyTask.get_coro(task)
        state = self._unborn.get(id(coro))
        if state is None:
            context = copy_context() if context is None else context
            state = TaskState(self)
            state.creator = context.get(LANE)
            maker = state.creator and state.creator()
            began = getattr(coro, "cr_running", False) or getattr(coro, "cr_suspended", False)
            if began and maker and maker.driver is self:
                state.ran_in = maker
        task._aiogpu = state
        return state

    def enter_late(self) -> TaskState:
        """Put the rest of the running step or callback in a state."""
        if self.latecomer is not None:
            self.latecomer.end()
        task = asyncio.current_task(self.loop)
        if task is None:
            state = TaskState(self)
        else:
            state = getattr(task, "_aiogpu", None) or self.adopt(task, None)
            self._before_bare_step(state)
        Latecomer(self, state, task)
        return state

    def _before_bare_step(self, state: TaskState) -> None:
        if state.ran_in is not None:
            maker, state.ran_in = state.ran_in, None
            first_step = maker.frontier()
            state.acquire(first_step)
            if state.failures.launched:
                state.own_end = next((e for e in first_step if e.stream is maker.stream), None)
        reference = weakref.ref(state)
        if LANE.get(None) is not reference:
            LANE.set(reference)
            self.unseen.discard(state)

    def _join(self, callback: Any, task: Any, context: Context | None, verdict: Any) -> None:
        """Tell a joiner of a task that we could not wrap, now that its work is done."""
        # A task that awaits another reads the outcome in C, so it is given the failure itself.
        awaits = isinstance(getattr(callback, "__self__", None), _AnyTask)
        failed = awaits and verdict._exception is not None
        self.call_soon(callback, verdict if failed else task, context=context)

    def _creating(self, create_task: Function) -> Function:
        loop = self.loop

        def create(coro: Any, **options: Any) -> Any:
            if not asyncio.iscoroutine(coro):
                return create_task(coro, **options)  # raises
            context = options.get("context")
            capture = CAPTURE.get() if context is None else context.get(CAPTURE)
            if capture is not None and not capture.open:
                capture = None
            older = len(capture.tasks) if capture else 0  # an eager step may make younger ones
            state = TaskState(self, capture)
            state.coro = coro
            state.waits = release() if loop.is_running() else self.runtime.backend.outstanding()
            wrapper: Any = finishing(coro, state)
            factory = loop.get_task_factory()
            if factory is None or factory is self._eager_factory:
                if options.get("eager_start") is None and _EAGER_FACTORY:
                    options["eager_start"] = factory is not None
                task: Any = Task.__new__(Task)
                task._aiogpu = state
                if options.get("eager_start"):
                    self._start(state, partial(task.__init__, wrapper, loop=loop, **options))
                else:
                    outer, current.muted = current.muted, True  # it has its waits already
                    try:
                        task.__init__(wrapper, loop=loop, **options)
                    finally:
                        current.muted = outer
            else:
                wrapper.__qualname__ = getattr(coro, "__qualname__", wrapper.__qualname__)
                state.creator = LANE.get(None)
                self._unborn[id(wrapper)] = state
                try:
                    task = self._start(state, partial(create_task, wrapper, **options))
                finally:
                    del self._unborn[id(wrapper)]
                task._aiogpu = state
            if capture is not None:
                capture.tasks.insert(older, task)
            if task.done():
                state.finish(task)
            return task

        return create

    @staticmethod
    def _start(state: TaskState, construct: Callable[[], Any]) -> Any:
        """Construct a task that may take its first step at once."""
        state.enter()
        try:
            return construct()
        finally:
            state.leave()

    def _showing_factory(self, get_task_factory: Function) -> Function:
        """anyio must not start tasks eagerly, so it calls the constructor inside such a factory."""

        def construct(coro: Any, *, loop: Any, **options: Any) -> Any:
            return loop.create_task(coro, **{"eager_start": False, **options})

        if _EAGER_FACTORY:
            self._eager_factory = asyncio.create_eager_task_factory(construct)  # type: ignore[attr-defined]
        return lambda: self._eager_factory if (f := get_task_factory()) is _EAGER_FACTORY else f

    def _timing(self, call_at: Function) -> Function:
        def schedule(when: float, callback: Any, *args: Any, context: Any = None) -> Any:
            if callback is _WAKES_ITSELF:  # asyncio.sleep
                return call_at(when, callback, *args, context=context)
            if self.loop.get_debug():
                _refuse_coroutines(callback)
            return call_at(when, carry, release(), callback, *args, context=context)

        return schedule

    def _from_any_thread(self, call_soon_threadsafe: Function) -> Function:
        def schedule(callback: Any, *args: Any, context: Any = None) -> Any:
            if self.loop.get_debug():
                _refuse_coroutines(callback)
            return call_soon_threadsafe(carry, release(), callback, *args, context=context)

        return schedule

    def _debugging(self, set_debug: Function) -> Function:
        def switch(enabled: bool) -> None:
            set_debug(enabled)
            debugging.switch(self, enabled)

        return switch

    def _closing(self, close: Function) -> Function:
        def finish() -> None:
            if not self.loop.is_running():  # else `close` refuses
                if self.latecomer is not None:
                    self.latecomer.end()
                self._patches.undo()
                self.poller.close()
                debugging.switch(self, None)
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
        patches.set(loop, "create_future", partial(Future, loop=loop))
        patches.wrap(loop, "create_task", self._creating)
        patches.wrap(loop, "call_soon_threadsafe", self._from_any_thread)
        patches.wrap(loop, "get_task_factory", self._showing_factory)
        patches.wrap(loop, "set_debug", self._debugging)
        patches.wrap(loop, "close", self._closing)
        # Each loop builds one of its two timer calls on the other.
        stock = isinstance(loop, asyncio.BaseEventLoop)
        patches.wrap(loop, "call_at" if stock else "call_later", self._timing)

    def _adopt_existing(self) -> None:
        # What ran before was on the default stream, which follows everything.
        earlier = self.runtime.backend.outstanding()
        task: Any
        for task in asyncio.all_tasks(self.loop):
            state = task._aiogpu = TaskState(self)
            state.waits = earlier
            self.unseen.add(state)
        for handle in getattr(self.loop, "_ready", ()):
            task = getattr(handle._callback, "__self__", None)
            if isinstance(task, _AnyTask) and hasattr(task, "_aiogpu"):
                handle._args = (task._aiogpu, task, handle._callback, *handle._args)
                handle._callback = self.step


def _refuse_coroutines(callback: object) -> None:
    """The check that asyncio's debug mode makes, which `carry` would hide from it."""
    if asyncio.iscoroutine(callback) or inspect.iscoroutinefunction(callback):
        raise TypeError("coroutines cannot be used as callbacks")
    if not callable(callback):
        raise TypeError(f"a callable object was expected, got {callback!r}")


def install() -> Driver:
    """The running loop's driver."""
    runtime()  # refuses in a forked child
    loop = asyncio._get_running_loop()
    if loop is None:
        other = " It does not support trio." if "trio" in sys.modules else ""
        raise AiogpuError(
            f"aiogpu needs a running asyncio loop in this thread.{other} Call it from a "
            "coroutine that you start with `aiogpu.run(main())`; in a launched function or a "
            "thread, use plain array code"
        )
    driver: Driver = getattr(loop, "_aiogpu", None) or Driver(loop)
    return driver


def current_state() -> TaskState:
    """The state of the running step or callback."""
    state = current.state
    if type(state) is TaskState:
        latecomer = state.driver.latecomer
        if latecomer is None or latecomer.state is not state or latecomer.running():
            return state
    return install().enter_late()


def _find_lane() -> TaskState | None:
    """Making an array in a task counts as a first call too, or it would go unguarded."""
    if asyncio._get_running_loop() and asyncio.current_task():
        with contextlib.suppress(AiogpuError):
            return current_state()
    return None


Here.runs_a_loop = staticmethod(asyncio._get_running_loop)
Here.find_lane = staticmethod(_find_lane)
