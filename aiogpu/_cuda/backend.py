"""Puts the CUDA backend together."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import get_current_stream, runtime

from aiogpu._cuda import faults, kernels
from aiogpu._cuda.cupy import accesses, guards, hooks
from aiogpu._cuda.cupy.scopes import Visits
from aiogpu._cuda.graphs.recording import CudaRecording
from aiogpu._cuda.memory.allocator import Allocator
from aiogpu._cuda.memory.reclaim import Reclaimer
from aiogpu._cuda.stopwatch import CudaStopwatch
from aiogpu._cuda.streams import PRIORITIES, CudaStream, pop_device, push_device
from aiogpu._cuda.transfers.routes import Transfers
from aiogpu._errors import AiogpuError
from aiogpu._patches import Patches
from aiogpu._runtime.backend import (
    Backend,
    Event,
    Events,
    HostArray,
    Memory,
    Observer,
    Place,
    Step,
    unfinished,
)

_ROOM = 168  # streams: a full pool, the copiers', and some of high priority


def _make_room_for_streams() -> None:
    """Every few dozen new streams, the driver waits for all running kernels to grow a table.

    It keeps the room when streams are destroyed, so pay that now, before there are any kernels.
    """
    streams = [cupy.cuda.Stream() for _ in range(_ROOM)]
    streams.clear()


class CudaBackend(Backend):
    name = "cuda"
    stream_type = CudaStream
    has_graphs = True
    xp = cupy
    describe = staticmethod(guards.describe)
    build = staticmethod(kernels.build)
    run = staticmethod(kernels.run)
    launch_raw = staticmethod(guards.launch_raw)

    def __init__(self) -> None:
        super().__init__()
        try:
            self.device_count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise AiogpuError(f"CUDA finds no usable GPU: {error}") from error
        if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")):
            raise AiogpuError(
                "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM is set, so code outside tasks would not be "
                "ordered with them. Unset it"
            )
        self.by_ptr: dict[int, CudaStream] = {}
        self.spare_events: list[list[int]] = [[] for _ in range(self.device_count)]
        self.reclaimer = Reclaimer()
        self.transfers = Transfers()
        self._homes: dict[int, Any] = {}
        self._observer: Observer | None = None
        self._visits = Visits(self)
        self._patches, self._debug_patches = Patches(), Patches()
        hooks.install(self, self._visits, self._patches)
        cupy.cuda.set_allocator(cupy.cuda.get_allocator())

    def new_stream(self, place: Place) -> CudaStream:
        device = cupy.cuda.Device(place.device)
        push_device(device)
        try:
            if not any(stream.place.device == place.device for stream in self.streams):
                _make_room_for_streams()
            # A blocking stream, so that code on the default stream is ordered with every task.
            handle = cupy.cuda.Stream(priority=PRIORITIES[place.priority])
        except runtime.CUDARuntimeError as error:
            # Steps must go on, to let tasks see the error. Nothing will run on this stream.
            self.fail(error.status)
            return CudaStream(self, place, cupy.cuda.Stream.null)
        finally:
            pop_device(device)
        stream = self.by_ptr[handle.ptr] = CudaStream(self, place, handle)
        self.streams.append(stream)
        self.reclaimer.watch(stream)
        return stream

    def current_device(self) -> int:
        device: int = runtime.getDevice()
        return device

    def set_device(self, device: int) -> None:
        runtime.setDevice(device)

    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        array: HostArray = cupyx.empty_pinned(shape, dtype)
        return array

    def memory(self) -> Memory:
        self.reclaimer.collect()
        device = runtime.getDevice()
        waiting = sum(m.mem.size for m in self.reclaimer.waiting() if m.device_id == device)
        allocator = getattr(cupy.cuda.get_allocator(), "__self__", None)
        pool = getattr(allocator, "pool", None) or cupy.get_default_memory_pool()
        return Memory(max(pool.used_bytes() - waiting, 0), waiting, pool.total_bytes())

    def seal(self, step: Step, event: Event | None, final: bool) -> None:
        guards.seal(step, event, final)

    def about(self) -> list[str]:
        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        devices = map(runtime.getDeviceProperties, range(self.device_count))
        return [
            f"CuPy {cupy.__version__}, a driver for CUDA {major}.{minor}",
            *(f"{d['name'].decode()}, {d['totalGlobalMem'] >> 30} GiB" for d in devices),
        ]

    def stopwatch(self) -> CudaStopwatch:
        return CudaStopwatch()

    def scipy(self, name: str) -> Any:
        return importlib.import_module(f"cupyx.scipy.{name}")

    def record(self, place: Place) -> CudaRecording:
        return CudaRecording(self, place)

    def outstanding(self) -> Events:
        current = get_current_stream()
        users = [self._visits.guest(current)] if current.ptr else []
        return unfinished({*self.reclaimer.streams(), *users})

    def observe(self, observer: Observer | None) -> None:
        self._observer = observer
        self._debug_patches.undo()
        if observer:
            accesses.report_to(observer, self._debug_patches)

    def close(self) -> None:
        for event in self.outstanding():
            event.block()
        self.reclaimer.collect()
        for stream in self.by_ptr.values():
            if stream.own_errands:
                stream.own_errands.thread.shutdown()
        self.transfers.close()
        self._patches.undo()
        allocator = cupy.cuda.get_allocator()
        cupy.cuda.set_allocator(getattr(allocator.__self__, "wrapped", allocator))

    def deferred(self, allocator: Callable[[int], Any]) -> Callable[[int], Any]:
        if isinstance(getattr(allocator, "__self__", None), Allocator):
            return allocator
        return Allocator(self, allocator).malloc

    def home(self, device: int) -> Any:
        """The stream under which the current device's memory is allocated. It does no work."""
        if device not in self._homes:
            self._homes.setdefault(device, cupy.cuda.Stream(non_blocking=True))
        return self._homes[device]

    def about_to_block(self) -> None:
        if self._observer:
            self._observer.blocking()

    def fail(self, status: int) -> bool:
        """Note a fault. Returns False: nothing is pending any more."""
        if self.fault is None:
            self.fault = faults.describe(status, self.reclaimer.streams())
            faults.exit_quietly()
        return False
