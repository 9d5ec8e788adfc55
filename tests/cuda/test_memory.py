"""Memory is never reused while the device may touch it, and is reused soon after."""

import asyncio
import gc
import threading

import pytest

import aiogpu
from aiogpu import launch, memory, synchronize
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, cancel, old_array, promptly, read, turns

pytestmark = pytest.mark.usefixtures("installed")
only_cuda = pytest.mark.backends("cuda")

SIZE = 1 << 18  # float64 elements
BYTES = 8 * SIZE


def litter(xp):
    """Would overwrite a block that was freed too soon."""
    return [xp.full(SIZE, 9.0) for _ in range(4)]


@pytest.mark.parametrize("dropper", ["reader", "cancelled reader", "owner", "thread"])
async def test_dropped_while_another_task_reads_it(xp, dropper):
    box, copy = [await old_array(SIZE)], await old_array(SIZE)

    async def reader():
        delay(SLOW)
        launch(xp.add, box.pop() if "reader" in dropper else box[0], 1.0, copy)
        await synchronize()

    task = asyncio.create_task(reader())
    await turns()
    if dropper == "cancelled reader":
        task.cancel()
        await turns()
    elif dropper == "thread":
        thread = threading.Thread(target=box.clear)
        thread.start()
        thread.join()
    box.clear()
    kept = litter(xp)
    await asyncio.wait([task])
    assert await read(copy) == 1
    assert [await read(array) for array in kept] == [9] * 4


@only_cuda
async def test_dropped_by_a_thread_that_outlives_its_cancelled_task(xp):
    box, copy = [await old_array(SIZE)], await old_array(SIZE)
    began, go, queued = threading.Event(), threading.Event(), threading.Event()

    def late():
        began.set()
        go.wait()
        xp.add(box.pop(), 1.0, copy)
        queued.set()

    async def caller():
        delay(4 * SLOW)
        await aiogpu.to_thread(late)

    task = asyncio.create_task(caller())
    await asyncio.to_thread(began.wait)  # a cancel drops a call that has not begun
    task.cancel()
    await turns()
    go.set()
    queued.wait()
    kept = litter(xp)
    await asyncio.sleep(5 * SLOW)
    assert await read(copy) == 1
    assert await read(kept[0]) == 9


@only_cuda
async def test_a_temporary_is_not_reused_across_a_switch_of_streams(xp):
    copy = await old_array(SIZE)
    sibling = asyncio.create_task(asyncio.to_thread(int))
    temporary = xp.zeros(SIZE)
    with aiogpu.priority("high"):
        delay(SLOW)
        xp.add(temporary, 1.0, copy)
        del temporary
        litter(xp)
    litter(xp)
    await sibling
    assert await read(copy) == 1


@only_cuda
@pytest.mark.parametrize("non_blocking", [False, True])
async def test_used_on_a_users_stream_in_a_thread(xp, non_blocking):
    box, copy = [await old_array(SIZE)], await old_array(SIZE)
    stream = xp.cuda.Stream(non_blocking=non_blocking)

    async def stall():
        with stream:
            delay(SLOW)

    def use():
        with stream:
            xp.add(box.pop(), 1.0, copy)

    task = asyncio.create_task(stall())
    await turns()
    thread = threading.Thread(target=use)
    thread.start()
    thread.join()
    kept = litter(xp)
    await task
    stream.synchronize()
    assert await read(copy) == 1
    assert await read(kept[0]) == 9


async def test_memory_counts_live_arrays(xp):
    gc.collect()
    await synchronize()
    before = memory().in_use
    x = await old_array(SIZE)
    view = x[1:]
    assert memory().in_use == before + BYTES <= memory().reserved
    del x
    assert memory().in_use == before + BYTES
    del view
    assert memory()[:2] == (before, 0)


@only_cuda
async def test_memory_counts_what_awaits_reuse():
    x = await old_array(SIZE)
    with Latch():
        del x
        assert memory().awaiting_reuse == BYTES
    await synchronize()
    assert memory().awaiting_reuse == 0


async def test_many_short_tasks_stay_near_the_live_peak(xp):
    before = memory().reserved

    async def job():
        await launch(xp.zeros, SIZE // 8)

    for _ in range(100):
        await asyncio.gather(*(job() for _ in range(8)))
    assert memory().reserved - before <= 4 * BYTES


@only_cuda
@pytest.mark.parametrize("pause", [0, 1])
async def test_a_loop_that_runs_ahead_of_the_device_reuses_its_own_blocks(xp, pause):
    x = await old_array(SIZE)
    before = memory().reserved
    with Latch():
        for _ in range(50):
            x = x + 1.0
            await turns(pause)
        assert memory().reserved - before <= 4 * BYTES
    assert await read(x) == 50


@only_cuda
async def test_a_long_kernel_holds_back_only_blocks_that_it_could_have_seen(xp):
    latches = []

    async def hog():
        latches.append(Latch())

    task = asyncio.create_task(hog())
    await turns()
    await old_array(SIZE)
    assert memory().awaiting_reuse == 0
    latches[0].release()
    await task


@only_cuda
async def test_out_of_memory_first_waits_for_dropped_blocks(xp):
    pool = xp.get_default_memory_pool()
    gc.collect()  # an earlier test's arrays would make room
    memory()
    pool.free_all_blocks()
    box = [await old_array(SIZE)]

    async def reader():
        delay(SLOW)
        box.pop().fill(1.0)

    task = asyncio.create_task(reader())
    await turns()
    pool.set_limit(pool.total_bytes() + BYTES // 2)
    try:
        x = xp.zeros(SIZE)
        with pytest.raises(MemoryError):
            await launch(xp.zeros, SIZE)
        with pytest.raises(MemoryError):
            await aiogpu.upload([0.0] * SIZE)
    finally:
        pool.set_limit(0)
    assert await read(x) == 0
    await task


@only_cuda
async def test_an_allocator_set_later_defers_its_frees_too(xp):
    earlier, pool = xp.cuda.get_allocator(), xp.cuda.MemoryPool()
    xp.cuda.set_allocator(pool.malloc)
    try:
        x = await old_array(SIZE)
        with Latch():
            del x
            assert (pool.used_bytes(), memory().awaiting_reuse) == (BYTES, BYTES)
    finally:
        xp.cuda.set_allocator(earlier)
    assert xp.cuda.get_allocator() == earlier
    await synchronize()
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


@pytest.fixture
def no_collector():
    """It cannot see how large a device array is, so none may depend on it."""
    gc.disable()
    yield
    gc.enable()


async def test_a_graph_leaves_nothing_behind(xp, no_collector):
    async def doubled(x):
        return x * 2.0

    x = await old_array(SIZE)
    before = memory().in_use
    await aiogpu.graph(doubled)(x)
    await turns()
    assert memory().in_use == before


async def test_a_failed_task_leaves_nothing_behind(xp, no_collector):
    async def job():
        x = xp.zeros(SIZE)
        await delay(SLOW)
        raise KeyError(x.size)

    before = memory().in_use
    with pytest.raises(KeyError):
        await asyncio.create_task(job())
    await turns()
    assert memory().in_use == before


@pytest.mark.parametrize("seen_by", ["its awaiter", "synchronize", "the task's end"])
async def test_a_failed_launch_leaves_nothing_behind(xp, no_collector, seen_by):
    def refuse(x):
        raise KeyError(x.size)

    async def job():
        await turns(1)  # on Python 3.12, a task that fails eagerly is a cycle in asyncio itself
        if seen_by == "its awaiter":
            await launch(refuse, xp.zeros(SIZE))
        launch(refuse, xp.zeros(SIZE))
        if seen_by == "synchronize":
            await synchronize()

    before = memory().in_use
    with pytest.raises(KeyError):
        await asyncio.create_task(job())
    await turns()
    assert memory().in_use == before


async def test_a_cancelled_task_leaves_nothing_behind(xp, no_collector):
    gc.collect()
    before = memory().in_use

    async def job():
        x = xp.zeros(SIZE)
        delay(SLOW)
        await launch(x.fill, 1.0)

    task = asyncio.create_task(job())
    await turns()
    await cancel(task)
    await promptly(synchronize())
    del task
    await turns()
    assert memory()[:2] == (before, 0)
