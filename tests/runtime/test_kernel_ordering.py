"""Kernels of different tasks are ordered by their arguments, and compiling keeps the order."""

import asyncio
import importlib
import threading

import numpy as np
import pytest

import aiogpu
from aiogpu import download, lang, upload
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, fill_slowly, old_array, promptly, read, small_job, turns

pytestmark = pytest.mark.usefixtures("installed")


def add_(target, source, amount):
    i = lang.index()
    target[i] = source[i] + amount


add = aiogpu.kernel(add_)


@aiogpu.kernel
def smooth(target, source):
    i = lang.index()
    target[i] = source[i - 1] + source[i + 1]


INNER, LOW, HIGH = range(1, 7), range(4), range(4, 8)
CASES = {  # the first task's work, the second's, and whether the second must wait
    "read after write": (lambda x, y, z: add(x, y, 1), lambda x, y, z: add(z, x, 1), True),
    "write after read": (lambda x, y, z: add(y, x, 1), lambda x, y, z: add(x, z, 1), True),
    "write after write": (lambda x, y, z: add(x, y, 1), lambda x, y, z: add(x, z, 1), True),
    "download after write": (lambda x, y, z: add(x, y, 1), lambda x, y, z: download(x), True),
    "upload after read": (
        lambda x, y, z: add(y, x, 1),
        lambda x, y, z: upload(np.ones(8), x),
        True,
    ),
    "read after upload": (
        lambda x, y, z: upload(np.ones(8), x),
        lambda x, y, z: add(z, x, 1),
        True,
    ),
    "write after download": (lambda x, y, z: download(x), lambda x, y, z: add(x, z, 1), True),
    "overlapping views": (lambda x, y, z: add(x[:5], y, 1), lambda x, y, z: add(x[4:], z, 1), True),
    "a stencil's reach": (
        lambda x, y, z: add(x, y, 1, ndrange=LOW),
        lambda x, y, z: smooth(z, x, ndrange=range(4, 7)),
        True,
    ),
    "readers": (lambda x, y, z: add(y, x, 1), lambda x, y, z: add(z, x, 1), False),
    "reader and download": (lambda x, y, z: add(y, x, 1), lambda x, y, z: download(x), False),
    "halves": (lambda x, y, z: add(x[:4], y, 1), lambda x, y, z: add(x[4:], y, 1), False),
    "odd and even": (lambda x, y, z: add(x[::2], y, 1), lambda x, y, z: add(x[1::2], y, 1), False),
    "disjoint ranges": (
        lambda x, y, z: add(x, x, 1, ndrange=LOW),
        lambda x, y, z: add(x, x, 1, ndrange=HIGH),
        False,
    ),
    "beyond a stencil's reach": (
        lambda x, y, z: add(x, y, 1, ndrange=LOW),
        lambda x, y, z: smooth(z, x, ndrange=range(5, 7)),
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_conflicts_are_ordered_and_nothing_else_is(case):
    first, second, waits = CASES[case]
    arrays, latches = [await old_array(8) for _ in range(3)], []
    await first(*arrays)
    await second(*arrays)

    async def stalled():
        latches.append(Latch())
        first(*arrays)

    task = asyncio.create_task(stalled())
    await turns()
    queued = second(*arrays)
    await asyncio.wait([queued], timeout=SLOW if waits else 5)
    assert queued.done() != waits
    latches[0].release()
    await task


async def test_many_unsynchronised_tasks_lose_no_update():
    x = await old_array(100_000)
    await add.compile(x, x, 1)

    async def bump():
        for _ in range(5):
            add(x, x, 1)
            await turns(1)

    await asyncio.gather(*(bump() for _ in range(10)))
    assert await read(x) == 50


async def test_a_brief_kernel_behind_a_new_array_does_not_block_the_loop(xp):
    y, box = await old_array(), []
    for _ in range(3):
        await add(y, y, 0)

    async def make():
        await turns()
        box.extend([xp.empty(4), Latch()])
        aiogpu.launch(box[0].fill, 2.0)

    task = asyncio.create_task(make())
    while not box:
        await turns(1)
    add(y, box[0], 1)
    assert not box[1].done()
    box[1].release()
    await task
    assert await read(y) == 3


async def test_after():
    x, box = await old_array(), []

    async def other():
        box.append(fill_slowly(x))

    await add.compile(x, x, 1)
    task = asyncio.create_task(other())
    await turns()
    add(x, x, 1, after=box)
    assert await read(x) == 2
    await task


async def test_a_new_array_that_a_kernel_fills_is_ready_anywhere(xp):
    ones, cache = await old_array(), {}
    await add(ones, ones, 1)

    async def make():
        cache["x"] = xp.empty(4)
        delay(SLOW)
        add(cache["x"], ones, 1)

    task = asyncio.create_task(make())
    await turns()
    assert await read(cache["x"] + 1.0) == 3
    await task


@pytest.mark.one_loop
class TestWhileCompiling:
    @pytest.fixture
    def gate(self, backend, monkeypatch):
        """Holds back the compiler."""
        kernels = importlib.import_module(f"aiogpu._{backend.name}.kernels")
        gate, build = threading.Event(), kernels.build
        monkeypatch.setattr(kernels, "build", lambda *args: gate.wait(20) and build(*args))
        yield gate
        gate.set()

    async def test_the_loop_runs_on_and_the_order_is_kept(self, gate):
        x, y, fresh = await old_array(), await old_array(), aiogpu.kernel(add_)

        async def work():
            fill_slowly(x)
            fresh(y, x, 10)
            fresh(x, y, 100)
            copy = download(x)
            fresh(x, x, 1000)
            return await copy

        task = asyncio.create_task(work())
        await asyncio.sleep(SLOW)
        await promptly(small_job())
        gate.set()
        assert (await task == 111).all()
        assert [await read(x), await read(y)] == [1111, 11]

    async def test_other_tasks_kernels_follow(self, gate):
        x, fresh = await old_array(), aiogpu.kernel(add_)

        async def bump():
            await fresh(x, x, 1)

        bumps = asyncio.gather(*(bump() for _ in range(4)))
        await asyncio.sleep(SLOW)
        gate.set()
        await bumps
        assert await read(x) == 4

    async def test_plain_code_follows(self):
        x, y = await old_array(), await old_array()
        view = x[...]
        aiogpu.kernel(add_)(y, x, 1)
        view += 5.0
        assert await read(y + x) == 6
