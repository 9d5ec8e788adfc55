"""A new array is ready wherever it is first used, however it got there."""

import asyncio
import operator
import threading

import pytest

import aiogpu
from aiogpu.testing import Latch
from tests.helpers import copy_kernel, fill_slowly, old_array, promptly, read, turns

pytestmark = pytest.mark.usefixtures("installed")


def new_ones():
    x = aiogpu.xp.empty(4)
    fill_slowly(x)
    return x


async def through_a_dict(use, make=new_ones):
    """Runs `use` on an array that reaches it with no synchronisation at all."""
    box = {}

    async def consume():
        while not box:
            await turns(1)
        return await use(box["x"])

    async def produce():
        await turns()
        box["x"] = make()

    return (await asyncio.gather(consume(), produce()))[0]


def assigned(x):
    y = aiogpu.xp.empty(4)
    y[...] = x
    return y


USES = {
    "download": lambda x: x,
    "operator": lambda x: x * 1.0,
    "right operand": lambda x: aiogpu.xp.zeros(4) + x,
    "function": lambda x: aiogpu.xp.add(x, 0.0),
    "method": lambda x: x.copy(),
    "view": lambda x: x[1:].T,
    "assignment": assigned,
}


@pytest.mark.parametrize("how", ["plain", "launch", "closure", "to_thread"])
@pytest.mark.parametrize("use", USES)
async def test_first_use(use, how):
    async def consume(x):
        if how == "plain":
            return await read(USES[use](x))
        if how == "closure":
            return await read(await aiogpu.launch(lambda: USES[use](x)))
        return await read(await getattr(aiogpu, how)(USES[use], x))

    assert await through_a_dict(consume) == 1


async def test_use_as_an_output(xp):
    zeros = await old_array()

    async def overwrite(x):
        xp.add(zeros, 5.0, out=x)
        await asyncio.sleep(0.05)
        return await read(x)

    assert await through_a_dict(overwrite) == 5


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("call", [operator.call, aiogpu.launch])
async def test_a_raw_kernel(call):
    target, kernel = await old_array(), copy_kernel()
    kernel((1,), (4,), (await old_array(), target))

    async def consume(x):
        call(kernel, (1,), (4,), (x, target))
        return await read(target)

    assert await through_a_dict(consume) == 1


async def test_a_view_that_its_maker_left():
    assert await through_a_dict(read, lambda: new_ones()[::2]) == 1


async def test_a_lazily_filled_cache():
    cache = {}

    async def request():
        if not cache:
            cache["weights"] = new_ones()
        return await read(cache["weights"] + 1.0)

    assert await asyncio.gather(*(request() for _ in range(5))) == [2] * 5


async def test_written_after_a_spawn_in_the_same_step(xp):
    x = xp.zeros(4)

    async def later():
        await turns(1)
        return await read(x)

    child = asyncio.create_task(later())
    fill_slowly(x)
    assert await child == 1


@pytest.mark.parametrize("looker", ["callback", "thread"])
async def test_a_look_from_outside_tasks_leaves_it_ordered(looker):
    async def consume(x):
        if looker == "callback":
            asyncio.get_running_loop().call_soon(lambda: x.shape)
        else:
            threading.Thread(target=lambda: x.shape).start()
        await asyncio.sleep(0.002)
        return await read(x)

    assert await through_a_dict(consume) == 1


async def test_a_view_of_finished_memory_is_not_new():
    old, latches = await old_array(), []

    def view_behind_a_latch():
        latches.append(Latch())
        return old[1:]

    async def consume(x):
        value = await promptly(read(x))
        latches[0].release()
        return value

    assert await through_a_dict(consume, view_behind_a_latch) == 0


async def test_it_is_an_ordinary_array_once_used(xp):
    async def kind(x):
        assert isinstance(x, xp.ndarray)
        return type(x + 1.0), type(x[1:]), type(x)

    assert await through_a_dict(kind) == (xp.ndarray,) * 3
