"""Hears of each use of a field, and refuses a read of a halo that is out of date."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from aiogpu._compiler.ir import Plan
from aiogpu._runtime import watchers
from aiogpu._runtime.blocks import Block, Reach, Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.footprints import uses_of
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu._runtime.unseen import has_escaped
from aiogpu._startup import runtime
from aiogpu.halo._accesses import accesses_of
from aiogpu.halo._branches import Stray, branches_of, checked
from aiogpu.halo._layers import RIM, UNKNOWN, Growth, Layers
from aiogpu.halo._levels import Level, refuse_misaligned
from aiogpu.halo._partition import Ranges
from aiogpu.halo._planes import Effect, Planes, Temporary, planes_of, temporary_of
from aiogpu.halo._refusals import LIBRARIES, refusal
from aiogpu.halo._shares import Share, among, block_of

Touch: TypeAlias = tuple[Any, Effect]
"""A block whose watcher is a `Halo`, and what an operation does to it."""
Field: TypeAlias = tuple[Any, int]
"""A block whose watcher is a `Halo`, and the lowest bit of each of a field's planes."""
_Stale: TypeAlias = "list[tuple[Halo, Effect]]"
"""Reads that pass layers which are out of date on to their result."""

_new = tuple.__new__
_ON_THE_WAY = ("aiogpu._api.launch.", "aiogpu._cpu.", "aiogpu._cuda.", "aiogpu._runtime.")


class Halo(NamedTuple):
    """A block's watcher: the flags and the layers that are out of date, for each of its planes."""

    planes: Planes
    state: int

    def hear(self, uses: Sequence[Use], reach: Reach) -> None:
        if (listener := KERNEL_OBSERVER.get()) is not None:
            return listener.hear(uses, reach)
        for _, region, write in uses:
            if region or write or reach:  # as most are not
                return _OUTSIDE.hear(uses, reach)

    def launching(self, name: str, entry: Entry, addresses: Any, blocks: Any) -> Any:
        return _OUTSIDE.launching(name, entry, addresses, blocks)

    def heir(self, uses: Sequence[Use]) -> Callable[[Any], Any]:
        layers, stale, share = self.planes.layers, [], among(uses)
        # `2 * f[0]` is no field, even if its components happen to give it the shape of one.
        has_all_cells, reads_a_field = share is not None, False
        for block, region, write in uses:
            halo = halo_of(block)
            if halo and not write and halo.planes.layers is layers:
                for effect in halo.planes.of_array(inside(block, region), False, None, ()):
                    if halo.state & effect.carries and halo.state > UNKNOWN:
                        stale.append((halo, effect))
                    has_all_cells |= effect.has_all_cells
                    reads_a_field = True
        step: Any = KERNEL_OBSERVER.get()
        if has_all_cells and not share and (step is None or step.is_first):
            share = Share(layers)
        return functools.partial(_inherit, layers, stale, share, has_all_cells or not reads_a_field)


def put(block: Any, state: int) -> None:
    block.watcher = _new(Halo, (block.watcher[0], state))


def field_of(layers: Layers, array: Any, state: int = UNKNOWN) -> Field:
    """Watch an array. `state` is for a field that the grid has not met before."""
    return _watch(layers, *view_of(array), state)


def adopt(layers: Layers, array: Any, key: object) -> bool:
    """Watch the user's array. In one dimension, a table may happen to be as long as a field."""
    if not (array.ndim == len(layers.shape) and layers.fits(array.shape)):
        return False
    if array.ndim == 1 and type(key) not in (slice, tuple):
        return False
    halo = halo_of(view_of(array)[0])
    if halo and (array.base is None or halo.planes.layers is not layers):
        return True
    frame = sys._getframe(1)
    while frame.f_back and is_from(frame, _ON_THE_WAY):
        frame = frame.f_back
    if not is_from(frame, LIBRARIES):
        field_of(layers, array)
    return True


def meet(layers: Layers, array: Any, is_staggered: bool) -> None:
    """The user has asked where a field's points are, and may go on to write just those."""
    block, _ = field_of(layers, array)
    if is_staggered:
        block.watcher = Halo(block.watcher.planes.with_faces(), block.watcher.state)


def is_watched(array: Any) -> bool:
    return block_of(array).watcher is not None


def flags_of(field: Field) -> int:
    """For all of its components together."""
    block, ones = field
    planes, state = block.watcher
    if block.is_shared() or has_escaped(block):
        state |= (RIM | planes.layers.all) * ones
    return planes.joined(state & (ones << planes.layers.size) - ones) if state else 0


def clear(field: Field, flags: int = -1) -> None:
    block, ones = field
    planes, state = block.watcher
    if state:
        put(block, state & ~((flags & (1 << planes.layers.size) - 1) * ones))


def read_of(array: Any) -> tuple[Halo, list[Effect], Ranges]:
    """What a read of a watched array meets, and the cells or the step's box that it is for."""
    block, view = view_of(array)
    listener: Any = KERNEL_OBSERVER.get() or _OUTSIDE
    planes = block.watcher.planes
    frame = listener.frame if listener.layers is planes.layers else None
    effects = planes.of_array(inside(block, view), False, frame, ())
    return block.watcher, effects, frame or planes.layers.part.cells


class Listener:
    """Works out what an operation does to fields. This one is for those outside any step."""

    layers: Layers | None = None
    frame: Ranges | None = None
    is_first = False
    """Whether it is a task's first step, which alone pays for the checks of far reads and sums."""

    def hear(self, uses: Sequence[Use], reach: Reach) -> None:
        self.apply("", self._of_arrays(uses, reach))

    def launching(self, name: str, entry: Entry, addresses: Any, blocks: Any) -> Plan:
        assert entry.plan
        plan, touches = entry.plan, self.of_kernel(name, entry, addresses, blocks, addresses)
        if branches_of(plan.program).pick_a_plane:
            # A boundary condition needs no halo, and only the device can tell if this is one.
            for n, (block, effect) in enumerate(touches):
                access, (planes, state) = effect.access, block.watcher
                if effect.meets(state) and access and access.follows_items and access.displaced:
                    strays = frozenset(Stray(access.position, False, n) for n in access.displaced)
                    plan = checked(plan, planes.layers.part, strays, str(refusal(name, _STALE)))
                    touches[n] = block, effect._replace(needs=0)
        self.apply(name, touches)
        return plan

    def of_kernel(
        self, name: str, entry: Entry, addresses: Any, blocks: Any, values: Any = ()
    ) -> list[Touch]:
        """An argument that has the shape of a field is one from now on."""
        touches: list[Touch] = []
        seen = set()
        grids = [b.watcher.planes.layers for b in blocks if b is not None and b.watcher is not None]
        for layers in dict.fromkeys([self.layers, *grids] if self.layers else grids):
            frame = self.frame if layers is self.layers else None
            for access in accesses_of(entry, layers, values):
                block, address = blocks[access.position], addresses[access.position]
                if block.watcher is None or block.watcher.planes.layers is not layers:
                    # In one dimension, a table may happen to be as long as a field.
                    is_a_table = len(layers.shape) == 1 and not access.follows_items
                    if is_a_table or (block.watcher and (access.is_scaled or not frame)):
                        continue
                    block = _watch(layers, block, (address, *access.view), UNKNOWN)[0]
                planes, effect = block.watcher.planes.of_kernel(
                    access, address - block.start(), frame
                )
                _widen(block, planes, UNKNOWN)
                touches.append((block, effect))
                seen.add(access.position)
        if len(set(grids)) > 1:
            refuse_misaligned(name, entry, _levels(entry, blocks, set(grids)))
        # The others may be views of fields, such as their interiors.
        if others := [
            footprint for footprint in entry.footprints if footprint.position not in seen
        ]:
            touches += self._of_arrays(uses_of(others, addresses, blocks), ())
        if any(block and block.share for block in blocks):
            watchers.tell_shares(uses_of(entry.footprints, addresses, blocks))
        return touches

    def _of_arrays(self, uses: Sequence[Use], reach: Reach) -> list[Touch]:
        touches: list[Touch] = []
        for block, region, write in uses:
            if halo := halo_of(block):
                frame = self.frame if halo.planes.layers is self.layers else None
                is_written = (block, region, True) in uses
                far = () if is_written else reach
                for effect in halo.planes.of_array(inside(block, region), write, frame, far):
                    if effect.needs and is_written and not reach:  # each point reads only itself
                        effect = effect._replace(needs=0)
                    touches.append((block, effect))
        if len(touches) > 1:
            return [(block, _shifted(block, effect, touches)) for block, effect in touches]
        return touches

    def apply(self, kernel: str, touches: list[Touch]) -> None:
        stale = []
        for block, effect in touches:
            if not effect.write:
                if effect.needs:
                    self.check(kernel, block, effect)
                if block.watcher.state & effect.carries:
                    stale.append((block.watcher, effect))
        for block, effect in touches:
            if effect.clears:
                put(block, block.watcher.state & ~effect.clears)
        for block, effect in touches:
            if effect.write:
                planes, state = block.watcher
                if stale and (carried := _carried(planes.layers, stale, effect.growth)):
                    carried = planes.layers.as_ghosts(carried) if effect.is_ghostly else carried
                    state |= (carried | RIM) * effect.ones
                put(block, state | effect.sets)

    def check(self, kernel: str, block: Any, read: Effect) -> None:
        if read.meets(block.watcher.state):
            raise refusal(kernel, _STALE)
        if self.frame is None and block.is_shared():
            raise refusal(kernel, _SHARED)


_OUTSIDE = Listener()

_STALE = (
    "a field whose halo is older than its cells: call `await grid.update(field)` after changing "
    "it, or add it to exchange= of the step that writes it"
)
_SHARED = (
    "a field that another library may have written through its view: read them in a grid.step, "
    "or drop the view and call `await grid.update(field)`"
)


def _levels(entry: Entry, blocks: Any, grids: set[Layers]) -> frozenset[Level]:
    """An index that depends on an argument has no rate here, since that may be an offset."""
    return frozenset(
        (layers.part.axes, rates)
        for layers in grids
        for access in accesses_of(entry, layers)
        if (halo := halo_of(blocks[access.position])) and halo.planes.layers is layers
        for rates in access.rates
    )


def halo_of(block: Block) -> Halo | None:
    return block.watcher  # type: ignore[return-value]


def view_of(array: Any) -> tuple[Any, Region]:
    ((dtype, shape, strides, _),), (address,), (block,) = runtime().backend.describe((array,))
    return block, (address, shape, strides, dtype.itemsize)


def inside(block: Block, region: Region | None) -> Region | None:
    return region and (region[0] - block.start(), region[1], region[2], region[3])


def _watch(layers: Layers, block: Any, view: Region, state: int) -> Field:
    if block.size < 0:
        block = _borrowed(view)
    if block.watcher is None or block.watcher.planes.layers is not layers:
        watchers.watch(block, _new(Halo, (planes_of(layers, (), False), 0)))
    planes, ones = block.watcher.planes.with_view((view[0] - block.start(), *view[1:]))
    _widen(block, planes, state)
    return block, ones


def _widen(block: Any, planes: Planes, state: int) -> None:
    """`state` is for those planes that are new."""
    known, before = block.watcher
    if planes is not known:
        block.watcher = _new(Halo, (planes, before | state * (planes.ones - known.ones)))


class _Borrowed(Block):
    """Stands for a field in another library's memory, whose own block has no bounds."""

    def __init__(self, view: Region) -> None:
        self.ptr = view[0]

    def is_shared(self) -> bool:
        return True


_borrowed = functools.lru_cache(256)(_Borrowed)


def _carried(layers: Layers, stale: _Stale, growth: Growth) -> int:
    carried = 0
    for (planes, state), read in stale:
        if planes.layers is layers:
            carried |= planes.carried(state, read, growth)
    return carried


def _inherit(
    layers: Layers, stale: _Stale, share: Share | None, may_be_a_field: bool, result: Any
) -> Any:
    backend = runtime().backend
    for array in result if type(result) in (tuple, list) else (result,):
        if backend.has_a_shape(array):
            block, view = view_of(array)
            if block.watcher is not None or array.nbytes != block.size:
                continue
            if share:
                share.put_on(block)
            if may_be_a_field and layers.fits(array.shape):
                growth = layers.growth(tuple(map(range, array.shape))) if stale else ()
                _watch(layers, block, view, UNKNOWN | _carried(layers, stale, growth))
            elif stale and layers.spans_the_cells(array.shape):
                ends = ((layers.depth,) * 2,) * len(layers.shape)
                if state := _carried(layers, stale, ends):
                    watch_a_temporary(layers, state, array)
    return result


def watch_a_temporary(layers: Layers, state: int, array: Any) -> Any:
    block, view = view_of(array)
    watchers.watch(block, _new(Halo, (temporary_of(layers, inside(block, view)), state)))
    return array


def _shifted(block: Any, read: Effect, touches: list[Touch]) -> Effect:
    """A view also reads neighbours if it lies a few cells from the output, or from another view."""
    needs = 0
    for other_block, other in touches if not read.write else ():
        if type(planes := block.watcher.planes) is Temporary:
            if other.write and other_block.watcher.planes.layers is planes.layers:
                pairs = zip(read.growth, other.growth, strict=True)  # what lands on owned cells
                needs |= read.carries & planes.layers.within(
                    (a - c, b - d) for (a, b), (c, d) in pairs
                )
        elif other.box != read.box and (other.write or other_block is block):
            for ours, theirs, sides in zip(read.box, other.box, read.sides, strict=False):
                shift = ours.start - theirs.start
                if len(ours) == len(theirs) > abs(shift) > 0:
                    side, opposite = sides[shift > 0], sides[shift < 0]
                    if other.write:
                        needs |= side & ~(side << abs(shift))
                    # Of two views either may be the shifted one, so one sound side will do.
                    elif block.watcher.state & (opposite & -opposite) * read.ones:
                        needs |= side & -side
    return read._replace(needs=read.needs | needs * read.ones) if needs else read
