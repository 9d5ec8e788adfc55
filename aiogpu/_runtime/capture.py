"""What the tasks inside one call of a graph function share."""

from contextvars import ContextVar
from typing import Any

from aiogpu._compiler.ir import full_width
from aiogpu._errors import Uncapturable
from aiogpu._runtime.backend import Place, Stream
from aiogpu._runtime.pool import Pools
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.traced import Traced


class Capture(Runtime):
    """To its lanes it is the runtime, and gives them streams that record.

    A backend without graphs runs the tasks as usual, and only refuses the same calls.
    """

    def __init__(self, runtime: Runtime, recording: Recording | None) -> None:
        super().__init__(runtime.backend)
        self.recording = recording
        self.pools = Pools(self) if recording else None
        self.open = True
        self.tasks: list[Any] = []
        self.slots: list[Traced] = []

    def close(self) -> None:
        """Its tasks and pools refer back to it, which would leave their arrays to the collector."""
        self.open, self.pools, self.tasks = False, None, []

    def lease(self, place: Place) -> Stream:
        assert self.recording
        return self.recording.new_stream(place)

    def in_memory(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """A kernel's arguments with an array for each traced number, and which those are."""
        given, numbers = list(args), []
        for position, arg in enumerate(args):
            if type(arg) is Traced and self.recording:
                given[position] = self.recording.slot(full_width(type(arg.value)))
                numbers.append((position, type(arg.value)))
                self.slots.append(arg)
        return tuple(given), tuple(numbers)


CAPTURE: ContextVar[Capture | None] = ContextVar("aiogpu.capture", default=None)


def refuse_in_a_graph(call: str) -> None:
    if (capture := CAPTURE.get()) is not None and capture.open:
        raise Uncapturable(call)
