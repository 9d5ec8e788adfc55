"""Choosing, and finding out, where a task's work runs."""

import operator
import sys
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, Literal

from aiogpu._asyncio.lookup import current_state
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.current import current
from aiogpu._runtime.placement import close_scope
from aiogpu._runtime.places import Choice
from aiogpu._runtime.threads import CallState
from aiogpu._startup import runtime


def priority(level: Literal["normal", "high"]) -> AbstractContextManager[None]:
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


def device(index: int) -> AbstractContextManager[None]:
    """Run the block's work, and that of the tasks it starts, on a device.

    The block may contain awaits and yields. The task's work stays in order across it. ::

        with aiogpu.device(1):
            x = await aiogpu.upload(batch)
    """
    count = runtime().backend.device_count
    if not hasattr(index, "__index__"):
        raise TypeError(f"device() takes a number, not {index!r}: write device(0)")
    if not 0 <= index < count:
        raise ValueError(
            f"there is no device {index}: this machine has device(0) to device({count - 1})"
        )
    refuse_in_a_graph("a change of device")
    return _Scope(device=operator.index(index))


def current_stream() -> Any:
    """The task's stream, for handing to other libraries.

    On a GPU it is a `cupy.cuda.Stream`, with `__cuda_stream__`. From this call on the task
    keeps it, at this device and priority. ::

        external = torch.cuda.ExternalStream(aiogpu.current_stream().ptr)
    """
    state = current.state
    if type(state) is not CallState:
        state = current_state()
        state.pin(state)
        state.pinned = True
    return state.expose(()).handle


class _Scope(ContextDecorator):
    def __init__(self, **choice: Any) -> None:
        self._choice = choice
        self._opened: list[Choice] = []

    def __enter__(self) -> None:
        self._opened.append(current_state().open_scope(sys._getframe(1), **self._choice))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        close_scope(self._opened.pop(), kind)
