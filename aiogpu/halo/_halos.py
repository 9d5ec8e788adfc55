"""Learns from the tracker where each field has been written since its last exchange."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Block, Parts
from aiogpu._runtime.layouts import Region, overlap
from aiogpu._startup import runtime
from aiogpu.halo._fields import stagger_of
from aiogpu.halo._partition import Part, Ranges, replaced

# Where a field has been written.
OWNED = 1
RIM = 2  # owned points of which some halo has a copy
GHOST = 4  # any point that is not owned
WRAP = 8  # the halo behind a periodic edge of the whole grid
WRAP_ALONE = 16  # the same, by a write that touched no owned point
ALL = OWNED | RIM | GHOST | WRAP

_REGIONS = 256  # whose verdict each field keeps


class Halo:
    """What is known of one field's halo. `written` has the flags above."""

    def __init__(self, part: Part, view: Region, is_whole: bool, written: int) -> None:
        self.written, self.view, self.is_whole = written, view, is_whole
        self._part = part
        self._verdicts: dict[Region | None, int] = {None: ALL}

    def note(self, region: Region | None) -> None:
        if (flags := self._verdicts.get(region)) is None:
            if len(self._verdicts) > _REGIONS:
                self._verdicts = {None: ALL}
            assert region is not None
            flags = self._verdicts[region] = self._judge(region)
        self.written |= flags

    def _judge(self, region: Region) -> int:
        address, shape, strides, itemsize = self.view
        if not overlap(region, self.view):
            return ALL if self.is_whole else 0  # the CPU's addresses change at an export
        found = 0
        for flags, box in _zones(self._part, shape):
            start = address + sum(r.start * step for r, step in zip(box, strides, strict=False))
            if overlap(region, (start, (*map(len, box), *shape[len(box) :]), strides, itemsize)):
                found |= flags
        return found | WRAP_ALONE if found & (WRAP | OWNED) == WRAP else found


class _Watcher(dict[Region, Halo]):
    """The fields in one block of memory."""

    def __call__(self, region: Region | None) -> None:
        for halo in self.values():
            halo.note(region)


class Halos:
    """Finds a field's `Halo`, which all views with its layout share."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._by_id: dict[int, tuple[Halo, _Watcher, weakref.ref[Any]]] = {}

    def of(self, field: Any) -> Halo:
        """A field that is seen for the first time counts as written all over."""
        return (self._by_id.get(id(field)) or self._watch(field))[0]

    def peek(self, field: Any) -> int:
        """Where it has been written. This does not begin to watch it."""
        return self.of(field).written if self.knows(field) else ALL

    def knows(self, field: Any) -> bool:
        if id(field) in self._by_id:
            return True
        (block,) = runtime().backend.describe((field,))[2]
        return bool(block.parts and block.parts.watcher)

    def clear(self, field: Any) -> None:
        """Its halo is up to date."""
        halo, watcher, _ = self._by_id.get(id(field)) or self._watch(field)
        halo.written = 0
        if halo.is_whole and len(watcher) > 1:
            for other in list(watcher.values()):
                other.written = 0

    def _watch(self, field: Any) -> tuple[Halo, _Watcher, weakref.ref[Any]]:
        ((dtype, shape, strides, _),), (address,), (block,) = runtime().backend.describe((field,))
        view = address, shape, strides, dtype.itemsize
        with hazards.lock:
            watcher = _watcher_of(block)
            if (halo := watcher.get(view)) is None:
                wholes = (h.written for h in watcher.values() if h.is_whole)
                is_whole = math.prod(shape) * dtype.itemsize == block.size
                halo = watcher[view] = Halo(self._part, view, is_whole, next(wholes, ALL))
        known, key = self._by_id, id(field)
        found = known[key] = halo, watcher, weakref.ref(field, lambda _: known.pop(key, None))
        return found


def _watcher_of(block: Block) -> _Watcher:
    if block.size < 0:  # it stands for all memory that other libraries own, and cannot tell
        return _Watcher()
    parts = block.parts = block.parts or Parts()
    if not isinstance(parts.watcher, _Watcher):
        parts.watcher, block.mark = _Watcher(), None
    return parts.watcher


@functools.lru_cache(64)
def _zones(part: Part, shape: tuple[int, ...]) -> list[tuple[int, Ranges]]:
    """Boxes of a field, each with the flags that a write there sets."""
    stagger = stagger_of(part, shape, part.shape(part.centred))
    assert stagger is not None
    owned, whole = part.owned(stagger), tuple(map(range, shape[: len(stagger)]))
    inside_walls = tuple(
        whole[n] if axis.periodic else owned[n] for n, axis in enumerate(part.axes)
    )
    zones = [(OWNED, owned)]
    for n, (axis, at) in enumerate(zip(part.axes, part.coords, strict=True)):
        ghosts = whole[n][: owned[n].start], whole[n][owned[n].stop :]
        rims = owned[n][: axis.width + stagger[n]], owned[n][max(len(owned[n]) - axis.width, 0) :]
        for side in (0, 1):
            zones.append((GHOST, replaced(whole, n, ghosts[side])))
            if axis.periodic and at == side * (axis.parts - 1):
                zones.append((WRAP, replaced(inside_walls, n, ghosts[side])))
            if part.neighbour(n, side) is not None:
                zones.append((RIM, replaced(owned, n, rims[side])))
    return [(flags, box) for flags, box in zones if all(box)]
