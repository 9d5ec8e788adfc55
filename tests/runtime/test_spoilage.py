"""A failed launch's output is handed to nobody, and other arrays still are."""

import asyncio
import math
import random
import traceback
from functools import partial
from types import SimpleNamespace

import pytest

import aiogpu
from aiogpu import download, launch
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, old_array, read, turns

pytestmark = pytest.mark.usefixtures("backend")

FAILURES = {
    "out=": lambda xp, out: launch(xp.add, out, xp.zeros(3), out=out),
    "by position": lambda xp, out: launch(xp.add, xp.zeros(3), 1.0, out),
    "a function": lambda xp, out: launch(lambda target: int("no"), out),
    "a closure": lambda xp, out: launch(lambda: out.fill(int("no"))),
}


@pytest.mark.parametrize("fetched", [lambda x: x, lambda x: x[1:], lambda x: x * 2.0])
@pytest.mark.parametrize("failure", FAILURES)
async def test_a_download_raises_the_error_once(xp, failure, fetched):
    out, other = await old_array(), await old_array()
    FAILURES[failure](xp, out)
    assert await read(other) == 0
    with pytest.raises(ValueError):
        await download(fetched(out))
    assert await read(out) == 0


@pytest.mark.parametrize("part", [slice(None), slice(1, 3)])
async def test_after_a_write_to_some_of_it(xp, part):
    out, where = await old_array(), await aiogpu.upload([0, 1, 2, 9])
    await look_up.compile(out, out, where)
    look_up(out, xp.zeros(4), where)
    out[part][where[:1]] = 1
    with pytest.raises(aiogpu.KernelError):
        await download(out[1:3])


async def test_through_a_copy(xp):
    out = await old_array()
    FAILURES["out="](xp, out)
    copy = await aiogpu.copy(out)
    with pytest.raises(ValueError):
        await download(copy)


async def test_in_another_task_too(xp):
    out = await old_array()
    FAILURES["out="](xp, out)
    with pytest.raises(ValueError):
        await asyncio.create_task(read(out))


async def test_an_input_can_still_be_downloaded(xp):
    x = await old_array()
    failed = launch(xp.add, x, xp.zeros(3))
    assert await read(x) == 0
    with pytest.raises(ValueError):
        await failed


@pytest.mark.parametrize("fetched", [lambda x: x, lambda x: x * 2.0])
async def test_after_a_kernel_that_fails_on_the_device(xp, fetched):
    out, where = await old_array(), await aiogpu.upload([0, 1, 2, 9])
    await look_up.compile(out, out, where)
    delay(SLOW)
    look_up(out, xp.zeros(4), where)
    with pytest.raises(aiogpu.KernelError):
        await download(fetched(out))


@pytest.mark.parametrize("launches", [0, 20])
@pytest.mark.parametrize("level", ["normal", "high"])
async def test_every_task_that_has_asked_already_hears_of_it(xp, launches, level):
    async def fetch(steps):
        with aiogpu.priority(level):
            y = out
            for _ in range(steps):
                y = await turns(1) or y * 2.0 + out
            return await download(y)

    out, other, where = await old_array(), await old_array(), await aiogpu.upload([0, 1, 2, 3])
    for _ in range(launches):  # a kernel that is launched often takes a shortcut
        await look_up(out, other, where)
    await look_up.compile(out, other, where := where + 1)
    await launch(lambda: out * 2.0 + out)
    with Latch():
        look_up(out, other, where)
        tasks = [asyncio.create_task(fetch(steps)) for steps in (0, 0, 1, 3)]
        innocent = download(other * 2.0)
        await turns(8)
    assert not (await innocent).any()
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(error) for error in errors] == [aiogpu.KernelError] * 4
    await download(out)


async def test_a_kernel_that_is_still_being_compiled(xp):
    @aiogpu.kernel
    def shift(out, where):
        out[where[aiogpu.lang.index()] + 1] = 1

    async def fetch():
        return await download(out * 2.0)

    out, where = await old_array(), await aiogpu.upload([0, 1, 2, 3])
    shift(out, where)
    with pytest.raises(aiogpu.KernelError):
        await asyncio.create_task(fetch())


async def test_a_function_that_raised_leaves_what_other_tasks_read_alone():
    def scale(weights):
        weights = weights.copy()
        weights *= int("no")

    async def careless():
        launch(scale, weights)
        await asyncio.wait([careful])

    async def use():
        await turns()
        return await read(weights * 2.0), await read(weights)

    weights = await old_array()
    careful = asyncio.create_task(use())
    with pytest.raises(ValueError):
        await asyncio.create_task(careless())
    assert await careful == (0, 0)


@pytest.mark.parametrize("call", ["function", "method", "partial"])
async def test_but_not_what_it_was_plainly_to_write(call):
    def step(self, weights):
        self.total += weights * int("no")

    async def use():
        await turns()
        assert await read(weights) == 0
        await read(state.total)

    state, weights = SimpleNamespace(total=await old_array()), await old_array()
    older = asyncio.create_task(use())
    if call == "function":
        launch(step, state, weights)
    else:
        launch(step.__get__(state) if call == "method" else partial(step, state), weights)
    with pytest.raises(ValueError):
        await older
    assert "state.total" in "".join(traceback.format_exception(older.exception()))


async def test_nor_what_its_children_read(xp):
    out = await old_array()
    FAILURES["a function"](xp, out)
    with pytest.raises(ValueError):
        await asyncio.create_task(read(out))


@pytest.mark.parametrize("fetch", [lambda x: x.get(), lambda x: float((x * 2.0)[0])])
@pytest.mark.parametrize("launches", [1, 20])
@pytest.mark.parametrize("where", [lambda read: read(), lambda read: aiogpu.run(call(read))])
def test_a_blocking_read_raises_too(xp, fetch, launches, where):
    def read_back():
        out, indices = xp.zeros(4), xp.arange(4)
        for _ in range(launches):  # a kernel that is launched often takes a shortcut
            look_up(out, xp.zeros(4), indices)
        look_up(out, xp.zeros(4), indices + 1)
        with pytest.raises(aiogpu.KernelError):
            fetch(out)
        fetch(out)

    where(read_back)


async def test_also_after_a_function_that_raised(xp):
    out = await old_array()
    FAILURES["a function"](xp, out)
    with pytest.raises(ValueError):
        out.get()


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("shared", ["counter", "generator", "constant", "scratch", "rows"])
async def test_a_bad_request_fails_alone(xp, shared, size):
    async def request(n):
        out = {"scratch": memory[0], "rows": memory[n]}.get(shared)
        out = xp.zeros(size) if out is None else out
        delay(SLOW / 3)
        look_up(out, table, good + size if n == 0 else good)
        y = out * 2.0
        if shared == "counter":
            counter[...] += 1
            y = y + 0 * counter
        elif shared == "generator":
            y = y + 0 * xp.random.random(size)
        elif shared == "constant":
            y = y + cache.setdefault("zero", xp.zeros(size))
        await turns()
        if n == 0:
            await asyncio.wait(tasks[1:])
        return await read(y)

    memory, table, good = xp.zeros((3, size)), xp.ones(size), xp.arange(size)
    counter, cache = xp.zeros(1), {}
    await look_up(memory[0], table, good)
    tasks = [asyncio.create_task(request(n)) for n in range(3)]
    bad, *others = await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(bad, aiogpu.KernelError) and others == [2, 2]


@pytest.mark.parametrize("pause", [0, SLOW])
async def test_only_what_comes_from_it_and_until_each_error_is_seen(xp, pause):
    outs, table, good = [xp.zeros(4) for _ in range(3)], xp.ones(4), xp.arange(4)
    await look_up(outs[0], table, good)
    delay(pause)
    first = look_up(outs[0], table, good + 1)
    look_up(outs[1], table, good + 1)
    look_up(outs[2], table, good + 0)
    fine, mixed = outs[2] * 2.0, xp.add(outs[0], outs[1], out=xp.zeros(4))
    assert await read(fine) == 2
    for awaitable in (lambda: first, lambda: download(mixed)):
        with pytest.raises(aiogpu.KernelError):
            await awaitable()
    await download(mixed)


@pytest.mark.parametrize("seed", range(16))
async def test_whichever_of_several_errors_is_seen_first(xp, seed):
    rng, table, good = random.Random(seed), xp.ones(4), xp.arange(4)
    outs, launches = [xp.zeros(4) for _ in range(4)], []
    await look_up(outs[0], table, good)
    for out in outs:
        delay(rng.choice([0, 0.01]))
        launches.append(look_up(out, table, good + (out is not outs[-1])))
        await asyncio.sleep(rng.choice([0, 0.02]))
    mixed = sum(rng.sample(outs, 4))
    *seen, last = rng.sample(launches[:-1], 3)
    for failed in seen:
        with pytest.raises(aiogpu.KernelError):
            await failed
    with pytest.raises(aiogpu.KernelError) as raised:
        await download(mixed)
    assert raised.value is last.exception()


async def test_a_kernel_in_to_thread_fails_its_task(xp):
    out = await old_array()
    with pytest.raises(aiogpu.KernelError):
        await aiogpu.to_thread(look_up, out, xp.zeros(4), xp.arange(1, 5))
        await aiogpu.synchronize()


@pytest.mark.parametrize("pause", [0, SLOW])
@pytest.mark.parametrize("select", [lambda x: x.nonzero()[0], lambda x: x[x > 0]])
async def test_nor_is_a_size_that_comes_from_it(xp, select, pause):
    out, table, good = xp.zeros(4), xp.ones(4), xp.arange(4)
    await look_up(out, table, good)
    delay(pause)
    look_up(out, table, good + 1)
    with pytest.raises(aiogpu.KernelError):
        len(select(out))
    await look_up(out, table, good)
    assert len(select(out)) == 4


def test_without_a_loop(xp):
    look_up(out := xp.zeros(4), xp.zeros(4), xp.arange(1, 5))
    with pytest.raises(aiogpu.KernelError):
        float(out.sum())


@pytest.mark.parametrize("seed", range(20))
async def test_random_programs(xp, seed):
    async def work():
        for _ in range(6):
            a, b, c = rng.sample(range(5), 3)
            match rng.choice(["kernel", "add", "new", "part", "copy", "download"]):
                case "kernel":
                    look_up(arrays[a], arrays[b], good)
                case "add":
                    xp.add(arrays[c], arrays[b], out=arrays[a])
                case "new":
                    arrays[a] = arrays[b] * 2.0
                case "part":
                    xp.add(arrays[b][2:], 1.0, out=arrays[a][2:])
                case "copy":
                    aiogpu.copy(arrays[b], out=arrays[a])
                case "download":
                    downloads.append((download(arrays[b]), b in spoilt))
                    continue
            (spoilt.add if b in spoilt else spoilt.discard)(a)
            await asyncio.sleep(rng.choice([0, 0.001]))

    rng, arrays = random.Random(seed), [await old_array() for _ in range(5)]
    good, spoilt, downloads = await aiogpu.upload([0, 1, 2, 3]), {0}, []
    await look_up(arrays[0], arrays[1], good)
    delay(rng.choice([0, 0.005]))
    look_up(arrays[0], arrays[1], good + 1)
    downloads.append((download(arrays[0]), True))
    await asyncio.gather(work(), work(), work())
    downloads += [(download(x), n in spoilt) for n, x in enumerate(arrays)]
    await asyncio.wait([queued for queued, _ in downloads])
    assert all(queued.exception() for queued, is_spoilt in downloads if is_spoilt)


@pytest.mark.parametrize("seed", range(20))
async def test_random_programs_with_many_failures(xp, seed):
    async def fails(read, *args):
        try:
            await read(*args)
        except aiogpu.KernelError:
            return True
        return False

    async def get(x):
        x.get()

    rng, good = random.Random(seed), xp.arange(4)
    arrays, causes = [xp.zeros(4) for _ in range(5)], [set() for _ in range(5)]
    await look_up(arrays[0], arrays[1], good)
    bad, failed = good + 1, []
    for _ in range(50):
        a, b, c = rng.sample(range(5), 3)
        match rng.choice(["bad", "good", "add", "add", "fresh", "read", "read", "await", "delay"]):
            case "bad":
                arrays[a] = xp.zeros(4)
                failed.append(look_up(arrays[a], arrays[b], bad))
                causes[a] = {*causes[b], failed[-1]}
            case "good":
                arrays[a], causes[a] = xp.zeros(4), causes[b]
                look_up(arrays[a], arrays[b], good)
            case "add":
                arrays[a], causes[a] = arrays[b] + arrays[c], causes[b] | causes[c]
            case "fresh":
                arrays[a], causes[a] = good * 1.0, set()
            case "read":
                is_due = any(not (each._error and each.is_seen(math.inf)) for each in causes[a])
                has_failed = await fails(rng.choice([download, get]), arrays[a])
                assert is_due <= has_failed <= bool(causes[a])
            case "await" if failed:
                assert await fails(rng.choice, failed)
            case "delay":
                delay(0.004)
    await asyncio.gather(*failed, return_exceptions=True)


async def call(function):
    function()


@aiogpu.kernel
def look_up(out, table, where):
    i = aiogpu.lang.index()
    out[i] = table[where[i]]
