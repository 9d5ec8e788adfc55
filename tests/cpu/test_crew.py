"""Threads that share a kernel's groups do each of them once, and before the launch ends."""

import asyncio
import time

import pytest

import aiogpu
from aiogpu import download, lang
from aiogpu._cpu import crew
from tests.helpers import PATIENCE, python

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.one_loop]


@aiogpu.kernel
def count(x, total):
    i = lang.index()
    tile = lang.shared(8, int)
    tile[lang.local_index()] = i
    lang.barrier()
    x[i] += tile[7 - lang.local_index()] == i ^ 7
    lang.atomic_add(total, 0, 1)


@aiogpu.kernel
def dawdle(x, rounds):
    i = lang.index()
    value = x[i]
    for _ in range(rounds * (1 + 9 * i)):
        value = (value + 2) % 1e6
    x[i] = value


async def count_in_tasks():
    async def one(size, pause):
        x, total = aiogpu.xp.zeros(size, int), aiogpu.xp.zeros(1, int)
        for n in range(1, 101):
            await count(x, total, group=8)
            assert await download(total) == n * size
            await asyncio.sleep(pause * (n % 5))
        assert (await download(x) == 100).all()

    await one(1 << 15, 0)
    await asyncio.gather(*(one(1 << power, 1e-4) for power in range(12, 18)))


def test_launches_in_a_row_and_side_by_side_on_many_cores():
    code = """
        import os
        os.sched_getaffinity = lambda _: set(range(6))
        import aiogpu, tests.cpu.test_crew
        aiogpu.run(tests.cpu.test_crew.count_in_tasks())
    """
    result = python(code, AIOGPU_BACKEND="cpu")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("rounds", [2_000, 40_000])
async def test_a_launch_waits_for_its_slowest_helper(xp, rounds):
    for _ in range(20):
        x = xp.zeros(2)
        await dawdle(x, rounds, group=1)
        assert (await download(x)).tolist() == [2 * rounds, 20 * rounds]


async def test_helpers_leave_after_a_lull(xp):
    await dawdle(xp.zeros(4), 10_000, group=1)
    deadline = time.monotonic() + PATIENCE
    while any(len(each._seated) > 1 for each in crew._idle):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.001)
