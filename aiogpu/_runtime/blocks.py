"""What each block of memory remembers: who wrote it last, and who has read it since."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, Protocol, TypeAlias

from aiogpu._runtime.layouts import Region, bounds, overlap
from aiogpu._runtime.streams import Event, Stream

Use: TypeAlias = tuple["Block", Region | None, bool]
"""A block, the part of it that an operation touches (None for all), and whether it writes."""
Reach: TypeAlias = tuple[tuple[Any, Any], ...]
"""For each axis, how far below and above an element an operation reads. Empty if it does not."""
Latest: TypeAlias = dict[Stream, "Segment"]
"""A stream's work is in order, so only its latest use of some memory matters."""

_INTERLEAVED = 256  # regions whose addresses run through one another's, as columns do
_FEW = 64  # entries that are never worth pruning

failures_about: set[int] = set()
"""The ids of the failures that segments may have. While it is empty, nobody need look for one."""


class Owner(Protocol):
    """The state that an open segment belongs to, as other threads see it."""

    depth: int
    blocked: bool
    contenders: tuple[threading.Lock, ...]


class Failure(Protocol):
    """The mark of launches whose errors nobody has seen yet, or that may yet fail: see `marks`."""

    def spoil(self, segment: Segment) -> None:
        """Pass to a segment that reads what this has spoilt."""

    def suspect(self, garbage: Any) -> None:
        """Hear that a launch has failed in a segment that has this."""

    def culprit(self) -> Any:
        """The failed launch, if there is one."""


class Watcher(Protocol):
    """What a grid knows about the fields in a block. It is a value, so a graph can keep it."""

    def hear(self, uses: Sequence[Use], reach: Reach) -> None: ...
    def heir(self, uses: Sequence[Use]) -> Callable[[Any], Any]: ...

    def launching(self, name: str, entry: Any, addresses: Any, blocks: Any) -> Any:
        """Takes the place of `hear` for a kernel, and gives the plan to launch."""


class Share(Protocol):
    """What a grid knows about an array that was computed from its fields."""

    def hear(self, uses: Sequence[Use]) -> None: ...
    def heir(self, uses: Sequence[Use]) -> Callable[[Any], Any]: ...
    def overwrite(self, uses: Sequence[Use]) -> None: ...


class Segment:
    """A run of operations on one stream, which share one event.

    It is open while `owner` may add to it. Then it is closed, and has its `event`.
    """

    __slots__ = ("stream", "owner", "event", "follower", "failure")

    def __init__(self, stream: Stream, owner: Owner | None, event: Event | None = None) -> None:
        self.stream = stream
        self.owner = owner
        self.event = event
        self.follower: Stream | None = None  # the last to wait for it, which need not do so again
        self.failure: Failure | None = None  # an error that makes what it wrote garbage

    def pending(self) -> bool:
        return self.event is None or self.event.pending()

    def is_over(self) -> bool:
        """Whether it can be forgotten. An error is noted before its event counts as reached."""
        return not self.pending() and self.failure is None


class Usage:
    """The last write of some memory, and the reads since."""

    writer: Segment | None = None
    readers: Latest | None = None

    def is_over(self) -> bool:
        if self.writer is not None and not self.writer.is_over():
            return False
        return not self.readers or all(map(Segment.is_over, self.readers.values()))


class Block(Usage):
    """One allocation, shared by an array and its views. Its own usage is that of the whole."""

    size = -1
    """In bytes. A view of this size counts as the whole."""
    parts: Parts | None = None
    mark: Segment | None = None
    """The segment that has used all of it, if no other has used it since.

    That segment's further reads need no ordering, nor do its writes if it is also the writer.
    """
    watcher: Watcher | None = None
    share: Share | None = None
    """A block that has either is never marked, so that no use passes it by."""
    ptr: int

    def start(self) -> int:
        """The address at which its regions begin."""
        return self.ptr

    def is_shared(self) -> bool:
        """Whether code that we do not see may touch it at any time."""
        return False


class Parts:
    """The uses of a block's regions, since it was last written as a whole."""

    __slots__ = (
        "writers",
        "readers",
        "follows",
        "_usages",
        "_sorted",
        "_unsorted",
        "_longest",
        "_prune_at",
    )

    def __init__(self, follows: Callable[[Segment], Iterable[Segment]] | None = None) -> None:
        # Is told of each use, and says what else that must follow. Its block keeps its parts.
        self.follows = follows
        self.writers: Latest = {}  # of any region
        self.readers: Latest = {}
        self._usages: dict[Region, Usage] = {}
        # Regions are sorted only when another stream searches them, so a lone task pays little.
        self._sorted: list[tuple[int, int, Region]] = []
        self._unsorted: list[Region] = []
        self._longest = 0
        self._prune_at = _FEW

    def usage(self, region: Region) -> Usage:
        usage = self._usages.get(region)
        if usage is None:
            if len(self._usages) >= self._prune_at:
                self._prune()
            usage = self._usages[region] = Usage()
            self._unsorted.append(region)
        return usage

    def overlapping(self, region: Region) -> list[Usage] | None:
        """None if there are too many to tell."""
        entries = self._sorted
        while self._unsorted:
            low, high = bounds(new := self._unsorted.pop())
            bisect.insort(entries, (low, high, new))
            self._longest = max(self._longest, high - low)
        low, high = bounds(region)
        first = bisect.bisect_right(entries, low - self._longest, key=itemgetter(0))
        last = bisect.bisect_left(entries, high, first, key=itemgetter(0))
        if last - first > _INTERLEAVED:
            return None
        return [
            self._usages[other]
            for _, end, other in entries[first:last]
            if end > low and (other == region or overlap(other, region))
        ]

    def _prune(self) -> None:
        self.writers, self.readers = unfinished(self.writers), unfinished(self.readers)
        self._usages = {r: usage for r, usage in self._usages.items() if not usage.is_over()}
        self._sorted, self._unsorted, self._longest = [], list(self._usages), 0
        self._prune_at = _FEW + 2 * len(self._usages)


def unfinished(latest: Latest) -> Latest:
    return {stream: segment for stream, segment in latest.items() if not segment.is_over()}


def conflicts(block: Block, region: Region | None, write: bool) -> list[Segment]:
    """The segments that a use would have to follow, on any stream, unless they are forgotten."""
    usages: list[Usage] = [block]
    found: list[Segment | None] = []
    if (parts := block.parts) is not None:
        if region is not None and (overlapping := parts.overlapping(region)) is not None:
            usages += overlapping
        else:
            found += (*parts.writers.values(), *(parts.readers.values() if write else ()))
    for usage in usages:
        found += (usage.writer, *(usage.readers.values() if write and usage.readers else ()))
    return [segment for segment in found if segment is not None]


def any_overlap(uses: Iterable[Use]) -> bool:
    """Whether two of these may share memory."""
    seen: dict[Block, Parts | None] = {}
    for block, region, _ in uses:
        if block not in seen:
            parts = seen[block] = region and Parts()
        elif not (region and (parts := seen[block]) and parts.overlapping(region) == []):
            return True
        if parts and region:
            parts.usage(region).writer = _UNFINISHED
    return False


_UNFINISHED = Segment(None, None)  # type: ignore[arg-type]
