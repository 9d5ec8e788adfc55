"""Orders kernels and transfers of different tasks that use the same elements."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

from aiogpu._backends.ir import Layout
from aiogpu._backends.protocol import Event, Step, Stream, addresses

Entry: TypeAlias = tuple["Footprint", int]  # and the address of the array
Log: TypeAlias = dict[Entry, Event]  # one stream's latest launch for each

_FEW = 64  # entries that are never worth pruning
_EFFORT: Any = 10_000  # NumPy's measure; past it, two views count as overlapping


class Footprint:
    """A box of the elements of one argument, and whether they are written."""

    __slots__ = ("position", "write", "offset", "shape", "strides", "itemsize")

    def __init__(self, position: int, layout: Layout, box: tuple[slice, ...], write: bool) -> None:
        self.position = position
        self.write = write
        axes = [range(n)[part] for n, part in zip(layout.shape, box, strict=True)]
        self.offset = sum(r.start * step for r, step in zip(axes, layout.strides, strict=True))
        self.shape = tuple(map(len, axes))
        self.strides = layout.strides
        self.itemsize = layout.dtype.itemsize


@functools.lru_cache(1024)
def whole(layout: tuple[Any, ...], write: bool) -> list[Footprint]:
    """The footprints of a transfer."""
    return [Footprint(0, Layout(*layout), (slice(None),) * len(layout[1]), write)]


class Dependencies:
    def __init__(self) -> None:
        # For each allocation, the reads of each stream and the writes of each stream.
        self._uses: dict[object, tuple[dict[Stream, Log], dict[Stream, Log]]] = {}
        self._prune_at = _FEW

    def order(
        self, lane: Step, footprints: list[Footprint], pointers: list[Any], allocations: list[Any]
    ) -> list[tuple[Log, Entry]]:
        """Make the lane wait for what is in the way. The caller puts its event in these logs."""
        stream = lane.stream or lane.claim()
        if len(self._uses) > self._prune_at:
            self._prune()
        logs = []
        for footprint in footprints:
            position = footprint.position
            entry = footprint, pointers[position]
            uses = self._uses.get(allocations[position])
            if uses is None:
                uses = self._uses.setdefault(allocations[position], ({}, {}))
            reads, writes = uses
            if len(writes) > (stream in writes):
                _wait_for(writes, lane, entry)
            if footprint.write and len(reads) > (stream in reads):
                _wait_for(reads, lane, entry)
            ours = writes if footprint.write else reads
            log = ours.get(stream)
            if log is None:
                log = ours[stream] = {}
            elif len(log) > _FEW:
                log.pop(entry, None)  # so that it goes to the end, and the oldest stays first
                _drop_finished(log)
            logs.append((log, entry))
        return logs

    def _prune(self) -> None:
        for allocation, uses in list(self._uses.items()):
            logs = [log for streams in uses for log in list(streams.values())]
            # An empty log is one that another thread is about to fill.
            if all(log and not any(e.pending() for e in list(log.values())) for log in logs):
                self._uses.pop(allocation, None)
        self._prune_at = 16 * _FEW + 2 * len(self._uses)


def _wait_for(streams: dict[Stream, Log], lane: Step, entry: Entry) -> None:
    for stream, log in list(streams.items()):
        if stream is lane.stream or not log:
            continue
        _drop_finished(log)
        if not log:
            streams.pop(stream, None)
        elif events := [event for other, event in list(log.items()) if _overlap(other, entry)]:
            lane.acquire((max(events, key=lambda event: event.seq),))


def _drop_finished(log: Log) -> None:
    while log and not log[oldest := next(iter(log))].pending():
        log.pop(oldest, None)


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
