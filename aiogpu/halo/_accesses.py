"""How a kernel's launch reads and writes its arguments that have the shape of a field."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from aiogpu._compiler import ir
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.layouts import Region
from aiogpu.halo._branches import branches_of
from aiogpu.halo._fields import stagger_of
from aiogpu.halo._layers import ANYWHERE, Layers, Span
from aiogpu.halo._partition import Ranges, Stagger


class Access:
    """All of a launch's reads, or writes, of the same components of one argument."""

    def __init__(
        self, position: int, write: bool, stagger: Stagger, layout: ir.Layout, components: Region
    ) -> None:
        self.view = layout.shape, layout.strides, layout.dtype.itemsize
        self.position, self.write, self.stagger = position, write, stagger
        self.components = components  # from the argument's address
        self.spans: list[Span] = []
        self.is_certain = True  # whether every item makes it
        self.displaced: set[int] = set()  # axes along which it uses other items' cells
        self.scattered: set[int] = set()  # axes along which it may use any cell
        self.follows_items = True  # whether each index is the item's, give or take a few cells
        self.fills = False  # whether it writes every point of its spans


class _Index(NamedTuple):
    """One index of one load or store."""

    used: range
    reach: tuple[int, int] | None
    items: range


_known: WeakKeyDictionary[ir.Plan, dict[Layers, list[Access]]] = WeakKeyDictionary()


def accesses_of(entry: Entry, layers: Layers) -> list[Access]:
    assert entry.plan
    known = _known.get(entry.plan) or _known.setdefault(entry.plan, {})
    if (accesses := known.get(layers)) is None:
        accesses = known[layers] = _find(entry, entry.plan, layers)
    return accesses


def _find(entry: Entry, plan: ir.Plan, layers: Layers) -> list[Access]:
    """The spans of a single item show how far it reaches, whatever the kernel's guards."""
    extents, part, ndim = entry.lowered.extents, layers.part, len(layers.shape)
    count = len(plan.ranges) + 1  # off the diagonal, where `u[j, i]` would pass for `u[i, j]`
    middle = tuple(items[len(items) * n // count :][:1] for n, items in enumerate(plan.ranges, 1))
    of_all, of_one = (extents.evaluate(ranges, plan.layouts)[0] for ranges in (plan.ranges, middle))
    found: dict[object, Access] = {}
    indexed: defaultdict[Access, list[list[_Index]]] = defaultdict(list)
    for position, write, places in sorted(extents.accesses):
        layout = plan.layouts[position]
        assert layout
        if 0 in layout.strides or (stagger := stagger_of(part, layout.shape, layers.shape)) is None:
            continue
        box = [
            range(max(of_all[place][0], 0), min(of_all[place][1] + 1, size))
            for place, size in zip(places, layout.shape, strict=False)
        ]
        if all(box):
            components = _components(layout, box[ndim:], ndim)
            key = position, write, components
            access = found.setdefault(key, Access(position, write, stagger, layout, components))
            indexed[access].append(
                [
                    _index(layers, n, box[n], of_one[places[n]], plan.ranges, middle)
                    for n in range(ndim)
                ]
            )
    branches = branches_of(plan.program)
    reads = [indices for access, some in indexed.items() if not access.write for indices in some]
    for access, some in indexed.items():
        name = plan.program.parameters[access.position].name
        access.is_certain = name not in branches.stores if access.write else not branches.chooses
        for indices in some:
            _add(access, indices, layers, plan, reads)
        is_dense = all(abs(items.step) == 1 for items in plan.ranges)
        access.fills = is_dense and access.follows_items and access.is_certain
    return list(indexed)


def _index(
    layers: Layers, axis: int, used: range, span: Any, ranges: Ranges, middle: Ranges
) -> _Index:
    low, high, _ = span
    near = layers.part.axes[axis].width + 1
    if high - low > 2 * near:
        return _Index(used, ANYWHERE, used)
    if len(ranges) == len(layers.shape):
        items, own = ranges[axis], middle[axis][0]
        if own - near <= low and high <= own + near and (len(used) > 1 or len(items) == 1):
            ends = sorted((items[0], items[-1]))
            reach = max(own - low, 0), max(high - own, 0)
            return _Index(used, reach, range(ends[0], ends[1] + 1))
    return _Index(used, None, used)


def _add(
    access: Access, indices: list[_Index], layers: Layers, plan: ir.Plan, reads: list[list[_Index]]
) -> None:
    part, box = layers.part, []
    for n, (used, reach, items) in enumerate(indices):
        cells = part.cells[n]
        access.follows_items &= reach not in (None, ANYWHERE)
        if part.axes[n].divisible and not layers.is_at_a_wall(n, items, cells, 1 if reach else 2):
            if reach is ANYWHERE or (reach is None and len(plan.ranges) == len(indices)):
                access.scattered.add(n)
            elif reach and any(reach):
                access.displaced.add(n)
            if access.write:
                # A kernel over the whole array leaves out the cells whose neighbours it lacks.
                reaches = [r for read in reads if (r := read[n].reach) not in (None, ANYWHERE)]
                below, above = map(max, zip((0, 0), *reaches, strict=True))
                if reach is ANYWHERE or (
                    not access.is_certain and branches_of(plan.program).are_local
                ):
                    below = above = part.axes[n].width
                size = part.shape(access.stagger)[n]
                used = range(max(used.start, below), min(used.stop, size - above)) or used
        box.append(used if access.write else items)
    access.spans.append(Span(tuple(box), tuple(index.reach for index in indices)))


def _components(layout: ir.Layout, box: list[range], ndim: int) -> Region:
    offset = sum(r.start * step for r, step in zip(box, layout.strides[ndim:], strict=False))
    shape = (*layout.shape[:ndim], *map(len, box), *layout.shape[ndim + len(box) :])
    return offset, shape, layout.strides, layout.dtype.itemsize
