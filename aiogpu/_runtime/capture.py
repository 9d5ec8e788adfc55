"""What the tasks inside one call of a graph function share."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from aiogpu._compiler.ir import full_width
from aiogpu._errors import Uncapturable
from aiogpu._runtime.blocks import Block, Use
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.places import Place
from aiogpu._runtime.pool import Pools
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.streams import Stream
from aiogpu._runtime.traced import Traced


class Capture(Runtime):
    """To its tasks it is the runtime, and gives them streams that record.

    A backend without graphs runs the tasks as usual, and only refuses the same calls.
    """

    def __init__(self, runtime: Runtime, recording: Recording | None, home: Place) -> None:
        super().__init__(runtime.backend)
        self.recording = recording
        self.pools = Pools(self, home) if recording else None
        self.open = True
        self.tasks: list[Any] = []
        self.slots: list[Traced] = []
        self._shadows: WeakKeyDictionary[Block, tuple[Block, set[tuple[Region | None, bool]]]] = (
            WeakKeyDictionary()
        )

    def shadows(self, uses: Sequence[Use]) -> list[Use]:
        """The same uses, of blocks that only this capture knows.

        Nothing runs until a replay, so its tasks are ordered among themselves, and no other
        task waits for them.
        """
        assert self.recording
        shadowed = []
        for block, region, write in uses:
            if block not in self._shadows:
                self._shadows[block] = Block(), set()
                self.recording.keep(block)
            shadow, touched = self._shadows[block]
            touched.add((region, write))
            shadowed.append((shadow, region, write))
        return shadowed

    def uses(self) -> list[Use]:
        """What a replay uses, of the blocks that are still alive."""
        return [(block, *use) for block, (_, touched) in self._shadows.items() for use in touched]

    def close(self) -> None:
        """Its tasks and pools refer back to it, which would leave their arrays to the collector."""
        self.open, self.pools, self.tasks = False, None, []

    def take_stream(self, place: Place) -> Stream:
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
