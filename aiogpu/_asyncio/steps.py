"""Sees each step of each task of one loop, and each time that one task starts or wakes another.

A task factory would miss the main task, notebook cells and tasks that a library makes itself.
But every step of every task is scheduled through `loop.call_soon`, which the driver shadows with
the one here.
"""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Callable
from contextvars import Context
from functools import partial
from types import MethodType
from typing import Any

from aiogpu._asyncio import handoffs
from aiogpu._asyncio.handles import StepHandle, ready_queue
from aiogpu._asyncio.late_cancels import Gathering, keep_results, outran_cancel
from aiogpu._asyncio.poller import Poller
from aiogpu._asyncio.tasks import TaskState
from aiogpu._asyncio.wakeups import Carrying, only_makes_room
from aiogpu._patches import Function
from aiogpu._runtime.capture import CAPTURE
from aiogpu._runtime.current import current
from aiogpu._runtime.placement import this_thread
from aiogpu._runtime.places import chosen_place
from aiogpu._runtime.pool import Pools
from aiogpu._runtime.streams import Events
from aiogpu._startup import runtime

_AnyTask = asyncio.Task
_JOINABLE = (_AnyTask, Gathering)
_HERE = os.path.dirname(__file__)


class Stepper:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.runtime = runtime()
        self.pools = Pools(self.runtime)
        self.poller = Poller(loop)
        self.soon: Function = loop.call_soon
        self._ready = ready_queue(loop)
        self.step: Function = self._step  # bound once, and not for each waiting task
        self.task: Any = None  # whose step is running, if we saw it begin
        self.carried: Events = ()  # what the running callback follows
        self.handed_off: Events = ()  # what every step follows: see `handoffs`
        # Steps and callbacks that called us, though we did not see them begin. None is a callback.
        self.adopted: dict[Any, TaskState] = {}

    def _step(self, task: Any, callback: Function, args: tuple[Any, ...]) -> None:
        if self.adopted:
            self.end_adopted_steps()
        if this_thread.entered is not None:
            this_thread.entered.leave()
        if self.handed_off:
            self._follow_hand_offs(self.state_of(task))
        outer, self.task = self.task, task
        state = getattr(task, "_aiogpu", None)
        if state is not None or (chosen_place() is not None and (state := self.state_of(task))):
            current.state = state
            state.awaiting = None
            if state.pinned or state.user_streams or state.thread_locals or state.several_devices:
                state.resume()
        elif outer is not None:  # a loop that is run from inside a step, as by nest_asyncio
            current.state = None
        try:
            callback(*args)
        finally:
            self.task = outer
            if state is not None or (state := getattr(task, "_aiogpu", None)) is not None:
                current.state = None
                if state.entered:
                    state.leave()
            if task.done():
                _end(task, state)
                del task, callback, args  # on Python 3.12, its traceback holds this frame

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        task = getattr(callback, "__self__", None)
        step = self.step
        if task is None or task is not self.task:
            events = self._work_to_pass_on() if current.state or self.adopted else self.carried
            if events and only_makes_room():
                events = ()
            if args and isinstance(joined := args[0], _JOINABLE) and joined.done():
                ended = getattr(joined, "_aiogpu", None)
                if ended and (verdict := ended.hold_back(joined)):
                    verdict.add_done_callback(partial(self._join, callback, joined, context))
                    return None
                if (ended or type(joined) is Gathering) and outran_cancel(joined):
                    step = self._step_and_cancel_again
                    keep_results(callback)
            if not isinstance(task, _AnyTask):
                if events and callable(callback):
                    callback = Carrying(self._carry, events, callback)
                handle = self.soon(callback, *args, context=context)
                return hide_our_frames(handle) if self.loop.get_debug() else handle
            if events:
                self.state_of(task, context).acquire(events)
        # Only asyncio itself passes a context with a task's method, and it keeps no handle.
        if context is None or self._ready is None or self.loop._debug:  # type: ignore[attr-defined]
            return self.soon(MethodType(step, task), callback, args, context=context)
        queued = StepHandle()  # an `__init__` would cost as much again
        queued.context, queued.step, queued.task = context, step, task
        queued._callback, queued.args, queued._cancelled = callback, args, False
        self._ready.append(queued)
        return None

    def state_of(self, task: Any, context: Context | None = None) -> TaskState:
        """`context` is the task's, unless that is the running one."""
        state: TaskState | None = getattr(task, "_aiogpu", None)
        if state is None:
            capture = CAPTURE.get() if context is None else context.get(CAPTURE)
            state = task._aiogpu = TaskState(self, capture)
        return state

    def running_state(self) -> TaskState:
        """The state of the running step or callback, made now if it has none."""
        task = asyncio.current_task(self.loop)
        if task is not None and task is self.task:
            state = self.state_of(task)
            if not self.adopted:
                current.state = state
            return state
        if (adopted := self.adopted.get(task)) is not None:
            return adopted
        return self._adopt(task)

    def existing_state(self) -> TaskState | None:
        """The state of the running step or callback, if it has one."""
        if current.state is not None or not self.adopted:
            return current.state  # type: ignore[return-value]
        task = asyncio.current_task(self.loop)
        return self.adopted.get(None) if task is None else getattr(task, "_aiogpu", None)

    def end_adopted_steps(self) -> None:
        while self.adopted:
            task, state = self.adopted.popitem()
            state.leave()
            if task is None or task.done():
                _end(task, state)

    def _adopt(self, task: Any) -> TaskState:
        """Give a state to the rest of a step or a callback that began out of our sight.

        No hook sees such a step end, so we schedule a callback to run after it. Until then,
        every operation asks asyncio which task is running.
        """
        # A task that is started eagerly takes its first step inside its creator's.
        creator = getattr(self.task, "_aiogpu", None)
        state = TaskState(self) if task is None else self.state_of(task)
        state.acquire(self.carried or (creator.frontier() if creator else ()))
        self._follow_hand_offs(state)
        if not self.adopted:
            ready = getattr(self.loop, "_ready", None)
            if ready is None:  # uvloop
                self.soon(self.end_adopted_steps)
            else:
                ready.appendleft(asyncio.Handle(self.end_adopted_steps, (), self.loop))
        self.adopted[task] = state
        current.state = None
        state.resume()
        return state

    def watch_hand_offs(self) -> None:
        handoffs.watch(self)

    def _follow_hand_offs(self, state: TaskState) -> None:
        if state.capture is None:
            self.handed_off = tuple([event for event in self.handed_off if event.pending()])
            state.acquire(self.handed_off)

    def _work_to_pass_on(self) -> Events:
        state = current.state or (self.existing_state() if self.adopted else None)
        if state is not None:
            return state.frontier()
        return self.carried

    def _carry(self, events: Events, callback: Function, *args: Any) -> None:
        outer, self.carried = self.carried, events
        try:
            callback(*args)
        finally:
            self.end_adopted_steps()
            self.carried = outer

    def _join(self, callback: Any, task: Any, context: Context | None, verdict: Any) -> None:
        """Tell a joiner of a task that we could not wrap, now that its work is done."""
        # A task that awaits another reads the outcome in C, so it is given the failure itself.
        awaits = isinstance(getattr(callback, "__self__", None), _AnyTask)
        failed = awaits and verdict._exception is not None
        self.call_soon(callback, verdict if failed else task, context=context)

    def _step_and_cancel_again(self, task: Any, callback: Function, args: tuple[Any, ...]) -> None:
        """Cancelling a task cancels the one that it awaits, and that one had returned already.

        So this task gets the result first, and then its cancellation, unless it takes that back.
        """
        state = self.state_of(task)
        state.outran_cancel = True  # for its own joiners, if it returns in this step
        self.step(task, callback, args)
        if not task.done():
            state.outran_cancel = False
            if task.cancelling():
                task.uncancel()
                task.cancel()

    def _is_to_be_cancelled(self) -> bool:
        state = getattr(self.task, "_aiogpu", None)
        return state is not None and state.outran_cancel and self.task.cancelling() > 0

    def _start(self, construct: Callable[[], Any], task: Any = None) -> Any:
        """Construct a task that may take its first step at once, which is then adopted."""
        creator = self.existing_state()
        outer = self.task, self.carried, self.adopted, current.state
        self.carried = events = self._work_to_pass_on()
        self.task, self.adopted, current.state = None, {}, None
        try:
            task = construct() or task
        finally:
            self.end_adopted_steps()
            self.task, self.carried, self.adopted, current.state = outer
            if creator is not None:
                creator.resume()
        if events and not task.done():
            self.state_of(task).acquire(events)
        return task


def _end(task: Any, state: TaskState | None) -> None:
    if state is not None and not state.finished:
        state.finish()
    if task is not None and task.cancelled():
        coro: Any = getattr(task, "_aiogpu_coro", None)
        if inspect.iscoroutine(coro) and inspect.getcoroutinestate(coro) == inspect.CORO_CREATED:
            coro.close()  # or Python would warn that it was never awaited


def hide_our_frames(made: Any) -> Any:
    """In debug mode, asyncio says where each handle and task was created."""
    if stack := getattr(made, "_source_traceback", None):
        while stack and os.path.dirname(stack[-1].filename) == _HERE:
            del stack[-1]
    return made
