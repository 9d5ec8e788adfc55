"""What a backend gives a trace."""

from abc import ABC, abstractmethod
from typing import Any


class Stopwatch(ABC):
    """Times stretches of a stream's work, each between two marks."""

    @abstractmethod
    def start(self, stream: Any, task: str, work: str) -> Any:
        """The first mark, or None if the stream's work cannot be timed."""

    @abstractmethod
    def stop(self, stream: Any, start: Any) -> Any:
        """The second mark. On the thread that made the first, before it starts another stretch."""

    @abstractmethod
    def read(self, start: Any, end: Any) -> tuple[float, float] | None:
        """Their times by `perf_counter`, once the device has got that far. Never blocks."""
