"""A reduction of one rank's cells must not reach a field."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu.halo import Grid
from tests.halo.programs import whole_of

HOST = np.random.default_rng(0).random((18, 18)) + 1

REDUCTIONS = [
    lambda xp, u: u.mean(),
    lambda xp, u: u.std(),
    lambda xp, u: xp.max(abs(u - 3) * 2),
    lambda xp, u: xp.sqrt((u * u).sum() / 7),
    lambda xp, u: xp.min(u, axis=(0, 1), keepdims=True),
    lambda xp, u: u.astype("float32").max().copy(),
    lambda xp, u: xp.where(u > 1.5, u, 0).sum(),
    lambda xp, u: xp.nansum(u.copy()),
    lambda xp, u: xp.full((), u.sum()),
    lambda xp, u: xp.vdot(u, u),
    lambda xp, u: u.ravel() @ u.ravel(),
    lambda xp, u: xp.matmul(u.ravel(), u.flatten()),
    lambda xp, u: xp.einsum("ij,ij", u, u),
    lambda xp, u: xp.linalg.norm(u),
    lambda xp, u: xp.median(u),
    lambda xp, u: xp.median(2 * u, overwrite_input=True),
    lambda xp, u: u.mean(0),
    lambda xp, u: xp.sum(2 * u, axis=-1)[:, None],
    lambda xp, u: u[:, 0].mean(),
    lambda xp, u: (u > 1.99).any(),
    lambda xp, u: xp.all(u > 1.1, axis=0),
    lambda xp, u: xp.count_nonzero(u > 1.5, axis=0),
    lambda xp, u: xp.argmax(u, 0),
    lambda xp, u: u.argmin(),
    lambda xp, u: xp.percentile(u, 90, 0),
    lambda xp, u: xp.trapezoid(u, axis=0),
    lambda xp, u: xp.ones(len(u)) @ u,
    lambda xp, u: xp.dot(u, xp.ones(u.shape[1]))[:, None],
    lambda xp, u: xp.tensordot(xp.ones(len(u)), u, 1),
    lambda xp, u: xp.einsum("i...->...", u),
]
ALONG_LINES = [
    lambda xp, u: xp.cumsum(u * 9.81, axis=0),
    lambda xp, u: u.cumprod(1),
    lambda xp, u: xp.sort(u),
    lambda xp, u: (u > 1.5).cumsum(0),
    lambda xp, u: xp.argsort(u, axis=0),
    lambda xp, u: u.cumsum().reshape(u.shape),
    lambda xp, u: xp.tri(len(u)) @ u,
    lambda xp, u: xp.unwrap(9 * u, axis=0),
    lambda xp, u: xp.fft.ifft2(xp.fft.fft2(u) / 3).real,
    lambda xp, u: xp.fft.irfft(xp.fft.rfft(u, axis=0), len(u), axis=0),
]


@aiogpu.kernel
def scale(new, old, factor):
    i, j = lang.index()
    new[i, j] = old[i, j] * factor[()]


@contextlib.contextmanager
def refused():
    with pytest.raises(ValueError, match="of this rank's cells alone") as caught:
        yield caught


async def check_reductions_that_reach_a_field():
    grid = Grid(HOST.shape)
    new, old = grid.zeros(), await grid.scatter(HOST)
    for reduce in REDUCTIONS:

        def work(box, new, old, reduce=reduce):
            new[box] = old[box] - reduce(xp, old[box])

        with refused():
            await grid.step(work, new, old)
        with refused():
            old[grid.owned] -= reduce(xp, old[grid.owned])
    assert_allclose(await whole_of(grid, old), HOST)
    assert not (await whole_of(grid, new)).any()


async def check_the_same_on_a_grid_that_is_kept_whole():
    if mpi.size() == 1:
        grid = Grid(HOST.shape, parts=1)
        for reduce in REDUCTIONS + ALONG_LINES:
            u = await grid.scatter(HOST)
            u[grid.owned] -= reduce(xp, u[grid.owned])
            assert_allclose(await whole_of(grid, u), HOST - reduce(np, HOST), atol=1e-6)


async def check_scans_and_transforms_outside_a_step():
    grid = Grid(HOST.shape)
    new, old = grid.zeros(), await grid.scatter(HOST)
    for along in ALONG_LINES:
        with refused():
            grid.interior(new)[...] = along(xp, grid.interior(old))


async def check_a_scan_that_the_ranks_put_together():
    grid = Grid(HOST.shape, parts=(None, 1))
    own = grid.interior(u := await grid.scatter(HOST))
    ours = own.cumsum(0)
    own[...] = ours + sum((await mpi.allgather(ours[-1]))[: grid.coords[0]])
    assert_allclose(await whole_of(grid, u), HOST.cumsum(0))
    ours, before = own.cumsum(0), xp.zeros(own.shape[1])
    await mpi.recv(before, grid.neighbour(0, 0))
    ours += before
    await mpi.send(ours[-1], grid.neighbour(0, 1))
    own[...] = ours
    assert_allclose(await whole_of(grid, u), HOST.cumsum(0).cumsum(0))


async def check_particles_that_go_through_a_field():
    grid = Grid((4 * mpi.size(), 4), parts=(mpi.size(), None))
    u, rho = grid.zeros() + 1, grid.zeros()
    i, j = xp.ones((2, 30, 4), int)
    charges = (u[i, j] / 4).sum(axis=1)
    rho[1, 1] = charges[charges.argsort()][0]
    assert await grid.sum(rho) == mpi.size()


async def check_other_ways_to_a_field():
    grid = Grid(HOST.shape)
    u, new = await grid.scatter(HOST), grid.zeros()
    top = await aiogpu.launch(xp.max, grid.interior(u))
    await grid.step(scale, new, u, await mpi.allreduce(top, "max"))
    with refused() as caught:
        await grid.step(scale, new, u, top)
    assert "aiogpu.launch(xp.max" in str(caught.value)
    with refused():
        scale(new, u, 1 / top, ndrange=grid.owned)
    for take in (grid.update, grid.gather, grid.sum):
        with refused():
            await take(u / top)
    i, j = grid.indices()
    bump = xp.exp(-(i**2 + j**2) / 50)
    with refused():
        grid.interior(u)[...] = bump / bump.sum()
    line = Grid(18)
    v = await line.scatter(HOST[0])
    with refused():
        v[line.owned] /= (v[line.owned] ** 2).sum()
    with refused():
        v[line.owned] = (2 * v[line.owned]).cumsum()


async def check_outputs_that_are_views():
    grid = Grid(HOST.shape)
    own = grid.interior(u := await grid.scatter(HOST))
    for line in ("xp.cumsum(own, 0, out=own)", "own.sum(0, None, own[0])", "u.sort()"):
        with refused():
            eval(line, {"xp": xp, "own": own, "u": u})
    assert_allclose(await whole_of(grid, u), HOST)


async def check_reductions_in_a_table():
    grid = Grid(HOST.shape)
    own, table = grid.interior(u := await grid.scatter(HOST)), xp.ones(4)
    own.sum(out=table[2])
    table[0], table[1] = own.min(), own.max()
    for entry in (table[0], table[1], table[2], table.sum(), 2 * table[1:2]):
        with refused():
            own /= entry
    own += 2 * table[3]
    table[...] = await mpi.allreduce(table, "max")
    own /= table[1]
    assert_allclose(await whole_of(grid, u), (HOST + 2) / HOST.max())


async def check_reductions_through_a_graph():
    @aiogpu.graph
    async def peak(u):
        return u[grid.owned].max()

    @aiogpu.graph
    async def divide(u, top):
        u[grid.owned] /= top

    grid = Grid(HOST.shape)
    u = await grid.scatter(HOST)
    for _ in range(8):
        top = await peak(u)
        with refused():
            u[grid.owned] /= top
        await divide(u, await mpi.allreduce(top, "max"))
    with refused():
        await divide(u, top)
    assert_allclose(await whole_of(grid, u), HOST / HOST.max())


async def check_a_grid_beside_one_that_is_kept_whole():
    grids = [Grid(HOST.shape, parts=parts) for parts in ((None, 1), (1, None))]
    rows, columns = [grid.interior(await grid.scatter(HOST)) for grid in grids]
    rows -= rows.mean(axis=1, keepdims=True)
    columns -= columns.mean(axis=0)
    with refused():
        rows -= rows.mean(axis=0)


async def check_results_of_all_ranks():
    grid = Grid(HOST.shape)
    u = await grid.scatter(HOST)
    own = grid.interior(u)
    own -= await mpi.allreduce(own.sum()) / HOST.size
    own += sum(await mpi.allgather(own.sum()))
    top = own.max()
    top[...] = await mpi.allreduce(top, "max")
    own /= top
    least = own.min()
    await aiogpu.upload(np.array(await grid.min(u)), out=least)
    own -= least
    expected = (HOST - HOST.mean()) / (HOST - HOST.mean()).max()
    assert_allclose(await whole_of(grid, u), expected - expected.min(), atol=1e-9)


async def check_a_result_that_another_library_may_have_changed():
    grid = Grid(HOST.shape)
    u = await grid.scatter(HOST)
    nothing = (0 * u[grid.owned]).sum()
    nothing.__dlpack__()
    u[grid.owned] += nothing
    assert_allclose(await whole_of(grid, u), HOST)


async def check_local_results_that_stay_out_of_fields():
    grid = Grid(HOST.shape)
    u = await grid.scatter(HOST)
    own = grid.interior(u)
    is_top = u == own.max()
    is_top &= u > 0
    found = await aiogpu.download(own[grid.interior(is_top)])
    assert max(await mpi.allgather(found[0])) == HOST.max()


async def check_reductions_that_no_cut_changes():
    grid = Grid(HOST.shape, parts=(None, 1))
    u = await grid.scatter(HOST)
    own = grid.interior(u)
    own -= (2 * own).mean(axis=1, keepdims=True)
    own += own.T.sum(axis=0)[:, None] - own.sum(axis=1)[:, None]
    u += u @ xp.zeros((20, 20))  # on one rank, it has the shape of a field
    own += 0 * xp.einsum("ij,ij->i", own, own)[:, None]
    table = xp.asarray(HOST)  # on one rank, it has the shape of the cells
    own += table.max()
    expected = HOST - 2 * HOST.mean(axis=1, keepdims=True) + HOST.max()
    assert_allclose(await whole_of(grid, u), expected)


async def check_products_that_combine_no_cells():
    grid = Grid(HOST.shape)
    own, f = grid.interior(u := await grid.scatter(HOST)), grid.zeros(components=3) + 1
    i, j = grid.indices()
    own[...] = xp.dot(own, xp.asarray(2.0)) + xp.einsum("ij,ij->ij", own, own)
    own += (1.0 * i) @ (1.0 * j) + xp.einsum("...q,q", grid.interior(f), xp.ones(3))
    own += grid.interior(f).reshape(-1, 3).dot(xp.ones(3)).reshape(own.shape)
    own += xp.stack([own - 1, own]).argmax(0)
    assert_allclose(await whole_of(grid, u), 2 * HOST + HOST**2 + np.outer(*[range(18)] * 2) + 7)


async def check_sums_over_components_that_are_as_many_as_the_cells():
    for size in (7, 9):
        grid = Grid((size * mpi.size(), size))
        f, rho, own = grid.zeros(components=9) + 1, grid.zeros(), grid.owned
        rho[...] = f.sum(axis=-1)
        rho[own] += xp.stack([f[own][..., q] for q in range(9)]).sum(axis=0)
        rho[1] += 0 * (2 * f[1]).sum(axis=-1)
        rho[1, own[1]] += 0 * f[1, own[1]].sum(axis=-1)
        assert await grid.min(rho) == await grid.max(rho) == 18
