"""The CUDA backend against the ways to await a kernel with CuPy alone."""

import asyncio
import statistics
import time

import cupy
import numpy as np
from harness import compare, now, ours, rate, row, seconds_each, us

import aiogpu

SPIN = cupy.RawKernel(
    r"""
    extern "C" __global__ void spin(long long nanoseconds) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        while (now - start < nanoseconds);
    }
    """,
    "spin",
)
ONE = (1,)


def hardware():
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return f"{name}, CuPy {cupy.__version__}"


# Each way makes one task's `await call()`, which launches a kernel and waits for it.
def launched(args):
    async def call():
        await aiogpu.launch(SPIN, ONE, ONE, args)

    return call


def blocking(args):
    stream = cupy.cuda.Stream(non_blocking=True)

    async def call():
        SPIN(ONE, ONE, args, stream=stream)
        stream.synchronize()

    return call


def to_thread(args):
    stream = cupy.cuda.Stream(non_blocking=True)

    async def call():
        SPIN(ONE, ONE, args, stream=stream)
        await asyncio.to_thread(stream.synchronize)

    return call


def host_callback(args):
    stream, loop = cupy.cuda.Stream(non_blocking=True), asyncio.get_running_loop()

    async def call():
        SPIN(ONE, ONE, args, stream=stream)
        future = loop.create_future()
        stream.launch_host_func(lambda _: loop.call_soon_threadsafe(future.set_result, None), None)
        await future

    return call


def polling(args):
    stream, event = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(disable_timing=True)

    async def call():
        SPIN(ONE, ONE, args, stream=stream)
        event.record(stream)
        while not event.done:
            await asyncio.sleep(0)

    return call


def lasting(seconds):
    return (np.int64(seconds * 1e9),)


def throughput(way, tasks, seconds, total):
    async def one(call, count):
        for _ in range(count):
            await call()

    async def main():
        calls = [way(lasting(seconds)) for _ in range(tasks)]
        await asyncio.gather(*(one(call, 2) for call in calls))
        start = now()
        await asyncio.gather(*(one(call, total // tasks) for call in calls))
        return total // tasks * tasks / (now() - start)

    return main


def empty_kernel():
    mine, floor = compare(*(throughput(way, 1, 0, 5000) for way in (launched, blocking)))
    row("Launch and await an empty kernel", us(1 / mine), f"{floor / mine:.2f}x the blocking call")


def launches_a_second():
    ways = (launched, to_thread, host_callback, polling)
    for tasks, seconds in ((1, 0), (8, 0), (64, 0), (1024, 500e-6)):
        mine, *peers = compare(*(throughput(way, tasks, seconds, 5120) for way in ways), rounds=3)
        ratios = (f"{mine / p:.2f}x {w.__name__}" for w, p in zip(ways[1:], peers, strict=True))
        row(f"{tasks} tasks, {seconds * 1e6:.0f} µs kernels", rate(mine), *ratios)


def wake_up_delay():
    def lateness(way, seconds, count):
        async def main():
            call, delays = way(lasting(seconds)), []
            for _ in range(count):
                start = now()
                await call()
                delays.append(now() - start - seconds)
            return statistics.median(delays)

        return main

    ways = (launched, to_thread, host_callback)
    for seconds, count in ((200e-6, 200), (2e-3, 60), (50e-3, 5)):
        mine, *peers = compare(*(lateness(way, seconds, count) for way in ways), rounds=3)
        ratios = (f"{mine / p:.2f}x {w.__name__}" for w, p in zip(ways[1:], peers, strict=True))
        row(f"Wake-up delay after {seconds * 1e3:g} ms", us(mine), *ratios)


def waiting_cost():
    async def main():
        await launched(lasting(0))()
        cpu, start = time.process_time(), now()
        await launched(lasting(1))()
        return (time.process_time() - cpu) / (now() - start)

    row("Share of a core while waiting 1 s", f"{ours(main):.1%}")


def chains():
    async def chain():
        for _ in range(4):
            aiogpu.launch(SPIN, ONE, ONE, lasting(5e-3))

    async def main():
        return await seconds_each(lambda: asyncio.gather(*(chain() for _ in range(32))), 5)

    seconds = ours(main)
    row("32 chains of 4 kernels of 5 ms", us(seconds), f"{32 * 4 * 5e-3 / seconds:.1f}x serial")


def transfers():
    for kib in (4, 100, 700, 3 << 10, 6 << 10, 24 << 10, 256 << 10):
        host, count = np.ones(size := kib << 10, np.uint8), min(max(200_000 // kib, 4), 500)

        def timing(call, host=host, count=count):
            async def main():
                x, out = cupy.asarray(host), host.copy()
                return await seconds_each(lambda: call(host, x, out), count)

            return main

        async def asarray(host, x, out):
            cupy.asarray(host, blocking=True)

        async def get(host, x, out):
            x.get()

        async def get_into(host, x, out):
            x.get(out=out)

        for name, mine, peer, peers_name in (
            ("Upload", lambda host, x, out: aiogpu.upload(host), asarray, "cupy.asarray"),
            ("Download", lambda host, x, out: aiogpu.download(x), get, "get()"),
            (
                "Download to out=",
                lambda host, x, out: aiogpu.download(x, out),
                get_into,
                "get(out=)",
            ),
        ):
            seconds, peers = compare(timing(mine), timing(peer), rounds=3)
            figure = f"{size / seconds / 1e9:.1f} GB/s" if size >> 20 else us(seconds)
            row(f"{name}, {size >> 10:,} KiB", figure, f"{peers / seconds:.2f}x {peers_name}")


def plain_operation():
    async def main():
        x, y, times = cupy.ones(1024, "f"), cupy.ones(1024, "f"), []
        for _ in range(15):
            cupy.cuda.runtime.deviceSynchronize()
            start = now()
            for _ in range(500):
                x + y
            times.append((now() - start) / 500)
        return statistics.median(times)

    mine, peer = compare(main, main)
    row("Plain x + y on 1,024 elements", us(mine), f"{mine / peer:.2f}x the time in plain CuPy")


BENCHMARKS = [
    empty_kernel,
    launches_a_second,
    wake_up_delay,
    waiting_cost,
    chains,
    transfers,
    plain_operation,
]
