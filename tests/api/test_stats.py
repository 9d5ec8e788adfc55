"""`aiogpu.stats`, and the least busy device."""

import asyncio
import importlib.metadata

import pytest

import aiogpu
from aiogpu.testing import Latch
from tests.helpers import turns

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.devices(2)
async def test_each_device_has_its_own_figures(xp):
    async def work():
        with aiogpu.device(1):
            x = xp.empty(1 << 16, "b")
            latches.append(Latch())
            await [aiogpu.launch(int) for _ in range(99)][-1]
            del x

    latches, before = [], aiogpu.stats()
    task = asyncio.create_task(work())
    await turns()
    for first, second, *_ in (aiogpu.stats(), await asyncio.to_thread(aiogpu.stats)):
        assert (first.device, first.in_flight, first.waiting, first.busy_streams) == (0, 0, 0, 0)
        assert second[:6] == (1, 100, 0, 1, 1, 1) and second.fault is None
        assert second.memory.in_use - before[1].memory.in_use == 1 << 16
    assert xp.empty(1).device.id == 0
    latches[0].release()
    await task
    assert aiogpu.stats()[1][:6] == (1, 0, 100, 0, 1, 0)


async def test_launches_that_nobody_awaits_finish_and_stay_finished():
    before = aiogpu.stats()[0].finished
    aiogpu.launch(int), aiogpu.upload([1.0])
    async with asyncio.timeout(5):
        while aiogpu.stats()[0].in_flight:
            await asyncio.sleep(0.001)
    with Latch():
        (now,) = aiogpu.stats()[:1]
        assert (now.in_flight, now.finished) == (1, before + 2)


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_a_fault_that_nobody_has_met_yet(set_fault):
    await aiogpu.launch(int)
    set_fault()
    assert all("cudaErrorIllegalAddress" in device.fault for device in aiogpu.stats())


@pytest.mark.devices(2)
async def test_the_least_busy_device(xp):
    async def choose():
        with aiogpu.device("least_busy"):
            await asyncio.sleep(0)
            return xp.empty(1).device.id

    count = aiogpu.device_count()
    chosen = await asyncio.gather(*(choose() for _ in range(2 * count)))
    assert sorted(chosen) == sorted([*range(count)] * 2)
    with Latch():
        assert await choose() == 1
    with pytest.raises(TypeError, match="least_busy"):
        aiogpu.device("fastest")


@pytest.mark.backends("cpu")
async def test_the_version():
    assert aiogpu.__version__ == importlib.metadata.version("aiogpu")
