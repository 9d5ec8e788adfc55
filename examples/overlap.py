"""Run the same jobs one after another, then with `asyncio.gather`, and print the speed-up.

The argument is the number of steps in a job. A quick run: python overlap.py 200
"""

import asyncio
import os
import sys
import time

import numpy as np

import aiogpu
from aiogpu import xp

GPU = aiogpu.backend() == "cuda"
JOBS = 16 if GPU else 2 * min(os.cpu_count() or 1, 8)
POINTS = 256 if GPU else 200_000  # too few to fill a GPU; enough to keep one core busy
USUAL = 200_000 if GPU else 30
STEPS = int(sys.argv[1]) if sys.argv[1:] else USUAL

if GPU:
    swing = xp.ElementwiseKernel(
        "float64 start",
        "float64 x",
        f"x = start; for (int n = 0; n < {STEPS}; n++) x = 2 * sin(x) + cos(x);",
        "swing",
    )
else:

    def swing(x):
        for _ in range(STEPS):
            x = 2 * xp.sin(x) + xp.cos(x)
        return x


async def job(batch):
    x = await aiogpu.upload(batch)
    y = await aiogpu.launch(swing, x)
    return await aiogpu.download(y)


async def one_by_one(batches):
    return [await job(batch) for batch in batches]


async def together(batches):
    return await asyncio.gather(*map(job, batches))


async def timed(way, batches):
    start = time.perf_counter()
    results = await way(batches)
    seconds = time.perf_counter() - start
    print(f"{way.__name__:>10}: {seconds * 1e3:7.1f} ms")
    return results, seconds


async def main():
    batches = np.random.default_rng(0).random((JOBS, POINTS))
    print(f"{JOBS} jobs on the {aiogpu.backend()} backend")
    await together(batches)  # compiles the kernel, and starts the streams
    expected, serial = await timed(one_by_one, batches)
    results, overlapped = await timed(together, batches)
    np.testing.assert_array_equal(results, expected)
    print(f"  speed-up: {serial / overlapped:7.1f}x, with the same results")


aiogpu.run(main())
