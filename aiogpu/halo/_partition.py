"""Which points each rank owns, and which it sends where. Pure arithmetic."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Ranges: TypeAlias = tuple[range, ...]
Box: TypeAlias = tuple[slice, ...]
Stagger: TypeAlias = tuple[int, ...]
"""For each axis, 1 if a field has one more point than there are cells, and else 0."""


def as_box(ranges: Ranges) -> Box:
    return tuple([slice(axis.start, axis.stop) for axis in ranges])


def split(
    shape: tuple[int, ...], widths: tuple[int, ...], ranks: int, asked: tuple[int, ...]
) -> tuple[int, ...]:
    """The number of parts along each axis that cuts through the fewest cells.

    `asked` has the number for each axis that must have it, and 0 for the others.
    """
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    possible = [
        parts
        for parts in itertools.product(*([n] if n else divisors for n in asked))
        if math.prod(parts) == ranks
        and all(size // n >= max(w, 1) for size, n, w in zip(shape, parts, widths, strict=True))
    ]
    if not possible:
        how = f" in parts {tuple(n or None for n in asked)}" * any(asked)
        raise ValueError(
            f"a grid of {shape} cannot be split over {ranks} ranks{how} so that each part is at "
            f"least as thick as its halo, {widths}: use other ranks or parts=, or a larger grid"
        )
    # On a tie, cut the first axes, whose faces are contiguous.
    return min(
        possible, key=lambda p: (sum((n - 1) / s for n, s in zip(p, shape, strict=True)), p[::-1])
    )


class _Run(NamedTuple):
    """Points along one axis of a rank's array, and where they come from."""

    owner: int  # a position along the axis
    source: range  # in the owner's indices
    target: range
    is_halo: bool


@dataclass(frozen=True)
class Axis:
    """One axis of a grid. `at` is a position along it, from 0 up to `parts`."""

    size: int
    periodic: bool
    width: int
    parts: int
    divisible: bool  # whether some number of ranks would split it

    def points(self, at: int, extra: int = 0) -> range:
        """What a position owns, in global indices. The last has the extra point."""
        stop = self.size * (at + 1) // self.parts + extra * (at == self.parts - 1)
        return range(self.size * at // self.parts, stop)

    def owned(self, at: int, extra: int = 0) -> range:
        """The same, in its own indices."""
        return range(self.width, self.width + len(self.points(at, extra)))

    def length(self, at: int, extra: int = 0) -> int:
        """Of its arrays. Every position has room for the extra point, so that shapes show it."""
        return len(self.points(at)) + extra + 2 * self.width

    def neighbour(self, at: int, step: int) -> int | None:
        return (at + step) % self.parts if self.periodic or 0 <= at + step < self.parts else None

    def runs(self, at: int, extra: int, with_halos: bool) -> Iterator[_Run]:
        """Ghost cells at a wall go with the cells beside them, so that corners are exchanged."""
        owned, length = self.owned(at, extra), self.length(at, extra)
        start = 0 if self.neighbour(at, -1) is None else owned.start
        stop = length if self.neighbour(at, 1) is None else owned.stop
        yield _Run(at, range(start, stop), range(start, stop), False)
        # A staggered halo is one point thicker, so it can reach past a thin neighbour.
        for step in (-1, 1, 2) if with_halos else ():
            if (other := self.neighbour(at, step)) is not None:
                laps = (at + step) // self.parts
                shift = self.points(other).start + laps * self.size - self.points(at).start
                theirs = self.owned(other, extra)
                target = range(max(theirs.start + shift, 0), min(theirs.stop + shift, length))
                if target:
                    yield _Run(
                        other, range(target.start - shift, target.stop - shift), target, True
                    )


@dataclass(eq=False)
class Cut:
    """A box, as slabs that hold all that is sent, and the rest."""

    slabs: list[Ranges]
    interior: Ranges


class Part:
    """One rank's share of a grid."""

    def __init__(self, axes: tuple[Axis, ...], rank: int) -> None:
        self.axes, self.rank = axes, rank
        self.coords = tuple(
            rank // math.prod(later.parts for later in axes[n + 1 :]) % axis.parts
            for n, axis in enumerate(axes)
        )
        self.centred: Stagger = (0,) * len(axes)
        self.cells = self.owned(self.centred)

    def points(self, stagger: Stagger) -> Ranges:
        return tuple(map(Axis.points, self.axes, self.coords, stagger))

    def owned(self, stagger: Stagger) -> Ranges:
        return tuple(map(Axis.owned, self.axes, self.coords, stagger))

    def shape(self, stagger: Stagger) -> tuple[int, ...]:
        return tuple(map(Axis.length, self.axes, self.coords, stagger))

    def whole_shape(self, stagger: Stagger) -> tuple[int, ...]:
        return tuple(axis.size + extra for axis, extra in zip(self.axes, stagger, strict=True))

    def rank_at(self, coords: tuple[int, ...]) -> int:
        rank = 0
        for axis, at in zip(self.axes, coords, strict=True):
            rank = rank * axis.parts + at
        return rank

    def neighbour(self, axis: int, side: int) -> int | None:
        at = self.axes[axis].neighbour(self.coords[axis], 1 if side else -1)
        return at if at is None else self.rank_at(replaced(self.coords, axis, at))

    def incoming(
        self, stagger: Stagger, sent: tuple[bool, ...]
    ) -> list[tuple[int, Ranges, Ranges]]:
        """The faces, edges and corners of the halos along the axes that are `sent`.

        Each has its owner's rank, its ranges there, and its ranges here.
        """
        return [
            (
                self.rank_at(tuple(run.owner for run in runs)),
                tuple(run.source for run in runs),
                tuple(run.target for run in runs),
            )
            for runs in itertools.product(*map(Axis.runs, self.axes, self.coords, stagger, sent))
            if any(run.is_halo for run in runs)
        ]

    def outgoing(self, stagger: Stagger, sent: tuple[bool, ...]) -> list[tuple[int, Ranges]]:
        """What other ranks need of this one, in the order in which they list it."""
        near = [
            sorted({n for step in (-2, -1, 0, 1) if (n := axis.neighbour(at, step)) is not None})
            for axis, at in zip(self.axes, self.coords, strict=True)
        ]
        return [
            (other, source)
            for other in map(self.rank_at, itertools.product(*near))
            for owner, source, _ in Part(self.axes, other).incoming(stagger, sent)
            if owner == self.rank
        ]

    def cut(self, box: Ranges, sent: tuple[bool, ...], row: int, stagger: Stagger) -> Cut | None:
        """None if the box is thin, or if none of it is sent.

        On the last axis the slabs end at multiples of `row` cells, where there is room. `stagger`
        has the axes along which any field that is sent is staggered.
        """
        rest, slabs = box, []
        for n, axis in enumerate(self.axes):
            if not sent[n]:
                continue
            if len(box[n]) < 4 * (axis.width + 1):
                return None
            for side in (0, 1):
                thick = axis.width + (not side and stagger[n])
                if n and n == len(box) - 1 and len(box[n]) >= 16 * row:
                    thick = max(thick, row - axis.width % row)
                if thick and self.neighbour(n, side) is not None:
                    cut = len(rest[n]) - thick if side else thick
                    ends = rest[n][:cut], rest[n][cut:]
                    slabs.append(replaced(rest, n, ends[side]))
                    rest = replaced(rest, n, ends[not side])
        return Cut(slabs, rest) if slabs else None


def paired(boxes: Sequence[Ranges]) -> list[Ranges]:
    """The same points in fewer boxes: two opposite faces are one range with a long step."""
    joined = [boxes[0]]
    for box in boxes[1:]:
        last = joined[-1]
        n, *others = (n for n in range(len(box)) if box[n] != last[n])
        if not others and len(box[n]) == len(last[n]) == 1:
            ends = range(last[n].start, box[n].stop, box[n].start - last[n].start)
            joined[-1] = replaced(box, n, ends)
        else:
            joined.append(box)
    return joined


def replaced(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])
