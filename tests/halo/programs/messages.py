"""Messages between two ranks."""

import asyncio
import gc
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import mpi, xp
from aiogpu._mpi import datatypes
from aiogpu.halo import Grid
from aiogpu.testing import Latch
from tests.halo.programs import LEFT, RANK, RIGHT, SIZE, whole_of
from tests.helpers import cancel, fill_slowly, old_array, promptly, read, small_job, turns


async def check_each_rank_has_its_device():
    device = xp.zeros(1).device.id
    assert device == (await aiogpu.upload([1])).device.id == RANK % aiogpu.device_count()


async def check_order():
    x, y = await old_array((3, 4)), await old_array((4, 6))
    fill_slowly(x, RANK)
    await asyncio.gather(mpi.send(x.T, RIGHT), mpi.recv(y[:, ::2], LEFT))
    assert (await read(y[:, ::2]), await read(y[:, 1::2])) == (LEFT, 0)

    async def slow_send():
        fill_slowly(x, 1.0)
        await mpi.send(x, RIGHT, tag=3)

    async def quick_send():
        await mpi.send(xp.full((3, 4), 2.0), RIGHT, tag=3)

    sends = asyncio.gather(slow_send(), quick_send())
    assert [await read(await mpi.recv(xp.empty(12), LEFT, tag=3)) for _ in range(2)] == [1, 2]
    await sends

    large = xp.full(300_000, RANK, np.int32)
    _, got = await asyncio.gather(mpi.send(large, RIGHT), mpi.recv(xp.empty_like(large), LEFT))
    assert await read(got) == LEFT


async def check_a_send_is_of_the_call():
    x = xp.ones(4, np.float16)
    sending = asyncio.create_task(mpi.send(x, RIGHT))
    x += 1
    assert await read(await mpi.recv(xp.empty_like(x), LEFT)) == 1
    await sending


async def check_sends_follow_the_order_of_the_calls():
    def send(value):
        return mpi.send(xp.full(1, value), RIGHT)

    async def receive_all():
        return [await read(await mpi.recv(None, LEFT, dtype=int)) for _ in range(4)]

    receiving = asyncio.create_task(receive_all())
    await cancel(asyncio.create_task(send(-2)))
    first, late = asyncio.create_task(send(1)), send(2)
    send(-1).close()
    await promptly(send(3))
    await asyncio.gather(first, late, send(4))
    assert await promptly(receiving) == [1, 2, 3, 4]


async def check_receives_follow_the_order_of_the_calls():
    def recv():
        return mpi.recv(None, LEFT, dtype=int)

    sends = asyncio.gather(*[mpi.send(xp.full(1, n), RIGHT) for n in range(4)])
    unawaited, first = recv(), asyncio.create_task(recv())
    asyncio.create_task(recv()).cancel()
    second = await promptly(recv())
    calls = [recv(), recv()]
    fourth, third = await asyncio.gather(*reversed(calls))
    assert [await read(x) for x in (await first, second, third, fourth)] == [0, 1, 2, 3]
    unawaited.close()
    await sends


async def check_a_length_that_is_not_known():
    waiting = asyncio.create_task(mpi.recv(None, LEFT, dtype=float))
    await turns()
    await cancel(waiting)
    await mpi.barrier()
    hosts = [np.arange(3.0 * n).reshape(n, 3) for n in (2, 0, 30_000)]
    sends = asyncio.gather(*[mpi.send(xp.asarray(host), RIGHT) for host in hosts])
    arrivals = await asyncio.gather(*[mpi.recv(None, LEFT, dtype=(float, 3)) for _ in hosts])
    for arrived, host in zip(arrivals, hosts, strict=True):
        assert_array_equal(await aiogpu.download(arrived), host, strict=True)
    await sends
    await mpi.send(xp.zeros(1), None)
    assert (await mpi.recv(None, None, dtype=(float, 3))).shape == (0, 3)


async def check_more_than_one_count_holds():
    host = np.arange(600.0).reshape(20, 30)
    with mock.patch.object(datatypes, "MOST", 104):
        x = xp.asarray(host + RANK)
        _, got = await asyncio.gather(mpi.send(x, RIGHT), mpi.recv(xp.empty_like(x), LEFT))
        assert_array_equal(await aiogpu.download(got), host + LEFT)
        assert_array_equal(await mpi.allreduce(host), host * SIZE)
        assert_array_equal(await mpi.allgather(host + RANK), [host + r for r in range(SIZE)])
        grid = Grid(host.shape)
        assert_array_equal(await whole_of(grid, await grid.scatter(host)), host)


async def check_cancellation():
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


async def check_a_waiting_receive_gets_what_a_cancelled_one_left():
    out, latch = await old_array(4), []

    async def held_up():
        latch.append(Latch())
        await mpi.recv(out, LEFT)

    first = asyncio.create_task(held_up())
    await turns()
    second = asyncio.create_task(mpi.recv(xp.zeros(4), LEFT))
    sending = asyncio.create_task(mpi.send(xp.full(4, 3.0), RIGHT))
    await mpi.barrier()
    await asyncio.sleep(0.02)
    await cancel(first)
    latch[0].release()
    assert await read(await promptly(second)) == 3
    await sending


async def check_records_scalars_and_what_mpi4py_sends():
    for host in (np.ones(3, "f4, (2,)i2"), np.array(2.5)):
        x = await aiogpu.upload(host)
        _, got = await asyncio.gather(mpi.send(x, RIGHT), mpi.recv(xp.empty_like(x), LEFT))
        assert_array_equal(await aiogpu.download(got), host, strict=True)
    for host in (np.arange(2.0), np.arange(50.0)):
        request = mpi.MPI.COMM_WORLD.Isend(host, RIGHT)
        assert_array_equal(await aiogpu.download(await mpi.recv(None, LEFT, dtype=float)), host)
        request.Wait()


async def check_mistakes():
    for size in (3, 5, 50_000):
        sending = asyncio.create_task(mpi.send(xp.zeros(size), RIGHT))
        with pytest.raises(ValueError, match="expected 32 bytes"):
            await mpi.recv(xp.zeros(4), LEFT)
        await sending
    sending = asyncio.create_task(mpi.send(xp.zeros(4), RIGHT))
    with pytest.raises(ValueError, match="a multiple of 24 bytes"):
        await mpi.recv(None, LEFT, dtype=(float, 3))
    await sending
    pair, other = np.dtype("f4, i4"), np.dtype("i4, f4")
    for sent, wanted in ((float, int), (np.int64, np.uint64), (pair, other), (pair, float)):
        for out, dtype in ((xp.zeros(4, wanted), None), (None, wanted)):
            sending = asyncio.create_task(mpi.send(xp.zeros(4, sent), RIGHT))
            with pytest.raises(ValueError, match=r"expected .*(int|float).*, and .*\d.* arrived"):
                await mpi.recv(out, LEFT, dtype=dtype)
            await sending
    with pytest.raises(ValueError, match="no rank 99"):
        await mpi.send(xp.zeros(1), 99)
    with pytest.raises(TypeError, match="an array or a dtype"):
        await mpi.recv(None, LEFT)
