"""Refuses a step whose result would depend on where the grid is cut.

A launch's footprint says how far past its own range it reads and writes each field. That is the
same on any number of ranks, so one rank refuses what two would get wrong.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from aiogpu._compiler import ir
from aiogpu._runtime.layouts import Region, overlap
from aiogpu.halo._fields import stagger_of
from aiogpu.halo._partition import Part, Ranges, Stagger

Reach: TypeAlias = tuple[int, ...]
"""Cells past a range: below and above it on the first axis, then on the next."""


class Access(NamedTuple):
    """How one launch reads, or writes, one argument that has the shape of a field."""

    position: int
    write: bool
    stagger: Stagger
    reach: Reach  # past the launch's range
    is_near: bool  # false if an index depends on data, so that the reach is only a bound
    is_certain: bool  # whether every item makes it
    reads_halo: bool
    offset: int  # of the components that it uses, which have the following layout
    layout: tuple[tuple[int, ...], tuple[int, ...], int]


class Use(NamedTuple):
    """An access, in one call of a step."""

    kernel: str
    access: Access
    field: Any
    block: Any
    address: int
    ranges: Ranges

    def region(self) -> Region:
        return (self.address + self.access.offset, *self.access.layout)

    def meets(self, other: Use) -> bool:
        return self.block is other.block and overlap(self.region(), other.region())


class Footprints:
    """Works out the accesses of each plan once, and refuses those that no cut would survive."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._cells = part.shape(part.centred)
        self._known: WeakKeyDictionary[ir.Plan, list[Access]] = WeakKeyDictionary()

    def uses(
        self, name: str, plan: ir.Plan, args: Sequence[Any], addresses: Any, blocks: Any
    ) -> list[Use]:
        if (accesses := self._known.get(plan)) is None:
            accesses = list(self._accesses(plan))
            for access in accesses:
                self._check_write(name, access)
            self._known[plan] = accesses
        uses = [
            Use(name, a, args[n := a.position], blocks[n], addresses[n], plan.ranges)
            for a in accesses
        ]
        for write in uses:
            if write.access.write:
                for read in uses:
                    if read.block is write.block and _races(read, write):
                        raise ValueError(_IN_PLACE.format(name))
        return uses

    def _accesses(self, plan: ir.Plan) -> Iterator[Access]:
        ndim = len(self._cells)
        chooses = _chooses(plan)
        for position, (layout, boxes) in enumerate(zip(plan.layouts, plan.boxes, strict=True)):
            stagger = layout and stagger_of(self._part, layout.shape, self._cells)
            if layout is None or stagger is None:
                continue
            for box, write in boxes:
                reach, is_near = self._reach(plan.ranges, box)
                parts = [range(n)[s] for n, s in zip(layout.shape[ndim:], box[ndim:], strict=True)]
                steps = layout.strides[ndim:]
                offset = sum(r.start * step for r, step in zip(parts, steps, strict=True))
                strides = (r.step * step for r, step in zip(parts, steps, strict=True))
                components = (
                    (*layout.shape[:ndim], *map(len, parts)),
                    (*layout.strides[:ndim], *strides),
                    layout.dtype.itemsize,
                )
                is_certain = not chooses or (write and _always_stores(plan, position))
                facts = is_near, is_certain, not write and any(reach) and 0 not in layout.strides
                yield Access(position, write, stagger, reach, *facts, offset, components)

    def _reach(self, ranges: Ranges, box: tuple[slice, ...]) -> tuple[Reach, bool]:
        reach, is_near = [0] * (2 * len(self._cells)), True
        for n, (axis, items, used) in enumerate(zip(self._part.axes, ranges, box, strict=False)):
            if axis.divisible and not self._stays_at_a_wall(n, items, used):
                below, above = min(items) - used.start, used.stop - 1 - max(items)
                reach[2 * n : 2 * n + 2] = max(below, 0), max(above, 0)
                is_near = is_near and max(abs(below), abs(above)) <= axis.width + 1
        return tuple(reach), is_near

    def _stays_at_a_wall(self, axis: int, items: range, used: slice) -> bool:
        """A boundary condition may use the cells beside the wall, where no cut falls."""
        cells, layer = self._part.cells[axis], self._part.axes[axis].width + 1
        if len(items) >= len(cells):
            return False
        low, high = (self._part.neighbour(axis, side) is None for side in (0, 1))
        if low and items[-1] < cells.start + layer:
            return bool(used.stop <= min(cells.start + 2 * layer, cells.stop))
        return (
            high
            and items[0] >= cells.stop - layer
            and used.start >= max(cells.stop - 2 * layer, cells.start)
        )

    def _check_write(self, name: str, access: Access) -> None:
        # In one dimension, a table that is indexed by data may happen to be as long as a field.
        if not access.write or not (access.is_near or len(self._cells) > 1):
            return
        for n, axis in enumerate(self._part.axes):
            # A kernel may set ghost cells under a condition, where there is a wall.
            if any(access.reach[2 * n : 2 * n + 2]) and (
                access.is_certain or (axis.periodic and access.is_near)
            ):
                raise ValueError(_DISPLACED.format(name, n))


class Sequel:
    """Checks the launches that one call of a step's function makes, each against those before."""

    def __init__(self, part: Part, box: Ranges) -> None:
        self._part, self._box = part, box
        self.uses: list[Use] = []
        self.can_be_cut = True
        """False if one box's launches would spoil what the next box's read."""

    def add(self, uses: list[Use]) -> None:
        for use in uses:
            if not use.access.write:
                self._check_read(use)
        for use in uses:
            if use.access.write:
                # It may be repeated over a larger range, if that gives the same values again.
                repeats = any(self.growth(use))
                for read in (*self.uses, *uses) if repeats else self.uses:
                    if not read.access.write and read.meets(use):
                        self.can_be_cut &= not repeats and not any(self.need(read))
        self.uses += uses

    def growth(self, use: Use) -> Reach:
        """How far a launch's range goes past the box, other than into a wall."""
        growth = [0] * len(use.access.reach)
        for n, (axis, box, items) in enumerate(
            zip(self._part.axes, self._box, use.ranges, strict=False)
        ):
            if axis.divisible and items != box and len(items) > axis.width:
                stop = box.stop + (use.access.stagger[n] and self._ends_at_the_wall(n))
                growth[2 * n : 2 * n + 2] = (
                    max(box.start - min(items), 0),
                    max(max(items) + 1 - stop, 0),
                )
        return tuple(growth)

    def need(self, use: Use) -> Reach:
        return tuple(map(sum, zip(use.access.reach, self.growth(use), strict=True)))

    def _ends_at_the_wall(self, axis: int) -> bool:
        return (
            self._box[axis].stop == self._part.cells[axis].stop
            and self._part.neighbour(axis, 1) is None
        )

    def _check_read(self, read: Use) -> None:
        writes = [use for use in self.uses if use.access.write and use.meets(read)]
        if writes and any(need := self.need(read)):
            for write in writes:
                if any(n > grown for n, grown in zip(need, self.growth(write), strict=True)):
                    raise ValueError(_TOO_SOON.format(read.kernel, write.kernel))


_TOO_SOON = (
    "kernel {} reads the neighbours of cells that kernel {} writes in the same step, and another "
    "rank may own those: run each in a step of its own, with the field in the first one's exchange="
)
_DISPLACED = (
    "kernel {} writes other cells than its own along axis {}, and another rank may own those: "
    "have each item write its own cell, and read its neighbours"
)
_IN_PLACE = (
    "kernel {} reads the neighbours in a field that it writes, so its result would depend on the "
    "order of the cells: write to a second field, or to one colour at a time under an `if`"
)


def _races(read: Use, write: Use) -> bool:
    access = read.access
    if access.write or not (any(access.reach) and access.is_near and access.is_certain):
        return False
    return all(items.step == 1 for items in read.ranges) and read.meets(write)


def _chooses(plan: ir.Plan) -> bool:
    """Whether items may do different things, as those of a red-black sweep do."""
    return any(isinstance(statement, ir.If) for statement in ir.walk(plan.program.body))


def _always_stores(plan: ir.Plan, position: int) -> bool:
    name = plan.program.parameters[position].name
    branches = (s for s in ir.walk(plan.program.body) if isinstance(s, ir.If))
    return not any(name in ir.written([branch]) for branch in branches)
