"""Random task trees that the promises make race-free, on the vector-clock device.

They run in virtual time, so a seed gives the same run every time.
"""

import asyncio
import contextlib
import gc
import random
import selectors

import pytest

import aiogpu
from aiogpu import _startup
from aiogpu._api import launch
from aiogpu._asyncio import alarm, driver, futures, handoffs, poller, tasks
from aiogpu._runtime import pool
from aiogpu._runtime import state as lane
from aiogpu._runtime.ordering import carry
from aiogpu._runtime.runtime import Runtime
from aiogpu.testing import delay
from tests import simulated
from tests.asyncio.channels import CHANNELS, JOINS

SEEDS = range(400)
SIZE = 1 << 14  # float64 elements, so that eight dropped arrays start a sweep


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, gpu):
        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "the program hangs"
                gpu.sleep(max(timeout, 2e-6))
                return []

        self.time = lambda: gpu.time
        super().__init__(Selector())

    def default_exception_handler(self, context):
        # Cancelling a task abandons the children that it was waiting for, and some of them fail.
        if not isinstance(context.get("exception"), KeyError):
            super().default_exception_handler(context)


class Program:
    """Each task writes its own array, and may use those that it is ordered after."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.xp = aiogpu.xp

    def duration(self):
        return self.random.choice((1e-5, 1e-3, 0.02))

    def write(self, x):
        delay(self.duration())
        if self.random.random() < 0.5:
            x += 1.0
        else:
            aiogpu.launch(x.fill, 1.0)

    async def pause(self):
        await asyncio.sleep(self.random.choice((0, 0, 1e-4, 0.003)))

    async def task(self, depth, x):
        self.write(x)
        temporary = x + 1.0
        await self.pause()
        del temporary
        if depth:
            arrays = [self.xp.zeros(SIZE) for _ in range(self.random.randint(1, 3))]
            # Once they are finished no guard helps, and only the rule under test orders them.
            if self.random.random() < 0.8:
                await aiogpu.synchronize()
                await asyncio.sleep(1e-4)
            for y in arrays:
                self.write(y)
            rare = self.cancel, self.time_out, self.publish, self.drop, self.switch, self.follow
            step = self.random.choice((self.join, self.join, self.signal, self.signal, *rare))
            await step(depth - 1, arrays)
            for y in arrays:
                self.xp.add(y, 1.0, out=y)
        self.write(x)
        if self.random.random() < 0.25:
            raise KeyError

    def children(self, depth, arrays):
        return [lambda y=y: self.task(depth, y) for y in arrays]

    async def join(self, depth, arrays):
        how = JOINS[self.random.choice(list(JOINS))]
        await how(self.children(depth, arrays), self.random.choice((0, 30)))

    async def cancel(self, depth, arrays):
        children = [asyncio.create_task(child()) for child in self.children(depth, arrays)]
        await self.pause()
        for child in children:
            child.cancel()
        await asyncio.gather(*children, return_exceptions=True)

    async def time_out(self, depth, arrays):
        try:
            async with asyncio.timeout(self.duration()), asyncio.TaskGroup() as group:
                for child in self.children(depth, arrays):
                    group.create_task(child())
        except* (TimeoutError, KeyError):
            pass

    async def signal(self, depth, arrays):
        async with CHANNELS[self.random.choice(list(CHANNELS))]() as (prepare, send, receive):
            ready = []

            async def produce():
                await prepare()
                ready.append(True)
                await self.pause()
                self.write(arrays[0])
                await send()

            with self.detached(produce()):
                while not ready:
                    await asyncio.sleep(0)
                await self.pause()
                await receive()

    async def publish(self, depth, arrays):
        box = []

        async def produce():
            delay(self.duration())
            box.append(arrays[0] + 1.0)

        with self.detached(produce()):
            while not box:
                await asyncio.sleep(1e-5)
            self.xp.add(arrays[0], 1.0, out=box.pop())

    async def drop(self, depth, arrays):
        box = [self.xp.zeros(SIZE) for _ in range(8)]

        async def consume():
            delay(self.duration())
            while box:
                box.pop().fill(1.0)

        with self.detached(consume()):
            await self.pause()
            for _ in range(8):
                self.xp.zeros(SIZE)

    async def switch(self, depth, arrays):
        stream = self.xp.cuda.Stream(non_blocking=True)
        with self.random.choice((aiogpu.priority("high"), stream)):
            await self.task(depth, arrays[0])

    async def follow(self, depth, arrays):
        box = []

        async def produce():
            delay(self.duration())
            box.append(aiogpu.launch(arrays[0].fill, 1.0))

        with self.detached(produce()):
            while not box:
                await asyncio.sleep(1e-5)
            aiogpu.launch(arrays[0].fill, 2.0, after=box)

    @contextlib.contextmanager
    def detached(self, coro):
        """A task that nobody joins, which would order its work."""
        task = asyncio.create_task(coro)
        try:
            yield
        except BaseException:
            task.cancel()
            raise

    async def main(self):
        with contextlib.suppress(KeyError):
            await self.task(3, self.xp.zeros(SIZE))
        await asyncio.sleep(5)


def faults_of(seed, monkeypatch):
    backend = simulated.backend(virtual=True)
    gpu = backend.gpu
    _startup.replace(Runtime(backend))
    for module in (poller, simulated.modules()["streams"]):
        monkeypatch.setattr(module, "perf_counter", gpu.now)
    monkeypatch.setattr(pool, "_RESCAN_AFTER", 0)
    monkeypatch.setattr(poller, "make_alarm", lambda loop, f: alarm.CoarseAlarm(loop.call_later, f))
    try:
        with asyncio.Runner(loop_factory=lambda: VirtualLoop(gpu)) as runner:
            installed = driver.Driver(runner.get_loop())
            runner.run(Program(seed).main())
            holders = [s.holders for p in installed.pools.values() for s in p.seats.values()]
            leaks = ["a stream is still held"] if any(holders) else []
            leaks += ["the poller is still watching"] if installed.poller.size() else []
        del installed, holders
        gc.collect()
        leaks += ["memory is still in use"] if any(aiogpu.memory()[:2]) else []
        spare = sum(map(len, backend.spare_events))
        leaks += ["an event is still in use"] if spare != len(gpu.events) else []
        return gpu.violations + leaks
    finally:
        gpu.time += 100
        _startup.replace(None)


@pytest.fixture(autouse=True)
def quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("streams", [128, 3])
def test_nothing_races_or_leaks(streams, monkeypatch):
    monkeypatch.setattr(pool, "LIMIT", streams)
    assert {seed: faults for seed in SEEDS if (faults := faults_of(seed, monkeypatch))} == {}


def nothing(*args):
    return ()


def switch_without_waiting(self, switch=lane.Lane._switch):
    cls = simulated.modules()["streams"].CudaStream
    wait, cls.wait = cls.wait, nothing
    try:
        switch(self)
    finally:
        cls.wait = wait


RULES = {
    "spawn and wake-up": lambda: (driver, "release", nothing),
    "callbacks carry": lambda: (driver, "carry", lambda _, *call: carry((), *call)),
    "futures": lambda: (futures, "release", nothing),
    "joining": lambda: (tasks, "attach", lambda *_: True),
    "task groups": lambda: (handoffs, "leave_with_group", nothing),
    "locks and events": lambda: (handoffs, "_acquire_from", nothing),
    "queues": lambda: (handoffs, "_load", nothing),
    "after=": lambda: (launch, "events_of", nothing),
    "switching streams": lambda: (lane.Lane, "_switch", switch_without_waiting),
    "new arrays": lambda: (simulated.modules()["guards"], "_guard", nothing),
    "deferred frees": lambda: (simulated.modules()["reclaim"].Reclaimer, "drop", nothing),
}


@pytest.mark.parametrize("rule", RULES)
def test_fails_without_each_rule(rule, monkeypatch):
    monkeypatch.setattr(*RULES[rule]())
    assert any("race" in fault for seed in SEEDS for fault in faults_of(seed, monkeypatch))
