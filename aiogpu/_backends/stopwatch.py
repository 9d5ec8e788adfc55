"""What a backend gives a trace."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Stopwatch(ABC):
    """Times stretches of a stream's work. A *lap* is one such stretch."""

    plain_calls: Sequence[tuple[object, str]]
    """Functions, by owner and name, of which plain array code calls one before it does work."""
    launches: Sequence[tuple[object, str]] = ()
    """Further methods that take a stream and an outcome, as `Backend.run` does."""

    @abstractmethod
    def start(self, stream: Any, label: str) -> Any:
        """A new lap, or None if the stream's work cannot be timed."""

    @abstractmethod
    def stop(self, stream: Any, lap: Any) -> None:
        """On the thread that started the lap, before it starts another."""

    @abstractmethod
    def read(self, lap: Any) -> tuple[float, float] | None:
        """Its start and end by `perf_counter`, once the device has got that far. Never blocks."""
