"""A million launches over 100,000 tasks with random cancels: python benchmarks/soak.py

Fails if memory, streams or events grow, or if waiting tasks cost more than their number.
"""

import asyncio
import gc
import random
import resource
import sys
import time

import aiogpu
from aiogpu import xp
from aiogpu._runtime.streams import Event
from aiogpu._startup import runtime
from aiogpu.testing import Latch

LAUNCHES, PER_TASK, AT_ONCE, REPORTS = 1_000_000, 10, 200, 10
chance = random.Random(0)
launched = tasks_started = 0


async def job(shared):
    global launched
    x = xp.zeros(chance.choice((16, 1000, 5000)))
    for step in range(PER_TASK):
        launched += 1
        queued = aiogpu.launch(xp.add, x, shared[0])
        if step % 3:
            x = await queued
    assert (await aiogpu.download(x[:4]) == 6).all()


async def wave(shared):
    global tasks_started
    tasks = [asyncio.create_task(job(shared)) for _ in range(AT_ONCE)]
    tasks_started += AT_ONCE
    loop = asyncio.get_running_loop()
    for task in chance.sample(tasks, AT_ONCE // 10):
        loop.call_later(chance.random() * 0.02, task.cancel)
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome
    await aiogpu.synchronize()


def census():
    gc.collect()
    backend = runtime().backend
    spare_events = 0
    if backend.name == "cuda":
        spare_events = sum(map(len, backend.context.spare_events.values()))
    return {
        "peak host MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "device MiB": aiogpu.memory().reserved >> 20,
        "streams": len(backend.streams),
        "events": spare_events + sum(issubclass(type(o), Event) for o in gc.get_objects()),
    }


async def soak():
    shared, counts, start = xp.ones(1), [], time.perf_counter()
    for report in range(1, REPORTS + 1):
        # Events are let go in batches, so one census could fall anywhere between two of those.
        samples = []
        while launched < LAUNCHES * report // REPORTS:
            await wave(shared)
            samples.append(census())
        counts.append({name: max(sample[name] for sample in samples) for name in samples[0]})
        seconds = time.perf_counter() - start
        print(f"{launched:>9,} launches, {tasks_started:>7,} tasks, {seconds:3.0f} s: {counts[-1]}")
    return [name for name, last in counts[-1].items() if last > 1.25 * counts[2][name] + 16]


async def waiting(count):
    """Seconds for this many tasks to start, wait for one kernel, and end."""
    start = time.perf_counter()
    with Latch(60) as latch:
        tasks = [asyncio.ensure_future(latch) for _ in range(count)]
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    await asyncio.gather(*tasks)
    return time.perf_counter() - start


async def main():
    grown = await soak()
    gc.disable()  # the collector's own cost grows with the number of live tasks
    few, many = [min([await waiting(count) for _ in range(3)]) for count in (5_000, 50_000)]
    print(f"5,000 waiting tasks take {few * 1e3:.0f} ms; ten times as many, {many / few:.1f}x that")
    return grown + ["the cost of a waiting task"] * (many > 15 * few)


if grown := aiogpu.run(main()):
    sys.exit(f"These grew: {', '.join(grown)}")
