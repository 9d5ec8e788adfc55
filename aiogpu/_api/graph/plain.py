"""Runs a graph function without a graph, which is where both backends refuse the same calls."""

import asyncio
from typing import Any

from aiogpu._api.graph.problems import Target
from aiogpu._api.launch import synchronize
from aiogpu._asyncio.tasks import TaskState
from aiogpu._runtime.capture import CAPTURE, Capture


async def run_plainly(
    state: TaskState, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The function's result, once every task that it has started, and the device, is done."""
    capture = Capture(state.runtime, None, state.pools.place)
    outer = CAPTURE.get()
    CAPTURE.set(capture)
    try:
        result = await target.function(*args, **kwargs)
        while unfinished := [task for task in capture.tasks if not task.done()]:
            await asyncio.wait(unfinished)
        if capture.refusal:
            raise capture.refusal
    except Exception as error:
        target.refuse(capture.refusal or error)
        raise
    finally:
        capture.close()
        if CAPTURE.get() is capture:  # the collector may be closing us, in another task's context
            CAPTURE.set(outer)
    await synchronize()
    return result
