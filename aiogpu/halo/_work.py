"""Calls the kernel or the function of a step, and watches what it launches."""

import asyncio
import functools
from collections.abc import Sequence
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import aiogpu
from aiogpu._runtime.layouts import Region, overlap
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu._startup import runtime
from aiogpu.halo._fields import kind_of, stagger_of
from aiogpu.halo._footprints import Footprints, Sequel, Use
from aiogpu.halo._halos import GHOST, OWNED, RIM, Halos
from aiogpu.halo._launches import Planned, Queue, launch
from aiogpu.halo._naming import named_arrays
from aiogpu.halo._partition import Part, Ranges, as_box

UNSENT = 32
"""Beside a halo's flags: an earlier step wrote the field, and did not exchange it."""


class Workshop:
    """What a grid has learnt from its steps so far."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.footprints = Footprints(part)
        self.owned = functools.cache(part.owned)
        self.boxes: dict[aiogpu.Kernel, Ranges] = {}  # that kernels covered the last time
        self.in_one_piece: set[object] = set()  # the functions that cannot be run box by box
        # For each block of memory, what steps have written there since its last exchange.
        self.unsent: WeakKeyDictionary[Any, set[Region]] = WeakKeyDictionary()
        self.halos = Halos(part)
        self._shapes: set[tuple[int, ...]] = set()  # of fields
        # For each function, the names of the arrays in which its kernels have read neighbours.
        self.stencils: dict[object, set[object]] = {}

    def prepare(
        self, fn: Any, identity: object, args: Sequence[Any], group: Any, fields: Sequence[Any]
    ) -> "Work | None":
        if isinstance(identity, aiogpu.Kernel):
            kwargs = {}
            if isinstance(fn, functools.partial):
                fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords
            if isinstance(fn, MethodType):
                args = (fn.__self__, *args)
            return _KernelWork(self, identity, args, kwargs, group)
        if group is not None:
            raise TypeError("step() passes group= to a kernel: in a function, give it to each one")
        return None if fn is None else _FunctionWork(self, fn, identity, args, fields)

    def is_field(self, array: Any) -> bool:
        if (shape := array.shape) not in self._shapes:
            if stagger_of(self.part, shape, self.part.shape(self.part.centred)) is None:
                return False
            self._shapes.add(shape)
        return 0 not in array.strides

    def is_no_table(self, array: Any) -> bool:
        """In one dimension, a table may happen to be as long as a field."""
        return len(self.part.axes) > 1 or self.halos.knows(array)

    def is_stale(self, use: Use) -> bool:
        """Whether it reads a halo that lacks what a step has written."""
        if not use.access.reads_halo or use.block not in self.unsent:
            return False
        return any(overlap(use.region(), region) for region in self.unsent[use.block])

    def is_unsent(self, field: Any) -> bool:
        """The same for any part of a field."""
        if not self.unsent:
            return False
        (block,), view = runtime().backend.describe((field,))[2], self.halos.of(field).view
        return any(overlap(view, region) for region in self.unsent.get(block, ()))

    def note(self, work: "Work | None", fields: Sequence[Any]) -> None:
        """Call this when a step has computed, and has exchanged `fields`."""
        for use in work.written if work else ():
            if id(use.field) not in map(id, fields):
                self.unsent.setdefault(use.block, set()).add(use.region())
        if self.unsent and fields:
            described = runtime().backend.describe(tuple(fields))
            for (dtype, shape, strides, _), address, block in zip(*described, strict=True):
                if regions := self.unsent.pop(block, None):
                    sent = (address, shape, strides, dtype.itemsize)
                    if left := {region for region in regions if not overlap(region, sent)}:
                        self.unsent[block] = left


class Work:
    """The computation of one step."""

    box: Ranges
    written: list[Use]
    can_be_cut = True
    inputs: dict[object, tuple[Any, int]]
    """The fields whose halos it may read, by names that all ranks share, each with its flags."""
    grown: Sequence[Any] = ()
    """Fields that it has computed over a larger box, which brings their halos along."""
    may_read_halos = True
    is_a_guess = False
    """Whether it may well read none of `inputs`."""

    def compute(self, box: Ranges) -> None:
        raise NotImplementedError

    def compute_slabs(self, slabs: tuple[Ranges, ...], pack: Queue) -> None:
        for box in slabs:
            self.compute(box)
        launch("pack_halos", "launch", pack)


class _KernelWork(Work):
    def __init__(
        self, shop: Workshop, kernel: aiogpu.Kernel, args: Any, kwargs: Any, group: Any
    ) -> None:
        self.box = shop.boxes.get(kernel, shop.part.cells)
        planned = Planned(kernel, args, self.box, group, kwargs)
        described = planned.leaves, planned.addresses, planned.blocks
        uses = shop.footprints.uses(kernel.__name__, planned.plan, *described)
        self.written = [use for use in uses if use.access.write]
        box = shop.owned(self.written[0].access.stagger) if self.written else shop.part.cells
        if box != self.box:
            self.box = shop.boxes[kernel] = box
            planned = Planned(kernel, args, box, group, kwargs)
        self._launch = planned
        self.inputs = {}
        for use in uses:
            if use.access.reads_halo and (use.access.is_near or shop.is_no_table(use.field)):
                flags = shop.halos.of(use.field).written | UNSENT * shop.is_stale(use)
                self.inputs[use.access.position] = use.field, flags
        self.may_read_halos = bool(self.inputs)

    def compute(self, box: Ranges) -> None:
        if box is self.box:
            self._launch.queue()
        else:
            self._launch.queue_pieces((box,))

    def compute_slabs(self, slabs: tuple[Ranges, ...], pack: Queue) -> None:
        self._launch.queue_pieces(slabs, pack)


class _FunctionWork(Work):
    def __init__(
        self, shop: Workshop, fn: Any, identity: object, args: Any, fields: Sequence[Any]
    ) -> None:
        self._shop, self._fn, self._identity, self._args = shop, fn, identity, args
        self.written = []
        self.grown: list[Any] = []
        self._sequel: Sequel
        part = shop.part
        self.box = shop.owned(kind_of(part, fields[0]).stagger) if fields else part.cells
        self.can_be_cut = identity not in shop.in_one_piece
        self._seen: set[object] = set()  # the blocks that its kernels have used
        self._named = named_arrays(fn, args)
        self.inputs = {}
        # Until it has launched a kernel, it may read the neighbours in any field that it names.
        if (stencils := shop.stencils.get(identity)) is None:
            self.is_a_guess = True
            stencils = {name for name, array in self._named.items() if shop.is_no_table(array)}
        self._stencils = set(stencils)
        for name, array in self._named.items():
            if name in self._stencils and shop.is_field(array):
                flags = shop.halos.of(array).written | UNSENT * shop.is_unsent(array)
                self.inputs[name] = array, flags
            elif shop.is_field(array):  # other ranks may read it
                self.inputs[name] = array, shop.halos.peek(array) & ~RIM

    def compute(self, box: Ranges) -> None:
        self._sequel = sequel = Sequel(self._shop.part, box)
        token = KERNEL_OBSERVER.set(self._look)
        try:
            result = self._fn(as_box(box), *self._args)
        finally:
            KERNEL_OBSERVER.reset(token)
        if asyncio.iscoroutine(result):
            result.close()
            raise TypeError("step() takes a kernel or a plain function that launches kernels")
        if not sequel.can_be_cut:
            self._shop.in_one_piece.add(self._identity)
            if box != self.box:
                raise ValueError(_CHANGED)
        for use in sequel.uses:
            if use.access.write and not any(sequel.growth(use)):
                self.written.append(use)
            elif use.access.write and all(map(_covers, use.ranges, box)):
                self.grown.append(use.field)

    def _look(self, *launch: Any) -> None:
        shop = self._shop
        uses = shop.footprints.uses(*launch)
        self._sequel.add(uses)
        stencils = shop.stencils.setdefault(self._identity, set())
        for use in uses:
            if use.access.is_near and shop.is_stale(use):
                raise ValueError(_STALE.format(use.kernel))
            if use.access.write or use.block in self._seen or not any(self._sequel.need(use)):
                continue
            names = self._names_of(use) if use.access.is_near or shop.is_no_table(use.field) else []
            stencils.update(names)
            is_behind = shop.halos.peek(use.field) & (OWNED | GHOST) == OWNED
            may_differ = is_behind and use.access.is_near and use.access.reads_halo
            if may_differ and self._stencils.isdisjoint(names):
                raise ValueError(_STALE.format(use.kernel))
        self._seen.update([use.block for use in uses if use.access.write or any(use.access.reach)])

    def _names_of(self, use: Use) -> list[object]:
        if names := [name for name, array in self._named.items() if array is use.field]:
            return names
        blocks = runtime().backend.describe(tuple(self._named.values()))[2]  # it may be a view
        return [name for name, block in zip(self._named, blocks, strict=True) if block is use.block]


def _covers(items: range, box: range) -> bool:
    return items.step == 1 and items.start <= box.start and items.stop >= box.stop


_STALE = (
    "kernel {} reads the neighbours in a field whose halo is older than its cells: add the field "
    "to exchange= of the step that writes it, or call grid.update(field) after changing it"
)
_CHANGED = (
    "this step's function overwrites a field whose neighbours it has read, which it did not do in "
    "its first step: use a second function for that, or a step for each kernel"
)
