"""Synchronising tasks orders their device work, whether or not the receiver had to wait."""

import asyncio
import sys

import anyio
import pytest

import aiogpu
from aiogpu._asyncio import handoffs
from aiogpu.testing import Latch
from tests.asyncio.channels import CHANNELS, JOINS
from tests.helpers import SLOW, cancel, fill_slowly, old_array, promptly, read, small_job, turns

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.parametrize("receiver", ["waits", "comes late"])
@pytest.mark.parametrize("channel", CHANNELS)
async def test_channel(channel, receiver):
    x = await old_array()
    ready, finished = [], asyncio.Event()
    async with CHANNELS[channel]() as (prepare, send, receive):

        async def produce():
            await prepare()
            ready.append(True)
            await turns(10)
            fill_slowly(x)
            await send()
            await finished.wait()

        producer = asyncio.create_task(produce())
        while not ready:
            await turns(1)
        if receiver == "comes late":
            await asyncio.sleep(SLOW / 5)
        await receive()
        assert await read(x) == 1
        finished.set()
        await producer


async def follows_unseen_work(channel):
    """The work touches no array, as another library's does to the tracker."""
    sent, finished = [], asyncio.Event()
    async with CHANNELS[channel]() as (prepare, send, receive):

        async def produce():
            aiogpu.current_stream()
            await prepare()
            sent.append(Latch())
            await send()
            await finished.wait()

        producer = asyncio.create_task(produce())
        await turns(10)
        await receive()
        follows = not await ends_soon(aiogpu.synchronize())
        sent[0].release()
        finished.set()
        await producer
    return follows


async def ends_soon(launch):
    return bool((await asyncio.wait([launch], timeout=SLOW))[0])


@pytest.mark.one_loop
@pytest.mark.parametrize("channel", [name for name in CHANNELS if not name.startswith("call_")])
async def test_a_task_that_lent_its_stream_hands_its_work_off(channel):
    assert await follows_unseen_work(channel)


@pytest.mark.one_loop
async def test_without_the_patches_it_would_not(monkeypatch):
    monkeypatch.setattr(handoffs, "watch", bool)
    assert not await follows_unseen_work("Queue")


@pytest.mark.parametrize("when", ["waits", "comes late"])
@pytest.mark.parametrize("join", JOINS)
async def test_joining_failed_tasks(join, when):
    """The first to end has the slowest work, so following only the last would be wrong."""
    arrays = [await old_array() for _ in range(3)]

    async def child(index):
        await turns(3 * index + 1)
        if index == 0:
            fill_slowly(arrays[0])
        else:
            aiogpu.launch(arrays[index].fill, 1.0)
        raise asyncio.CancelledError

    await JOINS[join]([lambda i=i: child(i) for i in range(3)], 20 * (when == "comes late"))
    assert [await read(x) for x in arrays] == [1, 1, 1]


@pytest.mark.parametrize("fan_in", ["gather", "late gather", "wait", "join"])
async def test_fan_in(fan_in):
    arrays = [await old_array() for _ in range(3)]
    loop = asyncio.get_running_loop()
    futures, queue = [loop.create_future() for _ in arrays], asyncio.Queue()
    for _ in arrays:
        queue.put_nowait(None)

    async def produce(index):
        await turns(3 * index + 1)
        if index == 0:
            fill_slowly(arrays[0])
        futures[index].set_result(None)
        queue.task_done()

    producers = [asyncio.create_task(produce(index)) for index in range(3)]
    if fan_in == "join":
        await queue.join()
    elif fan_in == "wait":
        await asyncio.wait(futures)
    else:
        gathered = asyncio.gather(*futures)
        await turns(20 * (fan_in == "late gather"))
        await gathered
    assert await read(arrays[0]) == 1
    await asyncio.gather(*producers)


async def test_a_blocked_sender_of_a_memory_stream():
    x = await old_array()
    sender, receiver = anyio.create_memory_object_stream(0)

    async def produce():
        fill_slowly(x)
        await sender.send(x)

    with sender, receiver:
        producer = asyncio.create_task(produce())
        await turns()
        assert await read(await receiver.receive()) == 1
        await producer


async def test_the_same_object_twice_in_a_queue():
    x, queue = await old_array(), asyncio.Queue()

    async def produce():
        queue.put_nowait(None)
        fill_slowly(x)
        queue.put_nowait(None)

    producer = asyncio.create_task(produce())
    await turns()
    first = asyncio.create_task(queue.get())
    await turns()
    await queue.get()
    assert await read(x) == 1
    await asyncio.gather(producer, first)


async def test_an_async_generator_stepped_by_several_tasks():
    x = await old_array()

    async def values():
        for value in (1.0, 2.0, 3.0):
            fill_slowly(x, value)
            yield value

    generator = values()
    while value := await asyncio.ensure_future(anext(generator, 0)):
        assert await read(x) == value


@pytest.mark.parametrize("install", ["before", "after"])
async def test_another_loop_in_another_thread(install):
    x = await old_array()
    other = asyncio.new_event_loop()
    running = asyncio.get_running_loop().run_in_executor(None, other.run_forever)

    def there(coro):
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coro, other))

    async def write_and_fail():
        fill_slowly(x, 2.0)
        raise KeyError

    try:
        if install == "before":
            await there(small_job())
        fill_slowly(x)
        assert await there(read(x)) == 1
        with pytest.raises(KeyError):
            await there(write_and_fail())
        assert await read(x) == 2
    finally:
        other.call_soon_threadsafe(other.stop)
        await running
        other.close()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
class TestTasksStartedEagerlyByHand:
    """As aiohttp starts its handlers."""

    @staticmethod
    def start(coro):
        return asyncio.Task(coro, loop=asyncio.get_running_loop(), eager_start=True)

    async def test_later_steps_follow_the_first(self):
        x = await old_array()

        async def handler():
            fill_slowly(x)
            await asyncio.sleep(0.001)
            return await read(x)

        assert await self.start(handler()) == 1

    async def test_one_of_ours_that_has_ended_at_once_can_be_printed(self):
        task = asyncio.create_task(turns(0))
        assert "turns" in repr(task)
        await task

    async def test_their_joiner_sees_them_finished(self):
        async def handler():
            await turns()
            return [aiogpu.testing.delay(SLOW)]

        assert (await self.start(handler()))[0].done()

    async def test_their_joiner_can_be_cancelled_while_they_drain(self):
        async def handler():
            await turns()
            latches.append(Latch())

        latches = []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self.start(handler()), SLOW)
        assert not latches[0].done()
        latches[0].release()

    async def test_their_errors_are_their_own(self):
        async def handler():
            aiogpu.testing.fail(KeyError())
            await gate.wait()

        gate = asyncio.Event()
        task = self.start(handler())
        await aiogpu.synchronize()
        gate.set()
        with pytest.raises(KeyError):
            await task

    @pytest.mark.devices(2)
    async def test_their_scopes_are_their_own(self, xp):
        async def handler():
            with aiogpu.device(1):
                await turns()
                inside = xp.zeros(4).device.id
            return inside, xp.zeros(4).device.id

        assert await self.start(handler()) == (1, 0)
        assert xp.zeros(4).device.id == 0


class TestNoFalseOrdering:
    """Each runs beside a kernel that does not end until the test does."""

    @pytest.fixture
    def stall(self):
        latches = []
        yield lambda: latches.append(Latch(60)) or latches[-1]
        for latch in latches:
            latch.release()

    async def test_an_unrelated_request(self, stall):
        async def slow():
            await stall()

        task = asyncio.create_task(slow())
        await turns()
        await promptly(asyncio.create_task(small_job()))
        task.cancel()

    @pytest.mark.parametrize("group", [None, asyncio.TaskGroup, anyio.create_task_group])
    async def test_the_request_after_a_cancelled_one(self, stall, group):
        async def slow():
            asyncio.current_task().cancel()
            await stall()

        async def accept(spawn):
            done = asyncio.Event()

            async def quick():
                await small_job()
                done.set()

            spawn(slow)
            await turns(10)
            spawn(quick)
            await promptly(done.wait())

        if group is None:
            tasks = []
            await accept(lambda fn: tasks.append(asyncio.create_task(fn())))
        elif group is asyncio.TaskGroup:
            async with group() as tg:
                await accept(lambda fn: tg.create_task(fn()))
        else:
            async with group() as tg:

                async def scoped(fn):
                    if fn is slow:
                        with anyio.move_on_after(0):
                            await stall()
                    else:
                        await fn()

                await accept(lambda fn: tg.start_soon(scoped, fn))
                tg.cancel_scope.cancel()

    async def test_a_child_that_only_does_io(self, stall):
        latch = stall()
        assert await promptly(asyncio.create_task(asyncio.sleep(0.001, "reply"))) == "reply"
        latch.release()

    async def test_an_item_is_not_lost_to_a_timeout(self, stall):
        queue = asyncio.Queue()
        getter = asyncio.create_task(asyncio.wait_for(asyncio.create_task(queue.get()), 2))
        await turns()
        latch = stall()
        queue.put_nowait("item")
        assert await getter == "item"
        latch.release()

    async def test_a_task_that_worked_earlier_does_not_wait_for_what_it_passes_on(self, stall):
        queue = asyncio.Queue()

        async def relay():
            await small_job()
            return await queue.get()

        task = asyncio.create_task(relay())
        await asyncio.sleep(SLOW)
        latch = stall()
        queue.put_nowait("item")
        assert await promptly(task) == "item"
        latch.release()

    @pytest.mark.parametrize("kind", ["asyncio", "anyio"])
    async def test_a_producer_on_a_bounded_queue(self, stall, kind):
        queue = asyncio.Queue(1)
        sender, receiver = anyio.create_memory_object_stream(1)
        put, get = (queue.put, queue.get) if kind == "asyncio" else (sender.send, receiver.receive)

        async def consume():
            await turns(20)
            stall()
            while True:
                await get()

        with sender, receiver:
            consumer = asyncio.create_task(consume())
            for item in range(6):
                await put(item)
            await promptly(small_job())
            consumer.cancel()

    async def test_an_item_waits_only_for_its_own_work(self, stall):
        queue = asyncio.Queue()

        async def produce():
            queue.put_nowait("early")
            stall()
            queue.put_nowait("late")

        producer = asyncio.create_task(produce())
        await turns()
        await queue.get()
        await promptly(small_job())
        producer.cancel()

    @pytest.mark.parametrize("how", ["await", "synchronize", "sleep"])
    async def test_a_task_that_starts_while_200_others_wait(self, backend, stall, how):
        async def wait(latch):
            await {"await": lambda: latch, "synchronize": aiogpu.synchronize}.get(
                how, asyncio.Event().wait
            )()

        async def parent():
            latch = stall()
            await asyncio.gather(*(wait(latch) for _ in range(200)))

        task = asyncio.create_task(parent())
        await turns()
        await promptly(asyncio.gather(*(small_job() for _ in range(20))))
        assert len(backend.streams) < 64
        task.cancel()

    async def test_200_tasks_that_have_worked_and_now_only_wait(self, stall):
        gate, ready = asyncio.Event(), asyncio.Semaphore(0)

        async def waiter():
            await small_job()
            ready.release()
            await gate.wait()
            await asyncio.sleep(60)

        async def opener():
            stall()
            gate.set()

        tasks = []
        for _ in range(200):
            tasks.append(asyncio.create_task(waiter()))
            await ready.acquire()
        tasks.append(asyncio.create_task(opener()))
        await turns()
        await promptly(asyncio.gather(*(small_job() for _ in range(20))))
        for task in tasks:
            task.cancel()

    async def test_locks_are_not_leaked_by_cancellation(self, stall):
        lock = asyncio.Lock()

        async def hold():
            async with lock:
                await stall()

        holder = asyncio.create_task(hold())
        await turns()
        waiter = asyncio.create_task(lock.acquire())
        await turns()
        await cancel(holder)
        assert await promptly(waiter)
