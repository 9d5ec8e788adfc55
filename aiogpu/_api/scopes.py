"""Choosing, and finding out, where a task's work runs."""

import functools
import inspect
import operator
import sys
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar, cast

from aiogpu._api.stats import load
from aiogpu._asyncio.lookup import current_state
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.current import current
from aiogpu._runtime.placement import close_scope
from aiogpu._runtime.places import Choice
from aiogpu._runtime.threads import CallState
from aiogpu._startup import runtime

F = TypeVar("F", bound=Callable[..., Any])

_open_blocks: Counter[int | None] = Counter()  # by device


def priority(level: Literal["normal", "high"]) -> "_Scope":
    """Run the block's work, and that of the tasks it starts, at a priority.

    The block may contain awaits and yields. The task's work stays in order across it. ::

        with aiogpu.priority("high"):
            exchange = asyncio.create_task(send_boundaries(u))
    """
    if level not in ("normal", "high"):
        raise ValueError(
            f"unknown priority {level!r}: write priority('high') or priority('normal')"
        )
    return _Scope(priority=level)


def device(index: int | Literal["least_busy"]) -> "_Scope":
    """Run the block's work, and that of the tasks it starts, on a device.

    `"least_busy"` is the one with the fewest launches in flight and blocks open, when this block
    is entered. It may contain awaits and yields. The task's work stays in order across it. ::

        with aiogpu.device(1):
            x = await aiogpu.upload(batch)
    """
    count = runtime().backend.device_count
    if isinstance(index, str) and index == "least_busy":
        refuse_in_a_graph("a change of device")
        return _Scope(device=None)
    if not hasattr(index, "__index__"):
        raise TypeError(f"device() takes a number or 'least_busy', not {index!r}: write device(0)")
    if not 0 <= index < count:
        raise ValueError(
            f"there is no device {index}: this machine has device(0) to device({count - 1})"
        )
    refuse_in_a_graph("a change of device")
    return _Scope(device=operator.index(index))


def current_stream() -> Any:
    """The task's stream, for handing to other libraries.

    On a GPU it is a `cupy.cuda.Stream`, with `__cuda_stream__`. From this call on the task
    keeps it, at this device and priority. Once its `ptr` has been read, the task's work is in
    order with all other work on arrays whose addresses have left CuPy. ::

        external = torch.cuda.ExternalStream(aiogpu.current_stream().ptr)
    """
    state = current.state
    if type(state) is not CallState:
        state = current_state()
        state.keep_stream()
    return state.expose(()).handle


class _Scope:
    def __init__(self, **choice: Any) -> None:
        self._choice = choice
        self._opened: list[tuple[Choice, int | None]] = []

    def __call__(self, fn: F) -> F:
        """As a decorator. Each call has a scope of its own, since tasks' calls interleave."""
        inner = inspect.unwrap(fn)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"{inner.__name__} is a generator: put a `with` block inside it")

        async def inside(coro: Coroutine[Any, Any, Any]) -> Any:
            with _Scope(**self._choice):
                return await coro

        def call(*args: Any, **kwargs: Any) -> Any:
            with _Scope(**self._choice):
                result = fn(*args, **kwargs)
            return inside(result) if inspect.iscoroutine(result) else result

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            return await inside(fn(*args, **kwargs))

        wrapper = call_and_await if inspect.iscoroutinefunction(fn) else call
        return cast(F, functools.wraps(fn)(wrapper))

    def __enter__(self) -> None:
        state, choice = current_state(), self._choice
        if choice.get("device", 0) is None:
            choice = {"device": _least_busy(state.backend)}
        device = choice.get("device")
        self._opened.append((state.open_scope(sys._getframe(1), **choice), device))
        _open_blocks[device] += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        choice, device = self._opened.pop()
        _open_blocks[device] -= 1
        close_scope(choice, kind)


def _least_busy(backend: Backend) -> int:
    """Open blocks count, or a burst of tasks would all choose before any had launched."""
    return min(range(backend.device_count), key=lambda n: load(backend, n) + _open_blocks[n])
