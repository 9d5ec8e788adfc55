"""The host's work for an operation does not grow with what else the program has done.

Work is counted in calls of aiogpu's own functions, which no machine's speed can change.
"""

import asyncio
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from aiogpu._runtime import blocks
from aiogpu.testing import Latch
from tests.helpers import turns

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.backends("cuda"),
    pytest.mark.one_loop,
]

PACKAGE = str(Path(aiogpu.__file__).parent)
POLLING = ("poller.py", "alarm.py", "host_work.py", "streams.py")


async def calls(work):
    count = 0

    def note(frame, event, _):
        nonlocal count
        file = frame.f_code.co_filename
        count += event == "call" and file.startswith(PACKAGE) and not file.endswith(POLLING)

    sys.setprofile(note)
    try:
        await work
    finally:
        sys.setprofile(None)
    return count


@aiogpu.kernel
def clear(x):
    x[lang.index()] = 0


async def test_small_arrays_that_are_dropped_in_a_later_step(xp):
    async def steps(count):
        for _ in range(count):
            with Latch():
                arrays = [xp.empty(512) for _ in range(4)]
            await turns(1)
            await aiogpu.synchronize()
            del arrays

    first = await calls(steps(20))
    await steps(150)
    assert await calls(steps(20)) < 2 * first


async def test_a_large_upload_beside_many_arrays(xp):
    x, host = xp.empty(1 << 20), np.ones(1 << 20)

    async def upload():
        await aiogpu.upload(host, out=x)

    await upload()
    alone = await calls(upload())
    others = [xp.empty(1) for _ in range(500)]
    await upload()
    assert await calls(upload()) < alone + len(others) / 2


async def test_finished_uses_are_forgotten(xp):
    x = xp.empty(4000)
    for start in range(0, len(x), 40):
        for n in range(start, start + 40):
            x[n : n + 1].fill(0)
        await aiogpu.synchronize()
    gc.collect()
    assert sum(type(value) is blocks.Usage for value in gc.get_objects()) < 500


async def test_tasks_that_run_ahead_on_the_rows_of_one_array(xp):
    async def fill(rows):
        with Latch(30):
            for row in rows:
                clear(row)
                await turns(1)

    async def interleaved(count):
        x = xp.empty((count, 4))
        await aiogpu.synchronize()
        await asyncio.gather(*(fill([x[n] for n in range(k, count, 2)]) for k in (0, 1)))

    await interleaved(2)
    assert await calls(interleaved(400)) < 15 * await calls(interleaved(40))


async def lines(work):
    """Like `calls`, but it also sees the turns of a loop."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += 1
        file = frame.f_code.co_filename
        return note if file.startswith(PACKAGE) and not file.endswith(POLLING) else None

    sys.settrace(note)
    try:
        await work
    finally:
        sys.settrace(None)
    return count


async def test_one_failure_in_a_wide_map():
    async def fn(n):
        await asyncio.sleep(0 if n == 0 else 60)
        raise KeyError

    async def fail_among(count):
        with pytest.raises(KeyError):
            await anext(aiogpu.map(fn, range(count), limit=count))

    assert await lines(fail_among(500)) < 12 * await lines(fail_among(50))


async def test_draining_failed_launches():
    async def drain(count):
        for _ in range(count):
            aiogpu.testing.fail(KeyError)
        for _ in range(count):
            with pytest.raises(KeyError):
                await aiogpu.synchronize()

    assert await lines(drain(300)) < 14 * await lines(drain(30))
