"""What aiogpu costs code that does no array work, and what tracing costs."""

import asyncio
import statistics

from harness import compare, now, ours, row, seconds_each, us

import aiogpu
from aiogpu._startup import runtime


def overhead(work, main):
    mine, plain = compare(main, main)
    row(work, f"+{us(mine - plain)}", f"asyncio alone {us(plain)}")


def idle_step():
    async def main():
        return await asyncio.create_task(seconds_each(lambda: asyncio.sleep(0), 20_000))

    overhead("A step without array work", main)


def idle_tasks():
    async def main():
        start = now()
        await asyncio.gather(*(asyncio.sleep(0) for _ in range(10_000)))
        return (now() - start) / 10_000

    async def streams():
        await asyncio.sleep(0)
        before = len(runtime().backend.streams)
        await main()
        return len(runtime().backend.streams) - before

    overhead("A task of two steps, from start to end", main)
    row("New streams for 10,000 such tasks", ours(streams))


def queue_hand_off():
    async def main():
        queue = asyncio.Queue()

        async def hand_off():
            await queue.put(None)
            await queue.get()

        return await seconds_each(hand_off, 20_000)

    async def woken():
        there, back = asyncio.Queue(), asyncio.Queue()

        async def echo():
            while True:
                back.put_nowait(await there.get())

        async def round_trip():
            there.put_nowait(None)
            await back.get()

        task = asyncio.create_task(echo())
        seconds = await seconds_each(round_trip, 10_000)
        task.cancel()
        return seconds / 2

    overhead("A queue hand-off", main)
    overhead("A queue hand-off, and the step that it wakes", woken)


def beside_a_long_kernel():
    async def job():
        x = await aiogpu.upload([1.0])
        await aiogpu.download(await aiogpu.launch(lambda: x + x))

    async def hog():
        with aiogpu.testing.Latch(10) as latch:
            await latch

    async def main():
        alone = await seconds_each(lambda: asyncio.create_task(job()), 300)
        task = asyncio.create_task(hog())
        await asyncio.sleep(0.01)
        beside = await seconds_each(lambda: asyncio.create_task(job()), 300)
        task.cancel()
        return alone, beside

    alone, beside = ours(main)
    row("A small job beside a 10 s kernel", us(beside), f"alone {us(alone)}")


def tracing():
    async def main():
        x = aiogpu.xp.ones(1024)

        def call():
            return aiogpu.launch(aiogpu.xp.sin, x, x)

        off = await seconds_each(call, 3000)
        with aiogpu.trace():
            return off, await seconds_each(call, 3000)

    off, on = map(statistics.median, zip(*(ours(main) for _ in range(5)), strict=True))
    row("Tracing an awaited launch of xp.sin", f"+{us(on - off)}", f"untraced {us(off)}")


BENCHMARKS = [idle_step, idle_tasks, queue_hand_off, beside_a_long_kernel, tracing]
