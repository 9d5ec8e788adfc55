"""`halo.Grid`."""

import functools
import operator
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import aiogpu
from aiogpu import mpi  # noqa: F401  # which starts MPI
from aiogpu._mpi.meetings import team_of
from aiogpu._mpi.reductions import Reduction
from aiogpu._mpi.world import MPI, communicator
from aiogpu._runtime import filters, reductions, watchers
from aiogpu.halo import _boxes, _checkpoints, _fields, _filtering, _halos, _reducing, _walls, _whole
from aiogpu.halo._layers import layers_of
from aiogpu.halo._partition import Axis, Box, Stagger, as_box, split
from aiogpu.halo._shares import Share, refuse_reductions
from aiogpu.halo._stepping import Stepper

filters.listener, reductions.listener = _filtering.hear, _reducing.hear


class Grid:
    """A box of cells in 1 to 3 dimensions, split over the ranks of `comm`.

    A rank's arrays hold the cells that it owns, inside a halo `width` cells thick. A task calls the
    same awaited methods on every rank. Cancelling one of those on some ranks only may leave the
    others waiting. ::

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
    """Of this rank's arrays, with their halos, if they are not staggered."""
    owned: Box
    """The local slices of the cells that this rank owns: an index, or an `ndrange`."""
    offset: tuple[int, ...]
    """What to add to a local index to get the global one."""
    parts: tuple[int, ...]
    """The number of ranks along each axis."""
    coords: tuple[int, ...]
    """This rank's position among them."""
    comm: Any
    """The communicator in which `rank` and `neighbour` count. None without mpi4py."""

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        periodic: bool | Sequence[bool] | None = None,
        width: int | Sequence[int] = 1,
        parts: int | Sequence[int | None] | None = None,
        comm: Any = None,
    ) -> None:
        self.shape = tuple(map(operator.index, np.atleast_1d(shape)))
        if not 1 <= len(self.shape) <= 3 or min(self.shape) < 1:
            raise ValueError(f"a grid has 1 to 3 axes of at least one cell, not {shape!r}")
        self.comm = communicator(comm)
        if self.comm and self.comm.topology == MPI.CART and parts is None:
            dims, periods, _ = MPI.Cartcomm(self.comm).Get_topo()
            if len(dims) == len(self.shape):
                parts, periodic = dims, periods if periodic is None else periodic
        self.periodic = tuple(map(bool, self._per_axis("periodic", periodic)))
        self.width = tuple(map(operator.index, self._per_axis("width", width)))
        asked = [operator.index(n or 0) for n in self._per_axis("parts", parts)]
        if min(*self.width, *asked) < 0:
            raise ValueError(f"a grid cannot have width={width!r} and parts={parts!r}")
        whole = [
            not w and n <= 1 and any(self.width) for w, n in zip(self.width, asked, strict=True)
        ]
        self._team = team = team_of(comm)
        self.rank, self.size = team.rank, team.size
        self.parts = split(
            self.shape, self.width, self.size, tuple(map(max, asked, map(int, whole)))
        )
        divisible = map(operator.not_, whole)
        axes = tuple(map(Axis, self.shape, self.periodic, self.width, self.parts, divisible))
        splittable = frozenset(
            n
            for n, axis in enumerate(axes)
            if axis.divisible and asked[n] != 1 and axis.size >= 2 * max(axis.width, 1)
        )
        self._layers = layers_of(axes, self.rank, splittable)
        self._part = part = self._layers.part
        self.coords = part.coords
        self.owned = as_box(part.cells)
        self.local_shape = part.shape(part.centred)
        self.offset = _boxes.offset(part)
        self._stepper = Stepper(self._layers, team)
        watchers.add_adopter(self, functools.partial(_halos.adopt, self._layers))

    def __repr__(self) -> str:
        return f"<Grid {self.shape} in {' x '.join(map(str, self.parts))} parts, rank {self.rank}>"

    def neighbour(self, axis: int, side: int) -> int | None:
        """The rank below (side 0) or above (side 1) this one along an axis. None at a wall. ::

        await mpi.send(leaving, grid.neighbour(0, 1), comm=grid.comm)
        """
        return self._part.neighbour(*_walls.face(self._part, axis, side))

    def zeros(
        self,
        dtype: DTypeLike = float,
        *,
        stagger: int | Sequence[int] = 0,
        components: int | Sequence[int] = (),
    ) -> Any:
        """This rank's part of a field, with its halos.

        A staggered axis has one more point unless it is periodic, and its face `i` lies below
        cell `i`. Components are trailing axes. ::

            vx, populations = grid.zeros(stagger=(1, 0)), grid.zeros(components=9)
        """
        chosen = self._per_axis("stagger", stagger)
        if not all(extra in (0, 1) for extra in chosen):
            raise ValueError(f"stagger takes 0 or 1 for each axis, not {stagger!r}")
        extras = tuple(int(e and not wraps) for e, wraps in zip(chosen, self.periodic, strict=True))
        item = np.dtype(dtype)
        sizes = (*map(operator.index, np.atleast_1d(components)), *item.shape)
        field = _fields.zeros(self._part, _fields.Kind(item.base, extras, sizes))
        _halos.field_of(self._layers, field, state=0)
        return field

    def interior(self, field: Any) -> Any:
        """The view of the points that this rank owns.

        ::

            grid.interior(u)[...] = 1.0
        """
        self._stagger(field)
        return _fields.interior(self._part, field)

    def indices(self, field: Any = None) -> tuple[Any, ...]:
        """The global indices of the owned cells, or of a field's owned points.

        There is a device array for each axis, and they broadcast as those of `numpy.ogrid` do. ::

            i, j = grid.indices()
            grid.interior(u)[...] = xp.sin(i * dx) * xp.cos(j * dy)
            await grid.update(u)
        """
        points = self._part.points(self._stagger(field))
        share = Share(self._layers)
        return tuple(
            share.give(aiogpu.xp.arange(axis.start, axis.stop)).reshape(
                [-1 if a == n else 1 for a in range(len(points))]
            )
            for n, axis in enumerate(points)
        )

    def region(self, ranges: Any, within: Box | None = None, *, field: Any = None) -> Box:
        """The local slices of the cells in `ranges` that this rank owns, and that are in `within`.

        `ranges` has a range, a slice or an index for each axis, in global indices, or is `...`.
        They may have a step. With a `field`, they count its points. A rank that owns none of them
        gets an empty box, over which a kernel launches nothing. ::

            add_source(u, t, ndrange=grid.region((100, slice(None)), within=box))
        """
        return _boxes.region(self._part, ranges, within, self._stagger(field))

    def boundary(
        self, axis: int, side: int, within: Box | None = None, *, field: Any = None
    ) -> Box:
        """The local slices of the ghost cells behind a wall. Empty on a rank that is not at it.

        Along the wall it spans the whole array, or else `within`. ::

            no_slip(vx, ndrange=grid.boundary(1, 0, field=vx))
        """
        face = _walls.face(self._part, axis, side)
        return _boxes.boundary(self._part, *face, within, self._stagger(field))

    async def update(self, *fields: Any, walls: _walls.Walls = None) -> None:
        """Fill the fields' halos, edges and corners too, from the ranks that own those cells.

        Ghost cells behind a wall get `walls`: a number, "mirror", or a dict of those by
        `(axis, side)`. Otherwise they keep what the rank beside them has put there. ::

            await grid.update(u, walls={(0, 0): 1.0, (0, 1): "mirror"})
        """
        await self._stepper.run(fields, walls)

    async def step(
        self,
        fn: Callable[..., object],
        *args: Any,
        exchange: Iterable[Any] = (),
        walls: _walls.Walls = None,
        group: int | tuple[int, ...] | None = None,
    ) -> None:
        """Compute every owned point once, and update the fields of `exchange` meanwhile.

        A kernel covers the points of the first field that it writes. A function is called as
        `fn(box, *args)`, for one or several boxes that cover those of the first field in
        `exchange`. It returns when the halos have arrived and the rest of the work is queued. ::

            await grid.step(diffuse, new, old, dt, exchange=[new], walls="mirror")
        """
        if isinstance(exchange, aiogpu.xp.ndarray):
            raise TypeError("exchange= takes a list of fields: write exchange=[field]")
        if not callable(fn):
            raise TypeError(f"step() takes a kernel or a function, not a {type(fn).__name__}")
        await self._stepper.run(tuple(exchange), walls, fn, args, group)

    async def scatter(self, host: ArrayLike | None) -> Any:
        """Split rank 0's host array into a field, with its halos up to date.

        Its shape says whether it is staggered or has components. What others pass is ignored. ::

            u = await grid.scatter(initial() if grid.rank == 0 else None)
        """
        await self.update(field := await _whole.scatter(self._team, self._part, host))
        return field

    def gather(self, field: Any) -> Coroutine[Any, Any, NDArray[Any] | None]:
        """The whole field as it is at the call, as a host array on rank 0. The others get None.

        A call that is cancelled still takes part. ::

            snapshot = asyncio.create_task(grid.gather(u))
        """
        return _whole.gather(self._team, self._part, field)

    def sum(self, field: Any) -> Coroutine[Any, Any, Any]:
        """The sum of all owned points and components, as a number on every rank.

        It adds in 64 bits. Like `max` and `min`, it also takes a field without its halos, such as
        its `interior` or `vx[1:-1, 1:-1]`, and still takes part if it is cancelled. ::

            mass = await grid.sum(density)
        """
        return self._reduce("sum", field)

    def max(self, field: Any) -> Coroutine[Any, Any, Any]:
        """The greatest value, or NaN if there is one, on every rank.

        ::

            converged = await grid.max(abs(new - old)) < 1e-9
        """
        return self._reduce("max", field)

    def min(self, field: Any) -> Coroutine[Any, Any, Any]:
        """The least value, or NaN if there is one, on every rank.

        ::

            assert await grid.min(density) > 0
        """
        return self._reduce("min", field)

    def save(self, path: str | os.PathLike[str], field: Any) -> Coroutine[Any, Any, None]:
        """Write the whole field, as it is at the call, to a .npy file that all ranks can reach.

        The old file stays until the new one is whole, also if this is cancelled or fails. Saves
        and loads of one file happen in the order of the calls. ::

            saving = asyncio.create_task(grid.save("u.npy", u))  # the steps go on
        """
        return _checkpoints.Save(self._team, self._part, path, field).start()

    def load(self, path: str | os.PathLike[str]) -> Coroutine[Any, Any, Any]:
        """A field from a .npy file of the whole grid, with its halos up to date.

        ::

            u = await grid.load("u.npy")
        """
        loading = _checkpoints.Load(self._team, self._part, path)

        async def load() -> Any:
            await self.update(field := await loading.field())
            return field

        return load()

    def _reduce(self, op: str, field: Any) -> Coroutine[Any, Any, Any]:
        try:
            refuse_reductions([field])
            if (owned := _fields.without_halos(self._part, field)) is None:
                owned = self.interior(field)
            if owned.dtype.kind not in ("biufc" if op == "sum" else "biuf"):
                raise TypeError(f"a field of {owned.dtype} has no {op}")
        except (TypeError, ValueError) as error:
            return Reduction(self._team, None, op, problem=error).result()
        wide = {"f": np.float64, "c": np.complex128}.get(owned.dtype.kind)
        ours = owned.sum(dtype=wide) if op == "sum" else getattr(owned, op)()
        return Reduction(self._team, ours, op).number()

    def _stagger(self, field: Any) -> Stagger:
        if field is None:
            return self._part.centred
        stagger = _fields.kind_of(self._part, field).stagger
        _halos.meet(self._layers, field, any(stagger))
        return stagger

    def _per_axis(self, name: str, value: Any) -> list[Any]:
        values = list(value) if np.ndim(value) else [value] * len(self.shape)
        if len(values) != len(self.shape):
            raise ValueError(f"{name} takes one value, or one for each axis, not {value!r}")
        return values
