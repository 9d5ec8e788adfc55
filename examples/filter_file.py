"""Blur a memory-mapped image that is much larger than the device memory that it may use.

The argument is the number of bands of rows. A quick run: python filter_file.py 2
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

import aiogpu
from aiogpu.scipy import ndimage

BANDS = int(sys.argv[1]) if sys.argv[1:] else 64
ROWS, SIGMA = 256, 2.0
SHAPE = BANDS * ROWS, 2048
REACH = int(4 * SIGMA + 0.5)  # how far the filter looks
MEMORY_LIMIT = 48 << 20


async def blur(source, target):
    async def band(start):
        low, high = max(start - REACH, 0), start + ROWS + REACH
        rows = await aiogpu.upload(source[low:high])
        blurred = await aiogpu.launch(ndimage.gaussian_filter, rows, SIGMA)
        await aiogpu.download(blurred[start - low :][:ROWS], out=target[start : start + ROWS])
        return aiogpu.memory().reserved

    bands = range(0, len(source), ROWS)
    return max([used async for used in aiogpu.map(band, bands, limit=4, progress=True)])


with tempfile.TemporaryDirectory() as folder:
    source, target = (
        open_memmap(Path(folder) / name, "w+", "f", SHAPE) for name in ("a.npy", "b.npy")
    )
    phase = 2 * np.pi * (np.arange(SHAPE[0]) + 0.5) / 64
    source[:] = np.cos(phase)[:, None]

    peak = aiogpu.run(blur(source, target))

    print(f"filtered {source.nbytes >> 20} MiB in {peak >> 20} MiB of device memory")
    assert peak <= MEMORY_LIMIT
    damping = np.exp(-((2 * np.pi / 64 * SIGMA) ** 2) / 2)  # of this wave, by a Gaussian
    np.testing.assert_allclose(target[:, ::97], damping * source[:, ::97], atol=1e-4)
