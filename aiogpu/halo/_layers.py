"""Which layers of a halo a read needs, and which a write leaves out of date. Pure arithmetic.

The answer is the same on any number of ranks: a write to any owned cell counts against all layers
along its axes, at walls too, so one rank refuses what two would get wrong.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from aiogpu.halo._fields import stagger_of
from aiogpu.halo._partition import Axis, Part, Ranges, Stagger

# What is known of one component of a field is an integer, with these flags and then its layers.
RIM = 1  # a cell that some halo copies has been written since the last exchange
SPANNED = 2  # one write has covered cells and halos, which are right if its inputs' were
WRAP = 4  # that write covered the halo behind a periodic edge
WRAP_ALONE = 8  # that halo has been written by itself, so it is the user's
UNKNOWN = RIM | SPANNED | WRAP
COLOURS = 0xFF0  # which cells have been written, by the parities of their indices
_FLAGS = 12

Reach: TypeAlias = tuple[tuple[int, int] | None, ...]
"""For each axis, how far below and above its own cell an item reads. None if it has no own cell."""
ANYWHERE = (1 << 30, 1 << 30)
Growth: TypeAlias = tuple[tuple[int, int], ...]
"""For each axis, how many layers a box takes in below and above the cells."""


class Span(NamedTuple):
    """How an access lies in a field, along each axis."""

    box: Ranges  # a kernel's items where it has a reach, and otherwise the points that it uses
    reach: Reach
    parities: tuple[int | None, ...]  # of its indices, where it takes every other one

    def colours(self) -> int:
        each = [(0, 1) if parity is None else (parity,) for parity in self.parities]
        each += [(0, 1)] * (3 - len(each))
        return sum(16 << 4 * i + 2 * j + k for i, j, k in itertools.product(*each))


class Read(NamedTuple):
    needs: int  # layers on which owned cells of its result depend
    carries: int  # layers that only pass into the halo of its result
    sides: tuple[tuple[int, int], ...]  # all the layers along each axis, unless it is at a wall


class Write(NamedTuple):
    sets: int
    clears: int
    is_ghostly: bool  # whether it touches no owned point


class Layers:
    """Numbers the layers of one rank's halos. Each has two bits.

    The first says that it lacks the owner's cells. The second says that it lacks the ghost cells at
    its ends, which only a read of corners needs.
    """

    def __init__(self, part: Part, splittable: frozenset[int]) -> None:
        self.part = part
        self.splittable = splittable
        """The axes that some number of ranks would split."""
        self.shape = part.shape(part.centred)
        self.fits = functools.lru_cache(64)(lambda shape: bool(stagger_of(part, shape, self.shape)))
        """Whether a shape is that of a field."""
        self.moved = functools.lru_cache(256)(self._moved)
        self._walls = [  # where the cells end, along each axis on which a wall follows them
            cells.stop if part.neighbour(n, 1) is None else None
            for n, cells in enumerate(part.cells)
        ]
        self.depth = max(axis.width for axis in part.axes) + 1
        """Layers on each side, with one for the extra point of a staggered axis."""
        self._count = count = 2 * len(part.axes) * self.depth
        self.size = _FLAGS + 2 * count
        """Bits for each component."""
        self._cells = (1 << count) - 1 << _FLAGS
        self.all = self._cells | self._cells << count

    def of_read(self, span: Span, stagger: Stagger, frame: Ranges | None) -> Read:
        """`frame` is a step's box. A step needs all that it reads, so that it updates that."""
        needs, carries, sides, beyond = [], [], [], []
        shape = self.part.shape(stagger)
        whole = [len(used) == size for used, size in zip(span.box, shape, strict=True)]
        # Each rank may set a boundary condition on its array, and leave the seams to `update`.
        ends = [self._is_at_an_end(n, used, shape[n]) for n, used in enumerate(span.box)]
        is_a_boundary = not frame and len(ends) > 1 and all(map(max, ends, whole))
        for n, (axis, used, reach, cells) in enumerate(
            zip(self.part.axes, span.box, span.reach, frame or self.part.cells, strict=True)
        ):
            below, above = cells.start - used.start, used.stop - cells.stop
            low, high = reach or (0, 0)
            if used.stop - 1 == cells.stop == self._walls[n] and (
                below <= 0 if reach and reach is not ANYWHERE else below == 0 and stagger[n]
            ):
                above = 0  # it takes in the face on the wall, as no other rank does
            if not axis.divisible or self.stays_at_a_wall(n, used, reach, cells):
                needs.append(0)
                carries.append(0)
                sides.append((0, 0))
                beyond.append(below + low > 0 or above + high > stagger[n])
                continue
            touched = self._layers(n, below, above)
            is_centred = whole[n] or below == above or (stagger[n] and above == below + 1)
            if reach is ANYWHERE:
                needs.append(touched)
            elif not reach and (is_centred or is_a_boundary):
                needs.append(0)
            elif frame:
                farthest = self._layers(n, *map(_farthest, (below, above), (low, high)))
                needs.append(farthest if reach else touched)
            elif reach:
                needs.append(self._layers(n, low, high))
                touched = self._layers(n, *map(_farthest, (low, high), (below, above)))
            else:  # a view off the centre. If it is by half a cell, the write decides
                needs.append(touched & self._layers(n, (below - above) // 2, (above - below) // 2))
            carries.append(touched)
            sides.append((self._layers(n, self.depth, 0), self._layers(n, 0, self.depth)))
            beyond.append(bool(touched or needs[-1]))
        with_corners = functools.partial(self._with_corners, beyond)
        wraps = WRAP_ALONE * all(whole)
        return Read(with_corners(needs), with_corners(carries) | wraps, tuple(sides))

    def of_write(self, box: Ranges, stagger: Stagger, frame: Ranges, to_the_wall: bool) -> Write:
        """With `to_the_wall`, the last rank's extra point counts as owned, and not as a layer."""
        part, owned = self.part, self.part.owned(stagger)
        stale = flags = valid = 0
        is_ghostly, covers = False, True
        for n, (axis, used, cells) in enumerate(zip(part.axes, box, frame, strict=True)):
            growth = [cells.start - used.start, used.stop - cells.stop]
            covers = covers and min(growth) >= 0
            is_outside = used.stop <= owned[n].start or used.start >= owned[n].stop
            is_ghostly |= is_outside
            rims = self._rims(n, used, stagger)
            if not axis.divisible or (self._is_at_a_wall(n, used, cells, 1) and not any(rims)):
                continue
            widths = axis.width, axis.width + stagger[n]
            wraps = [axis.periodic and part.coords[n] == at for at in (0, axis.parts - 1)]
            if is_outside:
                flags |= WRAP_ALONE * wraps[used.start >= owned[n].stop]
                continue
            if to_the_wall and stagger[n] and cells.stop == owned[n].stop - 1 == used.stop - 1:
                growth[1] = 0
            growth = growth if min(growth) >= 0 else [0, 0]
            valid |= self._layers(n, *growth)
            stale |= self._layers(n, *widths) & ~self._layers(n, *growth)
            for side, touches in enumerate(rims):
                flags |= RIM * touches | SPANNED * (touches and growth[side] > 0)
                flags |= WRAP * (wraps[side] and growth[side] > 0)
        if is_ghostly:
            seams = self._layers_at_seams(box, stagger)
            flags &= ~(SPANNED | WRAP) if stale else WRAP_ALONE
            return Write(flags | seams | RIM * bool(seams) | self.as_ghosts(stale), 0, True)
        is_whole = tuple(map(len, box)) == part.shape(stagger)
        clears = self.all | COLOURS | WRAP_ALONE if is_whole else valid * covers
        return Write(flags | stale, clears, False)

    def spans_the_cells(self, shape: tuple[int, ...]) -> bool:
        """Whether an array may hold the cells and any layers, as `u[1:] - u[:-1]` does."""
        extra = [size - len(cells) for size, cells in zip(shape, self.part.cells, strict=False)]
        return len(extra) == len(self.shape) and min(extra) >= 0

    def spanned_by(self, box: Ranges) -> set[int]:
        """The axes along which it has as many points as the rank has cells."""
        return {n for n, used in enumerate(box) if len(used) >= len(self.part.cells[n])}

    def growth(self, box: Ranges, frame: Ranges | None = None) -> Growth:
        axes = zip(box, frame or self.part.cells, strict=False)
        return tuple((max(c.start - r.start, 0), max(r.stop - c.stop, 0)) for r, c in axes)

    def within(self, growth: Iterable[tuple[int, int]]) -> int:
        return sum(self._layers(n, *sides) for n, sides in enumerate(growth))

    def _moved(self, state: int, old: Growth, new: Growth) -> int:
        """What becomes of some layers when one box is copied to another."""
        moved = state & ~self.all
        for n, axis in enumerate(zip(old, new, strict=True)):
            for side, (before, after) in enumerate(zip(*axis, strict=True)):
                cells = self._layers(n, self.depth * (1 - side), self.depth * side)
                for mask in (cells, self.as_ghosts(cells)):
                    moved |= (state & mask) << after >> before & mask
        return moved

    def as_ghosts(self, layers: int) -> int:
        return (layers | layers << self._count) & self._cells << self._count

    def _layers(self, axis: int, below: int, above: int) -> int:
        low, high = ((1 << min(max(n, 0), self.depth)) - 1 for n in (below, above))
        return (low | high << self.depth) << _FLAGS + 2 * axis * self.depth

    def _with_corners(self, beyond: list[bool], axes: list[int]) -> int:
        return sum(
            layers | self.as_ghosts(layers) * any(beyond[:n] + beyond[n + 1 :])
            for n, layers in enumerate(axes)
        )

    def _layers_at_seams(self, box: Ranges, stagger: Stagger) -> int:
        """Halos that a write has filled with other values than their owner's, and those beyond."""
        part, layers = self.part, 0
        for n, (axis, used, cells) in enumerate(zip(part.axes, box, part.cells, strict=True)):
            below, above = cells.start - used.stop, used.start - cells.stop  # layers that it spares
            if below >= 0 and part.coords[n]:
                layers |= self._layers(n, axis.width, 0) & ~self._layers(n, below, 0)
            if above >= 0 and part.coords[n] < axis.parts - 1:
                layers |= self._layers(n, 0, axis.width + stagger[n]) & ~self._layers(n, 0, above)
        return layers

    def _rims(self, axis: int, used: range, stagger: Stagger) -> tuple[bool, bool]:
        """On each side, whether it reaches the cells that a neighbour copies, or their halo."""
        part, width = self.part, self.part.axes[axis].width
        cells = part.cells[axis]
        return (
            used.start < cells.start + width + stagger[axis]
            and part.neighbour(axis, 0) is not None,
            used.stop > cells.stop - width and part.neighbour(axis, 1) is not None,
        )

    def stays_at_a_wall(
        self, axis: int, used: range, reach: tuple[int, int] | None, frame: range
    ) -> bool:
        """A boundary condition may use the cells beside a wall, where no cut falls."""
        cells, (below, above) = self.part.cells[axis], reach or (0, 0)
        beyond = used.start - below < cells.start, used.stop + above > cells.stop
        if any(beyond[side] and self.part.neighbour(axis, side) is not None for side in (0, 1)):
            return False  # as it may in a very thin part
        return self._is_at_a_wall(axis, used, frame, 1 if reach else 2)

    def _is_at_an_end(self, axis: int, used: range, size: int) -> bool:
        depth = 2 * (self.part.axes[axis].width + 1)
        is_thin = len(used) < len(self.part.cells[axis])
        return is_thin and (used.stop <= depth or used.start >= size - depth)

    def _is_at_a_wall(self, axis: int, used: range, frame: range, layers: int) -> bool:
        part, cells = self.part, self.part.cells[axis]
        depth = layers * (part.axes[axis].width + 1)
        low, high = (part.neighbour(axis, side) is None for side in (0, 1))
        if (low and used.stop <= cells.start) or (high and used.start >= cells.stop):
            return True
        low = low and used.stop <= min(cells.start + depth, cells.stop)
        high = high and used.start >= max(cells.stop - depth, cells.start)
        return (low or high) and (len(used) < len(frame) or len(used) == 1 < len(cells))


@functools.cache
def layers_of(axes: tuple[Axis, ...], rank: int, splittable: frozenset[int]) -> Layers:
    """Grids that are alike share their fields."""
    return Layers(Part(axes, rank), splittable)


def _farthest(growth: int, reach: int) -> int:
    return max(growth, 0) + reach if reach > 0 else 0
