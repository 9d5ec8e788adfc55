"""Heat diffusion in a periodic box, on any number of ranks: mpiexec -n 4 python heat.py

The argument is the number of cells along a side. A quick run: python heat.py 16
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import aiogpu
from aiogpu import lang
from aiogpu.halo import Grid

USUAL = 256 if aiogpu.backend() == "cuda" else 64
N = int(sys.argv[1]) if sys.argv[1:] else USUAL
STEPS = N * N // 10
RATE = 0.1  # diffusivity times the time step, over the squared spacing


@aiogpu.kernel
def diffuse(new, old):
    i, j, k = lang.index()
    around = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
    around += old[i, j, k - 1] + old[i, j, k + 1]
    new[i, j, k] = old[i, j, k] + RATE * (around - 6 * old[i, j, k])


def exact(steps):
    """Two modes, each of which decays at its own rate."""
    x, y, z = np.ix_(*[2 * np.pi * np.arange(N) / N] * 3)
    decay = np.exp(-RATE * steps * (2 * np.pi / N) ** 2)
    return decay**3 * np.sin(x) * np.sin(y) * np.cos(z) + decay**5 * np.cos(2 * x + y)


async def main():
    grid = Grid((N, N, N), periodic=True)
    old, new = await grid.scatter(exact(0) if grid.rank == 0 else None), grid.zeros()
    for _ in trange(STEPS, disable=grid.rank > 0):
        await grid.step(diffuse, new, old, exchange=[new])
        old, new = new, old
    heat = await grid.gather(old)

    if grid.rank == 0:
        figure = Figure()
        axes = figure.subplots()
        figure.colorbar(axes.imshow(heat[:, :, 0], cmap="RdBu_r"), label="temperature")
        axes.set(title=f"z = 0 after {STEPS} steps", xlabel="y", ylabel="x")
        figure.savefig("heat.png")
        error = np.abs(heat - exact(STEPS)).max()
        print(f"{grid}: largest error {error:.1e}; saved heat.png")
        assert error < 4 / N**2  # the scheme is of second order


aiogpu.run(main())
