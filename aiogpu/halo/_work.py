"""Calls the kernel or the function of a step, and watches what it launches."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import aiogpu
from aiogpu._runtime.layouts import Region, overlap
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu._startup import runtime
from aiogpu.halo._fields import kind_of
from aiogpu.halo._footprints import Footprints, Sequel, Use
from aiogpu.halo._partition import Part, Ranges, as_box


class Workshop:
    """What a grid has learnt from its steps so far."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.footprints = Footprints(part)
        self.in_one_piece: set[object] = set()  # the functions that cannot be run box by box
        # For each block of memory, what steps have written there since its last exchange.
        self._unsent: WeakKeyDictionary[Any, set[Region]] = WeakKeyDictionary()

    def prepare(
        self, fn: Any, identity: object, args: Sequence[Any], group: Any, fields: Sequence[Any]
    ) -> "Work | None":
        if isinstance(fn, aiogpu.Kernel):
            return _KernelWork(self, fn, args, group)
        if group is not None:
            raise TypeError("step() passes group= to a kernel: in a function, give it to each one")
        return None if fn is None else _FunctionWork(self, fn, identity, args, fields)

    def is_stale(self, use: Use) -> bool:
        """Whether it reads a halo that lacks what a step has written."""
        if not self._unsent or use.access.write or not any(use.access.reach):
            return False
        return any(overlap(use.region(), region) for region in self._unsent.get(use.block, ()))

    def note(self, work: "Work | None", fields: Sequence[Any]) -> None:
        """Call this when a step has computed, and has exchanged `fields`."""
        exchanged = set(map(id, fields))
        for use in work.written if work else ():
            if id(use.field) not in exchanged:
                self._unsent.setdefault(use.block, set()).add(use.region())
        if self._unsent and fields:
            described = runtime().backend.describe(tuple(fields))
            for (dtype, shape, strides, _), address, block in zip(*described, strict=True):
                if regions := self._unsent.pop(block, None):
                    sent = (address, shape, strides, dtype.itemsize)
                    if left := {region for region in regions if not overlap(region, sent)}:
                        self._unsent[block] = left


class Work:
    """The computation of one step."""

    box: Ranges
    written: list[Use]
    can_be_cut = True
    stale: Sequence[Any] = ()
    """Fields whose halos must be updated first."""

    def compute(self, *boxes: Ranges) -> None:
        raise NotImplementedError


class _Seen(Exception):
    """Stops a launch that was made only for its footprint."""


class _KernelWork(Work):
    def __init__(self, shop: Workshop, kernel: aiogpu.Kernel, args: Any, group: Any) -> None:
        self._kernel, self._args, self._group = kernel, args, group
        uses: list[Use] = []

        def look(*launch: Any) -> None:
            uses.extend(shop.footprints.uses(*launch))
            raise _Seen

        with contextlib.suppress(_Seen):
            _watching(look, kernel, *args, ndrange=shop.part.cells, group=group)
        self.written = [use for use in uses if use.access.write]
        stagger = self.written[0].access.stagger if self.written else ()
        self.box = shop.part.owned(stagger) if any(stagger) else shop.part.cells
        self.stale = [use.field for use in uses if shop.is_stale(use)]

    def compute(self, *boxes: Ranges) -> None:
        for box in boxes:
            self._kernel(*self._args, ndrange=box, group=self._group)


class _FunctionWork(Work):
    def __init__(
        self, shop: Workshop, fn: Any, identity: object, args: Any, fields: Sequence[Any]
    ) -> None:
        self._shop, self._fn, self._identity, self._args = shop, fn, identity, args
        self.written = []
        self._sequel: Sequel
        part = shop.part
        self.box = part.owned(kind_of(part, fields[0]).stagger) if fields else part.cells
        self.can_be_cut = identity not in shop.in_one_piece

    def compute(self, *boxes: Ranges) -> None:
        for box in boxes:
            self._sequel = sequel = Sequel(self._shop.part, box)
            result = _watching(self._look, self._fn, as_box(box), *self._args)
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


def _watching(observer: Callable[..., None], fn: Any, /, *args: Any, **options: Any) -> Any:
    token = KERNEL_OBSERVER.set(observer)
    try:
        return fn(*args, **options)
    finally:
        KERNEL_OBSERVER.reset(token)
