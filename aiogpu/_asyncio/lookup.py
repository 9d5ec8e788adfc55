"""Finds the state of the running code."""

import asyncio
import sys
from asyncio import current_task
from typing import overload

from aiogpu._asyncio.driver import Driver
from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import AiogpuError
from aiogpu._runtime.current import Current, current
from aiogpu._runtime.places import chosen_place, in_generators
from aiogpu._runtime.state import State
from aiogpu._runtime.threads import thread_state
from aiogpu._startup import runtime

_EAGER = sys.version_info >= (3, 12)  # whether a task may take a step inside another's


@overload
def current_state() -> TaskState: ...
@overload
def current_state(or_threads: bool) -> State: ...
def current_state(or_threads: bool = False) -> State:
    """The running task's or callback's, at the place that it has asked for.

    Where no loop is running, it raises, unless the thread's will do.
    """
    state = current.state
    if type(state) is not TaskState or (_EAGER and current_task() is not state.driver.task):
        if or_threads and asyncio._get_running_loop() is None:
            (state := state or thread_state(runtime())).enter()
        else:
            state = running_driver().running_state()
    if state.several_devices or in_generators or chosen_place() is not state.asked:
        state.enter()
    return state


def running_driver() -> Driver:
    """The running loop's, which is hooked now if it was not."""
    runtime()  # refuses in a forked child
    loop = asyncio._get_running_loop()
    if loop is None:
        other = " It does not support trio." if _is_under_trio() else ""
        raise AiogpuError(
            f"aiogpu needs a running asyncio loop in this thread.{other} Call it from a "
            "coroutine that you start with `aiogpu.run(main())`; in a thread, use plain array code"
        )
    driver: Driver = getattr(loop, "_aiogpu", None) or Driver(loop)
    return driver


def _is_under_trio() -> bool:
    try:
        return bool(sys.modules["trio"].lowlevel.current_trio_token())
    except (KeyError, RuntimeError):
        return False


def _find() -> State:
    """Plain array code counts as a first call too, and works on loops that we cannot hook."""
    loop = asyncio._get_running_loop()
    if loop is not None:
        try:
            driver: Driver = getattr(loop, "_aiogpu", None) or Driver(loop)
            return driver.running_state()
        except AiogpuError:
            pass
    return thread_state(runtime())


Current.find = staticmethod(_find)  # type: ignore[method-assign]
Current.runs_a_loop = staticmethod(asyncio._get_running_loop)  # type: ignore[method-assign]
