"""What a backend that has graphs gives the core."""

from abc import ABC, abstractmethod
from typing import Any

from aiogpu._runtime.blocks import Block
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Stream


class Recording(ABC):
    """Work is captured on its streams, and after `finish` it can be replayed.

    It works on stand-ins for the arguments, and each replay copies in and out of them.
    """

    exclusive = False
    """Whether a replay must be finished before the next is queued."""

    interrupted = False
    """Whether some of the work was lost, so that it has to be captured again."""

    @abstractmethod
    def new_stream(self, place: Place) -> Stream: ...

    @abstractmethod
    def keep(self, block: Block) -> None:
        """Note that the captured work uses this memory."""

    @abstractmethod
    def stand_in(self, array: Any) -> Any:
        """An array like this one, for the next of the replays' array arguments."""

    @abstractmethod
    def slot(self, dtype: Any) -> Any:
        """A 0-d array, for the next of the replays' numbers."""

    @abstractmethod
    def owns(self, array: Any) -> bool:
        """Whether a replay overwrites this array."""

    @abstractmethod
    def finish(self, outputs: list[Any]) -> None: ...

    @abstractmethod
    def abandon(self) -> None: ...

    @abstractmethod
    def replay(self, stream: Any, outcome: Outcome, arrays: list[Any], numbers: list[Any]) -> None:
        """Queue the work. The outcome's value is a list with a new array for each output."""
