"""Makes plain PyTorch code wait for the CPU backend's queued work on its tensors.

On a GPU the default stream does that. Here a function mode sees each operation of the thread, and
is in force only while that thread's loop has such work unfinished.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.tasks import TaskState
from aiogpu._integrations.pytorch.memory import uses_of
from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.observers import observers
from aiogpu._runtime.streams import Event
from aiogpu._startup import started

_METADATA = {
    *("device", "dim", "dtype", "element_size", "is_contiguous", "is_cpu", "is_cuda", "layout"),
    *("ndim", "numel", "requires_grad", "shape", "size", "stride", "__len__", "__hash__"),
    "__dlpack_device__",
}


class Guard(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", None)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", None)
        if name not in _METADATA and (runtime := started()):
            # Any operation counts as a write, since `numpy()` and `data` hand the memory on.
            tensors = [(tensor, True) for tensor in _tensors((*args, *kwargs.values()))]
            for event in unfinished(uses_of(runtime.backend, tensors)):
                observers.about_to_block()
                event.block()
        return func(*args, **kwargs)


class _Watched(threading.local):
    def __init__(self) -> None:
        self.events: set[Event] = set()


_watched = _Watched()


def watch(state: TaskState, event: Event) -> None:
    """Guard this thread until the event is reached."""

    def reached() -> None:
        events.discard(event)
        if not any(other.pending() for other in events):  # a closed loop's are never discarded
            events.clear()
            set_modes(users_modes())

    events = _watched.events
    if not events:
        # PyTorch expects the default device at the bottom, and the user's modes on top.
        modes = users_modes()
        modes.insert(sum(isinstance(mode, DeviceContext) for mode in modes), Guard())
        set_modes(modes)
    events.add(event)
    Call(state.driver.poller, event, reached)


def is_watching() -> bool:
    return any(event.pending() for event in _watched.events)


def unfinished(uses: list[Use]) -> list[Event]:
    """What the host must wait for before it makes these uses itself."""
    segments = set(hazards.in_the_way(uses))
    events = [segment.event or segment.stream.record() for segment in segments]
    return [event for event in events if event.pending()]


def users_modes() -> list[Any]:
    return [mode for mode in _get_current_function_mode_stack() if type(mode) is not Guard]


def set_modes(modes: Iterable[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
