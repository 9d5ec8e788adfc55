"""`aiogpu.Budget`."""

import asyncio
import contextlib
import contextvars
import threading

import anyio
import pytest

import aiogpu
from aiogpu._asyncio.abandoned import LISTENERS
from aiogpu.testing import Latch
from tests.helpers import PATIENCE, cancel, promptly, turns

pytestmark = pytest.mark.usefixtures("installed")


async def enter(budget, nbytes):
    async with budget.reserve(nbytes):
        return budget.available


@pytest.mark.backends("cpu")
async def test_it_is_fair_and_a_cancelled_wait_leaves_the_queue():
    async def use(nbytes):
        async with budget.reserve(nbytes):
            order.append(nbytes)

    budget, order = aiogpu.Budget(10), []
    async with budget.reserve(6):
        tasks = [asyncio.create_task(use(n)) for n in (9, 1, 10, 2)]
        await turns()
        assert order == [] and repr(budget) == "<Budget: 4 of 10 bytes available, 4 waiting>"
        await cancel(tasks[0])
        await turns()
        assert order == [1]
    tasks[2].cancel()  # just as it is granted
    await promptly(asyncio.wait(tasks))
    assert order == [1, 2] and budget.available == 10


async def held(latches):
    latches.append(Latch())
    await latches[-1]


async def unawaited(latches):
    latches.append(Latch())


async def raising(latches):
    latches.append(Latch())
    raise TimeoutError


async def at_another_priority(latches):
    with aiogpu.priority("high"):
        await held(latches)


async def gathered(latches):
    await asyncio.gather(held(latches), held(latches), held(latches))


async def grouped(latches):
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(gathered, latches)


async def in_a_thread(latches):
    latches.append(lock := threading.Semaphore(0))
    await aiogpu.to_thread(lock.acquire, timeout=PATIENCE)


async def in_a_batch(latches):
    @aiogpu.batch
    async def model(items):
        await held(latches)
        return items

    await model(None)


async def given_up_by_a_batch(latches):
    @aiogpu.batch
    async def model(items):
        async with asyncio.timeout(0.02):
            await in_a_thread(latches)

    await model(None)


WORK = [held, unawaited, raising, at_another_priority, gathered, grouped, in_a_thread]


@pytest.mark.parametrize("work", [*WORK, in_a_batch, given_up_by_a_batch])
async def test_the_bytes_come_back_when_the_work_ends(work):
    async def request():
        with contextlib.suppress(TimeoutError):
            async with budget.reserve(8), asyncio.timeout(0.05):
                await work(latches)
        left.set()

    budget, latches, left = aiogpu.Budget(10), [], asyncio.Event()
    first = asyncio.create_task(request())
    second = asyncio.create_task(enter(budget, 3))
    await promptly(left.wait())
    for latch in latches:
        await asyncio.sleep(0.005)
        assert budget.available == 2 and not second.done()
        latch.release()
    assert await promptly(second) == 7
    await first


async def test_other_work_does_not_hold_the_bytes():
    budget, latches = aiogpu.Budget(10), []
    other = asyncio.create_task(held(latches))
    with pytest.raises(TimeoutError):
        async with budget.reserve(10), asyncio.timeout(0.01):
            await asyncio.Event().wait()
    assert budget.available == 10
    latches[0].release()
    await other


async def test_work_that_a_closed_loop_has_left():
    async def main():
        async with budget.reserve(10):
            await raising(latches)

    budget, latches = aiogpu.Budget(10), []
    with pytest.raises(TimeoutError):
        await asyncio.to_thread(asyncio.run, main())
    waiting = asyncio.create_task(enter(budget, 1))
    await turns()
    assert not waiting.done()
    latches[0].release()
    assert await promptly(waiting) == 9


@pytest.mark.backends("cpu")
async def test_threads_share_it():
    async def use():
        async with budget.reserve(4):
            inside.append(None)
            await aiogpu.testing.delay(0)
            assert len(inside) <= 2
            inside.pop()

    async def main():
        await promptly(asyncio.gather(*(use() for _ in range(50))))

    budget, inside = aiogpu.Budget(10), []
    await asyncio.gather(*(asyncio.to_thread(aiogpu.run, main()) for _ in range(3)))
    assert budget.available == 10


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_a_fault_leaves_nobody_waiting(set_fault):
    async def request():
        async with budget.reserve(10):
            await raising([])

    budget = aiogpu.Budget(10)
    failed, waiting = asyncio.create_task(request()), asyncio.create_task(enter(budget, 1))
    await turns()
    set_fault()
    await promptly(asyncio.gather(failed, waiting, return_exceptions=True))
    assert budget.available == 10


@pytest.mark.backends("cpu")
async def test_bad_sizes():
    assert await enter(aiogpu.Budget(4e9), 1e9) == 3 * 10**9
    for nbytes, message in {11: "never fit", -1: "0 or more", 0.5: "whole", "1": "whole"}.items():
        with pytest.raises((TypeError, ValueError), match=message):
            await enter(aiogpu.Budget(10), nbytes)


@pytest.mark.backends("cpu")
async def test_a_reservation_is_for_one_async_block():
    budget = aiogpu.Budget(10)
    with pytest.raises(TypeError, match="async with"), budget.reserve(1):
        pass
    with pytest.raises(TypeError, match="async with"):
        await budget.reserve(1)
    async with (once := budget.reserve(1)):
        with pytest.raises(aiogpu.AiogpuError, match="one block"):
            await once.__aenter__()
    assert budget.available == 10


@pytest.mark.backends("cpu")
async def test_a_block_that_the_collector_closes_sets_no_context_variable():
    """Python 3.11 crashes if it does so while a context is being copied."""

    async def hold():
        async with budget.reserve(10):
            await asyncio.sleep(0)

    budget, dropped, elsewhere = aiogpu.Budget(10), hold(), contextvars.Context()
    dropped.send(None)
    assert budget.available == 0
    elsewhere.run(dropped.close)
    assert budget.available == 10 and not elsewhere
    for _ in range(3):
        await enter(budget, 1)
    assert len(LISTENERS.get()) == 1
