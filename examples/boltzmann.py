"""Shear layers roll up, by lattice Boltzmann on any ranks: mpiexec -n 4 python boltzmann.py

Each cell has nine populations, one for each velocity of the D2Q9 lattice. A step pulls them from
the neighbours, and relaxes them towards their equilibrium.

The argument is the number of cells along a side. A quick run: python boltzmann.py 12
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import aiogpu
from aiogpu import lang, xp
from aiogpu.halo import Grid

N = int(sys.argv[1]) if sys.argv[1:] else 128
SPEED, RATE = 0.1, 1.9  # of the jet, and of the relaxation
STEPS = 12 * N
LATTICE = tuple(
    (cx, cy, 4 / 9 / 4 ** (cx * cx + cy * cy)) for cx in (-1, 0, 1) for cy in (-1, 0, 1)
)


def equilibrium(cx, cy, weight, density, ux, uy):
    """Of numbers in the kernel, and of arrays outside it."""
    along = 3 * (cx * ux + cy * uy)
    return weight * density * (1 + along + along * along / 2 - 1.5 * (ux * ux + uy * uy))


@aiogpu.kernel
def stream_and_collide(new, old):
    i, j = lang.index()
    density = mx = my = 0.0
    for q, (cx, cy, _) in enumerate(LATTICE):
        arrived = old[i - cx, j - cy, q]
        density, mx, my = density + arrived, mx + cx * arrived, my + cy * arrived
    for q, (cx, cy, weight) in enumerate(LATTICE):
        settled = equilibrium(cx, cy, weight, density, mx / density, my / density)
        new[i, j, q] = (1 - RATE) * old[i - cx, j - cy, q] + RATE * settled


def at_first(xp, i, j):
    """The populations of a jet along x, with a ripple across it."""
    ux = SPEED * xp.tanh(30 * (0.25 - abs(j / N - 0.5)))
    uy = 0.05 * SPEED * xp.sin(2 * np.pi * i / N)
    return [equilibrium(*velocity, 1.0, ux, uy) for velocity in LATTICE]


def moments(f):
    density = f.sum(axis=-1)
    cx, cy, _ = np.transpose(LATTICE)
    return density, f @ cx / density, f @ cy / density


def with_numpy():
    f = np.stack(at_first(np, *np.ogrid[:N, :N]), axis=-1)
    for _ in range(STEPS):
        f = np.stack([np.roll(f[..., q], c[:2], (0, 1)) for q, c in enumerate(LATTICE)], axis=-1)
        flow = moments(f)
        f += RATE * (np.stack([equilibrium(*c, *flow) for c in LATTICE], axis=-1) - f)
    return f


async def main():
    grid = Grid((N, N), periodic=True)
    old, new = grid.zeros(components=9), grid.zeros(components=9)
    for q, population in enumerate(at_first(xp, *grid.indices())):
        grid.interior(old)[..., q] = population
    await grid.update(old)
    for _ in trange(STEPS, disable=grid.rank > 0):
        await grid.step(stream_and_collide, new, old, exchange=[new])
        old, new = new, old
    mass, f = await grid.sum(old), await grid.gather(old)

    if grid.rank == 0:
        _, ux, uy = moments(f)
        vorticity = np.gradient(uy, axis=0) - np.gradient(ux, axis=1)
        figure = Figure()
        axes = figure.subplots()
        figure.colorbar(axes.imshow(vorticity.T, origin="lower", cmap="RdBu_r"), label="vorticity")
        axes.set(title=f"A jet after {STEPS} steps", xlabel="x", ylabel="y")
        figure.savefig("boltzmann.png")
        error = np.abs(f - with_numpy()).max()
        print(f"{grid}: {error:.1e} from NumPy's result; saved boltzmann.png")
        assert error < 1e-10 and abs(mass / N**2 - 1) < 1e-10


aiogpu.run(main())
