"""How a kernel's launch reads and writes its arguments that have the shape of a field."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from aiogpu._compiler import ir
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.layouts import Region
from aiogpu.halo._branches import branches_of
from aiogpu.halo._fields import stagger_of
from aiogpu.halo._layers import ANYWHERE, Growth, Layers, Span
from aiogpu.halo._levels import rates_along
from aiogpu.halo._partition import Ranges, Stagger

_REMEMBERED = 64  # sets of numbers for each plan


class Access:
    """All of a launch's reads, or writes, of the same components of one argument."""

    def __init__(
        self, position: int, write: bool, stagger: Stagger, layout: ir.Layout, components: Region
    ) -> None:
        self.position, self.write, self.stagger = position, write, stagger
        self.view = layout.shape, layout.strides, layout.dtype.itemsize
        self.components = components  # from the argument's address
        self.spans: list[Span] = []
        self.is_certain = True  # whether every item makes it
        self.displaced: set[int] = set()  # axes along which it uses other items' cells
        self.scattered: set[int] = set()  # axes along which it may use any cell
        self.follows_items = True  # whether each index is the item's, give or take a few cells
        self.fills = False  # whether it writes every point of its spans
        self.rates: set[tuple[Fraction | None, ...]] = set()  # cells for each item, if steady
        self.is_scaled = False  # whether one is not 1, as between a fine grid and a coarse one

    def reach(self) -> Growth:
        """The farthest that an item goes from its own cell, along the axes where it has one."""
        found = []
        for axis in zip(*(span.reach for span in self.spans), strict=True):
            lows, highs = zip((0, 0), *(r for r in axis if r and r is not ANYWHERE), strict=True)
            found.append((max(lows), max(highs)))
        return tuple(found)


class _Index(NamedTuple):
    """One index of one load or store."""

    used: range
    items: range
    shifts: range | None  # that it adds to the item's index, if it follows that
    is_anywhere: bool = False
    place: int = -1  # the same for indices that are one expression
    parity: int | None = None  # if it is always odd or always even

    def reach(self, own: int) -> tuple[int, int] | None:
        """From an item's own cell, whose index is `own` greater than the item's."""
        if self.shifts is None:
            return ANYWHERE if self.is_anywhere else None
        return max(own - self.shifts[0], 0), max(self.shifts[-1] - own, 0)


_Indexed: TypeAlias = dict[Access, list[list[_Index]]]
_known: WeakKeyDictionary[ir.Plan, dict[object, list[Access]]] = WeakKeyDictionary()


def accesses_of(entry: Entry, layers: Layers, values: Sequence[Any] = ()) -> list[Access]:
    """With the arguments' `values`, it also knows the indices that depend on their numbers."""
    assert entry.plan
    known = _known.get(entry.plan) or _known.setdefault(entry.plan, {})
    if (accesses := known.get(layers)) is None:
        accesses = known[layers] = _find(entry, entry.plan, layers, {})
    places = entry.lowered.extents.numbers
    if not (places and values and any(access.scattered for access in accesses)):
        return accesses
    numbers = {place: int(values[position]) for position, place in places.items()}
    if (key := (layers, *numbers.values())) not in known:
        if len(known) > _REMEMBERED:
            known.clear()
        known[key] = _find(entry, entry.plan, layers, numbers)
    return known[key]


def _find(entry: Entry, plan: ir.Plan, layers: Layers, numbers: dict[int, int]) -> list[Access]:
    indexed, branches = _indices(entry, plan, layers, numbers), branches_of(plan.program)
    for access, some in indexed.items():
        name = plan.program.parameters[access.position].name
        access.is_certain = name not in branches.stores if access.write else not branches.chooses
        access.follows_items = all(index.shifts for indices in some for index in indices)
        is_dense = all(abs(items.step) == 1 for items in plan.ranges)
        access.fills = is_dense and access.follows_items and access.is_certain
    axes = [_along(n, indexed, plan, layers) for n in range(len(layers.shape))]
    for access in indexed:
        for each in zip(*(axis[access] for axis in axes), strict=True):
            access.spans.append(Span(*map(tuple, zip(*each, strict=True))))
    return list(indexed)


def _indices(entry: Entry, plan: ir.Plan, layers: Layers, numbers: dict[int, int]) -> _Indexed:
    """The spans of a single item show how far it reaches, whatever the kernel's guards."""
    extents, ndim = entry.lowered.extents, len(layers.shape)
    count = len(plan.ranges) + 1  # off the diagonal, where `u[j, i]` would pass for `u[i, j]`
    one = tuple(items[len(items) * n // count :][:1] for n, items in enumerate(plan.ranges, 1))
    of_all, of_one = (extents.spans(ranges, plan.layouts, numbers) for ranges in (plan.ranges, one))
    rates = [rates_along(n, entry, numbers) if len(one) == ndim else {} for n in range(ndim)]
    outputs = {position for position, write, _ in extents.accesses if write}
    found: dict[object, Access] = {}
    indexed: _Indexed = defaultdict(list)
    for position, write, places in sorted(extents.accesses):
        layout = plan.layouts[position]
        assert layout
        stagger = stagger_of(layers.part, layout.shape, layers.shape)
        box = [
            range(max(of_all[place][0], 0), min(of_all[place][1] + 1, size))
            for place, size in zip(places, layout.shape, strict=False)
        ]
        if stagger is not None and 0 not in layout.strides and all(box):
            components = _components(layout, box[ndim:], ndim)
            new = Access(position, write, stagger, layout, components)
            access, indices = found.setdefault((position, write, components), new), []
            access.rates.add(own := tuple(map(dict.get, rates, places)))
            for n, rate in enumerate(own):
                if rate in (None, 1):
                    indices.append(_index(layers, n, box[n], of_one, places[n], plan.ranges, one))
                else:  # an input on another level needs all of the halo that it touches
                    access.is_scaled = True
                    indices.append(_Index(box[n], box[n], None, position not in outputs, places[n]))
            indexed[access].append(indices)
    return indexed


def _index(
    layers: Layers, axis: int, used: range, spans: Any, place: int, ranges: Ranges, one: Ranges
) -> _Index:
    low, high, _ = spans[place]
    near = layers.part.axes[axis].width + 1
    if len(ranges) == len(layers.shape):
        items, own = ranges[axis], one[axis][0]
        first, last = sorted((items[0], items[-1]))
        count, size = last - first + 1, layers.shape[axis]
        # An index may stand still, or stop at the end of its array.
        keeps_up = len(used) >= count or (len(used) > 1 and (not used.start or used.stop >= size))
        moves_along = keeps_up and len(used) <= count + high - low
        if moves_along and own - near <= low and high <= own + near:
            parity = low % 2 if low == high and not items.step % 2 else None
            shifts = range(low - own, high - own + 1)
            return _Index(used, range(first, last + 1), shifts, parity=parity)
    return _Index(used, used, None, high - low > 2 * near, place)


def _along(axis: int, indexed: _Indexed, plan: ir.Plan, layers: Layers) -> dict[Access, list[Any]]:
    """One axis of each span: its range, its reach and its parity."""
    part, cells = layers.part, layers.part.cells[axis]
    indices = [(access, each[axis]) for access, some in indexed.items() for each in some]
    own = _own_cell(indices, cells)
    written = {index.place for access, index in indices if access.write}
    outputs = {access.position for access, _ in indices if access.write}
    branches = branches_of(plan.program)
    reaches = [index.reach(own) for access, index in indices if index.shifts and not access.write]
    reaches = [] if branches.pick_a_plane else reaches
    margins = [max(side) for side in zip((0, 0), *filter(None, reaches), strict=True)]
    width = part.axes[axis].width
    depth = min(max(margins), width) or width
    guards = [depth if (axis, side) in branches.guards else margins[side] for side in (0, 1)]
    found: dict[Access, list[Any]] = defaultdict(list)
    for access, index in indices:
        used, items, shifts, is_anywhere, place, parity = index
        is_trimmed = access.write
        is_at_a_wall = layers.stays_at_a_wall(axis, items, index.reach(0), cells)
        if part.axes[axis].divisible and not is_at_a_wall:
            if is_anywhere or (not shifts and len(plan.ranges) == len(layers.shape)):
                access.scattered.add(axis)
            elif shifts and shifts != range(1):
                access.displaced.add(axis)
            # A kernel over the whole array leaves out the cells whose neighbours it lacks.
            below, above = (
                (width, width) if is_anywhere else margins if access.is_certain else guards
            )
            is_trimmed |= (
                not (access.is_certain or own) and shifts == range(1) and access.position in outputs
            )
            size = part.shape(access.stagger)[axis]
            used = range(max(used.start, below), min(used.stop, size - above)) or used
        if is_anywhere and place in written and not access.write:  # as in a loop along a column
            index = index._replace(is_anywhere=False)
        items = range(items.start + own, items.stop + own) if shifts else items
        found[access].append((used if is_trimmed else items, index.reach(own), parity))
    return found


def _own_cell(indices: list[tuple[Access, _Index]], cells: range) -> int:
    """What an item adds to its index to get its cell: one that counts from 0 skips the halo."""
    writes = {index.shifts for access, index in indices if access.write and index.shifts}
    is_certain = all(access.is_certain for access, _ in indices if access.write)
    if is_certain and len(writes) == 1 and len(shifts := writes.pop()) == 1:
        return shifts.start
    from_zero = (index.shifts and index.items == range(len(cells)) for _, index in indices)
    return cells.start if any(from_zero) else 0


def _components(layout: ir.Layout, box: list[range], ndim: int) -> Region:
    offset = sum(r.start * step for r, step in zip(box, layout.strides[ndim:], strict=False))
    shape = (*layout.shape[:ndim], *map(len, box), *layout.shape[ndim + len(box) :])
    return offset, shape, layout.strides, layout.dtype.itemsize
