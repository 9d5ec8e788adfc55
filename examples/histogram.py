"""A histogram of bytes: each group counts in shared memory, then adds its counts atomically.

The argument is the number of bytes. A quick run: python histogram.py 100000
"""

import sys

import numpy as np

import aiogpu
from aiogpu import lang

SIZE = int(sys.argv[1]) if sys.argv[1:] else 5_000_000
BINS = 256
PER_ITEM = 64


@aiogpu.kernel
def histogram(counts, data):
    mine = lang.local_index()
    local = lang.shared(BINS, np.int32)
    first = lang.group_index() * BINS * PER_ITEM + mine
    for n in range(PER_ITEM):
        if first + n * BINS < len(data):
            lang.atomic_add(local, data[first + n * BINS], 1)
    lang.barrier()
    lang.atomic_add(counts, mine, local[mine])


async def main():
    data = np.random.default_rng(0).normal(128, 30, SIZE).clip(0, 255).astype(np.uint8)
    counts = aiogpu.xp.zeros(BINS, np.int64)
    groups = -(-data.size // (BINS * PER_ITEM))
    histogram(counts, await aiogpu.upload(data), ndrange=groups * BINS, group=BINS)
    result = await aiogpu.download(counts)

    np.testing.assert_array_equal(result, np.bincount(data, minlength=BINS))
    for start, total in zip(range(0, BINS, 16), result.reshape(-1, 16).sum(1), strict=True):
        print(f"{start:3} {'#' * (total * 250 // SIZE)}")


aiogpu.run(main())
