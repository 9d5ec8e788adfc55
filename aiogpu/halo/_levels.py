"""Kernels between a fine grid and a coarse one, whose indices move at different rates."""

import functools
import itertools
from fractions import Fraction
from numbers import Integral
from typing import TypeAlias

from aiogpu._runtime.entries import Entry
from aiogpu.halo._partition import Axis

Level: TypeAlias = tuple[tuple[Axis, ...], tuple[Fraction | None, ...]]
"""A grid's axes, and along each the cells that an index moves from one item to the next."""

_FAR = 3 << 16  # items, which every usual ratio divides


def rates_along(axis: int, entry: Entry, numbers: dict[int, int]) -> dict[int, Fraction]:
    """For the places of the indices that move steadily with the item, how fast they do.

    It tries two items of huge arrays, so that the answer is the same for a part of any size.
    """
    assert entry.plan
    layouts = [
        layout and layout._replace(shape=tuple(size + 64 * _FAR for size in layout.shape))
        for layout in entry.plan.layouts
    ]
    count, spans = len(entry.plan.ranges), []
    for item in (_FAR, 2 * _FAR):
        starts = [item if n == axis else _FAR for n in range(count)]
        spans.append(
            entry.lowered.extents.spans([range(n, n + 1) for n in starts], layouts, numbers)
        )
    return {
        place: Fraction(later[0] - low, _FAR)
        for place, ((low, high, _), later) in enumerate(zip(*spans, strict=True))
        if later[0] - low == later[1] - high > 0 and high - low < _FAR
    }


def refuse_misaligned(kernel: str, entry: Entry, levels: frozenset[Level]) -> None:
    """An index such as `2 * i` is right only where the two grids' parts begin at the same place."""
    problem, watches = _misalignment(levels), entry.lowered.watches
    if problem and not any(_may_be_an_offset(value) for _, value in watches.pairs()):
        raise ValueError(f"kernel {kernel} goes between {problem}")


def _may_be_an_offset(constant: object) -> bool:
    if isinstance(constant, tuple):
        return bool(constant) and all(map(_may_be_an_offset, constant))
    return isinstance(constant, Integral) and not isinstance(constant, bool)


@functools.lru_cache(256)
def _misalignment(levels: frozenset[Level]) -> str:
    for (ours, our_rates), (theirs, their_rates) in itertools.combinations(levels, 2):
        axes = zip(ours, our_rates, theirs, their_rates, strict=False)
        known = {n: (a, r, b, s) for n, (a, r, b, s) in enumerate(axes) if r and s}
        if ours == theirs or all(r == s for _, r, _, s in known.values()):
            continue
        for n, (a, r, b, s) in known.items():
            if _starts(a, r) != _starts(b, s):
                coarse, fine = sorted((a, b), key=lambda axis: axis.size)
                return (
                    f"grids whose parts do not line up along axis {n}, where {fine.size} cells are "
                    f"in {fine.parts} parts and {coarse.size} in {coarse.parts}: give all levels "
                    "the same parts=, and make the coarsest size a multiple of the number of parts"
                )
    return ""


def _starts(axis: Axis, rate: Fraction) -> list[Fraction]:
    return [axis.points(at).start / rate for at in range(axis.parts)]
