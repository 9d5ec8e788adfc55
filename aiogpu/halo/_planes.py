"""Finds which components of which fields some memory is part of, and what its use does to them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiogpu._runtime.blocks import Reach
from aiogpu._runtime.layouts import Region, bounds, overlap
from aiogpu.halo._accesses import Access
from aiogpu.halo._fields import stagger_of
from aiogpu.halo._layers import ANYWHERE, COLOURS, RIM, SPANNED, WRAP, Growth, Layers, Span
from aiogpu.halo._partition import Ranges, Stagger

_REMEMBERED = 1024  # effects


class Effect(NamedTuple):
    """What one use of a block reads of its state, and changes. The masks are for all planes."""

    write: bool
    ones: int  # the lowest bit of each plane that it uses
    box: Ranges
    needs: int = 0
    colours: int = 0  # that it reads, unless it reads them all
    carries: int = 0
    growth: Growth = ()  # for a kernel's read, how far it reaches
    sides: tuple[tuple[int, int], ...] = ()
    sets: int = 0
    clears: int = 0
    is_ghostly: bool = False
    is_grown: bool = False  # whether it writes past the frame
    has_all_cells: bool = False  # whether it reads all that the rank owns
    access: Access | None = None  # if it is a kernel's

    def meets(self, state: int) -> bool:
        """Whether it needs a layer that is out of date. One colour needs only the others."""
        return bool(state & self.needs and state & (self.colours or -1))


class Planes:
    """The components of the fields in a block, each of which is an array over the grid.

    Addresses count from the block's start, so blocks that are laid out alike share one of these.
    """

    def __init__(self, layers: Layers, planes: tuple[Region, ...], faces: bool) -> None:
        self.layers, self._planes = layers, planes
        self._faces = faces  # whether the user has asked the grid which faces are owned
        self.ones = sum(1 << n * layers.size for n in range(len(planes)))
        self.with_view = functools.lru_cache(_REMEMBERED)(self._with_view)
        self.of_array = functools.lru_cache(_REMEMBERED)(self._of_array)
        self.of_kernel = functools.lru_cache(_REMEMBERED)(self._of_kernel)

    def with_faces(self) -> Planes:
        return planes_of(self.layers, self._planes, True)

    def joined(self, state: int) -> int:
        """What holds for any of the planes."""
        size, found = self.layers.size, 0
        while state:
            found, state = found | state & (1 << size) - 1, state >> size
        return found

    def lengths_backwards(self, region: Region) -> list[int]:
        """For each axis of the grid, how many points a view runs through from the top down."""
        views = dict(zip(region[2], region[1], strict=True))
        strides = [plane[2] for _, plane, _ in self._within(region)]
        return [views.get(-stride, 0) for stride in strides[0]] if strides else []

    def carried(self, state: int, read: Effect, growth: Growth) -> int:
        """What a read passes on to a result that takes in some layers."""
        layers, found = self.layers, self.joined(state & read.carries)
        if read.access:
            found |= layers.moved(found, read.growth, ((0, 0),) * len(growth))
        elif found:
            found = layers.moved(found, read.growth, growth)
        return found and found | COLOURS

    def _with_view(self, view: Region) -> tuple[Planes, int]:
        """These and any of the view's components that are new, and the view's lowest bits."""
        offset, shape, strides, itemsize = view
        ndim, planes = len(self.layers.shape), self._planes
        for index in itertools.product(*map(range, shape[ndim:])):
            start = offset + sum(n * step for n, step in zip(index, strides[ndim:], strict=True))
            plane = start, shape[:ndim], strides[:ndim], itemsize
            if not any(overlap(plane, other) for other in self._planes):
                planes += (plane,)
        wider = planes_of(self.layers, planes, self._faces)
        return wider, sum(one for one, _, _ in wider._within(view))

    def _of_array(
        self, region: Region | None, write: bool, frame: Ranges | None, reach: Reach
    ) -> list[Effect]:
        """For array code. The `frame` is that of a step."""
        found: dict[tuple[Span, Stagger], int] = {}
        is_strided, ndim = False, len(self.layers.shape)
        sides = tuple(ANYWHERE if math.inf in ends else ends for ends in reach[:ndim])
        for one, plane, stagger in self._within(region):
            box, steps = list(_box_in(plane, region)), _steps_in(plane, region)
            parities = tuple(
                None if step % 2 and len(used) > 1 else used.start % 2
                for used, step in zip(box, steps, strict=True)
            )
            for n, (step, size) in enumerate(zip(steps, plane[1], strict=True)):
                if step > 1 and not write:
                    is_strided = True
                    if box[n].start < step > size - box[n].stop:  # a sample of it all
                        box[n] = range(size)
            key = Span(tuple(box), sides or (None,) * ndim, parities), stagger
            found[key] = found.get(key, 0) | one
        points = sum(math.prod(map(len, key[0].box)) * n.bit_count() for key, n in found.items())
        fills = region is None or math.prod(region[1]) * region[3] >= points * self._planes[0][3]
        effects = [
            self._effect([span], write, ones, stagger, frame, fills)
            for (span, stagger), ones in found.items()
        ]
        # Strided views that lie a cell apart interleave, as those of a restriction do.
        return [effect._replace(box=()) for effect in effects] if is_strided else effects

    def _of_kernel(
        self, access: Access, address: int, frame: Ranges | None
    ) -> tuple[Planes, Effect]:
        """It also gives the planes `with_view` of the argument."""
        wider = self.with_view((address, *access.view))[0]
        region = (address + access.components[0], *access.components[1:])
        ones = sum(one for one, _, _ in wider._within(region))
        effect = self._effect(access.spans, access.write, ones, access.stagger, frame, access.fills)
        effect = effect._replace(access=access)
        if not access.write:
            effect = effect._replace(growth=access.reach())
        if frame is None:
            return wider, effect
        # A step has checked the inputs, so a kernel that goes past its box gets the halos right.
        return wider, effect._replace(sets=effect.sets & ~((SPANNED | WRAP) * ones))

    def _effect(
        self,
        spans: Sequence[Span],
        write: bool,
        ones: int,
        stagger: Stagger,
        frame: Ranges | None,
        fills: bool,
    ) -> Effect:
        layers, cells = self.layers, frame or self.layers.part.cells
        box = spans[0].box
        growth = layers.growth(box, frame)
        colours = union(span.colours() for span in spans)
        if not write:
            reads = [layers.of_read(span, stagger, frame) for span in spans]
            needs, carries, sides = zip(*reads, strict=True)
            return Effect(
                False,
                ones,
                box,
                needs=union(needs) * ones,
                colours=0 if colours == COLOURS else colours * ones,
                carries=union(carries) * ones,
                growth=growth,
                sides=sides[-1],
                has_all_cells=len(layers.spanned_by(box)) == len(box),
            )
        sets = clears = 0
        writes = [layers.of_write(s.box, stagger, cells, self._faces or bool(frame)) for s in spans]
        for written in writes:
            sets, clears = sets | written.sets, clears | written.clears * fills
        if sets & layers.all:
            sets |= colours
        elif not sets & SPANNED:
            sets &= ~RIM
        return Effect(
            True,
            ones,
            box,
            sets=sets * ones,
            clears=clears * ones,
            growth=growth,
            is_ghostly=all(written.is_ghostly for written in writes),
            is_grown=any(written.clears for written in writes),
        )

    def _within(self, region: Region | None) -> list[tuple[int, Region, Stagger]]:
        layers = self.layers
        return [
            (1 << n * layers.size, plane, stagger_of(layers.part, plane[1], layers.shape) or ())
            for n, plane in enumerate(self._planes)
            if region is None or overlap(region, plane)
        ]


class Temporary(Planes):
    """An array such as `u[1:] - u[:-1]`, which is no field, but comes from a stale halo.

    Nobody knows where it lies until it is stored, so its ends count as the outermost layers.
    """

    def __init__(self, layers: Layers, view: Region) -> None:
        super().__init__(layers, (), False)
        ndim = len(layers.shape)
        self._plane = view[0], view[1][:ndim], view[2][:ndim], view[3]

    def _of_array(
        self, region: Region | None, write: bool, frame: Ranges | None, reach: Reach
    ) -> list[Effect]:
        layers, box = self.layers, _box_in(self._plane, region)
        axes = zip(box, self._plane[1], strict=True)
        growth = tuple(
            (max(layers.depth - used.start, 0), max(layers.depth - size + used.stop, 0))
            for used, size in axes
        )
        if write:
            return [Effect(True, 1, (), growth=growth, clears=0 if region else layers.all)]
        landing = []  # on owned cells, from a view as long as those or, if padded, as a field
        for n, (axis, cells) in enumerate(zip(layers.part.axes, layers.part.cells, strict=True)):
            is_a_field = len(box[n]) == layers.shape[n] < self._plane[1][n]
            skipped = 0 if len(box[n]) == len(cells) else axis.width if is_a_field else layers.depth
            landing.append((growth[n][0] - skipped, growth[n][1] - skipped))
        needs = layers.within(landing)
        ends = layers.within(growth)
        carries = ends | layers.as_ghosts(ends)
        return [Effect(False, 1, (), needs, carries=carries, growth=growth, has_all_cells=True)]


planes_of = functools.lru_cache(256)(Planes)
temporary_of = functools.lru_cache(256)(Temporary)


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks)


def _steps_in(plane: Region, region: Region | None) -> list[int]:
    """Along each axis of a plane, how far apart the points of a region are."""
    pitches = list(map(abs, plane[2]))
    strides = [abs(s) for n, s in zip(*region[1:3], strict=True) if n > 1] if region else []
    return [
        math.gcd(*(s // pitch for s in strides if pitch <= s < pitch * size)) or 1
        for pitch, size in zip(pitches, plane[1], strict=True)
    ]


def _box_in(plane: Region, region: Region | None) -> Ranges:
    """The least box of a plane that holds its part of a region."""
    _, shape, strides, _ = plane
    if region is None:
        return tuple(map(range, shape))
    start, (low, high) = bounds(plane)[0], bounds(region)
    axes = sorted(range(len(shape)), key=lambda n: (-abs(strides[n]), -shape[n]))
    pitch, period = abs(strides[axes[-1]]), abs(strides[axes[0]]) * shape[axes[0]]
    # The region may begin and end in other planes, which lie before this one or between its points.
    first = -(-(low - start - plane[3] + 1) // pitch) * pitch % period
    last = (high - 1 - start) % period
    box = list(map(range, shape))
    for n in axes:
        (a, first), (b, last) = divmod(first, abs(strides[n])), divmod(last, abs(strides[n]))
        if a <= b:  # or else it is no box, as a slice of a flattened field is not
            box[n] = box[n][:: 1 if strides[n] > 0 else -1][a : b + 1] or box[n]
            box[n] = box[n][:: box[n].step]
    return tuple(box)
