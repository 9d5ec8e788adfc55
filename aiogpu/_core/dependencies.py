"""Orders kernels and transfers of different tasks that use the same elements."""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
from collections import OrderedDict, deque
from typing import Any, TypeAlias

import numpy as np

from aiogpu._backends.ir import Layout
from aiogpu._backends.protocol import Event, Step, Stream, addresses

Entry: TypeAlias = tuple["Footprint", int]  # and the address of the array
Uses: TypeAlias = tuple[list["Footprint"], list[Any], list[Any]]  # addresses, then allocations

_FEW = 64  # entries that are never worth pruning
_EFFORT: Any = 10_000  # NumPy's measure; past it, two views count as overlapping


class Footprint:
    """A box of the elements of one argument, and whether they are written."""

    __slots__ = ("position", "write", "offset", "shape", "strides", "itemsize", "low", "span")

    def __init__(self, position: int, layout: Layout, box: tuple[slice, ...], write: bool) -> None:
        self.position = position
        self.write = write
        axes = [range(n)[part] for n, part in zip(layout.shape, box, strict=True)]
        self.offset = sum(r.start * step for r, step in zip(axes, layout.strides, strict=True))
        self.shape = tuple(map(len, axes))
        self.strides = layout.strides
        self.itemsize = layout.dtype.itemsize
        # Its bytes lie in `span` addresses, from `low` past the array's.
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True) if n]
        self.low = self.offset + sum(reach for reach in reaches if reach < 0)
        self.span = sum(map(abs, reaches)) + self.itemsize


@functools.lru_cache(1024)
def whole(position: int, layout: tuple[Any, ...], write: bool) -> Footprint:
    """The footprint of a transfer."""
    return Footprint(position, Layout(*layout), (slice(None),) * len(layout[1]), write)


class Log:
    """One stream's latest launch for each entry of one allocation."""

    __slots__ = ("events", "_by_address", "_longest")

    def __init__(self) -> None:
        self.events: OrderedDict[Entry, Event] = OrderedDict()  # the oldest first
        self._by_address: list[Entry] = []
        self._longest = 0

    def add(self, entry: Entry, event: Event) -> None:
        if entry not in self.events:
            if len(self.events) > _FEW:
                self.drop_finished()
            bisect.insort(self._by_address, entry, key=_low)
            self._longest = max(self._longest, entry[0].span)
        self.events[entry] = event
        self.events.move_to_end(entry)

    def drop_finished(self) -> None:
        events, entries = self.events, self._by_address
        while events and not events[oldest := next(iter(events))].pending():
            del events[oldest]
            del entries[entries.index(oldest, bisect.bisect_left(entries, _low(oldest), key=_low))]

    def latest_in_the_way(self, entry: Entry) -> Event | None:
        entries, low = self._by_address, _low(entry)
        first = bisect.bisect_right(entries, low - self._longest, key=_low)
        last = bisect.bisect_left(entries, low + entry[0].span, first, key=_low)
        events = [self.events[other] for other in entries[first:last] if _overlap(other, entry)]
        return max(events, key=lambda event: event.seq, default=None)


class Dependencies:
    """Call `order` before queueing a launch, and `note` after."""

    def __init__(self) -> None:
        # For each allocation, the reads of each stream and the writes of each stream.
        self._uses: dict[object, tuple[dict[Stream, Log], dict[Stream, Log]]] = {}
        self._prune_at = _FEW
        # Launches are filed only when another stream needs them, so a lone task pays little.
        self._unfiled: deque[tuple[Event, Uses]] = deque()
        self._latest: dict[Stream, Event] = {}  # of those that are filed
        self._alone: Stream | None = None  # the stream that has no other to look out for
        self._lock = threading.Lock()

    def order(self, lane: Step, uses: Uses) -> None:
        """Make the lane wait for other streams' launches that are in the way."""
        stream = lane.stream or lane.claim()
        if stream is self._alone:
            return
        with self._lock:
            self._file()
            footprints, pointers, allocations = uses
            for footprint in footprints:
                if logs := self._uses.get(allocations[footprint.position]):
                    for streams in logs[not footprint.write :]:
                        if len(streams) > (stream in streams):
                            _wait_for(streams, lane, (footprint, pointers[footprint.position]))
            self._alone = stream if self._others_are_finished(stream) else None

    def note(self, event: Event, uses: Uses) -> None:
        unfiled = self._unfiled
        unfiled.append((event, uses))
        if len(unfiled) % _FEW == 0:
            with self._lock:
                if len(unfiled) > _FEW // 2:
                    unfiled[-_FEW // 2][0].pending()  # brings the stream's `reached` up to date
                while unfiled and unfiled[0][0].seq <= unfiled[0][0].stream.reached:
                    unfiled.popleft()

    def _file(self) -> None:
        while self._unfiled:
            event, (footprints, pointers, allocations) = self._unfiled.popleft()
            stream = event.stream
            if event.seq <= stream.reached:
                continue
            self._latest[stream] = event
            for footprint in footprints:
                allocation = allocations[footprint.position]
                logs = self._uses.get(allocation) or self._uses.setdefault(allocation, ({}, {}))
                streams = logs[footprint.write]
                log = streams.get(stream) or streams.setdefault(stream, Log())
                log.add((footprint, pointers[footprint.position]), event)
        if len(self._uses) > self._prune_at:
            for allocation, logs in list(self._uses.items()):
                both = (log for streams in logs for log in streams.values())
                if not any(event.pending() for log in both for event in log.events.values()):
                    del self._uses[allocation]
            self._prune_at = 16 * _FEW + 2 * len(self._uses)

    def _others_are_finished(self, stream: Stream) -> bool:
        ours = self._latest.pop(stream, None)
        while self._latest:
            other = next(iter(self._latest))
            if self._latest[other].seq > other.reached:
                break
            del self._latest[other]
        finished = not self._latest
        if ours:
            self._latest[stream] = ours
        return finished


def overlap(uses: Uses) -> bool:
    """Whether two of one launch's footprints share memory."""
    footprints, pointers, allocations = uses
    if len({allocations[footprint.position] for footprint in footprints}) == len(footprints):
        return False
    entries = [(footprint, pointers[footprint.position]) for footprint in footprints]
    return any(_overlap(a, b) for a, b in itertools.combinations(entries, 2))


def _wait_for(streams: dict[Stream, Log], lane: Step, entry: Entry) -> None:
    for stream, log in list(streams.items()):
        if stream is not lane.stream:
            log.drop_finished()
            if not log.events:
                del streams[stream]
            elif event := log.latest_in_the_way(entry):
                lane.acquire((event,))


def _low(entry: Entry) -> int:
    return entry[1] + entry[0].low


def _overlap(a: Entry, b: Entry) -> bool:
    return _overlap_at(a[0], b[0], b[1] - a[1])


@functools.lru_cache(4096)
def _overlap_at(a: Footprint, b: Footprint, distance: int) -> bool:
    start = 1 << 62
    first = addresses(start + a.offset, a.shape, a.strides, a.itemsize)
    second = addresses(start + distance + b.offset, b.shape, b.strides, b.itemsize)
    try:
        return bool(np.shares_memory(first, second, max_work=_EFFORT))
    except np.exceptions.TooHardError:
        return True
