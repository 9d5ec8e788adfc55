"""Which cells each rank owns, and which it sends where. Pure arithmetic."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

Box: TypeAlias = tuple[range, ...]


def split(shape: tuple[int, ...], widths: tuple[int, ...], ranks: int) -> tuple[int, ...]:
    """The number of parts along each axis that cuts through the fewest cells."""
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    possible = [
        parts
        for parts in itertools.product(divisors, repeat=len(shape))
        if math.prod(parts) == ranks
        and all(size // n >= max(w, 1) for size, n, w in zip(shape, parts, widths, strict=True))
    ]
    if not possible:
        raise ValueError(
            f"a grid of {shape} cannot be split over {ranks} ranks so that each part is at least "
            f"as thick as its halo, {widths}: use fewer ranks, or a larger grid"
        )
    # On a tie, cut the first axes, whose faces are contiguous.
    return min(
        possible, key=lambda p: (sum((n - 1) / s for n, s in zip(p, shape, strict=True)), p[::-1])
    )


@dataclass(frozen=True)
class Partition:
    shape: tuple[int, ...]
    periodic: tuple[bool, ...]
    widths: tuple[int, ...]
    parts: tuple[int, ...]

    def position(self, rank: int) -> list[int]:
        return [rank // math.prod(self.parts[axis + 1 :]) % n for axis, n in enumerate(self.parts)]

    def cells(self, rank: int) -> Box:
        """What a rank owns, in global indices."""
        axes = zip(self.shape, self.parts, self.position(rank), strict=True)
        return tuple(range(size * at // n, size * (at + 1) // n) for size, n, at in axes)

    def owned(self, rank: int) -> Box:
        """What a rank owns, in its own indices."""
        return tuple(
            range(w, w + len(r)) for w, r in zip(self.widths, self.cells(rank), strict=True)
        )

    def neighbour(self, rank: int, direction: tuple[int, ...]) -> int | None:
        other = 0
        for axis, at in enumerate(self.position(rank)):
            at += direction[axis]
            if direction[axis] and not (
                self.widths[axis] and (self.periodic[axis] or 0 <= at < self.parts[axis])
            ):
                return None
            other = other * self.parts[axis] + at % self.parts[axis]
        return other

    def messages(self, rank: int, *, incoming: bool) -> Iterator[tuple[int, Box]]:
        """Faces, edges and corners, each with its other rank. Both ends list them alike."""
        owned = self.owned(rank)
        for travel in itertools.product((-1, 0, 1), repeat=len(self.shape)):
            side = tuple(-step for step in travel) if incoming else travel
            if any(side) and (other := self.neighbour(rank, side)) is not None:
                box = []
                for axis, step, width in zip(owned, side, self.widths, strict=True):
                    edge = axis[:width] if step < 0 else axis[len(axis) - width :] if step else axis
                    shift = step * width * incoming
                    box.append(range(edge.start + shift, edge.stop + shift))
                yield other, tuple(box)

    def slabs(self, rank: int, row: int) -> tuple[list[Box], Box]:
        """Boxes that hold all the cells that are sent, and the box of the others.

        On the last axis they end at multiples of `row` cells, where there is room.
        """
        rest, slabs = list(self.owned(rank)), []
        for axis, width in enumerate(self.widths):
            if axis == len(rest) - 1 and axis and len(rest[axis]) >= 16 * row:
                width = max(width, row - width % row)
            for step in (-1, 1):
                direction = tuple(step * (other == axis) for other in range(len(rest)))
                if self.neighbour(rank, direction) is not None:
                    left = rest[axis]
                    cut = width if step < 0 else max(len(left) - width, 0)
                    slab, rest[axis] = (left[:cut], left[cut:])[::-step]
                    slabs.append((*rest[:axis], slab, *rest[axis + 1 :]))
        return [slab for slab in slabs if all(slab)], tuple(rest)
