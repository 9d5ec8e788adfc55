"""Threaded hosts, which reach a loop through anyio."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import anyio.from_thread
import numpy as np
import pytest

import aiogpu
from tests.helpers import PATIENCE, cancel, promptly, turns


def test_threads_share_a_batch_through_a_portal(xp):
    @aiogpu.batch(max_size=4, max_wait=PATIENCE)
    async def double(arrays):
        sizes.append(len(arrays))
        return [x + x for x in arrays]

    def handle(n):
        return portal.call(double, xp.full(4, float(n))).get()

    sizes = []
    with anyio.from_thread.start_blocking_portal() as portal, ThreadPoolExecutor(4) as host:
        assert np.sum(list(host.map(handle, range(4))), axis=1).tolist() == [0, 8, 16, 24]
    assert sizes == [4]


async def test_sync_handlers_that_hold_all_of_anyios_threads(installed):
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    handler = anyio.to_thread.run_sync(
        anyio.from_thread.run, aiogpu.to_thread, str, 7, abandon_on_cancel=True
    )
    assert await promptly(handler) == "7"


@pytest.mark.backends("cpu")
async def test_abandoned_calls_count_against_the_limit_on_threads(installed, monkeypatch):
    monkeypatch.setattr("aiogpu._api.threads._THREADS", 1)
    began, go = threading.Event(), threading.Event()
    first = asyncio.create_task(aiogpu.to_thread(lambda: (began.set(), go.wait(PATIENCE))))
    await asyncio.to_thread(began.wait, PATIENCE)
    await cancel(first)
    second = asyncio.create_task(aiogpu.to_thread(go.is_set))
    with anyio.move_on_after(0.02) as scope:
        await aiogpu.to_thread(int)
    await turns()
    go.set()
    assert scope.cancelled_caught and await promptly(second)
