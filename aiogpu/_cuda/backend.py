"""Puts the CUDA backend together."""

import contextlib
import importlib
import os
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import get_current_stream, runtime

from aiogpu._compiler.ir import HostArray
from aiogpu._cuda import devices, kernels
from aiogpu._cuda.context import Context, new_handle
from aiogpu._cuda.cupy import arrays
from aiogpu._cuda.cupy.installation import Installation
from aiogpu._cuda.cupy.scopes import Scopes, on_device
from aiogpu._cuda.graphs.recording import CudaRecording
from aiogpu._cuda.shortcuts import shortcut
from aiogpu._cuda.stopwatch import CudaStopwatch
from aiogpu._cuda.streams import PRIORITIES, CudaStream
from aiogpu._cuda.transfers.pinned import is_pinned
from aiogpu._cuda.transfers.routes import Transfers
from aiogpu._errors import AiogpuError
from aiogpu._runtime import watchers
from aiogpu._runtime.addresses import block_at
from aiogpu._runtime.backend import Backend, Caller, Memory, Shortcut
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Stream, unfinished

_ROOM = 168  # streams: a full pool, the copiers', and some of high priority


def _make_room_for_streams() -> None:
    """Every few dozen new streams, the driver waits for all running kernels to grow a table.

    It keeps the room when streams are destroyed, so pay that now, before there are any kernels.
    """
    with contextlib.suppress(MemoryError):
        streams = [new_handle() for _ in range(_ROOM)]
        streams.clear()


def _count_devices() -> int:
    try:
        return devices.count() or runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise AiogpuError(f"CUDA finds no usable GPU: {error}") from error


class CudaBackend(Backend):
    name = "cuda"
    has_graphs = True
    xp = cupy
    describe = staticmethod(arrays.describe)
    block_at = staticmethod(block_at)
    is_pinned = staticmethod(is_pinned)
    build = staticmethod(kernels.build)
    run = staticmethod(kernels.run)
    run_all = staticmethod(kernels.run_all)

    def __init__(self) -> None:
        super().__init__()
        self._device_count = _count_devices()
        if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")):
            raise AiogpuError(
                "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM is set, so code outside tasks would not be "
                "ordered with them. Unset it"
            )
        self.context = Context(self)
        self.transfers = Transfers()
        self._scopes = Scopes(self.context)
        self._hooks = Installation(self.context, self._scopes)

    @property
    def device_count(self) -> int:  # type: ignore[override]
        if not self.streams:  # CUDA may have yet to read CUDA_VISIBLE_DEVICES
            self._device_count = _count_devices()
        return self._device_count

    def first_device(self) -> int:
        return self.current_device() if devices.count_if_initialised() else 0

    def new_stream(self, place: Place) -> CudaStream:
        context = self.context
        try:
            with on_device(place.device):
                if not any(stream.place.device == place.device for stream in self.streams):
                    _make_room_for_streams()
                # A blocking stream, so that code on the default stream is in order with it.
                try:
                    handle = new_handle(priority=PRIORITIES[place.priority])
                except MemoryError:
                    cupy.get_default_memory_pool().free_all_blocks()  # as an allocation would
                    handle = new_handle(priority=PRIORITIES[place.priority])
        except runtime.CUDARuntimeError as error:
            # Steps must go on, to let tasks see the error. Nothing will run on this stream.
            if context.fail(error.status):
                raise
            return CudaStream(context, place, cupy.cuda.Stream.null)
        stream = context.by_ptr[handle.ptr] = CudaStream(context, place, handle)
        self.streams.append(stream)
        context.reclaimer.watch(stream)
        return stream

    def user_streams(self) -> tuple[Stream, ...]:
        handle = get_current_stream()
        is_users = handle.ptr and handle.ptr not in self.context.by_ptr
        return (self._scopes.user_stream(handle),) if is_users else ()

    current_device = staticmethod(runtime.getDevice)

    def set_device(self, device: int) -> None:
        self.context.set_device(device)

    def call(
        self,
        state: Caller,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        outcome.compute(fn, args, kwargs)

    def shortcut(self, *details: Any) -> Shortcut | None:
        return shortcut(self.context, *details)

    def upload(
        self, state: Caller, outcome: Outcome, uses: list[Use], host: HostArray, out: Any, now: bool
    ) -> None:
        self.transfers.upload(state, outcome, uses, host, out, now)

    def download(
        self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: HostArray | None
    ) -> None:
        self.transfers.download(state, outcome, uses, array, out)

    def copy(self, state: Caller, outcome: Outcome, uses: list[Use], array: Any, out: Any) -> None:
        self.transfers.copy(state, outcome, uses, array, out)
        watchers.heir(uses)(outcome.value)

    def fixed_transfer(
        self, uses: list[Use], array: Any, host: HostArray, up: bool
    ) -> Callable[[Caller, Outcome], None]:
        return self.transfers.fixed(uses, array, host, up)

    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        array: HostArray = cupyx.empty_pinned(shape, dtype)
        return array

    def memory(self) -> Memory:
        reclaimer = self.context.reclaimer
        reclaimer.collect()
        device = runtime.getDevice()
        waiting = sum(m.mem.size for m in reclaimer.waiting() if m.device_id == device)
        allocator = getattr(cupy.cuda.get_allocator(), "__self__", None)
        pool = getattr(allocator, "pool", None) or cupy.get_default_memory_pool()
        return Memory(max(pool.used_bytes() - waiting, 0), waiting, pool.total_bytes())

    def about(self) -> list[str]:
        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        found = map(runtime.getDeviceProperties, range(self.device_count))
        return [
            f"CuPy {cupy.__version__}, a driver for CUDA {major}.{minor}",
            *(f"{d['name'].decode()}, {d['totalGlobalMem'] >> 30} GiB" for d in found),
        ]

    def stopwatch(self) -> CudaStopwatch:
        return CudaStopwatch()

    def scipy(self, name: str) -> Any:
        return importlib.import_module(f"cupyx.scipy.{name}")

    def record(self, place: Place) -> CudaRecording:
        return CudaRecording(self.context, place)

    def close(self) -> None:
        for event in unfinished(self.context.reclaimer.streams()):
            event.block()
        self.context.reclaimer.collect()
        for stream in self.streams:
            if isinstance(stream, CudaStream) and stream.host_queue:
                stream.host_queue.thread.shutdown()
        self.transfers.close()
        self._hooks.undo()
