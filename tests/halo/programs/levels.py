"""Kernels between a fine grid and a coarse one, as in multigrid."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import lang
from aiogpu.halo import Grid
from tests.halo.programs import SIZE, whole_of
from tests.halo.programs.reads import refused, stale


@aiogpu.kernel
def interpolate(fine, coarse):
    i, j = lang.index()
    near = (i + 1) // 2
    fine[i, j] = 3 * coarse[near, (j + 1) // 2] + coarse[near + 1 - 2 * (i % 2), (j + 1) // 2]


@aiogpu.kernel
def between_vertices(fine, coarse):
    i, j = lang.index()
    fine[i, j] = coarse[(i + 1) // 2, (j + 1) // 2] + coarse[i // 2 + 1, (j + 1) // 2]


@aiogpu.kernel
def weigh(coarse, fine):
    i, j = lang.index()
    coarse[i, j] = fine[2 * i - 2, 2 * j - 1] + fine[2 * i, 2 * j - 1]


@aiogpu.kernel
def inject(coarse, fine):
    i, j = lang.index()
    coarse[i, j] = fine[2 * i - 1, 2 * j - 1]


@aiogpu.kernel
def inject_by_offsets(coarse, fine, ours, theirs):
    i, j = lang.index()
    coarse[i, j] = fine[2 * (i + ours) - theirs, 2 * j - 1]


def numbered(grid):
    return np.arange(float(np.prod(grid.shape))).reshape(grid.shape)


async def check_the_halo_of_the_other_level():
    for rows in (3, 4, 16) if SIZE == 1 else (1, 2, 4, 16):  # cells in a coarse part
        fine, coarse = (Grid((n * rows * SIZE, n * rows), parts=(SIZE, 1)) for n in (2, 1))
        c = np.pad(numbered(coarse) + 1, ((1, 1), (0, 0))).repeat(2, 0).repeat(2, 1)
        f = np.pad(numbered(fine) + 1, ((1, 1), (0, 0)))
        for kernel, grid, other, expected in (
            (interpolate, fine, coarse, 2 * c[2:-2] + c[1:-3] + c[3:-1]),
            (between_vertices, fine, coarse, c[2:-2] + c[3:-1]),
            (weigh, coarse, fine, f[:-2:2, ::2] + f[2::2, ::2]),
        ):
            new, old = grid.zeros(), await stale(other, numbered(other))
            with refused():
                await grid.step(kernel, new, old)
            if rows > 2:  # or else the last rank reads only beside its wall
                with refused():
                    kernel(new, old, ndrange=grid.owned)
            await other.update(old)
            await grid.step(kernel, new, old)
            assert_array_equal(await whole_of(grid, new), expected)
        await coarse.step(inject, new := coarse.zeros(), await stale(fine, numbered(fine)))
        assert_array_equal(await whole_of(coarse, new), f[1:-1:2, ::2])


async def check_levels_whose_parts_do_not_line_up():
    fine, coarse = (Grid((n * (3 * SIZE - 1), n * 3), parts=(SIZE, 1)) for n in (2, 1))
    new, old = coarse.zeros(), await fine.scatter(numbered(fine))
    if SIZE > 1:
        with pytest.raises(ValueError, match=r"do not line up along axis 0.*multiple"):
            await coarse.step(inject, new, old)
        with pytest.raises(ValueError, match="do not line up"):
            interpolate(old, new, ndrange=fine.owned)

    offsets = coarse.offset[0], fine.offset[0]

    @aiogpu.kernel
    def by_constants(coarse, fine):
        i, j = lang.index()
        coarse[i, j] = fine[2 * (i + offsets[0]) - offsets[1], 2 * j - 1]

    for kernel, given in ((inject_by_offsets, offsets), (by_constants, ())):
        await coarse.step(kernel, new := coarse.zeros(), old, *given)
        assert_array_equal(await whole_of(coarse, new), numbered(fine)[::2, ::2])
