"""`aiogpu.map`."""

import asyncio
import gc
import itertools
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, promptly, read, turns

pytestmark = pytest.mark.usefixtures("installed")


async def double(n):
    delay(0.003 * (n % 3))
    return await read(await aiogpu.launch(aiogpu.xp.full, 4, 2.0 * n))


async def numbers(count):
    for n in range(count):
        await turns(1)
        yield n


@pytest.mark.parametrize("source", [range, numbers])
@pytest.mark.parametrize("count", [0, 1, 20])
async def test_results_come_in_order(source, count):
    assert [r async for r in aiogpu.map(double, source(count), limit=3)] == [
        *range(0, 2 * count, 2)
    ]


async def test_a_source_may_refill_one_buffer():
    def chunks():
        buffer = np.zeros(1)
        for n in range(4):
            buffer[0] = n
            yield buffer

    async def echo(chunk):
        return (await aiogpu.download(await aiogpu.upload(chunk)))[0]

    assert [n async for n in aiogpu.map(echo, chunks())] == [0, 1, 2, 3]


LARGE = 600_000


async def slow_echo(chunk):
    delay(SLOW)
    return await read(await aiogpu.upload(chunk))


@pytest.mark.parametrize("kind", ["array", "row", "mapped"])
async def test_also_a_large_one(kind, tmp_path):
    buffer = {
        "array": lambda: np.zeros(LARGE),
        "row": lambda: np.zeros((2, LARGE))[1],
        "mapped": lambda: np.memmap(tmp_path / "ring", float, "w+", shape=2 * LARGE),
    }[kind]()

    def chunks():
        for n in range(3):
            buffer[:LARGE] = n
            yield buffer[:LARGE]

    assert [n async for n in aiogpu.map(slow_echo, chunks())] == [0, 1, 2]


async def test_also_through_a_new_array_each_time():
    def chunks():
        raw = bytearray(8 * LARGE)
        for n in range(5):
            np.frombuffer(raw)[1] = n
            yield np.frombuffer(raw)

    async def total(chunk):
        delay(SLOW / 3)
        return await read((await aiogpu.upload(chunk)).sum())

    assert [n async for n in aiogpu.map(total, chunks())] == [0, 1, 2, 3, 4]


async def test_rows_that_it_takes_are_writable():
    async def double_in_place(row):
        delay(SLOW)
        (x,) = await asyncio.gather(aiogpu.upload(row))
        await aiogpu.download(x * 2.0, out=row)

    rows = np.ones((3, LARGE))
    assert len([_ async for _ in aiogpu.map(double_in_place, rows)]) == 3
    assert (rows == 2).all()


async def test_a_source_of_new_arrays_works_during_their_uploads():
    async def send(chunk):
        latches.append(Latch())
        return await read(await aiogpu.upload(chunk))

    def chunks():
        yield np.ones(LARGE)
        latches.pop().release()

    latches = []
    assert await promptly(anext(aiogpu.map(send, chunks()))) == 1


async def test_a_timeout_does_not_look_like_the_end():
    results = aiogpu.map(asyncio.Event.wait, [asyncio.Event()])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(results), 0.01)
    with pytest.raises(aiogpu.AiogpuError, match="stopped by a cancel or a timeout"):
        await anext(results)


async def test_a_break_frees_the_other_results_without_the_collector():
    async def make(n):
        made.append(weakref.ref(result := np.zeros(n)))
        return result

    made = []
    gc.disable()
    try:
        async for _ in aiogpu.map(make, range(100), limit=3):
            await turns(10)
            break
        await turns(10)
        assert len(made) > 2 and [ref() for ref in made[1:]] == [None] * len(made[1:])
    finally:
        gc.enable()


async def test_items_overlap_up_to_the_limit_and_hold_their_slot_while_the_device_works():
    pulled, latches = [], []

    def endless():
        for n in itertools.count():
            pulled.append(n)
            yield n

    async def stall(n):
        latches.append(Latch())
        return n

    results = aiogpu.map(stall, endless(), limit=3)
    await turns()
    assert pulled == []
    first = asyncio.ensure_future(anext(results))
    await asyncio.sleep(SLOW)
    assert (pulled, len(latches), first.done()) == ([0, 1, 2], 3, False)
    latches[0].release()
    assert await first == 0
    await asyncio.sleep(SLOW)
    assert pulled == [0, 1, 2, 3]
    await results.aclose()
    for latch in latches:
        latch.release()


async def test_a_result_does_not_wait_for_a_slow_source():
    async def one_then_silence():
        yield 1
        await asyncio.Event().wait()

    async for result in aiogpu.map(double, one_then_silence()):
        assert result == 2
        break


async def test_later_items_do_not_wait_for_the_consumers_work():
    got = []
    async for result in aiogpu.map(double, range(6), limit=2):
        got.append(result)
        if not result:
            latch = Latch()
    assert len(got) == 6 and not latch.done()
    latch.release()


@pytest.mark.parametrize("ending", ["error", "error in the source", "break", "cancel"])
async def test_stopping_leaves_no_task(ending):
    got, before = [], asyncio.all_tasks()

    def source():
        yield from range(3 if ending == "error in the source" else 1000)
        raise KeyError

    async def work(n):
        if n == 3 and ending == "error":
            raise KeyError
        await asyncio.sleep(0.002 if n < 3 else 60)
        return n

    async def consume():
        async for n in aiogpu.map(work, source(), limit=6):
            got.append(n)
            if n == 2 and ending == "break":
                break
            if n == 2 and ending == "cancel":
                asyncio.current_task().cancel()

    (outcome,) = await promptly(asyncio.gather(consume(), return_exceptions=True))
    await turns()
    expected = {"break": type(None), "cancel": asyncio.CancelledError}.get(ending, KeyError)
    assert (got, type(outcome)) == ([0, 1, 2], expected)
    assert asyncio.all_tasks() == before


async def test_progress(capsys):
    seen = []
    assert len([r async for r in aiogpu.map(double, [0, 1, 2], progress=seen.append)]) == 3
    assert sorted((c.position, c.result, c.total) for c in seen) == [
        (0, 0, 3),
        (1, 2, 3),
        (2, 4, 3),
    ]
    assert [c.done for c in seen] == [1, 2, 3]
    assert len([r async for r in aiogpu.map(double, range(4), progress=True)]) == 4
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "options", "error"),
    [((range(3), double), {}, TypeError), ((double, []), {"limit": 0}, ValueError)],
)
async def test_bad_input(args, options, error):
    with pytest.raises(error, match=r"map\(\)"):
        aiogpu.map(*args, **options)


async def test_a_function_that_raises_stop_async_iteration_is_an_error():
    async def fn(item):
        raise StopAsyncIteration

    with pytest.raises(RuntimeError, match="raised StopAsyncIteration"):
        [result async for result in aiogpu.map(fn, range(3))]


async def test_two_consumers_get_each_item_once():
    async def consume():
        return [result async for result in results]

    results = aiogpu.map(lambda n: asyncio.sleep(0.001 * (n % 2), n), range(20), limit=3)
    first, second = await asyncio.gather(consume(), consume())
    assert first and second and sorted(first + second) == list(range(20))


async def test_a_plain_function_is_launched(xp):
    async def coroutine(x):
        return x + x

    class Awaits:
        async def __call__(self, x):
            return x + x

    def slowly(x):
        aiogpu.testing.delay(0.01)
        return x + x

    items = [xp.full(4, float(n)) for n in range(3)]
    for fn in (slowly, Awaits(), lambda x: coroutine(x), lambda x: aiogpu.launch(slowly, x)):
        results = [y async for y in aiogpu.map(fn, items)]
        assert [y[0] for y in await aiogpu.download(results)] == [0, 2, 4]
    assert [y.shape async for y in aiogpu.map(xp.zeros, [1, 2])] == [(1,), (2,)]
    with pytest.raises(ZeroDivisionError):
        await anext(aiogpu.map(lambda n: 1 / n, [0]))
