"""Makes plain PyTorch code wait for the CPU backend's queued work on its tensors.

On a GPU the default stream does that. Here a function mode sees each operation of a loop's thread,
and is in force only while that loop has such work unfinished. `hooks` covers what it cannot see.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.tasks import TaskState
from aiogpu._integrations.pytorch.memory import uses_of
from aiogpu._integrations.pytorch.writes import draws, is_in_place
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
# These hand the memory on, or write some argument although their names do not say so.
_MAY_WRITE = {
    *("data_ptr", "numpy", "storage", "untyped_storage", "__array__", "__dlpack__", "__set__"),
    *("batch_norm", "instance_norm", "register_hook", "__delete__", "__setitem__"),
}


class Uses(NamedTuple):
    """What some queued work uses, beside memory."""

    objects: frozenset[int] = frozenset()  # their ids
    assigns: bool = False  # whether it may set their attributes
    stored: frozenset[str] = frozenset()  # those that its code names
    draws: bool = False


queued: dict[Event, Uses] = {}
"""The work on tensors that any loop has yet to see the end of."""
in_calls: dict[int, Iterable[Event]] = {}
"""The threads that are running an ordered call, each with the work that came before that."""
os.register_at_fork(after_in_child=queued.clear)


class Guard(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _wait_for_operands(func, args, kwargs)
        return func(*args, **kwargs)


def _wait_for_operands(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    name = getattr(func, "__name__", "").partition(".")[0]  # as `add_.Tensor`
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    if name in _METADATA or not queued or not (runtime := started()):
        return
    if name == "backward":  # which writes the gradients of tensors that it is not given
        wait(earlier())
    elif draws(name) and kwargs.get("training", True):
        wait(event for event, uses in earlier().items() if uses.draws)
    write = name in _MAY_WRITE or is_in_place(name) or bool(kwargs.get("inplace"))
    write = write or kwargs.get("out") is not None or kwargs.get("max_norm") is not None
    tensors = [(tensor, write) for tensor in _tensors((*args, *kwargs.values()))]
    wait(unfinished(uses_of(runtime.backend, tensors)))


class _Watched(threading.local):
    def __init__(self) -> None:
        self.events: set[Event] = set()


_watched = _Watched()


def watch(state: TaskState, event: Event, uses: Uses) -> None:
    """Guard this thread until the event is reached."""

    def reached() -> None:
        queued.pop(event, None)
        events.discard(event)
        if not any(other.pending() for other in events):  # a closed loop's are never discarded
            while events:
                queued.pop(events.pop(), None)
            lift()

    events = _watched.events
    put_in_force()
    events.add(event)
    queued[event] = uses
    Call(state.driver.poller, event, reached)


def put_in_force() -> None:
    # The end of a `with` block pops the top mode, and that of `torch.device` does too. Only
    # `set_default_device`, whose mode has an `old_device`, expects its own at the bottom.
    modes = users_modes()
    modes.insert(sum(hasattr(mode, "old_device") for mode in modes), Guard())
    set_modes(modes)


def lift() -> None:
    set_modes(users_modes())


@contextmanager
def in_a_call(before: Iterable[Event]) -> Iterator[None]:
    """A call must wait neither for itself, nor for later work, which may be waiting for it."""
    in_calls[threading.get_ident()] = before
    try:
        yield
    finally:
        in_calls.pop(threading.get_ident(), None)


def earlier() -> dict[Event, Uses]:
    """The queued work that this thread's code comes after."""
    now = queued.copy()
    before = in_calls.get(threading.get_ident())
    return now if before is None else {event: now[event] for event in before if event in now}


def unfinished(uses: list[Use]) -> list[Event]:
    """What the host must wait for before it makes these uses itself."""
    segments = set(hazards.in_the_way(uses))
    events = [segment.event or segment.stream.record() for segment in segments]
    return [event for event in events if event.pending()]


def wait(events: Iterable[Event]) -> None:
    for event in events:
        if event.pending():
            observers.about_to_block()
            event.block()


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
