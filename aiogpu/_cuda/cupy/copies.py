"""Wrappers for the calls that copy bytes without a kernel."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from cupy.cuda import MemoryPointer
from cupy.cuda.pinned_memory import is_memory_pinned
from cupy.cuda.runtime import getDevice, streamLegacy

from aiogpu._cuda.cupy.arrays import add_array, add_bytes, add_uses, data_of, ndarray
from aiogpu._cuda.cupy.foreign import native
from aiogpu._cuda.cupy.operations import run
from aiogpu._cuda.cupy.scopes import on_device, on_stream
from aiogpu._cuda.cupy.signatures import argument, parameters_of
from aiogpu._cuda.cupy.states import running, running_stream
from aiogpu._patches import Function, Wrapper
from aiogpu._runtime.addresses import block_at
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.current import current
from aiogpu._runtime.layouts import Region, byte_range, region_of
from aiogpu._runtime.observers import observers
from aiogpu._runtime.threads import Untracked


def creation(original: Function) -> Function:
    """`cupy.array`. From one device array it only calls kernels and `copy`, which are hooked."""

    def array(obj: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(obj, ndarray) or isinstance(obj := native(obj), ndarray):
            return original(obj, *args, **kwargs)
        uses: list[Use] = []
        _add_host_array(uses, obj, False)
        first = obj
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if not isinstance(first, int | float | complex | np.generic | np.ndarray):
            add_uses(uses, (obj,), False)
        return run(uses, original, (obj, *args), kwargs)

    return array


def duplication(original: Function) -> Function:
    """`x.copy()` calls a kernel, unless it copies from another device."""

    def copy(array: Any, *args: Any, **kwargs: Any) -> Any:
        if data_of(array).device_id == getDevice():
            return original(array, *args, **kwargs)
        uses: list[Use] = []
        add_array(uses, array, False)
        return run(uses, original, (array, *args), kwargs)

    return copy


def upload(original: Function) -> Function:
    def set(self: Any, arr: Any, stream: Any = None) -> None:
        uses: list[Use] = []
        add_array(uses, self, True)
        _add_host_array(uses, arr, False)
        with on_device(data_of(self).device_id):
            run(uses, original, (self, arr, stream), {}, stream)

    return set


def download(original: Function) -> Function:
    """`x.get()`, which `float(x)`, `x.item()`, `print(x)` and the like come to as well."""

    def get(
        self: Any, stream: Any = None, order: Any = "C", out: Any = None, blocking: Any = True
    ) -> Any:
        uses: list[Use] = []
        add_array(uses, self, False)
        _add_host_array(uses, out, True)

        def read() -> Any:
            if blocking:
                _wait_outside_the_driver(uses)
            return run(uses, original, (self, stream, order, out, blocking), {})

        with on_device(data_of(self).device_id), on_stream(stream):
            return running().read_back(uses, read)

    return get


def _wait_outside_the_driver(uses: list[Use]) -> None:
    """A copy to pageable memory waits inside the driver, where it holds up other threads."""
    stream = run(uses, running_stream, (), {})
    if stream is not None and not stream.captured and stream.busy():
        observers.about_to_block()
        if not current.runs_a_loop():
            stream.handle.synchronize()


def byte_copy(other: str = "", *, writes_self: bool = True) -> Wrapper:
    """For a method of `MemoryPointer`. `other` names its parameter for the copy's other end."""

    def wrapper(original: Function) -> Function:
        size_of = argument(original, "size")
        other_of = argument(original, other) if other else None
        stream_of = argument(original, "stream") if "stream" in parameters_of(original) else None

        def call(*args: Any, **kwargs: Any) -> Any:
            uses: list[Use] = []
            size = int(size_of(args, kwargs) or 0)
            end = other_of and other_of(args, kwargs)
            if isinstance(end, MemoryPointer):
                add_bytes(uses, end, size, not writes_self)
            elif size and isinstance(address := getattr(end, "value", end), int):
                _add_pinned(uses, byte_range(address, size), not writes_self)
            add_bytes(uses, args[0], size, writes_self)
            return run(uses, original, args, kwargs, stream_of and stream_of(args, kwargs))

        return call

    return wrapper


def address_copy(target: str, source: str = "") -> Wrapper:
    """For a call of CUDA's runtime, whose addresses the user may have kept from an earlier step."""

    def wrapper(original: Function) -> Function:
        ends = [(argument(original, name), name == target) for name in (source, target) if name]
        size_of = argument(original, "size")
        stream_of = argument(original, "stream") if "stream" in parameters_of(original) else None

        def call(*args: Any, **kwargs: Any) -> Any:
            uses: list[Use] = []
            for address_of, write in ends if (size := size_of(args, kwargs)) else ():
                address = int(address_of(args, kwargs))
                uses.append((block_at(address), region := byte_range(address, size), write))
                _add_pinned(uses, region, write)
            # The default stream is in order with the task's.
            stream = (stream_of and stream_of(args, kwargs)) or 0
            given = SimpleNamespace(ptr=stream) if stream > streamLegacy else None
            return run(uses, original, args, kwargs, given)

        return call

    return wrapper


def _add_host_array(uses: list[Use], host: Any, write: bool) -> None:
    if isinstance(host, np.ndarray) and host.size and host.base is not None:  # as pinned ones have
        _add_pinned(uses, region_of(host), write)


def _add_pinned(uses: list[Use], region: Region, write: bool) -> None:
    """The device copies from and to pinned memory in stream order, so that is memory too."""
    if type(state := running()) is not Untracked and is_memory_pinned(region[0]):
        uses.append((state.runtime.host, region, write))
