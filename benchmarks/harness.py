"""Times aiogpu and its peers in turn, in one process."""

import asyncio
import statistics
import sys
import time

import aiogpu
from aiogpu import _startup

now = time.perf_counter
ROUNDS = 5

if "--uvloop" in sys.argv:
    from uvloop import new_event_loop
else:
    from asyncio import new_event_loop


def plain(main):
    """Run a peer, with every hook of aiogpu's taken out of CuPy."""
    _startup.replace(None)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main())


def ours(main):
    return aiogpu.run(main(), loop_factory=new_event_loop)


def compare(mine, *peers, rounds=ROUNDS):
    """The median result of each coroutine function, from rounds that alternate between them."""
    results = [[ours(mine), *map(plain, peers)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


async def seconds_each(call, count):
    """The mean time of `await call()`, after warming up."""
    for _ in range(count // 10 + 1):
        await call()
    start = now()
    for _ in range(count):
        await call()
    return (now() - start) / count


def row(work, figure, *comparisons):
    print(f"{work:<46}{figure:>12}   {'; '.join(comparisons)}", flush=True)


def us(seconds):
    return f"{seconds * 1e6:.1f} µs"


def rate(per_second):
    return f"{per_second / 1e3:.1f}k/s"
