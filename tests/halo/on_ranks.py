"""What test_mpi.py runs under mpiexec: python -m tests.halo.on_ranks NAME"""

import asyncio
import gc
import itertools
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu.halo import Grid, _exchange
from tests.helpers import fill_slowly, old_array, read, small_job

RANK, SIZE = mpi.rank(), mpi.size()
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


@aiogpu.kernel
def blur(new, old, reach):
    """Reads the corners, so they must have been exchanged too."""
    index = lang.index() if old.ndim > 1 else (lang.index(),)
    new[index] = old[index] / 2 + old[moved(index, reach)] / 3 + old[moved(index, -reach)] / 7


def moved(index, by):
    if len(index) == 1:
        return (index[0] + by,)
    if len(index) == 2:
        return index[0] + by, index[1] - by
    return index[0] + by, index[1] + by, index[2] - by


@aiogpu.kernel
def count(visits):
    visits[lang.index()] += 1


def padded(whole, grid):
    """What a rank's array should hold after an update, if it began as zeros."""
    for axis, (width, periodic) in enumerate(zip(grid.width, grid.periodic, strict=True)):
        pad = [(width, width) if other == axis else (0, 0) for other in range(whole.ndim)]
        whole = np.pad(whole, pad, "wrap" if periodic else "constant")
    starts = np.add(grid.offset, grid.width)
    return whole[tuple(map(slice, starts, starts + grid.local_shape))]


async def fields():
    """Prints digests, which must not depend on the number of ranks."""
    _exchange.MESSAGE_CELLS = 50
    rng, digests = np.random.default_rng(0), []
    for shape, width in itertools.product([(23,), (9, 300), (9, 7, 8)], [1, 2]):
        for periodic in (False, True, (True, False, True)[: len(shape)]):
            grid = Grid(shape, periodic=periodic, width=width)
            hosts = rng.random(shape), (rng.random(shape) + 1j * rng.random(shape)).astype(">c8")
            olds = [await grid.scatter(host if RANK == 0 else None) for host in hosts]
            for old, host in zip(olds, hosts, strict=True):
                assert_array_equal(await aiogpu.download(old), padded(host, grid))
            news, visits = [grid.zeros(old.dtype) for old in olds], grid.zeros(int)

            def both(box, news, olds, reach=width, visits=visits):
                for new, old in zip(news, olds, strict=True):
                    blur(new, old, reach, ndrange=box)
                count(visits, ndrange=box)

            for _ in range(3):
                await grid.step(both, news, olds, exchange=news)
                await grid.step(blur, olds[0], news[0], width, exchange=olds[:1])
                await grid.step(blur, olds[1], news[1], width)
                await asyncio.gather(grid.update(olds[1]), grid.update(news[0]))
            results = [await grid.gather(field) for field in (*olds, visits)]
            if RANK == 0:
                assert (results[2] == 3).all()
                digests.append(
                    hash(tuple(np.concatenate([r.ravel().view("B") for r in results]).tolist()))
                )
            else:
                assert results == [None] * 3
    if RANK == 0:
        print(digests)


async def large():
    """Faces that are too large for MPI to send eagerly."""
    grid = Grid((600_000 * SIZE, 2), width=(300_000, 0), periodic=True)
    host = np.random.default_rng(0).random(grid.shape)
    assert_array_equal(await aiogpu.download(await grid.scatter(host)), padded(host, grid))


async def regions():
    grid = Grid((7, 10), width=(2, 0), periodic=(False, True))
    field = grid.zeros(int)
    field[:2], field[-2:] = 9, 9

    def mark(box):
        count(field, ndrange=grid.region((range(-5, 3), slice(4, None)), within=box))
        count(field, ndrange=grid.region((-1, 0), within=box))

    await grid.step(mark, exchange=[field])
    expected = np.zeros((7, 10), int)
    expected[:3, 4:] = expected[-1, 0] = 1
    whole = await grid.gather(field)
    assert RANK or (whole == expected).all()
    if grid.offset[0] == -2:
        assert await read(field[:2]) == 9


async def messages():
    x, y = await old_array((3, 4)), await old_array((4, 6))
    fill_slowly(x, RANK)
    await asyncio.gather(mpi.send(x.T, RIGHT), mpi.recv(y[:, ::2], LEFT))
    assert (await read(y[:, ::2]), await read(y[:, 1::2])) == (LEFT, 0)

    async def slow_send():
        fill_slowly(x, 1.0)
        await mpi.send(x, RIGHT, tag=3)

    sends = asyncio.gather(slow_send(), mpi.send(xp.full((3, 4), 2.0), RIGHT, tag=3))
    assert [await read(await mpi.recv(xp.empty(12), LEFT, tag=3)) for _ in range(2)] == [1, 2]
    await sends

    large = xp.full(3_000_000, RANK, np.int32)
    _, got = await asyncio.gather(mpi.send(large, RIGHT), mpi.recv(xp.empty_like(large), LEFT))
    assert await read(got) == LEFT

    assert await mpi.allreduce(RANK + 0.5) == SIZE**2 / 2
    for shape in ((), (0,), (2, 3)):
        fill_slowly(array := xp.empty(shape, np.float32), RANK)
        total, most = await asyncio.gather(mpi.allreduce(array.T), mpi.allreduce(array, op="max"))
        assert_array_equal(await aiogpu.download(total), np.full(shape[::-1], sum(range(SIZE))))
        assert_array_equal(await aiogpu.download(most), np.full(shape, SIZE - 1))

    queued = aiogpu.testing.delay(0.01 * RANK)
    await mpi.barrier()
    assert queued.done()


async def cancellation():
    for arrives_first in (False, True):
        out = await old_array(100_000)
        receiving = asyncio.create_task(mpi.recv(out, LEFT))
        await small_job()
        await mpi.barrier()
        if arrives_first:
            sending = asyncio.create_task(mpi.send(xp.full(100_000, 5.0), RIGHT))
            await asyncio.sleep(0.001 * RANK)
        receiving.cancel()
        (outcome,) = await asyncio.gather(receiving, return_exceptions=True)
        gc.collect()
        litter = [aiogpu.empty_pinned(100_000) for _ in range(3)]
        for array in litter:
            array.fill(9)
        if not arrives_first:
            await mpi.barrier()
            sending = asyncio.create_task(mpi.send(xp.full(100_000, 5.0), RIGHT))
        if isinstance(outcome, asyncio.CancelledError):
            assert arrives_first or await read(out) == 0
            out = await mpi.recv(xp.empty_like(out), LEFT)
        assert await read(out) == 5 and all((array == 9).all() for array in litter)
        await sending


async def mistakes():
    with pytest.raises(ValueError, match=f"cannot be split over {SIZE} ranks"):
        Grid(SIZE, width=2)
    grid = Grid((8, 8), periodic=True)
    odd_one = xp.zeros((3, 3)) if RANK == 1 else grid.zeros()
    for call in (grid.update, grid.gather):
        with pytest.raises(ValueError, match=r"a field on rank 1 .*grid\.zeros"):
            await call(odd_one)
    with pytest.raises(ValueError, match=r"needs numbers of shape \(8, 8\)"):
        await grid.scatter(np.zeros(3) if RANK == 0 else None)
    new = grid.zeros()
    with pytest.raises(aiogpu.KernelError, match="only as far as the halo"):
        await grid.step(blur, new, grid.zeros(), 2, exchange=[new])
    while True:
        try:
            await aiogpu.synchronize()  # each slab has failed
            break
        except aiogpu.KernelError:
            pass
    for size in (3, 5):
        sending = asyncio.create_task(mpi.send(xp.zeros(size), RIGHT))
        with pytest.raises(ValueError, match="expected 32 bytes"):
            await mpi.recv(xp.zeros(4), LEFT)
        await sending
    with pytest.raises(ValueError, match="no rank 99"):
        await mpi.send(new, 99)
    with pytest.raises(TypeError, match="takes a device array"):
        await mpi.allreduce(np.zeros(2))
    await grid.update(new)


async def one_rank_fails():
    if RANK == 1:
        raise KeyError("only here")
    await mpi.barrier()


async def devices():
    device = xp.zeros(1).device.id
    assert device == (await aiogpu.upload([1])).device.id == RANK % aiogpu.device_count()


for name in sys.argv[1:]:
    aiogpu.run(globals()[name]())
