"""Boxes of a rank's array that users ask for: some global range, or the cells behind a wall."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from aiogpu.halo._partition import Box, Part, Ranges, Stagger, replaced

_Limits: TypeAlias = tuple[tuple[int, int, int], ...]  # the start, stop and step along each axis


def offset(part: Part) -> tuple[int, ...]:
    pairs = zip(part.points(part.centred), part.cells, strict=True)
    return tuple(theirs.start - ours.start for theirs, ours in pairs)


def region(part: Part, ranges: Any, within: Box | None, stagger: Stagger) -> Box:
    sizes = part.whole_shape(stagger)
    axes = list(ranges) if isinstance(ranges, tuple | list) else [ranges]
    if ... in axes:
        at = axes.index(...)
        axes[at : at + 1] = [slice(None)] * (len(sizes) - len(axes) + 1)
    if len(axes) != len(sizes) or ... in axes:
        raise ValueError(f"region() needs a range for each of the {len(sizes)} axes")
    box = []
    for wanted, size in zip(axes, sizes, strict=True):
        if not isinstance(wanted, range):
            wanted = range(size)[wanted]
            wanted = wanted if isinstance(wanted, range) else range(wanted, wanted + 1)
        if wanted.step < 1:
            raise ValueError(f"region() takes ranges that count upwards, not {wanted}")
        box.append(wanted)
    return _share(part, _limits(box), _limits(within or part.cells), stagger)


@functools.lru_cache(1024)  # a step's function asks for the same ones at each step
def _share(part: Part, wanted: _Limits, within: _Limits, stagger: Stagger) -> Box:
    shifts = zip(wanted, offset(part), strict=True)
    local = [range(start - shift, stop - shift, step) for (start, stop, step), shift in shifts]
    return _or_empty(part, tuple(map(_common, local, _points_in(part, within, stagger))))


def boundary(part: Part, axis: int, side: int, within: Box | None, stagger: Stagger) -> Box:
    if part.axes[axis].periodic:
        raise ValueError(f"axis {axis} is periodic, so it has no boundary")
    shape, owned = part.shape(stagger), part.owned(stagger)[axis]
    inside = _points_in(part, _limits(within or part.cells), stagger)
    ghosts = range(owned.stop, shape[axis]) if side else range(owned.start)
    if part.neighbour(axis, side) is not None or owned[-side] not in inside[axis]:
        ghosts = range(0)
    return _or_empty(part, replaced(inside if within else tuple(map(range, shape)), axis, ghosts))


def _limits(box: Sequence[slice | range]) -> _Limits:
    return tuple([(axis.start, axis.stop, axis.step or 1) for axis in box])


def _points_in(part: Part, box: _Limits, stagger: Stagger) -> Ranges:
    """The owned points of a box of cells. The face on the upper wall goes with the last cell."""
    points = []
    for cells, owned, (start, stop, step) in zip(part.cells, part.owned(stagger), box, strict=True):
        has_the_face = step == 1 and start < stop == cells.stop
        points.append(_common(owned, range(start, stop + has_the_face, step)))
    return tuple(points)


def _common(a: range, b: range) -> range:
    """The numbers that are in both."""
    step = math.lcm(a.step, b.step)
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    for first in range(start, min(start + step, stop)):
        if first in a and first in b:
            return range(first, stop, step)
    return range(0)


def _or_empty(part: Part, box: Ranges) -> Box:
    box = box if all(box) else tuple(axis[:0] for axis in part.cells)
    return tuple(slice(r.start, r.stop, r.step if r.step > 1 else None) for r in box)
