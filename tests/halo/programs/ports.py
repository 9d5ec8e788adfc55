"""Solvers that compute in their halos are refused only once those have run out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu.halo import Grid
from tests.halo.programs import SIZE, whole_of
from tests.halo.programs.reads import refused, stale

HOST = np.random.default_rng(0).random((18, 12))


def laplace(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def diffuse(xp, u):
    u[1:-1, 1:-1] += laplace(u) / 8


def upwind(xp, u):
    u[1:] -= (u[1:] - u[:-1]) / 4


def upwind_by_roll(xp, u):
    u -= (u - xp.roll(u, 1, 0)) / 4


def fluxes_by_roll(xp, u):
    for axis in (0, 1):
        flux = xp.roll(u, -1, axis) - u
        u += (flux - xp.roll(flux, 1, axis)) / 8


def burgers(xp, u):
    flux = u[:, 1:-1] ** 2
    u[1:-1, 1:-1] -= (flux[2:] - flux[:-2]) / 8


def yee(xp, u):
    h = xp.zeros_like(u)
    h[:-1] += u[1:] - u[:-1]
    u[1:] += xp.diff(h, axis=0) / 8


def curl(xp, u):
    u += xp.gradient(xp.gradient(u)[0], axis=1)


async def check_array_code_lasts_as_long_as_its_halo():
    sweeps = [diffuse, upwind, upwind_by_roll, fluxes_by_roll, yee, curl]
    for width, sweep in [(1, burgers), (3, diffuse), *[(w, s) for w in (1, 2) for s in sweeps]]:
        grid = Grid(HOST.shape, periodic=True, width=width)
        u, host = await grid.scatter(HOST), np.pad(HOST, 4, "wrap")
        for _ in range(width):
            sweep(xp, u)
            sweep(np, host)
        assert_allclose(await whole_of(grid, u), host[4:-4, 4:-4], atol=1e-12)
        with refused():
            sweep(xp, u)


@aiogpu.kernel
def inner_cells(new, u):
    i, j = lang.index()
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        new[i, j] = (
            u[i, j] + (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - 4 * u[i, j]) / 8
        )


@aiogpu.kernel
def fluxes(qx, qy, u):
    i, j = lang.index()
    if i > 0:
        qx[i, j] = u[i, j] - u[i - 1, j]
    if j > 0:
        qy[i, j] = u[i, j] - u[i, j - 1]


@aiogpu.kernel
def inner_faces(qx, qy, u):
    i, j = lang.index()
    if 0 < i < qx.shape[0] - 1 and 0 < j < qx.shape[1] - 1:
        qx[i, j] += u[i, j] - u[i - 1, j]
    if 0 < i < qy.shape[0] - 1 and 0 < j < qy.shape[1] - 1:
        qy[i, j] += u[i, j] - u[i, j - 1]


@aiogpu.kernel
def divergence(u, qx, qy):
    i, j = lang.index()
    u[i, j] += (qx[i + 1, j] - qx[i, j] + qy[i, j + 1] - qy[i, j]) / 8


@aiogpu.kernel
def double(u):
    i, j = lang.index()
    if i < u.shape[0] and j < u.shape[1]:
        u[i, j] *= 2


async def check_guarded_kernels_last_as_long_as_their_halo():
    grid, host = Grid(HOST.shape, periodic=True, width=2), np.pad(4 * HOST, 2, "wrap")
    u, new = await grid.scatter(2 * HOST), grid.zeros()
    double(u, ndrange=(32, 32))
    inner_cells(new, u)
    inner_cells(u, new)
    diffuse(np, host)
    diffuse(np, host)
    assert_allclose(await whole_of(grid, u), host[2:-2, 2:-2])
    with refused():
        inner_cells(new, u)


async def check_fluxes_that_each_rank_computes_for_itself():
    def by_diff(qx, qy, u, ndrange):
        qx[1:-1] += xp.diff(u, axis=0)
        qy[:, 1:-1] += xp.diff(u, axis=1)
        u += (xp.diff(qx, axis=0) + qy[:, 1:] - qy[:, :-1]) / 8

    grid = Grid(HOST.shape)
    for flux in (fluxes, inner_faces, by_diff):
        u, host = await grid.scatter(HOST), np.pad(HOST, 1)
        qx, qy = (grid.zeros(stagger=flux is not fluxes and s) for s in [(1, 0), (0, 1)])
        flux(qx, qy, u, ndrange=u.shape)
        if flux is not by_diff:
            divergence(u, qx, qy, ndrange=grid.owned)
        diffuse(np, host)
        assert_allclose(await whole_of(grid, u), host[1:-1, 1:-1])
        with refused():
            flux(qx, qy, u, ndrange=u.shape)


@aiogpu.kernel
def relax(u):
    i, j = lang.index()
    u[i, j] = (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1]) / 4


def relax_by_views(u, ndrange):
    def at(*shifts):
        return u[
            tuple(slice(s.start + k, s.stop + k, 2) for s, k in zip(ndrange, shifts, strict=True))
        ]

    u[ndrange] = (at(1, 0) + at(-1, 0) + at(0, 1) + at(0, -1)) / 4


async def check_red_and_black_by_strides():
    grid, host = Grid(HOST.shape), np.pad(HOST, 1)
    for colour in (0, 1):
        chosen = np.indices(HOST.shape).sum(0) % 2 == colour
        host[1:-1, 1:-1] += chosen * laplace(host) / 4

    def sweep(box, how, u, colour):
        for row in (0, 1):
            ranges = slice(row, None, 2), slice((row + colour) % 2, None, 2)
            how(u, ndrange=grid.region(ranges, within=box))

    for how in (relax, relax_by_views):
        u, v = await grid.scatter(HOST), await grid.scatter(HOST)
        for colour in (0, 1):
            await grid.update(u)
            sweep(None, how, u, colour)
            await grid.step(sweep, how, v, colour, exchange=[v])
        for field in (u, v):
            assert_allclose(await whole_of(grid, field), host[1:-1, 1:-1])
        with refused():
            sweep(None, how, u, 0)
    assert await mpi.allreduce(u[grid.region((range(1, 18, 5), 0))].size) == 4
    with pytest.raises(ValueError, match="count upwards"):
        grid.region((slice(None, None, -1), 0))


@aiogpu.kernel
def prolong(fine, coarse):
    i, j = lang.index()
    fine[i, j] = coarse[(i + 1) // 2, (j + 1) // 2]


async def check_between_a_fine_grid_and_a_coarse_one():
    shape = 4 * SIZE, 6
    fine, coarse = Grid(shape, parts=(SIZE, 1)), Grid((2 * SIZE, 3), parts=(SIZE, 1))
    host = np.resize(HOST, shape)
    u, e = await stale(fine, host), coarse.zeros()
    e[coarse.owned] = u[1:-1:2, 1:-1:2] + u[2::2, 2::2]
    await fine.step(prolong, u, e)
    assert_allclose(
        await whole_of(fine, u), np.kron(host[::2, ::2] + host[1::2, 1::2] + 2, np.ones((2, 2)))
    )


async def check_what_is_no_stencil():
    grid = Grid(HOST.shape)
    u, f = await stale(grid, HOST), await stale(grid, np.dstack([HOST, 3 * HOST]))
    for view in (u[::2, ::2], u[::5], u[:3], u[-3:, -3:], u[:, 0]):
        await aiogpu.download(view)
    assert_allclose(await whole_of(grid, xp.diff(f)[..., 0]), 2 * HOST)
    assert_allclose(await whole_of(grid, xp.roll(f, 1, 2)[..., 1]), HOST + 1)
    u[0] = 2 * u[1] - u[0]  # on every rank, as ImplicitGlobalGrid's users do
    u[-1, -1] = u[-2, -1] + u[-1, -2]
    await grid.update(u)
    host = np.pad(HOST + 1, 1)
    host[0] = 2 * host[1]
    assert await grid.sum(laplace(u)) == pytest.approx(laplace(host).sum())
