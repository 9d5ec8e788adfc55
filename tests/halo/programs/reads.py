"""A read of a halo that is out of date is seen wherever it happens, and no other is refused."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import lang, xp
from aiogpu.halo import Grid
from aiogpu.scipy import ndimage
from tests.halo.programs import SIZE, assert_part_of, padded, whole_of
from tests.halo.programs.solvers import by_views, corners, cross, guarded, in_a_graph, moved
from tests.halo.programs.steps import HOST, blur, blurred, exchanges


@aiogpu.kernel
def difference(out, low, high):
    out[lang.index()] = high[lang.index()] - low[lang.index()]


@aiogpu.kernel
def halve(u):
    u[lang.index()] /= 2


@aiogpu.kernel
def reflect_below(u):
    j = lang.index()
    u[0, j] = -u[1, j]


@aiogpu.kernel
def reflect(u, wall, inside):
    j = lang.index()
    u[wall, j] = -u[inside, j]


@aiogpu.kernel
def copy_to_a_row(u, x0, row):
    i, j = lang.index()
    if i + x0 == row:
        u[i, j] = u[i + 1, j]


@aiogpu.kernel
def add_from_zero(u, change):
    i, j = lang.index()
    u[i + 1, j + 1] += change[i + 1, j + 1]


@aiogpu.kernel
def copy_by_rows(new, old):
    i = lang.index()
    for j in range(old.shape[1]):
        new[i, j] = old[i, j]


@aiogpu.kernel
def restrict(coarse, fine):
    i, j = lang.index()
    coarse[i, j] = fine[2 * i - 1, 2 * j]


@aiogpu.kernel
def sample(out, u, at):
    n = lang.index()
    out[n] = u[at[n], at[n]]


@aiogpu.kernel
def spill(new, old, x0, row):
    i, j = lang.index()
    new[i, j] = old[i, j]
    if i + x0 == row:
        new[i - 1, j] = -old[i, j]


@aiogpu.kernel
def set_local_edge(new, old):
    i, j = lang.index()
    new[i, j] = old[i, j]
    if i == 1:
        new[i - 1, j] = -old[i, j]


def refused(line=""):
    return pytest.raises(ValueError, match=rf"(?s)reads the neighbours.*grid\.update.*{line}")


async def stale(grid, host=HOST):
    u = await grid.scatter(host)
    grid.interior(u)[...] += 1
    return u


async def check_reads_outside_a_step():
    grid = Grid(HOST.shape)
    box, new, at = grid.owned, grid.zeros(), xp.ones(2, int)
    inner = grid.region((slice(2, -2), slice(2, -2)))
    reads = [
        lambda u: blur(new, u, ndrange=box),
        lambda u: blur(new, u, ndrange=inner),
        lambda u: guarded(new, u),
        lambda u: difference(new[box], u[box], u[moved(box, 1, 0)]),
        lambda u: sample(xp.zeros(2), u, at),
        lambda u: u[2:] + 1,
        lambda u: u[moved(inner, 0, 1)] - u[inner],
        lambda u: xp.diff(u, axis=0),
        lambda u: xp.gradient(u),
        lambda u: xp.roll(u, 1, 1),
        lambda u: ndimage.laplace(u),
    ]
    for read in reads:
        u = await stale(grid)
        with refused(r"reads\.py:\d+: .*lambda u"):
            read(u)
        await grid.update(u)
        for _ in range(5):  # by when a kernel would have a shortcut
            read(u)


async def check_what_is_computed_from_a_stale_field_is_stale():
    grid = Grid(HOST.shape)
    new, mask = grid.zeros(), grid.zeros() > 1

    def in_place(u, change):
        change(u)
        return u

    async def launched(launch):
        return await launch

    for make in (
        lambda u: u.copy(),
        lambda u: u.astype("f4").astype("f8"),
        lambda u: 1 + 2 * u,
        lambda u: xp.where(mask, 0, u),
        lambda u: xp.stack([u, u], -1).sum(-1),
        lambda u: xp.add(u, 1, out=xp.empty(u.shape)),
        lambda u: in_place(grid.zeros(), lambda v: v.__iadd__(u / 2)),
        lambda u: in_place(grid.zeros(), lambda v: xp.copyto(v, u)),
        lambda u: in_place(u, lambda u: u.__setitem__(mask, 0)),
        lambda u: in_place(u, halve),
        lambda u: launched(aiogpu.copy(u)),
        lambda u: launched(aiogpu.launch(xp.clip, u, 0, 1)),
    ):
        for is_stale in (True, False):
            made = make(await stale(grid) if is_stale else await grid.scatter(HOST))
            made = made if isinstance(made, xp.ndarray) else await made
            with refused() if is_stale else contextlib.nullcontext():
                by_views(grid.owned, new, made)
    for like in (
        xp.zeros_like(new),
        xp.empty_like(new),
        xp.ones_like(new),
        xp.zeros(grid.local_shape),
        xp.empty(new.shape, "f", order="F"),
        xp.full(shape=list(new.shape), fill_value=2),
        await aiogpu.launch(xp.ones, new.shape),
        await aiogpu.upload(np.ones(new.shape)),
        *xp.zeros((2, *new.shape)),
        xp.zeros((*new.shape, 2))[..., 1],
    ):
        like[grid.owned] = 1
        with refused():
            by_views(grid.owned, new, like)
        await grid.update(like)
        by_views(grid.owned, new, like)
    large, line = Grid((300, 600)), Grid(40)  # on the CPU, a large array is filled in a thread
    ones, row = xp.ones(large.local_shape), xp.ones(line.local_shape)
    ones[large.owned].fill(2)
    row[1:-1] += 1
    for written in (ones, row):
        with refused():
            written[2:] - written[:-2]


async def check_a_write_of_all_of_a_field_makes_it_fresh():
    grid = Grid(HOST.shape)
    new, fresh = grid.zeros(), await grid.scatter(HOST)
    for overwrite in (
        lambda u: u.fill(0),
        lambda u: u.__setitem__(..., 2),
        lambda u: u.__setitem__(..., fresh),
        lambda u: xp.copyto(u, fresh),
        lambda u: xp.add(fresh, 1, out=u),
        lambda u: aiogpu.upload(np.ones(u.shape), out=u),
        lambda u: difference(u, fresh, fresh),
    ):
        await aiogpu.download(u := await stale(grid))
        overwrite(u)
        blur(new, u, ndrange=grid.owned)


async def check_a_stale_result_wraps_round_again():
    grid = Grid(HOST.shape, periodic=True)
    u, change, host = await grid.scatter(HOST), grid.zeros(), HOST
    for _ in range(3):
        await grid.step(blur, change, u)
        u += change / 2
        host = host + blurred(host, grid) / 2
    assert_array_equal(await whole_of(grid, u), host)


async def check_a_wide_halo_lasts_for_as_many_sweeps():
    grid, thin = Grid(HOST.shape, periodic=True, width=2), Grid(HOST.shape, periodic=True)
    u, v = await grid.scatter(HOST), grid.zeros()
    blur(v, u, ndrange=tuple(slice(s.start - 1, s.stop + 1) for s in grid.owned))
    blur(u, v, ndrange=grid.owned)
    assert_array_equal(await whole_of(grid, u), blurred(blurred(HOST, thin), thin))
    with refused():
        blur(v, u, ndrange=grid.owned)


async def check_components_and_faces():
    grid = Grid(HOST.shape)
    new, p, vx = grid.zeros(), await grid.scatter(HOST), grid.zeros(stagger=(1, 0))
    for f in (grid.zeros(components=2), xp.zeros((*grid.local_shape, 2))):
        await grid.update(f)
        f[(*grid.owned, 1)] = 1
        blur(new, f[..., 0], ndrange=grid.owned)
        with refused():
            blur(new, f[..., 1], ndrange=grid.owned)
    vx[1:-1] = p[1:] - p[:-1]  # each rank computes all the faces of its cells
    new[1:-1] = vx[2:-1] - vx[1:-2]
    assert_array_equal(await whole_of(grid, new), np.diff(padded(HOST, grid)[:, 1:-1], 2, 0))
    grid.interior(vx)[...] += 1
    with refused():
        new[1:-1] = vx[2:-1] - vx[1:-2]


async def check_boundary_conditions_between_steps():
    grid, line = Grid(HOST.shape), Grid(40)
    u, new, wide = await stale(grid), grid.zeros(), padded(HOST + 1, grid)
    is_at_the_wall, length = grid.neighbour(0, 0) is None, grid.local_shape[1]
    for _ in range(2):  # first with halos that are out of date
        if is_at_the_wall:
            u[0] = -u[1]
            reflect_below(u, ndrange=length)
        await grid.update(u)
    if is_at_the_wall:
        u[1] = 2 * u[2]
        reflect_below(u, ndrange=length)
    wide[1] = 2 * wide[2]
    wide[0] = -wide[1]
    blur(new, u, ndrange=grid.owned)
    await assert_part_of(grid, u, wide)
    (v := line.zeros())[line.region(0)] = 1
    assert await line.sum(v[2:] + v[:-2]) == 1


async def check_kernels_that_only_look_like_stencils():
    grid, wide = Grid(HOST.shape), np.pad(HOST + 1, 1)
    u, change = await stale(grid), await stale(grid)
    copy_by_rows(grid.zeros(), u, ndrange=len(u))
    coarse, fine = Grid((6, 6), parts=(SIZE, 1)), Grid((12, 12), parts=(SIZE, 1))
    restrict(coarse.zeros(), await stale(fine, HOST[:12, :12]), ndrange=coarse.owned)
    add_from_zero(u, change, ndrange=grid.interior(u).shape)
    copy_to_a_row(u, grid.offset[0], 0, ndrange=grid.owned)
    wide *= 2
    wide[1] = wide[2]
    wide[0] = -wide[1]

    def set_the_wall(box):
        if grid.neighbour(0, 0) is None and box[0].start == 1:
            reflect(u, 0, 1, ndrange=box[1])

    set_the_wall(grid.owned)
    for _ in range(2):
        await grid.step(set_the_wall, exchange=[u])
    await assert_part_of(grid, u, wide)
    if grid.neighbour(0, 0) is None:
        with pytest.raises(
            aiogpu.KernelError, match=r"(?s)grid\.update.*reads\.py:\d+: await copy"
        ):
            u[grid.owned] += 1
            await copy_to_a_row(u, grid.offset[0], 5, ndrange=grid.owned)


async def check_ghost_cells_without_their_ends():
    grid = Grid(HOST.shape, parts=(SIZE, 1))
    u, new, wide = await grid.scatter(HOST), grid.zeros(), padded(HOST, grid)
    for wall in (1, 2):
        u[1:-1, 0] = wide[1:-1, 0] = wall
        cross(new, u, ndrange=grid.owned)
        with exchanges() as spy:
            await grid.step(cross, new, u)
        assert not spy.called
        with refused():
            corners(new, u, ndrange=grid.owned)
        await grid.step(corners, new, u)
        await assert_part_of(grid, u, wide)


async def check_a_replay_checks_too():
    grid = Grid(HOST.shape)
    u, new = await grid.scatter(HOST), grid.zeros()
    for _ in range(3):
        await in_a_graph(new, u, grid.owned)
        with refused():
            blur(u, new, ndrange=grid.owned)
        await grid.update(new)
    replays = in_a_graph.stats.replays
    assert replays or aiogpu.backend() == "cpu"
    grid.interior(u)[...] = 1
    with refused():
        await in_a_graph(new, u, grid.owned)


async def check_a_write_past_its_cell_under_an_if():
    grid, wide = Grid(HOST.shape), np.pad(HOST, 1)
    old, new = await grid.scatter(HOST), grid.zeros()
    wide[0] = -wide[1]
    for _ in range(2):
        await grid.step(spill, new, old, grid.offset[0], 0, exchange=[new])
        await assert_part_of(grid, new, wide)
        await grid.step(set_local_edge, new, old, exchange=[new])
        await assert_part_of(grid, new, wide)
    for row in (7, 20):
        with pytest.raises(aiogpu.KernelError, match="spill writes other cells than its own"):
            await Grid(HOST.shape).step(spill, new, old, grid.offset[0], row)
        with pytest.raises(aiogpu.KernelError, match="spill writes other cells than its own"):
            await Grid(HOST.shape).step(
                lambda box, row=row: spill(new, old, grid.offset[0], row, ndrange=box)
            )


async def check_another_library_writes_through_its_view():
    if aiogpu.backend() == "cpu":
        with aiogpu.device(0):  # where the CPU backend puts what it borrows
            await write_through_views()


async def write_through_views():
    grid = Grid(HOST.shape, periodic=True)
    u, new = await grid.scatter(HOST), grid.zeros()
    view = np.from_dlpack(u)
    theirs = np.zeros(grid.local_shape)
    lender = SimpleNamespace(__dlpack__=theirs.__dlpack__)
    for field, memory in ((u, view), (xp.from_dlpack(lender), theirs)):
        for value in (1, 2):
            await grid.update(field)
            await aiogpu.synchronize()
            memory[grid.owned] = value
            await grid.step(blur, new, field)
            assert await grid.min(new) == value * 7 / 8
    with refused():
        blur(new, u, ndrange=grid.owned)
    del view, memory
    await grid.update(u)
    blur(new, u, ndrange=grid.owned)
