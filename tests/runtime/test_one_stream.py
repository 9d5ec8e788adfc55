"""A program gives the values of one stream, and work that does not conflict still overlaps."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiogpu
from aiogpu import download, launch
from aiogpu.testing import Latch, delay
from tests.helpers import PATIENCE, SLOW, fill_slowly, old_array, promptly, read, small_job, turns

pytestmark = pytest.mark.usefixtures("backend")


async def test_tasks_that_share_a_total(xp):
    total = await old_array()

    async def count():
        for _ in range(50):
            await launch(xp.add, total, 1.0, out=total)

    await asyncio.gather(*(count() for _ in range(4)))
    assert await read(total) == 200


def polled_event():
    event = asyncio.Event()
    return event.set, event.is_set


def polled_future(make):
    future = make()
    return lambda: future.set_result(None), future.done


SIGNALS = {
    "Event.is_set": polled_event,
    "Future.done": lambda: polled_future(asyncio.get_running_loop().create_future),
    "a bare Future": lambda: polled_future(asyncio.Future),
    "a list": lambda: (lambda box: (lambda: box.append(1), box.__len__))([]),
}


@pytest.mark.parametrize("signal", SIGNALS)
async def test_a_signal_that_wakes_nobody(signal):
    x = await old_array()
    send, arrived = SIGNALS[signal]()

    async def write():
        await turns()
        fill_slowly(x)
        send()

    async def poll():
        while not arrived():
            await asyncio.sleep(0)
        return await read(x)

    assert (await asyncio.gather(poll(), write()))[0] == 1


def add_to(view):
    view += 1.0


PAIRS = {  # the first task's work, the second's, and whether the second must wait
    "read after write": (add_to, lambda x: x * 2.0, True),
    "write after read": (lambda x: x * 2.0, add_to, True),
    "write after write": (add_to, add_to, True),
    "part after whole": (add_to, lambda x: x[1] * 2.0, True),
    "whole after part": (lambda x: add_to(x[1]), lambda x: x * 2.0, True),
    "row and column": (lambda x: add_to(x[1]), lambda x: x[:, 2] * 2.0, True),
    "a reversed view": (lambda x: add_to(x[:2]), lambda x: x[:0:-1] * 2.0, True),
    "readers": (lambda x: x * 2.0, lambda x: x * 2.0, False),
    "rows": (lambda x: add_to(x[:2]), lambda x: add_to(x[2:]), False),
    "columns": (lambda x: add_to(x[:, 0]), lambda x: add_to(x[:, 1]), False),
    "assignments": (lambda x: x.__setitem__(0, 1.0), lambda x: x.__setitem__(1, x[2]), False),
    "a view and metadata": (add_to, lambda x: (x[1:].T, x.shape, len(x), x.dtype), False),
}


@pytest.mark.parametrize("pair", PAIRS)
async def test_conflicts_are_ordered_and_nothing_else_is(pair):
    first, second, waits = PAIRS[pair]
    x, latches = await old_array((4, 4)), []
    first(x), second(x)
    await aiogpu.synchronize()

    async def stalled():
        latches.append(Latch())
        first(x)

    task = asyncio.create_task(stalled())
    await turns()
    queued = launch(second, x)
    await asyncio.wait([queued], timeout=SLOW if waits else PATIENCE)
    assert queued.done() != waits
    latches[0].release()
    await task


async def test_a_write_waits_for_every_reader():
    x = await old_array()

    async def slow_reader(seconds):
        delay(seconds)
        return await read(x + 1.0)

    readers = asyncio.gather(*(slow_reader(SLOW * n) for n in (2, 0, 1, 0, 0)))
    await turns(1)
    x.fill(2.0)
    assert await readers == [1] * 5


async def test_a_reader_does_not_wait_for_the_writers_later_launches():
    x, latches = await old_array(), []

    async def write():
        x.fill(2.0)
        latches.append(Latch())

    task = asyncio.create_task(write())
    await turns()
    assert await promptly(read(x)) == 2
    latches[0].release()
    await task


async def test_a_launched_function_sees_the_values_of_its_call():
    class Solver:
        def step(self):
            self.u = self.u + 1.0

    x, solver = await old_array(), Solver()
    delay(SLOW)
    sums = [launch(lambda: x + float(i)) for i in range(4)]  # noqa: B023
    solver.u = x
    for _ in range(5):
        launch(solver.step)
    assert await read(solver.u) == 5
    assert [await read(await queued) for queued in sums] == [0, 1, 2, 3]


async def test_a_callback_is_in_order_both_ways():
    x, loop = await old_array(), asyncio.get_running_loop()
    ran = []
    loop.call_soon(add_to, x)
    loop.call_soon(loop.call_later, 0, lambda: ran.append((fill_slowly(x, 2.0), add_to(x))))
    fill_slowly(x)
    while not ran:
        await turns(1)
    assert await read(x) == 3


class TestThreads:
    async def test_a_thread_is_in_order_both_ways(self):
        x = await old_array()
        fill_slowly(x)
        thread = threading.Thread(target=add_to, args=[x])
        thread.start()
        thread.join()  # in the middle of this step
        add_to(x)
        assert await read(x) == 3

    def test_threads_that_share_a_total(self, xp):
        total = xp.zeros(4)

        async def tasks():
            async def count():
                for _ in range(40):
                    launch(xp.add, total, 1.0, out=total)
                    add_to(total)
                    await asyncio.sleep(0)

            await asyncio.gather(count(), count())

        def work(n):
            return aiogpu.run(tasks()) if n % 2 else [add_to(total) for _ in range(160)]

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        assert total.get().tolist() == [640] * 4

    def test_a_busy_thread_does_not_starve_another(self, xp):
        x, stop = xp.zeros(4), threading.Event()

        def hog():
            while not stop.is_set():
                add_to(x)
                x.get()

        with ThreadPoolExecutor(2) as threads:
            hogging = threads.submit(hog)
            try:
                threads.submit(lambda: [x.fill(2.0) for _ in range(20)]).result(PATIENCE)
            finally:
                stop.set()
            hogging.result()

    @pytest.mark.parametrize("job", ["a loop", "plain code"])
    def test_nobody_waits_for_another_threads_job(self, xp, job):
        weights, latches, held = xp.full(4, 1.0), [], threading.Event()

        async def stall():
            latches.append(Latch())
            weights * 2.0
            held.set()

        def quick():
            if job == "a loop":
                aiogpu.run(small_job())
            return (weights * 2.0).get().tolist()

        with ThreadPoolExecutor(2) as threads:
            stalled = threads.submit(aiogpu.run, stall())
            held.wait()
            try:
                assert threads.submit(quick).result(PATIENCE) == [2] * 4
            finally:
                latches[0].release()
            stalled.result()

    def test_threads_that_end_hand_their_streams_on(self, backend, xp):
        for _ in range(20):
            thread = threading.Thread(target=lambda: (xp.zeros(4) + 1.0).get())
            thread.start()
            thread.join()
        assert len(backend.streams) < 6


class TestHostArrays:
    @pytest.mark.parametrize(("pinned", "size"), [(False, 8), (True, 8), (False, 500_000)])
    async def test_each_upload_has_the_buffers_value_at_its_call(self, pinned, size):
        buffer, uploads = (aiogpu.empty_pinned if pinned else np.empty)(size), []
        delay(SLOW)
        for n in range(4):
            buffer[:] = n
            uploads.append(aiogpu.upload(buffer))
        assert [await read(await queued) for queued in uploads] == [0, 1, 2, 3]

    @pytest.mark.parametrize("part", [..., slice(1, None)])
    @pytest.mark.parametrize("pinned", [False, True])
    async def test_a_large_buffer_is_read_only_until_then(self, pinned, part):
        buffer = (aiogpu.empty_pinned if pinned else np.empty)(150_000 if pinned else 530_000)
        buffer[:] = 1
        view = buffer[part]
        with Latch():
            uploads = [aiogpu.upload(view), aiogpu.upload(buffer)]
            for name in (view, buffer):
                with pytest.raises(ValueError, match="read-only"):
                    name[0] = 2
        await aiogpu.synchronize()
        view[:] = buffer[-1] = 2
        assert [await read(queued.result()) for queued in uploads] == [1, 1]

    @pytest.mark.parametrize("make", [np.empty, aiogpu.empty_pinned])
    async def test_a_download_may_follow_it_into_the_buffer(self, xp, make):
        buffer, twos = make(600_000), xp.full(600_000, 2.0)
        buffer[:] = 1
        with Latch():
            queued, back = aiogpu.upload(buffer), download(twos, out=buffer)
        time.sleep(SLOW)  # both finish before anybody looks
        assert (await back == 2).all() and await read(await queued) == 1

    async def test_a_large_buffer_that_cannot_be_locked_is_copied_at_once(self):
        buffer = bytearray(5_000_000)
        with Latch():
            queued = aiogpu.upload(buffer)
            buffer[:] = b"\1" * len(buffer)
        assert await read(await queued) == 0

    async def test_tasks_may_fill_the_rest_of_an_array_whose_part_is_awaited(self):
        both = np.zeros((2, 150_000))

        async def send():
            return await aiogpu.upload(both[0])

        with Latch():
            task = asyncio.create_task(send())
            await turns()
            both[1] = 1
        assert await read(await task) == 0

    @pytest.mark.parametrize("size", [8, 150_000])
    async def test_transfers_through_one_buffer_are_ordered_across_tasks(self, xp, size):
        x, y, buffer = xp.full(size, 1.0), xp.full(size, 2.0), np.zeros(size)

        async def fetch():
            delay(SLOW)
            download(x, out=buffer)

        task = asyncio.create_task(fetch())
        await turns()
        queued = aiogpu.upload(buffer)
        assert await download(y, out=buffer) is buffer
        assert await read(await queued) == 1 and (buffer == 2).all()
        await task
