"""Plain CuPy in a task lands on its stream and is right."""

import asyncio

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, fill_slowly, old_array, promptly, read, turns

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]


async def test_back_on_its_own_stream_after_get_and_with(xp):
    async def job():
        mine = aiogpu.current_stream()
        xp.zeros((4, 4)).T.get()
        assert xp.cuda.get_current_stream() is mine
        with xp.cuda.Stream() as outer:
            with xp.cuda.Stream():
                await turns()
            assert xp.cuda.get_current_stream() is outer
        assert xp.cuda.get_current_stream() is mine
        return mine.__cuda_stream__()[1]

    assert len(set(await asyncio.gather(job(), job(), job()))) == 3


async def test_with_blocks_that_are_left_out_of_order(xp):
    async def job(pause):
        with xp.cuda.Stream(non_blocking=True) as stream:
            theirs.append(stream)
            for _ in range(pause):
                await turns(1)
                assert xp.cuda.get_current_stream() is stream
        return xp.cuda.get_current_stream() is not stream

    seen, theirs = [], []
    asyncio.get_running_loop().call_later(0, lambda: seen.append(xp.cuda.get_current_stream()))
    assert await asyncio.gather(job(5), job(9), job(2)) == [True] * 3
    assert len(seen) == 1 and seen[0] not in theirs


@pytest.mark.parametrize("non_blocking", [False, True])
async def test_a_users_stream_keeps_the_tasks_order(xp, non_blocking):
    x = await old_array()
    fill_slowly(x)
    with xp.cuda.Stream(non_blocking=non_blocking):
        assert await read(x) == 1
        fill_slowly(x, 2.0)
    assert await read(x) == 2


async def test_use_lasts_for_the_task_alone(xp):
    stream, x = xp.cuda.Stream(), await old_array()

    async def job():
        fill_slowly(x)
        stream.use()
        await turns()
        return xp.cuda.get_current_stream() is stream, await read(x)

    assert await asyncio.create_task(job()) == (True, 1)
    assert xp.cuda.get_current_stream() is not stream


@pytest.mark.devices(2)
async def test_a_device_block_across_an_await(xp):
    async def job(index):
        with xp.cuda.Device(index):
            await turns(3 + index)
            inside = await aiogpu.launch(xp.zeros, 4)
        return inside.device.id, xp.zeros(4).device.id

    assert await asyncio.gather(job(1), job(0)) == [(1, 0), (0, 0)]


@pytest.mark.devices(2)
async def test_the_users_stream_on_another_device_can_be_asked_for(xp):
    with xp.cuda.Stream() as stream, xp.cuda.Device(1):
        assert xp.cuda.get_current_stream().device_id == 1
        assert xp.cuda.get_current_stream(0) is stream


async def test_a_task_that_only_works_in_place_overlaps_and_finishes():
    x, latches = await old_array(), []

    async def hog():
        latches.append(Latch())

    async def in_place():
        x.fill(3.0)

    task = asyncio.create_task(hog())
    await promptly(asyncio.create_task(in_place()))
    assert await read(x) == 3
    latches[0].release()
    await task


@pytest.mark.parametrize("kind", ["RandomState", "default_rng"])
async def test_a_shared_generator_repeats_no_numbers(xp, kind):
    def make():
        generator = getattr(xp.random, kind)(1)
        return generator.random_sample if kind == "RandomState" else generator.random

    async def draw():
        return await aiogpu.download(sample(1 << 16))

    sample = make()
    serial = [await draw() for _ in range(8)]
    sample = make()
    delay(SLOW)
    np.testing.assert_array_equal(await asyncio.gather(*(draw() for _ in range(8))), serial)


async def test_a_draw_does_not_wait_for_the_last_drawers_later_work(xp):
    generator, latches = xp.random.default_rng(1), []
    await aiogpu.download(generator.random(4))

    async def hog():
        generator.random(4)
        latches.append(Latch())

    task = asyncio.create_task(hog())
    await turns()
    assert (await promptly(aiogpu.download(generator.random(4))) < 1).all()
    latches[0].release()
    await task
