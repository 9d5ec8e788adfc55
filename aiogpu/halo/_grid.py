"""`halo.Grid`."""

import asyncio
import itertools
import json
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import aiogpu
from aiogpu import mpi
from aiogpu._mpi import requests
from aiogpu._mpi.world import communicator
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu.halo._exchange import Exchange
from aiogpu.halo._partition import Box, Partition, split

_TAGS = 32767  # the least that an MPI library may offer
_NOTE_BYTES = 1024
_ROWS = {"cuda": 16, "cpu": 1}  # a GPU reads this many cells at once, so a thinner slab is wasteful


class Grid:
    """A box of cells in 1 to 3 dimensions, split over the ranks of `comm`.

    A rank's arrays hold the cells that it owns, inside a halo `width` cells thick. All ranks must
    make the grid, and begin its awaited methods in the same order. Cancelling one of those on some
    ranks only leaves the others waiting. ::

        grid = Grid((512, 512, 512), periodic=True)
        old, new = await grid.scatter(initial), grid.zeros()
        for _ in range(steps):
            await grid.step(diffuse, new, old, dt, exchange=[new])
            old, new = new, old
        result = await grid.gather(old)
    """

    __module__ = "aiogpu.halo"

    shape: tuple[int, ...]
    """Of the whole grid."""
    local_shape: tuple[int, ...]
    """Of this rank's arrays, with their halos."""
    owned: Box
    """The local indices of the cells that this rank owns."""
    offset: tuple[int, ...]
    """What to add to a local index to get the global one."""

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        periodic: bool | Sequence[bool] = False,
        width: int | Sequence[int] = 1,
        comm: Any = None,
    ) -> None:
        self.shape = tuple(map(operator.index, np.atleast_1d(shape)))
        if not 1 <= len(self.shape) <= 3 or min(self.shape) < 1:
            raise ValueError(f"a grid has 1 to 3 axes of at least one cell, not {shape!r}")
        self.periodic = tuple(map(bool, self._per_axis("periodic", periodic)))
        self.width = tuple(map(operator.index, self._per_axis("width", width)))
        if min(self.width) < 0:
            raise ValueError(f"a halo cannot have width {width!r}")
        comm = communicator(comm)
        self.rank, self.size = mpi.rank(comm), mpi.size(comm)
        parts = split(self.shape, self.width, self.size)
        self._partition = partition = Partition(self.shape, self.periodic, self.width, parts)
        self.owned = partition.owned(self.rank)
        self.local_shape = tuple(axis.stop + axis.start for axis in self.owned)
        cells = zip(partition.cells(self.rank), self.owned, strict=True)
        self.offset = tuple(theirs.start - ours.start for theirs, ours in cells)

        self._comm = comm and comm.Dup()  # so that our messages cannot meet the user's
        if self._comm:
            weakref.finalize(self, self._comm.free)
        self._slabs, self._interior = partition.slabs(self.rank, _ROWS[aiogpu.backend()])
        self._exchange = Exchange(partition, self.rank, self._comm)
        self._tags = itertools.cycle(range(_TAGS))
        self._agreed: set[object] = set()

    def __repr__(self) -> str:
        parts = " x ".join(map(str, self._partition.parts))
        return f"<Grid {self.shape} in {parts} parts, rank {self.rank}>"

    def zeros(self, dtype: DTypeLike = float) -> Any:
        """This rank's part of a field, with its halos."""
        return aiogpu.xp.zeros(self.local_shape, dtype)

    def region(self, ranges: Any, within: Box | None = None) -> Box:
        """The local ranges of the cells in `ranges` that this rank owns, and that are in `within`.

        `ranges` has a range, a slice or an index for each axis, in global indices. A rank that
        owns none of them gets an empty box, over which a kernel launches nothing. ::

            add_source(field, t, ndrange=grid.region((100, slice(None)), within=box))
        """
        axes = ranges if isinstance(ranges, tuple | list) else (ranges,)
        if len(axes) != len(self.shape):
            raise ValueError(f"region() needs a range for each of the {len(self.shape)} axes")
        box = []
        for axis, (wanted, limit) in enumerate(zip(axes, within or self.owned, strict=True)):
            if not isinstance(wanted, range):
                wanted = range(self.shape[axis])[wanted]
                wanted = wanted if isinstance(wanted, range) else range(wanted, wanted + 1)
            if wanted.step != 1:
                raise ValueError(f"region() takes ranges of step 1, not {wanted}")
            ours, offset = self.owned[axis], self.offset[axis]
            start = max(wanted.start - offset, ours.start, limit.start)
            box.append(range(start, max(start, min(wanted.stop - offset, ours.stop, limit.stop))))
        return tuple(box) if all(box) else tuple(axis[:0] for axis in self.owned)

    async def update(self, *fields: Any) -> None:
        """Fill the fields' halos, edges and corners too, from the ranks that own those cells.

        Halos at an edge that is not periodic are left as they are.
        """
        await self._hide(fields, lambda box: None)

    async def step(
        self, fn: Callable[..., object], *args: Any, exchange: Iterable[Any] = ()
    ) -> None:
        """Compute every owned cell once, and update the halos of `exchange` meanwhile.

        `fn` is a kernel, or a function that is called as `fn(box, *args)` for each of several
        boxes of local ranges. Cells that other ranks need come first. It returns when the rest
        of the work is queued, which the task's later work follows.
        """
        if isinstance(exchange, aiogpu.xp.ndarray):
            raise TypeError("exchange= takes a list of fields: write exchange=[field]")

        def compute(box: Box) -> None:
            result = fn(*args, ndrange=box) if isinstance(fn, aiogpu.Kernel) else fn(box, *args)
            if asyncio.iscoroutine(result):
                result.close()
                raise TypeError("step() takes a kernel or a plain function that launches kernels")

        await self._hide(tuple(exchange), compute, fn)

    async def scatter(self, host: ArrayLike | None) -> Any:
        """Split rank 0's host array into a field, with its halos up to date.

        What the other ranks pass is ignored.
        """
        tag = next(self._tags)
        whole = np.asarray(host if self.rank == 0 else ())
        dtype = whole.dtype.newbyteorder("=")
        shape, code = await self._from_root([whole.shape, dtype.str], tag)
        if tuple(shape) != self.shape or np.dtype(code).kind not in "biufc":
            raise ValueError(
                f"scatter() needs numbers of shape {self.shape} on rank 0, "
                f"not {np.dtype(code)} of shape {tuple(shape)}"
            )
        if self.rank == 0:
            ours = whole[_slices(self._partition.cells(0))]
            for rank in range(1, self.size):
                part = np.ascontiguousarray(whole[_slices(self._partition.cells(rank))], dtype)
                await requests.send(self._comm, part, rank, tag)
        else:
            ours = np.empty(tuple(map(len, self.owned)), code)
            await requests.receive(self._comm, ours, 0, tag)
        field = self.zeros(code)
        await aiogpu.upload(ours, out=field[_slices(self.owned)])
        await self.update(field)
        return field

    async def gather(self, field: Any) -> NDArray[Any] | None:
        """The whole field without halos, as a host array on rank 0. The others get None."""
        tag = next(self._tags)
        await self._agree([field], True)
        ours = await aiogpu.download(field[_slices(self.owned)])
        if self.rank:
            await requests.send(self._comm, ours, 0, tag)
            return None
        if self.size == 1:
            return ours
        whole = np.empty(self.shape, ours.dtype)
        for rank in range(self.size):
            cells = self._partition.cells(rank)
            part = np.empty(tuple(map(len, cells)), ours.dtype) if rank else ours
            if rank:
                await requests.receive(self._comm, part, rank, tag)
            whole[_slices(cells)] = part
        return whole

    async def _hide(
        self,
        fields: Sequence[Any],
        compute: Callable[[Box], None],
        fn: object = None,
    ) -> None:
        refuse_in_a_graph("a grid's exchange")
        tag = next(self._tags)
        key = (_identity(fn), *(getattr(field, "dtype", None) for field in fields))
        first = key not in self._agreed
        await self._agree(fields, first)
        exchange = self._exchange
        if fields and exchange.needs_mpi:
            # The slabs go first, which costs little on a device that either part would fill.
            # The exchange then needs no kernel, so the interior cannot hold it up.
            for slab in self._slabs:
                compute(slab)
            parcels = exchange.pack(fields)
            delivery = asyncio.create_task(exchange.deliver(parcels, tag))
            try:
                if all(self._interior):
                    compute(self._interior)
            finally:
                await delivery  # also after an error, or the other ranks would hang, not raise
            exchange.unpack(fields, parcels)
        else:
            compute(self.owned)
            exchange.unpack(fields, exchange.pack(fields))
            await asyncio.sleep(0)
        if first:
            try:
                await aiogpu.synchronize()
            except aiogpu.KernelError as error:
                if "out of bounds" in str(error):
                    error.add_note(
                        f"A kernel can reach only as far as the halo, which is {self.width} wide. "
                        "Give Grid a larger `width`"
                    )
                raise
            self._agreed.add(key)

    async def _agree(self, fields: Sequence[Any], with_others: bool) -> None:
        """Check the fields. Asking the other ranks takes a round trip, so steps do it once."""
        problem: Exception | None = None
        for field in fields:
            if not isinstance(field, aiogpu.xp.ndarray):
                problem = TypeError(f"a field is a device array, not a {type(field).__name__}")
            elif field.shape != self.local_shape:
                problem = ValueError(
                    f"a field on rank {self.rank} needs shape {self.local_shape}, not {field.shape}"
                )
        if with_others and self.size > 1:
            culprit = await mpi.allreduce(self.rank if problem else -1, "max", comm=self._comm)
            if culprit >= 0:
                problem = problem or ValueError(
                    f"a field on rank {culprit} has the wrong shape or type"
                )
        if problem:
            raise type(problem)(f"{problem}: make fields with grid.zeros() or grid.scatter()")

    async def _from_root(self, value: Any, tag: int) -> Any:
        note = np.frombuffer(json.dumps(value).ljust(_NOTE_BYTES).encode(), np.uint8).copy()
        if self.rank:
            await requests.receive(self._comm, note, 0, tag)
        for rank in range(1, self.size) if self.rank == 0 else ():
            await requests.send(self._comm, note, rank, tag)
        return json.loads(note.tobytes())

    def _per_axis(self, name: str, value: Any) -> list[Any]:
        values = list(value) if np.ndim(value) else [value] * len(self.shape)
        if len(values) != len(self.shape):
            raise ValueError(f"{name} takes one value, or one for each axis, not {value!r}")
        return values


def _identity(fn: object) -> object:
    """The same for each of the closures or partials that a loop may make."""
    fn = getattr(fn, "func", fn)
    return fn if isinstance(fn, aiogpu.Kernel) else getattr(fn, "__code__", type(fn))


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)
