"""Tasks and their streams: order within a task, spawning, returning, and the pool."""

import asyncio
import threading

import pytest

import aiogpu
from aiogpu import launch, synchronize
from aiogpu._runtime import pool
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, cancel, fill_slowly, old_array, promptly, read, small_job, turns

pytestmark = pytest.mark.usefixtures("installed")


async def test_a_tasks_work_stays_in_order_across_awaits():
    async def count():
        x = await old_array()
        for step in range(4):
            fill_slowly(x, 10.0 * step)
            await asyncio.sleep(0.001 * (step % 2))
            x += 1.0
        return await read(x)

    assert await asyncio.gather(count(), count(), count()) == [31] * 3


async def test_tasks_overlap():
    latches = []

    async def hold():
        latches.append(Latch())
        await latches[-1]

    tasks = [asyncio.create_task(hold()) for _ in range(8)]
    await turns()
    for task, latch in reversed(list(zip(tasks, latches, strict=True))):
        latch.release()
        await promptly(task)
    assert all(latch.result() is None for latch in latches)


async def test_each_task_has_one_stream_of_its_own():
    async def mine():
        stream = aiogpu.current_stream()
        await barrier.wait()
        assert aiogpu.current_stream() is stream
        return stream

    barrier = asyncio.Barrier(5)
    assert len({aiogpu.current_stream(), *await asyncio.gather(*(mine() for _ in range(5)))}) == 6


async def test_a_child_starts_after_its_parents_work():
    x = await old_array()
    fill_slowly(x)
    assert await asyncio.create_task(read(x)) == 1


async def test_a_child_does_not_wait_for_its_parents_later_work(xp):
    x = xp.full(4, 3.0)
    child = asyncio.create_task(read(x))
    with Latch():
        assert await promptly(child) == 3


async def test_a_task_that_returns_has_finished():
    async def child():
        return [delay(SLOW)]

    (queued,) = await asyncio.create_task(child())
    assert queued.done()


@pytest.mark.parametrize("ending", ["raises", "is cancelled"])
async def test_a_failed_task_ends_at_once_and_its_joiner_follows_its_work(ending):
    x = await old_array()
    latches = []

    async def child():
        latches.append(Latch())
        launch(x.fill, 1.0)
        await asyncio.sleep(0 if ending == "raises" else 60)
        raise KeyError

    task = asyncio.create_task(child())
    await turns()
    task.cancel()
    with pytest.raises((KeyError, asyncio.CancelledError)):
        await promptly(task)
    copy = aiogpu.download(x)
    await asyncio.sleep(SLOW)
    assert not copy.done()
    latches[0].release()
    assert (await copy == 1).all()


async def test_a_task_cancelled_before_it_starts_warns_of_nothing():
    task = asyncio.create_task(asyncio.sleep(60))
    await cancel(task)
    assert task.cancelled()


async def test_a_task_shows_its_own_coroutine():
    coro = asyncio.sleep(60)
    task = asyncio.create_task(coro, name="nap")
    await turns()
    assert task.get_coro() is coro
    assert "name='nap' coro=<sleep()" in repr(task)
    assert task.get_stack()[0].f_code.co_name == "sleep"
    await cancel(task)


async def test_tasks_without_array_work_hold_no_stream(backend):
    before = len(backend.streams)
    gate = asyncio.Event()
    tasks = [asyncio.create_task(gate.wait()) for _ in range(10_000)]
    await turns()
    assert len(backend.streams) == before
    gate.set()
    await asyncio.gather(*tasks)


async def test_past_the_limit_streams_are_shared(backend, monkeypatch):
    monkeypatch.setattr(pool, "LIMIT", 4)

    async def job(n):
        x = await old_array()
        delay(0.002)
        launch(x.fill, float(n))
        await turns()
        return await read(x)

    assert await asyncio.gather(*map(job, range(20))) == list(range(20))
    assert len(asyncio.get_running_loop()._aiogpu.pools.streams()) == 4


async def test_sleeping_tasks_give_their_streams_up(monkeypatch):
    monkeypatch.setattr(pool, "LIMIT", 4)
    monkeypatch.setattr(pool, "_RESCAN_AFTER", 0)
    gate, latches = asyncio.Event(), []

    async def sleeper():
        await small_job()
        await gate.wait()
        await small_job()

    async def hog():
        latches.append(Latch())

    tasks = [asyncio.create_task(hog())]
    for _ in range(12):
        tasks.append(asyncio.create_task(sleeper()))
        await promptly(asyncio.create_task(small_job()))
        await asyncio.sleep(0.005)
    latches[0].release()
    gate.set()
    await asyncio.gather(*tasks)


class TestScopes:
    async def test_priority_keeps_the_work_in_order(self):
        x = await old_array()
        normal = aiogpu.current_stream()
        fill_slowly(x)
        with aiogpu.priority("high"):
            high = aiogpu.current_stream()
            assert await read(x) == 1
            assert aiogpu.current_stream() is high is not normal
            fill_slowly(x, 2.0)
        assert aiogpu.current_stream() is normal
        assert await read(x) == 2

    @pytest.mark.devices(2)
    async def test_a_scope_as_a_decorator(self, xp):
        @aiogpu.device(1)
        async def later(count):
            await turns(count)
            return xp.zeros(1)

        made = [*await asyncio.gather(later(3), later(1)), aiogpu.device(1)(xp.zeros)(1)]
        made.append(await aiogpu.device(1)(lambda: later.__wrapped__(1))())
        assert [x.device.id for x in (*made, xp.zeros(1))] == [1, 1, 1, 1, 0]
        with pytest.raises(TypeError, match="`with` block inside"):
            aiogpu.device(1)(lambda: (yield))

    @pytest.mark.backends("cuda")
    async def test_children_inherit_priority_and_siblings_do_not(self, xp):
        async def level():
            await turns()
            return xp.cuda.get_current_stream().priority

        sibling = asyncio.create_task(level())
        with aiogpu.priority("high"):
            child = asyncio.create_task(level())
            assert await sibling == 0
        assert await child < 0

    @pytest.mark.devices(2)
    async def test_each_child_has_its_parents_device(self, xp):
        async def where():
            await turns()
            x = await launch(xp.zeros, 4)
            return x.device.id, xp.zeros(4).device.id, (await aiogpu.upload([1])).device.id

        async def on(index):
            with aiogpu.device(index):
                await turns()
                return await asyncio.create_task(where())

        assert await asyncio.gather(on(1), on(0), where()) == [(1,) * 3, (0,) * 3, (0,) * 3]

    @pytest.mark.devices(2)
    async def test_devices_keep_the_work_in_order(self):
        with aiogpu.device(1):
            slow = delay(SLOW)
        await synchronize()
        assert slow.done()

    @pytest.mark.devices(2)
    async def test_a_copy_between_devices(self, xp):
        x = await old_array((4, 6))
        fill_slowly(x[:, :3])
        with aiogpu.device(1):
            out = xp.zeros((6, 8))[:, ::2]
            copies = [await aiogpu.copy(x), await aiogpu.copy(x.T), await aiogpu.copy(x.T, out)]
            assert [copy.device.id for copy in copies] == [1] * 3 and copies[2] is out
            first, *transposed = [(await aiogpu.download(copy)).tolist() for copy in copies]
            with pytest.raises(ValueError, match=r"with aiogpu.device\(0\)"):
                aiogpu.copy(copies[0], x)
        assert first == [[1, 1, 1, 0, 0, 0]] * 4
        assert transposed == [[[1] * 4] * 3 + [[0] * 4] * 3] * 2

    @pytest.mark.devices(2)
    async def test_a_transfer_names_the_device_of_its_array(self, xp):
        with aiogpu.device(1):
            x = xp.zeros(4)
        with pytest.raises(ValueError, match=r"with aiogpu.device\(1\)"):
            aiogpu.download(x)


class TestToThread:
    async def test_runs_on_the_tasks_stream(self):
        x = await old_array()
        fill_slowly(x)
        main = threading.current_thread()

        def blocking(*, array):
            assert threading.current_thread() is not main
            return aiogpu.current_stream(), float(array[0]), array + 1.0

        stream, value, y = await aiogpu.to_thread(blocking, array=x)
        assert (stream, value, await read(y)) == (aiogpu.current_stream(), 1, 2)

    async def test_leaves_the_loop_and_other_tasks_free(self):
        x = await old_array()
        latches = []

        async def stuck():
            latches.append(Latch())
            return await aiogpu.to_thread(float, x[0])

        task = asyncio.create_task(stuck())
        await asyncio.sleep(SLOW)
        await promptly(small_job())
        assert not task.done()
        latches[0].release()
        assert await task == 0

    async def test_raises_the_functions_error(self):
        with pytest.raises(ZeroDivisionError):
            await aiogpu.to_thread(divmod, 1, 0)
        with pytest.raises(TypeError, match="plain function"):
            await aiogpu.to_thread(turns)

    async def test_asyncios_own_is_ordered_too(self):
        x = await old_array()
        fill_slowly(x)
        assert await asyncio.to_thread(lambda: float(x[0])) == 1
