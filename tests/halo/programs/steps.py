"""A step gives the one-rank result, or is refused on any number of ranks."""

import asyncio
import functools
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu.halo import Grid, _walls
from aiogpu.halo._channel import Channel
from aiogpu.testing import Latch, delay
from tests.halo.programs import RANK, SIZE, assert_part_of, padded, whole_of
from tests.helpers import promptly, read

HOST = np.random.default_rng(0).random((40, 20))


@aiogpu.kernel
def blur(new, old):
    """Reads the corners, so they must have been exchanged too."""
    i, j = lang.index()
    new[i, j] = old[i, j] / 2 + old[i + 1, j - 1] / 4 + old[i - 1, j + 1] / 8


@aiogpu.kernel
def add(total, term):
    total[lang.index()] += term[lang.index()]


@aiogpu.kernel
def gradient(p, vx):
    i, j = lang.index()
    vx[i, j] += p[i, j] - p[i - 1, j]


@aiogpu.kernel
def copy_inwards(u):
    i, j = lang.index()
    u[i, j] = u[i + 1, j]


@aiogpu.kernel
def push(new, old):
    i, j = lang.index()
    new[i + 1, j] = old[i, j]


@aiogpu.kernel
def relax(u, x0, y0, colour):
    i, j = lang.index()
    if (i + x0 + j + y0) % 2 == colour:
        u[i, j] = (u[i - 1, j] + u[i, j + 1]) / 2


@aiogpu.kernel
def look_up(new, table, index):
    new[lang.index()] = table[index]


class Pair(NamedTuple):
    new: Any
    old: Any

    @aiogpu.kernel
    def shift(self):
        i, j = lang.index()
        self.new[i, j] = self.old[i + 1, j]


def blurred(host, grid, walls=None):
    wide = padded(host, grid, walls)
    return wide[1:-1, 1:-1] / 2 + wide[2:, :-2] / 4 + wide[:-2, 2:] / 8


def exchanges():
    return mock.patch.object(Channel, "receive", autospec=True, side_effect=Channel.receive)


def grown(box):
    return tuple(slice(axis.start - 1, axis.stop + 1) for axis in box)


async def check_kernels_and_functions():
    for periodic, walls in ((True, None), ((False, True), "mirror"), (False, 2.0)):
        grid, host, boxes = Grid(HOST.shape, periodic=periodic), HOST, []
        old, new = await grid.scatter(host), grid.zeros()
        await grid.update(old, walls=walls)

        def in_a_function(box, new, old, boxes=boxes):
            boxes.append(box)
            blur(new, old, ndrange=box)

        for _ in range(3):
            delay(0.002 * RANK)
            await grid.step(blur, new, old, exchange=[new], walls=walls, group=(4, 8))
            await grid.step(in_a_function, old, new, exchange=[old], walls=walls)
            host = blurred(blurred(host, grid, walls), grid, walls)
        await assert_part_of(grid, old, padded(host, grid, walls))
        assert (len(boxes) > 3) == (SIZE > 1)


async def check_the_interior_does_not_hold_up_the_exchange():
    grid, latches = Grid(HOST.shape, parts=(SIZE, 1)), []
    u, one = grid.zeros(), grid.zeros() + 1

    def compute(box, holds):
        if holds and box[0].stop - box[0].start > 2:
            latches.append(Latch())
        add(u, one, ndrange=box)

    for holds in (False, False, True):
        await promptly(grid.step(compute, holds, exchange=[u]))
    (latch,) = latches
    assert not latch.done()
    latch.release()
    await assert_part_of(grid, u, padded(np.full(HOST.shape, 3), grid))


async def check_a_step_covers_the_first_field_that_it_writes():
    grid = Grid(HOST.shape)
    p, vx = await grid.scatter(HOST), grid.zeros(stagger=(1, 0))
    for _ in range(2):
        await grid.step(gradient, p, vx, exchange=[vx])
        await grid.step(lambda box: gradient(p, vx, ndrange=box), exchange=[vx])
        await grid.step(
            lambda box: gradient(p, vx, ndrange=grid.region(..., box, field=vx)), exchange=[p, vx]
        )
    expected = sum([np.diff(HOST, axis=0, prepend=0, append=0)] * 6)
    await assert_part_of(grid, vx, padded(expected, grid))


async def check_what_a_cut_would_change_is_refused():
    for periodic in (False, True):
        grid = Grid(HOST.shape, periodic=periodic)
        u, flux, new = (grid.zeros() for _ in range(3))
        inner = (slice(1, -1), slice(1, -1))

        def two_stages(box, ranges, u=u, flux=flux, new=new, grid=grid):
            blur(flux, u, ndrange=box)
            blur(new, flux[...], ndrange=grid.region(ranges, box))

        for ranges in (..., inner):
            for exchange in ([], [new]):
                with pytest.raises(ValueError, match="a field that kernel blur writes"):
                    await grid.step(two_stages, ranges, exchange=exchange)
        with pytest.raises(ValueError, match="writes other cells than its own along axis 0"):
            await grid.step(push, new, u, exchange=[new])
        with pytest.raises(ValueError, match="depend on the order of the cells"):
            await grid.step(blur, u, u, exchange=[u])


async def check_a_flux_over_a_larger_box_and_then_an_update_in_place():
    grid, host = Grid(HOST.shape, periodic=True, width=2), HOST.copy()
    u, flux, change = await grid.scatter(host), grid.zeros(), grid.zeros()

    def advance(box):
        blur(flux, u, ndrange=grown(box))
        blur(change, flux, ndrange=box)
        add(u, change, ndrange=box)

    thin = Grid(HOST.shape, periodic=True)
    for _ in range(3):
        await grid.step(advance, exchange=[u])
        host += blurred(blurred(host, thin), thin)
    assert_array_equal(await whole_of(grid, u), host)


async def check_a_function_that_strays_from_its_box_is_called_once():
    """`at` gives the local box of some global ranges, which for NumPy are those themselves."""

    def clears_first(box, u, at, count):
        u.fill(count)
        u[box] += 1

    def clears_a_larger_box(box, u, at, count):
        u[grown(box)] = count
        u[box] += 1

    def ignores_its_box(box, u, at, count):
        u[at(...)] += 1

    def ignores_an_axis(box, u, at, count):
        u[box[0], at(...)[1]] += 1
        u[at(...)[0], box[1]] *= 2

    def has_a_source_that_starts_late_and_moves(box, u, at, count):
        u[box] *= 0.5
        if count > 1 and isinstance(u, np.ndarray):
            u[at((8 * count, 4 * count))] += 1
        elif count > 1:
            add(u, one, ndrange=at((8 * count, 4 * count)))

    def in_the_whole(ranges):
        starts, sizes = ((0, 0), HOST.shape) if ranges is ... else (ranges, (1, 1))
        return tuple(slice(a + 1, a + 1 + n) for a, n in zip(starts, sizes, strict=True))

    grid = Grid(HOST.shape, parts=(2, 2) if SIZE == 4 else None)
    one = grid.zeros() + 1
    for fn in (
        clears_first,
        clears_a_larger_box,
        ignores_its_box,
        ignores_an_axis,
        has_a_source_that_starts_late_and_moves,
    ):
        u, wide = await grid.scatter(HOST), padded(HOST, grid)
        for count in range(5):
            await grid.step(fn, u, grid.region, count, exchange=[u])
            fn(in_the_whole(...), wide, in_the_whole, count)
        assert_array_equal(await whole_of(grid, u), wide[1:-1, 1:-1], fn.__name__)


async def check_a_function_that_keeps_time_is_called_once():
    def nonlocal_variable(box, u, clock):
        nonlocal time
        time += 1
        u[box] += time

    def attribute(box, u, clock):
        state.time += 1
        u[box] += state.time

    def key(box, u, clock):
        table["time"] = table["time"] + 1
        u[box] += table["time"]

    def item(box, u, clock):
        clock[0] += 1
        u[box] += clock

    def array(box, u, clock):
        clock += 1
        u[box] += clock

    class Solver:
        time = 0

        def __call__(self, box, u, clock):
            self.time += 1
            u[box] += self.time

    grid, time, state, table = Grid(HOST.shape), 0, SimpleNamespace(time=0), {"time": 0}
    for fn in (nonlocal_variable, attribute, key, item, array, Solver()):
        u, clock = grid.zeros(), xp.zeros(1)
        for _ in range(4):
            await grid.step(fn, u, clock, exchange=[u])
        assert_array_equal(await whole_of(grid, u), 1 + 2 + 3 + 4, str(fn))


async def check_a_function_that_is_also_used_in_place():
    def shift(box, new, old):
        new[box] = 2 * old[box[0].start + 1 : box[0].stop + 1, box[1]]

    grid = Grid(HOST.shape, periodic=True)
    u, v = await grid.scatter(HOST), grid.zeros()
    for _ in range(2):
        await grid.step(shift, v, u, exchange=[v])
        await grid.step(shift, u, u, exchange=[u])
    assert_array_equal(await whole_of(grid, u), 4 * np.roll(HOST, -2, 0))


async def check_a_flux_over_a_larger_box_is_still_cut():
    grid, boxes = Grid(HOST.shape), []
    u, flux, new = await grid.scatter(HOST), grid.zeros(), grid.zeros()

    @aiogpu.kernel
    def square(flux, u):
        flux[lang.index()] = u[lang.index()] ** 2

    def advance(box):
        boxes.append(box)
        square(flux, u, ndrange=grown(box))
        blur(new, flux, ndrange=box)

    for _ in range(2):
        await grid.step(advance, exchange=[new])
    assert (boxes[-1] != grid.owned) == (SIZE > 1)
    assert_allclose(await whole_of(grid, new), blurred(HOST**2, grid))


async def check_a_boundary_condition_in_the_step():
    grid, host = Grid(HOST.shape), HOST
    old, new = await grid.scatter(host), grid.zeros()

    def advance(box, new, old):
        blur(new, old, ndrange=box)
        copy_inwards(new, ndrange=grid.region((0, slice(None)), box))
        copy_inwards(new, ndrange=grid.boundary(0, 0, box))

    wide = padded(host, grid)
    for _ in range(3):
        await grid.step(advance, new, old, exchange=[new])
        old, new = new, old
        wide[1:-1, 1:-1] = wide[1:-1, 1:-1] / 2 + wide[2:, :-2] / 4 + wide[:-2, 2:] / 8
        wide[:2] = wide[2]
    await assert_part_of(grid, old, wide)


async def check_red_and_black():
    grid, host = Grid(HOST.shape, periodic=True), HOST.copy()
    u = await grid.scatter(host)
    for colour in (0, 1, 0, 1):
        await grid.step(relax, u, *grid.offset, colour, exchange=[u])
        chosen = np.indices(host.shape).sum(0) % 2 == colour
        host[chosen] = ((np.roll(host, 1, 0) + np.roll(host, -1, 1)) / 2)[chosen]
    assert_array_equal(await whole_of(grid, u), host)


async def check_a_forgotten_exchange():
    grid = Grid(HOST.shape)
    old, new = await grid.scatter(HOST), grid.zeros()
    await grid.step(blur, new, old)
    await grid.step(blur, old, new)
    assert_array_equal(await whole_of(grid, old), blurred(blurred(HOST, grid), grid))
    await grid.step(lambda box: blur(new, old, ndrange=box))
    assert_array_equal(await whole_of(grid, new), blurred(blurred(blurred(HOST, grid), grid), grid))
    listed = [old, new]
    with pytest.raises(ValueError, match="halo is older than its cells"):
        await grid.step(lambda box: blur(*listed, ndrange=box))
    await grid.update(new[...])
    await grid.step(lambda box: blur(*listed, ndrange=box))


async def check_cells_that_change_between_steps():
    for periodic in (False, True):
        grid = Grid(HOST.shape, periodic=periodic)
        host, i_j = HOST.copy(), grid.indices()
        now, new, one = SimpleNamespace(u=grid.zeros()), grid.zeros(), grid.zeros() + 1

        def add_in_place(view):
            view += 1

        def upload(view):
            aiogpu.upload(view.get() + 1, out=view)

        def in_a_function(box, now=now, new=new):
            blur(new, now.u, ndrange=box)

        def in_array_code(box, now=now, new=new):
            at = [[slice(s.start + d, s.stop + d) for d in (0, 1, -1)] for s in box]
            new[box] = now.u[box] / 2 + now.u[at[0][1], at[1][2]] / 4
            new[box] += now.u[at[0][2], at[1][1]] / 8

        for fn in (None, in_a_function, in_array_code):
            grid.interior(now.u)[...] = xp.asarray(host)[i_j]
            for change in (
                None,
                lambda box, u=now.u: add_in_place(u[box]),
                lambda box, u=now.u: upload(u[box]),
                lambda box, u=now.u, one=one: add(u, one, ndrange=box),
            ):
                # All of it, and then single cells, which lie on one rank.
                for ranges in (..., (19, 9), (0, 0), (5, 5)) if change else (...,):
                    if change:
                        host[ranges] += 1
                        if now.u[box := grid.region(ranges)].size:
                            change(box)
                    await (grid.step(fn) if fn else grid.step(blur, new, now.u))
                    expected = blurred(host, grid)[tuple(index.get() for index in i_j)]
                    assert_array_equal(await aiogpu.download(grid.interior(new)), expected)


async def check_whole_arrays_and_new_ones():
    grid = Grid(HOST.shape)
    u, change, host = await grid.scatter(HOST), grid.zeros(), HOST
    for in_place in (True, False, False, True):
        await grid.step(blur, change, u)
        u = xp.add(u, change, out=u if in_place else None)
        host = host + blurred(host, grid)
    assert_array_equal(await whole_of(grid, u), host)
    listed = [change, grid.zeros()]
    grid.interior(listed[1])[...] = 1
    with pytest.raises(ValueError, match="halo is older than its cells"):
        await grid.step(lambda box: blur(*listed, ndrange=box))


async def check_ghost_cells_that_the_user_sets():
    grid, jump = Grid(HOST.shape, periodic=(True, False)), np.zeros((42, 22))
    u, new = await grid.scatter(HOST), grid.zeros()
    jump[:, 0], jump[0, 1:-1] = 2, 5
    await grid.step(blur, new, u)
    u[grid.boundary(1, 0)] = 2
    if grid.coords[0] == 0:
        u[0, 1 - (grid.coords[1] > 0) : -1 if grid.neighbour(1, 1) is None else None] += 5
    seam = 13 if SIZE == 3 else 19, 9
    for source, is_at_a_seam in (((5, 5), False), (seam, True)):
        u[grid.region(source)] += 1
        jump[1:, 1:][source] += 1
        with exchanges() as spy:
            await grid.step(blur, new, u)
        assert spy.called == (is_at_a_seam and SIZE > 1)
        await assert_part_of(grid, u, padded(HOST, grid) + jump)


async def check_a_step_that_reads_no_halo_updates_none():
    grid = Grid(HOST.shape)
    old, new, one = await grid.scatter(HOST), grid.zeros(), grid.zeros() + 1

    def source(box):
        add(new, one, ndrange=grid.region((19, 9), box))

    for count in range(4):
        with exchanges() as spy:
            await grid.step(blur, new, old)
            await grid.step(source, exchange=[new])
        assert count < 2 or spy.call_count == (SIZE > 1)


async def check_kernels_as_methods_and_partials():
    grid = Grid(HOST.shape, periodic=True)
    pair = Pair(grid.zeros(), await grid.scatter(HOST))
    for _ in range(2):
        await grid.step(pair.shift, exchange=[pair.new])
        await grid.step(functools.partial(add, term=pair.old), pair.new, exchange=[pair.new])
    await assert_part_of(grid, pair.new, padded(np.roll(HOST, -1, 0) + HOST, grid))


async def check_a_kernel_error_is_raised_once():
    grid, table = Grid(HOST.shape, periodic=True), xp.ones(3)
    u = grid.zeros()
    with pytest.raises(aiogpu.KernelError, match="index 3") as caught:
        await grid.step(look_up, u, table, 3 * (RANK == 0), exchange=[u])
    assert RANK or "only as far as the halo" in caught.value.__notes__[-1]
    await aiogpu.synchronize()
    await grid.step(look_up, u, table, 0, exchange=[u])
    with pytest.raises(aiogpu.KernelError, match="index 3"):
        await grid.step(look_up, u, table, 3, exchange=[u])  # which fails in each box
        await aiogpu.synchronize()
    await grid.step(look_up, u, table, 0, exchange=[u])
    assert await read(u) == 1


async def check_tasks_that_share_a_grid_or_make_their_own():
    shared = Grid(HOST.shape, periodic=True)

    async def case(number):
        await asyncio.sleep(0.004 * ((number + RANK) % 3))
        grid = shared if number < 3 else Grid(HOST.shape, periodic=True)
        old, new = await grid.scatter(HOST + number), grid.zeros()
        for step in range(2):
            await asyncio.sleep(0.002 * ((number * RANK + step) % 3))
            await grid.step(blur, new, old, exchange=[new])
            old, new = new, old
        return await grid.sum(old)

    expected = [blurred(blurred(HOST + n, shared), shared).sum() for n in range(5)]
    assert_allclose(await asyncio.gather(*map(case, range(5))), expected, rtol=1e-13)


async def check_a_cancelled_step_still_takes_part():
    grid = Grid(HOST.shape, periodic=True)
    u, one = grid.zeros(), grid.zeros() + 1
    for hides in (False, True):
        advance = (
            (lambda: grid.step(add, u, one, exchange=[u])) if hides else lambda: grid.update(u)
        )
        await advance()
        await advance()
        delay(0.03 if RANK == 0 else 0)
        try:
            async with asyncio.timeout(0.005 if RANK == 0 else None):
                await advance()
        except TimeoutError:
            pass
        u[...] = RANK
        await grid.update(u)
        assert await read(u[0, 1:-1]) == grid.neighbour(0, 0)
    await mpi.barrier()


async def check_a_graph():
    grid = Grid(HOST.shape, periodic=(True, False))
    old, new, host = await grid.scatter(HOST), grid.zeros(), HOST
    await grid.update(old, walls="mirror")

    @aiogpu.graph
    async def two_steps(old, new, wall):
        await grid.step(blur, new, old, exchange=[new], walls=wall)
        await grid.step(lambda box: blur(old, new, ndrange=box))
        await grid.update(old, walls="mirror")

    async def one_step(old, new):
        await grid.step(blur, new, old)

    if SIZE > 1:
        with pytest.raises(aiogpu.AiogpuError, match="halo exchange with other ranks"):
            await two_steps(old, new, 0.0)
        grid.interior(old)[...] = 1
        with pytest.raises(aiogpu.AiogpuError, match="halo exchange with other ranks"):
            await aiogpu.graph(one_step)(old, new)
        return
    for wall in np.arange(6.0).tolist():
        spy = mock.Mock(wraps=_walls.parse)
        with mock.patch.object(_walls, "parse", spy if wall == 5 else _walls.parse):
            await two_steps(old, new, wall)
        host = blurred(blurred(host, grid, "mirror"), grid, wall)
    assert not spy.called or aiogpu.backend() == "cpu"  # it was replayed
    await assert_part_of(grid, old, padded(host, grid, "mirror"))
