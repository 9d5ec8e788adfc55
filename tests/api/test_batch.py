"""`@aiogpu.batch`."""

import asyncio
import contextvars
import gc
import inspect
import random
import threading
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay, fail
from tests.helpers import PATIENCE, SLOW, cancel, promptly, turns

pytestmark = pytest.mark.usefixtures("installed")
on_the_cpu = pytest.mark.backends("cpu")
NEVER = 3600  # seconds


class Model:
    """Doubles numbers, and notes its batches. They wait while `open` is clear."""

    def __init__(self, **options):
        self.batches, self.open = [], asyncio.Event()
        self.open.set()
        self.call = aiogpu.batch(**options)(self._run)

    async def _run(self, items):
        self.batches.append(list(items))
        await self.open.wait()
        return [2 * item for item in items]

    async def start(self, *items):
        tasks = [asyncio.create_task(self.call(item)) for item in items]
        await turns()
        return tasks


@pytest.mark.every_loop
async def test_each_caller_gets_its_own_result(xp):
    @aiogpu.batch(max_size=4)
    async def double(rows):
        sizes.append(len(rows))
        return await aiogpu.upload(np.stack(rows)) * 2.0

    sizes = []
    rows = await asyncio.gather(*(double(np.full(4, float(n))) for n in range(10)))
    assert [row.tolist() for row in await aiogpu.download(rows)] == [[2 * n] * 4 for n in range(10)]
    assert sizes == [4, 4, 2]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@on_the_cpu
async def test_each_object_has_its_own_batches_and_is_not_kept():
    class Scale:
        __eq__ = None  # and so it has no hash

        def __init__(self, factor):
            self.factor = factor

        @aiogpu.batch
        async def apply(self, items):
            """Scales."""
            return [(self.factor * item, len(items)) for item in items]

    two, three = Scale(2), Scale(3)
    results = await asyncio.gather(two.apply(1), three.apply(1), two.apply(5))
    assert results == [(2, 2), (3, 1), (10, 2)]
    assert two.apply.__doc__ == "Scales." and inspect.iscoroutinefunction(two.apply)
    kept = weakref.ref(two)
    del two
    await turns()
    gc.collect()
    assert kept() is None


async def test_batches_overlap_and_items_gather_while_the_device_is_busy():
    @aiogpu.batch(concurrency=2)
    async def hold(items):
        batches.append((items, aiogpu.current_stream(), latch := Latch()))
        if len(batches) > 2:
            latch.release()
        return items

    batches, tasks = [], []
    for n in range(6):
        tasks.append(asyncio.create_task(hold(n)))
        await turns()
    (_, stream, first), (_, other, second) = batches
    assert stream is not other and not any(task.done() for task in tasks)
    second.release()
    assert await promptly(asyncio.gather(*tasks[1:])) == [1, 2, 3, 4, 5]
    assert [items for items, *_ in batches] == [[0], [1], [2, 3, 4, 5]] and not first.done()
    first.release()
    await tasks[0]


async def test_a_batch_follows_only_the_work_on_its_items(xp):
    @aiogpu.batch(max_size=2)
    async def read(arrays):
        return await aiogpu.download(arrays)

    async def late(x):
        delay(SLOW)
        x.fill(1.0)
        return await read(x)

    async def held(x):
        with Latch() as latch:
            await promptly(read(x))
            assert not latch.done()

    x, y = xp.zeros(4), xp.zeros(4)
    await aiogpu.synchronize()
    seen, _ = await asyncio.gather(late(x), held(y))
    assert seen.sum() == 4


@on_the_cpu
@pytest.mark.every_loop
async def test_a_batch_waits_until_it_is_full_or_old():
    model = Model(max_size=3, max_wait=NEVER)
    tasks = await model.start(1, 2)
    assert model.batches == []
    assert await promptly(asyncio.gather(*tasks, model.call(3))) == [2, 4, 6]
    assert await promptly(Model(max_wait=0.01).call(1)) == 2


@on_the_cpu
async def test_keys_keep_items_apart_and_the_oldest_goes_first():
    model = Model(key=len, concurrency=1, max_size=2)
    model.open.clear()
    tasks = await model.start("first")
    tasks += await model.start("a", "bb", "cc", "dd", "ee")
    model.open.set()
    await asyncio.gather(*tasks)
    assert model.batches == [["first"], ["a"], ["bb", "cc"], ["dd", "ee"]]
    with pytest.raises(TypeError, match="unhashable"):
        await Model(key=list).call("a")


@pytest.mark.devices(2)
async def test_a_batch_has_its_callers_device_and_none_of_their_context(xp):
    variable = contextvars.ContextVar("variable", default=None)

    @aiogpu.batch
    async def where(items):
        return [(xp.empty(1).device.id, variable.get(), len(items))] * len(items)

    async def ask(device):
        variable.set("a request's")
        with aiogpu.device(device):
            return await where(None)

    assert await asyncio.gather(*map(ask, (1, 0, 1))) == [(1, None, 2), (0, None, 1), (1, None, 2)]


@on_the_cpu
@pytest.mark.every_loop
async def test_cancelling_drops_a_waiting_item_and_stops_no_batch():
    model = Model(concurrency=1, backlog=2)
    model.open.clear()
    running = await model.start(1, 2)
    waiting = await model.start(3, 4)
    with pytest.raises(asyncio.QueueFull, match=r"Model._run has 2 items waiting"):
        model.call(5).send(None)  # without suspending
    await cancel(running[0]), await cancel(waiting[0])
    waiting += await model.start(6)
    model.open.set()
    assert await asyncio.gather(running[1], *waiting[1:]) == [4, 8, 12]
    assert model.batches == [[1, 2], [4, 6]]


@on_the_cpu
@pytest.mark.one_loop
async def test_a_batch_that_everybody_left_never_runs():
    model = Model(max_wait=NEVER, max_size=2)
    await cancel(*await model.start(1))
    tasks = [asyncio.create_task(model.call(n)) for n in (2, 3)]
    await asyncio.sleep(0)  # it is full, and about to start
    for task in tasks:
        task.cancel()
    await turns()
    assert model.batches == [] and asyncio.all_tasks() == {asyncio.current_task()}


async def test_errors_reach_only_those_whom_they_concern():
    class Stop(StopIteration):
        pass

    @aiogpu.batch(max_size=2)
    async def check(items):
        seen.extend(items)
        if "raises" in items:
            raise ValueError
        if "launch" in items:
            fail(KeyError())
        if "cancels" in items:
            raise asyncio.CancelledError
        return [{"bad": OSError(), "stop": Stop()}.get(item, item) for item in items]

    seen, items = [], ["raises", "a", "launch", "b", "cancels", "c", "bad", "d", "stop", "e"]
    results = await asyncio.gather(*map(check, items), return_exceptions=True)
    assert list(map(type, results)) == [
        *[ValueError] * 2,
        *[KeyError] * 2,
        *[aiogpu.AiogpuError] * 2,
        *(OSError, str, RuntimeError, str),
    ]
    assert seen == items and await check("later") == "later"


@on_the_cpu
@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([1], "returned 1 results for 2 items"),
        (np.zeros(3), "returned 3 results for 2 items"),
        (None, "not a NoneType"),
        ({"a": 1, "b": 2}, "not a dict"),
        ("ab", "not a str"),
        (np.zeros(()), "not a single value"),
        (type("Frame", (list,), {"columns": "ab"})("ab"), "a list of its rows"),
        (type("Short", (list,), {"__len__": lambda _: 2})([1]), "returned 1 results for 2"),
        (type("Pending", (), {"__await__": iter})(), "return await"),
    ],
)
async def test_the_wrong_results(results, message):
    @aiogpu.batch
    async def wrong(items):
        items.clear()
        return results

    for error in await promptly(asyncio.gather(wrong(1), wrong(2), return_exceptions=True)):
        assert message in str(error)


@on_the_cpu
async def test_a_batch_cannot_call_its_own_function():
    @aiogpu.batch(concurrency=1)
    async def inner(items):
        return await asyncio.gather(*(inner(0) for _ in items)) if any(items) else items

    @aiogpu.batch(concurrency=1)
    async def outer(items):
        return await asyncio.gather(*map(inner, items))

    assert await outer(0) == 0
    with pytest.raises(aiogpu.AiogpuError, match="calls itself"):
        await promptly(inner(1))


@on_the_cpu
async def test_nor_through_another():
    @aiogpu.batch(concurrency=1)
    async def ping(items):
        return [await pong(item) for item in items]

    @aiogpu.batch
    async def pong(items):
        return [await ping(item) for item in items]

    with pytest.raises(aiogpu.AiogpuError, match="ping calls itself"):
        await promptly(ping(1))


async def test_a_second_argument_is_not_taken_for_the_item():
    @aiogpu.batch
    async def shout(texts, upper=False):
        return [text.upper() if upper else text for text in texts]

    assert await shout("a") == "a"
    with pytest.raises(TypeError, match="one item, not 2"):
        await shout("a", False)


async def test_bad_arguments():
    bad = {"max_size": 0, "max_wait": -1, "concurrency": 1.5, "backlog": 0, "key": 3}
    for name, value in bad.items():
        with pytest.raises((TypeError, ValueError), match=name):
            aiogpu.batch(**{name: value})
    with pytest.raises(TypeError, match="seconds for max_wait"):
        aiogpu.batch(max_wait=None)
    with pytest.raises(TypeError, match="key= must give a hashable"):
        await Model(key=list).call("ab")
    with pytest.raises(TypeError, match="async def"):
        aiogpu.batch(lambda items: items)
    with pytest.raises(TypeError, match="max_size=32"):
        aiogpu.batch(32)
    with pytest.raises(TypeError, match="takes one item"):
        await Model().call()


@on_the_cpu
async def test_loops_in_turn_and_at_once():
    @aiogpu.batch(max_wait=0.001)
    async def whose(items):
        return [threading.get_ident()] * len(items)

    async def main():
        together.wait()
        assert set(await asyncio.gather(*map(whose, range(50)))) == {threading.get_ident()}
        asyncio.ensure_future(whose(0))  # noqa: RUF006 - the loop's end cancels it
        await asyncio.sleep(0)

    together = threading.Barrier(2, timeout=PATIENCE)
    for _ in range(2):
        await asyncio.gather(*(asyncio.to_thread(aiogpu.run, main()) for _ in range(2)))


@on_the_cpu
@pytest.mark.parametrize("seed", range(8))
async def test_random_traffic(seed):
    chance = random.Random(seed)
    size, width = chance.randint(1, 5), chance.randint(1, 3)
    ran, running, tasks = [], set(), []

    @aiogpu.batch(max_size=size, concurrency=width, max_wait=seed % 2 / 1e3, key=lambda n: n % 3)
    async def negate(items):
        running.add(items[0])
        assert len(items) <= size and len(running) <= width and len({n % 3 for n in items}) == 1
        assert not any(tasks[n].cancelling() for n in items)
        ran.extend(items)
        await turns(chance.randrange(6))
        running.remove(items[0])
        return [-n for n in items]

    for n in range(300):
        tasks.append(asyncio.create_task(negate(n)))
        await turns(chance.randrange(2))
        if chance.random() < 0.3:
            chance.choice(tasks[-8:]).cancel()
    await promptly(asyncio.wait(tasks))
    assert all(task.cancelled() or task.result() == -n for n, task in enumerate(tasks))
    assert len(ran) == len(set(ran))
    await turns(20)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@on_the_cpu
async def test_a_loop_that_is_closed_with_callers_waiting_is_not_kept(caplog):
    def abandon():
        loop = asyncio.new_event_loop()
        task = loop.create_task(model.call(1))
        loop.run_until_complete(turns())
        loop.close()
        return weakref.ref(task)

    model = Model(max_wait=NEVER)
    kept = await asyncio.to_thread(abandon)
    gc.collect()
    assert kept() is None and "Task was destroyed" in caplog.text
    caplog.clear()
