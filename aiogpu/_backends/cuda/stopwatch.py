"""Times a stream's work with CUDA events, and names it for NVIDIA's profilers."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import cupy
from cupy.cuda import runtime

from aiogpu._backends.cuda.errands import Chore
from aiogpu._backends.cuda.graphs import CudaRecording
from aiogpu._backends.cuda.streams import CudaStream, Guest
from aiogpu._backends.stopwatch import Stopwatch


class Lap:
    __slots__ = ("origin", "start", "end", "chore", "chore_ended")

    origin: tuple[Any, float]
    start: Any
    end: Any
    chore: Chore | None  # what a thread has yet to do for it
    chore_ended: float

    def note_chore_end(self) -> None:
        self.chore_ended, self.chore = perf_counter(), None


def _last_chore(stream: CudaStream) -> Chore | None:
    return stream.own_errands.last_chore if stream.own_errands else None


class CudaStopwatch(Stopwatch):
    launches = ((CudaRecording, "replay"),)

    def __init__(self) -> None:
        from cupy.cuda import nvtx

        self._push, self._pop = nvtx.RangePush, nvtx.RangePop
        self._origins: dict[int, tuple[Any, float]] = {}  # of each device: an event, and its time
        self.plain_calls = (
            *((kind, "__call__") for kind in (cupy.ufunc, cupy.ElementwiseKernel)),
            *((kind, "__call__") for kind in (cupy.ReductionKernel, cupy.cuda.Function)),
            *((cupy.ndarray, name) for name in ("__new__", "fill", "get", "set", "sort")),
        )

    def start(self, stream: CudaStream, label: str) -> Lap | None:
        if stream.captured or (type(stream) is Guest and stream.capturing()):
            return None
        lap = Lap()
        lap.chore, lap.chore_ended = _last_chore(stream), 0.0
        try:
            lap.origin = self._origins.get(stream.place.device) or self._origin(stream)
            lap.start, lap.end = cupy.cuda.Event(), cupy.cuda.Event()
            runtime.eventRecord(lap.start.ptr, stream.ptr)
        except runtime.CUDARuntimeError:
            return None  # a fault, which the task hears of
        self._push(label)
        return lap

    def stop(self, stream: CudaStream, lap: Lap) -> None:
        self._pop()
        earlier, lap.chore = lap.chore, None
        try:
            runtime.eventRecord(lap.end.ptr, stream.ptr)
        except runtime.CUDARuntimeError:
            return
        if (chore := _last_chore(stream)) and chore is not earlier:
            lap.chore = chore
            chore.then(lap.note_chore_end)

    def read(self, lap: Lap) -> tuple[float, float] | None:
        if (lap.chore and lap.chore.running()) or runtime.eventQuery(lap.end.ptr):
            return None
        if lap.chore:
            lap.note_chore_end()
        origin, start = lap.origin
        # The length is asked for itself: single precision would blur it far from the origin.
        start += runtime.eventElapsedTime(origin.ptr, lap.start.ptr) / 1e3
        end = start + runtime.eventElapsedTime(lap.start.ptr, lap.end.ptr) / 1e3
        return start, max(end, lap.chore_ended)

    def _origin(self, stream: CudaStream) -> tuple[Any, float]:
        event = cupy.cuda.Event()
        runtime.eventRecord(event.ptr, stream.backend.home(stream.place.device).ptr)
        event.synchronize()  # that stream is idle
        return self._origins.setdefault(stream.place.device, (event, perf_counter()))
