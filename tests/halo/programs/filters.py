"""Solvers that use filters, `roll` and `pad` are right with their updates, and refused without."""

import warnings

import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose

import aiogpu
from aiogpu import xp
from aiogpu.halo import Grid
from aiogpu.scipy import ndimage, signal
from tests.halo.programs import whole_of
from tests.halo.programs.reads import refused
from tests.halo.programs.steps import HOST

warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental")  # as `signal` loads

CROSS = [[0, 1.0, 0], [1, -4, 1], [0, 1, 0]]


def diffused(steps, host=HOST):
    for _ in range(steps):
        host = host + 0.1 * scipy.ndimage.laplace(host, mode="wrap")
    return host


def by_fluxes(u):
    fluxes = [xp.roll(u, -1, axis) - u for axis in (0, 1)]
    return sum(flux - xp.roll(flux, 1, axis) for axis, flux in enumerate(fluxes))


def by_differences(u):
    step = xp.asarray([-1.0, 1.0])
    fluxes = [ndimage.correlate1d(u, step, axis, origin=-1) for axis in (0, 1)]
    return sum(ndimage.correlate1d(flux, step, axis) for axis, flux in enumerate(fluxes))


def by_padding(u):
    p = xp.pad(u, 1, "edge")
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


def by_shifts(u):
    return sum(ndimage.shift(u, by, order=1) - u for by in ((1, 0), (-1, 0), (0, 1), (0, -1)))


LAPLACIANS = [
    ndimage.laplace,
    lambda u: ndimage.convolve(u, xp.asarray(CROSS), output=xp.empty(u.shape)),
    lambda u: signal.convolve2d(u, xp.asarray(CROSS), "same"),
    lambda u: signal.fftconvolve(u, xp.asarray(CROSS), "same"),
    by_fluxes,
    by_differences,
    by_padding,
    by_shifts,
]


async def check_a_halo_lasts_for_as_many_passes_as_it_is_wide():
    for width in (1, 2):
        grid = Grid(HOST.shape, periodic=True, width=width)
        for laplacian in LAPLACIANS:
            u = await grid.scatter(HOST)
            for _ in range(2):
                await grid.update(u)
                for _ in range(width):
                    u = u + 0.1 * await aiogpu.launch(laplacian, u)
            assert_allclose(await whole_of(grid, u), diffused(2 * width), atol=1e-12)
            with refused():
                laplacian(u)


async def check_a_line_and_components():
    line, host = Grid(HOST.size, periodic=True), HOST.ravel()
    u = xp.convolve(await line.scatter(host), xp.ones(3), "same")
    assert_allclose(await whole_of(line, u), host + np.roll(host, 1) + np.roll(host, -1))
    with refused():
        xp.convolve(u, xp.ones(3), "same")
    grid = Grid(HOST.shape, periodic=True)
    f = await grid.scatter(np.stack([HOST, HOST], -1))
    for n, by in enumerate([(1, 0), (-1, 1)]):
        f[..., n] = xp.roll(f[..., n], by, (0, 1))
        assert_allclose((await whole_of(grid, f))[..., n], np.roll(HOST, by, (0, 1)))
    with refused():
        xp.roll(f[..., 1], 1, 1)


async def check_a_padded_interior_needs_an_update():
    grid = Grid(HOST.shape, periodic=True)
    u = xp.pad(grid.interior(await grid.scatter(HOST)), 1, "wrap")
    with refused():
        ndimage.laplace(u)
    await grid.update(u)
    assert_allclose(await whole_of(grid, u + 0.1 * ndimage.laplace(u)), diffused(1))


async def check_filters_in_a_step():
    def whole(box, new, old):
        new[box] = (old + 0.1 * ndimage.laplace(old))[box]

    def by_boxes(box, new, old):
        wider = tuple(slice(cells.start - 1, cells.stop + 1) for cells in box)
        new[box] = old[box] + 0.1 * ndimage.laplace(old[wider])[1:-1, 1:-1]

    grid = Grid(HOST.shape, periodic=True)
    for advance in (whole, by_boxes):
        old, new = await grid.scatter(HOST), grid.zeros()
        for n in range(5):
            await grid.step(advance, new, old, exchange=[new] * (n != 2))
            old, new = new, old
        assert_allclose(await whole_of(grid, old), diffused(5))


async def check_what_reaches_past_the_halo():
    grid = Grid(HOST.shape, width=(1, 0))
    u = await grid.scatter(HOST)
    for too_far in (
        lambda: ndimage.gaussian_filter(u, 1),
        lambda: ndimage.median_filter(u, size=(5, 1)),
        lambda: ndimage.correlate1d(u, xp.ones(3), 0, origin=1),
        lambda: ndimage.grey_opening(u, 3),
        lambda: ndimage.binary_dilation(u > 1, iterations=2, brute_force=True),
        lambda: ndimage.laplace(grid.interior(u)),
        lambda: signal.convolve2d(u, xp.ones((5, 1)), "same"),
        lambda: xp.roll(u, 2, 0),
        lambda: xp.roll(grid.interior(u), -1, 0),
    ):
        with pytest.raises(ValueError, match=r"(?s)along axis 0.*larger `width`.*lambda"):
            too_far()
    assert_allclose(await whole_of(grid, xp.roll(u, 3, 1)), np.roll(HOST, 3, 1))
    for sigma, more in (((0, 2), {}), (1, {"truncate": 1}), (2, {"radius": (1, 4)})):
        blurred = ndimage.gaussian_filter(u, sigma, mode="constant", **more)
        expected = scipy.ndimage.gaussian_filter(HOST, sigma, mode="constant", **more)
        assert_allclose(await whole_of(grid, blurred), expected)
