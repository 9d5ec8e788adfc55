"""A tiled matrix product: shared memory and barriers, on a GPU or on the CPU.

The argument is the number of the product's rows. A quick run: python matmul.py 40
"""

import sys

import numpy as np

import aiogpu
from aiogpu import lang

ROWS = int(sys.argv[1]) if sys.argv[1:] else 300
TILE = 16


@aiogpu.kernel
def matmul(c, a, b):
    i, j = lang.index()
    row, column = lang.local_index()
    left = lang.shared((TILE, TILE), a.dtype)
    right = lang.shared((TILE, TILE), b.dtype)
    inner = a.shape[1]

    total = 0.0
    for start in range(0, inner, TILE):
        inside = i < a.shape[0] and start + column < inner
        left[row, column] = a[i, start + column] if inside else 0
        inside = start + row < inner and j < b.shape[1]
        right[row, column] = b[start + row, j] if inside else 0
        lang.barrier()
        for k in range(TILE):
            total += left[row, k] * right[k, column]
        lang.barrier()

    if i < c.shape[0] and j < c.shape[1]:
        c[i, j] = total


async def main():
    rng = np.random.default_rng(0)
    a, b = rng.random((ROWS, 500)), rng.random((500, 200))
    c = aiogpu.xp.empty((ROWS, 200))
    # Whole groups, since the items past the edge of `c` help to load the tiles.
    padded = tuple(-(-size // TILE) * TILE for size in c.shape)
    matmul(c, await aiogpu.upload(a), await aiogpu.upload(b), ndrange=padded, group=(TILE, TILE))
    error = np.abs(await aiogpu.download(c) - a @ b).max()
    print(f"largest difference from NumPy on the {aiogpu.backend()} backend: {error:.1e}")
    assert error < 1e-10


aiogpu.run(main())
