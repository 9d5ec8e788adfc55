"""Choosing, and finding out, where a task's work runs."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from aiogpu._asyncio.driver import current_state
from aiogpu._runtime.backend import current
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._startup import runtime


def priority(level: Literal["normal", "high"]) -> AbstractContextManager[None]:
    """Run the block's work, and that of the tasks it starts, at a priority.

    The block may contain awaits. The task's work stays in order on the way in and out. ::

        with aiogpu.priority("high"):
            exchange = asyncio.create_task(send_boundaries(u))
    """
    if level not in ("normal", "high"):
        raise ValueError(
            f"unknown priority {level!r}: write priority('high') or priority('normal')"
        )
    return _moved("priority", level)


def device(index: int) -> AbstractContextManager[None]:
    """Run the block's work, and that of the tasks it starts, on a device.

    The block may contain awaits. The task's work stays in order on the way in and out. ::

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
    return _moved("device", operator.index(index))


def current_stream() -> Any:
    """The task's stream, for handing to other libraries.

    On a GPU it is a `cupy.cuda.Stream`, with `__cuda_stream__`. From this call on the task
    keeps it, at this device and priority. ::

        external = torch.cuda.ExternalStream(aiogpu.current_stream().ptr)
    """
    if current.state is not None and current.state.threaded:
        return current.state.stream.handle
    state = current_state()
    state.pin(state)
    return state.stream.handle


@contextmanager
def _moved(field: str, value: Any) -> Iterator[None]:
    first = current_state()
    before = getattr(first.place, field)
    _move(field, value)
    abandoned = False
    try:
        yield
    except GeneratorExit:
        abandoned = current.state is not first  # the collector is closing it, in some other step
        raise
    finally:
        if not abandoned:
            _move(field, before)


def _move(field: str, value: Any) -> None:
    state = current_state()
    state.move(state.place._replace(**{field: value}))
