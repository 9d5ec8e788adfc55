"""Runs a graph function without a graph, which is where both backends refuse the same calls."""

import asyncio
import linecache
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

from aiogpu._api.graph.libraries import is_library
from aiogpu._api.launch import synchronize
from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import AiogpuError, Uncapturable
from aiogpu._runtime.capture import CAPTURE, Capture


async def run_plainly(
    state: TaskState, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The function's result, once every task that it has started, and the device, is done."""
    capture = Capture(state.runtime, None, state.pools.place)
    outer = CAPTURE.get()
    CAPTURE.set(capture)
    try:
        result = await function(*args, **kwargs)
        while unfinished := [task for task in capture.tasks if not task.done()]:
            await asyncio.wait(unfinished)
    except Exception as error:
        for cause in _leaves(error):
            if isinstance(cause, Uncapturable):
                frames = traceback.walk_tb(cause.__traceback__)
                raise refusal(function.__name__, str(cause), frames) from cause
        raise
    finally:
        capture.close()
        if CAPTURE.get() is capture:  # the collector may be closing us, in another task's context
            CAPTURE.set(outer)
    await synchronize()
    return result


def refusal(name: str, what: str, frames: Iterable[tuple[FrameType, int]]) -> AiogpuError:
    message = f"The graph {name} cannot capture {what}. Do that before or after calling it"
    users = [entry for entry in frames if not is_library(entry[0].f_globals.get("__name__"))]
    for frame, number in users[-1:]:
        file = frame.f_code.co_filename
        text = linecache.getline(file, number).strip()
        message += f'\n  File "{file}", line {number}\n    {text}'
    return AiogpuError(message)


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
