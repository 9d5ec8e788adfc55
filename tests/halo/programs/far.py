"""A step that uses cells beyond the halo is refused on any number of ranks, and no other is."""

import numpy as np
import pytest
import scipy.fft
from numpy.testing import assert_allclose

import aiogpu
from aiogpu import lang, xp
from aiogpu.halo import Grid
from aiogpu.scipy import fft, ndimage
from tests.halo.programs import whole_of
from tests.halo.programs.steps import HOST


@aiogpu.kernel
def integrate(new, old):
    i, j = lang.index()
    total = 0.0
    for k in range(1, i + 1):
        total += old[k, j]
    new[i, j] = total


@aiogpu.kernel
def subtract_a_row(new, old):
    i, j = lang.index()
    new[i, j] = old[i, j] - old[1, j]


@aiogpu.kernel
def mirror(new, old):
    i, j = lang.index()
    new[i, j] = old[len(old) - 1 - i, j]


@aiogpu.kernel
def clamp(new, old):
    i, j = lang.index()
    new[i, j] = old[max(i - 2, 0), j]


@aiogpu.kernel
def advect(new, old, cells):
    i, j = lang.index()
    new[i, j] = old[min(max(i - int(cells[i, j]), 0), len(old) - 1), j]


@aiogpu.kernel
def one_sided(new, old, x0):
    i, j = lang.index()
    if i + x0 == 0:
        new[i, j] = old[i + 3, j] - old[1, j]
    else:
        new[i, j] = old[i, j] - old[i - 1, j]


@aiogpu.kernel
def look_up(new, table, x0, y0):
    i, j = lang.index()
    new[i, j] = table[j + y0, i + x0]


def too_far():
    return pytest.raises(aiogpu.KernelError, match=r"farther than the halo.*`width`")


async def check_kernels_that_read_far_cells():
    grid = Grid(HOST.shape)
    new, old = grid.zeros(), await grid.scatter(HOST)
    for kernel in (integrate, subtract_a_row, mirror, clamp):
        with too_far():
            await grid.step(kernel, new, old, exchange=[new])
        with too_far():
            await grid.step(lambda box, kernel=kernel: kernel(new, old, ndrange=box))
    with too_far():
        await grid.step(advect, new, old, grid.zeros() + 2)
    bare = Grid(HOST.shape, width=0)
    with too_far():
        await bare.step(clamp, bare.zeros(), await bare.scatter(HOST))


async def check_kernels_that_stay_near():
    grid = Grid(HOST.shape)
    new, old = grid.zeros(), await grid.scatter(HOST)
    await grid.step(advect, new, old, grid.zeros() + 1)
    assert_allclose((await whole_of(grid, new))[1:], HOST[:-1])
    await grid.step(one_sided, new, old, grid.offset[0])
    assert_allclose(await whole_of(grid, new), [HOST[3] - HOST[0], *np.diff(HOST, axis=0)])


async def check_far_cells_that_no_cut_takes_away():
    grid = Grid(HOST.shape, parts=(1, None))
    await grid.step(integrate, new := grid.zeros(), await grid.scatter(HOST))
    assert_allclose(await whole_of(grid, new), HOST.cumsum(0))
    bare, table = Grid((20, 20), width=0), HOST[:20]
    await bare.step(look_up, new := bare.zeros(), xp.asarray(table), *bare.offset)
    assert_allclose(await whole_of(bare, new), table.T)


async def check_array_code_that_reverses_its_box():
    def reverse(box, new, old):
        new[box] = 2 * old[box][::-1]

    grid, whole = Grid(HOST.shape), Grid(HOST.shape, parts=(1, None))
    with pytest.raises(ValueError, match="reverses a field along axis 0"):
        await grid.step(reverse, grid.zeros(), await grid.scatter(HOST))
    await whole.step(reverse, new := whole.zeros(), await whole.scatter(HOST))
    assert_allclose(await whole_of(whole, new), 2 * HOST[::-1])


ALONG_THE_FIRST_AXIS = [
    lambda xp, fft, u: xp.cumsum(u * 9.81, axis=0),
    lambda xp, fft, u: u.cumsum(-2),
    lambda xp, fft, u: xp.sort(u, 0),
    lambda xp, fft, u: xp.roll(2 * u, 1, 0),
    lambda xp, fft, u: u.argsort(axis=0),
    lambda xp, fft, u: xp.gradient(u, 0.5, axis=0),
    lambda xp, fft, u: xp.fft.fft(u, None, 0).real,
    lambda xp, fft, u: xp.fft.fftn(u, axes=(0,)).real,
    lambda xp, fft, u: fft.dct(u, 2, None, 0),
]


async def check_array_code_that_works_along_its_box():
    grid, whole = Grid(HOST.shape), Grid(HOST.shape, periodic=True, parts=(1, None))
    for along in ALONG_THE_FIRST_AXIS:

        def work(box, new, old, along=along):
            new[box] = along(xp, fft, old[box])

        with pytest.raises(ValueError, match="along axis 0, of which another rank"):
            await grid.step(work, grid.zeros(), await grid.scatter(HOST))
        old, new = await whole.scatter(HOST), whole.zeros()
        for _ in range(3):
            await whole.step(work, new, old, exchange=[new])
        assert_allclose(await whole_of(whole, new), along(np, scipy.fft, HOST), atol=1e-9)


async def check_array_code_that_works_along_other_lines():
    def work(box, new, old):
        weights = xp.arange(3.0).cumsum()
        new[box] = (old[box][..., None] * weights).cumsum(-1)[..., -1] + xp.gradient(old)[0][box]

    def transform(box, new, old):
        new[box] = xp.fft.fft2(old)[box].real

    def smooth(box, new, old):
        new[box] = ndimage.uniform_filter(2 * old[box])

    grid = Grid(HOST.shape, periodic=True)
    await grid.step(work, new := grid.zeros(), old := await grid.scatter(HOST))
    slope = (np.roll(HOST, -1, 0) - np.roll(HOST, 1, 0)) / 2
    assert_allclose(await whole_of(grid, new), 4 * HOST + slope)
    with pytest.raises(ValueError, match="calls fft2"):
        await grid.step(transform, new, old)
    with pytest.raises(ValueError, match=r"calls uniform_filter .* the whole field"):
        await grid.step(smooth, new, old)
