"""What the tasks inside one call of a graph function share."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

from aiogpu._compiler.ir import full_width
from aiogpu._compiler.watching import Path, Reader, Watches
from aiogpu._errors import Uncapturable, Unreplayable
from aiogpu._runtime.blocks import Block, Use
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.places import Place
from aiogpu._runtime.pool import LIMIT, Holder, Lease, Pool, Pools
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.streams import Stream
from aiogpu._runtime.traced import Traced, frozen, is_traced
from aiogpu._runtime.unseen import within_a_graph

_MOST_OPERATIONS = 200_000  # a loop that queues more is waiting for something to stop it


class KernelReads(Protocol):
    """Is told what a launch reads of Python's objects, since no line of the graph names that."""

    def arguments(self, args: tuple[Any, ...]) -> None: ...
    def number(self, kernel: Any, path: Path, reader: Reader, value: Any) -> Any: ...
    def constants(self, kernel: Any, watches: Watches) -> None: ...


class Capture(Runtime):
    """To its tasks it is the runtime, and gives them streams that record.

    Without a recording the tasks run as usual, and it only refuses the same calls.
    """

    kernels: KernelReads

    def __init__(self, runtime: Runtime, recording: Recording | None, home: Place) -> None:
        super().__init__(runtime.backend)
        self.recording = recording
        self.pools: Pools | None = _Pools(self, home) if recording else None
        self.open = True
        self.refusal: Uncapturable | None = None  # the first, which the function may have caught
        self.tasks: list[Any] = []
        self.touched: dict[Block, set[tuple[Region | None, bool]]] = {}
        """How the work uses the inputs, and other memory that was there before."""
        self._copies: WeakKeyDictionary[Block, list[tuple[ref[Block], Traced]]]
        self._copies = WeakKeyDictionary()
        self._operations = 0
        self._shadows: dict[Block, Block] = {}
        self._escaped = Block()

    def shadows(self, uses: Sequence[Use]) -> list[Use]:
        """The same uses, but of blocks that only this capture knows.

        Nothing runs until a replay, so its tasks are ordered among themselves, and no other
        task waits for them.
        """
        assert self.recording
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise Unreplayable("it queues more operations than a graph should hold")
        shadowed = list(within_a_graph(uses, self._escaped))
        for block, region, write in uses:
            if write and self._copies:
                self.needs_a_view(block)
            if not self.recording.owns(block):
                self.touched.setdefault(block, set()).add((region, write))
                block = self._shadows.get(block) or self._shadows.setdefault(block, Block())
            shadowed.append((block, region, write))
        return shadowed

    def copied_for_a_view(self, source: Block, copy: Block, index: Traced) -> None:
        """A view cannot move from one replay to the next, so `x[index]` has made a copy."""
        for block in (source, copy):
            alive = [entry for entry in self._copies.get(block, ()) if entry[0]()]
            self._copies[block] = [*alive, (ref(copy), index)]

    def needs_a_view(self, block: Block) -> None:
        """This block is written or returned, which would show a copy of it up as one."""
        for copy, index in self._copies.pop(block, ()):
            if copy() is not None:
                index.freeze()

    def close(self) -> None:
        """Its tasks and pools refer back to it, which would leave their arrays to the collector."""
        self.refusal = None
        self.open, self.pools, self.recording, self.tasks = False, None, None, []
        self.touched, self._shadows = {}, {}
        vars(self).pop("kernels", None)

    def take_stream(self, place: Place) -> Stream:
        assert self.recording
        return self.recording.new_stream(place)

    def in_memory(
        self, kernel: Any, args: tuple[Any, ...], passed: dict[Path, Reader]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """A kernel's arguments with an array for each traced number, and which those are.

        The last of them are those of its constants that are `passed`.
        """
        assert self.recording
        given, numbers = list(args), []
        for position, (path, reader) in enumerate(passed.items(), len(args) - len(passed)):
            given[position] = self.kernels.number(kernel, path, reader, args[position])
        for position, arg in enumerate(given):
            if is_traced(arg):
                given[position] = self.recording.slot(full_width(type(arg.value)), arg)
                numbers.append((position, type(arg.value)))
        return tuple(map(frozen, given)), tuple(numbers)


class _Pool(Pool):
    """A captured stream never becomes idle, so looking for one would only take time."""

    def give_back(self, holder: Holder, lease: Lease) -> None:
        lease.holders.discard(holder)

    def _refill(self) -> None:
        if len(self.streams) < LIMIT:
            self.streams.append(self.runtime.take_stream(self.place))
            self.idle.append(self.streams[-1])


class _Pools(Pools):
    def __missing__(self, place: Place) -> Pool:
        return self.setdefault(place, _Pool(self.runtime, place))


CAPTURE: ContextVar[Capture | None] = ContextVar("aiogpu.capture", default=None)


def refuse_in_a_graph(call: str) -> None:
    if (capture := CAPTURE.get()) is not None and capture.open:
        refusal = Uncapturable(call)
        capture.refusal = capture.refusal or refusal
        raise refusal
