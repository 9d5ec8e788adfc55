"""What a backend that has graphs gives the core."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from aiogpu._runtime.blocks import Block
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Event, Stream
from aiogpu._runtime.traced import Traced


class Recording(ABC):
    """Work is captured on its streams, and after `finish` it can be replayed.

    A replay is given a list of arrays, which are its inputs. The work uses each of them where it
    was during the capture, unless it has a stand-in.
    """

    interrupted = False
    """Whether some of the work was lost, so that it has to be captured again."""

    def __init__(self) -> None:
        self.numbers: list[tuple[Traced, np.dtype[Any]]] = []
        """What goes into each slot."""

    @abstractmethod
    def capturing(self) -> AbstractContextManager[None]:
        """The block in which the work is queued. If that raises, the recording is abandoned."""

    @abstractmethod
    def new_stream(self, place: Place) -> Stream: ...

    @abstractmethod
    def stand_in(self, position: int, array: Any) -> Any:
        """An array with the same layout, for one of the inputs. None if that would be wasteful."""

    @abstractmethod
    def slot(self, dtype: Any, number: Traced) -> Any:
        """A 0-d array that each replay fills with the number."""

    @abstractmethod
    def owns(self, block: Block) -> bool:
        """Whether this memory is the graph's own."""

    @abstractmethod
    def can_fail(self) -> bool:
        """Whether one of its kernels has checks."""

    @abstractmethod
    def view(self, array: Any, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
        """An array that starts `offset` bytes after this one, in the same memory."""

    @abstractmethod
    def finish(self, outputs: list[Any], read: Collection[int], written: Collection[int]) -> None:
        """`read` and `written` are the inputs whose stand-ins have to be copied in, and out."""

    @abstractmethod
    def start(
        self, stream: Any, arrays: Sequence[Any], addresses: Sequence[int], numbers: Sequence[bytes]
    ) -> None:
        """Queue a replay's work."""

    @abstractmethod
    def collect(
        self, stream: Any, outcome: Outcome, arrays: Sequence[Any], addresses: Sequence[int]
    ) -> None:
        """Queue its copies out. The outcome's value is a list with a new array for each output."""

    @abstractmethod
    def release(self, latest: Event) -> None:
        """The recording is about to be dropped, and this is the end of its last replay."""
