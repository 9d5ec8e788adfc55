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
from aiogpu.halo._fields import kind_of
from aiogpu.halo._footprints import Footprints, Sequel, Use
from aiogpu.halo._launches import Planned
from aiogpu.halo._partition import Part, Ranges, as_box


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
        self.unfilled: set[int] = set()  # the ids of the new fields that have had no exchange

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

    def is_stale(self, use: Use) -> bool:
        """Whether it reads a halo that lacks what a step has written."""
        if not self.unsent or use.access.write or not any(use.access.reach):
            return False
        return any(overlap(use.region(), region) for region in self.unsent.get(use.block, ()))

    def note(self, work: "Work | None", fields: Sequence[Any]) -> None:
        """Call this when a step has computed, and has exchanged `fields`."""
        for use in work.written if work else ():
            if id(use.field) not in map(id, fields):
                self.unsent.setdefault(use.block, set()).add(use.region())
        if self.unfilled:
            self.unfilled.difference_update(map(id, fields))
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
    stale: Sequence[Any] = ()
    """Fields whose halos must be updated first."""
    unfilled: Sequence[Any] = ()
    """New fields whose halos must first get the other ranks' cells."""

    def compute(self, *boxes: Ranges) -> None:
        raise NotImplementedError


class _KernelWork(Work):
    def __init__(
        self, shop: Workshop, kernel: aiogpu.Kernel, args: Any, kwargs: Any, group: Any
    ) -> None:
        self.box = shop.boxes.get(kernel, shop.part.cells)
        launch = Planned(kernel, args, self.box, group, kwargs)
        described = launch.leaves, launch.addresses, launch.blocks
        uses = shop.footprints.uses(kernel.__name__, launch.plan, *described)
        self.written = [use for use in uses if use.access.write]
        box = shop.owned(self.written[0].access.stagger) if self.written else shop.part.cells
        if box != self.box:
            self.box = shop.boxes[kernel] = box
            launch = Planned(kernel, args, box, group, kwargs)
        self._launch = launch
        if shop.unsent:
            self.stale = [use.field for use in uses if shop.is_stale(use)]
        if shop.unfilled:
            self.unfilled = [
                use.field
                for use in uses
                if id(use.field) in shop.unfilled and any(use.access.reach) and not use.access.write
            ]

    def compute(self, *boxes: Ranges) -> None:
        if boxes[0] is self.box:
            self._launch.queue()
        else:
            self._launch.queue_pieces(boxes)


class _FunctionWork(Work):
    def __init__(
        self, shop: Workshop, fn: Any, identity: object, args: Any, fields: Sequence[Any]
    ) -> None:
        self._shop, self._fn, self._identity, self._args = shop, fn, identity, args
        self.written = []
        self._sequel: Sequel
        part = shop.part
        self.box = shop.owned(kind_of(part, fields[0]).stagger) if fields else part.cells
        self.can_be_cut = identity not in shop.in_one_piece

    def compute(self, *boxes: Ranges) -> None:
        for box in boxes:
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
            # What is computed over a larger box brings its halo along.
            self.written += [u for u in sequel.uses if u.access.write and not any(sequel.growth(u))]

    def _look(self, *launch: Any) -> None:
        uses = self._shop.footprints.uses(*launch)
        self._sequel.add(uses)
        for use in uses:
            if use.access.is_near and self._shop.is_stale(use):
                raise ValueError(_STALE.format(use.kernel))


_STALE = (
    "kernel {} reads the neighbours in a field whose halo is older than its cells: add the field "
    "to exchange= of the step that writes it, or call grid.update(field) first"
)
_CHANGED = (
    "this step's function overwrites a field whose neighbours it has read, which it did not do in "
    "its first step: use a second function for that, or a step for each kernel"
)
