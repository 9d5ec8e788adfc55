"""Notes when a stream's thread reaches a point."""

from time import perf_counter
from typing import Any

from aiogpu._backends.cpu import arrays, namespace
from aiogpu._backends.cpu.streams import CpuStream
from aiogpu._backends.stopwatch import Stopwatch


class Mark:
    __slots__ = ("_event", "_time")

    def __init__(self, stream: CpuStream) -> None:
        self._time = 0.0
        self._event = stream.record()
        self._event.notify(self.time)

    def time(self) -> float:
        """0 until it is reached."""
        if not (self._time or self._event.pending()):
            self._time = perf_counter()
        return self._time


class CpuStopwatch(Stopwatch):
    plain_calls = ((arrays, "apply"), (namespace, "apply"), (arrays.ndarray, "__setitem__"))

    def start(self, stream: CpuStream, label: str) -> list[Mark]:
        return [Mark(stream)]

    def stop(self, stream: CpuStream, lap: Any) -> None:
        lap.append(Mark(stream))

    def read(self, lap: Any) -> tuple[float, float] | None:
        start, end = lap[0].time(), lap[1].time()
        return (start, max(start, end)) if start and end else None
