"""Notes when a stream's thread reaches a point."""

from time import perf_counter
from typing import Any

from aiogpu._cpu.streams import CpuStream
from aiogpu._runtime.stopwatch import Stopwatch


class Mark:
    """A point that a busy stream has yet to reach. Its time is 0 until then."""

    __slots__ = ("_event", "_time")

    def __init__(self, stream: CpuStream) -> None:
        self._time = 0.0
        self._event = stream.record()
        self._event.notify(self.__float__)

    def __float__(self) -> float:
        if not (self._time or self._event.pending()):
            self._time = perf_counter()
        return self._time


def _mark(stream: CpuStream) -> Mark | float:
    return Mark(stream) if stream.busy() else perf_counter()


class CpuStopwatch(Stopwatch):
    def start(self, stream: CpuStream, task: str, work: str) -> Mark | float:
        return _mark(stream)

    def stop(self, stream: CpuStream, start: Any) -> Mark | float:
        return _mark(stream)

    def read(self, start: Any, end: Any) -> tuple[float, float] | None:
        start, end = float(start), float(end)
        return (start, max(start, end)) if start and end else None
