"""Times a stream's work with CUDA events, and names it for NVIDIA's profilers."""

from __future__ import annotations

import contextlib
import weakref
from time import perf_counter
from typing import TypeAlias

from cupy.cuda import nvtx
from cupy.cuda.runtime import (
    CUDARuntimeError,
    eventCreateWithFlags,
    eventDefault,
    eventDestroy,
    eventElapsedTime,
    eventQuery,
    eventRecord,
)

from aiogpu._cuda.host_work import ThreadWork
from aiogpu._cuda.streams import NOT_READY, CudaStream, UserStream
from aiogpu._runtime.stopwatch import Stopwatch
from aiogpu._runtime.streams import poll

Origin: TypeAlias = tuple[int, float]  # an event, and when it was reached
Start: TypeAlias = tuple[int, Origin, ThreadWork | None]  # an event, and the last work before it
End: TypeAlias = tuple[int, "HostPart | None"]


class HostPart:
    """The end of what a thread has to do for a stretch of work, such as staging a copy."""

    def __init__(self, work: ThreadWork) -> None:
        self._chore: ThreadWork | None = work
        self._time = 0.0
        work.then(self.time)

    def time(self) -> float:
        """0 until it is done."""
        if (work := self._chore) and not work.running():
            self._time, self._chore = perf_counter(), None
        return self._time


class CudaStopwatch(Stopwatch):
    def __init__(self) -> None:
        self._origins: dict[int, Origin] = {}  # by device
        # Not CuPy's `Event`s, which cost more, and print tracebacks after a fault.
        self._events: list[int] = []
        weakref.finalize(self, _destroy, self._events).atexit = False

    def start(self, stream: CudaStream, task: str, work: str) -> Start | None:
        if stream.captured or (type(stream) is UserStream and stream.capturing()):
            return None
        origin = self._origins.get(stream.place.device) or self._origin(stream)
        event = self._mark(stream.ptr)
        nvtx.RangePush(f"{task}: {work}")
        return event, origin, _last_thread_work(stream)

    def stop(self, stream: CudaStream, start: Start) -> End:
        nvtx.RangePop()
        work = _last_thread_work(stream)
        return self._mark(stream.ptr), HostPart(work) if work and work is not start[2] else None

    def read(self, start: Start, end: End) -> tuple[float, float] | None:
        (first, (origin, zero), _), (last, host) = start, end
        if not (origin and first and last) or eventQuery(last):
            return None
        poll(lambda: eventQuery(origin) == NOT_READY)  # its stream is idle
        if host and not host.time():
            return None
        # The length is asked for itself: single precision would blur it far from the origin.
        began = zero + eventElapsedTime(origin, first) / 1e3
        return began, max(began + eventElapsedTime(first, last) / 1e3, host.time() if host else 0)

    def _mark(self, stream: int) -> int:
        try:
            self._events.append(event := eventCreateWithFlags(eventDefault))
            eventRecord(event, stream)
        except CUDARuntimeError:
            return 0  # a fault, which the task hears of
        return int(event)

    def _origin(self, stream: CudaStream) -> Origin:
        """On a stream that is idle, so that it is reached at once."""
        device, event = stream.place.device, 0
        with contextlib.suppress(CUDARuntimeError):
            event = self._mark(stream.context.home(device).ptr)
        return self._origins.setdefault(device, (event, perf_counter()))


def _last_thread_work(stream: CudaStream) -> ThreadWork | None:
    return stream.host_queue.last_thread_work if stream.host_queue else None


def _destroy(events: list[int]) -> None:
    with contextlib.suppress(CUDARuntimeError):
        for event in events:
            eventDestroy(event)
