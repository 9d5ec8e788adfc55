"""Which elements a launch uses, and whether two such sets share memory."""

from __future__ import annotations

import bisect
import functools
from typing import Any, TypeAlias

import numpy as np

from aiogpu._compiler.ir import Layout
from aiogpu._runtime.backend import addresses

Entry: TypeAlias = tuple["Footprint", int]  # and the address of the array
Uses: TypeAlias = tuple[list["Footprint"], list[Any], list[Any]]  # addresses, then allocations

# Past either of these, views count as overlapping.
_EFFORT: Any = 10_000  # NumPy's measure, for one pair
_INTERLEAVED = 256  # views whose addresses run through one another's, as columns do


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


class Entries:
    """Sorted by address, so that a search looks only at the neighbours."""

    __slots__ = ("_sorted", "_longest")

    def __init__(self) -> None:
        self._sorted: list[Entry] = []
        self._longest = 0

    def add(self, entry: Entry) -> None:
        bisect.insort(self._sorted, entry, key=_low)
        self._longest = max(self._longest, entry[0].span)

    def remove(self, entry: Entry) -> None:
        entries = self._sorted
        del entries[entries.index(entry, bisect.bisect_left(entries, _low(entry), key=_low))]

    def overlapping(self, entry: Entry) -> list[Entry] | None:
        """None if there are too many to tell."""
        entries, low = self._sorted, _low(entry)
        first = bisect.bisect_right(entries, low - self._longest, key=_low)
        last = bisect.bisect_left(entries, low + entry[0].span, first, key=_low)
        if last - first > _INTERLEAVED:
            return None
        return [other for other in entries[first:last] if _overlap(other, entry)]


def overlap(uses: Uses) -> bool:
    """Whether two of one launch's footprints may share memory."""
    footprints, pointers, allocations = uses
    if len({allocations[footprint.position] for footprint in footprints}) == len(footprints):
        return False
    entries = Entries()
    for footprint in footprints:
        if entries.overlapping(entry := (footprint, pointers[footprint.position])) != []:
            return True
        entries.add(entry)
    return False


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
