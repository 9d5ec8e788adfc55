"""Halos, walls, and the ways into and out of a field."""

import asyncio
import math
import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu._mpi.shared import WINDOW
from aiogpu._mpi.world import MPI
from aiogpu.halo import Grid, _channel
from tests.halo.programs import LAST, RANK, SIZE, assert_part_of, padded, whole_of
from tests.helpers import fill_slowly, read

CASES = int(os.environ.get("HALO_CASES", "0"))  # more, with more kinds of field, which compile anew


@aiogpu.kernel
def count(visits):
    visits[lang.index()] += 1


async def check_random_layouts():
    rng = np.random.default_rng(0)
    dtypes = ["f8", ">c8", "u1", "f2"] if CASES else ["f8"]
    for case in range(CASES or 12):
        ndim = int(rng.integers(1, 4)) if CASES else 3 if case == 0 else 2
        width = rng.integers(0, 3, ndim)
        width[0] += not width.any()
        least = np.maximum(width, 1) * np.where(width, SIZE, 1)  # some parts are as thin as can be
        shape, periodic = least + rng.integers(0, 2, ndim) * 3, rng.random(ndim) < 0.4
        grid = Grid(shape, periodic=periodic, width=width)
        choices = [None, 7, "mirror"]
        sides = [(axis, side) for axis in np.flatnonzero(~periodic) for side in (0, 1)]
        walls = {side: choices[rng.integers(3)] for side in sides}
        walls = walls if None not in walls.values() else choices[case % 3]
        hosts = []
        for components in ((), (3,), (2, 2)) if CASES else ((), (), (3,))[: 5 - ndim]:
            sizes = (*(shape + rng.integers(0, 2, ndim) * ~periodic), *components)
            hosts.append(rng.integers(10, 250, sizes).astype(rng.choice(dtypes)))
        with mock.patch.object(_channel, "SHARES_MEMORY", case % 2 == 0):
            fields = [await grid.scatter(host if RANK == 0 else None) for host in hosts]
            for field, host in zip(fields, hosts, strict=True):
                await assert_part_of(grid, field, padded(host, grid))
            for factor in (2, 3, 5):  # both inboxes, and the first again
                for field, host in zip(fields, hosts, strict=True):
                    host[...] = (host.real % 40) * factor
                    points = grid.region(..., field=field)
                    ours = tuple(
                        slice(s.start + o, s.stop + o)
                        for s, o in zip(points, grid.offset, strict=True)
                    )
                    aiogpu.upload(host[ours], out=grid.interior(field))
                await grid.update(*fields, walls=walls)
                for field, host in zip(fields, hosts, strict=True):
                    await assert_part_of(grid, field, padded(host, grid, walls))
        assert_array_equal(await whole_of(grid, fields[-1]), hosts[-1])


async def check_corners_at_walls_are_exchanged():
    for periodic in (False, (True, False)):
        grid = Grid((8, 6), periodic=periodic, parts=(SIZE, 1))
        u = grid.zeros()
        u[grid.owned[0], :] = 1  # with the ghost cells along the walls
        await grid.update(u)
        wide = np.ones((10, 8))
        wide[[0, -1]] = bool(periodic)
        await assert_part_of(grid, u, wide)


async def check_float16_and_records():
    grid, record = Grid((8, 4), periodic=True), np.dtype([("mass", "f4"), ("kind", "i2")])
    halves = np.arange(32, dtype=np.float16).reshape(8, 4)
    records = np.rec.fromarrays([halves, -halves], record).view(record, np.ndarray)
    for host in (halves, records):
        field = await grid.scatter(host)
        assert field.dtype == grid.zeros(host.dtype).dtype == host.dtype
        assert_array_equal(await whole_of(grid, field), host)
        await assert_part_of(grid, field, np.pad(host, 1, "wrap"))


async def check_more_fields_than_one_launch_takes():
    grid = Grid((8, 4), periodic=(True, False))
    hosts = [np.full((8, 4 + (n > 95)), float(n)) for n in range(112)]
    fields = [grid.zeros(stagger=(0, n > 95)) for n in range(112)]
    for n, field in enumerate(fields):
        grid.interior(field)[...] = n
    await grid.update(*fields, walls=-1)
    for field, host in zip(fields, hosts, strict=True):
        await assert_part_of(grid, field, padded(host, grid, -1))


async def check_a_grid_on_two_devices():
    grid, host = Grid((8, 4), periodic=True), np.arange(32.0).reshape(8, 4)
    for index in range(min(aiogpu.device_count(), 2)):
        with aiogpu.device(index):
            await assert_part_of(grid, await grid.scatter(host), padded(host, grid))


async def check_large_faces():
    """They are too large for MPI to send eagerly, or for an upload to copy at once."""
    host = np.random.default_rng(0).random((2 * SIZE, 70_000))
    for shares in (True, False):
        grid = Grid(host.shape, width=(1, 0), periodic=True)
        with mock.patch.object(_channel, "SHARES_MEMORY", shares):
            await assert_part_of(grid, await grid.scatter(host), padded(host, grid))
    if aiogpu.backend() == "cpu":  # which packs them row by row
        hosts = [np.stack([host, -host], -1), host + 1, host + 2]
        fields = [await grid.scatter(each) for each in hosts]
        for field in fields:
            grid.interior(field)[...] *= 2
        await grid.update(*fields)
        for field, each in zip(fields, hosts, strict=True):
            await assert_part_of(grid, field, padded(2 * each, grid))


async def check_one_signal_goes_to_each_neighbour():
    if SIZE == 1:
        return
    for has_room in (True, False):
        grid = Grid((8, 8), parts=(SIZE, 1), periodic=True)
        fields = [grid.zeros() + RANK for _ in range(3)]
        # Only one rank runs out of room, so that the others send both ways.
        with mock.patch.object(WINDOW, "take", WINDOW.take if has_room or RANK else lambda _: None):
            await grid.update(*fields)
        with mock.patch.object(_channel, "Trade", wraps=_channel.Trade) as trade:
            await grid.update(*fields)
        trade.assert_called_once()
        sizes = [(rank, message[0].nbytes > 0) for rank, message in trade.call_args.args[3]]
        others = sorted({grid.neighbour(0, 0), grid.neighbour(0, 1)})
        assert sizes == [(rank, rank == 0 and not has_room) for rank in others]
        assert await read(fields[2][0]) == grid.neighbour(0, 0)


async def check_boxes_are_indices_and_ranges():
    grid = Grid((9, 10), width=(2, 0), periodic=(False, True))
    field = grid.zeros()
    field[grid.owned] = 1
    count(field, ndrange=grid.owned)

    def mark(box):
        count(field, ndrange=grid.region((range(-5, 3), slice(4, None)), within=box))
        field[grid.region((-1, 0), within=box)] += 1

    for _ in range(2):
        await grid.step(mark, exchange=[field])
    expected = np.full((9, 10), 2)
    expected[:3, 4:] = expected[-1, 0] = 4
    await assert_part_of(grid, field, padded(expected, grid))


async def check_a_region_within_a_strided_one():
    grid = Grid((13, 8))
    for stagger in ((0, 0), (1, 0)):
        u = grid.zeros(stagger=stagger)
        odd = grid.region((slice(1, None, 2), slice(None, None, 2)), field=u)
        u[grid.region(..., odd, field=u)] = 1
        u[grid.region((slice(None, None, 3), slice(3, None)), odd, field=u)] = 2
        expected = np.zeros(np.add(grid.shape, stagger))
        expected[1::2, ::2] = 1
        expected[3::6, 4::2] = 2
        assert_array_equal(await whole_of(grid, u), expected)


async def check_regions_that_are_changed_in_place():
    def add(box, u, ranges):
        u[grid.region(ranges, box, field=u)] += 1

    grid = Grid((11, 12))
    for stagger in ((0, 0), (1, 0), (1, 1)):
        u, expected = grid.zeros(stagger=stagger), np.zeros(np.add(grid.shape, stagger))
        for ranges in (np.s_[1::2, ...], np.s_[..., 2:], np.s_[3::3, 2:], np.s_[1:, 1::3]):
            await grid.step(add, u, ranges)
            add(None, u, ranges)
            expected[ranges] += 2
        assert_array_equal(await whole_of(grid, u), expected)


async def check_a_cut_through_an_axis_without_a_halo():
    for grid in (Grid((8, 8), width=0), Grid((8, 8), width=(1, 0), parts=(1, SIZE))):
        hosts = [np.arange(8.0 * n).reshape(8, n) for n in (8, 9)]
        cells, faces = [await grid.scatter(host) for host in hosts]
        for _ in range(2):
            await grid.step(count, cells, exchange=[cells])
            await grid.step(count, faces, exchange=[cells, faces])
        for field, host in zip((cells, faces), hosts, strict=True):
            await assert_part_of(grid, field, padded(host + 2, grid))


async def check_indices_and_boundaries():
    grid = Grid((8, 5))
    for stagger in ((0, 0), (1, 0)):
        field = grid.zeros(stagger=stagger)
        i, j = grid.indices(field)
        grid.interior(field)[...] = 10 * i + j
        await grid.update(field)
        count(field, ndrange=grid.boundary(0, 1, field=field))
        count(field, ndrange=grid.boundary(1, 0, field=field))
        wide = padded(np.add.outer(10 * np.arange(8 + stagger[0]), np.arange(5)), grid)
        wide[-1] += 1
        wide[:, 0] += 1
        await assert_part_of(grid, field, wide)


async def check_each_component_is_contiguous():
    field = Grid((8, 5)).zeros(np.float32, components=9)
    assert field.shape[2:] == (9,) and field[..., 4].flags.c_contiguous


async def check_reductions():
    grid, host = Grid((8, 5)), np.arange(45.0).reshape(9, 5) + 1
    field = await grid.scatter(host)
    await grid.update(field, walls=-99)
    assert [await f(field) for f in (grid.sum, grid.min, grid.max)] == [host.sum(), 1, 45]
    assert type(await grid.sum(field > 40)) is int
    assert await grid.sum(2 * grid.interior(field)) == 2 * host.sum()
    bare = Grid((8, 5), width=0)
    assert await bare.sum(bare.zeros(stagger=1) + 1) == 9 * 6
    if RANK == LAST:
        grid.interior(field)[-1, -1] = math.nan
    assert np.isnan([await grid.min(field), await grid.max(field)]).all()


async def check_reductions_of_all_the_faces_of_the_cells():
    grid, host = Grid((8, 6)), np.arange(63.0).reshape(9, 7)
    field = await grid.scatter(host)
    grid.interior(field)[...] -= 70  # which leaves the faces that two ranks share out of date
    assert await grid.sum(field[1:-1, 1:-1]) == (host - 70).sum()
    assert await grid.max(field[1:-1, 1:-1]) == -8
    assert await grid.sum(abs(field[1:-1, 1:-1])) == (70 - host).sum()


async def check_a_snapshot_is_of_the_call():
    grid = Grid((8, 8), periodic=True)
    u, snapshots, sums = grid.zeros(), [], []
    for _ in range(4):
        await grid.step(count, u, exchange=[u])
        snapshots.append(asyncio.create_task(grid.gather(u)))
        sums.append(asyncio.create_task(grid.sum(u)))
    fill_slowly(u, -1)
    assert await asyncio.gather(*sums) == [64, 128, 192, 256]
    for step, whole in enumerate(await asyncio.gather(*snapshots), 1):
        assert whole is None if RANK else (whole == step).all()


async def check_splits():
    assert Grid((8, 8, 9), width=(1, 1, 0)).parts[2] == 1
    assert Grid((8, 8), width=(1, 0), parts=(1, SIZE)).parts == (1, SIZE)
    assert Grid((80, 8), parts=(1, None)).parts == (1, SIZE)
    with pytest.raises(ValueError, match=f"cannot be split over {SIZE} ranks"):
        Grid((8, 8), parts=(5, 1))
    if MPI is None:
        return
    cart = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(SIZE, 2)[::-1], periods=(False, True))
    grid = Grid((80, 8), comm=cart)
    assert (grid.comm, grid.periodic) == (cart, (False, True))
    assert (list(grid.parts), list(grid.coords)) == (cart.dims, cart.coords)
    for axis in (0, 1):
        theirs = [None if rank == MPI.PROC_NULL else rank for rank in cart.Shift(axis, 1)]
        assert [grid.neighbour(axis, side) for side in (0, 1)] == theirs
    cart.Free()

    half = MPI.COMM_WORLD.Split(RANK % 2, -RANK)
    grid, host = Grid((8, 4), periodic=True, comm=half), np.arange(32.0).reshape(8, 4) + RANK % 2
    await assert_part_of(grid, await grid.scatter(host), padded(host, grid))
    half.Free()


async def check_mistakes_raise_on_every_rank():
    grid = Grid((8, 8), periodic=(True, False))
    odd_one = xp.zeros((30, 3)) if RANK == LAST else grid.zeros()
    for call in (grid.update, grid.gather, grid.sum):
        with pytest.raises(ValueError, match=rf"a field on rank {LAST} .*grid\.zeros"):
            await call(odd_one)
    with pytest.raises(ValueError, match=r"needs numbers of shape \(8, 8\)"):
        await grid.scatter(np.zeros((9, 8)) if RANK == 0 else None)
    for walls, cause in [
        ("reflect", 'number or "mirror"'),
        ({(0, 1): 0}, "axis 0 is periodic"),
        ({(1, 2): 0}, "no side 2"),
        (0.5, "int64 cannot hold"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await grid.update(grid.zeros(int), walls=walls)
    if SIZE > 1:
        for call in (grid.update, grid.gather):
            with pytest.raises(ValueError, match=r"float32 .* on rank 0 but float64"):
                await call(grid.zeros(float if RANK else np.float32))
        await grid.update(grid.zeros(components=2))
        with pytest.raises(ValueError, match=r"components=\(3,\) on rank 0 but .*=\(4,\)"):
            await grid.update(grid.zeros(components=4 if RANK else 3))
        other = Grid((8 + RANK, 8))
        with pytest.raises(ValueError, match="different grids"):
            await other.update(other.zeros())
    await grid.update(grid.zeros())
    await mpi.barrier()
