"""Runs a graph function's tasks inside a capture, and says what went wrong in the user's terms."""

import asyncio
import linecache
import traceback
from collections.abc import Coroutine, Iterable, Iterator
from contextvars import copy_context
from types import FrameType
from typing import Any

from aiogpu._errors import AiogpuError, Uncapturable
from aiogpu._runtime.capture import CAPTURE, Capture
from aiogpu._runtime.frames import is_from

_LIBRARIES = ("aiogpu.", "anyio.", "asyncio.", "cupy", "numpy.", "scipy.", "contextlib.", "torch.")
_QUIET_TURNS = 8  # more than the longest chain of callbacks between two of its tasks


async def run_captured(capture: Capture, name: str, coro: Coroutine[Any, Any, Any]) -> Any:
    """The coroutine's result, once every task that it has started has ended."""
    context = copy_context()
    context.run(CAPTURE.set, capture)
    root = asyncio.create_task(coro, context=context)
    try:
        quiet = 0
        while unfinished := [task for task in capture.tasks if not task.done()]:
            if root.done() and (root.cancelled() or root.exception()):
                break
            if capture.recording is None:
                await asyncio.wait([root] if not root.done() else unfinished)
                continue
            # Launches resolve at once, so if all its tasks are asleep, they wait for the outside.
            quiet = quiet + 1 if all(map(_is_asleep, unfinished)) else 0
            if quiet > _QUIET_TURNS:
                raise _refusal(name, "waiting for something outside it", _frames(unfinished[-1]))
            await asyncio.sleep(0)
        return root.result()
    except Exception as error:
        for cause in _leaves(error):
            if what := _uncapturable(cause):
                raise _refusal(name, what, traceback.walk_tb(cause.__traceback__)) from cause
        raise
    finally:
        try:
            await _stop([task for task in capture.tasks if not task.done()])
        finally:
            capture.close()


async def _stop(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.gather(*tasks, return_exceptions=True)


def _is_asleep(task: Any) -> bool:
    return task._fut_waiter is not None and not task._fut_waiter.done()


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _uncapturable(error: BaseException) -> str | None:
    if isinstance(error, Uncapturable):
        return str(error)
    if (
        isinstance(error, RuntimeError)
        and type(error) is not AiogpuError
        and "captur" in str(error).lower()
    ):
        return f"this operation ({error})"  # CuPy's and CUDA's own refusals
    return None


def _frames(task: asyncio.Task[Any]) -> Iterator[tuple[FrameType, int]]:
    coro: Any = task.get_coro()
    while frame := getattr(coro, "cr_frame", None):
        yield frame, frame.f_lineno
        coro = coro.cr_await


def _refusal(name: str, what: str, frames: Iterable[tuple[FrameType, int]]) -> AiogpuError:
    message = f"The graph {name} cannot capture {what}. Do that before or after calling it"
    users = [(frame, number) for frame, number in frames if not is_from(frame, _LIBRARIES)]
    for frame, number in users[-1:]:
        file = frame.f_code.co_filename
        message += (
            f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'
        )
    return AiogpuError(message)
