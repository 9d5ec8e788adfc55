"""Seeded random task trees, which share arrays freely, give what NumPy gives on one stream.

On softgpu they also race as soon as any one rule is switched off.
"""

import asyncio
import contextlib
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiogpu
from aiogpu._api import launch
from aiogpu._asyncio import steps
from aiogpu._runtime import hazards, pool, state
from aiogpu.testing import delay
from tests import softgpu
from tests.asyncio.channels import CHANNELS, JOINS

SEEDS = range(int(os.environ.get("AIOGPU_TEST_SEEDS", "60")))
SIZE = 16
VIEWS = [..., slice(8), slice(8, None), slice(None, None, 2), slice(4, 12)]


class Program:
    """Each operation is also made on a NumPy twin, at the moment when Python queues it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.xp = aiogpu.xp
        self.shared = [self.new() for _ in range(3)]
        self.fetched = []

    def new(self):
        return self.xp.zeros(SIZE), np.zeros(SIZE)

    def slow_down(self):
        delay(self.random.choice((0, 0, 3e-4, 1e-3)))

    def work(self):
        self.slow_down()
        (x, twin), (y, y_twin) = self.random.sample(self.shared, 2)
        part, value = self.random.choice(VIEWS), float(self.random.randrange(99))
        match self.random.randrange(6):
            case 0:
                x[part] += y[part]
                twin[part] += y_twin[part]
            case 1:
                aiogpu.launch(x[part].fill, value)
                twin[part] = value
            case 2:
                aiogpu.upload(np.full(twin[part].shape, value), out=x[part])
                twin[part] = value
            case 3:
                self.shared[self.random.randrange(3)] = x + value, twin + value
            case 4:
                x[part] = y[part]
                twin[part] = y_twin[part]
            case 5:
                self.fetched.append((aiogpu.download(x[part]), twin[part].copy()))

    async def pause(self):
        await asyncio.sleep(self.random.choice((0, 0, 0, 1e-4)))

    async def task(self, depth):
        self.work()
        await self.pause()
        if depth:
            rare = self.cancel, self.time_out, self.switch, self.call_back, self.in_a_thread
            for _ in range(2):
                await self.random.choice((self.join, self.join, self.signal, *rare))(depth - 1)
        self.work()
        if self.random.random() < 0.2:
            raise KeyError

    def children(self, depth):
        return [lambda: self.task(depth)] * self.random.randint(1, 3)

    async def join(self, depth):
        await JOINS[self.random.choice(list(JOINS))](self.children(depth), self.random.randrange(9))

    async def cancel(self, depth):
        children = [asyncio.create_task(child()) for child in self.children(depth)]
        await self.pause()
        for child in children:
            child.cancel()
        await asyncio.gather(*children, return_exceptions=True)

    async def time_out(self, depth):
        try:
            async with asyncio.timeout(1e-3), asyncio.TaskGroup() as group:
                for child in self.children(depth):
                    group.create_task(child())
        except* (TimeoutError, KeyError):
            pass

    async def signal(self, depth):
        async with CHANNELS[self.random.choice(list(CHANNELS))]() as (prepare, send, receive):
            ready = []

            async def produce():
                await prepare()
                ready.append(True)
                await self.pause()
                self.work()
                await send()

            producer = asyncio.create_task(produce())
            try:
                while not ready:
                    await asyncio.sleep(0)
                await receive()
                await producer
            finally:
                producer.cancel()

    async def switch(self, depth):
        scope = aiogpu.priority("high")
        if aiogpu.backend() == "cuda" and self.random.random() < 0.5:
            scope = self.xp.cuda.Stream(non_blocking=True)
        with scope:
            await self.task(depth)

    async def call_back(self, depth):
        asyncio.get_running_loop().call_soon(self.work)
        await self.pause()

    async def in_a_thread(self, depth):
        x, twin = self.random.choice(self.shared)
        with ThreadPoolExecutor(1) as thread:  # the loop waits, so that the twin stays in step
            thread.submit(x.__iadd__, 1.0).result()
        twin += 1.0

    async def main(self):
        # Cancelling a task abandons the children that it was waiting for, and some of them fail.
        # It also cancels futures that a timer is about to set.
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(
            lambda _, context: (
                isinstance(context.get("exception"), (KeyError, asyncio.InvalidStateError))
                or loop.default_exception_handler(context)
            )
        )
        with contextlib.suppress(KeyError):
            await self.task(2)
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
        self.fetched += [(aiogpu.download(x), twin) for x, twin in self.shared]
        wrong = [not np.array_equal(await queued, twin) for queued, twin in self.fetched]
        return sum(wrong), loop._aiogpu


def faults_of(seed):
    wrong, installed = aiogpu.run(Program(seed).main())
    holders = [lease.holders for p in installed.pools.values() for lease in p.leases.values()]
    faults = {
        "a wrong value": wrong,
        "a stream is still held": any(holders),
        "the poller is still watching": installed.poller.size(),
    }
    return [fault for fault, found in faults.items() if found]


@pytest.mark.parametrize("streams", [128, 3])
def test_nothing_races_or_leaks(backend, streams, monkeypatch):
    monkeypatch.setattr(pool, "LIMIT", streams)
    gc.collect()
    before = aiogpu.memory().in_use
    assert {seed: faults for seed in SEEDS if (faults := faults_of(seed))} == {}
    gc.collect()
    assert aiogpu.memory()[:2] == (before, 0)
    if backend.name == "cuda":
        events = [o for o in gc.get_objects() if type(o).__name__ == "CudaEvent" and o.ptr]
        assert len([event for event in events if event.stream.context is backend.context]) < 10


def nothing(*args):
    return ()


def without_readers(segment, uses, waits, order=hazards.order):
    for block, _, _ in uses:
        block.readers = None
    order(segment, uses, waits)


def without_writers(segment, uses, waits, order=hazards.order):
    for block, _, _ in uses:
        block.writer = None
    order(segment, uses, waits)


def reuse_at_once(self, born, key, memory):
    """The block goes straight back to CuPy's pool."""


RULES = {
    "a use follows the writer": (hazards, "order", without_writers),
    "a write follows the readers": (hazards, "order", without_readers),
    "regions": (hazards, "_follow_parts", nothing),
    "deferred frees": ("aiogpu._cuda.memory.reclaim.Reclaimer.drop", reuse_at_once),
}


@pytest.mark.racy
@pytest.mark.softgpu
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("rule", RULES)
def test_races_without_each_rule(backend, rule, monkeypatch):
    monkeypatch.setattr(*RULES[rule])
    before = softgpu.races()
    for seed in range(200):
        faults_of(seed)
        if softgpu.races() > before:
            return
    pytest.fail("no program raced")


async def unseen(how):
    """Two pieces of work on memory that the tracker cannot see. True if they ran in order."""
    first, go = [], asyncio.Event()

    async def second():
        await aiogpu.synchronize()
        return first[0].done()

    async def woken():
        await go.wait()
        return await second()

    async def early():
        first.append(delay(0.05))
        if how == "waking":
            go.set()
        elif how == "a callback":
            asyncio.get_running_loop().call_soon(go.set)
        elif how == "joining":
            raise KeyError

    if how == "starting":
        await early()
        return await asyncio.create_task(second())
    if how == "a change of stream":
        await early()
        with aiogpu.priority("high"):
            return await second()
    waiting, task = asyncio.create_task(woken()), asyncio.create_task(early())
    if how in ("waking", "a callback"):
        return await waiting
    waiting.cancel()
    if how == "joining":
        with contextlib.suppress(KeyError):
            await task
    else:
        await asyncio.sleep(0.001)
        aiogpu.launch(int, after=first)
    return await second()


def without_waiting(self, stream, leave=state.State._leave_stream):
    leave(self, stream)
    self.waits = ()


EDGES = {
    "starting": (steps.Stepper, "_work_to_pass_on", nothing),
    "waking": (steps.Stepper, "_work_to_pass_on", nothing),
    "joining": (steps.Stepper, "_work_to_pass_on", nothing),
    "a callback": (steps, "Carrying", lambda carry, events, callback: callback),
    "after=": (launch, "events_of", nothing),
    "a change of stream": (state.State, "_leave_stream", without_waiting),
}


@pytest.mark.parametrize("edge", EDGES)
def test_each_edge_between_tasks_is_needed(backend, edge, monkeypatch):
    assert aiogpu.run(unseen(edge))
    monkeypatch.setattr(*EDGES[edge])
    assert not all(aiogpu.run(unseen(edge)) for _ in range(10))
