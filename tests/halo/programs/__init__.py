"""Checks that every rank runs, on any number of ranks. Each compares with NumPy."""

import numpy as np
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import mpi

RANK, SIZE = mpi.rank(), mpi.size()
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
LAST = SIZE - 1


def padded(whole, grid, walls=None):
    """The whole grid with its halos, where ghost cells that have no condition are zeros."""
    for axis, (width, periodic) in enumerate(zip(grid.width, grid.periodic, strict=True)):
        staggered = whole.shape[axis] > grid.shape[axis]
        ends = []
        for side in (0, 1):
            wall = walls.get((axis, side)) if isinstance(walls, dict) else walls
            pad = [(width, width) if n == axis else (0, 0) for n in range(whole.ndim)]
            if periodic or wall == "mirror":
                mode = "wrap" if periodic else "reflect" if staggered else "symmetric"
                wide = np.pad(whole, pad, mode)
            else:
                wide = np.pad(whole, pad, constant_values=wall or 0)
            ends.append(np.split(wide, [width, width + whole.shape[axis]], axis)[2 * side])
        whole = np.concatenate([ends[0], whole, ends[1]], axis)
    return whole


async def assert_part_of(grid, field, wide):
    """`wide` is the whole grid with its halos."""
    starts = np.add(grid.offset, grid.width)
    ours = wide[tuple(map(slice, starts, starts + field.shape[: len(starts)]))]
    assert_array_equal(await aiogpu.download(field), ours, err_msg=f"{grid}, {grid.width} wide")


async def whole_of(grid, field):
    """On every rank."""
    return await mpi.broadcast(await grid.gather(field), comm=grid.comm)
